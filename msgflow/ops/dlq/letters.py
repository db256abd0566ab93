"""What a dead letter says, which ones a filter picks, and how they are exported. No I/O."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgflow import wire
from msgflow.aws.clients import Json
from msgflow.core.resources import Destination, short_name
from msgflow.core.text import group_id
from msgflow.ops.times import timestamp
from msgflow.wire import Delivery, Failure, Incoming

EXPORT_FORMAT = 1
_LAST_INSTANT = 253_402_300_799  # A header can hold any number, and datetime cannot.
_AWS_ERROR_ATTRIBUTES = ("ErrorCode", "ERROR_CODE")  # Lambda and EventBridge put these on their dead letters.


@dataclass(frozen=True, slots=True)
class DlqMessage:
    """A dead letter, as it was received from a dead-letter queue (DLQ)."""

    incoming: Incoming
    failure: Failure
    """Why it was dead-lettered. The fields are empty if no cause was recorded."""
    source: str | None
    """The name of the queue that it came from."""

    @classmethod
    def from_sqs(cls, message: Mapping[str, Any], sources: Sequence[Destination]) -> "DlqMessage":
        incoming = wire.read(Delivery.from_sqs(message))
        failure = incoming.header.failure or Failure("")
        moved_from = short_name(message.get("Attributes", {}).get("DeadLetterQueueSourceArn", ""))
        return cls(incoming, failure, moved_from or failure.source or (sources[0].name if len(sources) == 1 else None))

    @property
    def delivery(self) -> Delivery:
        return self.incoming.delivery

    @property
    def id(self) -> str:
        return self.failure.event_id or self.incoming.header.id

    @property
    def type(self) -> str | None:
        return self.failure.type or self.incoming.text(wire.TYPE)

    @property
    def key(self) -> str | None:
        return self.incoming.header.key or self.delivery.group

    @property
    def shows_failure(self) -> bool:
        """Whether the message itself says that msgflow, SQS, Lambda or EventBridge gave up on it."""
        from_lambda_destination = '"requestContext"' in self.incoming.body and '"condition"' in self.incoming.body
        from_aws = from_lambda_destination or any(name in self.delivery.attributes for name in _AWS_ERROR_ATTRIBUTES)
        return bool(self.failure.reason or self.source or from_aws)

    @property
    def failed_at(self) -> float:
        """When the message failed or, if no cause was recorded, when it was sent."""
        return self.failure.failed_at if 0 < self.failure.failed_at < _LAST_INSTANT else self.delivery.sent_at


@dataclass(frozen=True)
class Filter:
    type: str | None = None
    key: str | None = None
    id: str | None = None
    error: str | None = None
    since: float | None = None
    until: float | None = None
    limit: int | None = None
    reason: str | None = None
    sqs_ids: frozenset[str] | None = None
    """Picks these very dead letters, even among several with the same id."""

    def matches(self, dead: DlqMessage) -> bool:
        return (
            self.type in (None, dead.type)
            and (self.key is None or dead.key in (self.key, group_id(self.key)))
            and self.id in (None, dead.id, dead.incoming.header.id)
            and (self.sqs_ids is None or dead.delivery.sqs_id in self.sqs_ids)
            and self.reason in (None, dead.failure.reason)
            and (self.error is None or self.error in dead.failure.error)
            # Times are compared to the millisecond, as they are printed, so a printed time selects its message.
            and (self.since is None or round(self.since, 3) <= round(dead.failed_at, 3))
            and (self.until is None or round(dead.failed_at, 3) <= round(self.until, 3))
        )


def described(dead: DlqMessage) -> Json:
    """A line of `dlq list --json`."""
    return {
        "id": dead.id,
        "type": dead.type,
        "key": dead.key,
        "reason": dead.failure.reason or None,
        "error": dead.failure.error or None,
        "attempts": dead.failure.attempts or None,
        "failed_at": timestamp(dead.failed_at),
        "source": dead.source,
        "body": dead.incoming.body,
        "attributes": _as_text(dead.incoming.values),
    }


def exported(dead: DlqMessage) -> Json:
    """A line of `dlq export`: enough to rebuild the SQS message exactly."""
    delivery = dead.delivery
    return {
        "v": EXPORT_FORMAT,
        **described(dead),
        "traceback": dead.failure.traceback or None,
        "blocking": dead.failure.blocking,
        "sqs": {
            "id": delivery.sqs_id,
            "group": delivery.group,
            "envelope": None if delivery.body == dead.incoming.body else delivery.body,
            "attributes": {name: _as_text(value) for name, value in delivery.attributes.items()},
        },
    }


def _as_text(values: Mapping[str, object]) -> Json:
    return {name: base64.b64encode(v).decode() if isinstance(v, bytes) else v for name, v in values.items()}
