"""Uniquely named resources that are deleted again."""

import json
import time
import uuid

from botocore.exceptions import ClientError

OPT_IN = "MSGFLOW_TEST_AWS_ACCOUNT"


def refusal(call, *arguments, **params):
    """The code with which AWS refuses the call."""
    try:
        call(*arguments, **params)
    except ClientError as error:
        return error.response["Error"]["Code"].removeprefix("AWS.SimpleQueueService.")
    raise AssertionError("AWS accepted the call")


def text(value):
    return {"DataType": "String", "StringValue": value}


class Account:
    def __init__(self, client, wait, cleanup, *, patience):
        """`patience` is for how many seconds something may take to show."""
        self.sqs, self.sns, self.dynamodb = map(client, ("sqs", "sns", "dynamodb"))
        self.wait, self.patience, self._cleanup = wait, patience, cleanup
        self._prefix = f"msgflow-test-{uuid.uuid4().hex[:12]}-"

    def queue(self, name="q", **attributes):
        attributes |= {"FifoQueue": "true"} if name.endswith(".fifo") else {}
        url = self.sqs.create_queue(QueueName=self._prefix + name, Attributes=attributes)["QueueUrl"]
        self._cleanup.callback(self.sqs.delete_queue, QueueUrl=url)
        self.wait(1)  # SQS asks for a second before a new queue is used.
        return Queue(self, url)

    def topic(self, name):
        attributes = {"FifoTopic": "true"} if name.endswith(".fifo") else {}
        arn = self.sns.create_topic(Name=self._prefix + name, Attributes=attributes)["TopicArn"]
        self._cleanup.callback(self.sns.delete_topic, TopicArn=arn)
        return arn

    def subscriber(self, topic, name, *, raw=True):
        """A queue that admits the topic from its creation, as a later change of policy can take a minute."""
        statement = {
            "Effect": "Allow",
            "Principal": {"Service": "sns.amazonaws.com"},
            "Action": "sqs:SendMessage",
            "Resource": f"{topic.replace(':sns:', ':sqs:').rpartition(':')[0]}:{self._prefix}{name}",
            "Condition": {"ArnEquals": {"aws:SourceArn": topic}},
        }
        queue = self.queue(name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}))
        attributes = {"RawMessageDelivery": str(raw).lower()}
        made = self.sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=queue.arn, Attributes=attributes)
        self._cleanup.callback(self.sns.unsubscribe, SubscriptionArn=made["SubscriptionArn"])
        self.wait(2)
        return queue

    def table(self):
        name = self._prefix + "table"
        self.dynamodb.create_table(
            TableName=name,
            KeySchema=[{"AttributeName": "pk", "KeyType": "HASH"}, {"AttributeName": "sk", "KeyType": "RANGE"}],
            AttributeDefinitions=[{"AttributeName": key, "AttributeType": "S"} for key in ("pk", "sk")],
            BillingMode="PAY_PER_REQUEST",
        )
        self._cleanup.callback(self.dynamodb.delete_table, TableName=name)
        self.dynamodb.get_waiter("table_exists").wait(TableName=name, WaiterConfig={"Delay": 2, "MaxAttempts": 45})
        return name


class Queue:
    def __init__(self, account, url):
        self._account, self.sqs, self.url = account, account.sqs, url
        self.arn = self.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
        self.got = {}
        """The latest delivery of each body."""

    def send(self, *bodies, **options):
        """On FIFO, a body's first letter is its group."""
        for body in bodies:
            ids = {"MessageGroupId": body[0], "MessageDeduplicationId": body} if self.url.endswith(".fifo") else {}
            self.sqs.send_message(QueueUrl=self.url, MessageBody=body, **ids | options)

    def poll(self, visibility=60, most=10):
        """One receive, which on real AWS is a long poll, since only that asks every server."""
        messages = self.sqs.receive_message(
            QueueUrl=self.url,
            MaxNumberOfMessages=most,
            VisibilityTimeout=visibility,
            WaitTimeSeconds=min(2, self._account.patience),
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["All"],
        ).get("Messages", [])
        self.got |= {message["Body"]: message for message in messages}
        return [message["Body"] for message in messages]

    def take(self, count=1, **options):
        """Poll until that many have come."""
        bodies, deadline = self.poll(**options), time.monotonic() + self._account.patience
        while len(bodies) < count and time.monotonic() < deadline:
            bodies += self.poll(**options)
        return bodies

    def settle(self, *bodies, hide=None):
        """Delete them, or hide them for so many seconds, in one batch. Returns the codes of failures by body."""
        call = self.sqs.delete_message_batch if hide is None else self.sqs.change_message_visibility_batch
        more = {} if hide is None else {"VisibilityTimeout": hide}
        entries = [{"Id": str(i), "ReceiptHandle": self.got[b]["ReceiptHandle"], **more} for i, b in enumerate(bodies)]
        return {bodies[int(e["Id"])]: e["Code"] for e in call(QueueUrl=self.url, Entries=entries).get("Failed", [])}
