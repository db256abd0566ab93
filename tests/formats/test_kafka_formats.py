"""What a release has relayed from Kafka, or stored for it, must open in every later one."""

import json
from pathlib import Path

import pytest

from msgflow import App, Context, Publisher, Queue
from msgflow.core.store import Address, Record, Write
from msgflow.stores.memory import MemoryStore
from msgflow.testing import Sandbox
from tests.kafka.support import until
from tests.support.kafka import Cluster
from tests.support.orders import Paid, deploy, serving, url_of

SAMPLE = json.loads((Path(__file__).parent / "kafka-1.json").read_text())
WRITTEN = json.loads((Path(__file__).parent / "kafka-record-1.json").read_text())
inbox = Queue("inbox.fifo")


def noting(queue, seen):
    app = App("frozen")

    @app.handler(queue)
    def note(value: bytes, ctx: Context):
        seen.append((value, ctx.attributes, ctx.id))

    return app


def test_relayed_records_of_format_1_open():
    with Sandbox(noting(inbox, seen := [])) as aws:
        for message in SAMPLE["queued"]:
            aws.client("sqs").send_message(QueueUrl=url_of(aws, inbox.name), **message)
        aws.drain()
        [dead] = aws.dead_letters(inbox)
    assert [value for value, _, _ in seen] == [b"plain", b"\x00\xfe", b"long" * 1000]
    assert seen[0][1] == {"a b": "1", "tenant": "t"}
    assert "partition 0, offset 2" in dead.error


@pytest.mark.slow
async def test_the_id_of_a_record_never_changes(aws, short_polls):
    with Cluster() as kafka:
        topic = kafka.topic(1, name="orders")
        kafka.produce(topic, [{"key": "a", "value": "plain", "timestamp": 1_700_000_000_000}])
        deploy(app := noting(Queue(inbox.name, subscribe=[topic]), seen := []))
        async with serving(app):
            [(_, _, id)] = await until(lambda: seen)
    assert id == json.loads(SAMPLE["queued"][0]["MessageAttributes"]["msgflow"]["StringValue"])["id"]


async def test_a_stored_message_of_format_1_reaches_its_kafka_topic(aws):
    store = MemoryStore()
    for row in SAMPLE["stored"]:
        address = Address(row["partition"], row["sort"])
        store.commit([Write(address, None, Record(address, row["revision"], row["data"]))])
    with Cluster() as kafka:
        topic = kafka.topic(1, name="frozen.paid")
        async with serving(App("frozen", store=store, publishes=[topic])):
            [record] = await until(lambda: kafka.records(topic))
    assert (record.key(), json.loads(record.value())) == (b"a", {"order": "a", "n": 1})


def test_a_record_is_still_written_in_format_1():
    with Cluster() as kafka, Publisher() as publisher:
        publisher.publish(topic := kafka.topic(1), Paid(order="a", n=1), id="pay-1", attributes={"tenant": "t"})
        [record] = kafka.records(topic)
    headers = {name: value.decode() for name, value in record.headers()}
    assert {"key": record.key().decode(), "value": record.value().decode(), "headers": headers} == WRITTEN


@pytest.mark.slow
async def test_a_record_of_format_1_keeps_its_id_and_one_derived_from_it_gets_another(aws, short_polls):
    with Cluster() as kafka:
        topic = kafka.topic(1, name="orders")
        kafka.produce(topic, [WRITTEN, WRITTEN | {"value": "derived"}])
        deploy(app := noting(Queue(inbox.name, subscribe=[topic]), seen := []))
        async with serving(app):
            await until(lambda: len(seen) == 2)
    assert seen[0] == (WRITTEN["value"].encode(), {"tenant": "t"}, "pay-1")
    assert seen[1][2].startswith("orders:0:1:")
