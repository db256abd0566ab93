"""Redrives one dead letter with another body, under the same id and in its key's order. These functions block.

`find_letter`, then `check_correction`, then `redrive_corrected`. Only the last changes anything, so the operator can be
asked in between. Each raises a MsgflowError that says what to do instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pydantic_core import from_json

from msgflow import wire
from msgflow.core.blocking import run_blocking
from msgflow.core.errors import MsgflowError
from msgflow.core.message import shape_of
from msgflow.core.resources import Destination, destination_of
from msgflow.core.spec import AppSpec
from msgflow.core.text import digest
from msgflow.core.versions import Latest, Sequential
from msgflow.ops.dlq.letters import DlqMessage, Filter
from msgflow.ops.dlq.moves import Mover
from msgflow.ops.dlq.scan import Scan
from msgflow.ops.queues import Account, DeadLetterQueue
from msgflow.pipeline.decode import Job, Route
from msgflow.pipeline.versions import last_of_type
from msgflow.records.formats import Addresses, EntityRecord, HeldMessage, InboxRecord, decode
from msgflow.wire import Incoming, Outgoing, copies, payloads

_PUBLISH_ANEW = "discard this dead letter and send a new message with `msgflow publish`"


@dataclass(frozen=True)
class Correction:
    dlq: DeadLetterQueue
    dead: DlqMessage
    copy: Outgoing
    """What will be sent in the dead letter's place."""
    handler: str | None
    """The handler whose model has accepted the body, or None if no app that reads the queue was given."""
    bucket: str | None
    """Where the body goes if it is too large for the queue."""
    check_again: Callable[[], None] = lambda: None
    """Raises if the key has moved on since the check, as it may while the operator decides."""


def find_letter(scan: Scan) -> DlqMessage:
    """The dead letter that an open scan matches. Of several copies of one message, the first."""
    found = list(scan.look(lambda: None))
    if not found:
        hidden = "" if scan.coverage.complete else " Part of the queue could not be seen; `msgflow dlq list` says why."
        raise MsgflowError(f"No dead letter in {scan.dlq.queue.name} matches, so nothing was changed.{hidden}")
    if len({(dead.type, dead.source, dead.incoming.body) for dead in found}) > 1:
        raise MsgflowError(f"{len(found)} different dead letters match. Choose one with --type, --since or --until.")
    return found[0]


def check_correction(
    account: Account, dlq: DeadLetterQueue, dead: DlqMessage, body: str, apps: Sequence[AppSpec] = ()
) -> Correction:
    """Refuse a body that would fail again, be dropped, or leave its key waiting.

    `body` is what `dead.incoming.body` should have been, so it has no SNS envelope and is no pointer to S3. Unless one
    of `apps` reads the dead letter's queue, it is only checked to be JSON.
    """
    source = next((source for source in dlq.sources if source.name == dead.source), None)
    if source is None:
        raise MsgflowError(f"The dead letter names no queue that dead-letters into {dlq.queue.name}; {_PUBLISH_ANEW}.")
    if dead.failure.reason == "gap":
        raise MsgflowError(
            "This dead letter only reports a gap. Its message is held in the store, and will run as it is. "
            "Publish or redrive the missing version, or give that up with `msgflow held skip`."
        )
    if not body.strip():
        raise MsgflowError("The corrected body is empty. To drop the message, discard it.")
    corrected = copies.with_body(dead.incoming, wire.escape_json(body))
    readers = [(app, queue) for app in apps for queue in app.queues if destination_of(queue).name == source.name]
    if not readers:
        _check_without_app(dead, body)
        return Correction(dlq, dead, _copy(account, dead, corrected, source, None), None, None)
    app, queue = readers[0]
    route = Route(app, queue, run_blocking(account.sender.directory.settings(source)))
    job = route.decode(corrected)
    if job.decode_error or not job.handler:
        cause = job.decode_error.error if job.decode_error else "It points to S3. Give the message itself."
        raise MsgflowError(f"The corrected body would fail too, so nothing was changed. {cause}")
    _check_same_message(route.decode(dead.incoming), job)
    _check_would_run(app, job)
    bucket = app.bucket if corrected.body == corrected.delivery.body else None  # An envelope cannot be kept in S3.
    copy = _copy(account, dead, corrected, source, bucket)
    return Correction(dlq, dead, copy, job.handler.signature.name, bucket, partial(_check_would_run, app, job))


