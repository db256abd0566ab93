"""A worker as a whole process: signals, logging and the exit."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable

from msgflow.core.garbage import collect_less_often
from msgflow.core.tasks import log
from msgflow.worker.logs import log_unless_set_up
from msgflow.worker.worker import Worker

_OVERTIME = 4  # The last deletes and hand-backs go out in these seconds after the grace period.


def run_process(worker: Worker, *, on_stop: Callable[[], None] | None = None) -> None:
    """Blocks until the worker has stopped. `on_stop` is called once no further poll will begin."""
    log_unless_set_up()
    collect_less_often()
    signalled, ended = threading.Event(), threading.Event()

    def on_signal(number: int, _: object) -> None:
        if signalled.is_set() and number == signal.SIGINT:
            _exit_now(128 + number)
        signalled.set()

    def watch() -> None:
        signalled.wait()
        worker.stop()
        if on_stop and not ended.is_set() and worker.stopping.wait(worker.grace):
            while not ended.wait(0.05) and worker.polling:
                on_stop()
        if not ended.wait(worker.grace + _OVERTIME):
            log.warning("A handler or a lifespan is still running after the grace period. Exiting without it.")
            _exit_now(0)

    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, on_signal) for number in (signal.SIGTERM, signal.SIGINT) if main}
    threading.Thread(target=watch, name="msgflow-signals", daemon=True).start()
    try:
        asyncio.run(worker.serve())
    finally:
        ended.set()
        signalled.set()
        for number, former in previous.items():
            signal.signal(number, former)


def _exit_now(code: int) -> None:
    """Safe at any instruction: whatever is not settled comes again."""
    try:
        sys.stdout.flush()
    finally:
        os._exit(code)
