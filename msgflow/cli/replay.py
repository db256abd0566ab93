"""`msgflow replay`."""

import time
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
from msgflow.core.text import counted
from msgflow.ops.times import timestamp

if TYPE_CHECKING:
    from msgflow.core.spec import AppSpec
    from msgflow.ops.queues import Account


@click.command(epilog=example("msgflow replay shop.apps:reporting orders.fifo --since 7d"))
@click.argument("app", metavar="MOD:APP")
@click.argument("topic")
@click.option("--since", type=values.point_in_time, metavar="TIME", help="The start: ISO 8601, or 2h.")
@click.option("--from-start", is_flag=True, help="Start at the oldest message that the topic still has.")
@yes_option
@shared_options
def replay(app: str, topic: str, since: float | None, from_start: bool, yes: bool, as_json: bool) -> None:
    """Deliver a topic's history to an app.

    TOPIC is a Kafka topic, or a FIFO topic with archive_days. The app's workers can keep running.
    """
    from msgflow.ops.queues import Account

    if from_start == (since is not None):
        raise click.UsageError("Give either --since TIME or --from-start.")
    [spec] = load_apps([app])
    if any(subscription.topic.name == topic for subscription in spec.kafka_subscriptions):
        _from_kafka(Account(connect()), spec, topic, since, yes=yes, as_json=as_json)
    else:
        _from_sns(Account(connect()), spec, topic, since or 0, yes=yes, as_json=as_json)
    if not as_json:
        say(f"Follow it with `msgflow status {app} --watch`.")


def _from_sns(account: "Account", spec: "AppSpec", topic: str, since: float, *, yes: bool, as_json: bool) -> None:
    from msgflow.core.resources import short_name
    from msgflow.ops.replay import plan_replay, start_replay

    plan = plan_replay(account, spec, topic, since, time.time())
    queues = [short_name(arn) for arn in plan.subscriptions]
    names = {
        "Topic": account.address(plan.topic),
        "To": ", ".join(queues),
        "Since": display.moment(plan.start) + (", where the archive begins" if plan.start > since else ""),
    }
    confirm(account.aws, "Replay", names | _warning(plan.unprotected), yes=yes)
    start_replay(account, plan)
    if as_json:
        say_json({"topic": plan.topic.name, "queues": queues, "since": timestamp(plan.start)})
    else:
        say(f"SNS is replaying {plan.topic.name}.")


def _from_kafka(
    account: "Account", spec: "AppSpec", topic: str, since: float | None, *, yes: bool, as_json: bool
) -> None:
    from msgflow.core.resources import destination_of
    from msgflow.ops.kafka import plan_kafka_replay, run_kafka_replay

    subscriptions = [subscription for subscription in spec.kafka_subscriptions if subscription.topic.name == topic]
    plans = [plan_kafka_replay(account, spec, subscription, since, time.time()) for subscription in subscriptions]
    queues = [destination_of(subscription.queue).name for subscription in subscriptions]
    total, sent = sum(plan.count for plan in plans), 0
    names = {
        "Topic": f"{topic}, on Kafka at {subscriptions[0].topic.servers}",
        "To": ", ".join(queues),
        "Since": "the oldest record" if since is None else display.moment(since),
        "Records": f"up to {total:,}",
    }
    confirm(account.aws, "Replay", names | _warning([name for plan in plans for name in plan.unprotected]), yes=yes)
    with display.progress("Replaying", total, wanted=not as_json) as show:
        for plan in plans:
            for count in run_kafka_replay(account, spec, plan):
                show(sent := sent + count)
    if as_json:
        say_json({"topic": topic, "queues": queues, "since": None if since is None else timestamp(since), "sent": sent})
    else:
        say(f"Sent {counted(sent, 'record')} of {topic} again.")


def _warning(unprotected: list[str]) -> dict[str, str]:
    text = f"{', '.join(unprotected)} keeps no done marks: what it has handled will run again"
    return {"Warning": text} if unprotected else {}
