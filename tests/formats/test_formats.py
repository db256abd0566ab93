"""What a release has stored must open in every later one. The samples beside this file never change."""

import json
import sqlite3
from contextlib import closing
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from msgflow import App, Context, Queue, Sequential, SqlStore, State, Topic
from msgflow.core.errors import Outage
from msgflow.core.store import Address, Record, Write
from msgflow.records.formats import InboxRecord, decode
from msgflow.stores.memory import MemoryStore
from msgflow.testing import Sandbox
from tests.support.orders import Delta, History, Paid, Ping, Shipped, url_of

HERE = Path(__file__).parent
versioned, blocking, plain = Queue("versioned"), Queue("blocking.fifo", on_dead_letter="block"), Queue("plain")
out = Topic("out.fifo")


def declare(store, runs):
    app = App("frozen", store=store, publishes=[out])

    @app.handler(versioned, versions=Sequential())
    def apply(event: Delta, history: State[History], ctx: Context):
        history.setdefault(History()).seen.append(event.version)
        ctx.publish(out, Shipped(order=event.order, n=event.version), attributes={"raw": b"\xff"})

    @app.handler(blocking)
    @app.handler(plain)
    def note(event: Paid | Ping, ctx: Context):
        runs.append((ctx.id, ctx.attempt, ctx.attributes))

    return app


def test_store_records_of_format_1_carry_on_where_they_stopped():
    store, runs = MemoryStore(), []
    for row in map(json.loads, (HERE / "store-1.jsonl").read_text().splitlines()):
        address = Address(row["partition"], row["sort"])
        store.commit([Write(address, None, Record(address, row["revision"], row["data"]))])
    with Sandbox(declare(store, runs), store=store) as aws:
        aws.publish(plain, Ping(), id="done-1")
        aws.publish(versioned, Delta(order="a", version=2))
        aws.publish(blocking, Paid(order="b", n=1), id="blocker")
        aws.drain()
        assert aws.load(History, "order", "a") == History(seen=[1, 2, 3])
        assert [event.n for event in aws.published(out)] == [1, 2, 3]
        assert aws._aws.accepted("topic", "out.fifo")[0]["MessageAttributes"]["raw"]["BinaryValue"] in (b"\xff", "/w==")
    assert runs == [("blocker", 1, {}), ("follower", 1, {"raw": b"\xff"})]


def test_a_record_of_a_newer_format_stops_the_worker_instead_of_being_misread():
    with pytest.raises(Outage, match="Upgrade"):
        decode(InboxRecord, Record(Address("a", "b"), "r", '{"v":2,"value":{"done":true}}'))


@pytest.mark.slow
def test_messages_of_format_1_open_from_a_queue_and_from_a_dlq():
    runs = []
    with Sandbox(declare(MemoryStore(), runs)) as aws:
        for queue, message in json.loads((HERE / "wire-1.json").read_text()):
            aws.client("sqs").send_message(QueueUrl=url_of(aws, queue), **message)
        [dead] = aws.dead_letters(plain)
        aws.redrive(plain)
        aws.drain()
    assert asdict(replace(dead, body="")) == {
        "id": "dead",
        "type": "Paid",
        "key": "order:c",
        "reason": "exhausted",
        "error": "KeyError: 'sku'",
        "attempts": 12,
        "body": "",
        "attributes": {},
        "traceback": "Traceback",
    }
    assert sorted(runs) == [("dead", 1, {}), ("new", 1, {"tenant": "t"}), ("retried", 4, {})]


def test_derived_ids_never_change():
    with Sandbox(declare(MemoryStore(), [])) as aws:
        aws.publish(versioned, Delta(order="two words", version=1), id="pay-81")
        aws.drain()
        [sent] = aws._aws.accepted("topic", "out.fifo")
    header = json.loads(sent["MessageAttributes"]["msgflow"]["StringValue"])
    assert (header, sent["MessageGroupId"], sent["MessageDeduplicationId"]) == (
        {"v": 1, "id": "39104adb-734e-1bfc-dc26-c489e4d6ab5c", "key": "order:two words"},
        "9db6ef7c585dd582b5258a0e41cae119",
        "fdf8d4315cde95cd6f48e970be2f8afe",
    )


def test_fields_that_a_later_release_added_to_a_record_survive_a_rewrite():
    store, address = MemoryStore(), Address("frozen#entity#order:a", "-")
    later = {"v": 1, "signed": "x", "value": {"kind": "entity", "key": "order:a", "version": 1, "timers": {"t": 5}}}
    store.commit([Write(address, None, Record(address, "r", json.dumps(later)))])
    with Sandbox(declare(store, []), store=store) as aws:
        aws.publish(versioned, Delta(order="a", version=2))
        aws.drain()
    [record] = store.get([address])
    assert json.loads(record.data) == later | {"value": later["value"] | {"version": 2, "state": {"seen": [2]}}}


def test_unsent_messages_of_format_1_are_relayed_and_leave_nothing_behind():
    store, runs = MemoryStore(), []
    rows = list(map(json.loads, (HERE / "outbox-1.jsonl").read_text().splitlines()))
    addresses = [Address(row["partition"], row["sort"]) for row in rows]
    for address, row in zip(addresses, rows, strict=True):
        store.commit([Write(address, None, Record(address, row["revision"], row["data"]))])
    with Sandbox(declare(store, runs), store=store) as aws:
        aws.drain()
        assert [event.n for event in aws.published(out)] == [1, 3]
    assert runs == [("delayed", 1, {})]
    assert [record.address.partition for record in store.get(addresses) if record] == ["frozen#relay"]


def test_timers_and_ticks_of_format_1_fire_unless_they_were_replaced_or_cancelled():
    store, runs = MemoryStore(), []
    for row in map(json.loads, (HERE / "timers-1.jsonl").read_text().splitlines()):
        address = Address(row["partition"], row["sort"])
        store.commit([Write(address, None, Record(address, row["revision"], row["data"]))])
    app = declare(store, runs)
    app.schedule(plain, Ping(), cron="0 3 * * *")
    with Sandbox(app, store=store, now=datetime(2030, 1, 1, 12, tzinfo=UTC)) as aws:
        aws.advance(0)
    assert {id for id, _, _ in runs} == {"unnamed", "named", "ddce7dd8-0096-f991-be87-76801006b87d"}


def test_a_sqlite_file_of_format_1_keeps_its_outboxs_order_and_its_timers_names(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        connection.executescript((HERE / "sqlite-1.sql").read_text())
    app = declare(store := SqlStore(f"sqlite:///{tmp_path}/store.db"), [])
    with Sandbox(app, store=store, now=datetime(2030, 1, 1, 12, tzinfo=UTC)) as aws:
        with app.outbox() as outbox:
            outbox.publish(out, Shipped(order="a", n=3))
            outbox.cancel("other")
        aws.advance(timedelta(hours=2))
        assert [event.n for event in aws.published(out)] == [1, 2, 3, 4]
