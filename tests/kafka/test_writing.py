import asyncio
import json
import subprocess
import sys
import zlib
from collections import defaultdict
from unittest import mock

import pytest
from confluent_kafka import KafkaError, Producer

from msgflow import (
    App,
    AsyncPublisher,
    ConfigError,
    Context,
    DynamoStore,
    KafkaTopic,
    Publisher,
    PublishError,
    Queue,
    SqlStore,
)
from msgflow.app import spec_of
from msgflow.core.resources import destination_of
from msgflow.ops.outbox import list_unsent
from msgflow.stores.memory import MemoryStore
from msgflow.testing import Sandbox, explore
from msgflow.worker.worker import Worker
from tests.support.orders import Delta, Paid, Ping, Shipped, deploy, serving
from tests.support.stores import release
from tests.support.waiting import eventually

SECRET = "correct-horse-battery"
LOGIN = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": "shop"}


def javas_partition(key, partitions):
    """Kafka's Utils.murmur2, written from its description."""
    m, mask = 0x5BD1E995, 0xFFFFFFFF
    h, whole = 0x9747B28C ^ len(key), len(key) // 4 * 4
    for start in range(0, whole, 4):
        k = int.from_bytes(key[start : start + 4], "little") * m & mask
        h = (h * m & mask) ^ ((k ^ k >> 24) * m & mask)
    if key[whole:]:
        h = (h ^ int.from_bytes(key[whole:], "little")) * m & mask
    h = (h ^ h >> 13) * m & mask
    return ((h ^ h >> 15) & 0x7FFFFFFF) % partitions


def numbers(kafka, topic):
    return [json.loads(record.value())["n"] for record in kafka.records(topic)]


def test_a_publisher_waits_for_all_replicas_and_its_retries_cannot_double_a_record(kafka):
    # The mock cluster has no replica that could lag, so this reads what the producer was told.
    with mock.patch("confluent_kafka.Producer", wraps=Producer) as made, Publisher() as publisher:
        publisher.publish(kafka.topic(1), Ping())
    [settings] = made.call_args.args
    assert (settings["acks"], settings["enable.idempotence"]) == ("all", True)


def test_a_stock_consumer_reads_the_bare_key_the_plain_json_and_attributes_as_headers(kafka):
    topic = kafka.topic(1)
    with Publisher() as publisher:
        publisher.publish(topic, Paid(order="o:3"), id="pay-1", attributes={"tenant": "é", "n": 7, "raw": b"\xff"})
        publisher.publish(topic, Ping())
    keyed, keyless = kafka.records(topic)
    assert (keyed.key(), json.loads(keyed.value()), keyless.key()) == (b"o:3", {"order": "o:3", "n": 0}, None)
    assert dict(keyed.headers()) == {
        "tenant": "é".encode(),
        "n": b"7",
        "raw": b"\xff",
        "type": b"Paid",
        "msgflow": b'{"v":1,"id":"pay-1","key":"order:o:3"}',
        "msgflow.crc": b"%08x" % zlib.crc32(keyed.key() + keyed.value()),
    }


async def test_each_key_lands_in_order_in_the_partition_that_java_picks(kafka):
    topic, keys = kafka.topic(7), ["", "żółw", *("k" * length + str(length) for length in range(40))]
    async with AsyncPublisher() as publisher:
        await publisher.publish_many(topic, [Paid(order=key, n=n) for n in range(5) for key in keys])
    seen = defaultdict(list)
    for record in kafka.records(topic):
        assert record.partition() == javas_partition(record.key(), 7)
        seen[record.key().decode()].append(json.loads(record.value())["n"])
    assert seen == {key: [0, 1, 2, 3, 4] for key in keys}


def test_nothing_of_a_key_passes_a_record_that_kafka_refused(kafka):
    topic = kafka.topic(1)
    kafka.refuse_writes(KafkaError.MSG_SIZE_TOO_LARGE)
    with pytest.raises(PublishError, match="refused a message") as caught:
        Publisher().publish_many(topic, [Paid(order="a", n=n) for n in range(3)], ids="xyz")
    assert (caught.value.unsent, numbers(kafka, topic)) == (["x", "y", "z"], [])


