"""The least that a consumer can do, as the baseline for latency."""

import json

import boto3
import probe

probe.start()
sqs = boto3.client("sqs")
while True:
    reply = sqs.receive_message(QueueUrl=probe.QUEUE_URL, WaitTimeSeconds=20, MaxNumberOfMessages=10)
    for message in reply.get("Messages", ()):
        probe.work_blocking(**json.loads(message["Body"]))
        sqs.delete_message(QueueUrl=probe.QUEUE_URL, ReceiptHandle=message["ReceiptHandle"])
