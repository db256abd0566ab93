"""A lasting error of one message, or of one permission, is counted or named, and other messages flow."""

import json
import threading
from unittest import mock

import pytest
from botocore.exceptions import ClientError
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from msgflow import App, Context, Message, Publisher, Queue, Retry, SqlStore, Topic
from msgflow.aws.clients import AsyncAws
from msgflow.aws.errors import explain
from msgflow.pipeline import outages
from msgflow.stores.memory import MemoryStore
from msgflow.testing import Sandbox, explore
from tests.support.orders import Paid, Ping, url_of

inbox, small, out = Queue("inbox"), Queue("small"), Topic("out")


class Blob(Message):
    text: str


@pytest.fixture
def deny(monkeypatch):
    """Makes AWS answer the worker's calls of one action with an error, if their parameters hold some text."""
    rules, call = [], AsyncAws.call

    async def denying(self, service, action, params, region=None):
        for actions, subject, code, status in rules:
            if action in actions and subject in str(params):
                reply = {"Error": {"Code": code, "Message": "No"}, "ResponseMetadata": {"HTTPStatusCode": status}}
                raise explain(ClientError(reply, action), service, action, params)
        return await call(self, service, action, params, region)

    monkeypatch.setattr(AsyncAws, "call", denying)
    return lambda actions, subject, code="AccessDenied", status=403: rules.append((actions, subject, code, status))


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("SELECT pg_terminate_backend(pg_backend_pid())", "terminating connection"),
        ("DO $$ BEGIN RAISE 'always' USING ERRCODE = '40001'; END $$", "always"),
        ("SET TRANSACTION READ ONLY; CREATE TABLE t (n int)", "read-only"),
    ],
)
def test_a_handler_that_always_breaks_its_transaction_gets_a_few_free_reruns_then_attempts(
    postgres_url, statement, words
):
    store, attempts, done = SqlStore(postgres_url), [], []
    app = App("app", store=store, retry=Retry(2))

    @app.handler(inbox)
    def handle(event: Ping, session: Session, ctx: Context):
        if event.n:
            attempts.append(ctx.attempt)
            session.execute(text(statement))
        done.append(event.n)

    with Sandbox(app, store=store) as aws:
        aws.publish(inbox, Ping(n=0))
        aws.drain()
        aws.publish(inbox, Ping(n=1))
        aws.drain(timeout=10)
        [dead] = aws.dead_letters(inbox)
    assert (attempts, done) == ([1] * 6 + [2] * 6, [0])
    assert (dead.reason, words in dead.error) == ("exhausted", True)


def test_a_full_disk_dead_letters_nothing_although_claims_still_fit(postgres_url):
    store, attempts = SqlStore(postgres_url), []
    app = App("app", store=store, retry=Retry(1))

    @app.handler(inbox)
    def handle(event: Ping, session: Session, ctx: Context):
        attempts.append(ctx.attempt)
        if len(attempts) < 4:
            session.execute(text("DO $$ BEGIN RAISE SQLSTATE '53100'; END $$"))

    with Sandbox(app, store=store) as aws, mock.patch.object(outages, "FREE_RERUNS", 0):
        aws.publish(inbox, Ping())
        aws.drain()
        assert (attempts, aws.dead_letters(inbox)) == ([1] * 4, [])


def test_handlers_that_lose_to_each_other_on_one_row_spend_no_attempts(postgres_url):
    engine = create_engine(postgres_url.replace("://", "+psycopg://"), isolation_level="REPEATABLE READ")
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE total AS SELECT 0 AS n"))
    app = App("app", store=(store := SqlStore(engine)), retry=Retry(1))

    @app.handler(inbox)
    def add(event: Ping, session: Session):
        session.execute(text("UPDATE total SET n = n + 1"))

    with Sandbox(app, store=store) as aws, Publisher() as publisher:
        publisher.publish_many(inbox, [Ping()] * 40)
        aws.drain()
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT n FROM total")) == 40


def test_the_databases_idle_limit_frees_the_rows_of_a_handler_that_hangs(postgres_url):
    options = {"options": "-c idle_in_transaction_session_timeout=1s"}
    engine = create_engine(postgres_url.replace("://", "+psycopg://"), connect_args=options)
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE total AS SELECT 0 AS n"))
    app, other_is_done = App("app", store=(store := SqlStore(engine)), retry=Retry(1)), threading.Event()

    @app.handler(inbox, timeout=0.3)
    def hang(event: Ping, session: Session):
        session.execute(text("UPDATE total SET n = n + 100"))
        with Publisher() as publisher:
            publisher.publish(inbox, Paid(order="other"))
        other_is_done.wait(60)

    @app.handler(inbox)
    def add(event: Paid, session: Session):
        session.execute(text("UPDATE total SET n = n + 1"))
        other_is_done.set()

    with Sandbox(app, store=store) as aws:
        aws.publish(inbox, Ping())
        aws.drain(timeout=20)
        [dead] = aws.dead_letters(inbox)
    with engine.connect() as connection:
        assert (connection.scalar(text("SELECT n FROM total")), "timed out" in dead.error) == (1, True)


def forwarding(target, **options):
    app, runs = App("app", retry=Retry(2), **options), []

    @app.handler(inbox)
    def forward(event: Paid, ctx: Context):
        runs.append((event.order, ctx.attempt))
        if event.n:
            ctx.publish(target, Blob(text="x" * event.n))

    return app, runs


def shrink(aws, deny):
    aws.client("sqs").set_queue_attributes(QueueUrl=url_of(aws, "small"), Attributes={"MaximumMessageSize": "262144"})
    deny(["get_queue_attributes"], "small")


