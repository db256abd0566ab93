"""One version of the user's code at work: import it, create what it declares, and run its worker and the console."""

import logging
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, urlsplit

import click

from msgflow.aws.clients import BlockingAws
from msgflow.cli.dev.feed import Feed
from msgflow.cli.dev.launch import Launch
from msgflow.cli.display import say, say_json
from msgflow.cli.hints import publish_command
from msgflow.cli.logs import import_with_logging
from msgflow.core.errors import MsgflowError
from msgflow.core.resources import KAFKA_VARIABLE, KafkaTopic, local_names
from msgflow.core.spec import AppSpec
from msgflow.deploy.apply import apply
from msgflow.ops.queues import Account
from msgflow.pipeline.observers import observers
from msgflow.schedule.sending import sent_listeners
from msgflow.worker.process import run_process
from msgflow.worker.worker import Worker

if TYPE_CHECKING:
    from msgflow.console import Console

Report = Callable[[str, Any], None]
"""Tells the command's process of a "console_url", a "handled" message, or that the worker has "started"."""


def serve(
    launch: Launch,
    report: Report = lambda *_: None,
    *,
    set_up: Callable[[], None] = lambda: None,
    on_stop: Callable[[], None] | None = None,
) -> None:
    """Blocks until SIGTERM or Ctrl-C. After a reload an error does not end it, so that the console can show it."""
    with ExitStack() as stack:
        stack.enter_context(local_names())
        aws = stack.enter_context(closing(BlockingAws()))
        console = _open_console(launch, aws, stack)
        report("console_url", console_url := console.url if console else None)

        def show(handled: dict[str, Any]) -> None:
            if console:
                _add_handled(console, handled)
                report("handled", handled)

        observers.append(feed := Feed(launch, show))
        stack.callback(observers.remove, feed)
        sent_listeners.append(feed.on_sent)
        stack.callback(sent_listeners.remove, feed.on_sent)
        try:
            set_up()
            logging.getLogger("msgflow").setLevel(logging.DEBUG)  # Here each handled message is worth a line.
            specs = import_with_logging(launch.apps, launch.log_level, launch.as_json)
            worker = Worker(specs)
            apply(specs, aws, everything=True)
            if console:
                console.replace_apps(specs)
            if not launch.is_reload:
                _greet(launch, specs, aws, console_url)
            threading.Thread(target=lambda: report("started", worker.started.wait()), daemon=True).start()
            run_process(worker, on_stop=on_stop)
        except Exception as error:
            if not launch.is_reload:
                raise
            is_explained = isinstance(error, MsgflowError | click.ClickException)
            problem = str(error) if is_explained else traceback.format_exc().rstrip()
            if console:
                console.show_problem(problem)
            launch.tell(
                f"{problem}\nNo worker runs, and the queues keep their messages. Fix it and save.", logging.ERROR
            )
            signal.pause()


def _open_console(launch: Launch, aws: BlockingAws, stack: ExitStack) -> "Console | None":
    if not find_spec("jinja2"):
        return None
    from msgflow.console import Console

    address: dict[str, Any] = {}
    if launch.console_url:
        url = urlsplit(launch.console_url)
        address = {"port": url.port, "token": parse_qs(url.query)["token"][0]}
    console = stack.enter_context(Console([], aws, dev=True, **address))
    for handled in launch.handled:
        _add_handled(console, handled)
    return console


def _add_handled(console: "Console", fields: dict[str, Any]) -> None:
    from msgflow.console import Handled

    console.add_handled(Handled(**fields))


def _greet(launch: Launch, specs: Sequence[AppSpec], aws: BlockingAws, console_url: str | None) -> None:
    url, environment = launch.environment["AWS_ENDPOINT_URL"], dict(launch.environment)
    sources = [topic for spec in specs for queue in spec.queues for topic in queue.subscribe]
    if any(isinstance(each, KafkaTopic) for spec in specs for each in (*spec.publishes, *sources)):
        environment[KAFKA_VARIABLE] = "local"
    command = publish_command(specs, Account(aws)) if any(spec.handlers for spec in specs) else None
    if launch.as_json:
        say_json({"endpoint_url": url, "environment": environment, "example": command, "console_url": console_url})
        return
    say(f"Local AWS is at {url}. To publish from another terminal:")
    say()
    say(f"  export {' '.join(f'{name}={value}' for name, value in environment.items())}")
    if command:
        say(f"  {command}")
    say()
    launch.tell(f"The console is at {console_url}" if console_url else "For a web console, install the console extra.")
