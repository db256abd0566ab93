"""`msgflow outbox`."""

from typing import TYPE_CHECKING

import click

from msgflow.cli import display, values
from msgflow.cli.common import confirm, connect, example, shared_options, yes_option
from msgflow.cli.display import say, say_json
from msgflow.cli.loading import load_apps
from msgflow.core.errors import MsgflowError
from msgflow.core.text import counted, some
from msgflow.ops.times import timestamp

if TYPE_CHECKING:
    from msgflow.ops.outbox import Unsent


@click.group(epilog=example("msgflow outbox list shop.apps:checkout"))
def outbox() -> None:
    """See and discard messages that are committed but not sent."""


@outbox.command("list", epilog=example("msgflow outbox list shop.apps:checkout"))
@click.argument("app", metavar="MOD:APP")
@shared_options
def list_(app: str, as_json: bool) -> None:
    """Show each unsent message and timer, with its due time and last error."""
    from msgflow.ops.outbox import list_unreadable, list_unsent

    [spec] = load_apps([app])
    if as_json:
        for message in list_unsent(spec):
            say_json(unsent_as_json(message))
        unknown = dict.fromkeys(["type", "key", "target", "due", "since", "timer"])
        for entry in list_unreadable(spec):
            say_json({"id": entry.id, **unknown, "error": entry.error})
        return
    rows: list[tuple[display.Cell, ...]] = [
        *((m.id, m.type, m.key, m.target.name, display.moment(m.due), m.error, m.timer) for m in list_unsent(spec)),
        *((entry.id, None, None, None, None, entry.error, None) for entry in list_unreadable(spec)),
    ]
    if rows:
        headings = ["Id", "Type", "Key", "Target", "Due", "Last error"]
        headings += ["Timer"] if any(row[-1] for row in rows) else []
        cells = [row[: len(headings)] for row in rows]
        display.show(display.table(headings, cells, wrap=[heading for heading in headings if heading != "Due"]))
    else:
        say("Nothing is unsent.")


@outbox.command(epilog=example("msgflow outbox discard shop.apps:checkout placed-o-3"))
@click.argument("app", metavar="MOD:APP")
@click.argument("id", type=values.filled)
@yes_option
@shared_options
def discard(app: str, id: str, yes: bool, as_json: bool) -> None:
    """Give up an unsent message or a timer for good.

    The workers then send the later messages of its key.
    """
    from msgflow.core.resources import prefixed
    from msgflow.ops.outbox import discard_unreadable, discard_unsent, list_unreadable, list_unsent

    [spec] = load_apps([app])
    names = {"App": prefixed(spec.name)}
    if found := [message for message in list_unsent(spec) if message.id == id]:
        names["Id"] = f"{id}, with {counted(len(found), 'unsent message')}"
        names["For"] = some(dict.fromkeys(str(message.target) for message in found))
        confirm(connect(), "Discard for good", names, yes=yes)
        discarded = len(discard_unsent(spec, id))
    elif unreadable := next((entry for entry in list_unreadable(spec) if entry.id == id), None):
        confirm(connect(), "Discard for good", names | {"Id": f"{id}, which cannot be read"}, yes=yes)
        discarded = int(discard_unreadable(spec, unreadable))
    else:
        raise MsgflowError(f"No unsent message has the id {id!r}. `msgflow outbox list {app}` shows those that wait.")
    if not discarded:
        raise MsgflowError(f"{id!r} was sent, mended or discarded meanwhile, so nothing was changed.")
    if as_json:
        say_json({"id": id, "discarded": discarded})
    else:
        say(f"Discarded {counted(discarded, 'message')}.")


def unsent_as_json(message: "Unsent") -> dict[str, str | None]:
    return {
        "id": message.id,
        "type": message.type,
        "key": message.key,
        "target": message.target.name,
        "due": timestamp(message.due),
        "since": timestamp(message.since),
        "error": message.error,
        "timer": message.timer,
    }
