"""The loop on which a Sandbox runs lifespans and async handlers."""

import asyncio
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from msgflow.core.spec import AppSpec
from msgflow.worker.services import lifespan_of
from msgflow.worker.threads import EngineThread

PATIENCE = 5  # A worker gets these seconds to stop, which is well past its grace period.


class HandlerLoop:
    def __init__(self) -> None:
        self._thread, self._ending = EngineThread(), asyncio.Event()
        self._lifespans: Future[None] | None = None
        self._unfinished: set[Future[None]] = set()

    def enter_lifespans(self, apps: Sequence[AppSpec]) -> list[AppSpec]:
        """Once, and in one task, as in a process. Returns the apps with lifespans that only hand that on."""
        entered = Future[list[Any]]()

        async def keep_entered() -> None:
            async with AsyncExitStack() as lifespans:
                try:
                    entered.set_result([await lifespans.enter_async_context(lifespan_of(app)) for app in apps])
                except BaseException as error:
                    entered.set_exception(error)
                    return
                await self._ending.wait()

        self._lifespans = self.start(keep_entered())
        pairs = zip(apps, entered.result(), strict=True)
        return [replace(app, lifespan=partial(nullcontext, value)) for app, value in pairs]

    def start(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
        if self._blocked():
            coroutine.close()
            raise AssertionError("drain() gave up: an async handler still blocks the event loop.")
        return asyncio.run_coroutine_threadsafe(coroutine, self._thread.loop)

    def finish(self, future: Future[None]) -> None:
        """Wait for what is about to end, unless a handler blocks the loop."""
        self._unfinished = wait([future], PATIENCE).not_done
        if future.done():
            future.result()

    def close(self) -> None:
        self._thread.loop.call_soon_threadsafe(self._ending.set)
        try:
            if self._lifespans and not self._blocked():
                self._lifespans.result()
        finally:
            self._thread.close()

    def _blocked(self) -> bool:
        return not all(future.done() for future in self._unfinished)
