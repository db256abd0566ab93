"""Per key, one at a time and in order; across keys, in parallel."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from msgflow.core.errors import Outage
from msgflow.core.text import plain
from msgflow.pipeline.pipeline import Pipeline
from msgflow.pipeline.ports import Interrupted, Outcome
from msgflow.pipeline.records import Listing
from msgflow.pipeline.report import count
from msgflow.pipeline.routing import Job, Route
from msgflow.worker.receipts import Receipt
from msgflow.worker.slots import Slots, SlotTurn
from msgflow.worker.tasks import Tasks, log

Settle = Callable[[Receipt, int | None], Awaitable[None]]
_OUTAGE_TRIES = 3
_RELEASED = Outcome("released", hide=0)
_AFTER_BUG = Outcome("postponed", hide=30)


@dataclass(slots=True)
class Lane:
    waiting: deque[tuple[Receipt, Job]] = field(default_factory=deque)
    began: float = field(default_factory=time.monotonic)
    """When its current message's turn came."""
    pace: float = 0
    """How long the last one took."""


class Lanes:
    """One queue's deliveries, from their arrival until they are settled."""

    def __init__(
        self,
        pipeline: Pipeline,
        route: Route,
        slots: Slots,
        settle: Settle,
        on_outage: Callable[[Outage], int],
        on_free: Callable[[], None],
    ) -> None:
        """`on_outage` returns the seconds for which to put the delivery off. `on_free` is told when a lane ends."""
        self._pipeline, self._route, self._slots = pipeline, route, slots
        self._settle, self._on_outage, self._on_free = settle, on_outage, on_free
        self._fifo = route.queue.fifo
        self.open: dict[str, Lane] = {}
        self.tasks = Tasks()
        self.sweeps = 0
        self.finished = 0

    def add(self, receipts: Sequence[Receipt]) -> None:
        """The deliveries of one receive, in their order."""
        if self._fifo:
            # SQS hands a group out again only once it has taken back what it gave before.
            for group in {r.delivery.group or "" for r in receipts if r.delivery.receives > 1} & self.open.keys():
                self._hand_back(self.open[group])
        for receipt in receipts:
            self._join(receipt, self._pipeline.open(self._route, receipt.delivery))

    def sweep(self, listing: Listing) -> None:
        """Unless the key is at work here anyway."""
        if (key := plain(listing.key) if self._fifo else listing.key) not in self.open:
            self.open[key] = lane = Lane()
            self.sweeps += 1
            self.tasks.start(self._run(key, lane, partial(self._pipeline.sweep, listing)))

    def close(self) -> None:
        """Hand back what has not started."""
        self._slots.close()
        for lane in self.open.values():
            self._hand_back(lane)

    def shed(self, lane: Lane, keep: int, seconds: float) -> None:
        """Postpone all but the first `keep` messages that wait in a standard queue's lane."""
        while len(lane.waiting) > keep:
            receipt, job = lane.waiting.pop()
            wait = math.ceil(min(300, seconds * min(receipt.delivery.receives, 10)))
            count(self._route, "postponed")
            self.tasks.start(self._postpone(receipt, job, wait))

    async def _postpone(self, receipt: Receipt, job: Job, seconds: int) -> None:
        self._settle(receipt, (await self._guarded(self._pipeline.postpone(job, seconds))).hide)

    def _key(self, job: Job) -> str:
        delivery = job.letter.delivery
        return (delivery.group or "") if self._fifo else job.key or delivery.sqs_id

    def _join(self, receipt: Receipt, job: Job) -> None:
        if (key := self._key(job)) not in self.open:
            self.open[key] = Lane()
            self.tasks.start(self._run(key, self.open[key]))
        self.open[key].waiting.append((receipt, job))

    async def _run(self, key: str, lane: Lane, first: Callable[[SlotTurn], Awaitable[None]] | None = None) -> None:
        try:
            if first:
                turn = SlotTurn(self._slots)
                await self._guarded(first(turn))
                self.sweeps -= 1
                await self._outlast(turn)
            while lane.waiting:
                lane.began = time.monotonic()
                await self._take(key, lane, *lane.waiting.popleft())
                lane.pace = time.monotonic() - lane.began
        finally:
            self._hand_back(lane)
            del self.open[key]
            self._on_free()

    async def _take(self, key: str, lane: Lane, receipt: Receipt, job: Job) -> None:
        turn, outcome = SlotTurn(self._slots, receipt), _RELEASED
        try:
            # Trying again from here, once the pause is over, spends none of the receives that SQS counts.
            for _ in range(_OUTAGE_TRIES):
                outcome = await self._guarded(self._process(key, receipt, job, turn))
                if outcome.name != "outage":
                    self.finished += outcome is not _RELEASED
                    break
            else:
                seconds = max(outcome.hide or 0, min(300, 2 ** min(receipt.delivery.receives, 9)))
                outcome = Outcome("outage", hide=seconds)
                with suppress(Outage):
                    outcome = await self._pipeline.postpone(job, seconds)
        finally:
            settled = None if outcome.name == "moved" else self._settle(receipt, outcome.hide)
        if self._fifo and (outcome.hide is not None or receipt.lost):
            self._hand_back(lane)  # Nothing overtakes it. They come again behind it.
        elif self._fifo and settled and outcome.name == "dead_lettered":
            await settled
        await self._outlast(turn)

    async def _process(self, key: str, receipt: Receipt, job: Job, turn: SlotTurn) -> Outcome:
        if job.pointer and not job.letter.stamp.wait:
            async with turn.slot():
                job = await self._pipeline.fetch(job)
            if self._key(job) != key:  # Its key was in the part that S3 held.
                self._join(receipt, job)
                return Outcome("moved")
        return await self._pipeline.process(job, turn)

    async def _guarded(self, work: Awaitable[Outcome | None]) -> Outcome:
        try:
            return await work or _RELEASED
        except Interrupted:
            return _RELEASED
        except Outage as error:
            count(self._route, "outage")
            return Outcome("outage", hide=self._on_outage(error))
        except Exception:
            log.exception("%s: a message could not be processed, and stays on the queue.", self._route.name)
            return _AFTER_BUG

    async def _outlast(self, turn: SlotTurn) -> None:
        if turn.kept:
            await asyncio.wait([turn.kept])

    def _hand_back(self, lane: Lane) -> None:
        while lane.waiting:
            self._settle(lane.waiting.popleft()[0], 0)
