import json
from contextlib import contextmanager

import pytest
from botocore.exceptions import ClientError

from msgflow.testing.local import LocalAws


class Queue:
    """A queue on the local AWS, with short ways to say the usual requests."""

    def __init__(self, aws, name, **attributes):
        self.sqs, self.name, self.fifo = aws.client("sqs"), name, name.endswith(".fifo")
        attributes |= {"FifoQueue": "true"} if self.fifo else {}
        self.url = self.sqs.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]
        self.arn = self.attributes()["QueueArn"]
        self.handles = {}

    def attributes(self):
        return self.sqs.get_queue_attributes(QueueUrl=self.url, AttributeNames=["All"])["Attributes"]

    def send(self, body, group="g", **options):
        ids = {"MessageGroupId": group, "MessageDeduplicationId": body} if self.fifo else {}
        return self.sqs.send_message(QueueUrl=self.url, MessageBody=body, **ids | options)

    def receive(self, count=10, **options):
        messages = self.sqs.receive_message(QueueUrl=self.url, MaxNumberOfMessages=count, **options).get("Messages", [])
        self.handles |= {message["Body"]: message["ReceiptHandle"] for message in messages}
        return [message["Body"] for message in messages]

    def delete(self, body):
        self.sqs.delete_message(QueueUrl=self.url, ReceiptHandle=self.handles[body])

    def hide(self, body, seconds):
        self.sqs.change_message_visibility(
            QueueUrl=self.url, ReceiptHandle=self.handles[body], VisibilityTimeout=seconds
        )

    def admit(self, topic_arn):
        statement = {
            "Effect": "Allow",
            "Principal": {"Service": "sns.amazonaws.com"},
            "Action": "sqs:SendMessage",
            "Resource": self.arn,
            "Condition": {"ArnEquals": {"aws:SourceArn": topic_arn}},
        }
        self.sqs.set_queue_attributes(QueueUrl=self.url, Attributes={"Policy": json.dumps({"Statement": [statement]})})


@pytest.fixture
def aws():
    with LocalAws() as aws:
        yield aws


@pytest.fixture
def make_queue(aws):
    return lambda name="q", **attributes: Queue(aws, name, **attributes)


@pytest.fixture
def bodies(aws):
    return lambda queue: [message["Body"] for message in aws.peek(queue.name)]


@pytest.fixture
def refused():
    @contextmanager
    def refused(code):
        with pytest.raises(ClientError) as caught:
            yield caught
        assert caught.value.response["Error"]["Code"].removeprefix("AWS.SimpleQueueService.") == code

    return refused
