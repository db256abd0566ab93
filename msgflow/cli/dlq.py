"""`msgflow dlq`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from msgflow.cli import display, dlq_display, values
from msgflow.cli.common import (
    FAILED,
    INCOMPLETE,
    confirm,
    connect,
    example,
    interruptible,
    shared_options,
    stacked,
    yes_option,
)
from msgflow.cli.display import note, say, say_json
from msgflow.cli.documents import bodies_in
from msgflow.cli.loading import load_apps
from msgflow.core.errors import MsgflowError
from msgflow.core.garbage import collect_less_often
from msgflow.core.text import counted, some

if TYPE_CHECKING:
    from msgflow.ops.dlq.letters import DlqMessage
    from msgflow.ops.dlq.scan import Scan

REASONS = ("exhausted", "rejected", "gave_up", "deferred", "crashed", "invalid", "undecodable", "unknown_type", "gap")

_selection = stacked(
    click.argument("queue"),
    click.option("--type", type=values.filled, metavar="T", help="Only this message type."),
    click.option("--key", type=values.filled, metavar="ENTITY:KEY", help="Only this key, or FIFO group."),
    click.option("--id", type=values.filled, metavar="ID", help="Only this message id."),
    click.option("--reason", type=click.Choice(REASONS), metavar="R", help=f"Only one of: {', '.join(REASONS)}."),
    click.option("--error", type=values.filled, metavar="TEXT", help="Only errors that contain this text."),
    click.option(
        "--since", type=values.point_in_time, metavar="TIME", help="Only failures from then: ISO 8601, or 2h."
    ),
    click.option("--until", type=values.point_in_time, metavar="TIME", help="Only failures up to then."),
    click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Stop after this many matches."),
)
_dry_run_option = click.option("--dry-run", is_flag=True, help="Count the matches and change nothing.")


@click.group(epilog=example("msgflow dlq summary warehouse.fifo"))
def dlq() -> None:
    """Look at, redrive, discard and import dead letters.

    QUEUE is the source queue or its dead-letter queue, by name, URL or ARN. No application code is needed.
    """
    collect_less_often()


@dlq.command("list", epilog=example("msgflow dlq list warehouse.fifo --key order:o-3"))
@_selection
@shared_options
def list_(queue: str, as_json: bool, **filters: Any) -> None:
    """Show each dead letter and its cause."""
    from msgflow.ops.dlq.letters import described

    scan = _scan(queue, filters)
    with _reading(scan, bar=not sys.stdout.isatty()) as messages:
        for dead in messages:
            if as_json:
                say_json(described(dead))
            else:
                dlq_display.show_dead_letter(dead)
    if not (scan.coverage.matched or as_json):
        say("No dead letters found.")
    _finish(scan)


@dlq.command(epilog=example("msgflow dlq summary warehouse.fifo --since 2h"))
@_selection
@shared_options
def summary(queue: str, as_json: bool, **filters: Any) -> None:
    """Count dead letters by type and error."""
    from msgflow.ops.dlq.summary import summarize

    scan = _scan(queue, filters)
    with _reading(scan, bar=True) as messages:
        causes = summarize(messages)
    dlq_display.show_causes(causes, as_json)
    _finish(scan)


@dlq.command(epilog=example("msgflow dlq export warehouse.fifo > dead.jsonl"))
@_selection
@shared_options
def export(queue: str, as_json: bool, **filters: Any) -> None:
    """Print dead letters in full, as JSON Lines."""
    from msgflow.ops.dlq.letters import exported

    scan = _scan(queue, filters)
    with _reading(scan, bar=not sys.stdout.isatty()) as messages:
        for dead in messages:
            say_json(exported(dead))
    _finish(scan)


@dlq.command("import", epilog=example("msgflow dlq import warehouse.fifo dead.jsonl"))
@click.argument("queue")
@click.argument("file", type=click.File("rb"))
@yes_option
@shared_options
def import_(queue: str, file: BinaryIO, yes: bool, as_json: bool) -> None:
    """Put an export's dead letters back in the dead-letter queue.

    All of FILE is checked first. Those that the queue has already are left out, so it is safe to run again.
    """
    from msgflow.ops.dlq.imports import find_missing, read_export, send_missing

    letters = read_export(bodies_in(file.read()))
    if not letters:
        note("The file is empty. Either its queue had no dead letters, or the export failed.")
    scan = _scan(queue, {})
    with _scanning(scan), display.progress("Reading", scan.coverage.expected) as advance:
        missing = find_missing(scan, letters, lambda: advance(scan.coverage.seen))
    if missing.copies:
        names = {"Add": counted(len(missing.copies), "dead letter"), "To": scan.dlq.queue.name}
        if others := missing.report.other_sources:
            names["Warning"] = f"the file has dead letters of {some(others)}, which this queue does not serve"
        confirm(scan.account.aws, "Import these", names, yes=yes)
    report = send_missing(scan.account, missing)
    dlq_display.show_imported(report, scan.dlq.queue.name, as_json)
    if report.failed or report.stopped:
        sys.exit(FAILED if report.failed else INCOMPLETE)


@dlq.command(
    epilog=example(
        "msgflow dlq redrive warehouse.fifo --error KeyError --rate 100",
        "msgflow dlq redrive warehouse.fifo --id pay-81 --body fixed.json --app shop.apps:warehouse",
    )
)
@_selection
@click.option("--to", metavar="QUEUE", help="Send them here, not to their source.")
@click.option(
    "--rate", type=click.FloatRange(min=0.001), callback=values.finite, metavar="N", help="Messages a second, at most."
)
@click.option("--body", type=click.File("rb"), metavar="FILE", help="With --id: send this JSON in place of its body.")
@click.option("--app", metavar="MOD:APP", help="With --body: check it against this app's handler first.")
@_dry_run_option
@yes_option
@shared_options
def redrive(
    queue: str,
    to: str | None,
    rate: float | None,
    body: BinaryIO | None,
    app: str | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Send dead letters back, with their attempts reset.

    Ids, bodies, attributes and the order within each key are kept. It is safe to kill, and to run again.
    """
    if body is None and app is not None:
        raise click.UsageError("--app checks a corrected body. Add --body FILE, or drop --app.")
    if body is None:
        _move(_scan(queue, filters), to=to, rate=rate, dry_run=dry_run, yes=yes, as_json=as_json)
    elif filters["id"] is None or to is not None:
        raise click.UsageError("--body corrects one dead letter for its own queue, so it needs --id and takes no --to.")
    else:
        text = _only_body(body)
        _correct(_scan(queue, filters), text, app, dry_run=dry_run, yes=yes, as_json=as_json)


