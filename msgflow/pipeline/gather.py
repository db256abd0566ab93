"""Gathers the claimed messages of one queue's batch handlers, until a batch is full or has waited long enough."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from msgflow.core.spec import Handler
from msgflow.core.time import Clock, Timer
from msgflow.pipeline.decode import Job

M = TypeVar("M")
_SIZES_KEPT = 50_000


@dataclass(slots=True)
class _Gathering(Generic[M]):
    start: Callable[[list[M]], None]
    timer: Timer | None = None
    """None once it has been started. It still takes messages while it waits for a slot, or for the queue's rate."""
    members: list[M] = field(default_factory=list)
    keys: set[object] = field(default_factory=set)


class Gatherer(Generic[M]):
    """Its timers are the clock's, and it starts no task, so that `explore` can schedule and crash it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._gatherings: dict[tuple[Handler, int], _Gathering[M]] = {}
        self._smaller_sizes = OrderedDict[str, int]()
        self.on_join: Callable[[], object] = bool
        """Lets the queue's lanes call `flush` when waiting would bring no further message."""
        self.overdue = False
        """A message has already done its waiting, behind others of its key."""
        self.running = 0
        """How many messages are in calls at present."""
        self.failing = False
        """On a queue with `pause_after`: the last message that was counted for it had failed."""

    def __len__(self) -> int:
        return sum(len(gathering.members) for gathering in self._gatherings.values())

    def add(self, member: M, job: Job, longest_wait: float, start: Callable[[list[M]], None]) -> list[M]:
        """Returns the message's batch. `start` is given that same list, which grows until `close`."""
        handler = job.handler
        assert handler and handler.batching
        size = self._smaller_sizes.get(job.id, handler.batching.size)
        # Two equal strings or numbers can be one object, and then `Batch.fail` could not tell them apart.
        keys = {id(job.message), job.key, job.route.queue.fifo and job.incoming.delivery.group} - {None, False}
        gathering = self._gatherings.get((handler, size))
        if gathering is None or not keys.isdisjoint(gathering.keys):
            if gathering:
                self.close(gathering.members)
            gathering = self._gatherings[handler, size] = _Gathering(start)
            seconds = min(handler.batching.wait, longest_wait)
            gathering.timer = self._clock.call_later(seconds, partial(self._start, gathering))
        gathering.members.append(member)
        gathering.keys |= keys
        if len(gathering.members) >= size:
            self.close(gathering.members)
        self.on_join()
        return gathering.members

    def close(self, members: list[M]) -> None:
        """No further message joins this batch."""
        for kind, gathering in self._gatherings.items():
            if gathering.members is members:
                del self._gatherings[kind]
                self._start(gathering)
                return

    def flush(self) -> None:
        for gathering in self._gatherings.values():
            self._start(gathering)

    def limit_next_batch(self, ids: Iterable[str], size: int) -> None:
        """For messages that go back to the queue before their batch's culprit is found. The search goes on then."""
        self._smaller_sizes.update(dict.fromkeys(ids, size))
        while len(self._smaller_sizes) > _SIZES_KEPT:
            self._smaller_sizes.popitem(last=False)

    def forget_limits(self, ids: Iterable[str]) -> None:
        """A limit lasts until the message is in a call, since the queue's rate can put it off again and again."""
        if self._smaller_sizes:
            for id in ids:
                self._smaller_sizes.pop(id, None)

    def _start(self, gathering: _Gathering[M]) -> None:
        if gathering.timer:
            gathering.timer.cancel()
            gathering.timer = None
            self.overdue = self.overdue and any(other.timer for other in self._gatherings.values())
            gathering.start(gathering.members)
