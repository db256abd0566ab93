"""`Queue(pause_after=...)`."""

import asyncio

import pytest

from msgflow import App, ConfigError, Context, Defer, Publisher, Queue, Reject, Retry
from msgflow.stores.memory import MemoryStore
from msgflow.testing import Sandbox
from tests.support.orders import Paid, Ping, deploy, serving
from tests.throttle.support import fill, gaps, until
from tests.worker.test_lambda import invoke

queue = Queue("calls", pause_after=3, concurrency=1)
OPENED = "tries one at a time"


@pytest.mark.parametrize("count", [0, 1, 2.5, "3", True])
def test_pause_after_counts_two_messages_or_more(count):
    with pytest.raises(ConfigError, match="2 or more"):
        Queue("calls", pause_after=count)


@pytest.mark.parametrize("store", [None, MemoryStore()], ids=["no store", "store"])
@pytest.mark.slow
def test_an_outage_downstream_does_not_empty_the_queue_into_its_dlq(store):
    app, failures, done = App("app", store=store, retry=Retry(3, delay=1)), [], []

    @app.handler(queue)
    def call(event: Ping, ctx: Context):
        now = ctx.now.timestamp()
        if not failures or now < failures[0] + 1200:
            failures.append(now)
            raise ConnectionError
        done.append(now)

    with Sandbox(app) as aws:
        for n in range(30):
            aws.publish(queue, Ping(n=n))
        aws.drain()
        assert (len(done), aws.dead_letters(queue)) == (30, [])
    assert gaps(failures)[2:] == pytest.approx([1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300], abs=1.5)
    assert done[-1] - done[0] < 30


@pytest.mark.slow
def test_one_message_that_always_fails_does_not_pause_the_queue(caplog):
    app = App("app", retry=Retry(10, delay=1))

    @app.handler(queue)
    def call(event: Ping):
        raise ValueError

    with Sandbox(app) as aws:
        aws.publish(queue, Ping())
        aws.drain()
        assert len(aws.dead_letters(queue)) == 1
    assert OPENED not in caplog.text


@pytest.mark.slow
def test_one_message_that_always_fails_does_not_keep_the_queue_paused(caplog):
    caplog.set_level("INFO", "msgflow")
    app, runs = App("app", retry=Retry(20, delay=0, backoff="fixed", via="visibility")), []

    @app.handler(queue)
    def call(event: Ping):
        runs.append(event.n)
        if event.n == 0 or OPENED not in caplog.text:
            raise ValueError

    with Sandbox(app) as aws:
        for n in range(3):
            aws.publish(queue, Ping(n=n))
        aws.drain()
        assert len(aws.dead_letters(queue)) == 1
    assert "back at full speed" in caplog.text and runs[-10:] == [0] * 10


@pytest.mark.parametrize("error", [Reject("no"), Defer("later"), KeyError(), None], ids=repr)
@pytest.mark.slow
def test_a_message_that_is_at_fault_itself_is_no_sign_of_an_outage(error, caplog):
    app = App("app", retry=Retry(give_up_on=(KeyError,)))

    @app.handler(queue, defer_for=2)
    def call(event: Ping):
        raise error

    with Sandbox(app) as aws:
        for _ in range(5):
            aws.publish(queue, Ping() if error else "{not JSON")
        aws.drain()
        assert len(aws.dead_letters(queue)) == 5
    assert OPENED not in caplog.text


async def test_a_worker_stays_healthy_and_holds_nothing_while_it_tries_one_at_a_time(referee, clock):
    app, wide, runs, up = App("app", store=MemoryStore()), Queue("calls", pause_after=3), [], asyncio.Event()

    @app.handler(wide)
    async def call(event: Ping):
        runs.append(clock.now())
        if not up.is_set():
            raise ConnectionError

    deploy(app)
    fill(wide, 100)
    async with serving(app, clock=clock) as worker:
        await until(lambda: runs and runs[-1] > runs[0] + 6)
        await until(lambda: worker.pollers[0].idle)
        assert len(runs) < 25 and worker.problems() == []
        up.set()
        await until(lambda: referee.stats()["depth"] == {"calls": 0, "calls-dlq": 0})


def test_on_lambda_the_rest_of_an_invocation_goes_back_without_spending_attempts(aws):
    app, runs = App("app", store=MemoryStore(), retry=Retry(1)), []

    @app.handler(queue)
    def call(event: Paid):
        runs.append(event.order)
        raise ConnectionError

    deploy(app)
    with Publisher() as publisher:
        publisher.publish_many(queue, [Paid(order=str(n)) for n in range(10)])
    returned = invoke(aws, app, queue)
    assert (len(runs), len(aws.peek("calls-dlq")), len(returned), len(aws.peek("calls"))) == (3, 3, 7, 7)
