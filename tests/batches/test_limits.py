"""Batches on a queue with a `rate` or a `pause_after`, or that is paused."""

import math
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest

from msgflow import Queue
from msgflow.stores.memory import MemoryStore
from msgflow.testing import Sandbox
from tests.batches.support import declare, failing, flat, n_of, new_app, orders, publish, raising_for, succeeded
from tests.cli.support import msgflow, objects
from tests.support.orders import deploy, serving
from tests.throttle.support import gaps, pass_time, until
from tests.throttle.test_pause_after import OPENED
from tests.worker.test_lambda import invoke

with_and_without_store = pytest.mark.parametrize("make_store", [lambda: None, MemoryStore], ids=["no store", "store"])


def now(batch):
    return batch.context(batch[0]).now.timestamp()


def run(app, queue, count):
    """Returns the dead letters' numbers."""
    with Sandbox(app) as aws:
        publish(queue, orders(count))
        aws.drain()
        return sorted(map(n_of, aws.dead_letters(queue)))


@with_and_without_store
@pytest.mark.parametrize("name", ["calls", "calls.fifo"])
@pytest.mark.slow
def test_a_rate_counts_calls_and_each_is_full(name, make_store):
    store, times = make_store(), []
    queue = Queue(name, rate="1/m", rate_per="app" if store else "worker")
    calls = declare(app := new_app(store), queue, lambda batch: times.append(now(batch)), size=15)
    assert run(app, queue, 45) == []
    assert (list(map(len, calls)), flat(calls)) == ([15, 15, 15], list(range(45)))
    assert gaps(times) == pytest.approx([60, 60], abs=5)


@pytest.mark.slow
def test_the_calls_that_look_for_a_culprit_keep_the_rate_too():
    def work(batch):
        times.append(now(batch))
        raising_for(5)(batch)

    queue, times = Queue("calls", rate="1/m"), []
    calls = declare(app := new_app(MemoryStore(), attempts=1), queue, work)
    assert run(app, queue, 8) == [5]
    assert succeeded(calls, 5) == [0, 1, 2, 3, 4, 6, 7]
    assert min(gaps(times)) > 55 and len(calls) <= 9


@pytest.mark.slow
def test_the_search_for_a_culprit_does_not_start_over_when_the_rate_puts_it_off():
    queue = Queue("calls", rate="1/m")
    calls = declare(app := new_app(MemoryStore(), attempts=1), queue, raising_for(5))
    assert run(app, queue, 64) == [5]
    for n in range(64):
        sizes = [len(call) for call in calls if n in call]
        assert all(later <= math.ceil(earlier / 2) for earlier, later in pairwise(sizes)), sizes


@pytest.mark.slow
async def test_at_one_call_a_minute_a_worker_receives_one_batch_at_a_time(referee, clock):
    queue = Queue("calls", rate="1/m")
    calls = declare(app := new_app(MemoryStore()), queue, size=25, wait=10)
    deploy(app)
    publish(queue, orders(500))
    async with serving(app, clock=clock):
        for number in (1, 2):
            await until(lambda number=number: len(calls) == number)
            await pass_time(clock, 20)
            receives = [int(message["Attributes"]["ApproximateReceiveCount"]) for message in referee.peek("calls")]
            assert (len(receives), max(receives)) == (500 - 25 * number, 0)


@pytest.mark.slow
def test_on_lambda_a_batch_that_has_no_start_goes_back(aws):
    queue = Queue("calls", rate="1/m")
    calls = declare(app := new_app(MemoryStore(), attempts=1), queue)
    deploy(app)
    publish(queue, orders(13))
    assert (invoke(aws, app, queue), len(invoke(aws, app, queue))) == ([], 3)
    assert (list(map(len, calls)), aws.peek("calls-dlq")) == ([10], [])


@pytest.mark.slow
@with_and_without_store
@pytest.mark.parametrize("how", ["raises", "names every message"])
def test_an_outage_downstream_does_not_empty_the_queue_into_its_dlq(make_store, how, caplog):
    def work(batch):
        if not failures or now(batch) < failures[0] + 600:
            failures.append(now(batch))
            (raising_for if how == "raises" else failing)(*range(30))(batch)
        else:
            done.extend(message.n for message in batch)

    queue, failures, done = Queue("calls", pause_after=3), [], []
    declare(app := new_app(make_store(), attempts=4), queue, work, size=10)
    assert (run(app, queue, 30), sorted(done)) == ([], list(range(30)))
    assert OPENED in caplog.text and len(failures) < 40


@pytest.mark.slow
def test_failures_among_successes_do_not_pause_the_queue(caplog):
    queue = Queue("calls", pause_after=2)
    declare(app := new_app(attempts=1), queue, failing(1, 2, 3))
    assert run(app, queue, 5) == [1, 2, 3]
    assert OPENED not in caplog.text


@pytest.mark.slow
async def test_status_shows_half_a_batch_as_in_flight_and_a_pause_hands_it_back(referee, clock, monkeypatch):
    def counts():
        [row] = objects(msgflow("status", "batched:app", "--json"))
        return row["backlog"], row["in_flight"]

    queue = Queue("calls")
    calls = declare(app := new_app(MemoryStore(), attempts=1), queue, size=4)
    monkeypatch.setitem(sys.modules, "batched", SimpleNamespace(app=app))
    deploy(app)
    publish(queue, orders(2))
    async with serving(app, clock=clock):
        await until(lambda: counts() == (0, 2))
        await until(lambda: msgflow("pause", "batched:app"))
        await until(lambda: counts() == (2, 0))
        publish(queue, orders(4)[2:])
        await until(lambda: msgflow("resume", "batched:app"))
        await until(lambda: counts() == (0, 0))
    assert calls == [[0, 1, 2, 3]]