def test_without_a_store_a_message_that_its_target_refuses_makes_a_dead_letter(deny):
    app, _ = forwarding(small, publishes=[small])
    with Sandbox(app) as aws:
        shrink(aws, deny)
        aws.publish(inbox, Paid(order="big", n=300_000))
        aws.publish(inbox, Paid(order="fine", n=1))
        aws.drain(timeout=5)
        [dead] = aws.dead_letters(inbox)
        assert aws.published(small) == [Blob(text="x")]
    assert (dead.key, "262144" in dead.error) == ("order:big", True)


def test_after_a_commit_a_message_that_its_target_refuses_is_kept_and_named(deny):
    app, runs = forwarding(small, publishes=[small], store=MemoryStore())
    with Sandbox(app) as aws:
        shrink(aws, deny)
        aws.publish(inbox, Paid(order="big", n=300_000), id="m-1")
        aws.publish(inbox, Paid(order="fine", n=1))
        with pytest.raises(AssertionError, match=r"message m-1 cannot go on.*262144"):
            aws.drain(timeout=5)
        assert (aws.published(small), aws.dead_letters(inbox)) == ([Blob(text="x")], [])
        attributes = {"MaximumMessageSize": "1048576"}
        aws.client("sqs").set_queue_attributes(QueueUrl=url_of(aws, "small"), Attributes=attributes)
        aws.drain()
        assert len(aws.published(small)) == 2
    assert sorted(runs) == [("big", 1), ("fine", 1)]


@pytest.mark.parametrize("store", [None, MemoryStore()], ids=["no store", "store"])
def test_a_missing_topic_is_named_and_its_messages_back_off(store, caplog):
    app, runs = forwarding(out, store=store)
    with Sandbox(app) as aws:
        aws.publish(inbox, Paid(order="a", n=1))
        aws.publish(inbox, Paid(order="b"))
        with pytest.warns(UserWarning, match="IAM"), pytest.raises(AssertionError, match="'out' does not exist"):
            aws.drain(timeout=5)
        assert aws.dead_letters(inbox) == []
    assert {attempt for _, attempt in runs} == {1} and ("b", 1) in runs
    assert "waits 2 s" in caplog.text and "waits 4 s" in caplog.text and "paused" not in caplog.text


def test_the_test_tools_warn_of_a_target_that_only_another_app_declares():
    (app, _), other = forwarding(out), App("other", publishes=[out])
    words = "topic 'out' is not in the publishes= of the app 'app'.*IAM"
    with Sandbox(app, other) as aws, pytest.warns(UserWarning, match=words):  # noqa: PT031
        aws.publish(inbox, Paid(order="a", n=1))
        aws.drain()
    with pytest.warns(UserWarning, match=words):
        explore([app, other], [(inbox, Paid(order="a", n=1))], lambda aws: None)


def reading_s3(queue=inbox):
    app, seen = App("app", payload_bucket="payloads", retry=Retry(2)), []

    @app.handler(queue)
    def read(event: Ping):
        seen.append(event.n)

    return app, seen


def publish_in_s3(aws, key, n, **options):
    aws.client("s3").put_object(Bucket="payloads", Key=key, Body=json.dumps({"n": n}), **options)
    where = {"s3BucketName": "payloads", "s3Key": key}
    aws.publish(inbox, json.dumps(["software.amazon.payloadoffloading.PayloadS3Pointer", where]))


@pytest.mark.parametrize("why", ["archived", "denied"])
@pytest.mark.slow
def test_a_body_that_can_never_be_read_makes_a_dead_letter_that_names_the_object(deny, why):
    app, seen = reading_s3()
    if why != "archived":
        deny(["get_object"], "bad")
    with Sandbox(app) as aws:
        publish_in_s3(aws, "bad", 1, StorageClass="GLACIER" if why == "archived" else "STANDARD")
        publish_in_s3(aws, "good", 2)
        aws.drain(timeout=5)
        [dead] = aws.dead_letters(inbox)
    assert (seen, "s3://payloads/bad" in dead.error, dead.attempts) == ([2], True, 0)


@pytest.mark.slow
def test_a_body_that_s3_always_fails_on_while_it_gives_others_spends_attempts(deny):
    app, seen = reading_s3(Queue("inbox", concurrency=1))
    deny(["get_object"], "bad", "InternalError", 500)
    with Sandbox(app) as aws:
        publish_in_s3(aws, "good", 2)
        publish_in_s3(aws, "bad", 1)
        aws.drain(timeout=5)
        [dead] = aws.dead_letters(inbox)
    assert (seen, "s3://payloads/bad" in dead.error, dead.attempts) == ([2], True, 2)


def test_a_key_that_decrypts_no_body_is_named_and_dead_letters_nothing(deny):
    app, _ = reading_s3()
    deny(["get_object"], "encrypted", "KMS.DisabledException", 400)
    with Sandbox(app) as aws:
        publish_in_s3(aws, "encrypted", 1)
        with pytest.raises(AssertionError, match=r"cannot go on.*KMS"):
            aws.drain(timeout=5)
        assert aws.dead_letters(inbox) == []


@pytest.mark.slow
def test_a_bucket_that_nobody_may_read_is_named_and_dead_letters_nothing(deny):
    app, seen = reading_s3()
    deny(["get_object"], "payloads")
    with Sandbox(app) as aws:
        publish_in_s3(aws, "any", 1)
        aws.publish(inbox, Ping(n=2))
        with pytest.raises(AssertionError, match=r"cannot go on.*Allow s3:GetObject"):
            aws.drain(timeout=5)
        assert (seen, aws.dead_letters(inbox)) == ([2], [])
