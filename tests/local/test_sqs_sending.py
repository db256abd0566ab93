import pytest

MIB = 1_048_576
INVALID = "InvalidParameterValue"


def text(*names, value="v"):
    return {"MessageAttributes": {name: {"DataType": "String", "StringValue": value} for name in names}}


def test_deduplication_outlives_deletion_for_five_minutes(aws, make_queue, bodies):
    queue = make_queue("q.fifo")
    queue.send("a")
    queue.delete(queue.receive()[0])
    aws.skip(280)
    queue.send("a")
    assert bodies(queue) == []
    aws.skip(21)
    queue.send("a")
    assert bodies(queue) == ["a"]


@pytest.mark.parametrize(("scope", "kept"), [("queue", 1), ("messageGroup", 2)])
def test_deduplication_follows_its_scope(make_queue, bodies, scope, kept):
    queue = make_queue("q.fifo", DeduplicationScope=scope)
    for group in "xyx":
        queue.send("a", group)
    assert bodies(queue) == ["a"] * kept


def test_sequence_numbers_increase(make_queue):
    queue = make_queue("q.fifo")
    numbers = [int(queue.send(body)["SequenceNumber"]) for body in "abcdefgh"]
    assert numbers == sorted(set(numbers))


def test_a_fifo_delay_of_zero_leaves_the_queues_delay(aws, make_queue):
    make_queue("q.fifo", DelaySeconds="60").send("a", DelaySeconds=0)
    assert 50 < aws.next_visible("q.fifo") <= 60


def test_the_size_limit_counts_bytes_with_attributes(make_queue, refused):
    queue, body = make_queue(), "é" * (MIB // 2 - 4)
    queue.send(body, **text("n"))
    with refused(INVALID):
        queue.send(body, **text("nn"))


@pytest.mark.parametrize(
    ("name", "body", "options", "code"),
    [
        ("q", "", {}, "MissingParameter"),
        ("q", "\x01", {}, "InvalidMessageContents"),
        ("q", "\uffff", {}, "InvalidMessageContents"),
        ("q", "\ud800", {}, "InvalidMessageContents"),
        ("q", "a", text(*"abcdefghijk"), INVALID),
        ("q", "a", text("n", value=""), INVALID),
        ("q", "a", text("n", value="\x01"), INVALID),
        *(("q", "a", text(name), INVALID) for name in ("AWS.x", "amazon.x", ".x", "x.", "a..b", "n" * 257)),
        ("q", "a", {"DelaySeconds": -1}, INVALID),
        ("q", "a", {"DelaySeconds": 901}, INVALID),
        ("q", "a", {"MessageDeduplicationId": "d"}, INVALID),
        ("q.fifo", "a", {"DelaySeconds": 1}, INVALID),
        ("q.fifo", "a", {"MessageGroupId": "a b"}, INVALID),
        ("q.fifo", "a", {"MessageGroupId": "é"}, INVALID),
        ("q.fifo", "a", {"MessageDeduplicationId": "d" * 129}, INVALID),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_what_sqs_refuses_is_refused(make_queue, bodies, refused, name, body, options, code):
    queue = make_queue(name)
    with refused(code):
        queue.send(body, **options)
    assert bodies(queue) == []


def test_a_bad_entry_fails_alone(make_queue, bodies):
    queue = make_queue(MaximumMessageSize="1024")
    entries = [{"Id": str(n), "MessageBody": body} for n, body in enumerate(["a", "\x01", "x" * 1025, "b"])]
    reply = queue.sqs.send_message_batch(QueueUrl=queue.url, Entries=entries)
    assert [(f["Id"], f["Code"]) for f in reply["Failed"]] == [("1", "InvalidMessageContents"), ("2", INVALID)]
    assert bodies(queue) == ["a", "b"]


@pytest.mark.parametrize(
    ("ids", "size", "code"),
    [
        ("abcdefghijk", 1, "TooManyEntriesInBatchRequest"),
        ("ab", MIB // 2, "BatchRequestTooLong"),
        ("aa", 1, "BatchEntryIdsNotDistinct"),
        ("a.", 1, "InvalidBatchEntryId"),
        ("", 1, "EmptyBatchRequest"),
    ],
)
def test_a_bad_batch_fails_whole(make_queue, bodies, refused, ids, size, code):
    queue = make_queue()
    entries = [{"Id": id, "MessageBody": "x" * size, **text("n")} for id in ids]
    with refused(code):
        queue.sqs.send_message_batch(QueueUrl=queue.url, Entries=entries)
    assert bodies(queue) == []


@pytest.mark.parametrize(
    ("call", "extra"), [("delete_message_batch", {}), ("change_message_visibility_batch", {"VisibilityTimeout": 5})]
)
def test_settling_batches_take_ten_entries_and_report_each(make_queue, refused, call, extra):
    queue = make_queue()
    queue.send("a")
    queue.receive()
    handles = [queue.handles["a"], *"0123456789"]
    entries = [{"Id": str(n), "ReceiptHandle": handle, **extra} for n, handle in enumerate(handles)]
    with refused("TooManyEntriesInBatchRequest"):
        getattr(queue.sqs, call)(QueueUrl=queue.url, Entries=entries)
    reply = getattr(queue.sqs, call)(QueueUrl=queue.url, Entries=entries[:2])
    assert reply["Successful"] == [{"Id": "0"}]
    assert [failure["Code"] for failure in reply["Failed"]] == ["ReceiptHandleIsInvalid"]
