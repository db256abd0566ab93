"""Keeps AWS clients that were made before a test, and so know nothing of local AWS, away from the real account."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from aiobotocore.httpsession import AIOHTTPSession
from botocore.httpsession import URLLib3Session

from msgflow.testing.local import environment

_AWS_HOST = re.compile(r"\.(amazonaws\.com(\.cn)?|amazonaws\.eu|aws)$")


@contextmanager
def diverted(url: str, url_for: Callable[[str], str] | None = None) -> Iterator[None]:
    """Point new clients at `url`, and send the requests of older ones there too.

    The real account is at AWS's own hosts, or at an endpoint that the environment named until now. A client that was
    given any other endpoint, such as an emulator's, still reaches it. `url_for` chooses an address by the service.
    """
    configured = {value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT_URL") and value}
    hosts = {urlsplit(endpoint).netloc for endpoint in {url, *configured.difference(environment.active_urls)}}

    def diverting(send: Any) -> Any:
        def divert(session: Any, request: Any) -> Any:
            if is_account(request.url, hosts):
                request = _readdressed(request, url_for or (lambda _: url))
            return send(session, request)

        return divert

    with environment.activated(url), ExitStack() as stack:
        for session in (URLLib3Session, AIOHTTPSession):
            stack.enter_context(mock.patch.object(session, "send", diverting(session.send)))
        yield


def is_account(url: str, hosts: set[str]) -> bool:
    to = urlsplit(url)
    # S3 puts the bucket's name in front of the host.
    return any(f".{to.netloc}".endswith(f".{host}") for host in hosts) or bool(_AWS_HOST.search(to.hostname or ""))


def moved(url: str, local_url: str) -> str:
    """The same resource on local AWS, where a bucket's name is part of the path."""
    to, local = urlsplit(url), urlsplit(local_url)
    bucket = re.fullmatch(r"(.+)\.s3[.-].*", to.hostname or "")
    path = f"/{bucket[1]}{to.path}" if bucket else to.path
    return to._replace(scheme=local.scheme, netloc=local.netloc, path=path).geturl()


def _readdressed(request: Any, url_for: Callable[[str], str]) -> Any:
    """A copy that goes to local AWS, which takes the region from the signature and does not verify it."""
    request = copy(request)
    headers = request.headers = request.headers.copy()
    signature = headers.get("Authorization", "")
    signature = signature.decode() if isinstance(signature, bytes) else signature
    if signed := environment.SIGNED_FOR.search(signature):
        headers["Authorization"] = environment.SIGNED_FOR.sub(rf"/{environment.REGION}/\2/aws4_request", signature)
    request.url = moved(request.url, url_for(signed[2] if signed else ""))
    headers.pop("Host", None)
    return request
