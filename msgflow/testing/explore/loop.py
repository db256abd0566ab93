"""An event loop that can tell when nothing is left to run."""

import asyncio
import inspect
import selectors
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from msgflow.testing.explore.stepping import Await, Stepping

T = TypeVar("T")
PATIENCE = 5  # Real I/O may keep everything else waiting for this many seconds.
_stepping = ContextVar[Stepping | None]("stepping", default=None)


class _Selector(selectors.DefaultSelector):
    """A loop asks its selector to block exactly when it has no callback ready."""

    def __init__(self) -> None:
        super().__init__()
        self.waiter: asyncio.Future[None] | None = None
        self.calls: set[Stepping] = set()
        self.threads = 0
        self.skipped = self.waited = 0.0
        self._waited_out: set[Await] = set()
        """The awaits at which PATIENCE has run out before."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if self.waiter is None or self.waiter.done():
            return [] if timeout == 0 and self.waiter else super().select(timeout)
        free = [call for call in self.calls if not call.paused]
        waits = {at for call in free for at in +call.awaits if self._may_be_io(at, len(free) < len(self.calls))}
        if timeout == 0:
            return super().select(0) if waits or self.threads else []
        if timeout and any(call.sleeps for call in free):
            self.skipped += timeout
            return []
        if (waits or self.threads) and self.waited < PATIENCE:
            began = time.monotonic()
            events = super().select(min(timeout or PATIENCE, PATIENCE - self.waited))
            self.waited = 0 if events else self.waited + time.monotonic() - began
            return events
        self._waited_out |= waits
        self.waiter.set_result(None)
        return []

    def _may_be_io(self, at: Await, another_is_paused: bool) -> bool:
        """If not, it is up to another handler, and no real time need pass."""
        if another_is_paused:
            return at.on != "lock" and at not in self._waited_out
        return at.on == "other" or at not in self._waited_out


class SteppingLoop(asyncio.SelectorEventLoop):
    """A handler's `asyncio.sleep` takes no real time here. Its other I/O is real, and is waited for."""

    def __init__(self) -> None:
        self._idle_selector, self._thread = _Selector(), threading.get_ident()
        super().__init__(self._idle_selector)

    def time(self) -> float:
        return time.monotonic() + self._idle_selector.skipped

    def skip(self, seconds: float) -> None:
        self._idle_selector.skipped += seconds

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        # Only sleeps are skipped. A timeout around real I/O has to leave that I/O its time.
        if (call := _stepping.get()) and getattr(callback, "__name__", "") == "_set_result_unless_cancelled":
            call.sleeps.add(args[0])
            args[0].add_done_callback(call.sleeps.discard)
        return super().call_later(delay, callback, *args, context=context)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if (call := _stepping.get()) is None or call.ended or not inspect.iscoroutine(coro):
            return super().create_task(coro, **options)
        task = super().create_task(call.run(coro, child=True), **options)
        task.add_done_callback(lambda _: coro.close())  # It may be cancelled before it begins.
        return task

    async def quiet(self) -> None:
        """Returns once every task waits for the caller, or for another task."""
        self._idle_selector.waiter, self._idle_selector.waited = self.create_future(), 0
        try:
            await self._idle_selector.waiter
        finally:
            self._idle_selector.waiter = None

    def in_thread(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """The thread is waited for even if its result is cancelled, as a crash does, so that it can roll back."""
        result: asyncio.Future[T] = self.create_future()
        # A stepwise call's thread may be idle, and the call's own await tells when it is not.
        counted = int(_stepping.get() is None)

        def finished(thread: asyncio.Future[T]) -> None:
            self._idle_selector.threads -= counted
            error = thread.exception()
            if not result.done():
                result.set_exception(error) if error else result.set_result(thread.result())

        self._idle_selector.threads += counted
        self.run_in_executor(None, copy_context().run, function).add_done_callback(finished)
        return result

    async def for_the_scheduler(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await it on behalf of a handler's thread or stepwise call, which `quiet` does not wait for meanwhile."""
        if call := _stepping.get():
            call.waits_for_scheduler = True
        self._idle_selector.threads -= not call
        try:
            return await function()
        finally:
            self._idle_selector.threads += not call
            if call:
                call.waits_for_scheduler = False

    def is_current(self) -> bool:
        return threading.get_ident() == self._thread

    def stepwise(
        self, function: Callable[[], Awaitable[T]], pause: Callable[[str], asyncio.Future[None]]
    ) -> asyncio.Task[T]:
        """Start `function`. Whenever an await of its is over, `pause` is told where, and decides when it goes on."""

        async def begin() -> T:
            return await function()

        async def run() -> T:
            _stepping.set(call := Stepping(pause))
            self._idle_selector.calls.add(call)
            try:
                result: T = await call.run(begin())
                return result
            finally:
                self._idle_selector.calls.remove(call)

        return self.create_task(run())
