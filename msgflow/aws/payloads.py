"""Bodies kept in S3, in the format of AWS's extended clients."""

import json
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from msgflow.aws import limits, wire
from msgflow.aws.wire import Packet
from msgflow.core.errors import PublishError

MAX_PAYLOAD = 64 * 1024 * 1024
SIZE_ATTRIBUTE = "ExtendedPayloadSize"
_POINTER_CLASS = "software.amazon.payloadoffloading.PayloadS3Pointer"
_Class = Literal["software.amazon.payloadoffloading.PayloadS3Pointer", "com.amazon.sqs.javamessaging.MessageS3Pointer"]


@dataclass(frozen=True)
class Pointer:
    s3BucketName: str
    s3Key: str


_POINTERS: TypeAdapter[tuple[_Class, Pointer]] = TypeAdapter(tuple[_Class, Pointer])


def pointer_in(body: str) -> Pointer | None:
    if "S3Pointer" not in body[:100]:
        return None
    try:
        return _POINTERS.validate_json(body)[1]
    except ValidationError:
        return None


def pointing_to(pointer: Pointer, packet: Packet) -> Packet:
    """The packet as it is sent once its body is in S3."""
    size = len(packet.body.encode())
    if size > MAX_PAYLOAD:
        raise PublishError(f"Cannot publish {size:,} bytes to {packet.to}: the limit is {MAX_PAYLOAD:,}. Send less.")
    attributes = dict(packet.attributes)
    attributes[SIZE_ATTRIBUTE] = {"DataType": "Number", "StringValue": str(size)}
    if len(attributes) > limits.MAX_ATTRIBUTES:
        attributes.pop(wire.TRACE, None)
    if len(attributes) > limits.MAX_ATTRIBUTES:
        raise PublishError(f"Cannot publish to {packet.to}: a body in S3 takes one more attribute. Drop one of yours.")
    return replace(packet, body=json.dumps([_POINTER_CLASS, vars(pointer)]), attributes=attributes)
