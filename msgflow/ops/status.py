"""How much waits in each queue, and in an app's store."""

from collections import Counter
from dataclasses import dataclass, replace

from msgflow.core.resources import Destination, Queue, destination_of, short_name
from msgflow.core.spec import AppSpec
from msgflow.ops.control import is_paused
from msgflow.ops.held import list_waiting
from msgflow.ops.outbox import count_unsent
from msgflow.ops.queues import Account, Depth, dlq_of
from msgflow.ops.timers import count_timers

MOST_UNSENT = 10_000  # Counting reads each message.
_MOST_TIMERS = 1000


@dataclass(frozen=True)
class Status:
    queue: str | None
    """None in the one row of an app that has a store and no handlers."""
    app: str | None
    backlog: int
    in_flight: int
    delayed: int
    dead: int | None
    """The number of messages in its DLQ, or None if it has no DLQ."""
    held: int | None
    """The number of held messages, or None if the queue was named without the app whose store keeps them."""
    unsent: int | None = None
    """The number in the app's outbox, the same in each of its rows, or None if there is no store to read."""
    unsent_age: float | None = None
    unsent_error: str | None = None
    """Why the latest try failed, of the first unsent message that has had a failed one."""
    paused: bool | None = None
    """Whether an operator has paused it, or None if it was named without its app."""
    rate: str | None = None
    rate_per: str | None = None
    timers: int | None = None
    """The number of the app's timers that wait, or None if there is no store to read."""
    more_timers: bool = False
    """Counting them stopped early, so there may be more."""


def queue_status(account: Account, queue: Destination, app: str | None = None, held: int | None = None) -> Status:
    attributes = account.attributes(queue)
    depth, dlq = Depth.of(attributes), dlq_of(attributes)
    dead = account.depth(dlq).total if dlq else None
    return Status(queue.name, app, depth.visible, depth.in_flight, depth.delayed, dead, held)


def app_status(account: Account, spec: AppSpec) -> list[Status]:
    held = Counter[str]()
    for waiting in list_waiting(spec):
        held.update(waiting.held)
    rows = [_app_queue_status(account, spec, queue, held[short_name(queue.name)]) for queue in spec.queues]
    if spec.store is None:
        return rows
    rows = rows or [Status(None, spec.name, 0, 0, 0, None, sum(held.values()))]
    unsent = count_unsent(spec, most=MOST_UNSENT)
    age = None if unsent.oldest_age is None else round(unsent.oldest_age, 3)
    timers = count_timers(spec, most=_MOST_TIMERS)
    rows = [replace(row, unsent=unsent.count, unsent_age=age, unsent_error=unsent.error) for row in rows]
    return [replace(row, timers=timers.count, more_timers=timers.more) for row in rows]


def _app_queue_status(account: Account, spec: AppSpec, queue: Queue, held: int) -> Status:
    row = queue_status(account, destination_of(queue), spec.name, held)
    return replace(row, paused=is_paused(spec, queue), rate=queue.rate, rate_per=queue.rate and queue.rate_per)
