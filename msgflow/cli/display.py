"""Lines, tables, progress bars and times. All text is plain: neither rich nor the terminal reads it as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from msgflow.core.text import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

Cell = str | int | None


def say(text: str = "") -> None:
    """Print one line of the result. Control characters are shown as escapes."""
    click.echo(printable(text))


def note(text: str = "") -> None:
    """Print one line on standard error, so that the result can still be piped."""
    click.echo(printable(text), err=True)


def say_json(value: object) -> None:
    click.echo(json.dumps(value))


def show(table: "Table") -> None:
    _console().print(table)


def watch(tables: Iterable["Table"]) -> None:
    """Show tables in turn. Each replaces the last, or follows it where the cursor cannot move."""
    from rich.console import Group
    from rich.live import Live

    console = _console()
    if not (sys.stdout.isatty() and console.is_interactive):
        for table in tables:
            console.print(table)
        return
    with Live(console=console, auto_refresh=False) as live:
        for table in tables:
            # The cursor rests on an empty line. After a full one the echo of Ctrl-C would wrap, and the last redraw
            # would start a line too low.
            live.update(Group(table, ""), refresh=True)


def _console() -> "Console":
    from rich.console import Console

    # A pipe has no width, and a wrapped line would escape grep.
    return Console(width=None if sys.stdout.isatty() else 10_000, highlight=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], *, wrap: Sequence[str] = ()) -> "Table":
    """A table where numbers align right and None is a dash. On a narrow terminal only the columns in `wrap` wrap."""
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for index, heading in enumerate(headings):
        is_text = any(isinstance(row[index], str) for row in rows)
        grid.add_column(heading, justify="left" if is_text else "right", no_wrap=heading not in wrap, overflow="fold")
    for row in rows:
        grid.add_row(*(Text("-" if c is None else f"{c:,}" if isinstance(c, int) else printable(c)) for c in row))
    return grid


def with_lines(table: "Table", lines: Iterable[str]) -> "Table":
    """The table, and below it an empty line and these."""
    from rich.table import Table
    from rich.text import Text

    both = Table.grid()
    both.add_row(table)
    both.add_row()
    for line in lines:
        both.add_row(Text(printable(line), overflow="fold"))
    return both


@contextmanager
def progress(label: str, total: int, *, wanted: bool = True) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, on a terminal only. Yield a function to call with the count so far."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.update(task, completed=count, total=max(total, count))


def moment(seconds: float, format: str = "%Y-%m-%d %H:%M:%SZ") -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime(format)
