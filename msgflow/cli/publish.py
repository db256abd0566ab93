"""`msgflow publish`."""

import uuid
from typing import BinaryIO

import click

from msgflow.cli import values
from msgflow.cli.common import connect, example, note, say, say_json, shared_options
from msgflow.cli.display import counted, some
from msgflow.cli.documents import bodies_in
from msgflow.core.errors import PublishError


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
@shared_options
def publish(target: str, file: BinaryIO, type: str | None, key: str | None, as_json: bool) -> None:
    """Publish JSON to a topic or a queue.

    TARGET is a name, URL or ARN. FILE, by default standard input, holds one object, an array of objects or JSON Lines.
    All of it is checked before anything is sent.
    """
    from msgflow.aws.clients import run_blocking
    from msgflow.aws.compose import compose_json
    from msgflow.aws.publishers import Publishing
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
    max_bytes = account.max_bytes(to)
    lines = {str(uuid.uuid4()): line for line, _ in bodies}
    packets = [compose_json(to, body, type, key, id) for id, (_, body) in zip(lines, bodies, strict=True)]
    for line, packet in zip(lines.values(), packets, strict=True):
        if packet.size > max_bytes:
            raise PublishError(
                f"The message on line {line} has {packet.size:,} bytes, and the {to} takes {max_bytes:,}. "
                "Shorten it; nothing was sent."
            )
    sent, failure = list(lines), None
    try:
        run_blocking(Publishing(account.aws, None).send(packets, sent))
    except PublishError as error:
        sent, failure = error.sent, f"{error} Lines not confirmed: {some((str(lines[id]) for id in error.unsent), 20)}."
    if as_json:
        for id in sent:
            say_json({"id": id, "line": lines[id]})
    elif sent:
        say(f"Published {counted(len(sent), 'message')} to the {to}" + (f": {sent[0]}" if len(sent) == 1 else "."))
    if failure:
        raise PublishError(failure)
