"""Looks after a queue's slots: when hung handlers have taken them all, and when slow keys leave them idle."""

from msgflow.core.tasks import Warnings
from msgflow.core.text import shorten
from msgflow.core.time import loop_time
from msgflow.pipeline.decode import Route
from msgflow.worker.demand import LANE_KEEPS
from msgflow.worker.health import Problems
from msgflow.worker.lanes import Lanes
from msgflow.worker.slots import QueueSlots

_SLOW_LANE = 1
_STUCK = 10


class Watchdog:
    def __init__(self, route: Route, slots: QueueSlots, lanes: Lanes, problems: Problems) -> None:
        self._route, self._slots, self._lanes, self._problems = route, slots, lanes, problems
        self._warnings = Warnings(300)
        self._free_at = loop_time()

    def check_stuck(self, now: float) -> None:
        """Threads cannot be stopped, so when timed-out ones fill every slot, other workers must take the messages."""
        name = self._route.name
        if self._slots.kept < self._slots.size:
            self._free_at = now
            self._problems.resolve(f"{name} hangs")
        elif now - self._free_at > _STUCK:
            text = f"{name}: every slot has a handler that hangs past its timeout. Restart the worker."
            self._problems.report(f"{name} hangs", text)
            self._slots.turn_away()

    def check_slow_keys(self, now: float, messages: int, *, crowded: bool) -> None:
        """Make room when slow keys fill the buffer while slots sit idle."""
        slots = self._slots
        if slots.paused or not slots.free:
            return
        for key, lane in self._lanes.open.items():
            pace, waiting = max(lane.pace, now - lane.began), len(lane.waiting)
            if waiting <= LANE_KEEPS or waiting * pace < _SLOW_LANE:
                continue
            if waiting * 2 >= messages:
                self._warnings.warn(
                    "hot",
                    f"{self._route.name}: the hot key {shorten(key, 200)} has most of the messages while "
                    f"{slots.free} of {slots.size} slots are idle. A key runs one at a time; use a finer one.",
                )
            if crowded and not self._route.queue.fifo:
                keep = max(LANE_KEEPS, int(_SLOW_LANE / pace))  # These keep it busy until the rest return.
                self._lanes.shed(lane, keep, keep * pace)
