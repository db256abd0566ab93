"""What a set of apps needs on AWS. The templates, `apply` and `check` all start from here. No I/O."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from msgflow.aws.clients import Json
from msgflow.core.checks import check_together
from msgflow.core.errors import ConfigError
from msgflow.core.options import BUCKET_NAME
from msgflow.core.resources import (
    SUBJECT,
    KafkaTopic,
    Queue,
    Topic,
    is_local,
    on_broker,
    prefixed,
    reference_of,
    region_of,
    short_name,
)
from msgflow.core.spec import AppSpec, Handler
from msgflow.stores.dynamo.store import DynamoStore
from msgflow.wire import TYPE
from msgflow.wire.limits import MAX_RETENTION, QUEUE_BYTES

MAX_RECEIVES = 1000
# A message can spend 14 days in its queue and 14 in the DLQ, and as long again after a redrive.
PAYLOAD_DAYS = 60
MAX_QUEUE_NAME = 80
# AWS advises a visibility of six times the function's timeout, which is 30 seconds in infra/lambda.yaml.
LAMBDA_MARGIN = 6
LAMBDA_VISIBILITY = LAMBDA_MARGIN * 30
_LAMBDA_BATCH = 10  # Lambda takes no more from a FIFO queue, or through a mapping without a window.
_LONGEST_LAMBDA_WINDOW = 300
_MAX_FILTER_COMBINATIONS = 150

TTL_ATTRIBUTE = "expires"
_TABLE_KEYS = {"pk": "HASH", "sk": "RANGE"}
TABLE: Json = {
    "AttributeDefinitions": [{"AttributeName": name, "AttributeType": "S"} for name in _TABLE_KEYS],
    "KeySchema": [{"AttributeName": name, "KeyType": role} for name, role in _TABLE_KEYS.items()],
    "BillingMode": "PAY_PER_REQUEST",
}
TTL = {"AttributeName": TTL_ATTRIBUTE, "Enabled": True}
RECOVERY = {"PointInTimeRecoveryEnabled": True}
EXPIRY_RULE = "msgflow-payloads"


@dataclass(frozen=True, order=True)
class Ref:
    """A resource as it is declared: by a name that still lacks the prefix, or by URL or ARN."""

    kind: Literal["queue", "topic", "table", "bucket"]
    name: str
    external: bool = False

    @property
    def fifo(self) -> bool:
        return self.name.endswith(".fifo")

    @property
    def live(self) -> str:
        """The reference in the environment that MSGFLOW_PREFIX selects."""
        return self.name if self.external else prefixed(self.name)

    @property
    def region(self) -> str | None:
        """The resource's region, if it is declared by ARN."""
        return region_of(self.name) if self.name.startswith("arn:") else None

    @property
    def dlq(self) -> "Ref":
        stem = short_name(self.name).removesuffix(".fifo")
        return Ref("queue", f"{stem}-dlq.fifo" if self.fifo else f"{stem}-dlq", self.external)

    def __str__(self) -> str:
        return f"{self.kind} {short_name(self.live)!r}"


@dataclass(frozen=True)
class QueuePlan:
    ref: Ref
    visibility: int
    topics: tuple[Ref, ...] = ()
    filter: Json = field(default_factory=dict)
    """The FilterPolicy and FilterPolicyScope of its subscriptions, or nothing."""
    from_kafka: bool = False
    """Whether its app's workers relay Kafka records into it."""
    lambda_batch: int = _LAMBDA_BATCH
    """The most messages in one invocation of a function that reads it."""
    lambda_window: int = 0
    """The seconds for which Lambda waits for that many."""
    senders: tuple[str, ...] = ()
    reads_subject: bool = False
    """If so, its subscriptions cannot be raw, since raw delivery drops the subject."""

    @property
    def lambda_visibility(self) -> int:
        return LAMBDA_VISIBILITY + self.lambda_window

    @property
    def deduplicates_by_content(self) -> bool:
        """EventBridge sends no deduplication id, and a FIFO queue needs one or the other."""
        return self.ref.fifo and bool(self.senders)

    @property
    def dlq_attributes(self) -> Json:
        """The attributes of its dead-letter queue, by AWS's names for them."""
        fifo = {"FifoQueue": True, "DeduplicationScope": "messageGroup", "FifoThroughputLimit": "perMessageGroupId"}
        common = {
            "MessageRetentionPeriod": MAX_RETENTION,
            "MaximumMessageSize": QUEUE_BYTES,
            "SqsManagedSseEnabled": True,
        }
        return common | fifo if self.ref.fifo else common

    def attributes(self, dlq_arn: object) -> Json:
        redrive = {"deadLetterTargetArn": dlq_arn, "maxReceiveCount": MAX_RECEIVES}
        by_content = {"ContentBasedDeduplication": True} if self.deduplicates_by_content else {}
        return self.dlq_attributes | by_content | {"VisibilityTimeout": self.visibility, "RedrivePolicy": redrive}

    def subscription_attributes(self, dlq_arn: object) -> Json:
        """What SNS cannot deliver goes to the queue's own DLQ, where the `dlq` commands find it.

        SNS takes that RedrivePolicy only if the topic is in the DLQ's region.
        """
        redrive = {"deadLetterTargetArn": dlq_arn}
        return {"RawMessageDelivery": not self.reads_subject, **self.filter, "RedrivePolicy": redrive}


