"""The AWS Lambda entry: the worker's lanes and pipeline, without its polling."""

import asyncio
import atexit
import math
import os
from collections import deque
from collections.abc import Container, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

from msgflow.core.checks import check_together
from msgflow.core.errors import ConfigError, MsgflowError, Outage
from msgflow.core.spec import AppSpec
from msgflow.core.tasks import Warnings, log
from msgflow.core.text import printable
from msgflow.core.time import SystemClock, loop_time
from msgflow.pipeline.decode import Route
from msgflow.pipeline.pipeline import Pipeline
from msgflow.pipeline.ports import Hide, Settlement
from msgflow.wire import Delivery
from msgflow.worker.health import Problems
from msgflow.worker.held_gauge import HeldGauge
from msgflow.worker.lambda_events import Record, deliveries_of, records_of
from msgflow.worker.lanes import Lanes
from msgflow.worker.receipts import Receipt, Receipts
from msgflow.worker.relay import Relay, all_ended
from msgflow.worker.services import Services, lifespan_of
from msgflow.worker.slots import ProcessSlots, QueueSlots
from msgflow.worker.sweeper import Sweeper
from msgflow.worker.threads import EngineThread, Threads
from msgflow.worker.throttle import Host, Throttles

_RESERVE = 1  # The handlers do not get the last second, which is needed to record a timeout and to answer.
_AFTER_OUTAGE = 20
_IDS_KEPT = 10_000
_CLOSE_SECONDS = 5


class LambdaEntry:
    """Lives as long as the execution environment, and so do the lifespan, the loop and the clients."""

    def __init__(self, app: AppSpec) -> None:
        if reads := app.kafka_subscriptions:
            raise ConfigError(
                f"The app {app.name!r} reads the Kafka topic {reads[0].topic.name!r}, and a Lambda function cannot "
                "stay in a consumer group. Run it with `msgflow run`."
            )
        check_together([app])
        self._app = app
        self._loop = asyncio.Runner()
        self._thread = EngineThread()
        self._lifespan = AsyncExitStack()
        self._entered: tuple[Threads, Any] | None = None
        self._services: Services | None = None
        self._pipeline: Pipeline | None = None
        self._throttles: Throttles | None = None
        self._held_gauge: HeldGauge | None = None
        self._met = deque[str](maxlen=_IDS_KEPT)
        """The messages of the latest invocations."""
        self._pid = os.getpid()
        atexit.register(self._close)

    def invoke(self, event: object, context: Any) -> dict[str, Any]:
        left = context.get_remaining_time_in_millis() / 1000 if context else math.inf
        failed = self._loop.run(self._invoke(records_of(event), self._thread.loop.time() + left))
        return {"batchItemFailures": [{"itemIdentifier": id} for id in failed]}

    def _close(self) -> None:
        # A forked child inherits this hook, but not the engine's thread.
        if os.getpid() == self._pid:
            self._loop.run(asyncio.wait_for(self._lifespan.aclose(), _CLOSE_SECONDS))
            if self._services:
                asyncio.run_coroutine_threadsafe(self._services.close(), self._thread.loop).result(_CLOSE_SECONDS)
            # Closing the Runner could start a thread, which Python refuses while it exits.
            self._loop.get_loop().close()

    async def _invoke(self, records: Sequence[Record] | None, deadline: float) -> list[str]:
        if self._entered is None:
            resources = await self._lifespan.enter_async_context(lifespan_of(self._app))
            self._entered = Threads(), resources
        failed: list[str] = await self._thread.run(self._handle(*self._entered, records, deadline))
        return failed

    async def _handle(
        self, threads: Threads, resources: Any, records: Sequence[Record] | None, deadline: float
    ) -> list[str]:
        services = self._services = self._services or Services(threads, SystemClock())
        relays = records is None and self._app.store is not None
        try:
            pipeline = self._pipeline = self._pipeline or await services.pipeline(self._app, resources)
        except MsgflowError:
            if relays:  # One missing target must not keep the others' messages unsent, nor silence the alarm.
                with suppress(MsgflowError):
                    await _relay(services, self._app, deadline)
            raise
        throttles = self._throttles = self._throttles or Throttles(pipeline, Host.LAMBDA)
        await throttles.catch_up()
        process_slots, batches = ProcessSlots(), {}
        for route in pipeline.routes.values():
            at = await services.sender.directory.locate(route.settings.queue)
            receipts = Receipts(at, route.queue.visibility, services.queues, services.renewals, lambda: None)
            batches[route.settings.queue.name] = _Batch(pipeline, route, receipts, process_slots, deadline)
        if relays and batches:
            sweeper = Sweeper(pipeline, {batch.name: batch.lanes for batch in batches.values()}, services.runtime)
            await sweeper.purge()
            await sweeper.sweep()
            gauge = self._held_gauge = self._held_gauge or HeldGauge(pipeline)
            with suppress(TimeoutError):
                # The relay comes next, and must keep most of the time.
                await asyncio.wait_for(gauge.measure(), min(3600, deadline - loop_time()) / 4)
        if relays:
            await _relay(services, self._app, deadline)
        by_queue, failed = deliveries_of(records or (), batches)
        for name, deliveries in by_queue.items():
            await batches[name].add(deliveries, self._met)
            self._met.extend(delivery.sqs_id for delivery in deliveries)
        watching = asyncio.create_task(throttles.watch(Problems()))
        try:
            await asyncio.gather(*(batch.finish() for batch in batches.values()))
        finally:
            watching.cancel()
        failed |= {id for batch in batches.values() for id in batch.unsettled.values()}
        return [id for id in dict.fromkeys(record["messageId"] for record in records or ()) if id in failed]


