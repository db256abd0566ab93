"""SQS and SNS keep every attribute as text. This writes, compares and describes that text. No I/O."""

import json

from msgflow.aws.clients import Json
from msgflow.core.resources import short_name


def differences(live: Json, wanted: Json) -> Json:
    def same(text: str, value: object) -> bool:
        # AWS may give a number in a policy back as a string.
        if isinstance(value, dict):
            return bool(json.loads(text or "{}", parse_int=str) == json.loads(as_text(value), parse_int=str))
        return text.lower() == as_text(value).lower()

    return {name: value for name, value in wanted.items() if not same(live.get(name, ""), value)}


def describe(name: str, old: str | None, new: object) -> str:
    if name == "RedrivePolicy" and isinstance(new, dict):
        old, new = _short_redrive(json.loads(old or "{}")), _short_redrive(new)
    return f"{name} {old or 'none'} -> {as_text(new)}"


def _short_redrive(policy: Json) -> str:
    count = f" at maxReceiveCount {policy['maxReceiveCount']}" if "maxReceiveCount" in policy else ""
    return short_name(policy.get("deadLetterTargetArn", "no dead-letter queue")) + count


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def as_texts(attributes: Json) -> dict[str, str]:
    return {name: as_text(value) for name, value in attributes.items()}
