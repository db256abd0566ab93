"""Timers in a running worker: races, refusals and large numbers."""

import json
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from msgflow import App, Queue
from msgflow.app import spec_of, swapped
from msgflow.ops.outbox import count_unsent, discard_unsent, list_unsent
from msgflow.ops.timers import TimerCount, count_timers
from msgflow.schedule.timer_entries import TimerEntries
from msgflow.stores.memory import MemoryStore
from msgflow.testing import Sandbox
from tests.support.orders import Ping, deploy, serving
from tests.timers.support import HOUR, Ahead, fifo, fire, out, paid, until, waiting


class Counting(MemoryStore):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def scan(self, partition, **options):
        found = super().scan(partition, **options)
        self.counts.update(scans=1, rows=len(found))
        return found

    def get(self, addresses):
        self.counts.update(gets=1)
        return super().get(addresses)


def numbers(aws, queue="out"):
    return [json.loads(message["Body"])["n"] for message in aws.peek(queue)]


def set_timers(app, count, delay=HOUR):
    with app.outbox() as outbox:
        for n in range(count):
            outbox.publish(out, paid(n, order=str(n)), delay=delay, timer=f"{delay}:{n}")


@pytest.mark.slow
async def test_running_workers_send_a_timer_and_a_tick_once_and_never_early(store, aws):
    app, clock = App("shop", store=store), Ahead()
    app.schedule(out, Ping(n=9), cron="0 0 1 1 *")
    deploy(app)
    async with serving(app, clock=clock) as one, serving(app, clock=clock) as two:
        await until(lambda: one.started.is_set() and two.started.is_set())
        began = time.time()
        set_timers(app, 1, delay=0.3)
        await until(lambda: aws.peek("out"))
        assert int(aws.peek("out")[0]["Attributes"]["SentTimestamp"]) >= int((began + 0.3) * 1000)
        clock.seconds = 366 * 86_400
        await until(lambda: 9 in numbers(aws) and not waiting(app))
    assert numbers(aws) == [0, 9]


@pytest.mark.slow
def test_an_idle_look_reads_the_same_however_many_timers_wait_and_a_burst_is_read_in_pages():
    app = App("shop", store=(store := Counting()), publishes=[out])

    def cost():
        store.counts.clear()
        app.lambda_handler({"source": "aws.events", "detail-type": "Scheduled Event"})
        return store.counts.copy()

    with Sandbox(app, store=store) as aws:
        idle = cost()
        set_timers(app, 2000)
        assert cost() == idle and idle["rows"] == 0
        set_timers(app, 300, delay=0)
        time.sleep(0.001)  # A due time is rounded up to the millisecond.
        burst = cost()
        assert len(aws.published(out)) == 300
        assert burst["rows"] < 2 * 300 and burst["scans"] < idle["scans"] + 10


@pytest.mark.parametrize("store", ["dynamo"], indirect=True)
def test_on_dynamodb_timers_are_spread_over_partitions(store):
    set_timers(App("shop", store=store), 40)
    partitions = Counter(one.record.address.partition for one in TimerEntries("shop", store).waiting())
    assert partitions.total() == 40 and max(partitions.values()) <= 10


@pytest.mark.parametrize("change", ["replace", "cancel"])
@pytest.mark.parametrize("look", [1, 2], ids=["before the send", "before the removal"])
async def test_a_change_that_races_with_the_firing_sends_the_old_at_most_once_and_keeps_the_new(
    store, aws, monkeypatch, change, look
):
    """The change commits just after the relay has read the timer's name."""
    app, clock, looks, get = App("shop", store=store, publishes=[out]), Ahead(), [], store.get

    def get_and_change(addresses):
        found = get(addresses)
        if "#timer#" in addresses[0].partition and (looks.append(1) or len(looks) == look):
            with app.outbox() as outbox:
                if change == "cancel":
                    outbox.cancel("timer")
                else:
                    outbox.publish(out, paid(2), delay=1000 * HOUR, timer="timer")
        return found

    deploy(app)
    store.open()
    with app.outbox() as outbox:
        outbox.publish(out, paid(1), timer="timer")
    monkeypatch.setattr(store, "get", get_and_change)
    async with serving(app, clock=clock) as worker:
        await until(worker.started.is_set)
        await fire(worker)
        assert len(looks) >= look
        clock.seconds = 1001 * 3600
        store.purge(clock.now())
        await fire(worker)
    assert numbers(aws) == ([1] if change == "cancel" else [1, 2])


