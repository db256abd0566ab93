"""Pointing AWS SDKs at a local AWS, and at nothing else."""

import functools
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
import botocore.session
from botocore.config import Config

from msgflow.core.environment import changed_environment

REGION = "us-east-1"

CREDENTIAL = "testing"
SIGNED_FOR = re.compile(r"/([\w-]+)/([\w-]+)/aws4_request")
"""Finds the region and the service in a request's Authorization header."""
OVERRIDING = (
    "AWS_PROFILE",
    "AWS_DEFAULT_PROFILE",
    "AWS_SESSION_TOKEN",
    "AWS_SECURITY_TOKEN",
    "AWS_CREDENTIAL_EXPIRATION",
    "AWS_ENDPOINT_URL_",
    "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
    "AWS_USE_FIPS_ENDPOINT",
    "AWS_USE_DUALSTACK_ENDPOINT",
)
_session_lock = threading.Lock()
active_urls: list[str] = []
"""Where `activated` points the environment, from the outermost block to the innermost."""


def variables(url: str) -> dict[str, str]:
    return {
        "AWS_ACCESS_KEY_ID": CREDENTIAL,
        "AWS_SECRET_ACCESS_KEY": CREDENTIAL,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": url,
    }


@contextmanager
def activated(url: str) -> Iterator[None]:
    # ~/.aws/config can tell the SDK to ignore AWS_ENDPOINT_URL, and a proxy would carry the requests elsewhere.
    wanted = variables(url) | {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    wanted["no_proxy"] = direct if direct == "*" else ",".join(filter(None, [direct, "127.0.0.1"]))
    unset = dict.fromkeys(name for name in os.environ if name.startswith(OVERRIDING))
    session, boto3.DEFAULT_SESSION = boto3.DEFAULT_SESSION, None
    active_urls.append(url)
    try:
        with changed_environment(unset | wanted):
            yield
    finally:
        active_urls.remove(url)
        boto3.DEFAULT_SESSION = session


def new_client(service: str, url: str) -> Any:
    config = Config(proxies={}, max_pool_connections=64, use_fips_endpoint=False, use_dualstack_endpoint=False)
    with _session_lock:
        return _session().client(service, endpoint_url=url, config=config)


@functools.cache
def _session() -> Any:
    """A boto3 session that reads no profile and no file. It is shared, because loading service models is slow."""
    unset, empty = (None, None, None, None), (None, None, os.devnull, None)
    core = botocore.session.Session({"profile": unset, "config_file": empty, "credentials_file": empty})
    core.set_config_variable("defaults_mode", "legacy")  # "auto" asks the instance metadata service.
    return boto3.Session(CREDENTIAL, CREDENTIAL, region_name=REGION, botocore_session=core)
