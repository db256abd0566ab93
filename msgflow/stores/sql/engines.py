"""Connections: one pool for the store's own work, which handlers can neither drain nor block, and others for them."""

import asyncio
import math
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import pydantic
import sqlalchemy as sa
from sqlalchemy.util import greenlet_spawn

from msgflow.core.errors import ConfigError
from msgflow.core.per_process import PerProcess
from msgflow.core.store import Runner
from msgflow.stores.sql.gate import ConnectionGate
from msgflow.stores.sql.guard import allow_guards
from msgflow.stores.sql.prepared import never_prepare
from msgflow.stores.sql.store import needing

T = TypeVar("T")

OWN_CONNECTIONS = 8
HANDLER_CONNECTIONS = 20
# Handlers that each take a second connection would wait for ever if their sessions held the whole pool.
_SPARE = 1
_OWN_POOL_TIMEOUT = 30
# By whether the driver is async.
_DRIVERS = {"postgresql": {False: "psycopg", True: "psycopg_async"}, "sqlite": {False: "pysqlite", True: "aiosqlite"}}
# The drivers' defaults wait for hours on a server that has vanished, and for only 5 seconds on a busy file.
_TIMEOUTS = {
    "postgresql": {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000},
    "sqlite": {"timeout": 30},
}


class _Shared:
    """What all the stores of one process have in common."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._gates: WeakValueDictionary[object, ConnectionGate] = WeakValueDictionary()

    def gate(self, resource: object, places: float) -> ConnectionGate:
        with self._lock:
            return self._gates.setdefault(resource, ConnectionGate(places))

    def loop(self) -> asyncio.AbstractEventLoop:
        """Where the stores' own work runs if its driver is async."""
        with self._lock:
            if not self._loop:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="msgflow-sql", daemon=True).start()
            return self._loop


_shared = PerProcess(_Shared)


class Engines:
    """An async engine is held as its `sync_engine`, which works only inside `greenlet_spawn` on the right loop."""

    def __init__(self, source: object) -> None:
        source = getattr(source, "sync_engine", source)
        self.given = source if isinstance(source, sa.Engine) else None
        self._url = _checked(self.given.url if self.given else source)
        self._for_handlers: dict[bool, sa.Engine] = {}
        self._process = os.getpid()
        self._parents_pools: list[sa.Pool] = []
        self.sqlite = self._url.get_backend_name() == "sqlite"
        if self.given:
            self.own = _sibling(self.given)
            self._for_handlers[self.given.dialect.is_async] = allow_guards(self.given)
        else:
            self.own = _create(self._url, self._url.get_driver_name() == "asyncpg", OWN_CONNECTIONS)
        if self.sqlite:
            self.sessions = math.inf  # The limit is the file's one write lock, which no pool would raise.
            self.writers = self.handlers = _shared.get().gate(os.path.realpath(self._url.database or ""), 1)
        else:
            self.writers = ConnectionGate(math.inf)
            self.sessions = max(1, _capacity(self.given.pool) - _SPARE) if self.given else HANDLER_CONNECTIONS
            # Handlers wait here, in turn and for as long as it takes, rather than time out in the pool.
            # Engines that share a pool share a dialect too, which outlasts the pool's `dispose`.
            self.handlers = _shared.get().gate(self.own.dialect, self.sessions)
            sa.event.listen(self.own.pool, "connect", self._autocommit)

    def for_this_process(self) -> "Engines":
        """After a fork, engines like these that hold none of the parent's connections."""
        if self._process == os.getpid():
            return self
        if self.given:
            self._parents_pools.append(self.given.pool)  # Collecting it could close the parent's connections.
            self.given.dispose(close=False)
        return Engines(self.given or self._url)

    def for_handlers(self, session_class: type) -> sa.Engine:
        is_async = hasattr(session_class, "sync_session_class")
        if is_async not in self._for_handlers:
            if self.given:
                has, fits = ("an Engine", "a Session") if is_async else ("an AsyncEngine", "an AsyncSession")
                raise ConfigError(
                    f"This SqlStore has {has}, which cannot serve a handler's {session_class.__name__}. "
                    f"Take {fits}, or give SqlStore a URL, which serves both kinds."
                )
            engine = _create(self._url, is_async, HANDLER_CONNECTIONS + _SPARE)
            self._for_handlers.setdefault(is_async, allow_guards(engine))
        return self._for_handlers[is_async]

    def call(self, work: Callable[[], T]) -> T:
        """Run code that uses `own`, from any thread."""
        if not self.own.dialect.is_async:
            return work()
        return asyncio.run_coroutine_threadsafe(greenlet_spawn(work), _shared.get().loop()).result()

    async def release(self, runner: Runner) -> None:
        await runner.in_thread(lambda: self.call(self.own.dispose))
        if blocking := self._for_handlers.get(False):
            await runner.in_thread(blocking.dispose)
        if on_loop := self._for_handlers.get(True):
            await runner.on_loop(lambda: greenlet_spawn(on_loop.dispose))

    def _autocommit(self, connection: Any, _: object) -> None:
        connection.commit()  # This keeps whatever the user's own connect events have set.
        self.own.dialect.set_isolation_level(connection, "AUTOCOMMIT")


