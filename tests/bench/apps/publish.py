"""Publishes `count` messages over `keys` keys in one call, and prints the seconds and CPU seconds that it took."""

import asyncio
import sys
import time
from contextlib import contextmanager

import boto3
import probe
from on_msgflow import Tick

from msgflow import AsyncPublisher, Publisher, Queue

count, keys = map(int, sys.argv[1:])
queue, first = Queue(probe.QUEUE), Tick(key="first", n=0)
ticks = [Tick(key=f"k{index % keys}", n=index // keys) for index in range(count)]


@contextmanager
def timed():
    began, cpu = time.perf_counter(), time.process_time()
    yield
    print(time.perf_counter() - began, time.process_time() - cpu)


def with_boto3():
    sqs = boto3.client("sqs")
    sqs.send_message(QueueUrl=probe.QUEUE_URL, MessageBody=first.model_dump_json())
    with timed():
        for start in range(0, count, 10):
            batch = [
                {"Id": str(i), "MessageBody": t.model_dump_json()} for i, t in enumerate(ticks[start : start + 10])
            ]
            sqs.send_message_batch(QueueUrl=probe.QUEUE_URL, Entries=batch)


def with_publisher():
    with Publisher() as publisher:
        publisher.publish(queue, first)
        with timed():
            publisher.publish_many(queue, ticks)


async def with_async_publisher():
    async with AsyncPublisher() as publisher:
        await publisher.publish(queue, first)
        with timed():
            await publisher.publish_many(queue, ticks)


if probe.OPTION == "AsyncPublisher":
    asyncio.run(with_async_publisher())
else:
    {"boto3": with_boto3, "Publisher": with_publisher}[probe.OPTION]()
