"""Runs one attempt of a handler: its middleware, its timeout and its in-process tries."""

import asyncio
import concurrent.futures
import copy
import inspect
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt

from msgflow.aws import wire
from msgflow.aws.compose import compose, destination
from msgflow.aws.wire import Packet
from msgflow.core import telemetry
from msgflow.core.context import AttributeValues, Context
from msgflow.core.errors import ConfigError, Conflict, Defer, MsgflowError, Outage, Reject
from msgflow.core.message import Message
from msgflow.core.resources import Queue, Topic, prefixed
from msgflow.core.spec import AppSpec, Handler
from msgflow.core.state import State
from msgflow.core.store import DynamoItem, Transaction
from msgflow.core.text import digest
from msgflow.core.time import Duration
from msgflow.pipeline import state as states
from msgflow.pipeline.causes import describe
from msgflow.pipeline.ports import Interrupted, Runtime, Turn
from msgflow.pipeline.routing import Job


class HandlerTimeout(TimeoutError):
    pass


class HandlerExit(Exception):
    """Stands in for SystemExit and the like, which must fail an attempt and not end the worker."""


@dataclass
class Effects:
    """What one try wants committed."""

    app: AppSpec
    origin: tuple[str | None, ...]
    state: Any = None
    packets: list[Packet] = field(default_factory=list)
    items: list[DynamoItem] = field(default_factory=list)
    transaction: Transaction | None = None
    open: bool = True

    def publish(
        self, target: Queue | Topic, message: Message, delay: Duration | None, attributes: AttributeValues | None
    ) -> str:
        self._check_open()
        id = str(uuid.UUID(digest(prefixed(self.app.name), *self.origin, len(self.packets))))
        self.packets.append(compose(destination(target), message, id, delay, attributes))
        return id

    def dynamo_write(self, item: Mapping[str, Any]) -> None:
        self._check_open()
        if self.app.store is None:
            raise ConfigError("ctx.dynamo_write joins the store's commit. Pass App(..., store=DynamoStore(...)).")
        self.app.store.check(None)
        self.items.append(copy.deepcopy(item))

    def _check_open(self) -> None:
        if not self.open:
            raise MsgflowError("This Context's run is over, so the effect would be lost. Use it before returning.")


