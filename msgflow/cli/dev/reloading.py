"""The command's process: runs the worker in a child, and replaces that child whenever a Python file changes."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from importlib.util import cache_from_source

import watchfiles

from msgflow.cli.common import INTERRUPTED
from msgflow.cli.dev.launch import Launch
from msgflow.core.errors import ConfigError
from msgflow.core.text import some
from msgflow.worker.worker import GRACE

_HANDLED_KEPT = 200
_STOP_SECONDS = GRACE + 10  # A worker ends itself before this.
# With `-m`, a file of the user's such as queue.py would hide the standard library's module from msgflow.
_CHILD = "import sys; sys.path[:] = {path!r}; from msgflow.cli.dev.child import main; main(prog_name='msgflow dev')"


class _Child:
    """What it reports goes into `launch`, for the next child."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self.has_started = launch, False
        self._link, theirs = socket.socketpair()
        # Under `manage.py`, Django has been set up here, and the child has to do the same before it imports the apps.
        start = {"launch": asdict(launch), "django": "msgflow.django.models" in sys.modules}
        with theirs:
            command = [sys.executable, "-P", "-c", _CHILD.format(path=list(map(str, sys.path))), str(theirs.fileno())]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self._listener = threading.Thread(target=self._take_reports, args=[json.dumps(start)], daemon=True)
        self._listener.start()

    def stop(self, interrupt_polls: Callable[[], None], is_urgent: Callable[[], bool]) -> int:
        """Let running handlers finish, unless it becomes urgent. Returns the exit code."""
        self.process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        while self.process.poll() is None:
            if is_urgent() or time.monotonic() > deadline:
                self.process.kill()
            interrupt_polls()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0.05)
        self._listener.join(1)  # A process that a handler has forked may keep the other end open.
        self._link.close()
        return self.process.returncode

    def _take_reports(self, start: str) -> None:
        launch = self._launch
        with suppress(OSError, ValueError), self._link.makefile() as lines:  # The child can die within a line.
            self._link.sendall(start.encode() + b"\n")
            for kind, value in map(json.loads, lines):
                if kind == "started":
                    self.has_started = True
                elif kind == "console_url":
                    launch.console_url = value
                else:
                    launch.handled = [*launch.handled, value][-_HANDLED_KEPT:]


def run_and_reload(launch: Launch, interrupt_polls: Callable[[], None]) -> int:
    """Blocks until SIGTERM or Ctrl-C, or until the first worker fails to start. Returns the exit code."""
    with _stop_signals() as signals, closing(_changed_files()) as changes:

        def is_urgent() -> bool:
            return signal.SIGINT in signals[1:]

        next(changes)  # The watch begins before the import does, so that no change falls between them.
        child: _Child | None = _Child(launch)
        try:
            while not signals:
                if files := next(changes):
                    launch.tell(f"{some(map(os.path.relpath, sorted(files)), 1)} changed. Reloading.")
                    if child:
                        child.stop(interrupt_polls, is_urgent)
                    _drop_bytecode(files)
                    launch.is_reload = True
                    child = None if signals else _Child(launch)
                elif child and child.process.poll() is not None and not signals:
                    code = child.stop(interrupt_polls, is_urgent)
                    if not (launch.is_reload or child.has_started):
                        return code if code >= 0 else 128 - code
                    launch.tell(f"The worker ended with exit code {code}. Save a file to restart it.", logging.ERROR)
                    child = None
        finally:
            if child:
                child.stop(interrupt_polls, is_urgent)
        return INTERRUPTED if is_urgent() else 0


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Those that have arrived so far."""
    arrived: list[int] = []
    previous = {n: signal.signal(n, lambda number, _: arrived.append(number)) for n in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield arrived
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _changed_files() -> Generator[set[str], None, None]:
    """The Python files under the current folder that have changed. It yields at least ten times a second."""
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    batches = watchfiles.watch(
        os.getcwd(),
        watch_filter=None,  # With a filter it would not yield for as long as other files, such as a log, keep changing.
        debounce=300,
        rust_timeout=100,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    is_source = watchfiles.PythonFilter()
    try:
        for batch in batches:
            yield {path for change, path in batch if is_source(change, os.path.relpath(path))}
    except OSError as error:
        raise ConfigError(f"Cannot watch this folder for changes: {error}. Add --no-reload.") from None


def _drop_bytecode(files: set[str]) -> None:
    """Python would take the old bytecode for a file that was saved twice within a second at the same length."""
    for file in files:
        with suppress(OSError):
            os.remove(cache_from_source(file))
