"""Stops an async handler, and the tasks that it starts, after each of their awaits."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Line = tuple[types.CodeType, int]


@dataclass(eq=False)
class Stepping:
    """One call of a handler. Tasks that outlive it run on freely."""

    pause: Callable[[str], Awaitable[None]]
    """Is told where an await is over, and decides when its task goes on."""
    ended: bool = False
    paused: int = 0
    waits: list[Line] = field(default_factory=list)
    """Where its tasks wait for what may be real I/O."""
    sleeps: list[asyncio.Future[None]] = field(default_factory=list)

    async def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return await self._drive(coroutine)

    @types.coroutine
    def _drive(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, None, Any]:
        error: BaseException | None = None
        while True:
            try:
                awaited = coroutine.send(None) if error is None else coroutine.throw(error)
            except StopIteration as stop:
                return stop.value
            frames = list(_frames(coroutine))
            try:
                yield from self._wait(awaited, frames[-1])
                if not self.ended:
                    yield from self._pause(_place(frames))
                error = None
            except BaseException as raised:
                error = raised

    def _wait(self, awaited: Any, frame: types.FrameType) -> Generator[Any, None, None]:
        if _module(frame) in ("asyncio.locks", "asyncio.queues"):  # These are up to another task.
            yield awaited
            return
        self.waits.append(line := (frame.f_code, frame.f_lineno))
        try:
            yield awaited
        finally:
            self.waits.remove(line)

    def _pause(self, place: str) -> Generator[Any, None, None]:
        self.paused += 1
        try:
            yield from self.pause(place).__await__()
        finally:
            self.paused -= 1


def _frames(coroutine: Any) -> Iterator[types.FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _place(frames: list[types.FrameType]) -> str:
    """The line in the function that msgflow called last (the handler, or middleware), or that a task began with."""
    ours = max((index for index, frame in enumerate(frames) if _module(frame).startswith("msgflow.")), default=-1)
    frame = frames[min(ours + 1, len(frames) - 1)]
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