@dataclass(frozen=True)
class TopicPlan:
    ref: Ref
    archive_days: int = 0
    stands_in: bool = False
    """Whether it replaces a Kafka topic on local AWS, and so has to take messages as large."""

    @property
    def attributes(self) -> Json:
        fifo = {"FifoTopic": True, "FifoThroughputScope": "MessageGroup"} if self.ref.fifo else {}
        archive = {"ArchivePolicy": {"MessageRetentionPeriod": str(self.archive_days)}} if self.archive_days else {}
        return fifo | archive | ({"MaximumMessageSize": QUEUE_BYTES} if self.stands_in else {})


@dataclass(frozen=True)
class AppPlan:
    name: str
    reads: tuple[QueuePlan, ...]
    publishes: tuple[Ref, ...]
    table: Ref | None
    bucket: Ref | None
    sweeps: bool
    holds_messages: bool
    has_outbox: bool
    """Whether it may call `app.outbox`, which no declaration shows."""

    @property
    def reads_kafka(self) -> bool:
        return any(queue.from_kafka for queue in self.reads)


@dataclass(frozen=True)
class Plan:
    """All that the apps use, external resources included. It is sorted, so the order of declarations is irrelevant."""

    apps: tuple[AppPlan, ...]
    queues: tuple[QueuePlan, ...]
    """The queues that the apps read. A queue belongs to its reader."""
    targets: tuple[QueuePlan, ...]
    """The queues that the apps only send to."""
    topics: tuple[TopicPlan, ...]
    """The topics that the apps publish to. A topic belongs to its publisher."""
    sources: tuple[TopicPlan, ...]
    """The topics that the apps only subscribe to."""
    tables: tuple[Ref, ...]
    buckets: Mapping[Ref, int]
    """The payload buckets, each with the days after which a payload expires."""
    kafka: tuple[KafkaTopic, ...]
    """Someone else deploys these, so only `check` looks at them."""


def plan_for(specs: Sequence[AppSpec]) -> Plan:
    check_together(specs)
    apps = tuple(_app(spec) for spec in sorted(specs, key=lambda spec: spec.name))
    queues = {queue.ref: queue for app in apps for queue in app.reads}
    published = [target for spec in specs for target in spec.publishes]
    targets = {_ref(to): QueuePlan(_ref(to), to.visibility) for to in published if isinstance(to, Queue)}
    subscribed = [topic for spec in specs for queue in spec.queues for topic in queue.subscribe]
    topics, sources = _topics([to for to in published if isinstance(to, Topic)]), _topics(subscribed)
    for ref in queues:
        if not ref.external and ref.dlq in queues:
            raise ConfigError(f"{ref.dlq.name!r} is the name of the DLQ of {ref.name!r}. Rename one of the queues.")
    archived = max((topic.archive_days for topic in (*topics.values(), *sources.values())), default=0)
    return Plan(
        apps,
        tuple(queues[ref] for ref in sorted(queues)),
        tuple(targets[ref] for ref in sorted(targets.keys() - queues.keys())),
        tuple(topics.values()),
        tuple(topic for ref, topic in sources.items() if ref not in topics),
        tuple(sorted({app.table for app in apps if app.table})),
        dict.fromkeys(sorted({app.bucket for app in apps if app.bucket}), PAYLOAD_DAYS + archived),
        tuple(sorted({topic for topic in (*published, *subscribed) if on_broker(topic)}, key=lambda topic: topic.name)),
    )


def check_dlq_name(name: str) -> None:
    if len(name) > MAX_QUEUE_NAME:
        raise ConfigError(
            f"The DLQ's name {name!r} is longer than the {MAX_QUEUE_NAME} characters that SQS allows. "
            "Shorten the queue's name or the prefix."
        )


