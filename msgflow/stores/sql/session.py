"""A handler's session, inside a transaction that only msgflow can commit.

The session works in savepoints, so its commit, rollback and close mean what they usually do, short of committing.
(With SQLAlchemy's "rollback_only" mode, a rollback would end the transaction and leave later work outside it.)
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from msgflow.core.errors import Outage
from msgflow.core.store import Blocking, Write
from msgflow.stores.records import changed, check_storable
from msgflow.stores.sql import errors, prepared
from msgflow.stores.sql.atomic import Atomic, stall_seconds
from msgflow.stores.sql.events import SessionEvents
from msgflow.stores.sql.first_savepoint import FirstSavepoint
from msgflow.stores.sql.gate import ConnectionGate, held_by_handler
from msgflow.stores.sql.guard import ENDED, Guard, SessionError
from msgflow.stores.sql.table import table_on

_MOST_FLUSHES = 100
_SWALLOWED = (
    "The handler caught a database error and left its transaction broken, so nothing was committed. "
    "Put the statement in `with session.begin_nested():`, or call session.rollback()."
)


class SqlTransaction:
    session: Any

    def __init__(self, engine: sa.Engine, make_session: Callable[[sa.Connection], Any], gate: ConnectionGate) -> None:
        self._engine, self._make_session, self._gate = engine, make_session, gate
        self._ticket: Future[None] | None = gate.join()
        """None once the transaction has closed."""
        self._atomic: Atomic | None = None
        self._session: Session | None = None
        self._events: SessionEvents | None = None
        self._driver_settings: prepared.Settings = []
        self._errors: list[sa.exc.DBAPIError] = []

    @property
    def broken(self) -> bool:
        usable = self._atomic and self._atomic.intact and self._session and self._session.is_active
        return not usable or any(map(errors.follows_an_earlier_error, self._errors))

    async def wait_for_a_connection(self) -> None:
        assert self._ticket
        try:
            if not self._ticket.done():
                await asyncio.wrap_future(self._ticket)
        except BaseException:
            self._leave()
            raise

    async def begin(self, blocking: Blocking) -> None:
        self._step: Callable[[Callable[[], None]], Awaitable[None]]
        self._step = greenlet_spawn if self._engine.dialect.is_async else blocking
        held_by_handler.set(lambda gate: gate is self._gate and self._ticket is not None)
        await self._step(self._open)

    async def commit(self, writes: Sequence[Write]) -> None:
        check_storable(writes)
        try:
            await self._step(lambda: self._commit(writes))
        except Exception as error:
            if (fault := self.blame(error)) is error:
                raise
            raise fault from None

    async def close(self) -> None:
        try:
            if self._atomic:
                await self._step(self._close)
        finally:
            self._leave()

    def blame(self, error: BaseException) -> BaseException:
        if not isinstance(error, Exception):
            return error
        wrapped = list(errors.causes(error))
        for own in self._errors:
            # Nothing can succeed once the connection is lost, whatever the handler made of that.
            decisive = errors.is_disconnect(own) or any(cause is own or cause is own.orig for cause in wrapped)
            if decisive and (fault := errors.database_fault(own)):
                return fault
        return error

    def _open(self) -> None:
        try:
            connection = self._engine.connect()
            self._atomic = Atomic(connection)
            self._driver_settings = prepared.stop_preparing(connection)
            self._atomic.begin()
        except Exception as error:
            raise errors.own_fault(error) from None
        self._guard = Guard(self._atomic, self._errors)
        if connection.dialect.name == "postgresql":
            FirstSavepoint(self._guard)
        self.session = self._make_session(connection)
        self._session = self.session.sync_session if self._engine.dialect.is_async else self.session
        self._events = SessionEvents(self._session)

    def _commit(self, writes: Sequence[Write]) -> None:
        try:
            atomic, session, events = self._usable()
            events.before_commit()
            _flush(session)
            self._usable()  # A listener can break the transaction just as a handler can.
            events.joined.write()
            self._guard.phase = "committing"
            self._apply(atomic, writes)
            atomic.commit()
            self._guard.phase = "committed"
            events.after_commit()
        finally:
            self._close()

    def _usable(self) -> tuple[Atomic, Session, SessionEvents]:
        if not (self._atomic and self._session and self._events and self._atomic.intact):
            raise SessionError(_SWALLOWED if self._errors else ENDED)
        if not self._session.is_active:
            raise SessionError(_SWALLOWED)
        return self._atomic, self._session, self._events

    def _apply(self, atomic: Atomic, writes: Sequence[Write]) -> None:
        swallowed = bool(self._errors)
        try:
            # This also fails in a failed transaction, whose COMMIT PostgreSQL would answer with a silent rollback.
            table_on(atomic.connection).commit(writes, stall_seconds(atomic.connection))
        except sa.exc.DBAPIError as error:
            if errors.is_duplicate(error):
                raise changed() from None
            # Not raised as it is, because its text holds the records.
            detail = f"msgflow could not write its records in the handler's transaction: {errors.detail(error)}."
            if errors.is_timeout(error):
                raise Outage(detail) from None
            raise SessionError(_SWALLOWED if swallowed else detail) from None

    def _close(self) -> None:
        atomic, self._atomic = self._atomic, None
        try:
            if atomic:
                atomic.roll_back()
                with suppress(Exception):
                    if self._session and self._events:
                        self._events.before_close()
                        self._session.close()
                    if any(map(errors.is_read_only, self._errors)):
                        # After a failover, only a new connection reaches the new primary.
                        atomic.connection.invalidate()
                prepared.change(self._driver_settings)
                atomic.close()
        finally:
            self._leave()
        if atomic and self._events:
            self._events.after_close()

    def _leave(self) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket:
            self._gate.leave(ticket)


def _flush(session: Session) -> None:
    """As a commit does: until the flush's own listeners have nothing more to add."""
    for _ in range(_MOST_FLUSHES):
        session.flush()
        if not (session.new or session.dirty or session.deleted):
            return
    raise SessionError(
        f"The session still has changes after {_MOST_FLUSHES} flushes. Does a listener keep adding some?"
    )
