import os
import signal
import socket

import boto3
import pytest

from tests.support.referee import DUMMY, Referee

pytest_plugins = ["tests.support.stores", "tests.support.workers"]

# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _stay_on_this_machine():
    """Without an `aws` or `referee` fixture, the SDK meets a loopback port of ours that refuses connections."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith(("AWS_", "MSGFLOW_PREFIX"))]:
            patch.delenv(name)
        for name, value in (DUMMY | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def aws():
    """Local AWS, which the environment points to."""
    from msgflow.testing.local import LocalAws

    with LocalAws() as local, local.activate():
        yield local


@pytest.fixture
def referee(monkeypatch):
    """The referee, which the environment points to."""
    with Referee() as server:
        for name, value in server.environ.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
        yield server
