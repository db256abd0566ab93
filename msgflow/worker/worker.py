"""A worker's life: start, serve, stop."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any

from msgflow.core.checks import check_together, chosen_queues
from msgflow.core.errors import ConfigError
from msgflow.core.spec import AppSpec
from msgflow.core.tasks import Tasks, log
from msgflow.core.time import SystemClock
from msgflow.pipeline.pipeline import Pipeline
from msgflow.worker.health import Problems
from msgflow.worker.poller import Poller
from msgflow.worker.relay import Relay
from msgflow.worker.services import Services, lifespan_of, patiently
from msgflow.worker.slots import ProcessSlots
from msgflow.worker.sweeper import Sweeper
from msgflow.worker.threads import EngineThread, Threads
from msgflow.worker.throttle import Host, Throttles
from msgflow.worker.timer_relay import TimerRelay

if TYPE_CHECKING:
    from msgflow.worker.kafka_relay import KafkaRelay

GRACE = 25
_POLL_SECONDS = 10  # This is below SQS's longest, because a stop has to wait for the polls in progress.


class Worker:
    """Handlers run on the loop that calls `serve`. All else runs on the engine's, which they cannot block."""

    def __init__(
        self,
        apps: Sequence[AppSpec],
        *,
        queues: Sequence[str] = (),
        grace: float = GRACE,
        clock: SystemClock | None = None,
        long_polls: bool = True,
        fires_timers: bool = True,
    ) -> None:
        check_together(apps)
        self._apps = [app for app in apps if app.handlers or app.store]
        if not self._apps:
            raise ConfigError("There is nothing to run: no app has a handler. Import the modules that declare them.")
        self._queues = chosen_queues(apps, queues)
        if queues:
            # An app without handlers is there to relay, and no choice of queues could name it.
            self._apps = [app for app in self._apps if not app.queues or self._queues.intersection(app.queues)]
        self.grace = grace
        self._poll_seconds = max(1, min(_POLL_SECONDS, int(grace / 2))) if long_polls else 0
        self._clock = clock or SystemClock()
        self._stopping = asyncio.Event()
        self._problems = Problems()
        self.thread: EngineThread | None = None
        self.pollers: list[Poller] = []
        self._throttles: list[Throttles] = []
        self.sweepers: list[Sweeper] = []
        self.relays: list[Relay] = []
        self._kafka_relays: list[KafkaRelay] = []
        self.timer_relays: list[TimerRelay] = []
        self._fires_timers = fires_timers
        self.started = threading.Event()
        """Set once every queue has answered a poll."""
        self.stopping = threading.Event()
        """Set once no further poll will begin."""

    def problems(self) -> list[str]:
        """Why it is unhealthy, if it is. Thread-safe."""
        found = self._problems.current()
        return found if found or self.started.is_set() else ["The worker has not polled yet."]

    @property
    def polling(self) -> bool:
        return any(poller.polling for poller in self.pollers)

    def stop(self) -> None:
        """Begin a graceful stop. Thread-safe, and works while a handler blocks its loop."""
        if self.thread is None:
            self._stopping.set()
        else:
            with suppress(RuntimeError):  # It has stopped already.
                self.thread.loop.call_soon_threadsafe(self._stopping.set)

    async def serve(self) -> None:
        async with AsyncExitStack() as stack:
            resources = [await stack.enter_async_context(lifespan_of(app)) for app in self._apps]
            threads, self.thread = Threads(), EngineThread(self._clock.new_loop())
            stack.callback(threads.close)
            stack.callback(self.thread.close)
            services = self.thread.run(self._run(threads, resources))
            try:
                await asyncio.shield(services)
                return
            except asyncio.CancelledError:
                self.stop()
                await services
        # Raised only now, so that a lifespan's clean-up runs as after any orderly end.
        raise asyncio.CancelledError

    async def _run(self, threads: Threads, resources: list[Any]) -> None:
        services, sweeps = Services(threads, self._clock), Tasks()
        starting = asyncio.create_task(self._start(services, resources, sweeps))
        stopping = asyncio.create_task(self._stopping.wait())
        try:
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
            await stopping
            log.info("Stopping: finishing what has started, for up to %g s.", self.grace)
        finally:
            starting.cancel()
            for throttles in self._throttles:
                throttles.close()
            sweeps.cancel()
            parts: list[Poller | Relay | KafkaRelay] = [
                *self.pollers,
                *self.relays,
                *self.timer_relays,
                *self._kafka_relays,
            ]
            stopped = asyncio.gather(*(part.stop(self.grace) for part in parts))
            await asyncio.sleep(0)
            self.stopping.set()
            await stopped
            await services.close()
            for store in {app.store for app in self._apps if app.store}:
                with suppress(TimeoutError):
                    await asyncio.wait_for(store.release(threads), 1)

    async def _start(self, services: Services, resources: list[Any], sweeps: Tasks) -> None:
        process_slots = ProcessSlots()
        pipelines = [await services.pipeline(app, given) for app, given in zip(self._apps, resources, strict=True)]
        for pipeline in pipelines:
            self._throttles.append(
                throttles := Throttles(pipeline, Host.WORKER if self._poll_seconds else Host.SANDBOX)
            )
            await throttles.catch_up()
            sweeps.start(throttles.watch(self._problems))
            lanes = {}
            for name, route in pipeline.routes.items():
                if route.queue not in self._queues:
                    continue  # Its route stays, because an entity can hold messages from several queues.
                at = await services.sender.directory.locate(route.settings.queue)
                await services.renewals.prepare(at.region)  # Now, and not when a renewal is urgent.
                poller = Poller(
                    pipeline,
                    route,
                    at,
                    services.queues,
                    services.renewals,
                    process_slots,
                    throttles.by_queue[name],
                    self._problems,
                    self._poll_seconds,
                )
                self.pollers.append(poller)
                lanes[name] = poller.lanes
            if pipeline.app.store:
                self.relays.append(services.relay(pipeline.app, self._problems))
                self.timer_relays.append(services.timer_relay(pipeline.app, self._problems))
            if pipeline.app.store and lanes:
                self.sweepers.append(Sweeper(pipeline, lanes, services.runtime))
            await self._add_kafka_relays(pipeline, services)
        for poller in self.pollers:
            poller.start()
        for kafka_relay in self._kafka_relays:
            kafka_relay.start()
        for sweeper in self.sweepers:
            sweeper.start(sweeps, self._problems)
        for relay in [*self.relays, *(self.timer_relays if self._fires_timers else ())]:
            relay.start()
        for answer in asyncio.as_completed([poller.refused for poller in self.pollers]):
            if error := await answer:
                raise error
        self.started.set()
        names = ", ".join(poller.route.settings.queue.name for poller in self.pollers)
        log.info("Listening on %s.", names or "no queue, and relaying the outbox")

    async def _add_kafka_relays(self, pipeline: Pipeline, services: Services) -> None:
        for subscription in pipeline.app.kafka_subscriptions:
            if subscription.queue in self._queues:
                from msgflow.worker.kafka_relay import KafkaRelay  # It needs the `kafka` extra.

                self._kafka_relays.append(relay := KafkaRelay(subscription, pipeline, services, self._problems))
                await patiently(relay.check)
