"""Sends messages, and moves bodies to and from S3. Publishers, the worker and redrive all go through here."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgflow.aws.clients import Aws, Json
from msgflow.aws.directory import Directory
from msgflow.aws.errors import AwsError, explain_entry
from msgflow.aws.send_plan import SendPlan, in_streams
from msgflow.core import telemetry
from msgflow.core.errors import Reject
from msgflow.core.resources import Destination
from msgflow.wire import Outgoing, limits, payloads
from msgflow.wire.payloads import Pointer

if TYPE_CHECKING:  # A blocking publisher should not have to import aiohttp.
    from msgflow.aws.sqs import SqsClient


class AwsSender:
    def __init__(self, aws: Aws, sqs: "SqsClient | None" = None, directory: Directory | None = None) -> None:
        """With `sqs`, sends to queues go through that, which takes less CPU than the SDK."""
        self.aws = aws
        self._sqs = sqs
        self.directory = directory or Directory(aws)

    async def offload_large(self, messages: Sequence[Outgoing], bucket: str | None) -> list[Outgoing]:
        """The messages as their destinations will take them, with bodies that are too big put in `bucket`."""
        sendable, uploads = [], []
        for message in messages:
            fitted, pointer = payloads.fit(message, await self.directory.max_bytes(message.to), bucket)
            sendable.append(fitted)
            if pointer:
                uploads.append((pointer, message.body))
        for pointer, body in uploads:
            await self.aws.call("s3", "put_object", {"Bucket": bucket, "Key": pointer.s3Key, "Body": body.encode()})
        return sendable

    async def fetch(self, pointer: Pointer) -> bytes:
        """Raises Reject if the object is gone or too big. It is never deleted: other subscribers need it too."""
        where = f"s3://{pointer.s3BucketName}/{pointer.s3Key}"
        params = {"Bucket": pointer.s3BucketName, "Key": pointer.s3Key}
        if not 0 < len(pointer.s3Key.encode()) <= 1024:
            raise Reject("The payload's S3 key is empty or too long.")
        try:
            size = (await self.aws.call("s3", "head_object", params))["ContentLength"]
        except AwsError as error:
            if error.code not in ("400", "403", "404"):
                raise
            size = 0  # A HEAD reply has no body to give the cause, such as a missing bucket. The GET's reply has.
        if size > payloads.MAX_PAYLOAD:
            raise Reject(f"The payload {where} has {size:,} bytes, and the limit is {payloads.MAX_PAYLOAD:,}.")
        try:
            return bytes((await self.aws.call("s3", "get_object", params))["Body"])
        except AwsError as error:
            if error.code == "NoSuchKey":
                raise Reject(f"The payload {where} does not exist. It may have expired.") from None
            raise

    async def send(self, messages: Sequence[Outgoing], *, streams: int = 1) -> dict[int, AwsError | None]:
        """Send to one destination. Returns the unsent by index, with the cause for those that were tried."""
        to = messages[0].to
        batch_bytes = await self.directory.max_bytes(to) if to.kind == "topic" else limits.QUEUE_BYTES
        plans = [SendPlan(messages, stream, batch_bytes) for stream in in_streams(messages, streams)]
        stop = threading.Event()
        try:
            await self.aws.together([self._follow(plan, messages, stop) for plan in plans])
        finally:
            stop.set()  # Ctrl-C reaches only this thread.
        return dict(sorted(item for plan in plans for item in plan.unsent.items()))

    async def _follow(self, plan: SendPlan, messages: Sequence[Outgoing], stop: threading.Event) -> None:
        while batch := plan.next_batch():
            if pause := plan.pause_before(batch):
                await self.aws.sleep(pause)
            if stop.is_set():
                return
            to = messages[batch[0]].to
            try:
                reply = await self._send_batch(to, [_entry(index, messages[index]) for index in batch])
            except AwsError as error:
                if error.bad_content:
                    plan.refused_whole(batch, error)
                    continue
                plan.unsent.update(dict.fromkeys(batch, error))
                stop.set()  # The SDK has tried again already, so further calls would only fail as slowly.
                return
            # Only what AWS lists as successful counts as sent.
            errors = dict.fromkeys(batch, AwsError(f"AWS did not confirm a message to {to}."))
            for entry in reply.get("Failed", ()):
                errors[int(entry["Id"])] = explain_entry(entry, to)
            for entry in reply.get("Successful", ()):
                del errors[int(entry["Id"])]
            plan.answered(batch, errors)
            telemetry.sent.add(len(batch) - len(errors), telemetry.labels(to, "send"))

    async def _send_batch(self, to: Destination, entries: list[Json]) -> Json:
        at = await self.directory.locate(to)
        if to.kind == "topic":
            params = {"TopicArn": at.address, "PublishBatchRequestEntries": entries}
            return await self.aws.call("sns", "publish_batch", params, at.region)
        if self._sqs:
            return await self._sqs.call("send_message_batch", at, {"Entries": entries})
        return await self.aws.call("sqs", "send_message_batch", {"QueueUrl": at.address, "Entries": entries}, at.region)


def _entry(index: int, message: Outgoing) -> Json:
    entry = {
        "Id": str(index),
        "Message" if message.to.kind == "topic" else "MessageBody": message.body,
        "MessageAttributes": message.attributes or None,
        "MessageGroupId": message.group,
        "MessageDeduplicationId": message.deduplication,
        "DelaySeconds": message.delay,
    }
    return {name: value for name, value in entry.items() if value is not None}
