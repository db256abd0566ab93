"""An app's timers in its store: reading them, telling which still count, and removing them. These functions block."""

import heapq
import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from msgflow.core.errors import Conflict, Stuck
from msgflow.core.store import ADDRESSES_PER_READ, END, Record, SqlBacked, Store, Write
from msgflow.records.changes import NAME_KEPT
from msgflow.records.formats import TimerName, decode
from msgflow.schedule.entries import Entries, StoredEntry

_PAGE = 100


def due_by(time: float) -> str:
    """A sort key that is after those of all timers that are due by then, and before the others."""
    return f"{max(0, math.floor(time * 1000)):016d}{END}" if time < math.inf else END


class TimerEntries(Entries):
    def __init__(self, app: str, store: Store) -> None:
        super().__init__(app, store)
        self.partitions = [self.addresses.timers(shard) for shard in range(len(self.partitions))]
        self._in_use_at = self.addresses.timers_in_use

    def waiting(self, until: float = math.inf) -> Iterator[StoredEntry]:
        """Soonest first, also those that have been replaced or cancelled."""
        shards = [self.unsent(partition, due_by(until)) for partition in self.partitions] if self.in_use() else []
        for record in heapq.merge(*shards, key=lambda record: record.address.sort):
            with suppress(Stuck):  # The relay names an entry that cannot be read.
                yield StoredEntry.of(record)

    def current(self, timers: Iterator[StoredEntry]) -> Iterator[StoredEntry]:
        """Those that are still to be sent."""
        while page := list(islice(timers, _PAGE)):
            yield from (stored for stored in self.checked(page) if not stored.entry.discarded)

    def next_due(self) -> float | None:
        firsts = [first for partition in self.partitions for first in self.store.scan(partition, limit=1)]
        return min((int(first.address.sort.partition("#")[0]) / 1000 for first in firsts), default=None)

    def checked(self, page: Sequence[StoredEntry]) -> list[StoredEntry]:
        """The same timers, with those marked as discarded that have been replaced or cancelled."""
        names = self._names_of(page)
        return [
            stored
            if stored.entry.timer is None or stored.record.address.sort in names
            else replace(stored, entry=replace(stored.entry, discarded=True))
            for stored in page
        ]

    def remove(self, sent: Sequence[StoredEntry]) -> None:
        """A name goes on standing for its timer for a while, since the message can still be cancelled in its queue."""
        for part in [sent] if isinstance(self.store, SqlBacked) else [[stored] for stored in sent]:
            self._let_names_expire(part)
            self._delete([stored.record for stored in part])

    def _let_names_expire(self, sent: Sequence[StoredEntry]) -> None:
        due = {stored.record.address.sort: stored.entry.due or 0 for stored in sent}
        while names := self._names_of(sent):
            writes = [
                Write(old.address, old, replace(old, revision=uuid.uuid4().hex, expires=due[sort] + NAME_KEPT))
                for sort, old in names.items()
            ]
            with suppress(Conflict):  # One of them has just been replaced or cancelled.
                self.store.commit(writes)
                return

    def _names_of(self, timers: Sequence[StoredEntry]) -> dict[str, Record]:
        """The records of the names that stand for any of these timers, by the timer's sort key."""
        addresses = list({self.addresses.timer_name(one.entry.timer) for one in timers if one.entry.timer is not None})
        size = len(addresses) + 1 if isinstance(self.store, SqlBacked) else ADDRESSES_PER_READ
        found = [record for n in range(0, len(addresses), size) for record in self.store.get(addresses[n : n + size])]
        names = {decode(TimerName, record).entry: record for record in found if record}
        return {sort: names[sort] for stored in timers if (sort := stored.record.address.sort) in names}
