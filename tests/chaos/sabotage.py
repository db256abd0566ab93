"""Takes one protection out of a campaign's own workers and producers, to show that the checker notices."""

import asyncio
from contextlib import suppress
from typing import NamedTuple
from unittest.mock import patch

from tests.chaos import blows, checker, timer_checker
from tests.chaos.outbox import checker as outbox


class Sabotage(NamedTuple):
    finding: str
    """What a checker must find."""
    blows: tuple[str, ...] = ()
    """The only ones that its run needs, which keeps it short."""
    needs_sleeper: bool = False


SABOTAGES = {
    "done-marks": Sabotage(checker.TWICE),
    "versions": Sabotage(checker.OUT_OF_ORDER),
    "fencing": Sabotage(checker.TWICE, needs_sleeper=True),
    "blocking": Sabotage(checker.OUT_OF_ORDER),
    "shared-transaction": Sabotage(outbox.UNCOMMITTED),
    "relay-order": Sabotage(outbox.OUT_OF_ORDER),
    "send-before-delete": Sabotage(outbox.LOST, (f"{blows.KILLED} {blows.before_sending(blows.OUTBOX)}",)),
    "timer-cancelling": Sabotage(timer_checker.OUTDATED),
    "batch-rollback": Sabotage(checker.TWICE),
    "kafka-order": Sabotage(checker.OUT_OF_ORDER),
    # It has two kills, since one can meet only records that the traffic sends twice, and then nothing is lost.
    "send-before-offset": Sabotage(checker.LOST, (f"{blows.KILLED} {blows.before_sending(blows.KAFKA)}",) * 2),
}


def _reverse_pages(source_class):
    in_order = source_class.take

    async def take_reversed(source):
        return (await in_order(source))[::-1]

    patch.object(source_class, "take", take_reversed).start()


def remove(protection):
    from msgflow import SqlStore
    from msgflow.core.errors import Conflict, Outage
    from msgflow.kafka.source import KafkaSource
    from msgflow.pipeline import blocking, decide, versions
    from msgflow.pipeline.batch_call import BatchCall
    from msgflow.records import formats as records
    from msgflow.schedule.source import ShardSource
    from msgflow.schedule.timers import TimerChanges
    from msgflow.stores.sql.session import SqlTransaction

    match protection:
        case "done-marks":  # A commit does not record that its message is done.
            patch.object(
                decide, "InboxRecord", lambda **fields: records.InboxRecord(**fields | {"done": False})
            ).start()
        case "versions":  # A message runs whatever its version.
            patch.object(versions, "_last_version", lambda job, seen: None).start()
        case "fencing":  # A handler's transaction commits although its claim was taken over.
            conditional = SqlTransaction._apply

            def regardless(*arguments):
                with suppress(Conflict):
                    conditional(*arguments)

            patch.object(SqlTransaction, "_apply", regardless).start()
        case "blocking":  # A group's messages run although its dead letter has not.
            patch.object(blocking, "must_wait", lambda job, seen: False).start()
        case "shared-transaction":  # An entry is written at once, in a transaction of its own.

            def join_nothing(store, session):
                def append(record):
                    with suppress(Outage):
                        store.append([record])

                return append

            patch.object(SqlStore, "join", join_nothing).start()
        case "relay-order":  # A relay sends the messages of each page from the last to the first.
            _reverse_pages(ShardSource)
        case "kafka-order":  # The relay of Kafka's records does the same.
            _reverse_pages(KafkaSource)
        case "send-before-delete":  # A relay deletes entries as soon as it has read them.
            take = ShardSource.take

            async def take_and_delete(shard):
                if page := await take(shard):
                    await shard.in_thread(shard.entries.remove, page)
                return page

            patch.object(ShardSource, "take", take_and_delete).start()
        case "timer-cancelling":  # Cancelling a timer changes nothing.
            patch.object(TimerChanges, "cancel", lambda changes, name: None).start()
        case "batch-rollback":  # When a batch names a failure, its writes are kept, and yet the others run again.
            call_handler = BatchCall._call_handler

            async def call_and_keep_writes(call, run):
                await call_handler(call, run)
                if call._failures:
                    await run._transaction.commit([])

            patch.object(BatchCall, "_call_handler", call_and_keep_writes).start()
        case "send-before-offset":  # A relay commits the offsets of records as soon as it has read them.
            read, confirm = KafkaSource.take, KafkaSource.confirm

            def uncommitted(assignments):
                return any(each.committed != each.confirmed for each in assignments)

            async def read_and_commit(source):
                if page := await read(source):
                    assignments = {pending.assignment for pending in page}
                    for pending in page:
                        pending.assignment.confirmed = pending.next_offset
                    # A commit can be refused for many seconds, while the group rebalances, and no event tells of it.
                    while uncommitted(assignments & source._buffers.keys()):  # noqa: ASYNC110
                        await asyncio.sleep(0.05)
                return page

            async def confirm_and_keep_offsets(source, sent):
                """Confirming the start of a page would move its offsets back, and so undo the sabotage."""
                offsets = {pending.assignment: pending.assignment.confirmed for pending in sent}
                await confirm(source, sent)
                for assignment, offset in offsets.items():
                    assignment.confirmed = offset

            patch.object(KafkaSource, "take", read_and_commit).start()
            patch.object(KafkaSource, "confirm", confirm_and_keep_offsets).start()
