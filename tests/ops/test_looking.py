"""dlq list, summary and export."""

import base64
import json
import random
import signal
import string
import time
import uuid
from pathlib import Path

import pytest

from msgflow.aws.clients import BlockingAws
from msgflow.ops.dlq import receipts, scan
from msgflow.ops.dlq.letters import DlqMessage, Filter, exported
from msgflow.ops.dlq.summary import summarize
from msgflow.ops.queues import Account
from tests.cli.support import Queues, msgflow, objects, started, text
from tests.support.waiting import eventually

SAMPLES = Path(__file__).parent / "samples"


def listed(*arguments, code=0):
    return sorted(line["id"] for line in objects(msgflow("dlq", "list", *arguments, "--json", code=code)))


@pytest.mark.parametrize("name", ["work", "work.fifo"])
def test_looking_sees_each_letter_once_and_changes_nothing(referee, name):
    queues = Queues(referee, name)
    # Groups of three do not fit a receive of ten evenly.
    queues.bury(*(queues.letter(f"m{n:02}", key=f"order:{n // 3}") for n in range(45)))
    before = [(m["MessageId"], m["Body"], m["MessageAttributes"]) for m in referee.peek(queues.dlq)]

    assert listed(name) == [f"m{n:02}" for n in range(45)]
    assert [cause["count"] for cause in objects(msgflow("dlq", "summary", queues.dlq_url, "--json"))] == [45]
    assert len(objects(msgflow("dlq", "export", queues.dlq_arn))) == 45
    assert "Would redrive 45" in msgflow("dlq", "redrive", queues.dlq, "--dry-run").stdout

    assert [(m["MessageId"], m["Body"], m["MessageAttributes"]) for m in referee.peek(queues.dlq)] == before
    assert (queues.in_flight(), queues.ids(), referee.stats()["refusals"]) == (0, [], {})


def test_a_listed_letter_has_its_cause_body_and_attributes(aws):
    queues = Queues(aws)
    attributes = {"tenant": text("acme"), "sum": {"DataType": "Binary", "BinaryValue": b"\0\xff"}}
    queues.bury(queues.letter("pay-81", key="order:o-3", failed_at=1_700_000_000.5, attributes=attributes))
    assert objects(msgflow("dlq", "list", "work", "--json")) == [
        {
            "id": "pay-81",
            "type": "Paid",
            "key": "order:o-3",
            "reason": "exhausted",
            "error": "KeyError: 'sku'",
            "attempts": 3,
            "failed_at": "2023-11-14T22:13:20.500Z",
            "source": "work",
            "body": '{"id": "pay-81"}',
            "attributes": {"tenant": "acme", "sum": "AP8="},
        }
    ]


def test_each_filter_picks_its_letters(referee):
    queues = Queues(referee)
    queues.bury(
        queues.letter("a", type="Shipped", failed_at=1_700_000_000.1234),
        queues.letter("b", key="order:7", error="Timeout after 3 s", failed_at=time.time() - 7200),
        queues.letter("c", key="order:7"),
    )
    assert listed("work", "--type", "Shipped") == ["a"]
    assert listed("work", "--key", "order:7", "--error", "Timeout") == ["b"]
    assert listed("work", "--id", "c") == ["c"]
    assert listed("work", "--since", "3h", "--until", "1h") == ["b"]
    assert listed("work", "--since", "2023-11-14T23:13:20.123+01:00", "--until", "2023-11-14T22:13:20.123") == ["a"]
    assert len(listed("work", "--limit", "2")) == 2
    assert queues.in_flight() == 0


def test_a_fifo_group_that_hides_more_is_named_and_the_exit_is_not_zero(referee):
    queues = Queues(referee, "work.fifo")
    queues.bury(
        *(queues.letter(f"a{n:02}", key="order:long") for n in range(13)), queues.letter("b", key="order:short")
    )
    result = msgflow("dlq", "list", "work.fifo", "--json", code=3)
    assert len(objects(result)) == 11
    assert "order:long" in result.stderr and "order:short" not in result.stderr and "About 3 messages" in result.stderr
    assert queues.in_flight() == 0


