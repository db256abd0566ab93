"""Bodies kept in S3, in the format of AWS's extended clients."""

import json
import re
import uuid
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import AliasChoices, Field, TypeAdapter, ValidationError

from msgflow import wire
from msgflow.core.errors import PublishError
from msgflow.wire import Outgoing, limits

MAX_PAYLOAD = 64 * 1024 * 1024
SIZE_ATTRIBUTE = "ExtendedPayloadSize"
_POINTER_CLASS = "software.amazon.payloadoffloading.PayloadS3Pointer"
_LEGACY_SIZE_ATTRIBUTE = "SQSLargePayloadSize"
SIZE_ATTRIBUTES = (SIZE_ATTRIBUTE, _LEGACY_SIZE_ATTRIBUTE)
_NAMES_POINTER_CLASS = re.compile(r'\s*\[\s*"[\w.]*\.(Payload|Message)S3Pointer"')


@dataclass(frozen=True)
class Pointer:
    s3BucketName: Annotated[str, Field(validation_alias=AliasChoices("s3BucketName", "S3BucketName"))]
    s3Key: Annotated[str, Field(validation_alias=AliasChoices("s3Key", "S3Key"))]


_WITH_CLASS: TypeAdapter[tuple[str, Pointer]] = TypeAdapter(tuple[str, Pointer])
_BARE = TypeAdapter(Pointer)


def pointer_in(body: str, attributes: Container[str] = ()) -> Pointer | None:
    """The S3 pointer that this body holds, if it holds one."""
    with suppress(ValidationError):
        if _NAMES_POINTER_CLASS.match(body):
            return _WITH_CLASS.validate_json(body)[1]
        # Some clients leave out the Java class. Only their size attribute tells such a pointer from a user's JSON.
        if SIZE_ATTRIBUTE in attributes or _LEGACY_SIZE_ATTRIBUTE in attributes:
            return _BARE.validate_json(body)
    return None


def pointing_to(pointer: Pointer, outgoing: Outgoing) -> Outgoing:
    """The message as it is sent once its body is in S3."""
    size = len(outgoing.body.encode())
    if size > MAX_PAYLOAD:
        raise PublishError(f"Cannot publish {size:,} bytes to {outgoing.to}: the limit is {MAX_PAYLOAD:,}. Send less.")
    attributes = dict(outgoing.attributes)
    attributes[SIZE_ATTRIBUTE] = {"DataType": "Number", "StringValue": str(size)}
    if len(attributes) > limits.MAX_ATTRIBUTES:
        attributes.pop(wire.TRACE, None)
    if len(attributes) > limits.MAX_ATTRIBUTES:
        raise PublishError(
            f"Cannot publish to {outgoing.to}: a body in S3 takes one more attribute. Drop one of yours."
        )
    return replace(outgoing, body=json.dumps([_POINTER_CLASS, vars(pointer)]), attributes=attributes)


def fit(message: Outgoing, limit: int, bucket: str | None) -> tuple[Outgoing, Pointer | None]:
    """The message within `limit` bytes, and the place in S3 for its body if that has to go there."""
    if message.size <= limit:
        return message, None
    pointer = Pointer(bucket, str(uuid.uuid4())) if bucket else None
    message = pointing_to(pointer, message) if pointer else message
    if message.size > limit:
        remedy = "Send smaller attributes." if bucket else "Set payload_bucket to keep large bodies in S3."
        raise PublishError(f"Cannot publish {message.size:,} bytes to {message.to}, which takes {limit:,}. {remedy}")
    return message, pointer


def check_size(message: Outgoing, bucket: str | None) -> None:
    """Against AWS's default limit, since asking for the target's own would make a transaction wait."""
    fit(message, limits.default_bytes(message.to), bucket)
