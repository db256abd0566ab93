"""SQS and SNS as lists, with what they promise about order and nothing more."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from msgflow import wire
from msgflow.core.resources import Destination, Queue, destination_of
from msgflow.core.spec import AppSpec
from msgflow.core.time import Clock
from msgflow.deploy.plan import Ref
from msgflow.pipeline.envelope import contents_of
from msgflow.wire import Delivery, Outgoing, limits
from msgflow.wire.limits import QueueSettings

_DEDUPLICATION_SECONDS = 300


@dataclass(eq=False)
class Entry:
    """A message on a queue. Its `delivery` is the latest, and has the only receipt that still counts."""

    queue: str
    delivery: Delivery
    visible_at: float


class Broker:
    def __init__(self, apps: Sequence[AppSpec], clock: Clock, max_receives: int) -> None:
        self._clock = clock
        self._numbers = count(1)
        self._seen: dict[tuple[str, str, str], float] = {}
        self._subscribers = defaultdict[str, list[tuple[Queue, set[str] | None]]](list)
        self.settings: dict[str, QueueSettings] = {}
        """Of the queues that the apps read, by name."""
        self.queues = defaultdict[str, list[Entry]](list)
        self.sent = defaultdict[tuple[str, str], list[Delivery]](list)
        """All that each queue or topic has accepted, by kind and name. Asking about one adds it too."""
        self.declared = {(to.kind, to.name) for app in apps for to in map(destination_of, app.publishes)}
        for app in apps:
            for queue in app.queues:
                self._declare(app, queue, max_receives)

    def send(self, outgoing: Outgoing) -> None:
        self._accept(outgoing.to.kind, outgoing.to.name, outgoing)

    def ready(self) -> list[Entry]:
        """What a receive could return now."""
        now = self._clock.now()
        return [entry for entry in self.fronts() if entry.visible_at <= now]

    def fronts(self) -> Iterator[Entry]:
        """The messages that wait behind no other."""
        for name, settings in self.settings.items():
            if not settings.queue.fifo:
                yield from self.queues[name]
                continue
            groups: set[str | None] = set()
            for entry in self.queues[name]:
                if entry.delivery.group not in groups:
                    groups.add(entry.delivery.group)
                    yield entry

    def receive(self, entry: Entry) -> Delivery | None:
        """Hides the message until further notice. None if it had used up its receives, and so went to the DLQ."""
        settings, delivery = self.settings[entry.queue], entry.delivery
        if delivery.receives >= settings.max_receives:
            self.delete(entry)
            self.queues[settings.dlq.name].append(replace(entry, queue=settings.dlq.name))
            return None
        entry.visible_at = float("inf")
        entry.delivery = replace(delivery, receives=delivery.receives + 1, receipt=str(next(self._numbers)))
        return entry.delivery

    def hide(self, entry: Entry, delivery: Delivery, seconds: float) -> None:
        if entry.delivery is delivery:
            entry.visible_at = self._clock.now() + seconds

    def delete(self, entry: Entry) -> None:
        if entry in self.queues[entry.queue]:
            self.queues[entry.queue].remove(entry)

    def duplicate(self, entry: Entry) -> None:
        self.queues[entry.queue].append(replace(entry))

    def _declare(self, app: AppSpec, queue: Queue, max_receives: int) -> None:
        at = destination_of(queue)
        dlq = Destination("queue", Ref("queue", at.name).dlq.name)
        self.settings[at.name] = QueueSettings(at, limits.QUEUE_BYTES, max_receives, dlq, limits.QUEUE_BYTES)
        self.declared |= {(to.kind, to.name) for to in (at, dlq, *map(destination_of, queue.subscribe))}
        types = {name for handler in app.handlers_on(queue) for name in handler.signature.types}
        for topic in queue.subscribe:
            self._subscribers[destination_of(topic).name].append((queue, types if queue.filter else None))

    def _accept(self, kind: str, name: str, outgoing: Outgoing) -> None:
        now = self._clock.now()
        if outgoing.deduplication and name.endswith(".fifo"):
            if now < self._seen.get((kind, name, outgoing.deduplication), 0):
                return
            self._seen[kind, name, outgoing.deduplication] = now + _DEDUPLICATION_SECONDS
        delivery = Delivery(
            f"sqs-{next(self._numbers)}", outgoing.body, outgoing.attributes, outgoing.group, now, receives=0
        )
        self.sent[kind, name].append(delivery)
        if kind == "queue":
            self.queues[name].append(Entry(name, delivery, now + (outgoing.delay or 0)))
            return
        for queue, types in self._subscribers[name]:
            if types is None or _type_of(delivery, queue) in types:
                self._accept("queue", destination_of(queue).name, outgoing)


def _type_of(delivery: Delivery, queue: Queue) -> str | None:
    incoming = wire.read(delivery)
    return contents_of(queue, incoming, incoming.body, has_catch_all=False).type
