import probe
from taskiq import TaskiqEvents
from taskiq_aio_sqs import SQSBroker

broker = SQSBroker(
    probe.QUEUE, endpoint_url=probe.ENDPOINT, region_name="us-east-1", max_number_of_messages=10, wait_time_seconds=20
)
broker.add_event_handler(TaskiqEvents.WORKER_STARTUP, lambda _: probe.start())


@broker.task("tick")
async def tick(key: str, n: int):
    await probe.work(key, n)
