"""Calls a blocking store from an event loop. On SQL, the reads and the commits of many messages share statements."""

import asyncio
from collections.abc import Awaitable, Sequence
from functools import partial
from itertools import chain
from typing import Protocol

from msgflow.core.batcher import Batcher
from msgflow.core.errors import ConfigError, Locked, Outage
from msgflow.core.store import Address, DynamoItem, Record, Runner, SqlBacked, Store, Write

_BATCHES_IN_FLIGHT = 2
_LONGEST_LOCK = 300  # After these seconds the database ends even an async handler's stalled commit.


class StoreCalls(Protocol):
    """A Store's methods, awaitable. A call goes on even if its caller is cancelled."""

    def get(self, addresses: Sequence[Address]) -> Awaitable[list[Record | None]]: ...

    def scan(self, partition: str, after: str, before: str, limit: int) -> Awaitable[list[Record]]: ...

    def commit(self, writes: Sequence[Write], items: Sequence[DynamoItem] = ()) -> Awaitable[None]: ...

    def renew(self, writes: Sequence[Write]) -> Awaitable[None]:
        """A commit that does not wait behind the others."""


def calls_to(store: Store, runner: Runner) -> StoreCalls:
    return SharedCalls(store, runner) if isinstance(store, SqlBacked) else SingleCalls(store, runner)


class SingleCalls:
    """DynamoDB's transactions cost double and fail together, so there each call is a request of its own."""

    def __init__(self, store: Store, runner: Runner) -> None:
        self._store, self._runner = store, runner

    def get(self, addresses: Sequence[Address]) -> Awaitable[list[Record | None]]:
        return self._runner.in_thread(partial(self._store.get, addresses))

    def scan(self, partition: str, after: str, before: str, limit: int) -> Awaitable[list[Record]]:
        return self._runner.in_thread(partial(self._store.scan, partition, after=after, before=before, limit=limit))

    def commit(self, writes: Sequence[Write], items: Sequence[DynamoItem] = ()) -> Awaitable[None]:
        return self._runner.in_thread(partial(self._store.commit, writes, items))

    def renew(self, writes: Sequence[Write]) -> Awaitable[None]:
        return self.commit(writes)


class SharedCalls(SingleCalls):
    """Sends whatever has gathered while the previous batches ran, so a lone message never waits."""

    def __init__(self, store: SqlBacked, runner: Runner) -> None:
        super().__init__(store, runner)
        self._sql = store
        self._reads = Batcher(self._get_many, size=store.batch_size, in_flight=_BATCHES_IN_FLIGHT)
        self._commits = Batcher(self._commit_many, size=store.batch_size, in_flight=_BATCHES_IN_FLIGHT)
        self._renewals = Batcher(self._commit_many, size=store.batch_size, in_flight=1)

    async def get(self, addresses: Sequence[Address]) -> list[Record | None]:
        try:
            return await self._reads.submit(addresses)
        except ConfigError as error:
            if isinstance(error, Outage):
                raise
            return await super().get(addresses)  # The record that could not be read may be another message's.

    async def commit(self, writes: Sequence[Write], items: Sequence[DynamoItem] = ()) -> None:
        if error := await self._commits.submit(writes):
            await self._repeat_if_locked(writes, error)

    async def renew(self, writes: Sequence[Write]) -> None:
        if error := await self._renewals.submit(writes):
            await self._repeat_if_locked(writes, error)

    async def _repeat_if_locked(self, writes: Sequence[Write], error: Exception | None) -> None:
        """Alone, and without keeping a connection, so that a frozen worker's locks hold up no other message."""
        waited = 0.0
        while isinstance(error, Locked):
            if waited > _LONGEST_LOCK:
                raise Outage("Another transaction has kept a record of the store locked for minutes.")
            await asyncio.sleep(seconds := min(waited, 2))
            waited += seconds + 0.1
            [error] = await self._commit_many([writes])
        if error:
            raise error

    async def _get_many(self, reads: list[Sequence[Address]]) -> list[list[Record | None]]:
        addresses = list(dict.fromkeys(chain.from_iterable(reads)))
        found = dict(zip(addresses, await super().get(addresses), strict=True))
        return [[found[address] for address in read] for read in reads]

    def _commit_many(self, commits: list[Sequence[Write]]) -> Awaitable[list[Exception | None]]:
        return self._runner.in_thread(partial(self._sql.commit_many, commits))
