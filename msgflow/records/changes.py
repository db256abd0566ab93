"""Records as values, and changes to them as a store's conditional writes. Pure."""

import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from typing import Any, Final, Generic, TypeVar

from msgflow.core.store import Address, Record, Write
from msgflow.records.formats import (
    FIXED,
    KEY_RECORDS,
    Addresses,
    DueEntry,
    EntityRecord,
    GroupRecord,
    HeldIndex,
    InboxRecord,
    KeyRecord,
    TimerName,
    decode_whole,
    encode,
)
from msgflow.wire.limits import MAX_RETENTION

T = TypeVar("T", covariant=True)
NAME_KEPT = 2 * MAX_RETENTION
"""For how long a timer's name is kept after a cancel or the firing: the message may be in its queue, then its DLQ."""


class Stored(Generic[T]):
    """A record as it was last read or written. While there is none, `value` is `blank`."""

    __slots__ = ("address", "blank", "known_at", "later", "record", "value")

    def __init__(self, address: Address, blank: T, record: Record | None = None) -> None:
        self.address, self.blank, self.value, self.record = address, blank, blank, record
        self.known_at = -math.inf
        """When it was read or written."""
        self.later: Any = None
        """The record's JSON, if a later release has put fields in it that `value` lacks."""

    def read(self, record: Record | None, now: float) -> None:
        self.record, self.value, self.later, self.known_at = record, self.blank, None, now
        if record and (record.expires is None or record.expires > now):
            self.value, self.later = decode_whole(type(self.blank), record)


class _Deleted(Enum):
    DELETED = "deleted"


DELETED: Final = _Deleted.DELETED
Changes = dict[Stored[Any], Any]
"""Each record's new value, or DELETED. They are written together, and only if none has changed since it was read.

A TimerName is the exception: it is not read first, and the last commit wins.
"""


def stored_from(kind: type[T], record: Record) -> Stored[T]:
    value, later = decode_whole(kind, record)
    stored = Stored(record.address, value, record)
    stored.later = later
    return stored


def key_behind(entry: DueEntry) -> Stored[KeyRecord]:
    """The record that an entry of the waiting list points to, not yet read."""
    return Stored(Address(entry.partition, "-"), KEY_RECORDS[entry.kind](entry.kind, entry.key))


def writes_for(
    changes: Changes, addresses: Addresses, now: float, remember: float, new_revision: Callable[[], str]
) -> list[Write]:
    """The writes in the order of the changes, then those that keep the waiting list in step."""
    writes, waiting_list = [], []
    for stored, value in changes.items():
        new = None
        if value is not DELETED:
            revision = FIXED if isinstance(value, HeldIndex) else new_revision()
            new = Record(stored.address, revision, encode(value, stored.later), _expiry(stored, value, now, remember))
        if stored.record or new:
            writes.append(Write(stored.address, stored.record, new, overwrites=isinstance(value, TimerName)))
        if isinstance(value, KeyRecord) and value.due != stored.value.due:
            before, after = (_due_entry(stored.address, each, addresses) for each in (stored.value, value))
            if (before and before.address) != (after and after.address):
                waiting_list += [Write(before.address, before, None)] if before else []
                waiting_list += [Write(after.address, None, after)] if after else []
    return writes + waiting_list


def _due_entry(address: Address, holder: KeyRecord, addresses: Addresses) -> Record | None:
    if holder.due is None:
        return None
    entry = DueEntry(holder.kind, holder.key, next(iter(holder.held), ""), address.partition, holder.due)
    return Record(addresses.due_entry(address, holder.due), FIXED, encode(entry))


def _expiry(stored: Stored[Any], value: object, now: float, remember: float) -> float | None:
    if isinstance(value, InboxRecord):
        return None if value.outbox else now + (remember if value.done else MAX_RETENTION)
    if isinstance(value, TimerName):
        return None if value.entry else now + NAME_KEPT
    if isinstance(value, GroupRecord):
        empty = not (value.held or value.blocker or value.outbox)
    elif isinstance(value, EntityRecord):
        empty = value.state is None and replace(value, lease=None) == EntityRecord(value.kind, value.key)
    else:
        return None
    # Of an empty record only the revision is of use, and only to work in progress.
    return now + MAX_RETENTION if empty and not stored.later else None
