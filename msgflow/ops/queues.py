"""Finds the queues and topics that an operator names."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgflow.aws.clients import BlockingAws, Json, run_blocking
from msgflow.aws.errors import AwsError
from msgflow.aws.gateway import Gateway
from msgflow.core.errors import ConfigError
from msgflow.core.resources import Destination, Queue, Topic, destination_of, prefixed, short_name


@dataclass(frozen=True)
class Depth:
    """SQS's own counts, which are approximate."""

    visible: int
    in_flight: int
    delayed: int

    @classmethod
    def of(cls, attributes: Json) -> "Depth":
        return cls(*(int(attributes[f"ApproximateNumberOfMessages{part}"]) for part in ("", "NotVisible", "Delayed")))

    @property
    def total(self) -> int:
        return self.visible + self.in_flight + self.delayed


@dataclass(frozen=True)
class DeadLetterQueue:
    queue: Destination
    sources: tuple[Destination, ...]
    """The queues that dead-letter into it."""
    only: Destination | None
    """The source by which it was named. Other sources' messages are then left alone."""


class Account:
    """The calls that the operator tools share. Thread-safe."""

    def __init__(self, aws: BlockingAws) -> None:
        self.aws = aws
        self.gateway = Gateway(aws)

    def address(self, to: Destination) -> str:
        return run_blocking(self.gateway.directory.locate(to)).address

    def attributes(self, to: Destination) -> Json:
        return run_blocking(self.gateway.directory.attributes(to))

    def max_bytes(self, to: Destination) -> int:
        return run_blocking(self.gateway.directory.max_bytes(to))

    def depth(self, queue: Destination) -> Depth:
        return Depth.of(self.attributes(queue))

    def call(self, to: Destination, action: str, **params: Any) -> Json:
        """An SQS action on a queue, or an SNS action in a topic's region."""
        at = run_blocking(self.gateway.directory.locate(to))
        if to.kind == "topic":
            return self.aws.request("sns", action, params, at.region)
        return self.aws.request("sqs", action, {"QueueUrl": at.address, **params}, at.region)

    def pages(self, to: Destination, action: str, field: str, **params: Any) -> Iterator[Any]:
        while True:
            reply = self.call(to, action, **params)
            yield from reply.get(field, ())
            if not reply.get("NextToken"):
                return
            params["NextToken"] = reply["NextToken"]

    def queue(self, reference: str) -> Destination:
        """An existing queue, by its ARN. A name may be given with or without MSGFLOW_PREFIX."""
        queue = destination_of(Queue(reference))
        try:
            attributes = self.attributes(queue)
        except AwsError as error:
            if not (error.missing and queue.reference != reference and reference.startswith(prefixed(""))):
                raise
            attributes = self.attributes(Destination("queue", reference))
        return Destination("queue", attributes["QueueArn"])

    def dead_letter_queue(self, reference: str) -> DeadLetterQueue:
        """From a source queue or the DLQ itself. A queue that is both counts as a DLQ: its own has another name."""
        named = self.queue(reference)
        sources = self._sources(named)
        if not sources and (dlq := dlq_of(self.attributes(named))):
            return DeadLetterQueue(dlq, tuple(dict.fromkeys((named, *self._sources(dlq)))), named)
        return DeadLetterQueue(named, sources, None)

    def target(self, reference: str) -> Destination:
        """The queue or topic with this name, URL or ARN."""
        if ":" in reference:
            return destination_of(Topic(reference) if ":sns:" in reference else Queue(reference))
        topic = destination_of(Topic(reference))
        found: list[Destination] = []
        denied: list[Destination] = []
        for candidate in (topic, Destination("queue", topic.reference)):
            try:
                self.attributes(candidate)
                found.append(candidate)
            except AwsError as error:
                if error.denied:
                    denied.append(candidate)
                elif not error.missing:
                    raise
        if len(found or denied) == 1:
            return (found or denied)[0]
        if found:
            choices = " or ".join(map(self.address, found))
            raise ConfigError(f"Both a topic and a queue are named {topic.name!r}. Name one as {choices}.")
        if denied:
            raise ConfigError(f"AWS denied looking up {topic.name!r}. Give the topic's ARN or the queue's URL.")
        raise ConfigError(
            f"No topic or queue is named {topic.name!r}. Create it with `msgflow infra apply MOD:APP`, "
            "or check the region and MSGFLOW_PREFIX."
        )

    def _sources(self, dlq: Destination) -> tuple[Destination, ...]:
        # SQS keeps a DLQ and its sources in one account and region.
        home = dlq.reference.removesuffix(dlq.name)
        urls = self.pages(dlq, "list_dead_letter_source_queues", "queueUrls", MaxResults=1000)
        return tuple(Destination("queue", home + short_name(url)) for url in urls)


def dlq_of(attributes: Json) -> Destination | None:
    policy = json.loads(attributes.get("RedrivePolicy") or "{}")
    return Destination("queue", policy["deadLetterTargetArn"]) if policy else None
