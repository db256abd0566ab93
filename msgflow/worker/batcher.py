"""Gathers single requests into batches."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from msgflow.aws.limits import BATCH_ENTRIES
from msgflow.worker.tasks import Tasks

T = TypeVar("T")


class Batcher(Generic[T]):
    """Sends a batch when it is full, or `linger` seconds after its first item."""

    def __init__(self, send: Callable[[list[T]], Coroutine[Any, Any, None]], linger: float, tasks: Tasks) -> None:
        self._send = send
        self._linger = linger
        self._tasks = tasks
        self._items: list[T] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, item: T) -> None:
        self._items.append(item)
        if len(self._items) >= BATCH_ENTRIES:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._linger, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        items, self._items, self._timer = self._items, [], None
        if items:
            self._tasks.start(self._send(items))
