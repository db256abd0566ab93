"""A worker's relay: late commits, refusals, crashes and backlogs."""

import asyncio
import json
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from msgflow import App, Queue
from msgflow.app import spec_of
from msgflow.core.store import Address, Record, Write
from msgflow.ops.outbox import discard_unsent, list_unsent
from msgflow.schedule.entries import Entries
from msgflow.stores.memory import MemoryStore
from msgflow.testing import Sandbox
from tests.outbox.support import fifo, ids, plain, unsent
from tests.support.orders import Paid, deploy, serving
from tests.support.waiting import eventually

on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)
missing = Queue("missing.fifo")


def publish(app, target, *ids, key="a"):
    with app.outbox() as outbox:
        for id in ids:
            outbox.publish(target, Paid(order=key), id=id)


def until(condition):
    return asyncio.to_thread(eventually, condition, 20)


def flush(worker):
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(worker.relays[0].flush(), worker.thread.loop))


@on_postgres
async def test_a_message_that_is_written_first_and_commits_last_is_still_sent(aws, app, engine):
    written, may_commit = threading.Event(), threading.Event()
    sa.event.listen(engine, "commit", lambda _: (written.set(), may_commit.wait(30)))

    def slow_request():
        with Session(engine) as session, session.begin():
            app.outbox(session).publish(fifo, Paid(order="a"), id="slow")

    deploy(app)
    async with serving(app) as worker:
        await until(worker.started.is_set)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(slow_request)
            await until(written.is_set)
            publish(app, fifo, "quick", key="b")
            await flush(worker)
            may_commit.set()
        await flush(worker)
        assert ids(aws.peek("out.fifo")) == ["quick", "slow"]


@on_postgres
def test_a_keys_next_message_does_not_overtake_one_that_commits_in_the_middle_of_a_pass(app, engine, monkeypatch):
    store = spec_of(app).store
    scan = store.scan

    def commit_between_pages(partition, *, after="", **options):
        if "#" in after and slow.in_transaction():
            slow.commit()
            publish(app, fifo, "next")
        return scan(partition, after=after, **options)

    with Sandbox(app, store=store) as aws, engine.connect() as slow:
        slow.begin()
        with Session(slow) as session, session.begin():
            app.outbox(session).publish(fifo, Paid(order="a", n=1))
        publish(app, plain, *map(str, range(20)), key="b")
        monkeypatch.setattr(store, "scan", commit_between_pages)
        aws.drain()
        assert aws.published(fifo) == [Paid(order="a", n=1), Paid(order="a")]


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_a_running_relay_goes_on_after_the_table_was_emptied(aws, app, engine, monkeypatch):
    monkeypatch.setattr("msgflow.schedule.source._MOVE_CURSOR_EVERY", 0)
    deploy(app)
    async with serving(app) as worker:
        await until(worker.started.is_set)
        for id in "123":
            publish(app, fifo, id)
        await flush(worker)
        with engine.begin() as connection:
            connection.execute(sa.text("DELETE FROM msgflow_records"))
        publish(app, fifo, "4")
        await flush(worker)
        assert ids(aws.peek("out.fifo")) == ["1", "2", "3", "4"]


def test_a_sandbox_warns_of_a_target_that_the_relays_policy_would_not_cover():
    app = App("shop", store=MemoryStore())
    with Sandbox(app, App("other", publishes=[fifo])) as aws:
        publish(app, fifo, "1")
        with pytest.warns(UserWarning, match="not in the publishes= of the app 'shop'"):
            aws.drain()


@pytest.mark.slow
async def test_a_refused_target_is_named_in_health_and_goes_on_in_order_once_mended(aws, store):
    app = App("shop", store=store, publishes=[fifo])
    deploy(app)
    publish(app, missing, "1", "2", "3")
    async with serving(app) as worker:
        await until(lambda: "missing.fifo" in str(worker.problems()))
        publish(app, fifo, "other")
        publish(app, missing, "4")
        discard_unsent(spec_of(app), "1")
        await flush(worker)
        assert ids(aws.peek("out.fifo")) == ["other"]
        aws.client("sqs").create_queue(QueueName="missing.fifo", Attributes={"FifoQueue": "true"})
        await flush(worker)
        assert ids(aws.peek("missing.fifo")) == ["2", "3", "4"]
        assert worker.problems() == []


async def test_a_refused_targets_backlog_is_not_read_again_and_again(aws, app, monkeypatch):
    deploy(app)
    publish(app, missing, *map(str, range(300)))
    publish(app, fifo, "first")
    store, read = spec_of(app).store, []
    async with serving(app) as worker:
        await until(worker.started.is_set)
        await flush(worker)
        scan = store.scan
        monkeypatch.setattr(store, "scan", lambda *a, **k: read.extend(page := scan(*a, **k)) or page)
        publish(app, fifo, "second")
        await flush(worker)
    assert ids(aws.peek("out.fifo")) == ["first", "second"]
    assert len(read) < 10


