"""Apps on a private local AWS, for the length of a test."""

import math
import tempfile
import uuid
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self
from uuid import UUID

from msgflow import wire
from msgflow.app import App, check_parts, spec_of, swapped
from msgflow.aws.clients import BlockingAws
from msgflow.aws.errors import AwsError, SetupError
from msgflow.aws.publishers import Publishing
from msgflow.core import options
from msgflow.core.blocking import run_blocking
from msgflow.core.checks import check_together
from msgflow.core.context import AttributeValues
from msgflow.core.errors import ConfigError, MsgflowError, Reject
from msgflow.core.message import Message, entity_key
from msgflow.core.resources import Destination, Queue, Topic, local_names, short_name
from msgflow.core.spec import AppSpec, Lifespan
from msgflow.core.state import Model
from msgflow.core.store import OnFrameworksConnections, SqlBacked, Store, Write
from msgflow.core.time import Duration
from msgflow.deploy.apply import apply
from msgflow.ops.queues import Account
from msgflow.records.formats import Addresses
from msgflow.schedule.entries import in_use_mark
from msgflow.schedule.ticks import Ticks
from msgflow.stores.dynamo.store import DynamoStore
from msgflow.stores.memory import MemoryStore
from msgflow.stores.sql.store import stand_in
from msgflow.testing import startup  # noqa: F401
from msgflow.testing.draining import Draining
from msgflow.testing.handler_loop import HandlerLoop
from msgflow.testing.local import LocalAws
from msgflow.testing.local.diversion import diverted
from msgflow.testing.results import bucket_of, messages_in, raw_message, state_in, undeclared
from msgflow.wire import Delivery, Incoming, Outgoing, copies
from msgflow.wire.compose import destination
from msgflow.wire.dead_letter import DeadLetter, dead_letter_of
from msgflow.wire.payloads import pointer_in


