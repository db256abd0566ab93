import json
import math
import signal
import subprocess
import sys
import threading

import boto3
import pytest

from msgflow import App, AsyncPublisher, Message, Publisher, PublishError, Queue, Topic
from msgflow.testing import Sandbox
from tests.support.orders import Paid, Ping, deploy
from tests.support.workers import ROOT

topic, fifo_topic = Topic("news"), Topic("news.fifo")
standard, fifo = Queue("inbox", subscribe=[topic]), Queue("inbox.fifo", subscribe=[fifo_topic])


class Blob(Message):
    text: str


@pytest.fixture
def server(referee):
    app = App("app", publishes=[topic, fifo_topic])
    for queue in (standard, fifo):

        @app.handler(queue)
        def ignore(event: dict):
            pass

    deploy(app)
    return referee


def bodies(server, name):
    return [json.loads(message["Body"]) for message in server.peek(name)]


@pytest.mark.parametrize("target", [standard, topic, fifo, fifo_topic], ids=repr)
async def test_both_publishers_batch_and_return_the_ids(server, target):
    messages = [Paid(order=str(n)) for n in range(25)]
    with Publisher() as publisher:
        ids = publisher.publish_many(target, iter(messages))
    async with AsyncPublisher() as publisher:
        ids += await publisher.publish_many(target, messages, ids=[f"id-{n}" for n in range(25)])
        assert await publisher.publish_many(target, []) == []
    stored = server.peek("inbox.fifo" if target.fifo else "inbox")
    assert sorted(json.loads(m["MessageAttributes"]["msgflow"]["StringValue"])["id"] for m in stored) == sorted(ids)
    assert len(set(ids)) == 50
    assert server.stats()["requests"]["PublishBatch" if isinstance(target, Topic) else "SendMessageBatch"] == 6


@pytest.mark.parametrize("target", [fifo, fifo_topic], ids=repr)
async def test_a_failed_entry_is_sent_again_and_nothing_of_its_key_gets_ahead(server, target):
    server.faults({"mode": "entry", "rate": 0.2, "times": 12}, seed=3)
    async with AsyncPublisher() as publisher:
        await publisher.publish_many(target, [Paid(order=key, n=n) for n in range(10) for key in "abcdefghijkl"])
    for key in "abcdefghijkl":
        assert [body["n"] for body in bodies(server, "inbox.fifo") if body["order"] == key] == list(range(10))


def test_publish_error_says_which_were_sent(server):
    server.faults({"mode": "entry", "times": 5})
    with Publisher() as publisher, pytest.raises(PublishError, match="InternalError") as caught:
        publisher.publish_many(fifo, [Paid(order="a", n=1), Paid(order="a", n=2)], ids=["1", "2"])
    assert (caught.value.sent, caught.value.unsent, server.peek("inbox.fifo")) == ([], ["1", "2"], [])


def test_fifo_deduplicates_by_type_and_id_and_never_by_body(server):
    class Other(Paid):
        pass

    with Publisher() as publisher:
        publisher.publish_many(fifo, [Paid(order="body")] * 2)
        publisher.publish_many(fifo, [Paid(order="id")] * 2, ids=["x", "x"])
        publisher.publish_many(fifo, [Paid(order="types"), Other(order="types")], ids=["y", "y"])
    assert [body["order"] for body in bodies(server, "inbox.fifo")] == ["body", "body", "id", "types", "types"]


