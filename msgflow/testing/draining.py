"""Runs a real worker on local AWS until nothing is left to do, skipping the time that it would spend waiting."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import as_completed

from msgflow import wire
from msgflow.core.spec import AppSpec
from msgflow.core.time import SystemClock
from msgflow.records.formats import NEVER
from msgflow.testing.handler_loop import HandlerLoop
from msgflow.testing.local import LocalAws
from msgflow.testing.results import not_granted
from msgflow.wire import Delivery
from msgflow.worker.relay import Relay
from msgflow.worker.timer_relay import TimerRelay
from msgflow.worker.worker import Worker

_LOOK_EVERY = 0.002
_FLOW_PER_MESSAGE = 10
_AT_ONCE = 0.01


class LocalClock(SystemClock):
    def __init__(self, aws: LocalAws) -> None:
        self._aws = aws

    def now(self) -> float:
        return self._aws.now()


class Draining:
    """With `advance`, it also fires the timers and ticks of that many seconds."""

    def __init__(
        self, aws: LocalAws, apps: Sequence[AppSpec], limit: int, timeout: float, advance: float | None = None
    ) -> None:
        self._aws, self._limit, self._timeout = aws, limit, timeout
        self._worker = Worker(apps, grace=0.5, clock=LocalClock(aws), long_polls=False, fires_timers=False)
        self._to_skip = advance
        """Real time does not count against it, so a slow handler cannot push a timer past the end."""
        self._finished, self._deadline = -1, 0.0

    def run(self, handlers: HandlerLoop, queued: int) -> None:
        """In the test's thread, so that it can give up on a handler that blocks the handlers' loop."""
        worker = self._worker
        serving = handlers.start(worker.serve())
        try:
            while not (worker.started.wait(_LOOK_EVERY) or serving.done()):
                pass
            if worker.thread and not serving.done():
                idle = self._until_idle(self._limit + _FLOW_PER_MESSAGE * queued)
                next(as_completed([serving, asyncio.run_coroutine_threadsafe(idle, worker.thread.loop)])).result()
        except BaseException:
            worker.stop()
            handlers.finish(serving)
            raise
        worker.stop()
        serving.result()

    def warnings(self) -> list[str]:
        pipelines = {poller.pipeline for poller in self._worker.pollers}
        used = [(pipeline.app, pipeline.targets) for pipeline in pipelines]
        used += [(relay.app, relay.targets) for relay in [*self._worker.relays, *self._worker.timer_relays]]
        return list({text for app, targets in used for text in not_granted(app, targets)})

    async def _until_idle(self, most: int) -> None:
        """On the engine's loop, so that nothing starts between finding the worker idle and skipping time."""
        while True:
            self._give_up_if_stuck(most)
            if self._idle() and 0 not in self._waits():
                dues = [await sweeper.next_due() for sweeper in self._worker.sweepers]
                for sweeper, due in zip(self._worker.sweepers, dues, strict=True):
                    if due and due <= self._aws.now():
                        await sweeper.sweep(whole=True)
                before = self._outcomes()  # A handler that runs meanwhile may add to an outbox, or set a timer.
                timer_due, relay = await self._next_timer()
                if self._idle() and not await self._relay() and self._idle() and self._outcomes() == before:
                    waits = [wait for wait in self._waits() if wait is not None]
                    waits += [due - self._aws.now() for due in dues if due and due < NEVER]
                    until_timer = timer_due - self._aws.now()
                    if relay and until_timer <= min(waits, default=math.inf):
                        self._skip(until_timer)
                        fired = await self._fire(relay)
                        # Handlers that set timers in a circle come to an end only if time passes.
                        most += _FLOW_PER_MESSAGE * fired if until_timer > _AT_ONCE else 0
                    elif waits:
                        self._skip(min(waits))
                    else:
                        self._skip(self._to_skip or 0)
                        return
            for poller, wait in zip(self._worker.pollers, self._waits(), strict=True):
                if wait == 0:
                    poller.wake()
            await asyncio.sleep(_LOOK_EVERY)

    async def _next_timer(self) -> tuple[float, TimerRelay | None]:
        """When the first timer or tick is due that is to fire in this run, and whose it is."""
        if self._to_skip is not None:
            dues = {relay: await relay.next_due() for relay in self._worker.timer_relays}
            if dues and (due := min(dues.values())) <= self._aws.now() + self._to_skip:
                return due, min(dues, key=dues.__getitem__)
        return math.inf, None

    async def _fire(self, relay: TimerRelay) -> int:
        await relay.make_ticks()
        fired = await _flush(relay)
        self._deadline = time.monotonic() + self._timeout if fired else self._deadline
        return fired

    def _skip(self, seconds: float) -> None:
        self._aws.skip(seconds := max(0, seconds))
        if self._to_skip is not None:
            self._to_skip -= seconds

    async def _relay(self) -> bool:
        """Returns whether anything left the apps' outboxes."""
        return sum([await _flush(relay) for relay in self._worker.relays]) > 0

    def _outcomes(self) -> Counter[str]:
        return sum((poller.route.outcomes for poller in self._worker.pollers), Counter[str]())

    def _give_up_if_stuck(self, most: int) -> None:
        outcomes = self._outcomes()
        if outcomes["handled"] > most:
            raise AssertionError(
                f"drain() gave up after {most} handler runs: the flow looks endless. {self._busy()} "
                "Look for handlers that publish in a circle, or pass drain(limit=...)."
            )
        finished = outcomes.total() - outcomes["outage"] - outcomes["postponed"]
        if finished != self._finished:
            self._finished, self._deadline = finished, time.monotonic() + self._timeout
        if time.monotonic() > self._deadline:
            raise AssertionError(f"drain() gave up: nothing finished for {self._timeout:g} s. {self._busy()}")
        if problems := self._worker.problems():
            raise AssertionError(f"drain() gave up: the worker is stalled. {' '.join(problems)}")

    def _idle(self) -> bool:
        return all(poller.idle for poller in self._worker.pollers)

    def _waits(self) -> list[float | None]:
        """For each poller, the seconds until its queue has a message for it, or None if it is empty or paused."""
        waits = []
        for poller in self._worker.pollers:
            visible, delay = self._aws.next_visible(poller.route.settings.queue.name), poller.throttle.delay()
            waits.append(None if visible is None or delay == math.inf else max(visible, delay))
        return waits

    def _busy(self) -> str:
        parts = []
        for poller in self._worker.pollers:
            name = poller.route.settings.queue.name
            recent = [wire.read(Delivery.from_sqs(m)) for m in self._aws.accepted("queue", name)[-50:]]
            types = ", ".join(sorted({incoming.text(wire.TYPE) or "untyped" for incoming in recent}))
            running = f", now at {', '.join(list(poller.lanes.open)[:3])}" if poller.lanes.open else ""
            if poller.route.outcomes or running:
                parts.append(f"{name} has handled {poller.route.outcomes['handled']} ({types}){running}.")
        return " ".join(parts)


async def _flush(relay: Relay) -> int:
    sent = await relay.flush(side_by_side=False) if await relay.in_use() else 0
    if troubles := relay.troubles():
        raise AssertionError(f"drain() gave up. {troubles[0]}")
    return sent
