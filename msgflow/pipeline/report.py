"""Logs and counts what became of a message. Logs hold no bodies."""

import logging
from functools import lru_cache

from msgflow.core import telemetry
from msgflow.core.text import printable, shorten
from msgflow.pipeline.routing import Job, Route
from msgflow.pipeline.verdicts import Again, Busy, Dead, Done, Verdict

log = logging.getLogger("msgflow")


def report(job: Job, verdict: Verdict, attempt: int) -> None:
    match verdict:
        case Done(name):
            count(job.route, name)
            level = logging.DEBUG if name == "handled" else logging.INFO
            if log.isEnabledFor(level):
                say(level, job, attempt, f"was {name}" if name != "duplicate" else "was a duplicate")
        case Busy():
            count(job.route, "postponed")
        case Again("deferred", seconds, _, cause):
            count(job.route, "deferred")
            say(logging.INFO, job, attempt, f"is deferred for {seconds} s: {cause.error}")
        case Again(name, seconds, _, cause):
            count(job.route, name)
            text = f"failed attempt {attempt} of {job.retry.attempts}, next in {seconds} s: {cause.error}"
            say(logging.WARNING, job, attempt, text, cause.traceback if attempt == 1 else "")
        case Dead(failure):
            count(job.route, "dead_lettered")
            text = f"goes to {job.route.facts.dlq.name} ({failure.reason}): {failure.error}"
            say(logging.ERROR, job, failure.attempts, text, failure.traceback)


def count(route: Route, outcome: str) -> None:
    route.outcomes[outcome] += 1
    telemetry.consumed.add(1, _labels(route, outcome))


def say(level: int, job: Job, attempt: int, text: str, traceback: str = "") -> None:
    id, type, key = (value and printable(shorten(value, 200)) for value in (job.id, job.type, job.key))
    extra = {"message_id": id, "message_type": type, "key": key, "attempt": attempt, "queue": job.route.name}
    about = f" for {key}" if key else ""
    details = f"\n{traceback}" if traceback else ""
    line = f"{job.route.name}: {type or 'message'} {id}{about} {printable(text)}{details}"
    log.log(level, "%s", line, extra=extra)


@lru_cache(256)
def _labels(route: Route, outcome: str) -> dict[str, str]:
    return {**route.labels, "msgflow.outcome": outcome}
