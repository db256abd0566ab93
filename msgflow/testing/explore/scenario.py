"""One run from start to check: fresh store, fresh lifespans, fresh queues."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING, Any

from msgflow.app import App, spec_of, swapped
from msgflow.core.checks import check_together
from msgflow.core.errors import ConfigError
from msgflow.core.message import Message
from msgflow.core.resources import Queue, Topic, destination_of
from msgflow.core.spec import AppSpec, Handler, Lifespan
from msgflow.core.store import OnFrameworksConnections, Store
from msgflow.stores.records import REMEMBER
from msgflow.testing.explore.end import EndState
from msgflow.testing.explore.offline import LocalDynamo
from msgflow.testing.explore.schedule import RunSchedule
from msgflow.testing.explore.search import Trial
from msgflow.testing.explore.stage import current
from msgflow.testing.explore.store import AppStore, RunRecords
from msgflow.testing.explore.story import Story, current_story
from msgflow.testing.explore.timers import LEFT_WAITING, MOST_FIRED
from msgflow.testing.explore.world import World
from msgflow.testing.results import bucket_of, not_granted, raw_message, undeclared
from msgflow.wire.compose import compose, destination

if TYPE_CHECKING:
    from msgflow.testing.explore.sql import RunDatabase


class _NoJitter(Random):
    """Equal waits end together, so the search gets to put them in every order."""

    def random(self) -> float:
        return 0


class Scenario:
    def __init__(
        self,
        apps: Sequence[App],
        messages: Sequence[tuple[Queue | Topic, Message | str | Mapping[str, Any]]],
        check: Callable[[Any], object],
        lifespan: Lifespan | None,
        dynamo: LocalDynamo,
    ) -> None:
        self._dynamo = dynamo
        self._database: RunDatabase | None = None
        self._apps, self._check, self._lifespan = apps, check, lifespan
        self._specs = [replace(spec, handlers=tuple(map(_watched, spec.handlers))) for spec in map(spec_of, apps)]
        check_together(self._specs)
        if on_django := next((spec for spec in self._specs if isinstance(spec.store, OnFrameworksConnections)), None):
            raise ConfigError(
                f"explore cannot undo the ORM writes of the app {on_django.name!r}. Test it in a Sandbox."
            )
        self._messages = [
            raw_message(destination(to), message, f"m{n}")
            if isinstance(message, str | Mapping)
            else compose(destination(to), message, f"m{n}")
            for n, (to, message) in enumerate(messages, 1)
        ]
        queues = [queue for spec in self._specs for queue in spec.queues]
        read = {*map(destination_of, queues), *(destination_of(topic) for q in queues for topic in q.subscribe)}
        if unread := next((outgoing.to for outgoing in self._messages if outgoing.to not in read), None):
            raise ConfigError(f"No handler here reads the {unread}. Subscribe a queue to it, or pass its app as well.")
        self._remember = max((spec.store.remember for spec in self._specs if spec.store), default=REMEMBER)
        self.warnings: set[str] = set()
        """Why a pass may mean less than it seems to."""

    @asynccontextmanager
    async def with_database(self, template: Store | None) -> AsyncIterator[None]:
        """Runs take place inside this block. SQLAlchemy is imported only if they need it."""
        async with AsyncExitStack() as stack:
            declared = [spec.store for spec in self._specs if _takes_sessions(spec)]
            if template or declared:
                from msgflow.testing.explore.sql import copies_of

                self._database = await stack.enter_async_context(copies_of(template, declared))
            yield

    async def run(self, trial: Trial) -> None:
        """Sets the trial's story, and its failure if it has one."""
        store, story = RunRecords(self._dynamo, self._remember), Story()
        trial.story = story
        current_story.set(story)
        specs = [replace(spec, store=self._store_of(spec, store)) for spec in self._specs]
        async with AsyncExitStack() as stack:
            stack.callback(self._dynamo.erase)
            for app, spec in zip(self._apps, specs, strict=True):
                stack.enter_context(swapped(app, spec))
            resources = await self._enter_lifespans(specs, stack)
            world = World(specs, store, resources, _NoJitter())
            if self._database:
                self._database.reset(world.stage)
            session = self._database and stack.enter_context(self._database.session())
            stack.push_async_callback(world.close)
            for outgoing in await world.stage.offload_large(self._messages, bucket_of(specs)):
                world.broker.send(outgoing)
            await RunSchedule(world, trial, story).play()
            if store.refused:
                raise store.refused
            if not trial.failure:
                trial.failure = await self._judge(EndState(specs, world.broker, resources, self._dynamo, session))
            if world.timers.fired >= MOST_FIRED and world.timers.first():
                self.warnings.add(LEFT_WAITING)
            known = world.broker.declared
            for pipeline in world.pipelines:
                self.warnings.update(not_granted(pipeline.app, pipeline.targets))
                known |= {(to.kind, to.name) for to in pipeline.targets}
            self.warnings.update(undeclared(*target) for target in world.broker.sent.keys() - known)

    def _store_of(self, spec: AppSpec, records: RunRecords) -> Store | None:
        if spec.store and self._database and _takes_sessions(spec):
            return self._database.store_for(spec.store, records)
        return spec.store and AppStore(spec.store, records)

    async def _enter_lifespans(self, specs: Sequence[AppSpec], stack: AsyncExitStack) -> dict[str, Any]:
        if self._lifespan:
            return dict.fromkeys((spec.name for spec in specs), await stack.enter_async_context(self._lifespan()))
        return {spec.name: await stack.enter_async_context(spec.lifespan()) for spec in specs if spec.lifespan}

    async def _judge(self, end: EndState) -> BaseException | None:
        try:
            result = self._check(end)
            if (await result if inspect.isawaitable(result) else result) is False:
                return AssertionError("check returned False.")
        except (KeyboardInterrupt, SystemExit, asyncio.CancelledError, ConfigError):
            raise
        except BaseException as error:  # pytest.fail raises no Exception.
            return error
        return None


def _takes_sessions(spec: AppSpec) -> bool:
    return any(handler.signature.session for handler in spec.handlers)


def _watched(handler: Handler) -> Handler:
    def function(message: Any, **arguments: Any) -> Any:
        activity = current.get()
        activity.ran = activity.has_effects = True
        current_story.get().does(activity, f"starts {handler.signature.name}({message!r:.120})")
        return handler.function(message, **arguments)

    return replace(handler, function=function)
