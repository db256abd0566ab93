"""Reads, redrives and discards dead letters in the background, so that the work outlasts the tab that began it.

A pass over a DLQ hides the messages that it has seen. So each DLQ has one pass at a time, and the others queue.
"""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import StrEnum

from msgflow.console.readings import explained
from msgflow.core.errors import ConfigError
from msgflow.core.resources import Destination
from msgflow.ops.dlq.corrections import Correction, redrive_corrected
from msgflow.ops.dlq.letters import DlqMessage, Filter
from msgflow.ops.dlq.moves import Mover, MoveReport
from msgflow.ops.dlq.scan import Coverage, Scan
from msgflow.ops.dlq.summary import ErrorCount, group_by_cause
from msgflow.ops.queues import Account, DeadLetterQueue, dlq_of
from msgflow.wire.limits import size_of

MAX_SNAPSHOT_BYTES = 200_000_000
_TRANSFERS_KEPT = 100
Causes = Sequence[tuple[ErrorCount, list[str]]]


class Phase(StrEnum):
    UNCONFIRMED = "unconfirmed"
    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"


@dataclass(eq=False, kw_only=True)
class DlqTask:
    queue: Destination
    """The queue whose dead letters these are."""
    dlq: DeadLetterQueue
    phase: Phase = Phase.UNCONFIRMED
    began: float = field(default_factory=time.time)
    coverage: Coverage = field(default_factory=lambda: Coverage(0))
    error: str | None = None
    stopping: threading.Event = field(default_factory=threading.Event)

    @property
    def active(self) -> bool:
        return self.phase in (Phase.QUEUED, Phase.RUNNING)


@dataclass(eq=False, kw_only=True)
class DlqSnapshot(DlqTask):
    """The dead letters that one pass saw. Pages show these, and never read the DLQ themselves."""

    letters: list[DlqMessage] = field(default_factory=list)
    too_large: bool = False
    _grouped: tuple[object, Causes] = (None, ())

    def causes(self, filter: Filter, letters: Sequence[DlqMessage]) -> Causes:
        """Those of `letters`, which the filter picked. Grouping is slow, so the last result is kept."""
        wanted, grouped = (filter, len(letters)), self._grouped
        if grouped[0] != wanted:
            self._grouped = grouped = (wanted, group_by_cause(letters))
        return grouped[1]

    @property
    def complete(self) -> bool:
        return self.coverage.complete and not (self.error or self.too_large or self.stopping.is_set())


@dataclass(eq=False, kw_only=True)
class Transfer(DlqTask):
    """A redrive or a discard, from its confirmation to its result."""

    id: str = field(default_factory=lambda: secrets.token_hex(6))
    app: str
    back: str
    """The address of the list that the letters were chosen from."""
    discard: bool
    examples: Sequence[DlqMessage]
    count: int
    sqs_ids: frozenset[str] | None
    """None for all that had failed when this began, seen or not. `count` is then SQS's estimate."""
    correction: Correction | None = None
    report: MoveReport = field(default_factory=MoveReport)

    @property
    def filter(self) -> Filter:
        return Filter(until=self.began) if self.sqs_ids is None else Filter(limit=self.count, sqs_ids=self.sqs_ids)

    @property
    def not_found(self) -> int:
        """How many of the chosen letters the pass did not meet."""
        report = self.report
        return 0 if self.sqs_ids is None else self.count - report.done - report.failed.total() - report.stopped.total()


class _StoppableScan(Scan):
    def __init__(self, account: Account, task: DlqTask, filter: Filter) -> None:
        super().__init__(account, task.dlq, filter)
        self._stopping = task.stopping
        task.coverage = self.coverage

    @property
    def satisfied(self) -> bool:
        return self._stopping.is_set() or super().satisfied


