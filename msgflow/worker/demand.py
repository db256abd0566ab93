"""Decides how much to receive. Pure."""

from dataclasses import dataclass

from msgflow.wire.limits import BATCH_ENTRIES

MAX_BYTES = 64 * 1024 * 1024
# On a standard queue this many messages stay behind a slow key. The buffer has that much room for every lane.
LANE_KEEPS = 5
_MAX_POLLS = 50
_BATCHED_LANES = 2000  # No more lanes are kept for batches, unless two batches need more.
_WORK_AHEAD = 0.1  # These seconds cover a few round trips to SQS, and keep little work from other workers.


@dataclass
class Demand:
    """Counts lanes, not messages: ten messages of one key can use only one slot."""

    concurrency: int
    fifo: bool
    parallel: bool = True
    """Whether polls may overlap. Their replies can then swap, and with them a standard queue's order."""
    batch_size: int = 0
    """How many lanes fill a batch, on a queue with batch handlers."""
    width: int = 1
    """How many polls the queue has lately been able to fill."""
    lanes_per_poll: float = BATCH_ENTRIES

    def target(self, slot_seconds: float) -> float:
        """The lanes that keep every slot busy, when a message takes that long."""
        ahead = self.concurrency * _WORK_AHEAD / max(slot_seconds, 1e-6)
        # A batch for each slot, and one that gathers meanwhile.
        batched = max(2 * self.batch_size, min((self.concurrency + 1) * self.batch_size, _BATCHED_LANES))
        return self.concurrency + min(int(ahead), max(2 * self.concurrency, 100)) + batched

    def is_full(self, messages: int, size: int, slot_seconds: float) -> bool:
        target = self.target(slot_seconds)
        most = target * BATCH_ENTRIES + BATCH_ENTRIES if self.fifo else (LANE_KEEPS + 1) * target + BATCH_ENTRIES
        return messages >= most or size >= MAX_BYTES

    def wants_poll(self, polls: int, lanes: int, messages: int, size: int, slot_seconds: float) -> bool:
        return (
            polls < self.width
            and lanes + polls * self.lanes_per_poll < self.target(slot_seconds)
            and not self.is_full(messages + polls * BATCH_ENTRIES, size, slot_seconds)
        )

    def received(self, asked: int, messages: int, lanes: int) -> None:
        if not messages:
            self.width = 1
            return
        most = _MAX_POLLS if self.parallel else 1
        self.width = min(self.width + 1, most) if messages * 2 >= asked else max(self.width - 1, 1)
        self.lanes_per_poll = self.lanes_per_poll * 0.5 + max(lanes, 1) * 0.5


def needs_single_receives(max_receives: int, attempts: int) -> bool:
    """On FIFO a message is received again with each failing one ahead of it in its batch, and SQS counts them all."""
    return max_receives <= BATCH_ENTRIES * (attempts + 1)