@dlq.command(epilog=example("msgflow dlq discard warehouse.fifo --id pay-81"))
@_selection
@_dry_run_option
@yes_option
@shared_options
def discard(queue: str, dry_run: bool, yes: bool, as_json: bool, **filters: Any) -> None:
    """Delete dead letters for good.

    A key that was blocked behind one of them carries on.
    """
    _move(_scan(queue, filters), discard=True, dry_run=dry_run, yes=yes, as_json=as_json)


def _scan(queue: str, filters: dict[str, Any]) -> "Scan":
    from msgflow.ops.dlq.letters import Filter
    from msgflow.ops.dlq.scan import Scan
    from msgflow.ops.queues import Account

    filter = Filter(**filters)
    if filter.since is not None and filter.until is not None and filter.since > filter.until:
        raise click.UsageError("--since is later than --until, so nothing can match. Swap them.")
    account = Account(connect())
    return Scan(account, account.dead_letter_queue(queue), filter)


@contextmanager
def _scanning(scan: "Scan") -> Iterator[None]:
    with interruptible(), scan:
        yield


@contextmanager
def _reading(scan: "Scan", *, bar: bool) -> Iterator[Iterator["DlqMessage"]]:
    with _scanning(scan), display.progress("Reading", scan.coverage.expected, wanted=bar) as advance:
        yield scan.look(lambda: advance(scan.coverage.seen))


def _finish(scan: "Scan") -> None:
    dlq_display.explain_coverage(scan.coverage)
    if not scan.coverage.complete:
        sys.exit(INCOMPLETE)


def _move(scan: "Scan", *, yes: bool, as_json: bool, **how: Any) -> None:
    """Redrive or discard. The scan starts first, so that what arrives while the operator decides is left alone."""
    from msgflow.ops.dlq.moves import Mover

    mover = Mover(scan, **how)
    report, (verb, past) = mover.report, dlq_display.verbs(mover)
    action = "Delete these for good" if mover.discard else "Redrive these"
    try:
        with _scanning(scan):
            confirm(scan.account.aws, action, dlq_display.intent(mover), yes=yes or mover.dry_run)
            with display.progress(verb.title(), scan.coverage.expected) as advance:
                mover.run(lambda: advance(scan.coverage.seen))
    except (KeyboardInterrupt, MsgflowError):
        if report.done and not mover.dry_run:
            note(f"At least {counted(report.done, 'dead letter')} {past} so far.")
        raise
    dlq_display.show_moved(mover, as_json)
    dlq_display.explain_report(report)
    dlq_display.explain_coverage(scan.coverage)
    if report.failed:
        sys.exit(FAILED)
    if report.stopped or not scan.coverage.complete:
        sys.exit(INCOMPLETE)


def _only_body(file: BinaryIO) -> str:
    bodies = [body for _, body in bodies_in(file.read())]
    if len(bodies) != 1:
        raise MsgflowError(f"The --body holds {counted(len(bodies), 'JSON object')}. Give the one corrected body.")
    return bodies[0]


def _correct(scan: "Scan", body: str, app: str | None, *, dry_run: bool, yes: bool, as_json: bool) -> None:
    from msgflow.ops.dlq.corrections import check_correction, find_letter, redrive_corrected

    apps = load_apps([app] if app else [])
    with _scanning(scan):
        dead = find_letter(scan)
    correction = check_correction(scan.account, scan.dlq, dead, body, apps)
    if app and correction.handler is None:
        raise MsgflowError(f"{app} has no handler on {dead.source}. Name the app that reads that queue.")
    confirm(scan.account.aws, "Redrive it", dlq_display.correction_intent(correction), yes=yes or dry_run)
    with interruptible():
        redrive_corrected(scan.account, correction, dry_run=dry_run)
    if as_json:
        say_json({"redriven": 1, "dry_run": dry_run, "id": dead.id, "checked_by": correction.handler})
    else:
        say(f"Would redrive {dead.id} with the new body." if dry_run else f"{dead.id} redriven with the new body.")
