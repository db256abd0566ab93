import asyncio
import os
import subprocess
import sys

import boto3
import pytest

from msgflow import App, Context, MsgflowError, Queue, Retry, SqlStore, State, Topic
from msgflow.testing import Sandbox
from tests.support.orders import History, Paid, Ping

inbox = Queue("inbox")


async def test_it_works_from_an_async_test_and_never_touches_the_configured_store(tmp_path):
    app = App("app", store=SqlStore(f"sqlite:///{tmp_path}/real.db"))

    @app.handler(inbox)
    async def keep(event: Paid, history: State[History]):
        history.value = History(seen=[event.n])

    with Sandbox(app) as aws:
        aws.publish(inbox, Paid(order="a", n=7))
        aws.drain()
        assert await app.aload(History, "order", "a") == History(seen=[7])
    assert os.listdir(tmp_path) == []


def test_a_handlers_own_clients_reach_the_sandbox_and_the_environment_comes_back():
    app, before = App("app"), dict(os.environ)

    @app.handler(inbox)
    def upload(event: Ping):
        boto3.client("s3").put_object(Bucket="files", Key="k", Body=b"v")

    with Sandbox(app) as aws:
        aws.client("s3").create_bucket(Bucket="files")
        aws.publish(inbox, Ping())
        aws.drain()
        assert aws.client("s3").get_object(Bucket="files", Key="k")["Body"].read() == b"v"
    assert dict(os.environ) == before


def test_resources_of_a_real_account_are_played_by_local_ones():
    topic = Topic("arn:aws:sns:eu-west-1:444455556666:orders")
    queue = Queue("https://sqs.eu-west-1.amazonaws.com/444455556666/inbox", subscribe=[topic])
    app, seen = App("app"), []

    @app.handler(queue)
    def note(event: Ping):
        seen.append(event)

    with Sandbox(app) as aws:
        aws.publish(topic, Ping())
        aws.drain()
    assert seen == [Ping()]


def test_a_dead_letter_shows_the_handlers_own_traceback():
    app = App("app", retry=Retry(delay=3600, max_delay=3600, via="visibility"))

    @app.handler(inbox)
    def divide(event: Ping):
        return 1 / event.n

    with Sandbox(app) as aws:
        aws.publish(inbox, Ping())
        aws.drain()
        assert "return 1 / event.n" in repr(aws.dead_letters(inbox))


def test_drain_gives_up_on_an_endless_flow_and_says_what_keeps_running():
    app = App("app")

    @app.handler(inbox)
    def echo(event: Ping, ctx: Context):
        ctx.publish(inbox, event)

    with Sandbox(app) as aws:
        aws.publish(inbox, Ping())
        with pytest.raises(AssertionError, match=r"endless. inbox has handled \d+ \(Ping\)"):
            aws.drain(limit=5)


def test_drain_gives_up_on_a_handler_that_hangs():
    app = App("app")

    @app.handler(inbox)
    async def hang(event: Paid):
        await asyncio.Event().wait()

    with Sandbox(app) as aws:
        aws.publish(inbox, Paid(order="a"))
        with pytest.raises(AssertionError, match="nothing finished"):
            aws.drain(timeout=0.2)


def test_publishing_to_an_undeclared_topic_names_it():
    app = App("app")

    @app.handler(inbox)
    def forward(event: Ping, ctx: Context):
        ctx.publish(Topic("undeclared"), event)

    with Sandbox(app) as aws:
        aws.publish(inbox, Ping())
        with pytest.raises(AssertionError, match="'undeclared' does not exist"):
            aws.drain()
    with pytest.raises(MsgflowError, match="not running"):
        aws.drain()


def test_a_profile_that_does_not_exist_is_ignored():
    script = "from msgflow import App; from msgflow.testing import Sandbox\nwith Sandbox(App('app')): print('ran')"
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"AWS_PROFILE": "absent"})
    assert output == b"ran\n"
