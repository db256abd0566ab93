"""What SQS and SNS accept."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NotRequired

from typing_extensions import TypedDict

from msgflow.core.resources import Destination

QUEUE_BYTES = 1_048_576
TOPIC_BYTES = 262_144
KAFKA_BYTES = 1_000_000
_RECORD_OVERHEAD = 150
BATCH_ENTRIES = 10
MAX_ATTRIBUTES = 10
MAX_DELAY = 900
MAX_RETENTION = 14 * 86_400

FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
ATTRIBUTE_NAME = re.compile(r"(?!aws\.|amazon\.|\.)(?!.*\.\.)[\w.-]{1,256}(?<!\.)", re.IGNORECASE | re.ASCII)


class Attribute(TypedDict):
    DataType: str
    StringValue: NotRequired[str]
    BinaryValue: NotRequired[bytes]


Attributes = Mapping[str, Attribute]


@dataclass(frozen=True)
class QueueSettings:
    """What a consumer has to know about its queue."""

    queue: Destination
    max_bytes: int
    max_receives: int
    dlq: Destination
    dlq_max_bytes: int

    def __post_init__(self) -> None:
        # Nobody declares a dead-letter queue, so it is as fair as its queue.
        object.__setattr__(self, "dlq", replace(self.dlq, fair=self.queue.fair))


def default_bytes(to: Destination) -> int:
    """The largest message that a destination takes, as far as that is known without asking it."""
    if to.kafka:
        return int(to.kafka._config.get("message.max.bytes", KAFKA_BYTES)) - _RECORD_OVERHEAD
    return TOPIC_BYTES if to.kind == "topic" else QUEUE_BYTES


def size_of(body: str, attributes: Attributes) -> int:
    """A message's size in bytes, as AWS counts it: the body, and each attribute's name, type and value."""
    size = len(body.encode())
    for name, value in attributes.items():
        size += len(f"{name}{value['DataType']}{value.get('StringValue', '')}".encode())
        size += len(value.get("BinaryValue", b""))
    return size
