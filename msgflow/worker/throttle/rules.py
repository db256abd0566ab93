"""When a queue's handlers may start, under its `rate`, and what becomes of a message that may not. Pure."""

import math
from dataclasses import replace
from enum import Enum

from msgflow.core.resources import MAX_HIDDEN
from msgflow.records.control import ControlRecord
from msgflow.wire.limits import BATCH_ENTRIES, MAX_RETENTION

LATE = 0.05  # A start that misses its time by fewer seconds still counts as punctual.
RECEIVE_AHEAD = 1  # A worker has messages at hand for the starts of this many seconds.
_RESERVE_AHEAD = 0.25  # A reservation covers only these seconds, so that little is lost when a worker dies.
_LONGEST_WAIT = 300


class Host(Enum):
    """What runs the pipeline. The value is the most seconds for which a message waits there for its start."""

    WORKER = math.inf
    LAMBDA = 5  # Lambda bills the wait.
    SANDBOX = 0  # It skips the time instead, which it can do only while no message is in flight.


def next_start(record: ControlRecord, interval: float, now: float) -> float:
    """The first start that is free. Time that went unused is gone, so an idle spell earns no burst."""
    ahead = record.next_start - now
    if ahead > 0:
        # After a deployment that raises the rate, nobody waits out the old one.
        return now + ahead * interval / max(interval, record.interval)
    # At a high rate, reserving takes longer than one interval, and that time must not be lost.
    return record.next_start if interval - ahead < LATE else now


def reserve(record: ControlRecord, interval: float, wanted: int, now: float) -> tuple[list[float], ControlRecord]:
    """The times of up to `wanted` starts, and the record that makes them this worker's."""
    first, count = next_start(record, interval, now), min(wanted, math.ceil(_RESERVE_AHEAD / interval))
    after = replace(record, next_start=first + count * interval, interval=interval, reserved_at=now)
    return [first + n * interval for n in range(count)], after


def to_receive(wanted: int, at_hand: int) -> int:
    """How many messages to ask for. It waits for room for several, since SQS bills by the request."""
    room = wanted - at_hand
    return room if room >= min(BATCH_ENTRIES, wanted / 2) else 0


def put_off_for(wait: float, host: Host, receives: int, max_receives: int, *, fifo: bool) -> int:
    """The seconds for which to hide a delivery that cannot start for `wait` seconds, which a pause makes infinite."""
    if host is not Host.LAMBDA:
        # A worker stops polling during a pause, so the message can go straight back.
        return 0 if wait == math.inf else math.ceil(min(wait, MAX_HIDDEN))
    seconds = min(_LONGEST_WAIT, 2 ** min(receives, 10)) if wait == math.inf else wait
    # On FIFO no copy can reset the count of receives, so those that are left must last as long as the message can.
    if fifo and receives * 4 > max_receives:
        seconds = max(seconds, MAX_RETENTION / (max_receives / 2))
    return math.ceil(min(seconds, MAX_HIDDEN))
