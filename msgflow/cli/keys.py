"""`msgflow inspect`."""

import json
import time
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from msgflow.cli import display, values
from msgflow.cli.common import example, shared_options
from msgflow.cli.display import moment, say, say_json
from msgflow.cli.held import waiting_as_json
from msgflow.cli.loading import load_apps
from msgflow.cli.outbox import unsent_as_json
from msgflow.core.text import counted
from msgflow.ops.times import timestamp

if TYPE_CHECKING:
    from msgflow.ops.keys import HeldSummary, KeyReport


@click.command(epilog=example("msgflow inspect shop.apps:warehouse order:o-3"))
@click.argument("app", metavar="MOD:APP")
@click.argument("key", metavar="ENTITY:KEY", type=values.filled)
@shared_options
def inspect(app: str, key: str, as_json: bool) -> None:
    """Show what the store knows of a key, and what it waits for."""
    from msgflow.ops.keys import inspect_key

    [spec] = load_apps([app])
    report = inspect_key(spec, key)
    if as_json:
        say_json(_as_json(report))
    elif report.known:
        _show(report)
    else:
        say(f"The store has no version, State or waiting message for {key}. A key is written as in order:o-3.")


def _as_json(report: "KeyReport") -> dict[str, object]:
    return {
        "key": report.key,
        "version": report.version,
        "versions": report.versions,
        "state": report.state,
        "lease": report.lease and {"worker": report.lease.worker, "until": timestamp(report.lease.until)},
        "waiting": [waiting_as_json(waiting) for waiting in report.waiting],
        "held": [asdict(held) | {"retry_at": held.retry_at and timestamp(held.retry_at)} for held in report.held],
        "unsent": [unsent_as_json(unsent) for unsent in report.unsent],
    }


def _show(report: "KeyReport") -> None:
    rows = [("Key", report.key), ("Version", "-" if report.version is None else str(report.version))]
    rows += [("Version", f"{version} of {type}") for type, version in report.versions.items()]
    rows.append(("State", "-" if report.state is None else json.dumps(report.state, ensure_ascii=False)))
    if lease := report.lease:
        ends = "until" if lease.until > time.time() else "which ran out at"
        rows.append(("Lease", f"worker {lease.worker}, {ends} {moment(lease.until)}"))
    for waiting in report.waiting:
        behind = counted(sum(waiting.held.values()), "held message")
        rows.append(("Waits for", f"{waiting.waits_for}, since {moment(waiting.since)}, with {behind}"))
    for label, value in rows if report.waiting else [*rows, ("Waits for", "nothing")]:
        say(f"{label:<9}  {value}")
    if report.held:
        say()
        held = [(each.id, each.type, each.version, each.queue, _note_on(each)) for each in report.held]
        display.show(display.table(("Held", "Type", "Version", "Queue", "Note"), held, wrap=("Held", "Type")))
    if report.unsent:
        say()
        unsent = [
            (each.id, each.type, each.target.name, moment(each.due), each.timer, each.error) for each in report.unsent
        ]
        headings = ("Unsent", "Type", "Target", "Due", "Timer", "Last error")
        display.show(display.table(headings, unsent, wrap=("Unsent", "Last error")))


def _note_on(held: "HeldSummary") -> str:
    return "dead-lettered" if held.dead else f"retries at {moment(held.retry_at)}" if held.retry_at else "-"
