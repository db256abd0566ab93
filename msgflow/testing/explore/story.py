"""A run as numbered steps."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from msgflow import wire
from msgflow.core.errors import Conflict
from msgflow.core.text import printable, shorten
from msgflow.pipeline.logs import log
from msgflow.pipeline.ports import Delete
from msgflow.testing.explore.stage import Activity, Pause, current
from msgflow.wire import Delivery

_ENDS_KEPT = 40
current_story = ContextVar["Story"]("story")


class Story:
    def __init__(self) -> None:
        self._steps: list[str] = []
        self._waited = 0.0

    def tell(self, text: str) -> None:
        if self._waited >= 1:
            self._steps.append(f"{self._waited:,.0f} s pass.")
        self._waited = 0
        self._steps.append(text)

    def waited(self, seconds: float) -> None:
        self._waited += seconds

    def does(self, activity: Activity, text: str) -> None:
        self.tell(f"Worker {activity.worker.number} {text}.")

    def resumed(self, pause: Pause, error: Exception | None, switched: bool) -> None:
        """Only what a handler's author would want to know. The pipeline's log adds what became of each message."""
        activity = pause.activity
        if pause.kind == "await" and switched:
            self.does(activity, f"goes on from the await at {pause.subject}")
        elif pause.kind == "write" and switched:
            self.does(activity, "goes on to write, after what it read earlier")
        elif pause.kind == "send":
            outgoing = pause.subject
            self.does(
                activity, f"sends {about(Delivery('', outgoing.body, outgoing.attributes))} to {outgoing.to.name}"
            )
        elif pause.kind == "commit" and isinstance(error, Conflict):
            self.does(activity, "finds that another worker wrote first, and starts again")
        elif pause.kind == "commit" and activity.ran:
            self.does(activity, "writes the attempt's outcome to the store")
        activity.ran &= pause.kind != "commit"

    def __str__(self) -> str:
        lines = [f"{number:3}. {printable(step)}" for number, step in enumerate(self._steps, 1)]
        if len(lines) > 3 * _ENDS_KEPT:
            lines[_ENDS_KEPT:-_ENDS_KEPT] = ["     ..."]
        return "\n".join(lines)


def about(delivery: Delivery) -> str:
    incoming = wire.read(delivery)
    return f"{incoming.text(wire.TYPE)} {incoming.header.id} {shorten(incoming.body, 120)}"


def upcoming(pause: Pause) -> str:
    if pause.kind == "await":
        return f"at the await at {pause.subject}"
    if pause.kind == "write":
        return "between its session's reads and its first write"
    if pause.kind == "settle":
        return f"before it {'deletes' if isinstance(pause.subject, Delete) else 'hands back'} the message"
    if pause.kind == "send":
        return f"before it sends to {pause.subject.to.name}"
    return "before the commit" if pause.activity.ran else "between two calls to the store"


@contextmanager
def log_as_steps() -> Iterator[None]:
    """Simulated workers tell their run what they would have logged, so thousands of runs flood no log."""

    def divert(record: logging.LogRecord) -> bool:
        story, activity = current_story.get(None), current.get(None)
        if story and activity:
            story.tell(f"Worker {activity.worker.number} reports: {record.getMessage()}")
        return activity is None

    level = log.level
    log.setLevel(logging.DEBUG)
    log.addFilter(divert)
    try:
        yield
    finally:
        log.removeFilter(divert)
        log.setLevel(level)
