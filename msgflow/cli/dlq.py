"""`msgflow dlq`."""

import functools
import shutil
import signal
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from msgflow.cli import display, values
from msgflow.cli.common import (
    FAILED,
    INCOMPLETE,
    confirm,
    connect,
    example,
    note,
    say,
    say_json,
    shared_options,
    yes_option,
)
from msgflow.cli.display import counted, some
from msgflow.core.errors import ConfigError, MsgflowError
from msgflow.core.text import printable, shorten

if TYPE_CHECKING:
    from msgflow.ops.letters import DeadLetter, Filter
    from msgflow.ops.moves import Outcome
    from msgflow.ops.scan import Coverage, Scan

_SELECTION = (
    click.argument("queue"),
    click.option("--type", type=values.filled, metavar="T", help="Only this message type."),
    click.option("--key", type=values.filled, metavar="ENTITY:KEY", help="Only this key, or FIFO group."),
    click.option("--id", type=values.filled, metavar="ID", help="Only this message id."),
    click.option("--error", type=values.filled, metavar="TEXT", help="Only errors that contain this text."),
    click.option(
        "--since", type=values.point_in_time, metavar="TIME", help="Only failures from then: ISO 8601, or 2h."
    ),
    click.option("--until", type=values.point_in_time, metavar="TIME", help="Only failures up to then."),
    click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Stop after this many matches."),
)
_dry_run_option = click.option("--dry-run", is_flag=True, help="Count the matches and change nothing.")
_NO_CAUSE = "no cause recorded"


def _selection(command: Callable[..., None]) -> Callable[..., None]:
    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(_SELECTION), command)


@click.group(epilog=example("msgflow dlq summary warehouse.fifo"))
def dlq() -> None:
    """Look at, redrive and discard dead letters.

    QUEUE is the source queue or its dead-letter queue, by name, URL or ARN. No application code is needed.
    """


@dlq.command("list", epilog=example("msgflow dlq list warehouse.fifo --key order:o-3"))
@_selection
@shared_options
def list_(queue: str, as_json: bool, **filters: Any) -> None:
    """Show each dead letter and its cause."""
    from msgflow.ops.letters import described

    with _looking(queue, filters, bar=not sys.stdout.isatty()) as letters:
        found = False
        for dead in letters:
            found = True
            if as_json:
                say_json(described(dead))
            else:
                _show(dead)
        if not found and not as_json:
            say("No dead letters found.")


@dlq.command(epilog=example("msgflow dlq summary warehouse.fifo --since 2h"))
@_selection
@shared_options
def summary(queue: str, as_json: bool, **filters: Any) -> None:
    """Count dead letters by type and error."""
    from msgflow.ops.letters import timestamp
    from msgflow.ops.summary import summarize

    with _looking(queue, filters, bar=True) as letters:
        causes = summarize(letters)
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
            display.console().print(display.table(headings, rows, wrap=("Type", "Error")))
        else:
            say("No dead letters found.")


@dlq.command(epilog=example("msgflow dlq export warehouse.fifo > dead.jsonl"))
@_selection
@shared_options
def export(queue: str, as_json: bool, **filters: Any) -> None:
    """Print dead letters in full, as JSON Lines."""
    from msgflow.ops.letters import exported

    with _looking(queue, filters, bar=not sys.stdout.isatty()) as letters:
        for dead in letters:
            say_json(exported(dead))


@dlq.command(epilog=example("msgflow dlq redrive warehouse.fifo --error KeyError --rate 100"))
@_selection
@click.option("--to", metavar="QUEUE", help="Send them here, not to their source.")
@click.option(
    "--rate", type=click.FloatRange(min=0.001), callback=values.finite, metavar="N", help="Messages a second, at most."
)
@_dry_run_option
@yes_option
@shared_options
def redrive(**arguments: Any) -> None:
    """Send dead letters back, with their attempts reset.

    Ids, bodies, attributes and the order within each key are kept. It is safe to kill, and to run again.
    """
    _move(discard=False, **arguments)


@dlq.command(epilog=example("msgflow dlq discard warehouse.fifo --id pay-81"))
@_selection
@_dry_run_option
@yes_option
@shared_options
def discard(**arguments: Any) -> None:
    """Delete dead letters for good.

    A key that was blocked behind one of them carries on.
    """
    _move(discard=True, to=None, rate=None, **arguments)


def _filter(options: dict[str, Any]) -> "Filter":
    from msgflow.ops.letters import Filter

    filter = Filter(**options)
    if filter.since is not None and filter.until is not None and filter.since > filter.until:
        raise click.UsageError("--since is later than --until, so nothing can match. Swap them.")
    return filter


