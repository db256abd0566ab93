"""Stops an async handler, and the tasks that it starts, after their awaits."""

import asyncio
import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

_STOPS_PER_AWAIT = 3  # This limits the tasks that one call starts, so that a wide fan-out does not multiply the runs.
# A transaction chooses its own stops, and one between its two halves would split a commit.
_OF_TRANSACTIONS = ("sqlalchemy.", "msgflow.stores.sql.")


class Await(NamedTuple):
    stack: tuple[tuple[types.CodeType, int], ...]
    on: Literal["lock", "event", "other"]
    """One of asyncio's locks or queues; its Event, through which anyio also waits for sockets; or anything else."""


class Stepping:
    """One call of a handler. Its tasks stop together and go on in their order. Those that outlive it run freely."""

    def __init__(self, pause: Callable[[str], asyncio.Future[None]]) -> None:
        self._pause = pause
        self._gate: asyncio.Future[None] | None = None
        self._stopped: list[asyncio.Future[None]] = []
        self._stops = Counter[Await]()
        self.ended = False
        self.waits_for_scheduler = False
        """Its transaction has stopped, before a write or its commit."""
        self.awaits = Counter[Await]()
        """Where its tasks are now, apart from those that are stopped."""
        self.sleeps: set[asyncio.Future[None]] = set()

    @property
    def paused(self) -> bool:
        return self._gate is not None or self.waits_for_scheduler

    async def run(self, coroutine: Coroutine[Any, Any, Any], *, child: bool = False) -> Any:
        try:
            return await self._drive(coroutine, child)
        finally:
            if not child:
                self.ended = True
                if self._gate and not self._gate.done():
                    self._gate.set_result(None)

    @types.coroutine
    def _drive(self, coroutine: Coroutine[Any, Any, Any], child: bool) -> Generator[Any, None, Any]:
        error: BaseException | None = None
        while True:
            try:
                awaited = coroutine.send(None) if error is None else coroutine.throw(error)
            except StopIteration as stop:
                return stop.value
            frames = list(_frames(coroutine))
            self.awaits[at := _await_in(frames)] += 1
            in_transaction = any(_module(frame).startswith(_OF_TRANSACTIONS) for frame in frames)
            try:
                try:
                    yield awaited
                finally:
                    self.awaits[at] -= 1
                if not (self.ended or self._gate or in_transaction or (child and self._stops[at] >= _STOPS_PER_AWAIT)):
                    self._stops[at] += 1
                    self._gate = self._pause(_place(frames))
                    self._gate.add_done_callback(self._open)
                if self._gate:
                    self._stopped.append(turn := self._gate.get_loop().create_future())
                    yield from turn.__await__()
                error = None
            except GeneratorExit:
                coroutine.close()
                raise
            except BaseException as raised:
                error = raised

    def _open(self, gate: asyncio.Future[None]) -> None:
        stopped, self._stopped, self._gate = self._stopped, [], None
        for turn in stopped:
            if gate.cancelled():
                turn.cancel()
            elif not turn.done():
                turn.set_result(None)


def _frames(coroutine: Any) -> Iterator[types.FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _await_in(frames: list[types.FrameType]) -> Await:
    stack = tuple((frame.f_code, frame.f_lineno) for frame in frames)
    if frames[-1].f_code is asyncio.Event.wait.__code__:
        return Await(stack, "event")
    return Await(stack, "lock" if _module(frames[-1]) in ("asyncio.locks", "asyncio.queues") else "other")


def _place(frames: list[types.FrameType]) -> str:
    """The line in the function that msgflow called last (the handler, or middleware), or that a task began with."""
    ours = max((index for index, frame in enumerate(frames) if _module(frame).startswith("msgflow.")), default=-1)
    frame = frames[min(ours + 1, len(frames) - 1)]
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
