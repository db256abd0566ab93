"""Asks SNS to deliver a FIFO topic's archive to one app's queues."""

import json
from dataclasses import dataclass
from datetime import datetime

from msgflow.aws.pages import list_all
from msgflow.core.errors import ConfigError
from msgflow.core.resources import Destination, Queue, Topic, destination_of, region_of
from msgflow.core.spec import AppSpec
from msgflow.ops.queues import Account
from msgflow.ops.times import timestamp


@dataclass(frozen=True)
class Replay:
    topic: Destination
    start: float
    subscriptions: dict[str, str]
    """The ARN of each subscription, by its queue's ARN."""
    unprotected: list[str]
    """Handlers that keep no done marks and check no versions, so they run again for whatever they have had."""


def plan_replay(account: Account, spec: AppSpec, topic_name: str, since: float, now: float) -> Replay:
    """Raises ConfigError, with the reason, if the replay cannot work or would repeat effects."""
    topic, queues = _subscribers(account, spec, topic_name)
    if topic.kafka:
        raise ConfigError(f"Local AWS stands in for the Kafka topic {topic.kafka.name!r}, and keeps no history of it.")
    attributes = account.attributes(topic)
    if not json.loads(attributes.get("ArchivePolicy") or "{}"):
        remedy = "Declare it with archive_days and deploy" if topic.fifo else "SNS archives only FIFO topics"
        raise ConfigError(f"The {topic} has no archive to replay. {remedy}; an archive holds only what comes after.")
    check_not_future(since, now)
    began = attributes.get("BeginningArchiveTime")
    start = max(since, datetime.fromisoformat(began).timestamp()) if began else since
    topic_arn, action = account.address(topic), "list_subscriptions_by_topic"
    listed = list_all(account.aws, "sns", action, "Subscriptions", region_of(topic_arn), TopicArn=topic_arn)
    existing = {subscription["Endpoint"]: subscription["SubscriptionArn"] for subscription in listed}
    subscriptions = {}
    for queue in queues:
        settings = account.attributes(destination_of(queue))
        check_done_marks(spec, queue, max(start, float(settings.get("CreatedTimestamp", 0))), now)
        if not (arn := existing.get(settings["QueueArn"], "")).startswith("arn:"):
            raise ConfigError(f"{queue.name!r} is not subscribed to the {topic}. Run `msgflow infra apply MOD:APP`.")
        state = account.call_sns(topic, "get_subscription_attributes", SubscriptionArn=arn)["Attributes"]
        if state.get("ReplayStatus", "").lower() in ("pending", "in progress"):
            raise ConfigError(f"A replay into {queue.name!r} is still under way. Wait for it to complete.")
        subscriptions[settings["QueueArn"]] = arn
    return Replay(topic, start, subscriptions, unprotected_handlers(spec, queues))


def start_replay(account: Account, replay: Replay) -> None:
    # With an EndingPoint, SNS would leave the subscription paused afterwards.
    policy = json.dumps({"PointType": "Timestamp", "StartingPoint": timestamp(replay.start)})
    for arn in replay.subscriptions.values():
        params = {"SubscriptionArn": arn, "AttributeName": "ReplayPolicy", "AttributeValue": policy}
        account.call_sns(replay.topic, "set_subscription_attributes", **params)


def _subscribers(account: Account, spec: AppSpec, name: str) -> tuple[Destination, list[Queue]]:
    def is_named(topic: Topic) -> bool:
        to = destination_of(topic)
        return name in (topic.name, to.name) or (name.startswith("arn:") and name == account.address(to))

    topics = list(dict.fromkeys(topic for queue in spec.queues for topic in queue.subscribe))
    if not (topic := next(filter(is_named, topics), None)):
        known = (
            f"It subscribes to {', '.join(t.name for t in topics)}." if topics else "Add it to a queue's subscribe=."
        )
        raise ConfigError(f"The app {spec.name!r} does not subscribe to {name!r}. {known}")
    return destination_of(topic), [q for q in spec.queues if any(t.name == topic.name for t in q.subscribe)]


def check_not_future(since: float, now: float) -> None:
    if since > now:
        raise ConfigError(f"{timestamp(since)} is in the future. Give a past time, with its offset if it is not UTC.")


def unprotected_handlers(spec: AppSpec, queues: list[Queue]) -> list[str]:
    handlers = [handler for queue in queues for handler in spec.handlers_on(queue)]
    return [handler.signature.name for handler in handlers if not (handler.idempotent or handler.versions)]


def check_done_marks(spec: AppSpec, queue: Queue, first_handled: float, now: float) -> None:
    """`first_handled` is the earliest that the queue can have had a replayed message. Versions never expire."""
    relying = [h.signature.name for h in spec.handlers_on(queue) if h.idempotent and not h.versions]
    if spec.store and relying and first_handled < (oldest := now - spec.store.remember):
        raise ConfigError(
            f"Done marks from before {timestamp(oldest)} have expired, so {', '.join(relying)} would repeat its "
            "effects for older messages. Choose a later --since, or replay into a new app with its own queue."
        )
