"""`msgflow held`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from msgflow.cli import display, values
from msgflow.cli.common import (
    confirm,
    connect,
    example,
    shared_options,
    yes_option,
)
from msgflow.cli.display import say, say_json
from msgflow.cli.loading import load_apps
from msgflow.core.errors import ConfigError, MsgflowError
from msgflow.core.text import counted
from msgflow.ops.times import timestamp

if TYPE_CHECKING:
    from msgflow.core.spec import AppSpec
    from msgflow.ops.held import Waiting


@click.group(epilog=example("msgflow held list shop.apps:warehouse"))
def held() -> None:
    """See and free keys that wait for an earlier message."""


@held.command("list", epilog=example("msgflow held list shop.apps:warehouse"))
@click.argument("app", metavar="MOD:APP")
@shared_options
def list_(app: str, as_json: bool) -> None:
    """Show each waiting key, and what it waits for."""
    from msgflow.ops.held import list_waiting

    keys = list_waiting(_with_store(app))
    if as_json:
        for waiting in keys:
            say_json(waiting_as_json(waiting))
    elif rows := [(w.key, sum(w.held.values()), display.moment(w.since), w.waits_for) for w in keys]:
        display.show(display.table(("Key", "Held", "Since", "Waits for"), rows, wrap=("Key", "Waits for")))
    else:
        say("Nothing is held.")


@held.command("skip", epilog=example("msgflow held skip shop.apps:warehouse order:o-3"))
@click.argument("app", metavar="MOD:APP")
@click.argument("key", metavar="ENTITY:KEY", type=values.filled)
@yes_option
@shared_options
def skip_(app: str, key: str, yes: bool, as_json: bool) -> None:
    """Give up on what a key waits for.

    The workers then run its held messages. A skipped version that turns up later is dropped as stale.
    """
    from msgflow.core.resources import prefixed
    from msgflow.ops.held import list_waiting, skip

    spec = _with_store(app)
    waits = [waiting for waiting in list_waiting(spec) if waiting.key == key]
    if not waits:
        raise MsgflowError(f"Nothing is held for {key!r}. `msgflow held list {app}` shows the keys that wait.")
    names = {
        "App": prefixed(spec.name),
        "Key": f"{key}, with {counted(sum(sum(w.held.values()) for w in waits), 'held message')}",
        "Waits for": "; ".join(waiting.waits_for for waiting in waits),
    }
    confirm(connect(), "Give up on it", names, yes=yes)
    skipped = skip(spec, key)
    if as_json:
        say_json({"key": key, "skipped": skipped})
    else:
        say(f"Gave up on {'; '.join(skipped)}. The workers will run what {key} has held.")


def waiting_as_json(waiting: "Waiting") -> dict[str, object]:
    return asdict(waiting) | {"since": timestamp(waiting.since)}


def _with_store(reference: str) -> "AppSpec":
    [spec] = load_apps([reference])
    if spec.store is None:
        raise ConfigError(f"The app {spec.name!r} has no store, so it never holds messages. Try `msgflow dlq list`.")
    return spec
