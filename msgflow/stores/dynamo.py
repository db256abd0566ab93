"""The store on DynamoDB."""

import random
import re
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgflow.aws.clients import BlockingAws, Json
from msgflow.aws.errors import AwsError
from msgflow.core import options
from msgflow.core.errors import ConfigError, Conflict, Outage
from msgflow.core.resources import prefixed, short_name
from msgflow.core.store import Address, DynamoItem, Record, Runner, Transaction, Write
from msgflow.core.time import Duration
from msgflow.stores.dynamo_errors import check_commit, contended, judge, landed_before
from msgflow.stores.dynamo_items import chunk_keys, key_of, to_actions, to_record
from msgflow.stores.records import REMEMBER, check_storable

_TABLE = re.compile(r"(arn:[\w-]+:dynamodb:[\w-]+:\d+:table/)?[A-Za-z0-9_.-]{3,255}")
_TRIES = 6
_NO_SESSIONS = "A DynamoStore has no SQL session to give a handler. Use ctx.dynamo_write, or a SqlStore."


class _Table(NamedTuple):
    aws: BlockingAws
    name: str

    def request(self, action: str, **params: object) -> Json:
        region = self.name.split(":")[3] if ":" in self.name else None
        return self.aws.request("dynamodb", action, params, region)


class DynamoStore:
    """Keeps done marks, versions, State and the outbox in a DynamoDB table, given by name or ARN."""

    def __init__(self, table: str, *, remember: Duration = REMEMBER) -> None:
        if not (isinstance(table, str) and _TABLE.fullmatch(table)):
            raise ConfigError(f"{table!r} cannot name a table. Use 3 to 255 letters, digits, -, _ and ., or its ARN.")
        self.table = table
        self.remember = options.duration("remember", remember, positive=True)
        self.threads: int | None = None
        self._resolved: _Table | None = None
        self._lock = threading.Lock()

    def check(self, session_class: type | None) -> None:
        if session_class:
            raise ConfigError(_NO_SESSIONS)

    def open(self) -> None:
        try:
            self._read([key_of(Address("msgflow", "open"))])
        except AwsError as error:
            if error.code != "ValidationException":
                raise
            raise ConfigError(
                f"The table {short_name(self._table().name)!r} does not have the string keys pk and sk. "
                "Give DynamoStore a table of its own, and create it with `msgflow infra apply MOD:APP`."
            ) from error

    def get(self, addresses: Sequence[Address]) -> list[Record | None]:
        for _ in _tries():
            heads = self._read([key_of(address) for address in addresses])
            records = [self._complete(head) if head else None for head in heads]
            if records.count(None) == heads.count(None):
                return records
        raise Outage("A large record in DynamoDB kept changing while it was read, or a part of it is missing.")

    def scan(self, partition: str, *, after: str = "", limit: int) -> list[Record]:
        table = self._table()
        records: list[Record] = []
        while len(records) < limit:
            page = table.request(
                "query",
                TableName=table.name,
                KeyConditionExpression="pk = :pk AND sk > :after" if after else "pk = :pk",
                ExpressionAttributeValues={":pk": {"S": partition}} | ({":after": {"S": after}} if after else {}),
                ConsistentRead=True,
                Limit=limit - len(records),
            )
            for head in page["Items"]:
                if record := self._complete(head) or self.get([Address(partition, head["sk"]["S"])])[0]:
                    records.append(record)
            if "LastEvaluatedKey" not in page:
                break
            after = page["LastEvaluatedKey"]["sk"]["S"]
        return records

    def commit(self, writes: Sequence[Write], items: Sequence[DynamoItem] = ()) -> None:
        check_storable(writes)
        table = self._table()
        ours = [action for write in writes for action in to_actions(table.name, write)]
        check_commit(ours, items)
        for _ in _tries():
            try:
                if items or len(ours) > 1:
                    # The SDK adds a request token, with which DynamoDB recognises a repeat.
                    table.request("transact_write_items", TransactItems=[*ours, *map(dict, items)])
                elif ours:
                    [(verb, body)] = ours[0].items()
                    table.request(f"{verb.lower()}_item", **body, ReturnValuesOnConditionCheckFailure="ALL_OLD")
                return
            except AwsError as error:
                if ours and landed_before(error, ours[0]):
                    return
                if error.missing:
                    self.open()  # DynamoDB does not say which table is missing.
                if verdict := judge(error, ours, items):
                    raise verdict from None
        raise Conflict("Other DynamoDB transactions kept using the items of a commit.")

    async def begin(self, session_class: type, runner: Runner) -> Transaction:
        raise ConfigError(_NO_SESSIONS)

    def purge(self, now: float) -> None:
        """The table's TTL does this."""

    async def release(self, runner: Runner) -> None:
        with self._lock:
            table, self._resolved = self._resolved, None
        if table:
            await runner.in_thread(table.aws.close)

    def _table(self) -> _Table:
        with self._lock:
            # A hung request must fail well within a lease.
            self._resolved = self._resolved or _Table(BlockingAws(read_timeout=10), prefixed(self.table))
            return self._resolved

    def _complete(self, head: Json) -> Record | None:
        return to_record(head, self._read(chunk_keys(head)))

    def _read(self, keys: Sequence[Json]) -> list[Json | None]:
        if not keys:
            return []
        table = self._table()
        if len(keys) == 1:
            return [table.request("get_item", TableName=table.name, Key=keys[0], ConsistentRead=True).get("Item")]
        gets = [{"Get": {"TableName": table.name, "Key": key}} for key in keys]
        for _ in _tries():
            try:
                replies = table.request("transact_get_items", TransactItems=gets)["Responses"]
                return [(reply or {}).get("Item") or None for reply in replies]
            except AwsError as error:
                if not contended(error):
                    raise
        raise Outage("Other DynamoDB transactions kept using the items of a read.")


def _tries() -> Iterator[None]:
    yield
    for failures in range(1, _TRIES):
        time.sleep(random.uniform(0, 0.01 * 2**failures))
        yield
