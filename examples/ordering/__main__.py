"""Runs an example with two real worker processes on local AWS: python -m examples.ordering NAME"""

import importlib
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tenacity import Retrying, stop_after_delay, wait_fixed

from msgflow import Publisher
from msgflow.testing import Sandbox

NAMES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name != "__main__"]
MSGFLOW = [sys.executable, "-m", "msgflow"]


@contextmanager
def two_workers(reference: str) -> Iterator[None]:
    workers = [subprocess.Popen([*MSGFLOW, "run", reference, "--grace", "2"]) for _ in range(2)]
    try:
        yield
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait()


def wait_until_quiet(aws: Sandbox) -> None:
    sqs = aws.client("sqs")
    for attempt in Retrying(stop=stop_after_delay(90), wait=wait_fixed(0.2), reraise=True):
        with attempt:
            for url in (url for url in sqs.list_queues()["QueueUrls"] if "-dlq" not in url):
                attributes = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
                assert {n for name, n in attributes.items() if name.startswith("Approximate")} == {"0"}, url


def run(name: str) -> None:
    example: Any = importlib.import_module(f"examples.ordering.{name}")
    reference = f"{example.__name__}:app"
    print(example.__doc__, flush=True)
    # The Sandbox only lends its local AWS here. It is never drained: the worker processes do the work.
    with Sandbox(example.app) as aws, Publisher() as publisher:
        with two_workers(reference):
            for target, message in example.messages:
                print(f"publish {message!r}", flush=True)
                publisher.publish(target, message)
            wait_until_quiet(aws)
        example.check(aws)
        if name == "fulfilment":
            subprocess.run([*MSGFLOW, "held", "list", reference], check=True)
            os.environ["PACKING_FIXED"] = "1"
            subprocess.run([*MSGFLOW, "dlq", "redrive", example.inbox.name, "--yes"], check=True)
            with two_workers(reference):
                wait_until_quiet(aws)
            example.check(aws)
    print("The end state is right.")


if __name__ == "__main__":
    if sys.argv[1:] not in [[name] for name in NAMES]:
        sys.exit(f"Name one example: {', '.join(NAMES)}")
    run(sys.argv[1])
