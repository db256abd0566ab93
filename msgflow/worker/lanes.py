"""Per key, one message at a time and in order; across keys, in parallel. A key's messages wait in its lane."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from msgflow.core.causes import describe
from msgflow.core.errors import Outage, Stuck
from msgflow.core.tasks import Tasks, log
from msgflow.core.text import group_id, shorten
from msgflow.core.time import loop_time
from msgflow.pipeline.decode import Job, Route
from msgflow.pipeline.logs import count, log_about
from msgflow.pipeline.pipeline import Pipeline
from msgflow.pipeline.ports import Delete, Hide, Interrupted, Settlement
from msgflow.pipeline.process import process, sweep
from msgflow.pipeline.settle import postpone
from msgflow.records.changes import Stored
from msgflow.records.formats import DueEntry, KeyRecord
from msgflow.worker.health import Problems
from msgflow.worker.receipts import Receipt
from msgflow.worker.slots import QueueSlot, QueueSlots

Settle = Callable[[Receipt, Settlement], Awaitable[None]]
_HAND_BACK = Hide(0)
_OUTAGE_TRIES = 3
_STUCK_BEFORE_PAUSE = 3
_AFTER_BUG = 30
_SHOWN_FOR = 30  # A problem stays in /healthz for these seconds past the time when it should have recurred.


@dataclass(slots=True)
class Lane:
    waiting: deque[tuple[Receipt, Job]] = field(default_factory=deque)
    began: float = 0
    """When its current message's turn came."""
    pace: float = 0
    """How long the last one took."""
    recent: list[Stored[KeyRecord]] = field(default_factory=list)
    """The key's records, as the last one left them."""


