import asyncio
from datetime import timedelta

import pytest

from msgflow import App, Context, Queue, Topic
from msgflow.app import spec_of
from msgflow.core.time import SystemClock
from msgflow.ops.timers import list_timers
from msgflow.stores.memory import MemoryStore
from tests.support.orders import Paid, Ping, Shipped
from tests.support.waiting import eventually

HOUR, MINUTE = timedelta(hours=1), timedelta(minutes=1)
inbox, out, fifo, topic = Queue("inbox"), Queue("out"), Queue("out.fifo"), Topic("news")
every_store = pytest.mark.parametrize(
    "store", ["memory", "sqlite", "postgres", "dynamo", "django-postgres"], indirect=True
)


class Scripted:
    """An app in which a Ping runs a function of the test's, and which notes each Paid and Shipped with its time."""

    def __init__(self, store=None, **options):
        self.app = App("shop", store=store or MemoryStore(), publishes=[out, fifo, topic], **options)
        self.scripts, self.handled, self.times = [], [], []

        @self.app.handler(inbox)
        def run(ping: Ping, ctx: Context):
            self.scripts[ping.n](ctx)

        @self.app.handler(inbox)
        def note(message: Paid | Shipped, ctx: Context):
            self.handled.append(message.n)
            self.times.append(ctx.now)

    def run(self, aws, script):
        self.scripts.append(script)
        aws.publish(inbox, Ping(n=len(self.scripts) - 1))
        aws.drain()


class Ahead(SystemClock):
    def __init__(self, seconds=0):
        self.seconds = seconds

    def now(self):
        return super().now() + self.seconds


def paid(n, order="a"):
    return Paid(order=order, n=n)


def waiting(app):
    return [timer.timer or timer.id for timer in list_timers(spec_of(app))]


def until(condition):
    return asyncio.to_thread(eventually, condition, 20)


def fire(worker):
    """One turn of what a worker does by itself twice a second."""

    async def turn():
        await worker.timer_relays[0].make_ticks()
        return await worker.timer_relays[0].flush()

    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(turn(), worker.thread.loop))
