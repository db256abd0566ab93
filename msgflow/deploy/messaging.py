"""Compares queues, topics and subscriptions with the plan."""

import json
from collections.abc import Iterator, Sequence

from msgflow.aws.errors import AwsError
from msgflow.core.resources import short_name
from msgflow.deploy import queue_policy
from msgflow.deploy.account import Account, Call, Finding
from msgflow.deploy.plan import MAX_RECEIVES, Json, QueuePlan, Ref, TopicPlan, check_dlq_name

_SAFE_RECEIVES = 100
_DEFAULTS = {"FilterPolicy": "{}", "FilterPolicyScope": "MessageAttributes", "RawMessageDelivery": "false"}


def own_topic(account: Account, topic: TopicPlan) -> Iterator[Finding]:
    if (live := account.attributes(topic.ref)) is None:
        call = Call("sns", "create_topic", {"Name": topic.ref.live, "Attributes": _texts(topic.attributes)})
        yield Finding("create", str(topic.ref), calls=(call,))
        return
    # A shorter archive would delete messages, so it only ever grows.
    days = int(json.loads(live.get("ArchivePolicy") or "{}").get("MessageRetentionPeriod", 0))
    if days < topic.archive_days:
        value = _text(topic.attributes["ArchivePolicy"])
        params = {"TopicArn": account.arn(topic.ref), "AttributeName": "ArchivePolicy", "AttributeValue": value}
        detail = f"archive {days} -> {topic.archive_days} days"
        yield Finding("update", str(topic.ref), detail, (Call("sns", "set_topic_attributes", params),))


def exists(account: Account, ref: Ref) -> bool:
    """For a queue or topic of someone else's, who may allow its use and nothing more."""
    try:
        return account.attributes(ref) is not None
    except AwsError as error:
        if error.denied:
            return True
        raise


def own_queue(account: Account, queue: QueuePlan, absent: set[Ref]) -> Iterator[Finding]:
    """`absent` holds the topics that do not exist yet."""
    live, dlq = account.attributes(queue.ref), queue.ref.dlq
    dlq_arn, dlq_attributes = account.arn(dlq), queue.dlq_attributes
    # A DLQ that the queue already has stays its DLQ, or the dead letters in it would be out of reach.
    current = _redrive(live or {}).get("deadLetterTargetArn", dlq_arn)
    if current != dlq_arn and account.attributes(Ref("queue", current, external=True)) is not None:
        dlq, dlq_arn, dlq_attributes = Ref("queue", current, external=True), current, {}
    else:
        check_dlq_name(dlq.live)
    yield from _queue(account, dlq, account.attributes(dlq), dlq_attributes, queue.topics)
    yield from _queue(account, queue.ref, live, queue.attributes(dlq_arn), queue.topics)
    yield from _unusable_key(queue, live or {})
    arn = account.arn(queue.ref)
    for topic in queue.topics:
        name, topic_arn = _subscription_name(queue, topic), account.arn(topic)
        wanted = queue.subscription_attributes(dlq_arn)
        if _region(topic_arn) != account.region:
            del wanted["RedrivePolicy"]
        if found := None if topic in absent else _subscription(account, topic_arn, arn):
            yield from _paused(name, found)
            yield from _update_subscription(name, found, wanted)
        else:
            params = {"TopicArn": topic_arn, "Protocol": "sqs", "Endpoint": arn, "Attributes": _texts(wanted)}
            yield Finding("create", name, calls=(Call("sns", "subscribe", params, _region(topic_arn)),))


def external_queue(account: Account, queue: QueuePlan, absent: set[Ref]) -> Iterator[Finding]:
    """Someone else deploys it, with its DLQ, policy and subscriptions, so only what endangers messages counts."""

    def problem(detail: str) -> Finding:
        return Finding("problem", str(queue.ref), detail)

    if (live := account.attributes(queue.ref)) is None:
        yield problem("does not exist. It is external: have its owner deploy it, or check the name and the region.")
        return
    if not (redrive := _redrive(live)):
        yield problem("has no dead-letter queue, so workers refuse it. Give it a RedrivePolicy.")
    elif (receives := int(redrive.get("maxReceiveCount", 10))) < _SAFE_RECEIVES:
        yield problem(
            f"has a maxReceiveCount of {receives}, so SQS can dead-letter a message that only waited. "
            f"Raise it to {MAX_RECEIVES}."
        )
    yield from _unusable_key(queue, live)
    for topic in queue.topics:
        name, topic_arn = _subscription_name(queue, topic), account.arn(topic)
        if not queue_policy.admits(live.get("Policy"), live["QueueArn"], topic_arn):
            yield problem(f"has no policy that lets the {topic} deliver. Allow it sqs:SendMessage.")
        if found := None if topic in absent else _subscription(account, topic_arn, live["QueueArn"]):
            yield from _paused(name, found)
        else:
            yield Finding("problem", name, "does not exist. The queue is external: have its owner subscribe it.")


def lambda_mappings(account: Account, queue: QueuePlan) -> Iterator[Finding]:
    if (live := account.attributes(queue.ref)) is None:
        return
    call = Call("lambda", "list_event_source_mappings", {"EventSourceArn": live["QueueArn"]}, _region(live["QueueArn"]))
    try:
        mappings = list(account.each(call, "EventSourceMappings", ("NextMarker", "Marker")))
    except AwsError as error:
        yield Finding("unchecked", str(queue.ref), f"was not checked for Lambda mappings. {error}")
        return
    for mapping in mappings:
        if "ReportBatchItemFailures" not in mapping.get("FunctionResponseTypes", ()):
            yield Finding(
                "problem",
                str(queue.ref),
                f"feeds the function {mapping['FunctionArn'].partition(':function:')[2]!r} without "
                f"ReportBatchItemFailures, so Lambda deletes failed messages. Set it on the mapping {mapping['UUID']}.",
            )