def test_a_fifo_group_of_exactly_ten_is_complete(referee):
    queues = Queues(referee, "work.fifo")
    queues.bury(*(queues.letter(f"a{n}", key="order:a") for n in range(10)))
    assert len(listed("work.fifo")) == 10


def test_letters_that_another_reader_hides_are_reported(referee):
    queues = Queues(referee)
    queues.bury(queues.letter("a"), queues.letter("b"))
    queues.sqs.receive_message(QueueUrl=queues.dlq_url)
    assert "About 1 message went unseen" in msgflow("dlq", "summary", "work", code=3).stderr


def test_what_is_kept_in_flight_is_renewed_while_the_reader_is_stuck(referee, monkeypatch):
    monkeypatch.setattr(receipts, "FIRST_LEASE", 3)
    queues = Queues(referee, "work.fifo")
    queues.bury(queues.letter("a"))
    account = Account(BlockingAws())
    with scan.Scan(account, account.dead_letter_queue("work.fifo"), Filter()) as reading:
        next(reading.look(lambda: None))
        eventually(lambda: referee.stats()["requests"].get("ChangeMessageVisibilityBatch"))
        referee.skip(100)
        assert queues.in_flight() == 1
    assert queues.in_flight() == 0


def test_a_letter_whose_lease_ran_out_is_not_shown_twice(referee):
    queues = Queues(referee)
    queues.bury(queues.letter("a"), queues.letter("b"))
    account, seen = Account(BlockingAws()), []
    with scan.Scan(account, account.dead_letter_queue("work"), Filter()) as reading:
        for dead in reading.look(lambda: None):
            seen.append(dead.id)
            referee.skip(1000)
    assert (seen, queues.in_flight()) == (["a", "b"], 0)


def test_a_pass_stops_short_of_the_in_flight_limit_and_says_so(referee, monkeypatch):
    monkeypatch.setattr(scan, "MAX_KEPT", 10)
    queues = Queues(referee)
    queues.bury(*(queues.letter(str(n)) for n in range(25)))
    assert "About 15 messages went unseen. SQS lets one pass" in msgflow("dlq", "summary", "work", code=3).stderr


