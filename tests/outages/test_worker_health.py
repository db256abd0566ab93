"""What lasts shows in the log and in /healthz, and background work goes on."""

import asyncio
import threading

import pytest
from pydantic import field_validator

from msgflow import App, AsyncPublisher, Context, Queue, Retry, Sequential
from msgflow.app import spec_of
from msgflow.core import telemetry
from msgflow.core.store import Address, Record, Write
from msgflow.ops.held import list_waiting, skip
from msgflow.pipeline.decode import Route
from msgflow.stores.memory import MemoryStore
from msgflow.testing import Sandbox
from tests.support.orders import Delta, Ping, deploy, serving
from tests.support.waiting import eventually

inbox = Queue("inbox", visibility=1)


def until(condition):
    return asyncio.to_thread(eventually, condition, 15)


async def publish(*messages):
    async with AsyncPublisher() as publisher:
        await publisher.publish_many(inbox, messages)


@pytest.mark.parametrize(
    ("mode", "words", "most_runs"), [("denied", "Allow sqs:DeleteMessage", 1), ("entry", "InternalError", 3)]
)
async def test_while_deletes_fail_the_worker_stops_copying_and_says_why(referee, clock, caplog, mode, words, most_runs):
    app, runs = App("app", retry=Retry(3, delay=1, jitter=0, backoff="fixed")), []

    @app.handler(inbox)
    async def fail(event: Ping):
        runs.append(event)
        raise ValueError

    deploy(app)
    referee.faults({"mode": mode, "action": "Delete"})
    await publish(Ping())
    async with serving(app, clock=clock) as worker:
        await until(lambda: words in " ".join(worker.problems()))
        await until(lambda: referee.stats()["requests"].get("ChangeMessageVisibilityBatch", 0) >= 4)
        assert len(runs) <= most_runs and words in caplog.text
        referee.faults()
        await until(lambda: referee.stats()["depth"] == {"inbox": 0, "inbox-dlq": 1})
        assert (len(runs), worker.problems()) == (3, [])


async def test_an_entry_that_cannot_be_deleted_does_not_pause_the_queue(referee):
    app, runs = App("app"), []

    @app.handler(inbox)
    async def note(event: Ping):
        runs.append(event.n)

    deploy(app)
    referee.faults({"mode": "entry", "action": "Delete"})
    await publish(Ping(n=1))
    async with serving(app) as worker:
        await until(lambda: "InternalError" in " ".join(worker.problems()))
        await publish(Ping(n=2))
        await until(lambda: runs == [1, 2])
        referee.faults()


async def test_the_queue_pauses_when_every_message_is_stuck(referee, caplog):
    app = App("app")

    @app.handler(inbox)
    async def forward(event: Ping, ctx: Context):
        ctx.publish(Queue("missing"), event)

    deploy(app)
    await publish(*[Ping()] * 5)
    async with serving(app):
        await until(lambda: "inbox is paused, and no attempt is spent: The queue 'missing'" in caplog.text)


def sequential(store):
    app, seen = App("app", store=store), []

    @app.handler(inbox, versions=Sequential())
    async def note(event: Delta):
        seen.append(event.version)

    return app, seen


def test_a_waiting_entry_that_cannot_be_read_is_skipped_and_named(caplog):
    store, address = MemoryStore(), Address("app#waiting", "0#garbage")
    app, seen = sequential(store)
    with Sandbox(app, store=store) as aws:
        aws.publish(inbox, Delta(order="a", version=1))
        aws.drain()
        store.commit([Write(address, None, Record(address, "-", '{"v":1,"value":{"kind":"timer"}}'))])
        aws.publish(inbox, Delta(order="a", version=3))
        aws.drain()
        assert [line.key for line in list_waiting(spec_of(app))] == ["order:a"]
        skip(spec_of(app), "order:a")
        aws.drain()
    assert (seen, caplog.text.count("entry 0#garbage is skipped")) == ([1, 3], 1)


