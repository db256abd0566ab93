"""Keeps handlers' own AWS clients away from AWS, where each of hundreds of runs would leave its effects."""

import re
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

_AWS_HOST = re.compile(r"\.(amazonaws\.com(\.cn)?|amazonaws\.eu|aws)$")


class NoAws(BotoCoreError):  # type: ignore[misc]
    """The SDK does not retry this, as it would a refused connection."""

    fmt = "explore has no AWS for a handler's own client. Pass a fake through lifespan=, or test in a Sandbox."


@contextmanager
def without_aws() -> Iterator[None]:
    """Clients that were given an endpoint outside AWS, such as an emulator's, still reach it."""
    with socket.socket() as closed, ExitStack() as stack:
        closed.bind(("127.0.0.1", 0))  # It never listens, so that other SDKs and child processes reach nothing.
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        stack.enter_context(activated(f"http://{address}"))
        for session in (URLLib3Session, AIOHTTPSession):
            stack.enter_context(mock.patch.object(session, "send", _guarded(session.send, address)))
        yield


def _guarded(send: Any, closed: str) -> Any:
    def guarded(session: Any, request: Any) -> Any:
        url = urlsplit(request.url)
        if url.netloc == closed or _AWS_HOST.search(url.hostname or ""):
            raise NoAws
        return send(session, request)

    return guarded