def _show(dead: "DeadLetter") -> None:
    failure = dead.failure
    width = max(20, shutil.get_terminal_size().columns) if sys.stdout.isatty() else 1000
    tries = f" after {counted(failure.attempts, 'attempt')}" if failure.attempts else ""
    say(f"{dead.id}  {dead.type or '-'}  {dead.key or '-'}")
    say(f"  {display.moment(dead.failed_at)}  {failure.reason or _NO_CAUSE}{tries}")
    for text in filter(None, (failure.error, dead.letter.body)):
        say(shorten(printable(f"  {text[:width]}"), width))


@contextmanager
def _scanning(scan: "Scan") -> Iterator[None]:
    """SIGTERM and a closed terminal end a scan as Ctrl-C does, by handing back what it keeps in flight."""
    numbers = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    caught = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, signal.default_int_handler)
    try:
        with scan:
            yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _looking(queue: str, filters: dict[str, Any], *, bar: bool) -> Iterator[Iterator["DeadLetter"]]:
    from msgflow.ops.queues import Account
    from msgflow.ops.scan import Scan

    def letters() -> Generator["DeadLetter", None, None]:
        with _scanning(scan), display.progress("Reading", scan.coverage.expected, wanted=bar) as advance:
            yield from scan.look(lambda: advance(scan.coverage.seen))

    filter, account = _filter(filters), Account(connect())
    scan = Scan(account, account.dead_letter_queue(queue), filter)
    with closing(letters()) as found:
        yield found
    if not _report_coverage(scan.coverage):
        sys.exit(INCOMPLETE)


def _move(
    *,
    discard: bool,
    queue: str,
    to: str | None,
    rate: float | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    from msgflow.ops.moves import Mover
    from msgflow.ops.queues import Account
    from msgflow.ops.scan import Scan

    filter, account = _filter(filters), Account(connect())
    found = account.dead_letter_queue(queue)
    target = None if to is None else account.queue(to)
    sources = ", ".join(source.name for source in ([found.only] if found.only else found.sources))
    if target == found.queue:
        raise ConfigError(f"--to names the dead-letter queue {target.name!r} itself. Choose another queue.")
    if not (discard or target or sources):
        raise ConfigError(f"No queue dead-letters into {found.queue.name!r}. Say where its messages go with --to.")
    chosen = {name: display.moment(v) if isinstance(v, float) else v for name, v in filters.items() if v is not None}
    # The scan starts before the question, so that what arrives while it is open is not part of the answer.
    scan = Scan(account, found, filter)
    mover = Mover(scan, discard=discard, to=target, rate=rate, dry_run=dry_run)
    outcome, coverage = mover.outcome, scan.coverage
    names = {
        "From": f"{found.queue.name}, which holds about {counted(coverage.expected, 'message')}",
        "Source": sources or "none: SQS does not know this as a dead-letter queue",
        **({} if discard else {"To": target.reference if target else sources}),
        "Filter": " ".join(f"--{name} {value!r}" for name, value in chosen.items()) or "none: all of them",
    }
    verb, past = ("discard", "discarded") if discard else ("redrive", "redriven")
    try:
        with _scanning(scan):
            confirm(account.aws, "Delete these for good" if discard else "Redrive these", names, yes=yes or dry_run)
            with display.progress(verb.title(), coverage.expected) as advance:
                mover.run(lambda: advance(coverage.seen))
    except (KeyboardInterrupt, MsgflowError):
        if outcome.done and not dry_run:
            note(f"At least {counted(outcome.done, 'dead letter')} {past} so far.")
        raise
    if as_json:
        counts = {"failed": outcome.failed.total(), "stopped": outcome.stopped, "arrived_later": coverage.late}
        say_json(
            {past: outcome.done, "dry_run": dry_run, **counts, "unseen": coverage.unseen, "hiding": coverage.hiding}
        )
    else:
        letters = counted(outcome.done, "dead letter")
        say(f"Would {verb} {letters}." if dry_run else f"{letters} {past}.")
    complete = [_report_outcome(outcome), _report_coverage(coverage)]
    if not all(complete):
        sys.exit(FAILED if outcome.failed else INCOMPLETE)


def _report_outcome(outcome: "Outcome") -> bool:
    """Returns whether every match was dealt with."""
    for cause, count in outcome.failed.most_common(5):
        note(f"{counted(count, 'dead letter')} stayed in the queue. {cause}")
    if outcome.gave_up:
        note("Nothing was getting through, so the rest were not tried. Run this again once that is mended.")
    if outcome.stopped:
        note(
            f"Stopped {some(outcome.stopped)} at a dead letter that stays, to keep the order: "
            f"{counted(outcome.stopped.total(), 'matching message')} behind it stayed too. "
            "Redrive or discard the earlier one first, or select the whole key with --key."
        )
    return not (outcome.failed or outcome.stopped)


def _report_coverage(coverage: "Coverage") -> bool:
    """Returns whether the whole queue was seen and handed back."""
    from msgflow.ops.receipts import LATER_LEASE
    from msgflow.ops.scan import MAX_KEPT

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
    return not (coverage.hiding or coverage.unseen or coverage.unreleased)
