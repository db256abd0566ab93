"""Workers on the real pipeline, and the moves that a scheduler can make among them."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache, partial
from random import Random
from typing import Any

from msgflow import wire
from msgflow.core.errors import Outage
from msgflow.core.resources import destination_of
from msgflow.core.spec import AppSpec
from msgflow.core.store import Store
from msgflow.deploy.plan import MAX_RECEIVES
from msgflow.pipeline.pipeline import Pipeline
from msgflow.pipeline.ports import Hide, Runtime
from msgflow.pipeline.process import process, sweep
from msgflow.records.formats import NEVER, Addresses, DueEntry, decode
from msgflow.testing.explore.broker import Broker, Entry
from msgflow.testing.explore.stage import Activity, Pause, SimulatedWorker, Stage, current
from msgflow.testing.explore.timers import Timers

_SWEEP_EVERY = 2
_TICK = 10
_MOST_DUE_ENTRIES = 1000
_decoded = lru_cache(_MOST_DUE_ENTRIES)(partial(decode, DueEntry))  # Each is looked at again at nearly every step.


class World:
    """After each move, await `settle` before looking or moving again. Those apps that have a store share `store`."""

    def __init__(
        self,
        apps: Sequence[AppSpec],
        store: Store,
        resources: Mapping[str, Any],
        random: Random,
        max_receives: int = MAX_RECEIVES,
    ) -> None:
        self.stage = Stage(store, lambda outgoing: self.broker.send(outgoing))
        self.broker: Broker = Broker(apps, self.stage, max_receives)
        self.activities: dict[Activity, asyncio.Task[None]] = {}
        self.timers = Timers(apps, store)
        self.pipelines: list[Pipeline] = []
        self._store, self._resources = store, resources
        self._waiting = [(app, Addresses(app.name).waiting) for app in apps if app.holds_messages]
        self._runtime = Runtime(self.stage, lambda _: self.stage, self.stage, self.stage, random)
        self._readers = {destination_of(queue).name: (app, queue) for app in apps for queue in app.queues}
        self._received: list[tuple[str, wire.Delivery]] = []
        self._sweeps: dict[DueEntry, tuple[float, float]] = {}
        """When an entry may be swept again, and the wait that led there."""

    async def settle(self) -> None:
        """Raises whatever the pipeline should not have."""
        await self.stage.loop.quiet()
        # A store call goes on when its caller is cancelled, as it would in its thread.
        self.stage.pauses = [p for p in self.stage.pauses if not (p.kind == "await" and p.result.done())]
        for activity, task in list(self.activities.items()):
            if task.done():
                del self.activities[activity]
                if not task.cancelled():
                    task.result()

    def runnable(self) -> list[Pause]:
        return [pause for pause in self.stage.pauses if pause.activity.worker.stalled_until <= self.stage.time]

    def gathering(self, queue: str | None = None) -> SimulatedWorker | None:
        """A worker in which a batch waits for more messages of that queue, or of any."""
        for worker in (activity.worker for activity in self.activities if not activity.worker.dead):
            for pipeline in worker.pipelines.values():
                for route, gatherer in pipeline.gatherers.items():
                    if len(gatherer) and queue in (None, route.settings.queue.name):
                        return worker
        return None

    def due(self) -> list[tuple[AppSpec, DueEntry]]:
        return [(app, due) for at, app, due in self._due_entries() if at <= self.stage.time]

    def next_time(self) -> float | None:
        """When the passing of time next makes a difference."""
        now = self.stage.time
        times = [entry.visible_at for entry in self.broker.fronts()]
        times += [at for at, woken in self.stage.sleepers if not woken.done()]
        times += [at for at, _, _ in self._due_entries()]
        times += [max(activity.worker.stalled_until, now + _TICK) for activity in self.activities]
        return min((time for time in times if now < time < NEVER), default=None)

    def has_repeats(self) -> bool:
        """Whether a queue has a message that a worker has received before."""
        received = {(queue, wire.read(delivery).header.id) for queue, delivery in self._received}
        queued = (entry for name in self.broker.settings for entry in self.broker.queues[name])
        return any((entry.queue, wire.read(entry.delivery).header.id) in received for entry in queued)

    def deliver(self, entry: Entry, worker: SimulatedWorker) -> Activity | None:
        if (delivery := self.broker.receive(entry)) is None:
            return None
        self._received.append((entry.queue, delivery))
        app, queue = self._readers[entry.queue]
        pipeline, activity = self._pipeline(worker, app), Activity(worker, entry, delivery, queue.visibility)
        route = next(route for route in pipeline.routes.values() if route.queue is queue)

        async def run() -> None:
            try:
                settlement = await process(pipeline, route.decode(wire.read(delivery)), activity, [])
            except Outage:
                settlement = Hide(1)
            if isinstance(settlement, Hide):
                await self.stage.pause(
                    "settle", settlement, partial(self.broker.hide, entry, delivery, settlement.seconds)
                )
            else:
                await self.stage.pause("settle", settlement, partial(self.broker.delete, entry))

        return self._start(activity, run)

    def sweep(self, app: AppSpec, due: DueEntry, worker: SimulatedWorker) -> Activity:
        # An entry that a sweep leaves as it is waits for a lease to end. Looking ever less often keeps runs short.
        wait = self._sweeps[due][1] * 2 if due in self._sweeps else _SWEEP_EVERY
        self._sweeps[due] = (self.stage.time + wait, min(wait, 60))
        activity = Activity(worker)
        return self._start(activity, partial(sweep, self._pipeline(worker, app), due, activity))

    def resume(self, pause: Pause) -> Exception | None:
        """Let it happen. Returns the error that its caller gets, if any."""
        self.stage.pauses.remove(pause)
        pause.activity.has_effects |= pause.kind in ("commit", "send")
        try:
            result = pause.action()
        except Exception as error:
            if not pause.result.done():
                pause.result.set_exception(error)
            return error
        if not pause.result.done():
            pause.result.set_result(result)
        return None

    def crash(self, worker: SimulatedWorker) -> None:
        worker.dead = True
        for pause in self.stage.pauses:
            if pause.activity.worker is worker:
                pause.result.cancel()  # A transaction's thread may be waiting for it.
        self.stage.pauses = [pause for pause in self.stage.pauses if pause.activity.worker is not worker]
        for activity, task in self.activities.items():
            if activity.worker is worker:
                self.lapse(activity)
                task.cancel()

    def lapse(self, activity: Activity) -> None:
        """Its delivery is no longer renewed."""
        if activity.entry and activity.delivery and math.isinf(activity.entry.visible_at):
            self.broker.hide(activity.entry, activity.delivery, activity.visibility)

    def advance(self, time: float) -> None:
        if not self.stage.pauses:
            self.stage.loop.skip(time - self.stage.time)  # So that a handler that waits for ever times out.
        self.stage.time = time
        for at, woken in self.stage.sleepers:
            if at <= time and not woken.done():
                woken.set_result(None)
        self.stage.sleepers = [(at, woken) for at, woken in self.stage.sleepers if not woken.done()]

    async def close(self) -> None:
        if self.activities:
            for worker in {activity.worker for activity in self.activities}:
                self.crash(worker)
            await self.settle()

    def _start(self, activity: Activity, work: Callable[[], Awaitable[None]]) -> Activity:
        async def run() -> None:
            current.set(activity)
            try:
                await work()
            except Outage:
                self.lapse(activity)

        self.activities[activity] = asyncio.create_task(run())
        return activity

    def _pipeline(self, worker: SimulatedWorker, app: AppSpec) -> Pipeline:
        if app.name not in worker.pipelines:
            settings = {queue: self.broker.settings[destination_of(queue).name] for queue in app.queues}
            worker.pipelines[app.name] = Pipeline(app, settings, self._runtime, self._resources.get(app.name))
            self.pipelines.append(worker.pipelines[app.name])
        return worker.pipelines[app.name]

    def _due_entries(self) -> list[tuple[float, AppSpec, DueEntry]]:
        return [
            (max(due.due, self._sweeps.get(due, (0, 0))[0]), app, due)
            for app, waiting in self._waiting
            for due in map(_decoded, self._store.scan(waiting, limit=_MOST_DUE_ENTRIES))
        ]
