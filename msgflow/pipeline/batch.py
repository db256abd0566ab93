"""Takes a claimed message through its batch handler, together with others. Before and after, it is on its own.

A batch has no task. Its first message makes the call, in its own slot, while the others wait to be told their result.
If the call fails, the next part to try is handed to that part's first message in the same way.
"""

import asyncio
from dataclasses import dataclass, field
from itertools import chain
from types import TracebackType
from typing import NamedTuple

from msgflow.core.causes import describe
from msgflow.core.errors import Conflict, Contention, Outage
from msgflow.core.store import ADDRESSES_PER_READ, Address
from msgflow.core.text import printable
from msgflow.pipeline import failures
from msgflow.pipeline.actions import SendToDlq
from msgflow.pipeline.attempt import CommittingAttempt
from msgflow.pipeline.batch_call import BatchCall
from msgflow.pipeline.effects import Effects
from msgflow.pipeline.gather import Gatherer
from msgflow.pipeline.logs import log
from msgflow.pipeline.ports import Interrupted, PutOff
from msgflow.pipeline.splitting import Splitting
from msgflow.pipeline.timed_run import HandlerTimeout
from msgflow.pipeline.tries import Attempt
from msgflow.records.changes import Stored
from msgflow.records.formats import AttemptHistory, TimerName

_PATIENCE = 5  # A call that has timed out gets these seconds to end, so that its messages can run again in halves.


@dataclass(slots=True)
class BatchedAttempt(CommittingAttempt):
    history: AttemptHistory
    alone: bool

    async def try_once(self) -> None:
        if self.seen.from_store:
            self.pipeline.gatherers[self.job.route].overdue = True
        try:
            effects = await run_in_batch(self, self.history, alone=self.alone)
        finally:
            self.note_if_still_running()
        if not effects.in_transaction:
            try:
                await self.leases.save(self.changes(effects), effects.items)
            except Contention as error:
                raise self.blame(error) from None


async def run_in_batch(attempt: Attempt, history: AttemptHistory, *, alone: bool = False) -> Effects:
    """Returns the message's effects, which a batch with a transaction has committed. With `alone`, it has its slot."""
    member, job = _Member(attempt, history, alone), attempt.job
    if alone:
        _start(batch := [member])
    else:
        batch = member.gatherer.add(member, job, attempt.slot.time_left() / 2, _start)
    try:
        while isinstance(told := await member.told, _Turn):
            member.told = asyncio.get_running_loop().create_future()
            await _take_turn(member, *told)
    finally:
        member.gatherer.close(batch)  # After a cancellation, nobody might be left to make the call.
    if job.route.queue.pause_after and not isinstance(told, Interrupted):
        await _count_for_pause(member, told)
    if isinstance(told, Exception):
        raise told.with_traceback(member.traceback)  # Many messages raise this one error, and each would add to it.
    if told.publishes and not told.in_transaction:
        await attempt.check_outbox(told)
    return told


class _Turn(NamedTuple):
    part: list["_Member"]
    splitting: Splitting["_Member"]


@dataclass(slots=True, eq=False)
class _Member:
    attempt: Attempt
    history: AttemptHistory
    has_slot: bool
    told: asyncio.Future[Effects | Exception | _Turn] = field(default_factory=asyncio.Future)
    error: Exception | None = None
    """That of the last call which it was in."""
    traceback: TracebackType | None = None
    call_worked: bool = False
    """Its call did not fail every message, so what the handler calls is not down."""

    @property
    def gatherer(self) -> Gatherer["_Member"]:
        return self.attempt.pipeline.gatherers[self.attempt.job.route]

    @property
    def timer_name(self) -> Stored[TimerName] | None:
        """The record that `decide` has read, if the message is a named timer of this app's."""
        if isinstance(self.attempt, BatchedAttempt) and (timer := self.attempt.job.incoming.header.timer):
            return self.attempt.seen.others.get(Address(timer, "-"))
        return None

    def tell(self, result: Effects | Exception) -> None:
        if isinstance(result, Exception):
            self.traceback = result.__traceback__
        if not self.told.done():
            self.told.set_result(result)

    def would_die_of(self, error: Exception) -> bool:
        soon = self.attempt.pipeline.runtime.clock.now() + _PATIENCE
        return isinstance(failures.after_error(self.attempt.job, self.history, error, soon, 0), SendToDlq)


async def _count_for_pause(member: _Member, result: Effects | Exception) -> None:
    """Raises the message's error, if that counts as a failure."""

    async def outcome() -> None:
        member.gatherer.failing = not member.call_worked
        if isinstance(result, Exception) and not member.call_worked:
            raise result.with_traceback(member.traceback)

    if gate := member.attempt.pipeline.gate(member.attempt.job.route.name):
        await gate.observe(member.attempt.job, outcome)


