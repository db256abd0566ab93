"""One run's store. msgflow's records stay in memory, where the scheduler reads them at every step."""

from collections.abc import Sequence
from typing import NoReturn

from msgflow.core.errors import ConfigError
from msgflow.core.store import END, Address, DynamoItem, Record, Runner, Store, Write
from msgflow.core.time import Duration
from msgflow.stores.memory import MemoryStore
from msgflow.stores.records import changed, check_storable
from msgflow.testing.explore.offline import LocalDynamo
from msgflow.testing.local import require_moto


class RunRecords(MemoryStore):
    """The records of all apps. A commit takes its `dynamo_write` items to the run's DynamoDB."""

    refused: ConfigError | None = None
    """Kept, because the pipeline takes what is raised inside a handler for that handler's failure."""

    def __init__(self, dynamo: LocalDynamo, remember: Duration) -> None:
        super().__init__(remember=remember)
        self._dynamo = dynamo

    def commit(self, writes: Sequence[Write], items: Sequence[DynamoItem] = ()) -> None:
        if items:
            # The scheduler makes one commit at a time, so what is checked here still holds below.
            check_storable(writes)
            for write, found in zip(writes, self.get([write.address for write in writes]), strict=True):
                if not write.overwrites and (found and found.revision) != (write.old and write.old.revision):
                    raise changed()
            self._dynamo.write(items)
        super().commit(writes)


class AppStore:
    """One app's view of the run's records. It allows what the store that the app declares allows."""

    def __init__(self, declared: Store, records: RunRecords) -> None:
        self._declared, self._records, self.remember = declared, records, records.remember

    def check(self, session_class: type | None) -> None:
        self._declared.check(session_class)
        if session_class is None:
            try:
                require_moto()
            except ConfigError as error:
                self._records.refused = error
                raise

    def check_outbox(self) -> NoReturn:
        self._records.refused = ConfigError(
            "explore cannot run app.outbox, whose commit is apart from the handler's. "
            "In a handler, use ctx.publish. Or test this app in a Sandbox."
        )
        raise self._records.refused

    def open(self) -> None:
        pass

    def get(self, addresses: Sequence[Address]) -> list[Record | None]:
        return self._records.get(addresses)

    def scan(self, partition: str, *, after: str = "", before: str = END, limit: int) -> list[Record]:
        return self._records.scan(partition, after=after, before=before, limit=limit)

    def commit(self, writes: Sequence[Write], items: Sequence[DynamoItem] = ()) -> None:
        self._records.commit(writes, items)

    def purge(self, now: float) -> None:
        self._records.purge(now)

    async def release(self, runner: Runner) -> None:
        pass
