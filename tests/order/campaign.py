"""One seeded run: a random app, random traffic, random faults and a meddling operator, and then the audit.

For more seeds than the suite runs: python -m tests.order.campaign FIRST LAST
"""

import asyncio
import re
import sys
from collections import Counter
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Annotated

from pydantic import BaseModel

from msgflow import (
    App,
    Context,
    Defer,
    Key,
    Latest,
    Message,
    MsgflowError,
    Queue,
    Reject,
    Retry,
    Sequential,
    State,
    Topic,
    Version,
    wire,
)
from msgflow.stores.memory import MemoryStore
from msgflow.testing.explore.api import simulate
from msgflow.testing.explore.stage import SimulatedWorker
from msgflow.testing.explore.story import Story, current_story
from tests.order.cluster import cluster_of

VISIBILITY = 30
MOST_STEPS = 6000
POLICIES = {
    "sequential": {"versions": Sequential(gap_timeout=200)},
    "latest": {"versions": Latest(per="entity")},
    "latest_per_type": {"versions": Latest(per="type")},
    "plain": {},
    "idempotency_key": {"idempotency_key": lambda event: f"{event.key}{event.n}"},
}


class Left(Message):
    key: Annotated[str, Key("thing")]
    n: Annotated[int, Version()]


class Right(Left):
    pass


class Note(Message):
    """Has no key, so its outbox lives with its done mark."""

    n: int


class Out(Message):
    key: Annotated[str, Key("thing")]
    n: int
    part: int


class Log(BaseModel):
    seen: list[int] = []


@dataclass(eq=False)
class Event:
    queue: Queue
    message: Message
    name: str
    failures: int
    """How many more runs raise."""
    error: Exception
    may_be_missing: bool = False
    may_be_late: bool = False
    abandoned: bool = False
    """A dead letter of it was discarded without a tombstone."""