@pytest.mark.parametrize(("target", "limit"), [(standard, 1_048_576), (topic, 262_144)], ids=repr)
def test_a_batch_is_split_when_bodies_fit_but_attributes_do_not(server, target, limit):
    with Publisher() as publisher:
        publisher.publish_many(target, [Blob(text="x" * (limit // 10 - 20))] * 10)
    assert len(server.peek("inbox")) == 10


@pytest.mark.parametrize(
    ("target", "message", "options", "remedy"),
    [
        (fifo, Ping(), {}, "Mark a field with Key"),
        (fifo, Paid(order="a"), {"delay": 1}, "Drop the delay"),
        (topic, Ping(), {"delay": 1}, "Drop the delay"),
        (standard, Ping(), {"delay": 901}, "at most 900"),
        (standard, Ping(), {"delay": -1}, "not a duration"),
        (standard, Ping(), {"id": ""}, "an id must be"),
        (standard, Ping(), {"id": "\ud800"}, "surrogate"),
        (standard, Ping(), {"attributes": {"type": "x"}}, "another name"),
        (standard, Ping(), {"attributes": {"AWS.x": "x"}}, "cannot name an attribute"),
        (standard, Ping(), {"attributes": {"a": ""}}, "not empty"),
        (standard, Ping(), {"attributes": {"a": "\x01"}}, "control characters"),
        (standard, Ping(), {"attributes": dict.fromkeys("abcdefghi", "x")}, "room for 8"),
        (standard, Blob.model_construct(text="\ud800"), {}, "Correct the field"),
        (standard, Blob(text="é" * 600_000), {}, "payload_bucket"),
        (topic, Blob(text="x" * 262_144), {}, "payload_bucket"),
        (standard, {"n": 1}, {}, "Message subclass"),
        ("inbox", Ping(), {}, "Pass a Topic"),
        (Queue("absent"), Ping(), {}, "'absent' does not exist"),
        (Topic("absent"), Ping(), {}, "'absent' does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_aws_would_refuse_is_refused_with_a_remedy_before_anything_is_sent(aws, target, message, options, remedy):
    aws.client("sqs").create_queue(QueueName="inbox")
    aws.client("sns").create_topic(Name="news")
    with Publisher() as publisher, pytest.raises(PublishError, match=remedy):
        publisher.publish(target, message, **options)
    assert not aws.calls["sqs:SendMessageBatch"] + aws.calls["sns:PublishBatch"]


def test_one_bad_message_stops_the_whole_batch_before_it_is_sent(server):
    with Publisher() as publisher, pytest.raises(PublishError) as caught:
        publisher.publish_many(fifo, [Paid(order="a"), Ping()], ids=["1", "2"])
    assert (caught.value.unsent, server.peek("inbox.fifo")) == (["1", "2"], [])


def test_a_queue_can_be_named_by_url_or_arn_and_can_delay(server):
    with Publisher() as publisher:
        publisher.publish(Queue(f"{server.url}/123456789012/inbox"), Ping(n=1), delay=30)
        publisher.publish(Queue("arn:aws:sqs:us-east-1:123456789012:inbox"), Ping(n=2))
        publisher.publish(Topic("arn:aws:sns:us-east-1:123456789012:news"), Ping(n=3))
    assert bodies(server, "inbox") == [{"n": 1}, {"n": 2}, {"n": 3}]
    assert server.stats()["delays"] == [30]


def sending(before_each_batch):
    def hook(**_):
        before_each_batch()

    session = boto3.Session()
    session.events.register("before-call.sqs.SendMessageBatch", hook)
    return Publisher(session=session)


@pytest.mark.parametrize(("target", "at_once"), [(standard, 10), (fifo, 3)], ids=repr)
def test_the_blocking_publisher_sends_side_by_side_and_each_key_in_order(server, target, at_once):
    with sending(threading.Barrier(at_once, timeout=30).wait) as publisher:
        publisher.publish_many(target, [Paid(order=str(key), n=n) for n in range(10) for key in range(30)])
    stored = bodies(server, target.name)
    for key in range(30):
        assert [body["n"] for body in stored if body["order"] == str(key)] == list(range(10))


@pytest.mark.parametrize("late", ["atexit.register(send)", "pool.submit(lambda: exiting.wait() and send())"])
def test_publish_many_works_while_python_exits(server, late):
    script = f"""if True:
        import atexit, concurrent.futures, threading
        pool, exiting = concurrent.futures.ThreadPoolExecutor(), threading.Event()
        from msgflow import Publisher, Queue
        from tests.support.orders import Ping
        publisher = Publisher()
        publisher.publish(Queue("inbox"), Ping())
        send = lambda: publisher.publish_many(Queue("inbox"), [Ping()] * 30)
        {late}
        exiting.set()
    """
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    assert len(server.peek("inbox")) == 31


def test_ctrl_c_ends_publish_many_after_the_batches_under_way(server):
    interrupted = threading.Event()
    both = threading.Barrier(2, lambda: interrupted.is_set() or signal.pthread_kill(main, signal.SIGINT), timeout=30)
    main = threading.get_ident()
    with sending(lambda: (both.wait(), interrupted.wait(30))) as publisher:
        with pytest.raises(KeyboardInterrupt):
            publisher.publish_many(standard, [Paid(order=str(key)) for _ in range(50) for key in range(2)])
        interrupted.set()
        for thread in threading.enumerate():
            if thread.name.startswith("msgflow-send"):
                thread.join()
    assert len(server.peek("inbox")) <= 20


def test_in_a_sandbox_messages_without_a_key_arrive_in_their_order():
    messages = [Ping(n=n) for n in range(60)]
    app = App("app", publishes=[topic])

    @app.handler(standard)
    def ignore(event: Ping):
        pass

    with Sandbox(app) as aws, Publisher() as publisher:
        publisher.publish_many(topic, messages)
        aws.drain(timeout=math.inf)
        assert aws.published(topic) == messages
