"""`msgflow outbox`, and what `status` says of unsent messages."""

import re
import sys
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated

import pytest

from msgflow import App, DynamoStore, Key, Message, Queue
from msgflow.app import spec_of
from msgflow.core.store import Write
from msgflow.ops.outbox import discard_unreadable, list_unreadable
from msgflow.schedule.entries import Entries
from msgflow.schedule.timer_entries import TimerEntries
from tests.cli.support import Queues, msgflow, objects
from tests.cli.test_operations_doc import run_commands
from tests.support.stores import store_of_kind


class Placed(Message):
    order: Annotated[str, Key("order")]


work = Queue("work.fifo")


@pytest.fixture(params=["sqlite", "dynamo"])
def app(request, aws, tmp_path, monkeypatch):
    """It is shop:app, and has no handlers. The queue that the tests publish to does not exist."""
    for store in store_of_kind(request, tmp_path):
        module = type(sys)("shop")
        module.app = App("shop", store=store)
        monkeypatch.setitem(sys.modules, "shop", module)
        yield module.app


def publish(app, *ids, order="o-3"):
    with app.outbox() as outbox:
        for id in ids:
            outbox.publish(work, Placed(order=order), id=id)


def listed():
    return objects(msgflow("outbox", "list", "shop:app", "--json"))


def test_before_anything_has_used_the_store_nothing_is_unsent(app):
    [row] = objects(msgflow("status", "shop:app", "--json"))
    assert (row["queue"], row["app"], row["unsent"], row["unsent_age"]) == (None, "shop", 0, None)
    assert msgflow("outbox", "list", "shop:app").stdout == "Nothing is unsent.\n"


def test_status_counts_unsent_messages_in_the_rows_that_the_app_has(app, aws, monkeypatch):
    before = time.time()
    with monkeypatch.context() as patch:
        patch.setattr("msgflow.schedule.outbox.time", type("Earlier", (), {"time": lambda: before - 600}))
        publish(app, "old")
    publish(app, "new")
    assert re.search(r"\(shop\) .* 2 +6\d\d s", msgflow("status", "shop:app").stdout)

    @app.handler(Queue("inbox"))
    def handle(event: Placed): ...

    Queues(aws, "inbox")
    row, bare = objects(msgflow("status", "shop:app", "inbox", "--json"))
    assert (row["queue"], row["unsent"], bare["unsent"]) == ("inbox", 2, None)
    assert 600 <= row["unsent_age"] <= time.time() - before + 601
    monkeypatch.setattr("msgflow.ops.status.MOST_UNSENT", 1)
    assert " 1+ " in msgflow("status", "shop:app").stdout


def test_the_runbook_shows_why_a_message_stays_and_lets_its_key_go_on(app, aws):
    publish(app, "placed-o-3", "later")
    app.lambda_handler({})
    first, second = listed()
    assert [first[name] for name in ("id", "type", "key", "target")] == ["placed-o-3", "Placed", "order:o-3", work.name]
    assert datetime.fromisoformat(first["due"]).timestamp() <= time.time()
    assert work.name in first["error"] and second["error"] == first["error"]

    assert objects(msgflow("status", "shop:app", "--json"))[0]["unsent_error"] == first["error"]

    status, table, discarded = run_commands("A message that stays unsent")
    assert f"shop cannot send a message. {first['error']}" in status
    assert first["error"] in table and discarded == "Discarded 1 message.\n"
    queues = Queues(aws, work.name)
    app.lambda_handler({})
    assert (queues.ids(), listed()) == (["later"], [])


def test_discard_changes_nothing_without_a_yes_or_for_an_unknown_id(app):
    publish(app, "a")
    assert "--yes" in msgflow("outbox", "discard", "shop:app", "a", code=2).stderr
    assert "msgflow outbox list shop:app" in msgflow("outbox", "discard", "shop:app", "b", "--yes", code=1).stderr
    assert len(listed()) == 1
    assert objects(msgflow("outbox", "discard", "shop:app", "a", "--yes", "--json")) == [{"id": "a", "discarded": 1}]
    assert listed() == []


