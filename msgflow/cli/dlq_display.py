"""What `msgflow dlq` prints: dead letters, their causes, and why a pass fell short."""

import functools
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from msgflow.cli import display
from msgflow.cli.display import note, say, say_json
from msgflow.core.text import counted, printable, shorten, some
from msgflow.ops.times import timestamp

if TYPE_CHECKING:
    from msgflow.ops.dlq.corrections import Correction
    from msgflow.ops.dlq.imports import ImportReport
    from msgflow.ops.dlq.letters import DlqMessage
    from msgflow.ops.dlq.moves import Mover, MoveReport
    from msgflow.ops.dlq.scan import Coverage
    from msgflow.ops.dlq.summary import ErrorCount

_NO_CAUSE = "no cause recorded"


def show_dead_letter(dead: "DlqMessage") -> None:
    failure = dead.failure
    width = max(20, shutil.get_terminal_size().columns) if sys.stdout.isatty() else 1000
    tries = f" after {counted(failure.attempts, 'attempt')}" if failure.attempts else ""
    say(f"{dead.id}  {dead.type or '-'}  {dead.key or '-'}")
    say(f"  {display.moment(dead.failed_at)}  {failure.reason or _NO_CAUSE}{tries}")
    for text in filter(None, (failure.error, dead.incoming.body)):
        say(shorten(printable(f"  {text[:width]}"), width))


def show_causes(causes: Sequence["ErrorCount"], as_json: bool) -> None:
    if as_json:
        for cause in causes:
            seen = {"first_seen": timestamp(cause.first_seen), "last_seen": timestamp(cause.last_seen)}
            say_json(asdict(cause) | seen)
    elif causes:
        when = functools.partial(display.moment, format="%b %d %H:%M")
        rows = [
            (c.count, c.type or "-", when(c.first_seen), when(c.last_seen), c.error or c.reason or _NO_CAUSE)
            for c in causes
        ]
        headings = ("Count", "Type", "First (UTC)", "Last (UTC)", "Error")
        display.show(display.table(headings, rows, wrap=("Type", "Error")))
    else:
        say("No dead letters found.")


def intent(mover: "Mover") -> dict[str, str]:
    """What a redrive or a discard is about to do, by label."""
    scan = mover.scan
    sources = ", ".join(source.name for source in ([scan.dlq.only] if scan.dlq.only else scan.dlq.sources))
    chosen = {name: value for name, value in asdict(scan.filter).items() if value is not None}
    chosen |= {name: display.moment(chosen[name]) for name in ("since", "until") if name in chosen}
    return {
        "From": f"{scan.dlq.queue.name}, which holds about {counted(scan.coverage.expected, 'message')}",
        "Source": sources or "none: SQS does not know this as a dead-letter queue",
        **({} if mover.discard else {"To": mover.to.reference if mover.to else sources}),
        "Filter": " ".join(f"--{name} {value!r}" for name, value in chosen.items()) or "none: all of them",
    }


def correction_intent(correction: "Correction") -> dict[str, str]:
    dead, handler = correction.dead, correction.handler
    return {
        "From": correction.dlq.queue.name,
        "To": correction.copy.to.name,
        "Message": f"{dead.id}  {dead.type or '-'}  {dead.key or '-'}",
        "New body": f"accepted for the handler {handler}" if handler else "only checked to be JSON; --app checks more",
    }


def show_imported(report: "ImportReport", dlq: str, as_json: bool) -> None:
    if as_json:
        say_json(vars(report) | {"failed": sorted(report.failed)})
    else:
        present = f", and {report.present:,} already there" if report.present else ""
        say(f"{counted(report.imported, 'dead letter')} imported{present}.")
    if report.other_sources:
        note(f"Some came from {some(report.other_sources)}. To reach those, name {dlq} itself, and redrive with --to.")
    if report.failed:
        note(f"Lines not confirmed: {some(map(str, report.failed), 20)}. {next(iter(report.failed.values()))}")
    if report.stopped:
        note(
            f"Left out {counted(report.stopped.total(), 'dead letter')} of {some(report.stopped)}, which the queue may "
            "have already: FIFO shows only the first 10 of a key. Redrive or discard that key's dead letters first."
        )


def verbs(mover: "Mover") -> tuple[str, str]:
    return ("discard", "discarded") if mover.discard else ("redrive", "redriven")


def show_moved(mover: "Mover", as_json: bool) -> None:
    report, coverage, (verb, past) = mover.report, mover.scan.coverage, verbs(mover)
    if as_json:
        counts = {"failed": report.failed.total(), "stopped": report.stopped, "arrived_later": coverage.late}
        missed = {"unseen": coverage.unseen, "hiding": coverage.hiding}
        say_json({past: report.done, "dry_run": mover.dry_run, **counts, **missed})
    else:
        moved = counted(report.done, "dead letter")
        say(f"Would {verb} {moved}." if mover.dry_run else f"{moved} {past}.")


def explain_report(report: "MoveReport") -> None:
    for cause, count in report.failed.most_common(5):
        note(f"{counted(count, 'dead letter')} stayed in the queue. {cause}")
    if report.gave_up:
        note("Nothing was getting through, so the rest were not tried. Run this again once that is mended.")
    if report.stopped:
        note(
            f"Stopped {some(report.stopped)} at a dead letter that stays, to keep the order: "
            f"{counted(report.stopped.total(), 'matching message')} behind it stayed too. "
            "Redrive or discard the earlier one first, or select the whole key with --key."
        )


def explain_coverage(coverage: "Coverage") -> None:
    from msgflow.ops.dlq.receipts import LATER_LEASE
    from msgflow.ops.dlq.scan import MAX_KEPT

    if coverage.seen and coverage.passed_over == coverage.seen:
        note(f"Read {counted(coverage.seen, 'dead letter')}, and none matched.")
    if coverage.late:
        note(f"Left alone: {counted(coverage.late, 'message')} that arrived after the start.")
    if coverage.hiding:
        note(
            f"Not complete: more may hide behind {some(coverage.hiding)}. A FIFO queue shows at most the first "
            "10 messages of a group; the rest appear once those are redriven or discarded."
        )
    if coverage.unseen:
        cause = (
            f"SQS lets one pass keep {MAX_KEPT:,} in flight. Redrive or discard some first."
            if coverage.seen >= MAX_KEPT
            else f"Another reader or a killed run may hide them, for up to {LATER_LEASE} s. Run this again."
        )
        note(f"About {counted(coverage.unseen, 'message')} went unseen. {'' if coverage.hiding else cause}".strip())
    if coverage.unreleased:
        note(f"{counted(coverage.unreleased, 'message')} could not be handed back, and will return in {LATER_LEASE} s.")
