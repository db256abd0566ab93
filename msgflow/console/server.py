"""Serves the console from a thread of its own."""

import asyncio
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from aiohttp import web

from msgflow.aws.clients import BlockingAws
from msgflow.console.access import Access, new_token
from msgflow.console.routes import application
from msgflow.console.site import Handled, Site
from msgflow.core.errors import ConfigError
from msgflow.core.spec import AppSpec
from msgflow.ops.queues import Account


class Console:
    """The console, for the length of a `with` block. Its methods are thread-safe.

    `dev` adds the pages that publish a message and show the latest ones.
    """

    url: str
    """The address to open, with the token in it."""

    def __init__(
        self,
        apps: Sequence[AppSpec],
        aws: BlockingAws,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | None = None,
        read_only: bool = False,
        dev: bool = False,
    ) -> None:
        self._site = Site(apps, Account(aws), read_only=read_only, dev=dev)
        self._access = Access(host, token or new_token())
        self._port = port

    def replace_apps(self, apps: Sequence[AppSpec]) -> None:
        self._site.replace_apps(apps)

    def show_problem(self, text: str) -> None:
        """Show the text on every page, until the apps are replaced."""
        self._site.problem = text

    def add_handled(self, handled: Handled) -> None:
        self._site.handled.appendleft(handled)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            listener = stack.enter_context(self._listen())
            host = f"[{self._access.host}]" if listener.family == socket.AF_INET6 else self._access.host
            self.url = f"http://{host}:{listener.getsockname()[1]}/?token={self._access.token}"
            stack.enter_context(self._site.running())
            loop, stop = asyncio.new_event_loop(), asyncio.Event()
            app = application(self._site, self._access)

            def run() -> None:
                with asyncio.Runner(loop_factory=lambda: loop) as runner:
                    runner.run(self._serve(app, listener, stop))

            thread = threading.Thread(target=run, name="msgflow-console", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, stop.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _listen(self) -> socket.socket:
        host = self._access.host
        try:
            return socket.create_server((host, self._port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, TypeError) as error:  # A host name that cannot be encoded raises TypeError.
            cause = getattr(error, "strerror", error)
            raise ConfigError(f"The console cannot listen: {cause}. Choose another --port or --host.") from None

    @staticmethod
    async def _serve(app: web.Application, listener: socket.socket, stop: asyncio.Event) -> None:
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)  # An access log would hold the token.
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await stop.wait()
        await runner.cleanup()