@dataclass
class Run:
    app: AppSpec
    runtime: Runtime
    resources: Any
    turn: Turn
    job: Job
    handler: Handler
    attempt: int
    token: str
    """The message's id, or its idempotency key."""
    stored: Any = None
    """The entity's State."""
    leftover: asyncio.Task[None] | None = None
    """Ends with a handler that has outlived its timeout."""

    async def execute(self, commit: Callable[[Effects], Awaitable[None]]) -> None:
        """Raises what the last try or its commit raised."""
        if sent_at := self.job.letter.delivery.sent_at:
            telemetry.lag.record(max(0, self.runtime.clock.now() - sent_at), self.job.route.labels)
        policy = self.handler.retry
        if not policy.immediate:
            return await self._try(commit)
        final = (
            Defer,
            Reject,
            Outage,
            Conflict,
            Interrupted,
            HandlerTimeout,
            asyncio.CancelledError,
            *policy.give_up_on,
        )
        retry = retry_if_exception(lambda error: not isinstance(error, final) and self.turn.time_left() > 0)
        return await AsyncRetrying(stop=stop_after_attempt(1 + policy.immediate), retry=retry, reraise=True)(
            self._try, commit
        )

    async def _try(self, commit: Callable[[Effects], Awaitable[None]]) -> None:
        effects = Effects(self.app, (self.job.route.name, self.job.type, self.token), self.stored)
        if self.app.store and self.handler.signature.session:
            effects.transaction = await self.app.store.begin(self.handler.signature.session, self.runtime.runner)
        ended = concurrent.futures.Future[None]()
        try:
            if (error := await self._call(effects, ended)) is not None:
                raise effects.transaction.blame(error) if effects.transaction else error
            if effects.packets:
                bucket = self.app.payload_bucket and prefixed(self.app.payload_bucket)
                effects.packets = await self.runtime.transport.fit(effects.packets, bucket)
            await commit(effects)
        finally:
            effects.open = False
            if not (ended.done() or ended.cancel()):
                self.leftover = asyncio.create_task(self._clean_up_after(ended, effects.transaction))
                self.turn.keep(self.leftover)
            elif effects.transaction:
                await effects.transaction.close()

    async def _clean_up_after(self, ended: concurrent.futures.Future[None], transaction: Transaction | None) -> None:
        await asyncio.wrap_future(ended)
        if transaction:
            await transaction.close()

    async def _call(self, effects: Effects, ended: concurrent.futures.Future[None]) -> Exception | None:
        """The handler's error comes back as a value, because futures cannot carry every kind."""
        errors: list[Exception] = []

        def in_thread() -> None:
            if ended.set_running_or_notify_cancel():
                with _Capture(errors, ended), self._scope(effects, errors) as (_, call), _Capture(errors):
                    self._refuse_awaitable(call())

        async def on_loop() -> None:
            if ended.set_running_or_notify_cancel():
                with _Capture(errors, ended), self._scope(effects, errors) as (context, call), _Capture(errors):
                    try:
                        await self._chain(0, context, call)
                    except asyncio.CancelledError:
                        if (task := asyncio.current_task()) and task.cancelling():
                            raise Interrupted from None  # Its loop is shutting down, which is no fault of its own.
                        raise

        runner, limit = self.runtime.runner, min(self.handler.timeout, self.turn.time_left())
        try:
            async with asyncio.timeout(limit):
                direct = not (self.handler.signature.is_async or self.app.middleware)
                await (runner.in_thread(in_thread) if direct else runner.on_loop(on_loop))
        except TimeoutError:
            if limit < self.handler.timeout and self.turn.late:
                return Interrupted()
            return HandlerTimeout(f"{self.handler.signature.name} timed out after {limit:g} s.")
        return errors[0] if errors else None

    @contextmanager
    def _scope(self, effects: Effects, errors: list[Exception]) -> Iterator[tuple[Context[Any], Callable[[], Any]]]:
        """Around the user's code, on its own thread. That code's exception is in `errors` afterwards."""
        job, signature = self.job, self.handler.signature
        context = Context(
            id=job.id,
            type=job.type,
            key=job.key,
            attempt=self.attempt,
            queue=job.route.name,
            attributes=job.letter.values,
            resources=self.resources,
            _effects=effects,
        )
        began, labels = time.perf_counter(), job.route.labels
        try:
            with telemetry.span(labels, parent=job.letter.text(wire.TRACE), id=job.id) as span:
                state = State(states.restore(signature.state, self.stored)) if signature.state else None
                given = {
                    "context": context,
                    "state": state,
                    "session": effects.transaction and effects.transaction.session,
                }
                arguments = {name: given[kind] for name, kind in signature.parameters.items()}
                yield context, partial(self.handler.function, job.message, **arguments)
                if errors:
                    labels = {**labels, "error.type": type(errors[0]).__name__}
                    telemetry.fail(span, labels["error.type"], describe(errors[0]))
                elif signature.state and state:
                    effects.state = states.dump(signature.state, state.value, self.stored)
        except BaseException as error:
            labels = {**labels, "error.type": type(error).__name__}
            raise
        finally:
            effects.open = False
            telemetry.handler_time.record(time.perf_counter() - began, labels)

    async def _chain(self, index: int, context: Context[Any], call: Callable[[], Any], *_: object) -> None:
        if index < len(self.app.middleware):
            await self.app.middleware[index](context, partial(self._chain, index + 1, context, call))
        elif self.handler.signature.is_async:
            await call()
        else:
            await self._in_thread(call)

    async def _in_thread(self, call: Callable[[], Any]) -> None:
        errors: list[Exception] = []

        def run() -> None:
            with _Capture(errors):
                self._refuse_awaitable(call())

        thread = self.runtime.runner.in_thread(run)
        try:
            await asyncio.shield(thread)
        except asyncio.CancelledError:
            await asyncio.wait([thread])  # A thread cannot be stopped, and the run is not over until it returns.
            raise
        if errors:
            raise errors[0]

    def _refuse_awaitable(self, result: object) -> None:
        if result is not None and inspect.isawaitable(result):
            getattr(result, "close", bool)()
            raise TypeError(f"{self.handler.signature.name} returned an awaitable. Declare it with async def.")


class _Capture:
    """Not a generator: `contextmanager` assigns to the exceptions that it passes on, which a frozen one refuses."""

    def __init__(self, errors: list[Exception], ended: concurrent.futures.Future[None] | None = None) -> None:
        self._errors, self._ended = errors, ended

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            self._errors.append(error)
        elif error is not None:
            self._errors.append(HandlerExit(f"The handler raised {error!r}."))
            self._errors[-1].__cause__ = error
        if self._ended:
            self._ended.set_result(None)
        return True