@on_postgres
async def test_while_another_transaction_stays_open_an_idle_relay_starts_behind_the_rows_that_it_deleted(
    aws, app, engine, monkeypatch
):
    deploy(app)
    store, starts = spec_of(app).store, []
    scan, partition = store.scan, "shop#outbox#0"

    def noting(scanned, *, after="", **options):
        if scanned == partition:
            starts.append(after)
        return scan(scanned, after=after, **options)

    with engine.begin() as other:
        other.execute(sa.text("SELECT txid_current()"))
        publish(app, fifo, "1", "2")
        last = scan(partition, limit=10)[-1].address.sort
        async with serving(app) as worker:
            await until(worker.started.is_set)
            await flush(worker)
            monkeypatch.setattr("msgflow.schedule.source._MOVE_CURSOR_EVERY", 0)
            await flush(worker)
            monkeypatch.setattr(store, "scan", noting)
            await flush(worker)
    assert ids(aws.peek("out.fifo")) == ["1", "2"]
    assert min(starts) > last


def test_an_entry_waits_for_one_that_the_scan_has_missed(monkeypatch):
    store = MemoryStore()
    app = App("shop", store=store, publishes=[plain])
    scan, scans = store.scan, []

    def missing_the_first(*arguments, **options):
        scans.append(page := scan(*arguments, **options))
        return page[1:] if len(scans) <= 2 else page

    with Sandbox(app, store=store) as aws:
        for n in range(3):
            with app.outbox() as outbox:
                outbox.publish(plain, Paid(order="a", n=n))
        monkeypatch.setattr(store, "scan", missing_the_first)
        aws.drain()
        aws.drain()
        assert [message.n for message in aws.published(plain)] == [0, 1, 2]


def test_an_entry_that_cannot_be_read_is_named_and_hides_no_other():
    store, address = MemoryStore(), Address("shop#outbox#0", "0")
    store.commit([Write(address, None, Record(address, "r", "{"))])
    app = App("shop", store=store, publishes=[fifo])
    with Sandbox(app, store=store) as aws:
        publish(app, fifo, "1")
        with pytest.raises(AssertionError, match="shop#outbox#0 0 cannot be read"):
            aws.drain()
        assert len(aws.published(fifo)) == 1


@pytest.mark.parametrize("store", ["dynamo"], indirect=True)
def test_on_dynamodb_keys_are_spread_over_partitions_and_an_unused_outbox_is_not_scanned(store, monkeypatch):
    app = App("shop", store=store)
    with monkeypatch.context() as patch:
        patch.setattr(store, "scan", None)
        app.lambda_handler({"source": "aws.events", "detail-type": "Scheduled Event"})
    with app.outbox() as outbox:
        for key in range(20):
            outbox.publish(missing, Paid(order=str(key)))
    entries = Entries("shop", store)
    assert max(len(list(entries.unsent(partition))) for partition in entries.partitions) < 10
    assert len(unsent(app)) == 20


@on_postgres
def test_after_a_relay_is_killed_between_send_and_delete_another_repeats_the_ids_in_order(
    clock, referee, workers, app, engine, url
):
    deploy(app)
    publish(app, plain, "1", "2")
    with engine.begin() as locking:
        locking.execute(sa.text("SELECT 1 FROM msgflow_records WHERE pk = 'shop#outbox#0' FOR UPDATE"))
        first = workers.start("tests.outbox.producer:app", env={"DATABASE_URL": url})
        eventually(lambda: len(referee.peek("out")) == 2)
        waiting = "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        first.kill()
        locking.execute(sa.text(waiting))  # Or its delete would still land.
    publish(app, plain, "3")
    second = workers.start("tests.outbox.producer:app", env={"DATABASE_URL": url})
    eventually(lambda: not unsent(app))
    assert ids(referee.peek("out")) == ["1", "2", "1", "2", "3"]
    assert second.stop() == 0


async def test_a_backlog_leaves_in_order_on_a_standard_queue_a_page_at_a_time(referee, app, monkeypatch):
    deploy(app)
    with app.outbox() as outbox:
        for n in range(3000):
            outbox.publish(plain, Paid(order=str(n % 300), n=n))
    referee.faults({"mode": "entry", "action": "SendMessageBatch", "rate": 0.01})
    store, pages = spec_of(app).store, []
    scan = store.scan
    monkeypatch.setattr(store, "scan", lambda *a, **k: pages.append(len(page := scan(*a, **k))) or page)
    async with serving(app) as one, serving(app) as other:
        await until(lambda: referee.stats()["depth"]["out"] >= 3000)
        assert one.problems() == other.problems() == []
    assert max(pages) <= 500
    assert sum(pages) < 3500
    by_key = defaultdict(list)
    for body in (json.loads(message["Body"]) for message in referee.peek("out")):
        by_key[int(body["order"])].append(body["n"])
    assert by_key == {key: list(range(key, 3000, 300)) for key in range(300)}
    assert list(list_unsent(spec_of(app))) == []
