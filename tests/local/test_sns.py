import json
from datetime import UTC, datetime

import pytest

ARCHIVE = json.dumps({"MessageRetentionPeriod": "30"})


class Topic:
    def __init__(self, aws, name, **attributes):
        self.sns, self.fifo = aws.client("sns"), name.endswith(".fifo")
        attributes |= {"FifoTopic": "true"} if self.fifo else {}
        self.arn = self.sns.create_topic(Name=name, Attributes=attributes)["TopicArn"]

    def subscribe(self, queue, admit=True, **attributes):
        if admit:
            queue.admit(self.arn)
        attributes = {"RawMessageDelivery": "true", **attributes}
        reply = self.sns.subscribe(TopicArn=self.arn, Protocol="sqs", Endpoint=queue.arn, Attributes=attributes)
        return reply["SubscriptionArn"]

    def publish(self, body, group="g", **options):
        ids = {"MessageGroupId": group, "MessageDeduplicationId": body} if self.fifo else {}
        return self.sns.publish(TopicArn=self.arn, Message=body, **ids | options)


def text(*names, value="v"):
    return {"MessageAttributes": {name: {"DataType": "String", "StringValue": value} for name in names}}


def replay(start, end=None):
    points = {"StartingPoint": start} | ({"EndingPoint": end} if end else {})
    points = {name: datetime.fromtimestamp(at, UTC).isoformat() for name, at in points.items()}
    return json.dumps({"PointType": "Timestamp", **points})


@pytest.mark.parametrize(("scope", "kept"), [("Topic", 1), ("MessageGroup", 2)])
def test_a_fifo_topic_deduplicates_for_five_minutes_in_its_scope(aws, make_queue, bodies, scope, kept):
    topic, queue = Topic(aws, "t.fifo", FifoThroughputScope=scope), make_queue()
    topic.subscribe(queue)
    for group in "xyx":
        topic.publish("a", group)
    assert bodies(queue) == ["a"] * kept
    aws.skip(301)
    topic.publish("a", "x")
    assert bodies(queue) == ["a"] * (kept + 1)


def test_the_envelope_is_on_the_skipped_clock_and_carries_the_attributes(aws, make_queue, bodies):
    topic, queue = Topic(aws, "t.fifo"), make_queue("q.fifo")
    topic.subscribe(queue, RawMessageDelivery="false")
    aws.skip(9000)
    reply = topic.publish("a", MessageAttributes={"b": {"DataType": "Binary", "BinaryValue": b"\xff"}})
    envelope = json.loads(bodies(queue)[0])
    assert datetime.fromisoformat(envelope.pop("Timestamp")).timestamp() == pytest.approx(aws.now(), abs=60)
    assert envelope == {
        "Type": "Notification",
        "TopicArn": topic.arn,
        "Message": "a",
        "MessageId": reply["MessageId"],
        "SequenceNumber": reply["SequenceNumber"],
        "MessageAttributes": {"b": {"Type": "Binary", "Value": "/w=="}},
    }