class Lanes:
    """One queue's deliveries, from their arrival until they are settled."""

    def __init__(
        self,
        pipeline: Pipeline,
        route: Route,
        slots: QueueSlots,
        problems: Problems,
        settle: Settle,
        on_outage: Callable[[Outage], int],
        on_free: Callable[[], None],
    ) -> None:
        """`on_outage` returns the seconds for which to put the delivery off. `on_free` is told when a lane ends."""
        self._pipeline, self._route, self._slots, self._problems = pipeline, route, slots, problems
        self._settle, self._on_outage, self._on_free = settle, on_outage, on_free
        self._fifo = route.queue.fifo
        self._stuck_subject, self._last_stuck = f"{route.name} has a stuck message", ""
        self._stuck_in_a_row: set[str] = set()
        self.open: dict[str, Lane] = {}
        self.tasks = Tasks()
        self.sweeps = 0
        self.finished = 0
        self._gatherer, self._expects_more = pipeline.gatherers[route], False
        self._gatherer.on_join = self._end_vain_wait

    def expect_more(self, polling: bool) -> None:
        """Whether further deliveries may arrive, for which a batch should wait. On Lambda none do."""
        self._expects_more = polling
        self._end_vain_wait()

    async def add(self, receipts: Sequence[Receipt]) -> int:
        """Take the deliveries of one receive, in their order. Returns how many lanes they opened."""
        jobs = await self._pipeline.decode(self._route, [receipt.delivery for receipt in receipts])
        if self._fifo:
            # SQS hands a group out again only once it has taken back what it gave before.
            for group in {r.delivery.group or "" for r in receipts if r.delivery.receives > 1} & self.open.keys():
                self._hand_back(self.open[group])
        before = len(self.open)
        for receipt, job in zip(receipts, jobs, strict=True):
            self._join(receipt, job)
        return len(self.open) - before

    def sweep(self, entry: DueEntry) -> None:
        """Run what the store holds for a key, unless that key has a lane, whose messages will do so anyway."""
        if (key := group_id(entry.key) if self._fifo else entry.key) not in self.open:
            self.open[key] = lane = Lane(began=loop_time())
            self.sweeps += 1
            self.tasks.start(self._run(key, lane, entry))

    def close(self) -> None:
        """Hand back what has not started, and start nothing more."""
        self._slots.close()
        self.hand_back()

    def hand_back(self) -> None:
        self._slots.turn_away()
        for lane in self.open.values():
            self._hand_back(lane)
        self._gatherer.flush()  # Each batch then finds that it may not start.

    def shed(self, lane: Lane, keep: int, seconds: float) -> None:
        """Postpone all but the first `keep` messages that wait in a standard queue's lane."""

        async def put_off(receipt: Receipt, job: Job) -> None:
            self._settle(receipt, await self._postpone(job, seconds * min(receipt.delivery.receives, 10)))

        while len(lane.waiting) > keep:
            count(self._route, "postponed")
            self.tasks.start(put_off(*lane.waiting.pop()))

    def _end_vain_wait(self) -> None:
        """A batch does not wait if the worker is stopping, or if every lane is in it and waiting can only delay."""
        if self._route.batch_size and (gathered := len(self._gatherer)):
            is_complete = gathered >= len(self.open) and (self._gatherer.overdue or not self._expects_more)
            if is_complete or self._slots.closed:
                self._gatherer.flush()

    def _key(self, job: Job) -> str:
        delivery = job.incoming.delivery
        return (delivery.group or "") if self._fifo else job.key or delivery.sqs_id

    def _join(self, receipt: Receipt, job: Job) -> None:
        if (lane := self.open.get(key := self._key(job))) is None:
            lane = self.open[key] = Lane(began=receipt.received)
            self.tasks.start(self._run(key, lane))
        lane.waiting.append((receipt, job))

    async def _run(self, key: str, lane: Lane, due: DueEntry | None = None) -> None:
        try:
            if due:
                await self._sweep(due)
            while lane.waiting:
                await self._take(key, lane, *lane.waiting.popleft())
                now = loop_time()
                lane.pace, lane.began = now - lane.began, now
                if self._route.batch_size and lane.waiting:
                    self._note_if_overdue(now, *lane.waiting[0])
        finally:
            self._hand_back(lane)
            del self.open[key]
            self._on_free()
            self._end_vain_wait()

    def _note_if_overdue(self, now: float, receipt: Receipt, job: Job) -> None:
        """A key has one message in a batch, so a busy key would otherwise get through only one in each `wait`."""
        if job.handler and job.handler.batching and now - receipt.received >= job.handler.batching.wait:
            self._gatherer.overdue = True

    async def _sweep(self, entry: DueEntry) -> None:
        slot = QueueSlot(self._slots)
        try:
            await sweep(self._pipeline, entry, slot)
        except Interrupted:
            pass
        except Exception as error:
            if isinstance(fault := self._note(error), Stuck):
                text = f"{self._route.name}: what is held for {shorten(entry.key, 200)} cannot go on. {fault}"
                self._problems.report(self._stuck_subject, text, _SHOWN_FOR)
            else:
                self._on_outage(fault)
        self.sweeps -= 1
        if slot.timed_out_handler:
            await asyncio.wait([slot.timed_out_handler])

    async def _take(self, key: str, lane: Lane, receipt: Receipt, job: Job) -> None:
        slot, settlement = QueueSlot(self._slots, receipt), None
        try:
            settlement = await self._process(key, lane, receipt, job, slot)
        except Interrupted:
            settlement = _HAND_BACK
        except asyncio.CancelledError:
            settlement = _HAND_BACK
            raise
        finally:
            settled = settlement and self._settle(receipt, settlement)
        if self._fifo and (isinstance(settlement, Hide) or receipt.lost):
            self._hand_back(lane)  # Nothing overtakes it. They come again behind it.
        elif self._fifo and settled and isinstance(settlement, Delete) and settlement.dead_lettered:
            await settled
        if slot.timed_out_handler:
            await asyncio.wait([slot.timed_out_handler])

    async def _process(self, key: str, lane: Lane, receipt: Receipt, job: Job, slot: QueueSlot) -> Settlement | None:
        """None if the message has moved to another lane, because its key was in the body that S3 held."""
        # Trying again from here, once the pause is over, spends none of the receives that SQS counts.
        for tries in range(_OUTAGE_TRIES):
            try:
                if tries and job.batched:  # It is claimed without a slot, so only this makes it wait out the pause.
                    await slot.take()
                    slot.free()
                if job.pointer and not job.incoming.header.wait:
                    job = await self._fetch_body(job, slot)
                    if self._key(job) != key:
                        self._join(receipt, job)
                        return None
                settlement = await process(self._pipeline, job, slot, lane.recent)
            except Interrupted:
                raise
            except Exception as error:
                fault, least = self._note(error), 0 if isinstance(error, Outage) else _AFTER_BUG
                if isinstance(fault, Stuck):
                    # When no message gets through, what stops them is no longer one message's trouble.
                    self._stuck_in_a_row.add(job.id)
                    if len(self._stuck_in_a_row) >= _STUCK_BEFORE_PAUSE:
                        self._on_outage(fault)
                    break
                least = self._on_outage(fault)
            else:
                self.finished += 1
                self._stuck_in_a_row.clear()
                if job.id == self._last_stuck:
                    self._problems.resolve(self._stuck_subject)
                return settlement
        return await self._put_back(job, fault, least)

    async def _fetch_body(self, job: Job, slot: QueueSlot) -> Job:
        """In a slot, so that `concurrency` also limits how many large bodies are being read."""
        await slot.take()
        try:
            return await self._pipeline.fetch_body(job)
        finally:
            slot.free()

    def _note(self, error: Exception) -> Outage:
        count(self._route, "outage")
        if isinstance(error, Outage):
            return error
        log.error("%s: a message could not be processed, and stays on the queue.", self._route.name, exc_info=error)
        return Stuck(describe(error))

    async def _put_back(self, job: Job, fault: Outage, least: int) -> Settlement:
        """It waits longer each time. From the second time on, the trouble has lasted, and shows in /healthz."""
        receives = job.incoming.delivery.receives
        seconds = max(least, min(300, 2 ** min(receives, 9)))
        text = f"waits {seconds} s, and spends no attempt: {fault}"
        log_about(job, job.incoming.header.attempt, logging.WARNING, text)
        if receives > 1:
            self._last_stuck = job.id
            text = f"{self._route.name}: message {shorten(job.id, 200)} cannot go on. {fault}"
            self._problems.show(self._stuck_subject, text, seconds + _SHOWN_FOR)
        return await self._postpone(job, seconds)

    async def _postpone(self, job: Job, wait: float) -> Settlement:
        seconds = math.ceil(min(300, wait))
        with suppress(Outage):
            return await postpone(self._pipeline, job, seconds)
        return Hide(seconds)

    def _hand_back(self, lane: Lane) -> None:
        while lane.waiting:
            self._settle(lane.waiting.popleft()[0], _HAND_BACK)