def _queue(account: Account, ref: Ref, live: Json | None, wanted: Json, topics: Sequence[Ref]) -> Iterator[Finding]:
    arn = account.arn(ref)
    policy = None if live is None else account.new_policies.get(arn, live.get("Policy"))
    merged = queue_policy.merged(policy, arn, [account.arn(topic) for topic in topics])
    if live is None:
        attributes = _texts(wanted | ({"Policy": merged} if merged else {}))
        call = Call("sqs", "create_queue", {"QueueName": ref.live, "Attributes": attributes})
        yield Finding("create", str(ref), calls=(call,))
        return
    kept = {"FifoQueue", "SqsManagedSseEnabled"} if live.get("KmsMasterKeyId") else {"FifoQueue"}
    changes = _differences(live, {name: value for name, value in wanted.items() if name not in kept})
    details = [_describe(name, live.get(name), value) for name, value in changes.items()]
    if "DeduplicationScope" in changes or "FifoThroughputLimit" in changes:  # SQS takes them only as a valid pair.
        changes |= {name: wanted[name] for name in ("DeduplicationScope", "FifoThroughputLimit")}
    if merged:
        changes["Policy"] = account.new_policies[arn] = _text(merged)
        details.append(f"Policy lets {', '.join(short_name(topic.live) for topic in topics)} deliver")
    if changes:
        call = Call("sqs", "set_queue_attributes", {"QueueUrl": account.url(ref), "Attributes": _texts(changes)})
        yield Finding("update", str(ref), "; ".join(details), (call,))


def _unusable_key(queue: QueuePlan, live: Json) -> Iterator[Finding]:
    if queue.topics and live.get("KmsMasterKeyId", "").endswith("alias/aws/sqs"):
        detail = "is encrypted with alias/aws/sqs, which SNS cannot use. Use SSE-SQS, or a key that admits SNS."
        yield Finding("problem", str(queue.ref), detail)


def _subscription(account: Account, topic_arn: str, queue_arn: str) -> Json | None:
    # Only a topic's owner may list its subscriptions. Anyone may list their own.
    mine = topic_arn.split(":")[4] == account.id
    action, params = ("list_subscriptions_by_topic", {"TopicArn": topic_arn}) if mine else ("list_subscriptions", {})
    for each in account.each(Call("sns", action, params, _region(topic_arn)), "Subscriptions"):
        arn = each["SubscriptionArn"]
        if (each["TopicArn"], each["Endpoint"]) == (topic_arn, queue_arn) and arn.startswith("arn:"):
            reply = account.aws.request("sns", "get_subscription_attributes", {"SubscriptionArn": arn}, _region(arn))
            return {**_DEFAULTS, **reply["Attributes"], "SubscriptionArn": arn}
    return None


def _update_subscription(name: str, live: Json, wanted: Json) -> Iterator[Finding]:
    changes = _differences(live, {"FilterPolicy": {}} | wanted)
    # Only the body scope takes a nested filter, so that scope is set before the filter, and left after it.
    order = sorted(changes, key=lambda attribute: changes[attribute] != "MessageBody")
    arn = live["SubscriptionArn"]
    each = [{"SubscriptionArn": arn, "AttributeName": key, "AttributeValue": _text(changes[key])} for key in order]
    if changes:
        detail = "; ".join(_describe(key, live.get(key), value) for key, value in changes.items())
        calls = tuple(Call("sns", "set_subscription_attributes", params, _region(arn)) for params in each)
        yield Finding("update", name, detail, calls)


def _paused(name: str, live: Json) -> Iterator[Finding]:
    if "EndingPoint" in json.loads(live.get("ReplayPolicy") or "{}"):
        yield Finding("problem", name, "is paused by a replay with an end. Resume it with `msgflow replay`.")


def _subscription_name(queue: QueuePlan, topic: Ref) -> str:
    return f"subscription of {short_name(queue.ref.live)!r} to {short_name(topic.live)!r}"


def _redrive(live: Json) -> Json:
    return dict(json.loads(live.get("RedrivePolicy") or "{}"))


def _differences(live: Json, wanted: Json) -> Json:
    def same(text: str, value: object) -> bool:
        # AWS may give a number in a policy back as a string.
        if isinstance(value, dict):
            return bool(json.loads(text or "{}", parse_int=str) == json.loads(_text(value), parse_int=str))
        return text.lower() == _text(value).lower()

    return {name: value for name, value in wanted.items() if not same(live.get(name, ""), value)}


def _describe(name: str, old: str | None, new: object) -> str:
    if name == "RedrivePolicy" and isinstance(new, dict):
        old, new = _short_redrive(json.loads(old or "{}")), _short_redrive(new)
    return f"{name} {old or 'none'} -> {_text(new)}"


def _short_redrive(policy: Json) -> str:
    count = f" at maxReceiveCount {policy['maxReceiveCount']}" if "maxReceiveCount" in policy else ""
    return short_name(policy.get("deadLetterTargetArn", "no dead-letter queue")) + count


def _region(arn: str) -> str:
    return arn.split(":")[3]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _texts(attributes: Json) -> dict[str, str]:
    return {name: _text(value) for name, value in attributes.items()}
