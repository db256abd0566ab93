"""The queue policy that lets topics deliver. One statement serves them all, since SQS allows only twenty."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgflow.aws.clients import Json
from msgflow.core.errors import ConfigError
from msgflow.core.resources import short_name

_SID = "MsgflowTopics"
_SNS = "sns.amazonaws.com"
_MAX_BYTES = 8192
_MAX_STATEMENTS = 20


def document(*statements: Json) -> Json:
    return {"Version": "2012-10-17", "Statement": list(statements)}


def statement(queue_arn: object, topic_arns: Sequence[object]) -> Json:
    return {
        "Sid": _SID,
        "Effect": "Allow",
        "Principal": {"Service": _SNS},
        "Action": "sqs:SendMessage",
        "Resource": queue_arn,
        "Condition": {"ArnEquals": {"aws:SourceArn": list(topic_arns)}},
    }


def merged(live: str | None, queue_arn: str, topic_arns: Sequence[str]) -> Json | None:
    """The live policy with the topics added, or None if it has them. Whatever it allowed before stays allowed."""
    policy = json.loads(live or "{}") or document()
    statements = _listed(policy.get("Statement", []))
    ours = [each for each in statements if each.get("Sid") == _SID]
    if all(any(_admits(each, queue_arn, arn) for each in ours) for arn in topic_arns):
        return None
    earlier = {arn for each in ours for arn in _sources(each)}
    others = [each for each in statements if each not in ours]
    policy["Statement"] = [*others, statement(queue_arn, sorted({*earlier, *topic_arns}))]
    if len(others) >= _MAX_STATEMENTS or len(json.dumps(policy, separators=(",", ":")).encode()) > _MAX_BYTES:
        raise ConfigError(
            f"The policy of the queue {short_name(queue_arn)!r} would pass SQS's limit of {_MAX_STATEMENTS} statements "
            f"or {_MAX_BYTES:,} bytes. Remove statements that it no longer needs, or spread the topics over two queues."
        )
    return dict(policy)


def admits(live: str | None, queue_arn: str, topic_arn: str) -> bool:
    """Whether any statement seems to let the topic deliver. Of the conditions, only the source ARN is judged."""
    statements = _listed(json.loads(live or "{}").get("Statement", []))
    return any(_admits(each, queue_arn, topic_arn) for each in statements)


def _admits(statement: Json, queue_arn: str, topic_arn: str) -> bool:
    principal = statement.get("Principal", {})
    principals = [name for names in principal.values() for name in _listed(names)] if principal != "*" else ["*"]
    return (
        statement.get("Effect") == "Allow"
        and bool({"*", _SNS} & set(principals))
        and any(fnmatchcase("sqs:sendmessage", action.lower()) for action in _listed(statement.get("Action", [])))
        and any(fnmatchcase(queue_arn, pattern) for pattern in _listed(statement.get("Resource", "*")))
        and any(fnmatchcase(topic_arn, pattern) for pattern in _sources(statement) or ["*"])
    )


def _sources(statement: Json) -> list[str]:
    tests = statement.get("Condition", {}).values()
    return [
        arn for test in tests for key, arns in test.items() if key.lower() == "aws:sourcearn" for arn in _listed(arns)
    ]


def _listed(value: Any) -> list[Any]:
    """The policy language lets a list of one be written bare."""
    return value if isinstance(value, list) else [value]