class Sandbox:
    """The real worker on local AWS. Handlers run only inside `drain` and `advance`, on a loop of its own.

    `store` and `lifespan` replace the apps' own. Without `store`, each app gets an empty one of the same kind.
    Its clock starts at `now`, and runs from there.
    """

    def __init__(
        self, *apps: App, store: Store | None = None, lifespan: Lifespan | None = None, now: datetime | None = None
    ) -> None:
        if not apps or not all(isinstance(app, App) for app in apps):
            raise ConfigError("A Sandbox takes one or more apps: Sandbox(app) or Sandbox(shop, warehouse).")
        check_parts(store, lifespan)
        options.moment("now", now)
        self._apps, self._store, self._lifespan, self._start = apps, store, lifespan, now
        self._stack: ExitStack | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._aws = stack.enter_context(LocalAws(journal=True, reuse_port=True))
            self._aws.keep_old_messages()
            if self._start:
                self._aws.set_clock(self._start.timestamp())
            stack.enter_context(diverted(self._aws.url))
            stack.enter_context(local_names())
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._specs = [self._adapt(spec_of(app), folder, stack) for app in self._apps]
            check_together(self._specs)
            for app, spec in zip(self._apps, self._specs, strict=True):
                stack.enter_context(swapped(app, spec))
            clients = BlockingAws()
            stack.callback(clients.close)
            apply(self._specs, clients, everything=True)
            for spec in self._specs:
                if isinstance(spec.store, SqlBacked):
                    spec.store.open()  # A test may publish through the outbox before any worker has made the table.
                if isinstance(spec.store, DynamoStore) and spec.store is self._store:
                    _mark_in_use(spec.store, Addresses(spec.name))
                if spec.schedules:
                    Ticks(spec).make(self._aws.now())  # Its ticks count from here.
            self._account = Account(clients)
            self._publishing = Publishing(clients, bucket_of(self._specs))
            self._handlers = HandlerLoop()
            stack.callback(self._handlers.close)
            self._running = self._handlers.enter_lifespans(self._specs)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        stack, self._stack = self._stack, None
        if stack:
            stack.close()

    def publish(
        self,
        target: Queue | Topic,
        message: Message | str | Mapping[str, Any],
        *,
        id: str | None = None,
        delay: Duration | None = None,
        attributes: AttributeValues | None = None,
        group: str | None = None,
    ) -> str | None:
        """Publish a Message, and return its id.

        Text, or a dict as JSON, goes out as another producer's would: with only `attributes`, and in `group` on FIFO.
        """
        to = self._find(target)
        if isinstance(message, Message):
            if group is not None:
                raise ConfigError("A Message's group comes from its Key. Drop group=, or publish a raw body.")
            ids = None if id is None else [id]
            return run_blocking(self._publishing.publish(target, [message], ids, delay, attributes))[0]
        if id is not None or delay is not None:
            raise ConfigError("A raw body takes no id or delay. Publish a Message instead.")
        self._send([raw_message(to, message, uuid.uuid4().hex, attributes, group)])
        return None

    def drain(self, *, limit: int = 500, timeout: Duration = 30) -> None:
        """Run the handlers until nothing is left to do. Delays and backoff take no real time. No timer fires.

        Gives up after `limit` successes beyond ten per queued message, or if nothing finishes for `timeout` seconds.
        """
        self._run(limit, timeout)

    def advance(self, duration: Duration, *, limit: int = 500, timeout: Duration = 30) -> None:
        """Move the clock on. The timers and ticks on the way fire in order, with a `drain` before and after each."""
        self._run(limit, timeout, options.duration("duration", duration))

    def _run(self, limit: int, timeout: Duration, advance: float | None = None) -> None:
        self._check_open()
        if not isinstance(limit, int | float):
            raise ConfigError(f"limit must be a number of handler runs, not {limit!r}.")
        queued = sum(len(self._aws.peek(self._find(queue).name)) for spec in self._specs for queue in spec.queues)
        seconds = math.inf if timeout == math.inf else options.duration("timeout", timeout)
        draining = Draining(self._aws, self._running, limit, seconds, advance)
        try:
            draining.run(self._handlers, queued)
        finally:
            for text in sorted(draining.warnings()):
                warnings.warn(text, stacklevel=3)

    def published(self, target: Queue | Topic) -> list[Any]:
        """Every message that the topic or queue has been sent, once and in order."""
        to = self._find(target)
        if not ((sent := self._aws.accepted(to.kind, to.name)) or self._exists(to)):
            warnings.warn(undeclared(to.kind, to.name), stacklevel=2)
        return messages_in(to, map(self._with_payload, _read_all(sent)))

    def dead_letters(self, queue: Queue) -> list[DeadLetter]:
        return [dead_letter_of(letter) for letter in _read_all(self._aws.peek(self._dlq(queue).name))]

    def redrive(self, queue: Queue) -> int:
        """Move the queue's dead letters back to it, and return how many. They run in the next `drain`."""
        to, dlq = self._find(queue), self._dlq(queue)
        letters = _read_all(self._aws.peek(dlq.name))
        self._send([copies.redriven_copy(letter, to, self._account.max_bytes(to)) for letter in letters])
        self.client("sqs").purge_queue(QueueUrl=self._account.address(dlq))
        return len(letters)

    def load(self, model: type[Model], entity: str, key: str | int | UUID) -> Model | None:
        """The entity's State, in the app whose handlers keep this model."""
        self._check_open()
        return state_in(self._specs, model, entity_key(entity, key))

    def client(self, service: str) -> Any:
        """A boto3 client on the sandbox."""
        self._check_open()
        return self._aws.client(service)

    def _adapt(self, spec: AppSpec, folder: Path, stack: ExitStack) -> AppSpec:
        store = spec.store and (self._store or _stand_in(spec.store, spec, folder))
        if spec.store and isinstance(declared := self._store or spec.store, OnFrameworksConnections):
            store = stack.enter_context(declared.for_sandbox())
        for handler in spec.handlers:
            if store and handler.signature.session:
                store.check(handler.signature.session)
        return replace(spec, store=store, lifespan=self._lifespan or spec.lifespan, now=self._aws.now)

    def _check_open(self) -> None:
        if self._stack is None:
            raise MsgflowError("This Sandbox is not running. Use it inside `with Sandbox(app) as aws:`.")

    def _find(self, target: Queue | Topic) -> Destination:
        self._check_open()
        return destination(target)

    def _exists(self, to: Destination) -> bool:
        with suppress(AwsError):
            return bool(self._account.attributes(to))
        return False

    def _dlq(self, queue: Queue) -> Destination:
        to = self._find(queue)
        try:
            return run_blocking(self._account.sender.directory.settings(to)).dlq
        except SetupError:
            raise SetupError(f"The {to} has no dead letters here. Pass a queue that a handler reads.") from None

    def _with_payload(self, incoming: Incoming) -> Incoming:
        """With the body that it points to in S3, if that is there."""
        if pointer := pointer_in(incoming.body, incoming.attributes):
            with suppress(Reject, MsgflowError, UnicodeDecodeError):
                return replace(incoming, body=run_blocking(self._account.sender.fetch(pointer)).decode())
        return incoming

    def _send(self, messages: list[Outgoing]) -> None:
        if messages and (unsent := run_blocking(self._account.sender.send(messages))):
            raise MsgflowError(str(next(filter(None, unsent.values()))))


def _stand_in(store: Store, app: AppSpec, folder: Path) -> Store:
    """A store of the same kind, so that `dynamo_write` and sessions work: a table on local AWS, or a SQLite file."""
    if isinstance(store, DynamoStore):
        return DynamoStore(short_name(store.table), remember=store.remember)
    if any(handler.signature.session for handler in app.handlers):
        return stand_in(store, f"sqlite:///{folder / app.name}.db")
    return MemoryStore(remember=store.remember)


def _mark_in_use(store: Store, addresses: Addresses) -> None:
    """A store that an earlier Sandbox has used takes these records for written, although its table is new."""
    for address in (addresses.outbox_in_use, addresses.timers_in_use):
        store.commit([Write(address, None, in_use_mark(address), overwrites=True)])


def _read_all(messages: list[dict[str, Any]]) -> list[Incoming]:
    return [wire.read(Delivery.from_sqs(message)) for message in messages]