def _capacity(pool: sa.Pool) -> float:
    # SQLAlchemy has no public way to read the overflow. It is negative for a pool without a limit.
    if isinstance(pool, sa.QueuePool) and pool._max_overflow >= 0:
        return pool.size() + pool._max_overflow
    return math.inf


def _checked(source: object) -> sa.URL:
    if isinstance(source, pydantic.PostgresDsn | pydantic.AnyUrl):
        source = str(source)
    try:
        url = sa.make_url(source)  # type: ignore[arg-type]
    except (sa.exc.ArgumentError, ValueError):
        # The text is not repeated, as it may hold a password.
        raise ConfigError(
            "SqlStore takes an engine, a sessionmaker, or a URL such as postgresql://user@host/db or sqlite:///app.db."
        ) from None
    url = url.set(drivername="postgresql") if url.drivername == "postgres" else url
    backend = url.get_backend_name()
    if backend not in _DRIVERS:
        raise ConfigError(f"SqlStore works on PostgreSQL and SQLite, not on {backend!r}.")
    if "@" in (url.host or ""):
        raise ConfigError("The password in SqlStore's URL holds an @. Write it as %40.")
    if backend == "sqlite":
        if not url.database or ":memory:" in url.database or url.query.get("mode") == "memory":
            raise ConfigError("An in-memory SQLite database cannot be shared safely. Use a file: sqlite:///app.db.")
        if "uri" not in url.query:
            url = url.set(database=os.path.abspath(url.database))
    return url if "+" in url.drivername else url.set(drivername=f"{backend}+{_DRIVERS[backend][False]}")


def _create(url: sa.URL, is_async: bool, size: int) -> sa.Engine:
    backend = url.get_backend_name()
    try:
        if url.get_dialect().is_async != is_async:
            url = url.set(drivername=f"{backend}+{_DRIVERS[backend][is_async]}")
        usual = url.get_driver_name() in _DRIVERS[backend].values()
        settings: dict[str, Any] = {
            "connect_args": {
                name: value for name, value in _TIMEOUTS[backend].items() if usual and name not in url.query
            },
            "poolclass": sa.AsyncAdaptedQueuePool if is_async else sa.QueuePool,
            "pool_size": size,
            "max_overflow": 0,
            "hide_parameters": True,
        }
        if not usual:
            return _engine(url, is_async, settings)
        with needing("sql" if backend == "sqlite" else "postgres"):
            return _engine(url, is_async, settings)
    except (ImportError, sa.exc.ArgumentError):
        raise ConfigError(
            f"SqlStore cannot load {url.drivername!r} for this URL. Install that driver, or start with {backend}://."
        ) from None


def _engine(url: sa.URL, is_async: bool, settings: dict[str, Any]) -> sa.Engine:
    if is_async:
        from sqlalchemy.ext.asyncio import create_async_engine  # This imports the ORM too.

        engine = create_async_engine(url, **settings).sync_engine
    else:
        engine = sa.create_engine(url, **settings)
    never_prepare(engine.pool)
    return engine


def _sibling(engine: sa.Engine) -> sa.Engine:
    """An engine that connects as the user's does, with a pool of its own."""
    if isinstance(engine.pool, sa.StaticPool | sa.SingletonThreadPool):
        raise ConfigError(f"A {type(engine.pool).__name__} shares connections between handlers. Use the default pool.")
    schemas = {name: value for name, value in engine.get_execution_options().items() if name == "schema_translate_map"}
    pool = engine.pool.recreate()
    never_prepare(pool)
    if isinstance(pool, sa.QueuePool):
        # A short pool_timeout suits web requests. Here it would make an outage of every busy moment.
        pool._timeout = max(pool.timeout(), _OWN_POOL_TIMEOUT)
    return sa.Engine(pool, engine.dialect, engine.url, execution_options=schemas, hide_parameters=True)
