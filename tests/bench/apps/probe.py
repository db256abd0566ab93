"""The handlers' work, the same for every contender. Each run becomes a line of the journal: key, n, began, ended."""

import asyncio
import gc
import os
import threading
import time
from collections import deque

QUEUE = os.environ["BENCH_QUEUE"]
ENDPOINT = os.environ["AWS_ENDPOINT_URL"]
QUEUE_URL = f"{ENDPOINT}/123456789012/{QUEUE}"
FIFO = QUEUE.endswith(".fifo")
OPTION = os.environ["BENCH_OPTION"]
CONCURRENCY = 100
_SECONDS = float(os.environ["BENCH_SECONDS"])
_runs = deque()


async def work(key, n):
    began = time.monotonic()
    if _SECONDS:
        await asyncio.sleep(_SECONDS)
    _runs.append((key, n, began, time.monotonic()))


def work_blocking(key, n):
    began = time.monotonic()
    if _SECONDS:
        time.sleep(_SECONDS)
    _runs.append((key, n, began, time.monotonic()))


def _keep_journal():
    while True:
        time.sleep(0.2)
        if runs := [_runs.popleft() for _ in range(len(_runs))]:
            with open(os.environ["BENCH_JOURNAL"], "a") as journal:
                journal.write("".join(f"{key} {n} {began:.6f} {ended:.6f}\n" for key, n, began, ended in runs))


def start():
    """Call it in the process that runs the handlers, which is the one that is measured."""
    gc.set_threshold(10_000)  # A msgflow worker does so itself, and the peers should gain as much.
    print(f"measure process {os.getpid()}.", flush=True)
    threading.Thread(target=_keep_journal, daemon=True).start()
