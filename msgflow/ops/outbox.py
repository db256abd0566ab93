"""The messages that are committed and have not been sent: the outbox's, and timers. These functions block."""

import heapq
import math
import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from msgflow.core.errors import ConfigError, Conflict, MsgflowError, Stuck
from msgflow.core.resources import Destination
from msgflow.core.spec import AppSpec
from msgflow.core.store import Record, SqlBacked, Write
from msgflow.schedule.entries import Entries, StoredEntry
from msgflow.schedule.timer_entries import TimerEntries


@dataclass(frozen=True)
class Unsent:
    """Times are in epoch seconds."""

    id: str
    type: str | None
    key: str | None
    target: Destination
    due: float
    """When the relay may send it."""
    since: float
    error: str | None
    """Why the latest try failed. One that waits behind such a message of its key has the same."""
    is_timer: bool = False
    timer: str | None = None
    """A timer's name, if it has one."""

    @classmethod
    def of(cls, stored: StoredEntry) -> "Unsent":
        entry = stored.entry
        due, is_timer = entry.since if entry.due is None else entry.due, entry.due is not None
        return cls(
            entry.id, entry.type, entry.key, entry.message.to, due, entry.since, entry.error, is_timer, entry.timer
        )


@dataclass(frozen=True)
class Backlog:
    count: int
    oldest_age: float | None
    """In seconds, or None if nothing is unsent."""
    error: str | None
    """That of the first message that has one."""


@dataclass(frozen=True)
class Unreadable:
    """An entry whose record is damaged, so that no relay can send it."""

    record: Record
    error: str

    @property
    def id(self) -> str:
        """Its message's id is unknown, so this is the record's address, as the error writes it."""
        return " ".join(self.record.address)


def list_unsent(app: AppSpec, *, until: float = math.inf) -> Iterator[Unsent]:
    """The outbox, oldest first, and then the timers that are due by `until`. It reads the store as it goes."""
    errors: dict[Hashable, str] = {}
    for stored in _unsent(app, until):
        sequence = stored.sequence, stored.entry.due is None
        if stored.entry.error:
            errors[sequence] = stored.entry.error
        yield replace(Unsent.of(stored), error=errors.get(sequence))


def count_unsent(app: AppSpec, *, most: int | None = None) -> Backlog:
    """A timer counts once it is due. It stops counting at `most`."""
    count, now, error = 0, time.time(), None
    oldest = now
    for unsent in islice(list_unsent(app, until=now), most):
        count, oldest, error = count + 1, min(oldest, unsent.due), error or unsent.error
    return Backlog(count, now - oldest if count else None, error)


def discard_unsent(app: AppSpec, id: str) -> list[Unsent]:
    """Give up the messages with this id, so that their keys go on. Returns them. One on its way may still arrive."""
    entries = _entries_of(app)
    return [
        Unsent.of(stored)
        for stored in _unsent(app, math.inf)
        if stored.entry.id == id and entries.change(stored.record.address, discarded=True)
    ]


def list_unreadable(app: AppSpec) -> Iterator[Unreadable]:
    """Those of the outbox, and then those of the timers."""
    outbox = _entries_of(app)
    for entries in (outbox, TimerEntries(app.name, outbox.store)):
        for partition in entries.partitions if entries.in_use() else ():
            for record in entries.unsent(partition):
                try:
                    StoredEntry.of(record)
                except Stuck as error:
                    yield Unreadable(record, str(error))


def discard_unreadable(app: AppSpec, unreadable: Unreadable) -> bool:
    """Deletes its record. False if that has been mended or deleted since it was read."""
    entries, record = _entries_of(app), unreadable.record
    # Outside SQL, an entry waits only for the one before it of its key. So deleting the middle one of three would let
    # the last overtake the first. The key of this one is unknown, so any earlier entry with a key may be such a first.
    if not isinstance(entries.store, SqlBacked) and record.address.partition in entries.partitions:
        for earlier in _readable(entries.unsent(record.address.partition, before=record.address.sort)):
            if earlier.entry.key is not None:
                raise MsgflowError(
                    f"The earlier message {earlier.entry.id!r} is unsent and may have the same key, so later ones "
                    "could overtake it. Let it be sent, or discard it, and then try again."
                )
    try:
        entries.store.commit([Write(record.address, record, None)])
    except Conflict:
        return False
    return True


def _entries_of(app: AppSpec) -> Entries:
    if app.store is None:
        raise ConfigError(f"The app {app.name!r} has no store, so it has no outbox.")
    return Entries(app.name, app.store)


def _unsent(app: AppSpec, until: float) -> Iterator[StoredEntry]:
    entries = _entries_of(app)
    shards = map(entries.unsent, entries.partitions if entries.in_use() else ())
    yield from _readable(heapq.merge(*shards, key=lambda record: record.address.sort))
    timers = TimerEntries(app.name, entries.store)
    yield from timers.current(timers.waiting(until))


def _readable(records: Iterable[Record]) -> Iterator[StoredEntry]:
    """Without those that have been discarded."""
    for record in records:
        with suppress(Stuck):  # `list_unreadable` finds these.
            if not (stored := StoredEntry.of(record)).entry.discarded:
                yield stored
