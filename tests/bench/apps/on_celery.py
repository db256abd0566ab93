import probe
from celery import Celery

app = Celery(broker=probe.ENDPOINT.replace("http://", "sqs://testing:testing@"))
app.conf.update(
    broker_transport_options={
        "is_secure": False,
        "region": "us-east-1",
        "predefined_queues": {probe.QUEUE: {"url": probe.QUEUE_URL}},
        "wait_time_seconds": 20,
        "polling_interval": 0.001,
        "client-config": {"max_pool_connections": probe.CONCURRENCY},
    },
    task_default_queue=probe.QUEUE,
    task_acks_late=True,  # Like the others, it deletes a message after its handler.
    task_ignore_result=True,
    worker_enable_remote_control=False,
)
probe.start()


@app.task(name="tick")
def tick(key, n):
    probe.work_blocking(key, n)
