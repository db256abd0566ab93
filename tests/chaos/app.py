"""The app that a campaign runs.

Each first handler writes a row, may set or cancel its key's timer, and publishes Applied. So does a timer when it
fires. The last consumer takes Applied in batches, and writes the ledger. Failures come last in a handler, when there
is something to take back.
"""

import asyncio
import os
import signal
import time
import uuid
from contextlib import suppress
from importlib import import_module

from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from msgflow import App, Batch, Context, KafkaTopic, Queue, Retry, Sequential, State
from tests.chaos import blows, moments, sabotage, tables, traffic
from tests.chaos import messages as m
from tests.chaos.outbox import plan
from tests.chaos.tables import Row

access = import_module(f"tests.chaos.stores.{os.environ['CHAOS_ACCESS']}")
_SLOW = 0.15
_BATCHES = {"size": 100, "wait": 0.5}


class Count(BaseModel):
    value: int = 0


def inbox(name, **options):
    return Queue(name, concurrency=6, visibility=traffic.VISIBILITY, **options)


# The mock cluster makes every rebalance wait for about as long as a session lasts, which is 45 seconds by default.
topic = KafkaTopic(
    traffic.TOPIC,
    servers=os.environ["CHAOS_KAFKA"],
    config={"session.timeout.ms": 6000, "heartbeat.interval.ms": 500},
)
applied = inbox(traffic.APPLIED, on_dead_letter="block")
changes, ticks = inbox(traffic.CHANGES), inbox(traffic.TICKS)
named_timers, plain_timers = inbox(traffic.NAMED_TIMERS), inbox(traffic.PLAIN_TIMERS)
app = App(
    "chaos",
    store=access.store,
    publishes=[applied, changes, ticks, named_timers, plain_timers, Queue(plan.STANDARD)],
    retry=Retry(attempts=3, delay=traffic.RETRY_DELAY, backoff="fixed"),
)
app.schedule(ticks, lambda due: m.Tick(due=int(due.timestamp())), cron="* * * * *")
moments.watch_relays()
sabotage.remove(os.environ.get("CHAOS_WITHOUT"))


def announce(key, number, count, ctx):
    trait = traffic.last_trait(key, number)
    model = m.FragileApplied if trait == "fragile" else m.Applied
    ctx.publish(applied, model(key=key, number=number, trait=trait, count=count))


def follow_up(row, ctx, *, named=True):
    announce(row.key, row.number, row.count, ctx)
    if (step := traffic.timer_step(row.key, row.number)) == traffic.CANCEL:
        ctx.cancel(row.key)
    elif step:
        reminder = m.Reminder(key=row.key, number=row.number)
        ctx.publish(named_timers if named else plain_timers, reminder, delay=step, timer=row.key if named else None)


def failure_of(message, ctx, table):
    id = f"{message.key}.{message.number}"
    if message.trait in ("flaky", "spoiler") and ctx.attempt == 1:
        with (moments.FOLDER / f"{table}.failures").open("a") as failures:
            failures.write(f"{id} {time.time()}\n")
        return RuntimeError(message.trait)
    if message.trait == "fragile" and not (moments.FOLDER / "fixes" / f"{table}-{id}").exists():
        return RuntimeError("not fixed yet")
    return None


def finish(message, ctx):
    if message.trait == "killer":
        os.kill(os.getpid(), signal.SIGKILL)
    if message.trait == "sleeper":
        with suppress(FileExistsError):
            (moments.FOLDER / "sleepers" / message.key).symlink_to(str(os.getpid()))  # Only the first run can.
            os.kill(os.getpid(), signal.SIGSTOP)
    moments.stop_if_wanted(blows.IN_HANDLER)
    if error := failure_of(message, ctx, tables.EFFECTS):
        raise error


def payment_row(message, ctx):
    """Returns the row and the tables that it goes in."""
    row = Row(message.key, message.number, 1, "", time.time())
    follow_up(row, ctx, named=False)
    return row, [tables.EFFECTS, *([tables.TAKEOVERS] if message.trait == "sleeper" else [])]