def check_prefix(plan: Plan) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]*", prefix := prefixed("")):
        raise ConfigError(f"MSGFLOW_PREFIX is {prefix!r}, which cannot start a name. Use letters, digits, - and _.")
    for bucket in plan.buckets:
        if not (bucket.external or BUCKET_NAME.fullmatch(bucket.live)):
            raise ConfigError(
                f"With MSGFLOW_PREFIX, {bucket.live!r} cannot name a bucket. "
                "Use up to 63 lower-case letters, digits and - in all."
            )


def _app(spec: AppSpec) -> AppPlan:
    table = spec.store.table if isinstance(spec.store, DynamoStore) else None
    return AppPlan(
        spec.name,
        tuple(_with_batches(_queue(spec, queue), spec.handlers_on(queue)) for queue in sorted(spec.queues, key=_ref)),
        _on_aws(spec.publishes),
        Ref("table", table, ":" in table) if table else None,
        _bucket(spec.payload_bucket) if spec.payload_bucket else None,
        sweeps=bool(spec.handlers or spec.publishes) and spec.store is not None,
        holds_messages=spec.holds_messages,
        has_outbox=bool(spec.publishes) and spec.store is not None,
    )


def _bucket(declared: str) -> Ref:
    """On local AWS, someone else's bucket is replaced by one with the same name."""
    return Ref("bucket", short_name(declared) if is_local() else declared, external=":" in declared)


def _queue(spec: AppSpec, queue: Queue) -> QueuePlan:
    topics = _on_aws(queue.subscribe)
    return QueuePlan(
        _ref(queue),
        queue.visibility,
        topics,
        _filter(spec, queue) if queue.filter and topics else {},
        from_kafka=any(map(on_broker, queue.subscribe)),
        senders=queue.senders,
        reads_subject=queue.type_attribute == SUBJECT,
    )


def _filter(spec: AppSpec, queue: Queue) -> Json:
    types: list[str | int] = [*sorted(name for handler in spec.handlers_on(queue) for name in handler.signature.types)]
    path = queue.type_field.split(".") if queue.type_field else [TYPE]
    # msgflow's own messages name their type in TYPE, so the filter has to admit either attribute.
    second = None if queue.type_attribute == TYPE else queue.type_attribute
    if not queue.external and any(part.isdecimal() for part in path):
        raise ConfigError(
            f"An SNS filter cannot pick an item of a list, as type_field={queue.type_field!r} of {queue.name!r} does, "
            'and would drop every message. Replace filter=True with on_unknown="ignore".'
        )
    if queue.type_field:
        # A worker reads the number 7 in a body as the type "7", but SNS tells the two apart.
        types += [int(name) for name in types if re.fullmatch(r"0|-?[1-9][0-9]{0,8}", str(name))]
    if len(types) > (most := _MAX_FILTER_COMBINATIONS // (2 if second else len(path))):
        raise ConfigError(
            f"An SNS filter takes {most} types here, and {queue.name!r} handles {len(types)}. "
            'Replace filter=True with on_unknown="ignore".'
        )
    policy: Any = types
    for part in reversed(path):
        policy = {part: policy}
    if second:
        policy = {"$or": [{second: types}, policy]}
    scope = "MessageBody" if queue.type_field else "MessageAttributes"
    return {"FilterPolicy": policy, "FilterPolicyScope": scope}


def _with_batches(plan: QueuePlan, handlers: Sequence[Handler]) -> QueuePlan:
    """An ordinary handler keeps the invocations small, since it could not get through a large one in time."""
    batchings = [handler.batching for handler in handlers if handler.batching]
    size = max((batching.size for batching in batchings), default=0)
    if plan.ref.fifo or len(batchings) < len(handlers) or size <= _LAMBDA_BATCH:
        return plan
    wait = math.ceil(min(batching.wait for batching in batchings))
    return replace(plan, lambda_batch=size, lambda_window=min(max(1, wait), _LONGEST_LAMBDA_WINDOW))


def _topics(topics: Sequence[Topic]) -> dict[Ref, TopicPlan]:
    """Plan each topic once. If it is declared several times, the longest archive wins."""
    ordered = sorted(topics, key=lambda topic: (_ref(topic), topic.archive_days or 0))
    return {
        _ref(topic): TopicPlan(_ref(topic), topic.archive_days or 0, isinstance(topic, KafkaTopic))
        for topic in ordered
        if not on_broker(topic)
    }


def _on_aws(resources: Sequence[Queue | Topic]) -> tuple[Ref, ...]:
    return tuple(sorted({_ref(resource) for resource in resources if not on_broker(resource)}))


def _ref(resource: Queue | Topic) -> Ref:
    return Ref("queue" if isinstance(resource, Queue) else "topic", reference_of(resource), resource.external)