def test_a_value_is_never_moved_to_s3_and_one_too_large_is_refused_before_any_is_sent(kafka):
    topic, publisher = kafka.topic(1), Publisher(payload_bucket="payloads")
    with pytest.raises(PublishError, match=r"raise message\.max\.bytes"):
        publisher.publish_many(topic, [Ping(), Delta(order="a", version=1, note="x" * 1_000_000)])
    publisher.publish(topic, large := Delta(order="a", version=1, note="x" * 999_000))
    assert [Delta.model_validate_json(record.value()) for record in kafka.records(topic)] == [large]


def test_a_missing_topic_is_named_and_not_created(kafka):
    for _ in range(2):
        with pytest.raises(PublishError, match=f"topic 'absent' at {kafka.servers} does not exist"):
            Publisher().publish(KafkaTopic("absent", servers=kafka.servers), Ping())


def test_a_failed_login_is_named_without_the_password(kafka, capfd, caplog):
    topic = kafka.topic(config=LOGIN | {"sasl.password": SECRET})
    with pytest.raises(PublishError, match=f"Could not log in for the Kafka topic '{topic.name}'") as caught:
        Publisher().publish(topic, Ping())
    shown = [caught.getrepr(funcargs=True), topic, destination_of(topic), capfd.readouterr(), caplog.text]
    assert SECRET not in " ".join(map(str, shown))


@pytest.mark.parametrize(
    "config",
    [
        {"compression.codec": SECRET},
        {"compression.codec": SECRET * 100},
        {
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "OAUTHBEARER",
            "enable.sasl.oauthbearer.unsecure.jwt": True,
            "sasl.oauthbearer.config": f"principal=shop clientSecret={SECRET}",
        },
    ],
    ids=["whole", "its start", "its end"],
)
def test_a_config_value_that_the_library_quotes_is_hidden(kafka, config):
    with pytest.raises(PublishError, match=r"\*\*\*") as caught:
        Publisher().publish(kafka.topic(config=config), Ping())
    assert SECRET not in str(caught.getrepr())