async def _relay(services: Services, app: AppSpec, deadline: float) -> None:
    """It stops in time to confirm what it has sent and to count what is left. The next invocation goes on."""
    outbox, timers = services.relay(app, Problems()), services.timer_relay(app, Problems())
    seconds = min(3600, deadline - _RESERVE - loop_time())
    end = loop_time() + seconds

    async def flush(relay: Relay) -> None:
        winding_down = asyncio.get_running_loop().call_later(seconds * 0.7, relay.wind_down)
        if await relay.in_use():
            await relay.flush()
        winding_down.cancel()

    with suppress(TimeoutError):
        async with asyncio.timeout(seconds * 0.85):
            try:
                await timers.make_ticks()
            except MsgflowError as error:  # One schedule's failure must not keep the rest unsent.
                log.error("%s", printable(str(error)))
            await all_ended(flush(outbox), flush(timers))
    with suppress(TimeoutError):
        async with asyncio.timeout_at(end):
            await outbox.measure()
    for text in [*outbox.troubles()[:1], *timers.troubles()[:1]]:
        log.warning("%s", printable(text))


class _Batch:
    """Lambda deletes whatever the reply does not list, and keeps the batch hidden while the function runs."""

    def __init__(
        self, pipeline: Pipeline, route: Route, receipts: Receipts, process_slots: ProcessSlots, deadline: float
    ) -> None:
        self.name, self._fifo = route.name, route.queue.fifo
        self._receipts, self._deadline = receipts, deadline
        self._slots = QueueSlots(route.queue.concurrency, process_slots)
        self._slots.deadline = deadline - _RESERVE
        self._slots.least = 2 - _RESERVE
        self._warnings = Warnings(10)
        self.lanes = Lanes(pipeline, route, self._slots, Problems(), self._settle, self._on_outage, lambda: None)
        self.unsettled: dict[Receipt, str] = {}

    async def add(self, deliveries: Sequence[Delivery], met: Container[str]) -> None:
        receipts = [self._receipts.admit(delivery, loop_time()) for delivery in deliveries]
        groups = set[str | None]()
        for receipt in receipts:
            delivery, receipt.hidden_until = receipt.delivery, math.inf
            self.unsettled[receipt] = delivery.sqs_id
            # One that is behind another of its FIFO group has been received before, but has not run.
            if delivery.receives > 1 and delivery.sqs_id not in met and not (self._fifo and delivery.group in groups):
                receipt.unseen_receives = delivery.receives - 1
            groups.add(delivery.group)
        await self.lanes.add(receipts)

    async def finish(self) -> None:
        await self.lanes.tasks.wait(self._left(_RESERVE / 2))
        self.lanes.tasks.cancel()
        await self.lanes.tasks.wait(self._left(_RESERVE / 3))
        await self._receipts.finish(self._left(_RESERVE / 5))

    def _left(self, reserve: float) -> float:
        return min(3600, self._deadline - reserve - loop_time())

    def _settle(self, receipt: Receipt, settlement: Settlement) -> asyncio.Future[None]:
        if isinstance(settlement, Hide):
            return self._receipts.settle(receipt, settlement)
        del self.unsettled[receipt]
        done = asyncio.get_running_loop().create_future()
        done.set_result(None)
        return done

    def _on_outage(self, error: Outage) -> int:
        """Lambda cannot pause its polling, so the message stays away for a while."""
        self._warnings.warn("outage", f"{self.name}: a message is put off, and no attempt is spent: {error}")
        return _AFTER_OUTAGE