class DlqTasks:
    def __init__(self, account: Account, on_change: Callable[[], None]) -> None:
        self._account, self._on_change = account, on_change
        self._lock = threading.Lock()
        self._threads: dict[Destination, ThreadPoolExecutor] = {}
        self.snapshots: dict[Destination, DlqSnapshot] = {}
        self.transfers: dict[str, Transfer] = {}

    def read(self, queue: Destination) -> None:
        """Take a new snapshot of the queue's dead letters, unless one is being taken."""
        snapshot = DlqSnapshot(queue=queue, dlq=self._dlq_of(queue))
        with self._lock:
            if not (queue in self.snapshots and self.snapshots[queue].active):
                self.snapshots[queue] = snapshot
                self._enqueue(snapshot, lambda: self._read(snapshot))

    def propose(self, transfer: Transfer) -> None:
        with self._lock:
            self.transfers[transfer.id] = transfer
            for id in [id for id, other in self.transfers.items() if not other.active][:-_TRANSFERS_KEPT]:
                del self.transfers[id]

    def confirm(self, transfer: Transfer) -> None:
        """Start it, unless a second click or another tab already has."""
        with self._lock:
            if transfer.phase is Phase.UNCONFIRMED:
                self._enqueue(transfer, lambda: self._transfer(transfer))

    def stop(self) -> None:
        """End each pass after its current step, and wait until it has handed back what it hides."""
        with self._lock:
            for task in [*self.snapshots.values(), *self.transfers.values()]:
                task.stopping.set()
            threads = list(self._threads.values())
        for thread in threads:
            thread.shutdown()

    def _dlq_of(self, queue: Destination) -> DeadLetterQueue:
        """It goes by ARNs, since a name would get MSGFLOW_PREFIX even if the queue is external."""
        attributes = self._account.attributes(queue)
        if (dlq := dlq_of(attributes)) is None:
            raise ConfigError(f"The {queue} has no dead-letter queue. Run `msgflow infra apply MOD:APP`.")
        source = Destination("queue", attributes["QueueArn"])
        others = self._account.dead_letter_queue(dlq.reference).sources
        return DeadLetterQueue(dlq, tuple(dict.fromkeys((source, *others))), only=source)

    def _enqueue(self, task: DlqTask, work: Callable[[], None]) -> None:
        def run() -> None:
            task.phase = Phase.RUNNING
            try:
                work()
            except Exception as error:
                task.error = explained(error)
            task.phase = Phase.ENDED
            self._on_change()

        task.phase = Phase.QUEUED
        self._threads.setdefault(task.dlq.queue, ThreadPoolExecutor(1, "msgflow-console-dlq")).submit(run)

    def _read(self, snapshot: DlqSnapshot) -> None:
        size = 0
        with _StoppableScan(self._account, snapshot, Filter()) as scan:
            for dead in scan.look(lambda: None):
                snapshot.letters.append(dead)
                size += size_of(dead.delivery.body, dead.delivery.attributes)
                if size > MAX_SNAPSHOT_BYTES:
                    snapshot.too_large = True
                    return

    def _transfer(self, transfer: Transfer) -> None:
        if transfer.stopping.is_set():  # It was stopped while it waited for its turn.
            return
        try:
            if transfer.correction:
                redrive_corrected(self._account, transfer.correction)
                transfer.report.done = 1
                return
            with _StoppableScan(self._account, transfer, transfer.filter) as scan:
                mover = Mover(scan, discard=transfer.discard)
                transfer.report = mover.report
                mover.run(lambda: None)
        finally:
            self._forget_moved(transfer)

    def _forget_moved(self, transfer: Transfer) -> None:
        """Take the letters out of the snapshot. If only some of them went, nobody knows which, so it is dropped."""
        with self._lock:
            snapshot = self.snapshots.get(transfer.queue)
            if snapshot is None or snapshot.active:
                return
            if transfer.sqs_ids is not None and transfer.report.done == transfer.count:
                snapshot.letters = [dead for dead in snapshot.letters if dead.delivery.sqs_id not in transfer.sqs_ids]
            elif transfer.report.done:
                del self.snapshots[transfer.queue]
