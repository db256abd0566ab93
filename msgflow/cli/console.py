"""`msgflow console`."""

import time
from contextlib import suppress

import click

from msgflow.cli import values
from msgflow.cli.common import apps_argument, connect, example, interruptible, shared_options
from msgflow.cli.display import note, say, say_json
from msgflow.cli.loading import load_apps
from msgflow.core.errors import ConfigError


@click.command(epilog=example("msgflow console shop.apps:warehouse shop.apps:email --read-only"))
@apps_argument
@click.option("--host", type=values.filled, default="127.0.0.1", metavar="H", help="Default: 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="P", help="Default: any that is free.")
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@shared_options
def console(apps: tuple[str, ...], host: str, port: int, read_only: bool, as_json: bool) -> None:
    """Serve the web console, until SIGTERM or Ctrl-C.

    It prints its address. Whoever has that can do all that your AWS credentials allow the console to.
    """
    try:
        from msgflow.console import Console
        from msgflow.console.access import is_loopback
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The console needs msgflow's `console` extra ({error}). From its source folder: pip install '.[console]'"
        ) from None

    with (
        interruptible(),
        Console(load_apps(apps), connect(), host=host, port=port, read_only=read_only) as server,
        suppress(KeyboardInterrupt),
    ):
        if not is_loopback(host):
            note("Other machines can reach this console, over plain HTTP. An SSH tunnel to 127.0.0.1 is safer.")
        if as_json:
            say_json({"url": server.url})
        else:
            say(f"The console is at {server.url}")
        while True:
            time.sleep(1)