def test_a_key_is_shown_as_text(app):
    publish(app, "a", order="[red]\x1b[2J")
    table = msgflow("outbox", "list", "shop:app").stdout
    assert r"[red]\x1b[2J" in table and "\x1b" not in table


@pytest.mark.parametrize(
    "command", [("list", "examples.shop.apps:email"), ("discard", "examples.shop.apps:email", "a")]
)
def test_an_app_without_a_store_is_told_that_it_has_no_outbox(command):
    assert "has no store" in msgflow("outbox", *command, code=1).stderr


def test_timers_are_listed_and_counted_apart_from_what_is_unsent(app):
    with app.outbox() as outbox:
        outbox.publish(work, Placed(order="o-3"), id="overdue", at=datetime(2100, 1, 1, tzinfo=UTC), timer="pay:o-3")
    [timer] = listed()
    assert (timer["timer"], timer["due"][:16]) == ("pay:o-3", "2100-01-01T00:00")
    assert "pay:o-3" in msgflow("outbox", "list", "shop:app").stdout
    assert "overdue" in msgflow("inspect", "shop:app", "order:o-3").stdout
    [row] = objects(msgflow("status", "shop:app", "--json"))
    assert (row["timers"], row["more_timers"], row["unsent"]) == (1, False, 0)
    assert "Timers" in msgflow("status", "shop:app").stdout


def rewrite(app, record, data):
    spec_of(app).store.commit([Write(record.address, record, replace(record, revision=str(len(data)), data=data))])


def damage(app, id, kind=Entries, data="{"):
    """Overwrites the entry of that message, and returns the record as it was."""
    entries = kind("shop", spec_of(app).store)
    [record] = [record for part in entries.partitions for record in entries.unsent(part) if f'"{id}"' in record.data]
    rewrite(app, record, data)
    return record


def test_a_damaged_message_or_timer_is_listed_and_discarded_and_its_key_goes_on(app, aws):
    publish(app, "damaged", "later")
    with app.outbox() as outbox:
        outbox.publish(work, Placed(order="o-3"), id="overdue", delay=3600, timer="pay:o-3")
    damage(app, "damaged")
    damage(app, "overdue", TimerEntries)

    later, *damaged = listed()
    assert [entry.keys() for entry in damaged] == [later.keys()] * 2
    assert "--yes" in msgflow("outbox", "discard", "shop:app", damaged[0]["id"], code=2).stderr
    for entry in damaged:
        assert f"{entry['id']} cannot be read" in entry["error"]
        assert entry["error"] in msgflow("outbox", "list", "shop:app").stdout
        assert msgflow("outbox", "discard", "shop:app", entry["id"], "--yes").stdout == "Discarded 1 message.\n"

    queues = Queues(aws, work.name)
    publish(app, "last")
    app.lambda_handler({})
    assert (queues.ids(), listed()) == (["later", "last"], [])


def test_discarding_a_damaged_message_lets_nothing_overtake_an_earlier_one(app, aws):
    publish(app, "first", "damaged")
    id = " ".join(damage(app, "damaged").address)
    if isinstance(spec_of(app).store, DynamoStore):
        assert "'first' is unsent" in msgflow("outbox", "discard", "shop:app", id, "--yes", code=1).stderr
    queues = Queues(aws, work.name)
    publish(app, "last")
    app.lambda_handler({})
    msgflow("outbox", "discard", "shop:app", id, "--yes")
    app.lambda_handler({})
    assert (queues.ids(), listed()) == (["first", "last"], [])


def test_a_record_that_was_mended_meanwhile_or_is_of_a_later_release_is_not_discarded(app):
    publish(app, "a")
    whole = damage(app, "a")
    [seen] = list_unreadable(spec_of(app))
    rewrite(app, seen.record, whole.data)
    assert not discard_unreadable(spec_of(app), seen)
    assert [message["id"] for message in listed()] == ["a"]

    damage(app, "a", data='{"v":2}')
    assert "newer msgflow" in msgflow("outbox", "discard", "shop:app", seen.id, "--yes", code=1).stderr