def test_nothing_of_a_timer_stays_in_the_store_for_good():
    app = App("shop", store=(store := MemoryStore()), publishes=[out])
    with Sandbox(app, store=store) as aws:
        set_timers(app, 3)
        set_timers(app, 2)
        with app.outbox() as outbox:
            outbox.cancel(f"{HOUR}:0")
        aws.advance(HOUR)
    store.purge(time.time() + 30 * 86_400)
    assert list(store._records) == []


async def test_a_timer_that_its_target_refuses_is_kept_and_shown_and_holds_up_no_other_target(aws):
    app = App("shop", store=MemoryStore(), publishes=[fifo])
    deploy(app)
    with app.outbox() as outbox:
        outbox.publish(Queue("out"), paid(1), timer="cancelled")
        outbox.publish(Queue("out"), paid(2), timer="kept")
        outbox.publish(fifo, paid(3), timer="other")
    async with serving(app) as worker:
        await until(worker.started.is_set)
        await fire(worker)
        assert numbers(aws, "out.fifo") == [3]
        backlog = count_unsent(spec_of(app))
        assert backlog.count == 2 and "'out'" in backlog.error
        with app.outbox() as outbox:
            outbox.cancel("cancelled")
        aws.client("sqs").create_queue(QueueName="out")
        await fire(worker)
    assert numbers(aws) == [2]


def test_timers_are_listed_counted_and_discarded_but_are_not_unsent_before_they_are_due():
    app = App("shop", store=(store := MemoryStore()), publishes=[out])
    with Sandbox(app, store=store) as aws:
        spec = spec_of(app)
        with app.outbox() as outbox:
            outbox.publish(out, paid(1, "a"), delay=3 * HOUR, id="last")
            outbox.publish(out, paid(2, "b"), delay=2 * HOUR, id="named", timer="pay:b")
            outbox.publish(out, paid(3, "b"), delay=HOUR, timer="cancelled")
            outbox.cancel("cancelled")
        assert [(one.id, one.timer, round(one.due - one.since)) for one in list_unsent(spec)] == [
            ("named", "pay:b", 7200),
            ("last", None, 10_800),
        ]
        assert (waiting(app), count_unsent(spec).count) == (["pay:b", "last"], 0)
        assert [count_timers(spec, most=most) for most in (2, 3)] == [TimerCount(1, True), TimerCount(2, False)]
        assert count_timers(replace(spec, store=None), most=1) == TimerCount(0, False)
        assert len(discard_unsent(spec, "named")) == 1
        aws.advance(4 * HOUR)
        assert aws.published(out) == [paid(1, "a")]


@pytest.mark.parametrize("store", ["django-sqlite"], indirect=True)
def test_on_django_timers_follow_the_atomic_block_and_lambda_sends_them(store, aws):
    app = App("shop", store=store, publishes=[out])
    deploy(app)
    with swapped(app, replace(spec_of(app), now=lambda: time.time() - 7200)):
        set_timers(app, 2)
        with app.outbox() as outbox:
            outbox.cancel(f"{HOUR}:0")
            with suppress(ZeroDivisionError), app.outbox() as inner:
                inner.cancel(f"{HOUR}:1")
                raise ZeroDivisionError
    app.lambda_handler({})
    assert numbers(aws) == [1]
