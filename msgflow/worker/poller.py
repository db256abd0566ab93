"""Polls one queue, as fast as its lanes can take messages."""

import asyncio
import math
import uuid
from contextlib import suppress
from functools import partial

from msgflow.aws.directory import Location
from msgflow.aws.errors import AwsError, SetupError
from msgflow.aws.sqs import LOCAL_AWS, POLLER, SqsClient
from msgflow.core.causes import describe
from msgflow.core.errors import Outage
from msgflow.core.tasks import Tasks, Warnings, log
from msgflow.core.text import shorten
from msgflow.core.time import loop_time
from msgflow.pipeline.decode import Route
from msgflow.pipeline.pipeline import Pipeline
from msgflow.wire import Delivery
from msgflow.wire.limits import BATCH_ENTRIES
from msgflow.worker.demand import Demand, needs_single_receives
from msgflow.worker.freezes import FreezeDetector
from msgflow.worker.health import Problems
from msgflow.worker.lanes import Lanes
from msgflow.worker.receipts import Receipts
from msgflow.worker.slots import ProcessSlots, QueueSlots
from msgflow.worker.throttle import Throttle
from msgflow.worker.watchdog import Watchdog

_POLL_MARGIN = 3
_MAX_PAUSE = 20
_MOST_EXTRA_POLLS = 200  # Each is a connection, and a process may often open only 1,024 files.
_TICK = 0.25


