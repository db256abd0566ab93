"""`msgflow replay`."""

import time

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
from msgflow.ops.times import timestamp


@click.command(epilog=example("msgflow replay shop.apps:reporting orders.fifo --since 7d"))
@click.argument("app", metavar="MOD:APP")
@click.argument("topic")
@click.option("--since", required=True, type=values.point_in_time, metavar="TIME", help="The start: ISO 8601, or 2h.")
@yes_option
@shared_options
def replay(app: str, topic: str, since: float, yes: bool, as_json: bool) -> None:
    """Deliver a FIFO topic's history to an app.

    The topic needs archive_days. Afterwards the app carries on with live messages.
    """
    from msgflow.core.resources import short_name
    from msgflow.ops.queues import Account
    from msgflow.ops.replay import plan_replay, start_replay

    [spec] = load_apps([app])
    account = Account(connect())
    plan = plan_replay(account, spec, topic, since, time.time())
    queues = [short_name(arn) for arn in plan.subscriptions]
    names = {
        "Topic": account.address(plan.topic),
        "To": ", ".join(queues),
        "Since": display.moment(plan.start) + (", where the archive begins" if plan.start > since else ""),
    }
    if plan.unprotected:
        names["Warning"] = f"{', '.join(plan.unprotected)} keeps no done marks: what it has handled will run again"
    confirm(account.aws, "Replay", names, yes=yes)
    start_replay(account, plan)
    if as_json:
        say_json({"topic": plan.topic.name, "queues": queues, "since": timestamp(plan.start)})
    else:
        say(f"SNS is replaying {plan.topic.name}. Follow it with `msgflow status {app} --watch`.")
