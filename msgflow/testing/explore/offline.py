"""Keeps handlers' own AWS clients away from AWS, where each of hundreds of runs would leave its effects."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from aiobotocore.httpsession import AIOHTTPSession
from botocore.exceptions import BotoCoreError
from botocore.httpsession import URLLib3Session

from msgflow.testing.local.environment import activated

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


class NoAws(BotoCoreError):  # type: ignore[misc]
    """The SDK does not retry this, as it would a refused connection."""

    fmt = "explore has no AWS for a handler's own client. Pass a fake through lifespan=, or test in a Sandbox."


@contextmanager
def without_aws() -> Iterator[None]:
    """Clients that were given an endpoint on this machine still reach it."""
    with socket.socket() as closed, ExitStack() as stack:
        closed.bind(("127.0.0.1", 0))  # It never listens, so that other SDKs and child processes reach nothing.
        port = closed.getsockname()[1]
        stack.enter_context(activated(f"http://127.0.0.1:{port}"))
        for session in (URLLib3Session, AIOHTTPSession):
            stack.enter_context(mock.patch.object(session, "send", _guarded(session.send, port)))
        yield


def _guarded(send: Any, closed_port: int) -> Any:
    def guarded(session: Any, request: Any) -> Any:
        url = urlsplit(request.url)
        if url.hostname not in _LOOPBACK or url.port == closed_port:
            raise NoAws
        return send(session, request)

    return guarded