class Campaign:
    def __init__(self, seed, store):
        self.seed, self.random = seed, (random := Random(seed))
        self.seen = Counter()
        """What happened, so that a test can tell that the seeds reach it."""
        self.policy = random.choice([*POLICIES, "sequential", "sequential", "plain"])
        self.queues = [self._queue(name) for name in ("left", "right")[: random.choice([1, 1, 2])]]
        self.notes, self.out = Queue("notes"), Topic(random.choice(["out", "out.fifo"]))
        self.max_receives = random.choice([3, 5, 1000, 1000])
        self.faults, self.meddling = random.choice([0, 3, 8, 20]), random.choice([0, 0, 2, 6])
        self.repeats, self.hazard = random.choice([0, 1, 3]), random.choice([0.02, 0.05, 0.1])
        self.events = {event.name: event for event in self._events()}
        self.unpublished = list(self.events.values())
        random.shuffle(self.unpublished)
        self.published, self.started = [], set()
        self.app = self._app(store)
        self.numbers = count(1)
        self.workers = [SimulatedWorker(next(self.numbers)) for _ in range(random.choice([2, 3]))]
        self.speeds = {}
        self.story = Story()

    def _queue(self, name):
        kind = self.random.choice(["standard", "fifo", "block", "block"])
        name += "" if kind == "standard" else ".fifo"
        return Queue(name, visibility=VISIBILITY, on_dead_letter="block" if kind == "block" else "continue")

    def _events(self):
        random = self.random
        troubles = random.choice([[0], [0, 0, 0, 1, 99], [0, 1, 2, 4, 99]])
        errors = [ValueError("Broken."), ValueError("Broken."), Reject("Never."), Defer("Not yet.")]
        for key in "ab"[: random.choice([1, 1, 2])]:
            for n in range(1, random.randint(2, 5) + 1):
                side = random.randrange(len(self.queues))
                message = (Left, Right)[side](key=key, n=n)
                yield Event(self.queues[side], message, f"{key}{n}", random.choice(troubles), random.choice(errors))
        if random.random() < 0.3:
            yield Event(self.notes, Note(n=1), "note1", random.choice(troubles), random.choice(errors))

    def _app(self, store):
        retry = Retry(self.random.choice([1, 2, 3]), via=self.random.choice(["delay", "visibility"]))
        app, parts = App(f"app{self.seed}", store=store, retry=retry), self.random.choice([0, 1, 1, 2])
        self.parts = range(parts)

        async def run(key, n, ctx):
            self.started.add(ctx.id)
            for part in self.parts:
                ctx.publish(self.out, Out(key=key, n=n, part=part))
            await asyncio.sleep(0)
            if (event := self.events[f"{key}{n}"]).failures:
                event.failures -= 1
                raise event.error.with_traceback(None)

        for queue, model in zip(self.queues, (Left, Right), strict=False):

            @app.handler(queue, defer_for=20, **POLICIES[self.policy])
            async def append(event: model, log: State[Log], ctx: Context):
                log.setdefault(Log()).seen.append(event.n)
                await run(event.key, event.n, ctx)

        @app.handler(self.notes, defer_for=20)
        async def note(event: Note, ctx: Context):
            await run("note", event.n, ctx)

        return app

    async def run(self):
        current_story.set(self.story)
        async with cluster_of(self.app, seed=self.seed, max_receives=self.max_receives) as self.cluster:
            try:
                for _ in range(MOST_STEPS):
                    if not (self._step() or self._finish()):
                        return self._audit()
                    await self.cluster.settle()
                raise AssertionError("stalled: the run does not end")
            except Exception as error:
                queues = [(queue.name, queue.on_dead_letter) for queue in self.queues]
                error.add_note(f"Seed {self.seed}: {self.policy} on {queues}\n{self.story}")
                raise

    def _tell(self, what, detail=""):
        self.seen[what] += 1
        self.story.tell(f"{what} {detail}")

    def _step(self):
        """Make one random move. False if there is none to make."""
        cluster, random = self.cluster, self.random
        moves = [(self._speed(pause.activity.worker), self._resume, pause) for pause in cluster.runnable()]
        awake = [worker for worker in self.workers if worker.stalled_until <= cluster.stage.time]
        if awake and len(cluster.activities) < 4:
            moves += [(0.4, self._deliver, entry, awake) for entry in cluster.broker.ready()]
            if not moves or random.random() < 0.15:
                moves += [(1, self._sweep, *due, awake) for due in cluster.due()]
        if self.unpublished:
            moves.append((0.3, self._publish))
        if (not moves or random.random() < 0.08) and (time := cluster.next_time()):
            moves.append((0.5, cluster.advance, time))
        if self.meddling and random.random() < 0.1:
            moves += [(0.5, self._meddle, entry) for entry in cluster.dead_letters()]
        if self.repeats and self.published and moves:
            moves.append((0.02, self._republish))
        if moves:
            [(_, move, *arguments)] = random.choices(moves, [move[0] for move in moves])
            move(*arguments)
        return bool(moves)

    def _speed(self, worker):
        if worker not in self.speeds or self.random.random() < 0.02:
            self.speeds[worker] = self.random.choice([0.05, 1, 1, 3])
        return self.speeds[worker]

    def _publish(self):
        event = self.unpublished.pop()
        self.published.append(event)
        self._tell("publish", f"{event.name} to {event.queue.name}, to fail {event.failures} times")
        self.cluster.publish(event.queue, event.message, event.name)

    def _republish(self):
        self.repeats -= 1
        event = self.random.choice(self.published)
        keyed = self.policy == "idempotency_key" and event.queue is not self.notes
        self._tell("republish", id := f"{event.name}-{self.repeats}" if keyed else event.name)
        self.cluster.publish(event.queue, event.message, id)

    def _deliver(self, entry, workers):
        if self.faults and not entry.queue.endswith(".fifo") and self.random.random() < 0.1:
            self.faults -= 1
            self._tell("duplicate")
            self.cluster.broker.duplicate(entry)
        worker, id = self.random.choice(workers), wire.read(entry.delivery).header.id
        if self.cluster.deliver(entry, worker):
            self._tell("deliver", f"{id} ({entry.delivery.sqs_id}) to worker {worker.number}")
        else:
            self._tell("backstop", id)
            # A group cannot wait for a message that no worker has ever managed to tell the store about.
            self._event(id).may_be_late |= self._event(id).queue.on_dead_letter != "block" or id not in self.started

    def _sweep(self, app, listing, workers):
        worker = self.random.choice(workers)
        self._tell("sweep", f"{listing.kind} {listing.key} on worker {worker.number}")
        self.cluster.sweep(app, listing, worker)

    def _resume(self, pause):
        cluster, worker, fault = self.cluster, pause.activity.worker, None
        if self.faults and worker.number and self.random.random() < self.hazard * (1 if pause.activity.entry else 3):
            self.faults -= 1
            remote = [] if pause.kind == "await" else ["refuse", "lose_reply", "time_out"]
            fault = self.random.choice(["crash", "stall", *remote])
        where = f"worker {worker.number} {describe(pause)}"
        if fault is None:
            error = cluster.resume(pause)
            return self._tell("conflict" if error else "step", where)
        self._tell(fault, where)
        if fault == "crash":
            cluster.crash(worker)
            self.workers[self.workers.index(worker)] = SimulatedWorker(next(self.numbers))
        elif fault == "stall":
            cluster.stall(worker, VISIBILITY + self.random.choice([1, 5, 40]))
            self.speeds[worker] = 0.1
        else:
            getattr(cluster, fault)(pause)
        return None

    def _event(self, id):
        return self.events[id.partition("-")[0]]

    def _meddle(self, entry):
        self.meddling -= 1
        id, choice = wire.read(entry.delivery).header.id, self.random.random()
        event = self._event(id)
        if choice < 0.5:
            event.failures *= self.random.random() < 0.5
            self._tell("redrive", id)
            self.cluster.redrive(entry)
        elif choice < 0.8:
            event.may_be_missing = event.may_be_late = True
            tombstone = self.cluster.discard(entry)
            event.abandoned |= not tombstone
            self._tell("tombstone" if tombstone else "discard", id)
        elif event.queue is not self.notes:
            self._skip(event.message.key)

    def _skip(self, key):
        try:
            skipped = self.cluster.skip(f"thing:{key}")
        except MsgflowError:
            return False
        self._tell("skip", f"{key}: {skipped}")
        for event in (event for what in skipped for event in self._named(key, what)):
            event.may_be_late = True
            event.may_be_missing |= self.policy == "sequential"
        return True

    def _named(self, key, what):
        if versions := re.fullmatch(r"versions? (\d+)(?: to (\d+))?", what):
            return [self.events[f"{key}{n}"] for n in range(int(versions[1]), int(versions[2] or versions[1]) + 1)]
        assert what.startswith(("dead letter ", "a retry of ")), f"stalled: {key} waits for {what}"
        return [self._event(what.split()[-1])]

    def _finish(self):
        """All is idle. Mend the handlers and redrive; after that, a key may wait only for what was thrown away."""
        if letters := self.cluster.dead_letters():
            for event in self.events.values():
                event.failures = 0
            header = wire.read((letter := self.random.choice(letters)).delivery).header
            # A gap's report is only a copy, so nothing may be lost with it.
            action = "discard" if header.failure and header.failure.reason == "gap" else "redrive"
            self._tell(action, header.id)
            getattr(self.cluster, action)(letter)
            return True
        for line in sorted(self.cluster.waiting(), key=lambda line: line.kind != "group"):
            key = line.key.removeprefix("thing:")
            awaited = self._named(key, line.waits_for)[0]
            excused = awaited.abandoned if line.kind == "group" else awaited.may_be_missing
            assert excused, f"stalled: {line}"
            return self._skip(key)
        return False

    def _audit(self):
        cluster = self.cluster
        for sent in (cluster.broker.sent["queue", settings.dlq.name] for settings in cluster.broker.settings.values()):
            for header in (wire.read(delivery).header for delivery in sent):
                self.seen[header.failure.reason] += 1
                event = self._event(header.id)
                event.may_be_late |= event.queue.on_dead_letter != "block"
        outs = cluster.end.published(self.out)
        for key in {event.message.key for event in self.published if event.queue is not self.notes}:
            log = (cluster.end.load(Log, "thing", key) or Log()).seen
            self._audit_log(log, [e for e in self.published if e.name[:-1] == key], key)
            expected = [Out(key=key, n=n, part=part) for n in log for part in self.parts]
            assert [out for out in outs if out.key == key] == expected, f"outbox: {key} has {log}"
        if note := self.events.get("note1"):
            parts = [out.part for out in outs if out.key == "note"]
            assert parts == list(self.parts) or (note.may_be_missing and not parts), f"outbox: the note sent {parts}"
        leftovers = cluster.leftovers(heads=not any(event.abandoned for event in self.published))
        assert not leftovers, f"leftovers: {leftovers}"
        return self.seen

    def _audit_log(self, log, events, key):
        assert len(log) == len(set(log)), f"repeated: {key} has {log}"
        ran = [self.events[f"{key}{n}"] for n in log]
        for event in (event for event in events if event not in ran and not event.may_be_missing):
            rivals = [e for e in ran if self.policy == "latest" or e.queue is event.queue]
            superseded = self.policy.startswith("latest") and any(e.message.n > event.message.n for e in rivals)
            assert superseded, f"lost: {event.name} is not in {log}"
        if self.policy in ("sequential", "latest"):
            assert log == sorted(log), f"reordered: {key} has {log}"
        for queue in self.queues:
            own = [event for event in ran if event.queue is queue]
            if self.policy == "latest_per_type":
                assert own == sorted(own, key=lambda event: event.message.n), f"reordered: {key} has {log}"
            if queue.fifo and self.policy != "sequential":
                own = [event for event in own if not event.may_be_late]
                assert own == [event for event in events if event in own], f"reordered: {key} has {log}"


def describe(pause):
    if pause.kind == "commit":
        return "commits " + ", ".join(write.address.partition.split("#")[1] for write in pause.subject)
    return f"{pause.kind} {pause.subject.to.name if pause.kind == 'send' else ''}"


def run_seeds(seeds, store=None):
    """Returns what happened, counted."""

    async def run():
        return sum([await Campaign(seed, store or MemoryStore()).run() for seed in seeds], Counter())

    return simulate(run())


if __name__ == "__main__":
    print(dict(run_seeds(range(int(sys.argv[1]), int(sys.argv[2]) + 1))))
