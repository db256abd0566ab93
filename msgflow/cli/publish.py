"""`msgflow publish`."""

from typing import BinaryIO

import click

from msgflow.cli import values
from msgflow.cli.common import connect, example, shared_options
from msgflow.cli.display import note, say, say_json
from msgflow.cli.documents import bodies_in
from msgflow.core.errors import PublishError
from msgflow.core.text import counted, some


@click.command(
    epilog=example(
        "msgflow publish orders.fifo paid.json --type OrderPaid --key order:o-3",
        """echo '{"to": "a@example.com"}' | msgflow publish email --type Welcome""",
    )
)
@click.argument("target")
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--type", type=values.filled, metavar="T", help="The type by which handlers are chosen.")
@click.option("--key", type=values.entity_key, metavar="ENTITY:KEY", help="Their key. FIFO needs one.")
@click.option("--id", type=values.filled, metavar="ID", help="The id, for one message. By default each gets a new one.")
@shared_options
def publish(target: str, file: BinaryIO, type: str | None, key: str | None, id: str | None, as_json: bool) -> None:
    """Publish JSON to a topic or a queue.

    TARGET is a name, URL or ARN. FILE, by default standard input, holds one object, an array of objects or JSON Lines.
    All of it is checked before anything is sent.
    """
    from msgflow.ops.publish import publish_bodies
    from msgflow.ops.queues import Account

    if target.endswith(".fifo") and key is None:
        raise click.UsageError(f"{target!r} is FIFO, so its messages need a key. Add --key, as in --key order:o-3.")
    if file.isatty():
        note("Type JSON, then press Ctrl-D.")
    bodies = list(bodies_in(file.read()))
    if not bodies:
        raise PublishError("The input holds no messages. Give one JSON object, an array of them, or JSON Lines.")
    account = Account(connect())
    to = account.target(target)
    try:
        result = publish_bodies(account, to, bodies, type, key, id)
    except KeyboardInterrupt:
        if id is None:
            note("Some may have been sent. Another run gives them new ids, so they would be handled twice.")
        raise
    if as_json:
        for sent, line in result.sent.items():
            say_json({"id": sent, "line": line})
    elif result.sent:
        ending = f": {next(iter(result.sent))}" if len(result.sent) == 1 else "."
        say(f"Published {counted(len(result.sent), 'message')} to the {to}{ending}")
    if id and to.fifo and result.sent:
        note("FIFO drops it if the same type and id were sent in the last 5 minutes, even with another body.")
    if result.error:
        raise PublishError(f"{result.error} Lines not confirmed: {some(map(str, result.unsent), 20)}.")