def redrive_corrected(account: Account, correction: Correction, *, dry_run: bool = False) -> None:
    """Send the corrected message, and then delete the dead letter. No other scan may be keeping that one hidden."""
    correction.check_again()
    copy = correction.copy
    if not dry_run:
        [copy] = run_blocking(account.sender.offload_large([copy], correction.bucket))
    only_this = Filter(sqs_ids=frozenset({correction.dead.delivery.sqs_id}), limit=1)
    with Scan(account, correction.dlq, only_this) as scan:
        mover = Mover(scan, corrected=copy, dry_run=dry_run)
        mover.run(lambda: None)
    if mover.report.failed:
        raise MsgflowError(f"The dead letter stayed in the queue. {next(iter(mover.report.failed))}")
    if mover.report.stopped:
        raise MsgflowError(
            f"An earlier dead letter of {correction.dead.key} is still in the queue, so nothing was changed. "
            "Redrive or discard that one first, to keep the order."
        )
    if not mover.report.done:
        raise MsgflowError("The dead letter has left the queue, or another reader hides it, so nothing was changed.")


def _check_without_app(dead: DlqMessage, body: str) -> None:
    try:
        value = from_json(body.removeprefix("\ufeff"), allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise MsgflowError(f"The corrected body is not JSON, so nothing was changed: {error}.") from None
    fields = value if isinstance(value, dict) else {}
    if fields.get("id") == dead.id and fields.keys() >= {"body", "failed_at"}:
        raise MsgflowError('That is a whole line of `dlq list` or `dlq export`. Give only the JSON in its "body".')
    if dead.delivery.body != dead.incoming.body and fields.keys() >= {"TopicArn", "Message"}:
        raise MsgflowError('That is a whole SNS envelope. Give only the JSON in its "Message".')


def _copy(account: Account, dead: DlqMessage, corrected: Incoming, to: Destination, bucket: str | None) -> Outgoing:
    max_bytes = account.max_bytes(to)
    copy = copies.redriven_copy(corrected, to, payloads.MAX_PAYLOAD)
    # A group knows a blocker that has no room for its id by the body alone, so it would not know the corrected one.
    copies_to_check = [copy, copies.redriven_copy(dead.incoming, to, max_bytes)] if to.fifo else [copy]
    if not all(wire.read_header(each.attributes) for each in copies_to_check):
        raise MsgflowError(f"The message has no room for msgflow's attribute, which keeps its id; {_PUBLISH_ANEW}.")
    if copy.size > max_bytes and not bucket:
        raise MsgflowError(
            f"The corrected message has {copy.size:,} bytes, and the {to} takes {max_bytes:,}. "
            "Shorten it, or name an app that has a payload_bucket."
        )
    # A redrive that was killed before its delete has used the usual deduplication id, and FIFO would drop this copy.
    return replace(copy, deduplication=copy.deduplication and digest(copy.deduplication, copy.body))


def _check_same_message(original: Job, corrected: Job) -> None:
    """An original that cannot be decoded has only its sender's word for its key, and none for its version."""
    if original.event_id not in (None, corrected.event_id):
        raise MsgflowError(
            f"The correction changes the id from {original.event_id} to {corrected.id}. Keep it, or {_PUBLISH_ANEW}."
        )
    entity = shape_of(corrected.message.__class__).entity
    # Another producer's FIFO group need not be named after the key.
    if corrected.entity and (key := original.key or "").startswith(f"{entity}:") and key != corrected.entity:
        raise MsgflowError(
            f"The correction changes the key from {key} to {corrected.entity}, where it has no place in line. "
            f"Keep the key, or {_PUBLISH_ANEW}."
        )
    if isinstance(corrected.versions, Sequential) and original.version not in (None, corrected.version):
        raise MsgflowError(
            f"The correction changes the version from {original.version} to {corrected.version}, so {corrected.entity} "
            f"would still wait for version {original.version}. Keep the version, or {_PUBLISH_ANEW}."
        )


def _check_would_run(app: AppSpec, job: Job) -> None:
    """A worker drops a duplicate or a stale version without a word, and by then the dead letter is gone."""
    if (store := app.store) is None:
        return
    addresses, policy = Addresses(app.name), job.versions
    inboxes = store.get([addresses.inbox(job.route.name, name, job.token) for name in (job.type, *job.other_names)])
    if any(inbox and decode(InboxRecord, inbox).done for inbox in inboxes):
        raise MsgflowError(f"{job.token} has been handled since, so this would be dropped; {_PUBLISH_ANEW}.")
    if not (policy and job.entity and job.version is not None):
        return
    address = addresses.entity(job.entity)
    record, held = store.get([address, addresses.held(address, job.version)])
    entity = decode(EntityRecord, record) if record else EntityRecord("entity", job.entity)
    per_type = isinstance(policy, Latest) and policy.per == "type"
    last = last_of_type(job, entity) if per_type else entity.version
    if last is not None and job.version <= last:
        raise MsgflowError(
            f"{job.entity} is at version {last}, so version {job.version} would be dropped as stale. "
            "Check the version, or discard this dead letter."
        )
    if held and not decode(HeldMessage, held).dead:
        raise MsgflowError(
            f"{job.entity} holds a version {job.version} already, so this one would be dropped as a duplicate. "
            "Check the version, or discard this dead letter."
        )
