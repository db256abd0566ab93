"""An event loop that can tell when nothing is left to run, and can stop a handler at each of its awaits."""

import asyncio
import selectors
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
_PATIENCE = 5  # Seconds for which real I/O may keep everything else waiting.
_in_handler = ContextVar("in_handler", default=False)


class _Selector(selectors.DefaultSelector):
    """A loop asks its selector to block exactly when it has no callback ready."""

    def __init__(self) -> None:
        super().__init__()
        self.waiter: asyncio.Future[None] | None = None
        self.sleeps: list[asyncio.Future[None]] = []
        self.outside = 0
        """How many handlers wait for something that the simulation does not control."""
        self.skipped = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if self.waiter is None or self.waiter.done():
            return [] if timeout == 0 and self.waiter else super().select(timeout)
        if timeout == 0:
            return super().select(0) if self.outside else []
        if self.outside:
            self.sleeps = [sleep for sleep in self.sleeps if not sleep.done()]
            if self.sleeps and timeout:
                self.skipped += timeout
                return []
            if timeout is not None and timeout < _PATIENCE:
                return super().select(timeout)
            if events := super().select(_PATIENCE):
                return events
        self.waiter.set_result(None)
        return []


class SteppingLoop(asyncio.SelectorEventLoop):
    """A handler's `asyncio.sleep` takes no real time here. Its other I/O is real, and is waited for."""

    def __init__(self) -> None:
        self._watch = _Selector()
        super().__init__(self._watch)

    def time(self) -> float:
        return time.monotonic() + self._watch.skipped

    def skip(self, seconds: float) -> None:
        self._watch.skipped += seconds

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        # Only sleeps are skipped. A timeout around real I/O has to leave that I/O its time.
        if _in_handler.get() and getattr(callback, "__name__", "") == "_set_result_unless_cancelled":
            self._watch.sleeps.append(args[0])
        return super().call_later(delay, callback, *args, context=context)

    async def quiet(self) -> None:
        """Returns once every task waits for the caller, or for another task."""
        self._watch.waiter = self.create_future()
        try:
            await self._watch.waiter
        finally:
            self._watch.waiter = None

    def in_thread(self, function: Callable[[], T]) -> asyncio.Future[T]:
        def finished(_: object) -> None:
            self._watch.outside -= 1

        self._watch.outside += 1
        future = self.run_in_executor(None, copy_context().run, function)
        future.add_done_callback(finished)
        return future

    def stepwise(
        self, function: Callable[[], Awaitable[T]], pause: Callable[[str], Awaitable[None]]
    ) -> asyncio.Task[T]:
        """Start `function`. Whenever an await of its is over, `pause` is told where, and decides when it goes on."""

        async def call() -> T:
            return await function()

        async def run() -> T:
            _in_handler.set(True)
            result: T = await self._drive(call(), pause)
            return result

        return self.create_task(run())

    @types.coroutine
    def _drive(
        self, coroutine: Coroutine[Any, Any, Any], pause: Callable[[str], Awaitable[None]]
    ) -> Generator[Any, None, Any]:
        error: BaseException | None = None
        while True:
            try:
                awaited = coroutine.send(None) if error is None else coroutine.throw(error)
            except StopIteration as stop:
                return stop.value
            frames = list(_frames(coroutine))
            # A lock or a queue is up to another handler, which may well be paused.
            outside = _module(frames[-1]) not in ("asyncio.locks", "asyncio.queues")
            try:
                self._watch.outside += outside
                try:
                    yield awaited
                finally:
                    self._watch.outside -= outside
                yield from pause(_place(frames)).__await__()
                error = None
            except BaseException as raised:
                error = raised


def _frames(coroutine: Any) -> Iterator[types.FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _place(frames: list[types.FrameType]) -> str:
    """The line in the function that msgflow called last: the handler, or middleware around it."""
    ours = max(index for index, frame in enumerate(frames) if _module(frame).startswith("msgflow."))
    frame = frames[min(ours + 1, len(frames) - 1)]
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
