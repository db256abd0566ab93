"""dlq import."""

import json
from pathlib import Path

import pytest

from tests.cli.support import Queues, msgflow, objects, text

both_kinds = pytest.mark.parametrize("name", ["work", "work.fifo"])
SAMPLES = Path(__file__).parent / "samples"
RELEASED = [sample["export"] for sample in json.loads((SAMPLES / "export-v1.json").read_text())]


def export(name):
    return msgflow("dlq", "export", name).stdout


def import_(name, data, code=0):
    return msgflow("dlq", "import", name, "-", "--yes", "--json", input=data, code=code)


def counts(result):
    [report] = objects(result)
    return report["imported"], report["present"]


def as_lines(letters):
    return "".join(json.dumps(letter) + "\n" for letter in letters)


def listed(name):
    dlq = name.replace("work", "work-dlq")
    return sorted(objects(msgflow("dlq", "list", dlq, "--json")), key=lambda letter: letter["id"])


@both_kinds
def test_what_was_exported_and_discarded_comes_back_as_it_was_and_only_once(referee, name):
    queues = Queues(referee, name)
    checksum = {"sum": {"DataType": "Binary.crc", "BinaryValue": b"\0\xff"}}
    queues.bury(*(queues.letter(id, key="order:o-3", attributes=checksum, traceback="line 7") for id in "cab"))
    before, data = referee.peek(queues.dlq), export(name)
    assert counts(import_(name, data)) == (0, 3)
    for _ in range(2):  # FIFO must not take the second round for a repeat of the first.
        msgflow("dlq", "discard", name, "--yes")
        assert counts(import_(name, data + data)) == (3, 0)
        assert counts(import_(name, data)) == (0, 3)
    after = referee.peek(queues.dlq)
    assert [(m["Body"], m["MessageAttributes"]) for m in after] == [(m["Body"], m["MessageAttributes"]) for m in before]


@both_kinds
def test_an_export_of_the_first_release_keeps_its_ids_causes_times_and_sources(referee, name):
    Queues(referee, name)
    first = import_(name, as_lines(RELEASED))
    assert counts(first) == (2, 0) and "Some came from legacy, warehouse.fifo" in first.stderr
    assert "Warning  the file has dead letters of legacy, warehouse.fifo" in first.stderr
    assert counts(import_(name, as_lines(RELEASED))) == (0, 2)
    fields = ("id", "type", "reason", "error", "failed_at", "source", "body", "attributes")
    assert [[got[f] for f in fields] for got in listed(name)] == [[want[f] for f in fields] for want in RELEASED]


def test_an_export_of_events_and_kafka_records_comes_back_as_sqs_had_them(referee):
    queues, samples = Queues(referee, "work"), json.loads((SAMPLES / "export-v1-events.json").read_text())
    assert counts(import_("work", as_lines(sample["export"] for sample in samples))) == (len(samples), 0)
    assert {letter["Body"]: letter["MessageAttributes"] for letter in referee.peek(queues.dlq)} == {
        sample["message"]["Body"]: sample["message"]["MessageAttributes"] for sample in samples
    }


def test_equal_messages_with_no_room_for_an_id_are_counted(referee):
    queues = Queues(referee)
    queues.bury(*[{"MessageBody": "{}", "MessageAttributes": {f"a{n}": text("x") for n in range(10)}}] * 3)
    data = export("work")
    msgflow("dlq", "discard", "work", "--limit", "2", "--yes")
    assert (counts(import_("work", data)), len(referee.peek(queues.dlq))) == ((2, 1), 3)


def test_a_body_that_was_edited_in_the_file_is_imported_also_inside_an_envelope(referee):
    Queues(referee)
    import_("work", as_lines(letter | {"body": "mended"} for letter in RELEASED))
    assert [(letter["id"], letter["body"]) for letter in listed("work")] == [("pay-81", "mended"), ("sns-1", "mended")]


@pytest.mark.parametrize(
    "data",
    [
        as_lines(RELEASED).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        as_lines(RELEASED).encode("utf-16"),
        json.dumps(RELEASED, indent=2, ensure_ascii=False).encode(),
    ],
    ids=["windows", "powershell", "array"],
)
def test_a_file_gives_the_same_letters_however_it_was_saved(referee, data):
    Queues(referee)
    import_("work", data)
    assert [letter["body"] for letter in listed("work")] == ['{"cents": 250}', "héllo"]


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"v": 2}, "Upgrade msgflow"),
        ({"v": "one"}, "`msgflow dlq export` wrote"),
        ({"sqs": None}, "`msgflow dlq export` wrote"),
        ({"failed_at": "03/01/2026"}, "failed_at"),
        ({"body": ""}, "is empty"),
        ({"body": "\0"}, "control character"),
        ({"body": "x" * 1_048_576}, "Raise its limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_before_anything_is_sent(referee, change, says):
    queues = Queues(referee)
    error = import_("work", as_lines([RELEASED[1], RELEASED[0] | change]), code=1).stderr
    assert says in error and "line 2" in error.lower()
    assert referee.peek(queues.dlq) == []


def test_a_fifo_key_that_is_too_long_to_see_is_not_doubled(referee):
    queues = Queues(referee, "work.fifo")
    letters = [RELEASED[0] | {"sqs": RELEASED[0]["sqs"] | {"id": str(n)}, "body": str(n)} for n in range(12)]
    assert counts(import_("work.fifo", as_lines(letters))) == (12, 0)
    assert "Left out 2 dead letters of order:o-3" in import_("work.fifo", as_lines(letters), code=3).stderr
    assert [message["Body"] for message in referee.peek(queues.dlq)] == [str(n) for n in range(12)]


def test_lines_that_aws_does_not_take_are_named_and_the_next_run_adds_them(referee):
    Queues(referee)
    referee.faults({"mode": "denied", "action": "Send"})
    assert objects(import_("work", as_lines(RELEASED), code=1))[0]["failed"] == [1, 2]
    referee.faults()
    assert counts(import_("work", as_lines(RELEASED))) == (2, 0)


def test_a_live_queue_is_not_filled(aws):
    aws.client("sqs").create_queue(QueueName="live")
    assert "not a dead-letter queue" in import_("live", as_lines(RELEASED), code=1).stderr
    assert aws.peek("live") == []


def test_the_export_of_an_empty_queue_imports_nothing_and_says_that_it_is_empty(referee):
    Queues(referee)
    result = import_("work", export("work"))
    assert counts(result) == (0, 0) and "The file is empty" in result.stderr
