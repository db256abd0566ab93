"""Calls to AWS, through boto3 or aioboto3. No other module creates a client.

Code that talks to AWS is written once, as coroutines over `Aws`. With `BlockingAws` those never suspend,
so `run_blocking` runs them without an event loop.
"""

import asyncio
import contextvars
import os
import threading
import time
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any, Protocol, TypeVar

from msgflow.aws.errors import explain

T = TypeVar("T")
Json = dict[str, Any]

_LOADERS: dict[str | None, Any] = {}
_CONFIG = {
    "connect_timeout": 5,
    "read_timeout": 30,
    "tcp_keepalive": True,
    "retries": {"mode": "standard"},
    "max_pool_connections": 100,
    "user_agent_extra": "msgflow",
}


class Aws(Protocol):
    async def call(self, service: str, action: str, params: Mapping[str, Any], region: str | None = None) -> Json:
        """Raises AwsError. A streamed `Body` comes back as bytes."""

    async def region(self) -> str: ...

    async def sleep(self, seconds: float) -> None: ...

    async def together(self, work: Sequence[Coroutine[Any, Any, None]]) -> None:
        """Run coroutines over this `Aws` side by side."""


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    coroutine.close()
    raise RuntimeError("A coroutine over BlockingAws awaited something else.")


def _in_thread(coroutine: Coroutine[Any, Any, None]) -> Future[None]:
    """Not an executor, which refuses work while Python exits and keeps the process alive after Ctrl-C."""
    future = Future[None]()

    def run() -> None:
        try:
            future.set_result(run_blocking(coroutine))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=contextvars.copy_context().run, args=[run], name="msgflow-send", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread in an atexit hook.
        future.set_result(run_blocking(coroutine))
    return future


def _new_session(sdk: Any, core_module: Any) -> Any:
    """Sessions share the service models, which take a tenth of a second and megabytes to load."""
    core = core_module.get_session()
    session = sdk.Session(botocore_session=core)
    core.register_component(
        "data_loader", _LOADERS.setdefault(os.getenv("AWS_DATA_PATH"), core.get_component("data_loader"))
    )
    return session


def _region(session: Any) -> str | None:
    # botocore overlooks AWS_REGION, which is the one that ECS and the other SDKs use.
    return session.region_name or os.environ.get("AWS_REGION")


class BlockingAws:
    """Thread-safe. `config` overrides botocore's Config."""

    def __init__(self, session: Any = None, **config: Any) -> None:
        self._session = session
        self._config = _CONFIG | config
        self._clients: dict[tuple[str, str | None], Any] = {}
        self._lock = threading.Lock()

    def client(self, service: str, region: str | None = None) -> Any:
        import boto3
        import botocore.session
        from botocore.config import Config

        with self._lock:
            if (service, region) not in self._clients:
                try:
                    self._session = self._session or _new_session(boto3, botocore.session)
                    self._clients[service, region] = self._session.client(
                        service, region_name=region or _region(self._session), config=Config(**self._config)
                    )
                except Exception as error:
                    raise explain(error) from error
            return self._clients[service, region]

    def request(self, service: str, action: str, params: Mapping[str, Any], region: str | None = None) -> Json:
        """`call`, for code that has no async form."""
        method = getattr(self.client(service, region), action)
        try:
            reply: Json = method(**params)
            return {**reply, "Body": reply["Body"].read()} if "Body" in reply else reply
        except Exception as error:
            raise explain(error, service, action, params) from error

    async def call(self, service: str, action: str, params: Mapping[str, Any], region: str | None = None) -> Json:
        return self.request(service, action, params, region)

    async def region(self) -> str:
        return str(self.client("sns").meta.region_name)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def together(self, work: Sequence[Coroutine[Any, Any, None]]) -> None:
        others = [_in_thread(coroutine) for coroutine in work[1:]]
        await work[0]
        for other in others:
            other.result()

    def close(self) -> None:
        with self._lock:
            while self._clients:
                self._clients.popitem()[1].close()


class AsyncAws:
    """For one event loop. Each instance has connections of its own."""

    def __init__(self, session: Any = None, **config: Any) -> None:
        self._session = session
        self._config = _CONFIG | config
        self._clients: dict[tuple[str, str | None], Any] = {}
        self._lock = asyncio.Lock()
        self._open = AsyncExitStack()

    def sibling(self, **config: Any) -> "AsyncAws":
        """The same credentials over other connections."""
        return AsyncAws(self._get_session(), **self._config | config)

    async def client(self, service: str, region: str | None = None) -> Any:
        if (service, region) in self._clients:
            return self._clients[service, region]
        from aiobotocore.config import AioConfig

        async with self._lock:
            if (service, region) not in self._clients:
                session = self._get_session()
                try:
                    client = session.client(
                        service, region_name=region or _region(session), config=AioConfig(**self._config)
                    )
                    self._clients[service, region] = await self._open.enter_async_context(client)
                except Exception as error:
                    raise explain(error) from error
            return self._clients[service, region]

    async def call(self, service: str, action: str, params: Mapping[str, Any], region: str | None = None) -> Json:
        method = getattr(await self.client(service, region), action)
        try:
            reply: Json = await method(**params)
            return {**reply, "Body": await reply["Body"].read()} if "Body" in reply else reply
        except Exception as error:
            raise explain(error, service, action, params) from error

    async def region(self) -> str:
        return str((await self.client("sns")).meta.region_name)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def together(self, work: Sequence[Coroutine[Any, Any, None]]) -> None:
        await asyncio.gather(*work)

    async def close(self) -> None:
        self._clients.clear()
        await self._open.aclose()

    def _get_session(self) -> Any:
        import aioboto3
        import aiobotocore.session

        try:
            self._session = self._session or _new_session(aioboto3, aiobotocore.session)
        except Exception as error:
            raise explain(error) from error
        return self._session
