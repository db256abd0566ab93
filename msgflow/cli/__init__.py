"""The command line: argument parsing and display only."""

import io
import sys
from importlib import import_module

import click

from msgflow.cli.common import example

_HOMES = {
    "dev": "serve",
    "run": "serve",
    "publish": "publish",
    "status": "status",
    "dlq": "dlq",
    "held": "held",
    "replay": "replay",
    "infra": "infra",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"msgflow.cli.{_HOMES[cmd_name]}"), cmd_name) if cmd_name in _HOMES else None


@click.group(
    "msgflow",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=example("msgflow dev shop.apps:app", "msgflow dlq summary warehouse.fifo"),
)
def main() -> None:
    """Run and operate message handlers on AWS SQS and SNS."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A message may hold what the terminal cannot encode.
