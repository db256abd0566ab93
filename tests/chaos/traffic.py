"""What a campaign sends. It follows from the size and the seed alone, and uses nothing of msgflow's."""

import json
import math
from hashlib import blake2b
from itertools import accumulate
from random import Random
from typing import NamedTuple

PAYMENTS, DELTAS, FIFO_DELTAS, BLOCKING = "payments", "deltas", "deltas.fifo", "blocking.fifo"
BULK, RECORDS, CHANGES = "bulk", "records.fifo", "changes.fifo"
NAMED_TIMERS, PLAIN_TIMERS, TICKS, APPLIED = "reminders", "reminders.fifo", "ticks", "applied.fifo"
TYPES = {
    PAYMENTS: "Payment",
    DELTAS: "Delta",
    FIFO_DELTAS: "FifoDelta",
    BLOCKING: "Entry",
    BULK: "BulkDelta",
    RECORDS: "Record",
}
"""The queues that the campaign feeds itself. It feeds RECORDS through the Kafka topic."""
QUEUES = (*TYPES, CHANGES, NAMED_TIMERS, PLAIN_TIMERS, TICKS, APPLIED)
TOPIC = "records"

VISIBILITY, RETRY_DELAY, TICK_SECONDS = 5, 1, 60
HOPELESS = ("garbage", "killer")
CANCEL = "cancel"
LONGEST_TIMER = 3

_SHUFFLE, _DUPLICATE_LAG = 150, 600  # In messages, over all queues.
_TRAITS = {"slow": 0.02, "flaky": 0.02, "spoiler": 0.004, "fragile": 0.003}
_LAST_TRAITS = {"flaky": 0.015, "spoiler": 0.005, "fragile": 0.002}

_BUSY, _QUIET = "k", "q"  # How the two kinds of key begin. See make_items.
_ALL_BUSY_UP_TO, _LEAST_BUSY_SHARE = 10_000, 0.1
_QUIET_KEYS, _QUIET_RARITY = 500, 10
_QUIET_QUEUES = (*TYPES, *[BULK] * 9)


class Item(NamedTuple):
    """One message.

    A flaky one fails its first attempt, and a spoiler then makes its whole batch raise. A fragile one fails until it
    has been seen in its DLQ, and a hopeless one never succeeds. A sleeper freezes its first worker between the
    handler's write and the commit.
    """

    queue: str
    key: str
    number: int
    trait: str

    @property
    def id(self):
        return f"{self.key}.{self.number}"

    @property
    def type(self):
        return f"Fragile{TYPES[self.queue]}" if self.trait == "fragile" else TYPES[self.queue]

    @property
    def body(self):
        body = json.dumps({"key": self.key, "number": self.number, "trait": self.trait})
        return body[:-5] if self.trait == "garbage" else body

    @property
    def attributes(self):
        """Half of Kafka's keys have no id of ours, as from any other producer, and get one from their offset."""
        foreign = self.queue == RECORDS and _chance("id", self.key) < 0.5
        return {"type": self.type} | ({} if foreign else {"msgflow": json.dumps({"v": 1, "id": self.id})})


def timer_step(key, number):
    """What this message's handler does to its key's timer: nothing, CANCEL, or set it to so many seconds."""
    chance = _chance("timer", key, number) * _rarity(key)
    if chance < 0.12:
        return round(0.05 + (chance / 0.12) ** 2 * (LONGEST_TIMER - 0.05), 2)
    return CANCEL if chance < 0.2 else None


def last_trait(key, number):
    """How the event that this message causes fares in the last consumer."""
    return _trait(_LAST_TRAITS, _chance("last", key, number) * _rarity(key))


def reminder_key(key, number):
    """Of the event that a timer causes when it fires."""
    return f"{key}-reminder{number}"


def _chance(*parts):
    """From 0 to 1, and the same in every process."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=4).digest()) / 2**32


def _rarity(key):
    return _QUIET_RARITY if key.startswith(_QUIET) else 1


def _trait(shares, chance):
    return next(
        (trait for trait, upto in zip(shares, accumulate(shares.values()), strict=True) if chance < upto), "plain"
    )


def dlq_of(queue):
    name, dot, suffix = queue.partition(".")
    return f"{name}-dlq{dot}{suffix}"


def rounds_for(count):
    """Each round of blows holds up some of the traffic for minutes, so their number grows slower than a run."""
    return math.ceil(math.sqrt(count / 16_000))


def make_items(count, random: Random, *, killers=1, sleepers=1):
    """In their true order. A payment has a key of its own; the other keys each live for up to 40 messages.

    The messages of a few busy keys race each other, which tests the most and costs the most. A long run fills up
    with quiet keys, which are many, seldom fail or set a timer, and mostly go to the batch handler.
    """
    busy_share = min(1, max(_LEAST_BUSY_SHARE, _ALL_BUSY_UP_TO / count))
    busy_keys = math.ceil(min(60, 3 + count // 500) * busy_share)
    items, active = [], {}
    for index in range(count):
        busy = random.random() < busy_share
        kind, queues, keys = (_BUSY, list(TYPES), busy_keys) if busy else (_QUIET, _QUIET_QUEUES, _QUIET_KEYS)
        queue = random.choice(queues)
        place = kind, queue, random.randrange(keys)
        key, number, last = active.get(place, ("", 0, 0))
        if number == last:
            key, number, last = f"{kind}{index}", 0, 1 if queue == PAYMENTS else random.randint(2, 40)
        active[place] = key, number + 1, last
        items.append(Item(queue, key, number + 1, _trait(_TRAITS, random.random() * _rarity(key))))
    rare = ["garbage"] * math.ceil(count / 5000) + ["killer"] * killers + ["sleeper"] * sleepers
    payments = [index for index, item in enumerate(items) if item.queue == PAYMENTS]
    for index, trait in zip(random.sample(payments[: len(payments) * 3 // 4], len(rare)), rare, strict=True):
        items[index] = items[index]._replace(trait=trait)
    # Chance alone would often leave a small run without these.
    for queue, trait in ((BLOCKING, "fragile"), (RECORDS, "fragile"), (BULK, "flaky"), (BULK, "spoiler")):
        index = random.choice([index for index, item in enumerate(items[:300]) if item.queue == queue])
        items[index] = items[index]._replace(trait=trait)
    return items


def sending_order(items, random: Random):
    """A tenth of those with an id are sent twice. Only queues without versions get their originals in order."""
    placed = []
    for index, item in enumerate(items):
        place = index if item.queue in (BLOCKING, RECORDS) else index + random.uniform(0, _SHUFFLE)
        placed.append((place, item))
        if random.random() < 0.1 and "msgflow" in item.attributes:
            placed.append((place + random.choice([0.5, random.uniform(1, _DUPLICATE_LAG)]), item))
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


def cut_short(items, order, sent):
    """The shortest start of `items` that has the first `sent` of `order`, and the sending order for it."""
    begun = set(order[:sent])
    items = items[: max(index for index, item in enumerate(items) if item in begun) + 1]
    kept = set(items)
    return items, [item for item in order if item in kept]
