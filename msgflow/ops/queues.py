"""Finds the queues and topics that an operator names."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgflow.aws.clients import BlockingAws, Json
from msgflow.aws.errors import AwsError
from msgflow.aws.pages import list_all
from msgflow.aws.sender import AwsSender
from msgflow.core.blocking import run_blocking
from msgflow.core.errors import ConfigError
from msgflow.core.resources import Destination, Queue, Topic, destination_of, prefixed, region_of, short_name

_DLQ_NAME = re.compile(r"dlq|dead[-_]?letter|(?<![a-z])dead(?![a-z])", re.IGNORECASE)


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
    """The source queue, if the operator named that and not the DLQ. Other sources' messages are then left alone."""


class Account:
    """The calls that the operator tools share. Thread-safe."""

    def __init__(self, aws: BlockingAws) -> None:
        self.aws = aws
        self.sender = AwsSender(aws)

    def address(self, to: Destination) -> str:
        return run_blocking(self.sender.directory.locate(to)).address

    def attributes(self, to: Destination) -> Json:
        return run_blocking(self.sender.directory.attributes(to))

    def max_bytes(self, to: Destination) -> int:
        return run_blocking(self.sender.directory.max_bytes(to))

    def depth(self, queue: Destination) -> Depth:
        return Depth.of(self.attributes(queue))

    def call_sns(self, topic: Destination, action: str, **params: Any) -> Json:
        """Call an SNS action in the topic's region."""
        return self.aws.request("sns", action, params, run_blocking(self.sender.directory.locate(topic)).region)

    def queue(self, reference: str) -> Destination:
        """An existing queue, by its ARN. A name may be given with or without MSGFLOW_PREFIX."""
        for name in _full_names(Queue(reference)):
            try:
                return Destination("queue", self.attributes(Destination("queue", name))["QueueArn"])
            except AwsError as error:
                if not error.missing:
                    raise
                missing = error
        raise ConfigError(f"{missing}{_fifo_hint(reference)}")

    def dead_letter_queue(self, reference: str) -> DeadLetterQueue:
        """Find a DLQ by its own name or by a source queue's. A queue that is both is taken as the DLQ."""
        named = self.queue(reference)
        sources = self._sources(named)
        if not sources and (dlq := dlq_of(self.attributes(named))):
            return DeadLetterQueue(dlq, tuple(dict.fromkeys((named, *self._sources(dlq)))), named)
        return DeadLetterQueue(named, sources, None)

    def is_meant_for_dead_letters(self, dlq: DeadLetterQueue) -> bool:
        """Whether the queue is a DLQ. If it has no source queue, its name, policies or subscriptions must show it."""
        if dlq.sources or _DLQ_NAME.search(dlq.queue.name):
            return True
        attributes = self.attributes(dlq.queue)
        if json.loads(attributes.get("RedriveAllowPolicy") or "{}").get("redrivePermission") in ("allowAll", "byQueue"):
            return True
        try:
            return dlq.queue in self._subscription_dlqs(dlq.queue)
        except AwsError as error:
            if not error.denied:
                raise
            # An operator needs no access to SNS. A queue that SNS may send to could be a subscription's DLQ.
            return bool(re.search(r"sns\.|:sns:", attributes.get("Policy", "")))

    def _subscription_dlqs(self, near: Destination) -> Iterator[Destination | None]:
        """The DLQs of the subscriptions in this queue's region. SNS allows a subscription no DLQ elsewhere."""
        region = region_of(near.reference)
        for subscription in list_all(self.aws, "sns", "list_subscriptions", "Subscriptions", region):
            arn = subscription["SubscriptionArn"]
            if arn.startswith("arn:"):  # A subscription that is not confirmed has no ARN yet.
                found = self.aws.request("sns", "get_subscription_attributes", {"SubscriptionArn": arn}, region)
                yield dlq_of(found["Attributes"])

    def target(self, reference: str) -> Destination:
        """The queue or topic with this name, URL or ARN. A name may be given with or without MSGFLOW_PREFIX."""
        if ":" in reference:
            return destination_of(Topic(reference) if ":sns:" in reference else Queue(reference))
        for name in _full_names(Topic(reference)):
            if found := self._topic_or_queue(name):
                return found
        raise ConfigError(
            f"No topic or queue is named {name!r}. Create it with `msgflow infra apply MOD:APP`, "
            f"or check the region and MSGFLOW_PREFIX.{_fifo_hint(reference)}"
        )

    def _topic_or_queue(self, name: str) -> Destination | None:
        """If neither is found, take the one whose look-up was denied, since a sender may be allowed only to send."""
        found: list[Destination] = []
        denied: list[Destination] = []
        for candidate in (Destination("topic", name), Destination("queue", name)):
            try:
                self.attributes(candidate)
                found.append(candidate)
            except AwsError as error:
                if error.denied:
                    denied.append(candidate)
                elif not error.missing:
                    raise
        if len(found) > 1:
            choices = " or ".join(map(self.address, found))
            raise ConfigError(f"Both a topic and a queue are named {name!r}. Name one as {choices}.")
        if len(denied) > 1:
            raise ConfigError(f"AWS denied looking up {name!r}. Give the topic's ARN or the queue's URL.")
        return next(iter(found or denied), None)

    def _sources(self, dlq: Destination) -> tuple[Destination, ...]:
        # SQS keeps a DLQ and its sources in one account and region.
        home = dlq.reference.removesuffix(dlq.name)
        action, region = "list_dead_letter_source_queues", region_of(dlq.reference)
        urls = list_all(self.aws, "sqs", action, "queueUrls", region, QueueUrl=self.address(dlq), MaxResults=1000)
        return tuple(Destination("queue", home + short_name(url)) for url in urls)


def dlq_of(attributes: Json) -> Destination | None:
    policy = json.loads(attributes.get("RedrivePolicy") or "{}")
    return Destination("queue", policy["deadLetterTargetArn"]) if policy else None


def _full_names(typed: Queue | Topic) -> list[str]:
    """The names to try, in order. Each starts with MSGFLOW_PREFIX, so that none is another environment's."""
    name = destination_of(typed).reference
    return [name, typed.name] if name != typed.name and typed.name.startswith(prefixed("")) else [name]


def _fifo_hint(reference: str) -> str:
    return "" if ":" in reference or reference.endswith(".fifo") else " If it is FIFO, add .fifo."
