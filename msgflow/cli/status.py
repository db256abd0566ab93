"""`msgflow status`."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from msgflow.cli import display
from msgflow.cli.common import connect, example, shared_options
from msgflow.cli.display import note, say_json
from msgflow.cli.kafka_display import with_lag
from msgflow.cli.loading import load_apps
from msgflow.core.errors import Outage

if TYPE_CHECKING:
    from rich.table import Table

    from msgflow.ops.kafka import TopicLag
    from msgflow.ops.status import Status

WATCH_SECONDS = 2


@click.command(epilog=example("msgflow status shop.apps:warehouse email --watch"))
@click.argument("subjects", metavar="MOD:APP|QUEUE...", nargs=-1, required=True)
@click.option("--watch", is_flag=True, help=f"Refresh every {WATCH_SECONDS} seconds, until Ctrl-C.")
@shared_options
def status(subjects: tuple[str, ...], watch: bool, as_json: bool) -> None:
    """Count what waits in each queue.

    Held messages, unsent ones, timers and pauses are in an app's store, so they show only for MOD:APP.
    """
    from msgflow.ops.kafka import kafka_lag
    from msgflow.ops.queues import Account
    from msgflow.ops.status import app_status, queue_status

    apps = [subject for subject in subjects if ":" in subject and not subject.startswith(("arn:", "http:", "https:"))]
    specs = load_apps(apps)
    account = Account(connect())
    queues = [account.queue(subject) for subject in subjects if subject not in apps]

    def read() -> list["Status"]:
        return [row for spec in specs for row in app_status(account, spec)] + [queue_status(account, q) for q in queues]

    def readings() -> Iterator[list["Status"]]:
        yield read()
        while watch:
            time.sleep(WATCH_SECONDS)
            try:
                yield read()
            except Outage as error:
                note(str(error))

    def lag() -> list["TopicLag"]:
        return [topic for spec in specs for topic in kafka_lag(spec)]

    if as_json:
        for rows in readings():
            topics = lag()
            for row in rows:
                own = [asdict(topic) for topic in topics if (topic.app, topic.queue) == (row.app, row.queue)]
                say_json(asdict(row) | ({"kafka": own} if own else {}))
    elif watch:
        display.watch(_table(rows, lag(), dated=True) for rows in readings())
    else:
        display.show(_table(read(), lag(), dated=False))


def _table(rows: list["Status"], topics: list["TopicLag"], *, dated: bool) -> "Table":
    headings = ["Queue", "Backlog", "In flight", "Delayed", "Dead", "Held"]
    if any(row.unsent is not None for row in rows):
        headings += ["Unsent", "Oldest unsent"]
    cells = [_cells(row)[: len(headings)] for row in rows]
    if any(row.timers or row.more_timers for row in rows):
        headings.append("Timers")
        timers = [f"{row.timers:,}+" if row.more_timers else row.timers for row in rows]
        cells = [(*counts, count) for counts, count in zip(cells, timers, strict=True)]
    if any(map(_limit, rows)):
        headings.append("Limit")
        cells = [(*counts, _limit(row)) for counts, row in zip(cells, rows, strict=True)]
    table = display.table(headings, cells, wrap=("Queue",))
    table.caption, table.caption_justify = display.moment(time.time()) if dated else None, "left"
    errors = {row.app: f"{row.app} cannot send a message. {row.unsent_error}" for row in rows if row.unsent_error}
    if errors:
        table = display.with_lines(table, errors.values())
    return with_lag(table, topics) if topics else table


def _cells(row: "Status") -> tuple[display.Cell, ...]:
    from msgflow.ops.status import MOST_UNSENT

    unsent = f"{MOST_UNSENT:,}+" if row.unsent == MOST_UNSENT else row.unsent
    age = None if row.unsent_age is None else f"{row.unsent_age:,.0f} s"
    return row.queue or f"({row.app})", row.backlog, row.in_flight, row.delayed, row.dead, row.held, unsent, age


def _limit(row: "Status") -> str | None:
    if row.paused:
        return "paused"
    return f"{row.rate} per worker" if row.rate_per == "worker" else row.rate
