"""tomodachi has no concurrency setting. Each handler takes ten messages at a time (one on FIFO), so there are many."""

import json

import probe
import tomodachi


def handler(name):
    async def tick(self, message):
        await probe.work(**json.loads(message))

    tick.__name__ = name
    return tomodachi.aws_sns_sqs(queue_name=f"arn:aws:sqs:us-east-1:123456789012:{probe.QUEUE}", fifo=probe.FIFO)(tick)


class Service(tomodachi.Service):
    name = "bench"
    options = tomodachi.Options(
        aws_sns_sqs=tomodachi.Options.AWSSNSSQS(
            region_name="us-east-1", aws_access_key_id="testing", aws_secret_access_key="testing"
        ),
        aws_endpoint_urls=tomodachi.Options.AWSEndpointURLs(sns=probe.ENDPOINT, sqs=probe.ENDPOINT),
    )


for index in range(probe.CONCURRENCY // (1 if probe.FIFO else 10)):
    setattr(Service, f"tick_{index}", handler(f"tick_{index}"))
probe.start()