def _start(members: list[_Member]) -> None:
    (splitting := Splitting[_Member]()).repeat(members)
    _hand_on(splitting)


def _hand_on(splitting: Splitting[_Member]) -> None:
    if splitting.pointless:
        # The handler's service seems to be down, so all back off. But only a call of its own may dead-letter a message.
        for member in chain.from_iterable(splitting.take_rest()):
            if member.error is None or member.would_die_of(member.error):
                _start([member])
            else:
                member.tell(member.error)
    while part := splitting.next_part():
        if first := next((member for member in part if not member.told.done()), None):  # A cancelled one is done.
            first.told.set_result(_Turn(part, splitting))
            return


async def _take_turn(first: _Member, part: list[_Member], splitting: Splitting[_Member]) -> None:
    """One call takes one of the queue's slots, and one start of its rate."""
    attempt, slot = first.attempt, first.attempt.slot
    try:
        if not first.has_slot:
            await slot.take()
        gate = attempt.pipeline.gate(attempt.job.route.name)
        if gate and (seconds := await gate.turn(attempt.job, slot.time_left())) is not None:
            raise PutOff(seconds)
        first.gatherer.close(part)
        await _restart_cancelled_timers(part)
        for member in part:
            if member.attempt.slot.lost:
                member.tell(Interrupted())
        if part := [member for member in part if not member.told.done()]:
            await _call(first, part, splitting)
    except BaseException as error:
        for unrun in [part, *splitting.take_rest()]:
            _send_back(unrun, error if isinstance(error, PutOff | Outage) else Interrupted())
        raise
    finally:
        if not first.has_slot:
            slot.free()
    _hand_on(splitting)


async def _restart_cancelled_timers(part: list[_Member]) -> None:
    """A timer can be replaced or cancelled while it waits for its call. It then starts again, and is dropped."""
    timers = [(member, name) for member in part if (name := member.timer_name)]
    names = {name.address: Stored(name.address, name.blank) for _, name in timers}
    unread = list(names.values())
    for start in range(0, len(unread), ADDRESSES_PER_READ):
        await part[0].attempt.pipeline.store.load(unread[start : start + ADDRESSES_PER_READ])
    for member, name in timers:
        if names[name.address].value.id != member.attempt.job.id:
            member.tell(Conflict("The timer has been replaced or cancelled."))


def _send_back(part: list[_Member], reason: Exception) -> None:
    for member in part:
        member.tell(reason)
    if part:
        part[0].gatherer.close(part)
        if part[0].error:
            part[0].gatherer.limit_next_batch((member.attempt.job.id for member in part), len(part))


async def _call(first: _Member, part: list[_Member], splitting: Splitting[_Member]) -> None:
    first.gatherer.forget_limits(member.attempt.job.id for member in part)
    first.gatherer.running += len(part)
    try:
        results = await BatchCall([member.attempt for member in part], first.attempt.slot).run()
    except (Conflict, Outage, Interrupted) as error:
        for member in part:
            member.attempt.slot.timed_out_handler = first.attempt.slot.timed_out_handler
            member.tell(error)  # No message is at fault.
    except Exception as error:
        await _after_error(first, part, splitting, error)
    else:
        splitting.succeeded()
        worked = not all(isinstance(result, Exception) for result in results)
        for member, result in zip(part, results, strict=True):
            if result is not None:
                member.call_worked = worked
                member.tell(result)
        splitting.repeat([member for member, result in zip(part, results, strict=True) if result is None])
    finally:
        first.gatherer.running -= len(part)


async def _after_error(first: _Member, part: list[_Member], splitting: Splitting[_Member], error: Exception) -> None:
    slot, job = first.attempt.slot, first.attempt.job
    assert job.handler
    if len(part) == 1:
        part[0].attempt.slot.timed_out_handler = slot.timed_out_handler
        part[0].tell(error)
        splitting.failed(part)
        return
    if isinstance(error, HandlerTimeout) and (running := slot.timed_out_handler):
        await asyncio.wait([running], timeout=max(0, min(_PATIENCE, job.handler.timeout, slot.time_left())))
        if not running.done() or slot.time_left() < 1:
            _after_hang(part, running, error)
            return
    for member in part:
        member.error = error
    splitting.failed(part)
    text = f"{job.route.name}: a batch of {len(part)} failed in {job.handler.signature.name}: {describe(error)}"
    log.info("%s", printable(text))


def _after_hang(part: list[_Member], running: asyncio.Future[None], error: Exception) -> None:
    """The thread still has these messages, or Lambda's time is up, so they cannot be tried in halves now."""
    for member in part:
        member.attempt.slot.timed_out_handler = running
        spared = member.would_die_of(error)
        member.gatherer.limit_next_batch([member.attempt.job.id], 1 if spared else len(part) // 2)
        member.tell(Interrupted() if spared else error)
