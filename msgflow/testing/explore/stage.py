"""The pipeline's ports, simulated. Each call to the store or to AWS stops until the scheduler lets it happen."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from msgflow.core.errors import Reject
from msgflow.core.store import Address, DynamoItem, Record, Store, Write
from msgflow.core.time import Timer
from msgflow.pipeline.pipeline import Pipeline
from msgflow.testing.explore.broker import Entry
from msgflow.testing.explore.loop import SteppingLoop
from msgflow.wire import Delivery, Outgoing
from msgflow.wire.payloads import Pointer, check_size

T = TypeVar("T")
_EPOCH = 4_000_000_000.0  # It is far ahead, so that no real store finds a record expired.


@dataclass(eq=False)
class SimulatedWorker:
    number: int
    pipelines: dict[str, Pipeline] = field(default_factory=dict)
    dead: bool = False
    stalled_until: float = 0


@dataclass(eq=False)
class Activity:
    """A worker's handling of one delivery, or its sweep of one key. It is the pipeline's Slot."""

    worker: SimulatedWorker
    entry: Entry | None = None
    delivery: Delivery | None = None
    visibility: float = 0
    alone: bool = False
    lost: bool = False
    unseen_receives: int = 0
    ran: bool = False
    """A handler has started, and its result is not yet written."""
    has_effects: bool = False
    """It has done something that a crash would not undo, since the scheduler last reset this."""
    timed_out_handler: asyncio.Future[None] | None = None

    async def take(self, *, alone: bool = False) -> None:
        self.alone = alone

    def free(self) -> None:
        """There are no slots to free: the scheduler alone limits what runs."""

    free_early = free

    @property
    def late(self) -> bool:
        return False

    def time_left(self) -> float:
        return float("inf")


@dataclass(eq=False)
class Pause:
    """Something that an activity is about to do."""

    activity: Activity
    kind: str
    """One of get, scan, commit, send and settle; or await or write, which are a handler's own."""
    subject: Any
    """The addresses, writes, outgoing message, settlement or place in the code."""
    action: Callable[[], Any]
    result: asyncio.Future[Any]


current = ContextVar[Activity]("activity")


class Stage:
    """The Clock, Runner, StoreCalls and Sender of all simulated workers."""

    def __init__(self, store: Store, send: Callable[[Outgoing], None]) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, SteppingLoop)
        self.loop = loop
        self.time = _EPOCH
        self.pauses: list[Pause] = []
        self.sleepers: list[tuple[float, asyncio.Future[None]]] = []
        self._store, self._send = store, send

    def pause(self, kind: str, subject: Any, action: Callable[[], Any] = bool) -> asyncio.Future[Any]:
        pause = Pause(current.get(), kind, subject, action, self.loop.create_future())
        if pause.activity.worker.dead:
            pause.result.cancel()
        else:
            self.pauses.append(pause)
        return pause.result

    def now(self) -> float:
        return self.time

    async def sleep(self, seconds: float) -> None:
        woken = self.loop.create_future()
        self.sleepers.append((self.time + seconds, woken))
        await woken

    def call_later(self, seconds: float, function: Callable[[], None]) -> Timer:
        woken = self.loop.create_future()
        woken.add_done_callback(lambda _: None if woken.cancelled() else function())
        self.sleepers.append((self.time + seconds, woken))
        return woken

    def get(self, addresses: Sequence[Address]) -> Awaitable[list[Record | None]]:
        return self.pause("get", addresses, partial(self._store.get, addresses))

    def scan(self, partition: str, after: str, before: str, limit: int) -> Awaitable[list[Record]]:
        return self.pause(
            "scan", partition, partial(self._store.scan, partition, after=after, before=before, limit=limit)
        )

    def commit(self, writes: Sequence[Write], items: Sequence[DynamoItem] = ()) -> Awaitable[None]:
        return self.pause("commit", writes, partial(self._store.commit, writes, items))

    def renew(self, writes: Sequence[Write]) -> Awaitable[None]:
        return self.commit(writes)

    def in_thread(self, function: Callable[[], T]) -> asyncio.Future[T]:
        return self.loop.in_thread(function)

    def on_loop(self, function: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        result: asyncio.Future[T] = self.loop.create_future()
        task = self.loop.stepwise(function, partial(self.pause, "await"))
        task.add_done_callback(
            lambda _: None if result.done() or task.cancelled() else result.set_result(task.result())
        )
        return result

    async def offload_large(self, messages: Sequence[Outgoing], bucket: str | None) -> list[Outgoing]:
        """With a bucket, a large body simply stays in its message."""
        if not bucket:
            for outgoing in messages:
                check_size(outgoing, None)
        return list(messages)

    async def send(self, messages: Sequence[Outgoing]) -> None:
        for outgoing in messages:
            await self.pause("send", outgoing, partial(self._send, outgoing))

    async def fetch(self, pointer: Pointer) -> bytes:
        raise Reject("The body is in S3, which explore does not simulate. Test it in a Sandbox.")
