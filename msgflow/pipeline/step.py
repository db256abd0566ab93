"""Takes one message as far as it can go with a store: order, claim, handle, commit."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from msgflow.aws import copies, wire
from msgflow.core.errors import Conflict, Outage, Reject
from msgflow.core.store import Record
from msgflow.core.versions import Sequential
from msgflow.pipeline import order, verdicts
from msgflow.pipeline.causes import Cause, describe
from msgflow.pipeline.ports import Interrupted, Turn
from msgflow.pipeline.records import FIXED, NEVER, Addresses, Held, Line, Mark, Ticket
from msgflow.pipeline.routing import Job
from msgflow.pipeline.run import Effects, Run
from msgflow.pipeline.verdicts import Again, Busy, Dead, Done, Tally, Verdict
from msgflow.pipeline.work import Changes, Records, Row, Work

FREE_TAKEOVERS = 2
_ROUNDS = 12
_TALLIES_KEPT = 8
_CRASH = Cause("crashed", "The worker died, or stalled past its lease, while it ran only this message.")

RunFactory = Callable[[Turn, Job, int, str, Any], Run]


class Step:
    """A delivery, or with `source` a held message and the line that holds it.

    Each round starts from a fresh read, and every write is conditional on what that round read. So a lost race,
    a lost lease or a lost reply needs no handling of its own: the next round sees what really happened.
    """

    def __init__(
        self, records: Records, run: RunFactory, turn: Turn, job: Job, source: tuple[Row[Line], Row[Held]] | None = None
    ) -> None:
        self._records, self._run, self._turn, self._job = records, run, turn, job
        self._clock, self._random = records.runtime.clock, records.runtime.random
        self._token = _token(job)
        self._alone = False
        self._written: Verdict | None = None
        """The verdict, once the store has it. Only its outbox may still need another round."""
        self._work = Work(records, job.route.queue.visibility)
        self.attempt = job.letter.stamp.attempt

        at, route, group = records.at, job.route, job.letter.delivery.group
        self._holder = source[0] if source else None
        self._held = source[1] if source else None
        self._mark = Row(at.mark(route.name, job.type, self._token), Mark())
        self.entity = Row(at.entity(job.entity), Line("entity", job.entity)) if job.entity else None
        self.group: Row[Line] | None = None
        if self._holder and self._holder.value.kind == "entity":
            self.entity = self._holder
        elif self._holder:
            self.group = self._holder
        elif route.blocks and group:
            self.group = Row(at.group(route.name, group), Line("group", job.key or group))
        self._lines = [row for row in (self.entity, self.group) if row]
        self._rows: list[Row[Any]] = [self._mark, *self._lines]

    async def take(self) -> Verdict:
        async with self._work:
            for round in range(_ROUNDS):
                try:
                    async with self._turn.slot(alone=self._alone):
                        # A claim is conditional, so without a line to read it can simply be tried.
                        verdict = await self._round(read=bool(round or self._lines or self._job.fault))
                except Conflict:
                    continue
                if isinstance(verdict, Busy) and not verdict.claimed and not self._held and round < _ROUNDS // 2:
                    # Most handlers are quick, and going back to the queue takes a second at least.
                    await self._clock.sleep(min(verdict.seconds, 0.02 * 2**round * (0.5 + self._random.random())))
                elif verdict:
                    return verdict
        return Busy(1)

    async def _round(self, *, read: bool) -> Verdict | None:
        job, mark, work = self._job, self._mark, self._work
        if read:
            seen = self._held and self._held.record
            await self._records.load([*self._rows, self._held] if self._held else self._rows)
            if self._held and self._held.record != seen:
                return Busy(0)
        for row in self._rows:
            if seconds := work.wait_for(row.value.lease):
                return Busy(seconds, claimed=row is mark)
        await self._flush()

        if self._written:
            return self._written
        if job.letter.stamp.tombstone:
            return await self._leave("discarded")
        if mark.value.done and not (self.entity and order.is_awaited(job, self.entity.value)):
            return await self._leave("duplicate")
        if job.ignored:
            return await self._leave("ignored")
        if self._waits_in_group():
            return await self._hold_in_group()
        if self.entity and (turn := order.admit(job, self.entity.value)) != "run":
            return await (self._leave("stale") if turn == "stale" else self._hold_for_gap(self.entity))
        if self.entity and mark.value.done:
            # Its id or idempotency key has been used by another version. It does not run, but leaves no gap.
            await work.save(self._departure({self.entity: order.advanced(job, self.entity.value, self._clock.now())}))
            return Done("duplicate")
        if self.entity and self.entity.address in self._records.lingering:
            return Busy(1)
        if self.group and not self._held and await self._entity_holds_twin():
            # This delivery may have left the queue already, and the group must not come to wait for it.
            return await self._leave("duplicate")
        return await self._claim_and_run()

    async def _flush(self) -> None:
        for row in self._rows:
            if row.value.outbox:
                await self._work.flush(row)

    def _waits_in_group(self) -> bool:
        if not self.group or self._held:
            return False
        line = self.group.value
        return bool(line.head or line.held) and not order.is_head(line.head, self._job.letter)

    async def _entity_holds_twin(self) -> bool:
        job, entity = self._job, self.entity
        if not (entity and entity.value.held and job.handler and job.handler.versions and job.version is not None):
            return False
        twin = Row(self._records.at.held(entity.address, job.version), self._holding(job.version))
        await self._records.load([twin])
        return bool(twin.record) and not twin.value.dead

    async def _claim_and_run(self) -> Verdict | None:
        job, mark, now = self._job, self._mark.value, self._clock.now()
        tally = mark.tallies.get(job.letter.delivery.sqs_id) or Tally.of(job.letter.stamp)
        if tally.failure and self._held and self.group:
            # It died before it was held. FIFO would swallow the same dead letter again, and the first may be gone.
            tally = Tally()
        if tally.failure and self.group and not self.group.value.head:
            return Dead(tally.failure)  # It blocked the group when it died, and has been given up since.
        self.attempt = tally.attempt
        if self._work.is_foreign(mark.lease):
            mark = replace(mark, takeovers=mark.takeovers + 1)
            if mark.lease and mark.lease.alone and not tally.failure:
                return await self._fail(mark, verdicts.after_failure(job, tally, _CRASH, now, self._random.random()))
        if verdict := verdicts.without_running(job, tally, now, self._random.random()):
            return await self._fail(mark, verdict)
        if mark.takeovers >= FREE_TAKEOVERS and not self._alone:
            self._alone = True
            return None

        await self._claim(mark)
        run = self._run(self._turn, job, tally.attempt, self._token, self.entity.value.state if self.entity else None)
        try:
            await run.execute(self._commit)
        except (Conflict, Outage, Interrupted):
            raise
        except Exception as error:
            if run.leftover and (entity := self.entity):
                self._records.lingering.add(entity.address)
                run.leftover.add_done_callback(lambda _: self._records.lingering.discard(entity.address))
            verdict = verdicts.after_error(job, tally, error, self._clock.now(), self._random.random())
            return await self._fail(self._mark.value, verdict)
        return await self._conclude(Done("handled"))

    async def _conclude(self, verdict: Verdict) -> Verdict:
        self._written = verdict
        await self._flush()
        return verdict

    async def _claim(self, mark: Mark) -> None:
        job, lease = self._job, self._work.lease(alone=self._alone)
        changes: Changes = {self._mark: replace(mark, lease=lease)}
        if self.entity and job.handler and job.handler.versions:
            changes[self.entity] = replace(order.started(job, self.entity.value), lease=lease)
        if self.group:
            # Recorded now, the head outlives this worker: if SQS itself moves the message, its followers still wait.
            head = None if self._held else order.head_for(job)
            changes[self.group] = replace(self.group.value, lease=lease, head=head)
        await self._work.save(changes)

    async def _commit(self, effects: Effects) -> None:
        job, handler, work = self._job, self._job.handler, self._work
        assert handler
        outbox, lease = tuple(effects.packets), work.lease() if effects.packets else None
        mark = Mark(done=handler.idempotent)
        carrier = self.entity or self._holder
        changes: Changes = {self._mark: mark if carrier else replace(mark, outbox=outbox, lease=lease)}
        writes = handler.versions or handler.signature.state or effects.transaction or effects.items or outbox
        if self.entity and writes:
            entity = order.advanced(job, self.entity.value, self._clock.now())
            changes[self.entity] = replace(entity, state=effects.state, outbox=outbox, lease=lease)
        changes = self._departure(changes)
        if outbox and self._held and carrier:
            # No delivery comes again for a held message, so the line stays listed until its outbox has gone out.
            line = changes[carrier]
            changes[carrier] = replace(line, outbox=outbox, lease=lease, due=min(line.due or NEVER, self._clock.now()))
        store, runner = self._records.store, self._records.runtime.runner

        def commit(writes: Any) -> asyncio.Future[None]:
            return runner.in_thread(partial(store.commit, writes, effects.items))

        await work.save(changes, effects.transaction.commit if effects.transaction else commit)

    async def _leave(self, name: str) -> Done:
        await self._work.save(self._departure({}))
        return Done(name)

    def _departure(self, changes: Changes) -> Changes:
        """Adds what it means for its lines that the message no longer waits in them."""
        now = self._clock.now()
        if self._holder and self._held:
            line = changes.get(self._holder, self._holder.value)
            changes |= removal(self._records.at, self._holder, line, self._held, now)
        elif self.group and order.is_head(self.group.value.head, self._job.letter):
            changes[self.group] = order.moved(replace(self.group.value, head=None, lease=None), now)
        return changes

    async def _fail(self, mark: Mark, verdict: Again | Dead) -> Verdict:
        job, now = self._job, self._clock.now()
        if isinstance(verdict, Dead) and not self.group:
            verdict = Dead(replace(verdict.failure, blocking=False))
        tallies = [*mark.tallies.items(), (job.letter.delivery.sqs_id, verdict.tally)][-_TALLIES_KEPT:]
        changes: Changes = {self._mark: replace(mark, lease=None, tallies=dict(tallies))}
        changes |= {row: replace(row.value, lease=None) for row in self._lines if row.value.lease}
        if self.group and (isinstance(verdict, Dead) or not self._held):
            head = replace(order.head_for(job), retrying=isinstance(verdict, Again))
            line = replace(self.group.value, lease=None, head=head)
            changes[self.group] = replace(line, since=line.since or now, due=NEVER)
        if self._holder and self._held and isinstance(verdict, Again):
            changes[self._held] = replace(self._held.value, retry_at=now + verdict.seconds)
            changes.setdefault(self._holder, self._holder.value)
        elif self._holder and self._held and isinstance(verdict, Dead):
            facts = job.route.facts
            copy = copies.dead_copy(job.letter, facts.dlq, facts.dlq_max_bytes, job.key, verdict.failure)
            changes[self._held] = replace(self._held.value, dead=True)
            line = changes.get(self._holder, self._holder.value)
            changes[self._holder] = replace(line, outbox=(copy,), lease=self._work.lease(), due=now)
            try:
                await self._work.save(changes)
                return await self._conclude(verdict)
            except Reject:  # The copy is too big to go through the store, beside the State.
                await self._records.runtime.transport.send([copy])
                changes[self._holder] = replace(line, due=now)
        await self._work.save(changes)
        return await self._conclude(verdict)

    async def _hold_in_group(self) -> Done | None:
        assert self.group
        line, letter, at = self.group.value, self._job.letter, self._records.at
        position = (line.version or 0) + 1
        ticket = Row(at.ticket(self.group.address, *order.identity(letter)), Ticket(0))
        await self._records.load([ticket])
        if ticket.record:
            return await self._meet_held_twin(self.group, ticket.value.position)
        line = order.counted(replace(line, version=position, lease=None), self._job.route.name, +1)
        head = line.head and replace(line.head, retrying=False)
        line = replace(line, head=head, since=line.since or self._clock.now(), due=line.due or NEVER)
        held = Row(at.held(self.group.address, position), self._holding(position))
        await self._work.save({self.group: line, held: held.blank, ticket: Ticket(position)})
        return Done("held")

    async def _meet_held_twin(self, group: Row[Line], position: int) -> Done | None:
        """A twin that has been given up will never run, so this message is no duplicate of it."""
        twin = Row(self._records.at.held(group.address, position), self._holding(position))
        await self._records.load([twin])
        if twin.record and not twin.value.dead:
            return Done("duplicate")
        if twin.record and not group.value.head:
            await self._work.save(removal(self._records.at, group, group.value, twin, self._clock.now()))
        return None

    async def _hold_for_gap(self, entity: Row[Line]) -> Verdict:
        job, now = self._job, self._clock.now()
        assert job.version is not None
        if self._holder is entity:
            return Busy(1)
        held = Row(self._records.at.held(entity.address, job.version), self._holding(job.version))
        line, timeout = replace(order.started(job, entity.value), lease=None), held.blank.gap_timeout
        if line.held:
            await self._records.load([held])
        if held.record and not line.reported:
            return await self._leave("duplicate")
        # If it is held already, this is the report of the gap coming back unmended, and a new one is due in time.
        since = now if held.record or line.since is None else line.since
        line = replace(line, since=since, reported=line.reported and not held.record)
        line = line if line.reported else replace(line, due=min(line.due or NEVER, since + timeout))
        changes: Changes = (
            {entity: line} if held.record else {entity: order.counted(line, job.route.name, +1), held: held.blank}
        )
        try:
            await self._work.save(self._departure(changes))
        except Reject as error:
            return await self._fail(self._mark.value, verdicts.dead(job, Cause("rejected", describe(error)), 0, now))
        return Done("held")

    def _holding(self, position: int) -> Held:
        job = self._job
        policy = job.handler and job.handler.versions
        delivery = replace(job.letter.delivery, receipt="", receives=1)
        return Held(job.route.name, position, delivery, policy.gap_timeout if isinstance(policy, Sequential) else 0)


def removal(at: Addresses, holder: Row[Line], line: Line, held: Row[Held], now: float) -> Changes:
    """Takes a held message out of its line, which is otherwise to become `line`."""
    line = order.counted(line if line.outbox else replace(line, lease=None), held.value.queue, -1)
    changes: Changes = {holder: order.moved(line, now), held: None}
    if line.kind == "group":
        address = at.ticket(holder.address, *order.identity(wire.read(held.value.delivery)))
        changes[Row(address, Ticket(held.value.position), Record(address, FIXED, ""))] = None
    return changes


def _token(job: Job) -> str:
    """What tells this message from others of its type. A key function that fails makes the message invalid."""
    if not (job.handler and job.handler.idempotency_key):
        return job.id
    try:
        key = job.handler.idempotency_key(job.message)
        if key is None or key == "":
            raise ValueError("It returned no key.")
    except Exception as error:
        job.fault = Cause("invalid", f"idempotency_key failed: {describe(error)}")
        return job.id
    return str(key)