@pytest.mark.parametrize(("attributes", "limit"), [({}, 262_144), ({"MaximumMessageSize": "1048576"}, 1_048_576)])
def test_the_size_limit_counts_bytes_with_attributes_and_covers_a_batch(
    aws, make_queue, bodies, refused, attributes, limit
):
    topic, queue, body = Topic(aws, "t", **attributes), make_queue(), "é" * (limit // 2 - 4)
    topic.subscribe(queue)
    topic.publish(body, **text("n"))
    with refused("InvalidParameter"):
        topic.publish(body, **text("nn"))
    entries = [{"Id": "a", "Message": body}, {"Id": "b", "Message": "9 bytes.."}]
    with refused("BatchRequestTooLong"):
        topic.sns.publish_batch(TopicArn=topic.arn, PublishBatchRequestEntries=entries)
    assert bodies(queue) == [body]


def test_an_empty_attribute_is_refused_and_fails_only_its_entry(aws, refused):
    topic = Topic(aws, "t")
    with refused("ParameterValueInvalid"):
        topic.publish("a", **text("n", value=""))
    entries = [{"Id": "a", "Message": "a", **text("n", value="")}, {"Id": "b", "Message": "b"}]
    reply = topic.sns.publish_batch(TopicArn=topic.arn, PublishBatchRequestEntries=entries)
    assert [[entry["Id"] for entry in reply[part]] for part in ("Failed", "Successful")] == [["a"], ["b"]]


def test_raw_delivery_with_over_ten_attributes_is_dropped(aws, make_queue, bodies):
    topic, queue = Topic(aws, "t"), make_queue()
    topic.subscribe(queue)
    topic.publish("eleven", **text(*"abcdefghijk"))
    topic.publish("ten", **text(*"abcdefghij"))
    assert bodies(queue) == ["ten"]


def test_nothing_is_delivered_until_the_queues_policy_admits_the_topic(aws, make_queue, bodies):
    topic, queue = Topic(aws, "t"), make_queue()
    topic.subscribe(queue, admit=False)
    topic.publish("no policy")
    queue.admit(topic.arn + "2")
    topic.publish("another topic's")
    queue.admit(topic.arn)
    topic.publish("admitted")
    assert bodies(queue) == ["admitted"]


def test_a_failed_delivery_goes_to_the_subscriptions_dlq_and_spares_the_rest(aws, make_queue, bodies):
    topic, gone, dlq, other = Topic(aws, "t"), make_queue("gone"), make_queue("dlq"), make_queue("other")
    dlq.admit(topic.arn)
    topic.subscribe(gone, RedrivePolicy=json.dumps({"deadLetterTargetArn": dlq.arn}))
    topic.subscribe(other)
    gone.sqs.delete_queue(QueueUrl=gone.url)
    topic.publish("a")
    assert bodies(dlq) == bodies(other) == ["a"]


def test_subscribing_again_needs_the_same_attributes(aws, make_queue, refused):
    topic, queue = Topic(aws, "t"), make_queue()
    assert topic.subscribe(queue) == topic.subscribe(queue)
    with refused("InvalidParameter"):
        topic.subscribe(queue, RawMessageDelivery="false")


def test_a_new_subscription_replays_the_archive_through_its_filter(aws, make_queue, bodies):
    topic, queue = Topic(aws, "t.fifo", ArchivePolicy=ARCHIVE), make_queue("q.fifo")
    topic.publish("early", **text("n"))
    aws.skip(100)
    topic.publish("wanted", **text("n"))
    topic.publish("filtered", **text("n", value="other"))
    arn = topic.subscribe(queue, ReplayPolicy=replay(aws.now() - 50), FilterPolicy=json.dumps({"n": ["v"]}))
    topic.publish("live", **text("n"))
    assert bodies(queue) == ["wanted", "live"]
    assert ["Replayed" in message["MessageAttributes"] for message in aws.peek("q.fifo")] == [True, False]
    assert topic.sns.get_subscription_attributes(SubscriptionArn=arn)["Attributes"]["ReplayStatus"] == "Completed"


def test_an_ending_point_pauses_the_subscription_until_a_policy_without_one(aws, make_queue, bodies):
    topic, queue, start = Topic(aws, "t.fifo", ArchivePolicy=ARCHIVE), make_queue("q.fifo"), aws.now()
    topic.publish("a")
    aws.skip(100)
    end = aws.now() - 50
    topic.publish("b")
    arn = topic.subscribe(queue, ReplayPolicy=replay(start, end))
    topic.publish("c")
    assert bodies(queue) == ["a"]
    topic.sns.set_subscription_attributes(SubscriptionArn=arn, AttributeName="ReplayPolicy", AttributeValue=replay(end))
    topic.publish("d")
    assert bodies(queue) == ["a", "b", "c", "d"]


def test_the_archive_is_reported_and_keeps_only_its_retention(aws, make_queue, bodies):
    topic, queue, start = Topic(aws, "t.fifo", ArchivePolicy=ARCHIVE), make_queue("q.fifo"), aws.now()
    topic.publish("old")
    aws.skip(31 * 86_400)
    topic.publish("new")
    topic.subscribe(queue, ReplayPolicy=replay(start))
    attributes = topic.sns.get_topic_attributes(TopicArn=topic.arn)["Attributes"]
    assert bodies(queue) == ["new"]
    assert attributes["ArchivePolicy"] == ARCHIVE
    assert datetime.fromisoformat(attributes["BeginningArchiveTime"]).timestamp() == pytest.approx(
        start + 86_400, abs=60
    )


def test_an_archive_needs_a_fifo_topic_and_a_replay_needs_an_archive(aws, make_queue, refused):
    with refused("InvalidParameter"):
        Topic(aws, "t", ArchivePolicy=ARCHIVE)
    topic = Topic(aws, "t.fifo", ArchivePolicy=ARCHIVE)
    with refused("InvalidState"):
        topic.sns.delete_topic(TopicArn=topic.arn)
    topic.sns.set_topic_attributes(TopicArn=topic.arn, AttributeName="ArchivePolicy", AttributeValue="{}")
    with refused("InvalidParameter"):
        topic.subscribe(make_queue("q.fifo"), ReplayPolicy=replay(aws.now()))
    assert topic.sns.list_subscriptions()["Subscriptions"] == []
    topic.sns.delete_topic(TopicArn=topic.arn)
