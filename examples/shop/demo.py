"""Runs the shop with real workers and the real command line, on local AWS: `python -m examples.shop.demo`."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from examples.shop import outside
from examples.shop.apps import Parcel, warehouse
from examples.shop.events import OrderPaid, OrderPlaced, orders
from msgflow import Publisher
from msgflow.testing.local import LocalAws

ROOT = Path(__file__).parents[2]
MSGFLOW = (sys.executable, "-m", "msgflow")
CHECKOUT, EMAIL, WAREHOUSE, REPORTING = (
    f"examples.shop.apps:{name}" for name in ("checkout", "email", "warehouse", "reporting")
)
QUEUES = ("email", "email-dlq", "warehouse.fifo", "warehouse-dlq.fifo", "reporting", "reporting-dlq")
ORDERS = {
    "o-1": ("ada@example.com", "kettle", 3900),
    "o-2": ("ben@busy.example", "teapot", 2400),  # Its mail server is flaky.
    "o-3": ("cy@example.com", "samovar", 18000),  # Not in the catalogue yet.
    "o-4": ("di@example.com", "mug", 900),  # Its payment overtakes it.
}


def step(title: str) -> None:
    print(f"\n== {title}", flush=True)


def msgflow(*arguments: str) -> None:
    print("$ msgflow", *arguments, flush=True)
    subprocess.run([*MSGFLOW, *arguments], cwd=ROOT, check=True, timeout=120)


def relay(log: Iterable[str]) -> None:
    """Shows a worker's JSON log without its tracebacks."""
    for line in log:
        record = json.loads(line) if line.startswith("{") else None
        print(f"  {record['time'][11:19]} {record['message']}\n" if record else line, end="", flush=True)


@contextmanager
def workers(aws: LocalAws, *groups: tuple[str, ...]) -> Iterator[None]:
    processes = []
    try:
        for apps in groups:
            print("$ msgflow run", *apps, "--json &", flush=True)
            process = subprocess.Popen([*MSGFLOW, "run", *apps, "--json"], cwd=ROOT, stderr=subprocess.PIPE, text=True)
            processes.append(process)
            threading.Thread(target=relay, args=(process.stderr,), daemon=True).start()
        yield
    finally:
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + 30
        while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
            aws.interrupt_polls()  # A stopping worker waits for its long polls.
            time.sleep(0.1)
        for process in processes:
            process.kill()
    if codes := [code for process in processes if (code := process.wait())]:
        sys.exit(f"A worker exited with {codes[0]}.")


def wait_for(aws: LocalAws, what: str, condition: Callable[[], object]) -> None:
    try:
        aws.wait_until(condition, timeout=60)
    except TimeoutError:
        print(f"Gave up waiting for {what}.", flush=True)


def place_orders() -> None:
    with Publisher() as publisher:
        for order_id, (email, sku, cents) in ORDERS.items():
            events = [
                OrderPlaced(order_id=order_id, version=1, email=email, sku=sku),
                OrderPaid(order_id=order_id, version=2, cents=cents),
            ]
            publisher.publish_many(orders, events[::-1] if order_id == "o-4" else events)
            print(f"{order_id}: a {sku} for {email}", flush=True)


def audit(aws: LocalAws) -> bool:
    """Prints what the apps left in their files and their store. Returns whether all is as it should be."""
    row = "{:<7}{:>6}{:>12}{:>12}{:>11}{:>9}  {}".format
    print(row("Order", "Mails", "Mail tries", "Cents paid", "Shipments", "Reports", "Accounted for"))
    complete, reports = True, outside.lines("report")
    for order_id, (_, _, cents) in ORDERS.items():
        mails, tries = (outside.lines(name).count(order_id) for name in ("mail", "mail-tries"))
        paid = (warehouse.load(Parcel, "order", order_id) or Parcel()).paid
        counts = [reports.count(f"{order_id} Order{event}") for event in ("Placed", "Paid", "Shipped")]
        right = (mails, paid, counts) == (1, cents, [1, 1, 1])
        complete &= right
        print(row(order_id, mails, tries, paid, counts[2], sum(counts), "yes" if right else "NO"))
    left = {queue: count for queue in QUEUES if (count := len(aws.peek(queue)))}
    print(f"Left in queues: {left or 'nothing'}")
    return complete and not left


def main() -> int:
    with tempfile.TemporaryDirectory() as data, LocalAws() as aws, aws.activate():
        os.environ.update(SHOP_DATA=data, MSGFLOW_PREFIX="")

        def only_left(*queues: str) -> bool:
            return tuple(queue for queue in QUEUES if aws.peek(queue)) == queues

        step("Create the topics, queues and table on local AWS")
        msgflow("infra", "apply", CHECKOUT, EMAIL, WAREHOUSE, REPORTING, "--yes")
        step("Start two workers, and publish four orders to one topic")
        with workers(aws, (WAREHOUSE,), (EMAIL, REPORTING)):
            place_orders()
            step("The mail for o-2 backs off, and the warehouse rejects o-3")
            wait_for(aws, "the dead letter", lambda: only_left("warehouse-dlq.fifo"))
            step("Look at the dead letter")
            msgflow("dlq", "summary", "warehouse.fifo")
            step("Add the samovar to the catalogue, and redrive")
            outside.append("catalogue", "samovar")
            msgflow("dlq", "redrive", "warehouse.fifo", "--yes")
            wait_for(aws, "the queues to empty", lambda: "o-3 OrderShipped" in outside.lines("report") and only_left())
            step("Stop the workers")
        step("What happened")
        return 0 if audit(aws) else 1


if __name__ == "__main__":
    sys.exit(main())
