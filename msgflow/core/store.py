"""The contract of a store: compare-and-swap on opaque records. What they mean is the pipeline's business."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from msgflow.core.signature import Signature

T = TypeVar("T")
DynamoItem = Mapping[str, Any]
END = "\x7f"
"""Sorts after every address."""
ADDRESSES_PER_READ = 10
"""The most that `Store.get` takes, except on SQL."""


class Address(NamedTuple):
    """Both parts are printable ASCII, from 1 to 512 characters."""

    partition: str
    sort: str


@dataclass(frozen=True, slots=True)
class Record:
    address: Address
    revision: str
    """A unique token. A lease renewal keeps it, and every other write replaces it."""
    data: str
    expires: float | None = None
    """When the store may drop the record, in epoch seconds. It may be days late, so readers check for themselves."""


@dataclass(frozen=True, slots=True)
class Write:
    """Replace `old`, whose revision must still be the stored one, with `new`. None is no record, but never both."""

    address: Address
    old: Record | None
    new: Record | None
    overwrites: bool = False
    """Write `new`, which must be small, whatever is stored. `old` is None then."""


class Append(NamedTuple):
    """A new record for the end of a partition. The database chooses its sort key, so that they are in commit order."""

    partition: str
    data: str
    sort: str | None = None
    """With this it goes to that place instead, over any record that is there."""
    expires: float | None = None


class Horizon(NamedTuple):
    """Two sort keys that tell a reader of appended records, at one instant, how far it may go."""

    settled: str
    """No transaction will commit a record before this one any more."""
    newest: str
    """Whatever has committed is before this one, and whatever is appended later is after it."""


class Runner(Protocol):
    """Where code runs that must not run on the engine's loop. Cancelling a future does not stop its code."""

    def in_thread(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Start blocking code at once, with the caller's context variables."""

    def on_loop(self, function: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        """Start a coroutine on the handlers' loop."""


class Blocking(Protocol):
    async def __call__(self, function: Callable[[], T], /) -> T:
        """Run blocking code in the handler's thread. If the caller is in that thread, this never suspends."""


class Transaction(Protocol):
    """A handler's SQL transaction. Its methods are called where the handler runs, and `close` always is."""

    @property
    def session(self) -> Any: ...

    @property
    def broken(self) -> bool:
        """An error that the handler caught may have made its later statements fail too."""

    async def begin(self, blocking: Blocking) -> None:
        """Raises Outage. Whatever blocks, now or later, goes through `blocking`."""

    async def commit(self, writes: Sequence[Write]) -> None:
        """As `Store.commit`, together with the session's work. An error in that work is raised as it is."""

    async def close(self) -> None:
        """Roll back what is not committed, and free the connection. Never raises."""

    def blame(self, error: BaseException) -> BaseException:
        """An Outage or a Contention if the handler failed through this database's fault; else `error` itself."""


@runtime_checkable
class Store(Protocol):
    """Methods block and are thread-safe. They connect on first use, and raise Outage when the store fails them."""

    remember: float

    def check(self, session_class: type | None) -> None:
        """Without I/O, raise ConfigError unless handlers can have this Session class or, for None, `dynamo_write`."""

    def open(self) -> None:
        """Make sure that the table is there. Raises ConfigError, with the remedy, if waiting would not help."""

    def get(self, addresses: Sequence[Address]) -> list[Record | None]:
        """Distinct records, as they all were at one instant after the call began."""

    def scan(self, partition: str, *, after: str = "", before: str = END, limit: int) -> list[Record]:
        """A partition's current records between two sort keys, in byte order. Fewer than `limit` means no more."""

    def commit(self, writes: Sequence[Write], items: Sequence[DynamoItem] = ()) -> None:
        """Apply everything or nothing.

        Raises Conflict if a revision differs, and Reject if the commit is more than the store can ever take.
        An error in the handler's own `items` is raised as some other exception.
        """

    def purge(self, now: float) -> None:
        """Drop expired records, unless the database does so itself."""

    async def release(self, runner: Runner) -> None:
        """Close idle connections, also those bound to the handlers' loop. The store stays usable."""


class SqlBacked(Store, ABC):
    """A store on a SQL database, where messages can share a commit and a handler can have a transaction."""

    batch_size: int
    sessions: float
    """How many handlers its pool of connections lets hold a session at once. Infinite if no pool limits them."""

    @abstractmethod
    def commit_many(self, commits: Sequence[Sequence[Write]]) -> list[Exception | None]:
        """Each commit is atomic, and gets None or the error that `commit` would raise, or Locked. Never waits long."""

    def gives_transaction(self, handler: Signature) -> bool:
        """Whether this handler runs in a `transaction`."""
        return handler.session is not None

    def around_async_code(self) -> AbstractAsyncContextManager[None]:
        """Entered on the handlers' loop, for each run of an async handler or of middleware."""
        return nullcontext()

    @abstractmethod
    async def transaction(self, session_class: Any) -> Transaction:
        """One that has not begun. This waits, on the engine's loop, until the pool has a connection for it."""

    @abstractmethod
    def append(self, records: Sequence[Append]) -> None:
        """Write all or none, in a transaction of their own."""

    @abstractmethod
    def horizon(self) -> Horizon: ...

    def atomic(self) -> AbstractContextManager[Callable[[Append], None] | None]:
        """What `with app.outbox()` runs in. If that is a transaction, it yields a function that adds a record to it."""
        return nullcontext()

    @abstractmethod
    def join(self, session: Any) -> Callable[[Append], None]:
        """A function that adds a record to the session's commit. Neither does I/O. Raises ConfigError if it cannot."""


class OnFrameworksConnections(SqlBacked):
    """A store whose handlers reach its database by themselves, as Django's do, so no test tool can swap that."""

    @abstractmethod
    def for_sandbox(self) -> AbstractContextManager[Store]:
        """The same store on the framework's test database. Raises ConfigError if there is none."""
