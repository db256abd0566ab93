"""An app's timers and schedules. These functions block."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from msgflow.core.message import Message
from msgflow.core.resources import Destination, destination_of
from msgflow.core.spec import AppSpec
from msgflow.ops.outbox import Unsent
from msgflow.schedule.ticks import Ticks
from msgflow.schedule.timer_entries import TimerEntries


@dataclass(frozen=True)
class ScheduleStatus:
    target: Destination
    type: str | None
    """None if a function makes the message."""
    cron: str
    tz: str
    next_tick: float | None
    """In epoch seconds, or None if there is no more. It is in the past if no worker has made that tick yet."""


@dataclass(frozen=True)
class TimerCount:
    count: int
    more: bool
    """Counting stopped early, so there may be more."""


def list_schedules(app: AppSpec) -> list[ScheduleStatus]:
    """In the order in which they were declared."""
    return [
        ScheduleStatus(
            destination_of(schedule.target),
            schedule.message.__wire_type__ if isinstance(schedule.message, Message) else None,
            schedule.cron,
            schedule.tz,
            tick if tick < math.inf else None,
        )
        for schedule, tick in (Ticks(app).upcoming(time.time()) if app.schedules else ())
    ]


def list_timers(app: AppSpec) -> Iterator[Unsent]:
    """Soonest first."""
    if app.store:
        entries = TimerEntries(app.name, app.store)
        yield from map(Unsent.of, entries.current(entries.waiting()))


def count_timers(app: AppSpec, *, most: int) -> TimerCount:
    """It looks at the `most` soonest entries, among which are those that have been replaced or cancelled."""
    if app.store is None:
        return TimerCount(0, more=False)
    entries = TimerEntries(app.name, app.store)
    soonest = list(islice(entries.waiting(), most + 1))
    return TimerCount(sum(1 for _ in entries.current(iter(soonest[:most]))), more=len(soonest) > most)
