"""Keeps a Sandbox quick to start."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

# Every Sandbox needs these, which the worker and moto would otherwise import in the middle of the first test.
import aioboto3  # noqa: F401
import moto.sts.responses  # noqa: F401
from aiobotocore.httpsession import AIOHTTPSession


def without_certificates(url: str) -> AbstractContextManager[object]:
    """aiobotocore loads all CA certificates for each client, even one that speaks plain HTTP: half of a short test.

    This spares the clients of the plain endpoint `url`, and no others.
    """
    send = AIOHTTPSession.send

    async def send_plainly(session: Any, request: Any) -> Any:
        if request.url == url or request.url.startswith(f"{url}/"):
            session._verify = False
        return await send(session, request)

    return mock.patch.object(AIOHTTPSession, "send", send_plainly)