def test_an_entity_whose_record_cannot_be_read_is_named_and_holds_up_no_other():
    store, address = MemoryStore(), Address("app#entity#order:a", "-")
    store.commit([Write(address, None, Record(address, "r", "not JSON"))])
    app, seen = sequential(store)
    with Sandbox(app, store=store) as aws:
        for order in "ab":
            aws.publish(inbox, Delta(order=order, version=1))
        with pytest.raises(AssertionError, match="app#entity#order:a - cannot be read"):
            aws.drain(timeout=5)
    assert seen == [1]


async def test_a_background_task_that_fails_starts_again_and_shows_meanwhile(referee, clock, monkeypatch):
    monkeypatch.setattr("msgflow.worker.health._RESTART_SECONDS", 0.01, raising=False)
    broken = threading.Event()

    class Broken(MemoryStore):
        def scan(self, partition, **options):
            if broken.is_set():
                raise RuntimeError("surprise")
            return super().scan(partition, **options)

    app, _ = sequential(Broken())
    deploy(app)
    async with serving(app, clock=clock) as worker:
        await until(worker.started.is_set)  # A worker reads its pauses before it starts any background task.
        broken.set()
        await until(lambda: "surprise" in " ".join(worker.problems()))
        broken.clear()
        await until(lambda: not worker.problems())


async def test_counting_held_messages_never_delays_a_sweep(referee, clock, monkeypatch):
    monkeypatch.setattr(telemetry, "measuring", lambda: True)
    counting, release = threading.Event(), threading.Event()

    class Slow(MemoryStore):
        armed = False

        def get(self, addresses):
            if self.armed and [address.partition for address in addresses] == ["app#entity#order:slow"]:
                counting.set()
                release.wait(30)
            return super().get(addresses)

    store = Slow()
    app, seen = sequential(store)
    deploy(app)
    await publish(Delta(order="slow", version=5), Delta(order="a", version=2))
    async with serving(app, clock=clock):
        await until(lambda: len(list(list_waiting(spec_of(app)))) == 2)
    store.armed = True
    async with serving(app, clock=clock):
        try:
            await until(counting.is_set)
            skip(spec_of(app), "order:a")
            await until(lambda: seen == [2])
        finally:
            release.set()


async def test_a_slow_validator_does_not_delay_renewals(referee, clock):
    app, release, seen = App("app"), threading.Event(), []

    class Slow(Ping, name="Ping"):
        @field_validator("n")
        @classmethod
        def slowly(cls, n):
            release.wait(20)
            return n

    @app.handler(inbox)
    async def handle(event: Slow):
        seen.append(event)

    deploy(app)
    await publish(Ping())
    async with serving(app, clock=clock):
        try:
            await until(lambda: referee.stats()["requests"].get("ChangeMessageVisibilityBatch"))
        finally:
            release.set()
        await until(lambda: seen)


async def test_decoding_a_large_body_does_not_delay_renewals(referee, clock, monkeypatch):
    app, renewed, seen, decode = App("app"), threading.Event(), [], Route.decode

    def slowly(*arguments):
        seen.append(renewed.wait(10))
        return decode(*arguments)

    @app.handler(inbox)
    async def handle(event: Delta):
        seen.append(len(event.note))

    monkeypatch.setattr(Route, "decode", slowly)
    deploy(app)
    await publish(Delta(order="a", version=1, note="x" * 200_000))
    async with serving(app, clock=clock):
        await until(lambda: referee.stats()["requests"].get("ChangeMessageVisibilityBatch"))
        renewed.set()
        await until(lambda: len(seen) == 2)
    assert seen == [True, 200_000]


async def test_an_entry_of_a_renewal_that_keeps_failing_is_logged_with_its_code(referee, clock, caplog):
    app, logged = App("app"), asyncio.Event()

    @app.handler(inbox)
    async def handle(event: Ping):
        await logged.wait()

    deploy(app)
    referee.faults({"mode": "entry", "action": "Change"})
    await publish(Ping())
    async with serving(app, clock=clock):
        try:
            await until(lambda: "change_message_visibility_batch on 'inbox': InternalError" in caplog.text)
        finally:
            referee.faults()
            logged.set()