@pytest.mark.parametrize("ending", ["closed pipe", signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_listing_hands_everything_back(referee, ending):
    queues = Queues(referee)
    queues.bury(*(queues.letter(str(n), body="x" * 10_000) for n in range(60)))  # More than a pipe holds.
    with started("dlq", "export", "work") as process:
        process.stdout.readline()
        if ending == "closed pipe":
            process.stdout.close()
        else:
            process.send_signal(ending)
            process.stdout.read()
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == (1 if ending == "closed pipe" else 130)
    assert queues.in_flight() == 0


@pytest.mark.parametrize("command", ["list", "summary"])
def test_escapes_and_markup_are_shown_as_text(referee, command):
    queues = Queues(referee)
    queues.bury(queues.letter("\x1b[2J", type="[/bold]", error="[red]no[/red] \x1b]0;x\x07 :smile:", body="a\rb\x9b2J"))
    with started("dlq", command, "work") as process:
        output = process.stdout.read()
    assert "[red]no[/red] \\x1b]0;x\\x07 :smile:" in output and "[/bold]" in output
    assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("file", ["export-v1.json", "export-v1-events.json"])
def test_an_export_line_keeps_its_frozen_format(file):
    for sample in json.loads((SAMPLES / file).read_text()):
        for value in sample["message"].get("MessageAttributes", {}).values():
            if "BinaryValue" in value:
                value["BinaryValue"] = bytes.fromhex(value["BinaryValue"])
        assert exported(DlqMessage.from_sqs(sample["message"], ())) == sample["export"]


def dead_letter(**failure):
    header = json.dumps({"v": 1, "id": "a", "failure": {"reason": "exhausted", **failure}})
    message = {"MessageId": "1", "Body": "{}", "MessageAttributes": {"msgflow": text(header)}}
    return DlqMessage.from_sqs(message | {"Attributes": {"SentTimestamp": "5000"}}, ())


def test_a_summary_joins_the_wordings_of_one_bug_and_keeps_two_bugs_apart():
    errors = [f"KeyError: 'sku-{n}' in order o-{n}" for n in range(50)] + ["HTTP 404"] * 3 + ["HTTP 500"] * 2
    causes = summarize(dead_letter(error=error, failed_at=100 + n) for n, error in enumerate(errors))
    assert [(c.error, c.count, c.first_seen, c.last_seen) for c in causes] == [
        ("KeyError: * in order *", 50, 100, 149),
        ("HTTP 404", 3, 150, 152),
        ("HTTP 500", 2, 153, 154),
    ]


@pytest.mark.parametrize("failed_at", [0, -1, 1e300])
def test_without_a_usable_failure_time_the_send_time_stands_in(failed_at):
    assert exported(dead_letter(failed_at=failed_at))["failed_at"] == "1970-01-01T00:00:05.000Z"


def some_letters(draw, alphabet=string.ascii_letters):
    return "".join(draw.choices(alphabet, k=draw.randint(6, 20)))


@pytest.mark.parametrize(
    "make_id",
    [
        lambda draw: uuid.UUID(int=draw.getrandbits(128)),
        lambda draw: f"{draw.getrandbits(24):06x}",
        lambda draw: f"cus_{some_letters(draw, string.ascii_letters + string.digits)}",
        lambda draw: f"{some_letters(draw)}@example.com",
        lambda draw: f"https://example.com/{some_letters(draw)}?page={draw.random()}",
        lambda draw: base64.b64encode(draw.randbytes(16)).decode(),
        some_letters,
    ],
    ids=["uuid", "hex", "prefixed", "email", "url", "base64", "letters"],
)
@pytest.mark.parametrize("wording", ["LookupError: no order {0} for user={1}.", "Failed: {0}" + " and so on" * 120])
def test_a_summary_shows_one_cause_as_one_row_whatever_its_ids_look_like(make_id, wording):
    draw = random.Random(1)
    errors = [wording.format(make_id(draw), make_id(draw)) for _ in range(100)] + ["LookupError: no stock"]
    assert [cause.count for cause in summarize(dead_letter(error=error) for error in errors)] == [100, 1]


def test_a_summary_joins_even_two_errors_that_differ_in_a_long_id_but_no_unrelated_ones():
    others = ["disk full", "bad price", "no stock", "card expired", "too late", "wrong size", "unknown country"]
    errors = [f"no order {uuid.UUID(int=n)}" for n in range(2)] + others
    causes = summarize(dead_letter(error=f"ValueError: {error}") for error in errors)
    assert [cause.error for cause in causes] == [f"ValueError: {error}" for error in ["no order *", *others]]


def test_a_summary_keeps_two_causes_apart_that_both_hold_ids():
    wordings = ["no order {}", "no user {}", "missing order={}", "missing user={}"]
    errors = [f"LookupError: {wording.format(n)}" for wording in wordings for n in range(20)]
    assert [cause.count for cause in summarize(dead_letter(error=error) for error in errors)] == [20] * 4


def test_a_reason_picks_its_dead_letters_and_a_mistyped_one_is_refused(referee):
    queues = Queues(referee)
    queues.bury(queues.letter("a", reason="invalid"), queues.letter("b", reason="rejected"))
    assert [dead["id"] for dead in objects(msgflow("dlq", "list", "work", "--reason", "invalid", "--json"))] == ["a"]
    assert "'rejected'" in msgflow("dlq", "list", "work", "--reason", "reject", code=2).stderr
