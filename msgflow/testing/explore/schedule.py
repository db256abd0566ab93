"""What may happen next in a run of `explore`."""

from collections.abc import Callable
from functools import partial

from msgflow.core.spec import AppSpec
from msgflow.records.formats import DueEntry
from msgflow.schedule.entries import StoredEntry
from msgflow.schedule.timer_entries import TimerEntries
from msgflow.testing.explore.broker import Entry
from msgflow.testing.explore.search import Trial
from msgflow.testing.explore.stage import Activity, Pause, SimulatedWorker
from msgflow.testing.explore.story import Story, about, upcoming
from msgflow.testing.explore.timers import MOST_FIRED
from msgflow.testing.explore.world import World
from msgflow.wire.limits import MAX_RETENTION

MOST_STEPS = 30_000
_AT_ONCE = 2
Option = tuple[int, Callable[[], None]]


class RunSchedule:
    """Undisturbed, a worker finishes one message before the next starts, and time passes only when nothing else can.

    That keeps runs fair: a deferred message is not given up while the one that it waits for could be delivered.
    The exception is a timer, which may fire between any two messages.
    """

    def __init__(self, world: World, trial: Trial, story: Story) -> None:
        self._world, self._trial, self._story = world, trial, story
        self._workers: list[SimulatedWorker] = []
        self._last: Activity | None = None
        self._given = [entry for queue in world.broker.queues.values() for entry in queue]

    async def play(self) -> None:
        while options := self._options():
            if self._trial.steps >= MOST_STEPS:
                self._trial.failure = AssertionError(
                    f"The run had not ended after {MOST_STEPS:,} steps. Do the handlers publish in a circle, "
                    "or defer for long with a short delay? Its last steps show what keeps running."
                )
                return
            options[self._trial.choose([cost for cost, _ in options])][1]()
            await self._world.settle()

    def _options(self) -> list[Option]:
        world = self._world
        pauses = sorted(world.runnable(), key=lambda pause: pause.activity is not self._last)
        if not pauses:
            starts, time = self._starts(0), world.next_time()
            # Time that passes while a batch gathers makes the batch smaller.
            if time is None or (starts and world.activities and not world.gathering()):
                return [*starts, *self._firings()]
            return [*starts, (int(bool(starts)), partial(self._wait, time)), *self._firings()]
        first, *others = pauses
        options: list[Option] = [(0, partial(self._resume, first))]
        if first.activity is not self._last:
            return options
        if first.kind in ("await", "write", "commit", "send") and (first.activity.ran or first.kind != "commit"):
            overlaps: list[Option] = [(1, partial(self._resume, p)) for p in others if p.activity is not first.activity]
            starts = self._starts(1) if len(world.activities) < _AT_ONCE else []
            options += [(cost, partial(self._leave, first, move)) for cost, move in [*overlaps, *starts]]
        if first.activity.has_effects and first.kind not in ("await", "write"):
            first.activity.has_effects = False  # Until it does more, a later crash would come to the same.
            options.append((1, partial(self._crash, first)))
        return options

    def _starts(self, cost: int) -> list[Option]:
        ready = self._world.broker.ready()
        # FIFO repeats a message only in its place, which is what a crash before the delete does.
        repeatable = [entry for entry in ready if not entry.queue.endswith(".fifo")]
        return [
            *((cost, partial(self._deliver, entry)) for entry in ready),
            *((cost, partial(self._sweep, app, due)) for app, due in self._world.due()),
            *((cost + 1, partial(self._deliver, entry, twice=True)) for entry in repeatable),
        ]

    def _firings(self) -> list[Option]:
        """Firing only while no handler runs loses no order, since the message can then wait in its queue."""
        world = self._world
        if world.activities or world.timers.fired >= MOST_FIRED or not (first := world.timers.first()):
            return []
        # SQS keeps no message for that long, so a duplicate cannot come after its done mark has expired.
        if (first[1].entry.due or 0) > world.stage.time + MAX_RETENTION and world.has_repeats():
            return []
        return [(0, partial(self._fire, *first))]

    def _fire(self, entries: TimerEntries, timer: StoredEntry) -> None:
        world, message, name = self._world, timer.entry.message, timer.entry.timer
        self._wait(max(world.stage.time, timer.entry.due or 0))
        world.broker.send(message)
        # The test's own messages might have been published only now, so on FIFO they get behind this one.
        for entry in self._given:
            if not entry.delivery.receives:
                world.broker.delete(entry)
                world.broker.queues[entry.queue].append(entry)
        entries.remove([timer])
        world.timers.fired += 1
        subject = "A timer" if name is None else f"The timer {name!r}"
        self._story.tell(f"{subject} fires, and sends {timer.entry.type} to {message.to.name}.")

    def _deliver(self, entry: Entry, *, twice: bool = False) -> None:
        if twice:
            self._world.broker.duplicate(entry)
        if activity := self._world.deliver(entry, self._world.gathering(entry.queue) or self._free_worker()):
            self._last = activity
            again = ", and SQS will deliver it a second time" if twice else ""
            self._story.does(activity, f"receives {about(entry.delivery)} from {entry.queue}{again}")
        else:
            self._story.tell(f"SQS moves {about(entry.delivery)} to the DLQ, as it was received too often.")

    def _sweep(self, app: AppSpec, due: DueEntry) -> None:
        self._last = self._world.sweep(app, due, self._free_worker())
        self._story.does(self._last, f"looks at what is held for {due.key}")

    def _resume(self, pause: Pause) -> None:
        self._story.resumed(pause, self._world.resume(pause), switched=pause.activity is not self._last)
        self._last = pause.activity

    def _leave(self, pause: Pause, move: Callable[[], None]) -> None:
        self._story.does(pause.activity, f"is slow {upcoming(pause)}")
        move()

    def _crash(self, pause: Pause) -> None:
        self._story.does(pause.activity, f"crashes {upcoming(pause)}")
        self._world.crash(pause.activity.worker)

    def _wait(self, time: float) -> None:
        self._story.waited(time - self._world.stage.time)
        self._world.advance(time)

    def _free_worker(self) -> SimulatedWorker:
        busy = {activity.worker for activity in self._world.activities}
        if not (free := [worker for worker in self._workers if not worker.dead and worker not in busy]):
            self._workers.append(SimulatedWorker(len(self._workers) + 1))
        return free[0] if free else self._workers[-1]
