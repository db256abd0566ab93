"""Stores that take the place of an app's own in a test."""

from pathlib import Path

from msgflow.core.resources import short_name
from msgflow.core.spec import AppSpec
from msgflow.core.store import Store
from msgflow.stores.dynamo import DynamoStore
from msgflow.stores.memory import MemoryStore
from msgflow.stores.sql import SqlStore


def stand_in(app: AppSpec, folder: Path) -> Store | None:
    """A store of the same kind, so that `dynamo_write` and sessions work: a table on local AWS, or a SQLite file."""
    if isinstance(app.store, DynamoStore):
        return DynamoStore(short_name(app.store.table), remember=app.store.remember)
    if any(handler.signature.session for handler in app.handlers) and app.store:
        return SqlStore(f"sqlite:///{folder / app.name}.db", remember=app.store.remember)
    return app.store and MemoryStore(remember=app.store.remember)