async def pay_async(message: m.Payment | m.FragilePayment, ctx: Context, session: AsyncSession = None):
    row, names = payment_row(message, ctx)
    for table in names:
        await access.write_async(session, table, row, ctx)
    await asyncio.sleep(_SLOW if message.trait == "slow" else 0)
    finish(message, ctx)


def pay(message: m.Payment | m.FragilePayment, ctx: Context, session: Session = None):
    row, names = payment_row(message, ctx)
    for table in names:
        access.write(session, table, [(row, ctx)])
    finish(message, ctx)


app.handler(inbox(traffic.PAYMENTS))(access.handler(pay_async if access.write_async else pay))


def count(state):
    state.setdefault(Count()).value += 1
    return state.value.value


def apply(message, state, ctx, session):
    row = Row(message.key, message.number, count(state), "", time.time())
    access.write(session, tables.EFFECTS, [(row, ctx)])
    if message.trait == "slow":
        time.sleep(_SLOW)
    follow_up(row, ctx)
    finish(message, ctx)


@app.handler(inbox(traffic.DELTAS), versions=Sequential())
@access.handler
def add(message: m.Delta | m.FragileDelta, state: State[Count], ctx: Context, session: Session = None):
    apply(message, state, ctx, session)


@app.handler(inbox(traffic.FIFO_DELTAS), versions=Sequential())
@access.handler
def add_fifo(message: m.FifoDelta | m.FragileFifoDelta, state: State[Count], ctx: Context, session: Session = None):
    apply(message, state, ctx, session)


@app.handler(inbox(traffic.BLOCKING, on_dead_letter="block"))
@access.handler
def enter(message: m.Entry | m.FragileEntry, state: State[Count], ctx: Context, session: Session = None):
    apply(message, state, ctx, session)


@app.handler(inbox(traffic.RECORDS, subscribe=[topic], on_dead_letter="block"))
@access.handler
def read(message: m.Record | m.FragileRecord, state: State[Count], ctx: Context, session: Session = None):
    apply(message, state, ctx, session)


@app.handler(changes)
@access.handler
def follow(message: m.Changed, state: State[Count], ctx: Context, session: Session = None):
    """A producer publishes before its change has a number, so here the count stands in for it."""
    number = count(state)
    row = Row(message.key, number, number, f"{message.name} {ctx.id}", time.time())
    access.write(session, tables.EFFECTS, [(row, ctx)])
    follow_up(row, ctx)
    moments.stop_if_wanted(blows.IN_HANDLER)


@app.handler(named_timers)
@app.handler(plain_timers)
@access.handler
def remind(message: m.Reminder, ctx: Context, session: Session = None):
    access.write(session, tables.REMINDERS, [(Row(message.key, message.number, 0, "", time.time()), ctx)])
    announce(traffic.reminder_key(message.key, message.number), 1, 1, ctx)


@app.handler(ticks)
@access.handler
def tick(message: m.Tick, ctx: Context, session: Session = None):
    access.write(session, tables.TICKS, [(Row("tick", message.due, 0, "", time.time()), ctx)])


def write_batch(batch, counts, session, table):
    """Writes the rows of all, also of those that it then fails. Returns each row with its message's Context."""
    name, now = f"batch-{uuid.uuid4().hex[:12]}", time.time()
    rows = [
        (Row(one.key, one.number, count, name, now), batch.context(one))
        for one, count in zip(batch, counts, strict=True)
    ]
    access.write(session, table, rows)
    moments.stop_if_wanted(blows.IN_BATCH)
    for message, (_, ctx) in zip(batch, rows, strict=True):
        if error := failure_of(message, ctx, table):
            if message.trait == "spoiler":
                raise error
            batch.fail(message, error)
    return rows


@app.batch_handler(inbox(traffic.BULK), versions=Sequential(), **_BATCHES)
@access.handler
def add_many(batch: Batch[m.BulkDelta | m.FragileBulkDelta], session: Session = None):
    for row, ctx in write_batch(batch, [message.number for message in batch], session, tables.EFFECTS):
        follow_up(row, ctx)


@app.batch_handler(applied, **_BATCHES)
@access.handler
def book(batch: Batch[m.Applied | m.FragileApplied], session: Session = None):
    write_batch(batch, [message.count for message in batch], session, tables.LEDGER)