@pytest.mark.parametrize(
    ("name", "options", "remedy"),
    [
        ("a b", {}, "cannot name a Kafka topic"),
        ("t", {"servers": f"user:{SECRET}@127.0.0.1"}, "A password goes in config"),
        ("t", {"config": SECRET}, "must be a dict"),
        ("t", {"config": {"enable.auto.commit": True}}, "sets 'enable.auto.commit' itself"),
        ("t", {"config": {"topic.acks": 1}}, "sets 'topic.acks' itself"),
        ("t", {"config": {"default.topic.config": {"acks": 1}}}, "sets 'default.topic.config' itself"),
        ("t", {"start": "now"}, "start"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(name, options, remedy):
    with pytest.raises(ConfigError, match=remedy) as caught:
        KafkaTopic(name, **{"servers": "127.0.0.1:9"} | options)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("with_store", [True, False])
async def test_a_handler_publishes_to_kafka(kafka, aws, tmp_path, with_store):
    topic, inbox = kafka.topic(1), Queue("inbox")
    app = App("shop", store=SqlStore(f"sqlite:///{tmp_path}/db") if with_store else None, publishes=[topic])

    @app.handler(inbox)
    def paid(event: Paid, ctx: Context) -> None:
        ctx.publish(topic, Shipped(order=event.order, n=1))
        ctx.publish(topic, Shipped(order=event.order, n=2))

    deploy(app)
    Publisher().publish(inbox, Paid(order="a"))
    async with serving(app):
        await asyncio.to_thread(eventually, lambda: numbers(kafka, topic) == [1, 2])
        aws.interrupt_polls()


@pytest.mark.slow
async def test_the_outbox_stores_only_the_topics_name_and_a_worker_finds_the_rest(kafka, aws, tmp_path):
    topic, store = kafka.topic(1, config={"sasl.password": SECRET}), SqlStore(f"sqlite:///{tmp_path}/db")
    app = App("shop", store=store, publishes=[topic])
    store.open()
    with app.outbox() as outbox:
        for n in range(3):
            outbox.publish(topic, Paid(order="a", n=n))
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert topic.name.encode() in stored and SECRET.encode() not in stored and kafka.servers.encode() not in stored

    async with serving(App("shop", store=store)) as worker:
        await asyncio.to_thread(eventually, lambda: "no longer in the app's publishes=" in "".join(worker.problems()))
    async with serving(app):
        await asyncio.to_thread(eventually, lambda: not list(list_unsent(spec_of(app))))
    assert numbers(kafka, topic) == [0, 1, 2]
    release(store)


@pytest.mark.slow
async def test_timers_of_a_handler_and_of_the_outbox_reach_kafka_unless_cancelled(kafka, aws, tmp_path, short_polls):
    topic, inbox, store = kafka.topic(1), Queue("inbox"), SqlStore(f"sqlite:///{tmp_path}/db")
    app = App("shop", store=store, publishes=[topic])

    @app.handler(inbox)
    def paid(event: Paid, ctx: Context) -> None:
        ctx.publish(topic, Shipped(order="a", n=2), delay=1, timer="ship")

    deploy(app)
    store.open()
    with app.outbox() as outbox:
        outbox.publish(topic, Shipped(order="a", n=0), delay=0.1, timer="cancelled")
        outbox.publish(topic, Shipped(order="a", n=1), delay=0.2)
    with app.outbox() as outbox:
        outbox.cancel("cancelled")
    Publisher().publish(inbox, Paid(order="a"))
    async with serving(app):
        await asyncio.to_thread(eventually, lambda: len(numbers(kafka, topic)) == 2)
    assert numbers(kafka, topic) == [1, 2]
    release(store)


def test_lambda_relays_the_outbox_to_kafka(kafka, aws):
    app = App("shop", store=MemoryStore(), publishes=[topic := kafka.topic(1)])
    with app.outbox() as outbox:
        outbox.publish(topic, Paid(order="a", n=5))
    app.lambda_handler({"source": "aws.events", "detail-type": "Scheduled Event"})
    assert numbers(kafka, topic) == [5]


def test_an_outbox_block_on_dynamodb_sends_at_once(kafka, aws):
    topic = kafka.topic(1)
    deploy(app := App("shop", store=DynamoStore("records"), publishes=[topic]))
    with app.outbox() as outbox:
        outbox.publish(topic, Paid(order="a", n=5))
    assert numbers(kafka, topic) == [5]


def test_an_app_stores_no_message_that_its_workers_could_send_to_the_wrong_cluster(tmp_path):
    ours, theirs = (KafkaTopic("t", servers=f"127.0.0.1:{port}") for port in (8, 9))
    app = App("shop", store=SqlStore(f"sqlite:///{tmp_path}/db"), publishes=[ours])
    with Sandbox(app), pytest.raises(PublishError, match="does not declare this KafkaTopic"), app.outbox() as outbox:
        outbox.publish(theirs, Ping())
    with pytest.raises(ConfigError, match="two Kafka topics named 't'"):
        Worker([spec_of(app), spec_of(App("other", publishes=[theirs]))])


@pytest.mark.parametrize("queue", ["inbox.fifo", "inbox"])
@pytest.mark.slow
def test_sandbox_and_explore_need_no_broker(queue):
    paid, shipped = (KafkaTopic(name, servers="127.0.0.1:9") for name in ("shop.paid", "shop.shipped"))
    app = App("shop", publishes=[shipped])

    @app.handler(Queue(queue, subscribe=[paid]))
    def forward(event: Delta | Ping, ctx: Context) -> None:
        ctx.publish(shipped, event)

    messages = [Delta(order="a", version=1, note="x" * 300_000), Ping()]
    with Sandbox(app) as aws:
        for message in messages:
            aws.publish(paid, message)
            aws.drain()
        assert aws.published(shipped) == messages

    def check(end):
        assert end.published(shipped) == [Ping()]

    explore(app, messages=[(paid, Ping())], check=check)


@pytest.mark.slow
def test_without_the_extra_msgflow_imports_and_the_first_use_says_what_to_install():
    program = """
import sys
sys.modules["confluent_kafka"] = None
import msgflow.cli, msgflow.worker.worker, msgflow.ops.status, msgflow.deploy.apply
from msgflow import *
class Ping(Message): pass
Publisher().publish(KafkaTopic("t", servers="127.0.0.1:9"), Ping())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ConfigError: A KafkaTopic needs msgflow's `kafka` extra" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_forked_process_publishes_with_a_producer_of_its_own_and_can_exit(kafka):
    topic = kafka.topic(1)
    program = f"""
import os, signal
from msgflow import *
class Ping(Message): n: int
publisher, topic = Publisher(), KafkaTopic({topic.name!r}, servers={topic.servers!r})
publisher.publish(topic, Ping(n=1))
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
signal.alarm(30)
publisher.publish(topic, Ping(n=3 if child else 2))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert numbers(kafka, topic) == [1, 2, 3]