class Poller:
    def __init__(
        self,
        pipeline: Pipeline,
        route: Route,
        at: Location,
        sqs: SqsClient,
        renewals: SqsClient,
        process_slots: ProcessSlots,
        throttle: Throttle,
        problems: Problems,
        poll_seconds: int,
    ) -> None:
        queue = route.queue
        self.pipeline, self.route = pipeline, route
        self._at, self._sqs, self._poll_seconds = at, sqs, poll_seconds
        self._slots, self._process = QueueSlots(queue.concurrency, process_slots), process_slots
        # Polls do not overlap in a Sandbox, so that a test sees the same order every time.
        self._demand = Demand(queue.concurrency, queue.fifo, parallel=poll_seconds > 0)
        self._demand.batch_size = route.batch_size
        self._per_start = min(handler.batching.size if handler.batching else 1 for handler in route.handlers)
        self.receipts = Receipts(at, queue.visibility, sqs, renewals, self._on_settled)
        self.lanes = Lanes(pipeline, route, self._slots, problems, self.receipts.settle, self._on_outage, self._on_free)
        self._polls, self._chores = Tasks(), Tasks()
        self.throttle, throttle.on_halt = throttle, self.lanes.hand_back
        self.polling = 0
        self._asked = 0
        """How many messages the polls in progress can bring."""
        self._dry = False
        self._local_id: dict[str, str] = {}
        """What names this poller's polls. It stays empty unless local AWS has answered one."""
        self._warnings = Warnings(10)
        self._batch = BATCH_ENTRIES
        self._poll_failures = 0
        self._freezes = FreezeDetector(2 * _TICK)
        self._pause, self._finished = 0.0, -1
        self._problems = problems
        self.refused: asyncio.Future[SetupError | None] = asyncio.get_running_loop().create_future()
        """Ends with the first answer to a poll: None, or the reason why this worker can never have one."""

    def start(self) -> None:
        attempts = max(handler.retry.attempts for handler in self.route.handlers)
        limit = self.route.settings.max_receives
        if self.route.queue.fifo and needs_single_receives(limit, attempts):
            self._batch = 1
            log.warning(
                "%s: its maxReceiveCount of %d could dead-letter messages for the failures of those ahead of them, "
                "so they are received one at a time, which is slow. %s",
                *(self.route.name, limit, "Raise it to 1000." if limit < 1000 else "Allow fewer attempts."),
            )
        name, repeat = self.route.name, self._problems.repeat
        watch = partial(self._watch, Watchdog(self.route, self._slots, self.lanes, self._problems))
        self._chores.start(
            repeat(f"{name}: renewing", self.receipts.renew, every=min(1, self.route.queue.visibility / 10))
        )
        self._chores.start(repeat(f"{name}: watching the handlers", watch, every=_TICK))
        self._pump()
        if not self.polling:
            self.refused.set_result(None)  # The queue is paused or its rate is used up, and the worker is well.

    async def stop(self, grace: float) -> None:
        """The order matters, and docs/architecture.md gives it."""
        deadline = loop_time() + grace
        self.lanes.close()
        if self._local_id and self._poll_seconds:
            self._chores.start(self._end_local_polls())
        # An abandoned poll would still take messages, and hide them for a whole visibility timeout.
        await self._polls.wait(max(grace, self._poll_seconds + 0.5))
        self._polls.cancel()
        await self.lanes.tasks.wait(deadline - loop_time())
        if running := list(self.lanes.open):
            keys = shorten(", ".join(map(ascii, running)), 300)
            log.warning("%s: out of grace, so these stay on the queue: %s", self.route.name, keys)
            self.lanes.tasks.cancel()
            await self.lanes.tasks.wait(1)
        await self.receipts.finish(max(2, deadline - loop_time()))
        # Renewals stop last: one that lapsed earlier would hand a running message to another worker.
        self._chores.cancel()

    async def _end_local_polls(self) -> None:
        """SQS has no such call. On local AWS it spares each test the wait for its last poll."""
        with suppress(Outage):
            await self._sqs.call("end_polls", self._at, self._local_id)

    @property
    def idle(self) -> bool:
        return not (self.receipts.count or self.lanes.open or self.polling)

    def wake(self) -> None:
        """With `poll_seconds` 0, as in a Sandbox, polling rests after an empty reply until this is called."""
        self._dry = False
        self._pump()

    def _pump(self) -> None:
        slots, receipts = self._slots, self.receipts
        while not (slots.closed or slots.paused or self._dry or slots.kept == slots.size) and self._demand.wants_poll(
            self.polling, len(self.lanes.open), receipts.count, receipts.bytes, slots.seconds
        ):
            if self.polling and self._process.extra_polls >= _MOST_EXTRA_POLLS:
                break
            size = self._batch
            if self.throttle.limits and not (size := int(min(size, self._room(receipts.count + self._asked)))):
                break
            self._process.extra_polls += self.polling > 0
            self.polling, self._asked = self.polling + 1, self._asked + size
            self._polls.start(self._poll(size))
        self.lanes.expect_more(self.polling > 0)

    def _room(self, messages: int) -> float:
        """The throttle counts starts, and one start takes a whole batch. A trial after failures takes one message."""
        gatherer = self.pipeline.gatherers[self.route]
        if self._per_start == 1 or gatherer.failing:
            return self.throttle.room(messages)
        batches, rest = divmod(max(0, messages - gatherer.running), self._per_start)
        return max(0, self.throttle.room(batches) * self._per_start - rest)

    def _on_settled(self) -> None:
        """While nothing can be deleted, each message that ran would come back, and leave one more retry copy."""
        subject = f"{self.route.name} deletes"
        if cause := self.receipts.undeletable:
            self._problems.report(subject, f"{self.route.name} cannot delete what it has finished. {cause}")
        else:
            self._problems.resolve(subject)
        # If only some entries fail, the deliveries stay hidden and the others can still be deleted.
        if cause and self.receipts.whole_calls_fail:
            self._slots.paused.add("deletes")
        elif "deletes" in self._slots.paused:
            self._unpause("deletes")
        self._pump()

    def _unpause(self, reason: str) -> None:
        self._slots.paused.remove(reason)
        self._slots.grant()
        self._pump()

    def _on_free(self) -> None:
        if not self.lanes.open:
            self.receipts.flush()  # Nothing more is coming to fill the batch.
        self._pump()

    async def _poll(self, size: int) -> None:
        try:
            deliveries, received = await self._receive(size)
        except Exception as error:  # Also a reply that cannot be read, which must not end the polling.
            await self._poll_failed(
                error if isinstance(error, Outage) else Outage(f"A poll failed: {describe(error)}.")
            )
        else:
            if not self.refused.done():
                self.refused.set_result(None)
            self._poll_failures = 0
            self._problems.resolve(f"{self.route.name} polls")
            self._dry = not (deliveries or self._poll_seconds)
            receipts = [self.receipts.admit(delivery, received) for delivery in deliveries]
            if receipts and self.throttle.limits:
                self.throttle.note_receive()
            self._demand.received(size, len(receipts), await self.lanes.add(receipts))
            if self._slots.closed:
                self.lanes.close()
            elif self.throttle.paused:
                self.lanes.hand_back()
        finally:
            self.polling, self._asked = self.polling - 1, self._asked - size
            self._process.extra_polls -= self.polling > 0
        self._pump()

    async def _receive(self, size: int) -> tuple[list[Delivery], float]:
        # The first poll does not wait, so that a missing permission shows at once.
        wait = self._poll_seconds if self.refused.done() else 0
        params = {
            "MaxNumberOfMessages": size,
            "WaitTimeSeconds": wait,
            "VisibilityTimeout": self.route.queue.visibility,
            "MessageAttributeNames": ["All"],
            "MessageSystemAttributeNames": [
                "ApproximateReceiveCount",
                "MessageGroupId",
                "SentTimestamp",
                "AWSTraceHeader",
            ],
        }
        asked = loop_time()
        try:
            async with asyncio.timeout(wait + _POLL_MARGIN):
                reply = await self._sqs.call("receive_message", self._at, params | self._local_id)
        except TimeoutError:
            raise AwsError(f"SQS did not answer a poll within {wait + _POLL_MARGIN} s.") from None
        if LOCAL_AWS in reply and not self._local_id:
            self._local_id = {POLLER: uuid.uuid4().hex}
        # If this process was frozen while the reply waited, the deliveries are older than they look.
        return [Delivery.from_sqs(m) for m in reply.get("Messages", ())], max(asked, self._freezes.earliest_arrival())

    async def _poll_failed(self, error: Outage) -> None:
        if isinstance(error, SetupError) and not self.refused.done():
            self.refused.set_result(error)
            self.lanes.close()
            return
        self._demand.width = 1
        self._poll_failures += 1
        self._warnings.warn("poll", f"{self.route.name}: {error} Polling goes on.")
        if self._poll_failures > 2 or not getattr(error, "code", ""):
            self._problems.show(f"{self.route.name} polls", f"{self.route.name}: {error}")
        until = loop_time() + min(_MAX_PAUSE, 0.05 * 2 ** min(self._poll_failures, 10))
        while loop_time() < until and not self._slots.closed:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    def _on_outage(self, error: Outage) -> int:
        """Stop receiving and starting, so that an outage does not use up the receives of the whole backlog."""
        self._warnings.warn("outage", f"{self.route.name} is paused, and no attempt is spent: {error}")
        if "outage" not in self._slots.paused:
            # While other messages get through, the trouble is this one's, and they should hardly notice.
            relapse, self._finished = self._finished == self.lanes.finished, self.lanes.finished
            self._pause = min(_MAX_PAUSE, self._pause * 2) if relapse else 0.1
            self._slots.paused.add("outage")
            self._chores.start(self._resume(error))
        return math.ceil(self._pause)

    async def _resume(self, error: Outage) -> None:
        subject = f"{self.route.name} outage"
        try:
            while True:
                if self._pause > 1:
                    self._problems.show(subject, f"{self.route.name}: {error}")
                await asyncio.sleep(self._pause)
                try:
                    return await self.pipeline.probe()
                except Outage as again:
                    error, self._pause = again, min(5, self._pause * 2)
        finally:
            self._problems.resolve(subject)
            self._unpause("outage")

    async def _watch(self, watchdog: Watchdog) -> None:
        now, receipts = self._freezes.beat(), self.receipts
        watchdog.check_stuck(now)
        self._pump()  # A hung handler may have given its slot back.
        crowded = self._demand.is_full(receipts.count, receipts.bytes, self._slots.seconds)
        watchdog.check_slow_keys(now, receipts.count, crowded=crowded)
