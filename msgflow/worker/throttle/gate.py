"""Says whether a queue's next handler may start, and how many messages are worth receiving."""

import math
from collections.abc import Awaitable, Callable

from msgflow.core import telemetry
from msgflow.core.errors import Conflict, Defer, Outage, Reject
from msgflow.core.tasks import log
from msgflow.core.time import loop_time
from msgflow.pipeline.decode import Job, Route
from msgflow.pipeline.pipeline import Pipeline
from msgflow.pipeline.ports import Interrupted
from msgflow.worker.throttle import rules
from msgflow.worker.throttle.breaker import Breaker
from msgflow.worker.throttle.control import Control
from msgflow.worker.throttle.pacer import Pacer
from msgflow.worker.throttle.rules import Host

_IMMEDIATE_PATIENCE = 5  # A repeat under Retry(immediate=...) waits at most these seconds for its start.
_NO_VERDICT = (Reject, Defer, Outage, Conflict, Interrupted)  # These say nothing about what the handler calls.


class Throttle:
    """One queue's, in one worker. It is the pipeline's Gate."""

    def __init__(self, pipeline: Pipeline, route: Route, host: Host) -> None:
        self._route, self._host = route, host
        self._interval, self._pause_after = route.queue._interval, route.queue.pause_after
        self.control = Control(pipeline, route, self._follow_control)
        self._pacer = Pacer(self.control, self._interval)
        self._breaker = Breaker()
        self._running = 0
        self._received_at = -math.inf
        self.paused = self._closed = False
        self.on_halt: Callable[[], None] = lambda: None
        """Told when the queue pauses, for either reason."""

    @property
    def limits(self) -> bool:
        return bool(self._interval or self._pause_after or self.paused or self._closed or self.control.unread)

    def delay(self) -> float:
        """The seconds until one more handler may start, as far as this worker knows. Infinite during a pause."""
        if self.paused:
            return math.inf
        return max(0, self._pacer.delay() if self._interval else 0, self._breaker.until - self.control.now())

    def room(self, messages: int) -> float:
        """How many more messages to receive, when the worker has or has asked for that many."""
        if self._breaker.open or self.paused:
            return 0 if messages or self._running or self.delay() else 1
        if not self._interval:
            return math.inf
        ahead = min(rules.RECEIVE_AHEAD, self._host.value)
        if self.delay() > ahead:
            return 0
        at_hand, unused_for = max(0, messages - self._running), self.control.now() - self.control.reserved.next_start
        if min(unused_for, loop_time() - self._received_at) > max(rules.RECEIVE_AHEAD, self._interval):
            at_hand = 0  # Those at hand wait behind a slow key, while other keys could use the rate.
        if room := rules.to_receive(max(1, int(ahead / self._interval)), at_hand):
            self.note_receive()
        return room

    def note_receive(self) -> None:
        self._received_at = loop_time()

    async def turn(self, job: Job, time_left: float, *, again: bool = False) -> int | None:
        if self.control.unread:
            await self.control.read()
        wait = self._refusal(job.id)
        if wait is None and self._interval:
            wait = await self._wait_for_start(time_left, again)
        if wait is None:
            return None
        receives, most = job.incoming.delivery.receives, self._route.settings.max_receives
        return rules.put_off_for(wait, self._host, receives, most, fifo=self._route.queue.fifo)

    async def observe(self, job: Job, run: Callable[[], Awaitable[None]]) -> None:
        self._running += 1
        try:
            await run()
        except Exception as error:
            if isinstance(error, (*_NO_VERDICT, *job.retry.give_up_on)):
                self._breaker = self._breaker.after_no_verdict(job.id)
            elif self._pause_after:
                self._set_breaker(self._breaker.after_failure(job.id, self._pause_after, self.control.now()))
            raise
        else:
            if self._breaker.failed:
                self._set_breaker(Breaker())
        finally:
            self._running -= 1

    def close(self) -> None:
        """Nothing more starts, and the messages that wait for a start go back."""
        self._closed = True
        self._pacer.turn_away(0)

    async def _wait_for_start(self, time_left: float, again: bool) -> float | None:
        if again and (delay := self._pacer.delay()) > _IMMEDIATE_PATIENCE:
            return delay  # The pacer may be asleep until another message's start, and would answer only then.
        began = loop_time()
        # On Lambda, most of the time that is left belongs to the handler.
        wait = await self._pacer.wait(min(_IMMEDIATE_PATIENCE if again else self._host.value, time_left / 4))
        telemetry.rate_wait.record(loop_time() - began, self._route.labels)
        return wait

    def _refusal(self, id: str) -> float | None:
        """The seconds for which a pause or an open breaker keeps this message away."""
        breaker, now = self._breaker, self.control.now()
        if self._closed or self.paused:
            return math.inf if self.paused else 0
        if not breaker.open:
            return None
        if self._running or now < breaker.until:
            return max(1, breaker.until - now)
        if id == breaker.trial:
            # It failed the last trial, perhaps by its own fault, so any other message gets the first chance.
            self._breaker = breaker.after_no_verdict(id)
            return breaker.wait
        self._breaker = breaker.trying(id, now)
        return None

    def _follow_control(self) -> None:
        was_paused, self.paused = self.paused, self.control.paused
        self._show("operator", self.paused)
        if self.paused and not was_paused:
            log.warning("%s is paused, until `msgflow resume`.", self._route.name)
            self._halt(math.inf)
        elif was_paused and not self.paused:
            log.info("%s is resumed.", self._route.name)

    def _set_breaker(self, breaker: Breaker) -> None:
        was_open, self._breaker, name = self._breaker.open, breaker, self._route.name
        self._show("failures", breaker.open)
        if breaker.open and not was_open:
            log.warning("%s: %d messages failed in a row, so it tries one at a time.", name, self._pause_after)
            self._halt(0)
        elif was_open and not breaker.open:
            log.info("%s: a message succeeded, so it is back at full speed.", name)

    def _halt(self, seconds: float) -> None:
        self._pacer.turn_away(seconds)
        self.on_halt()

    def _show(self, reason: str, paused: bool) -> None:
        telemetry.paused.set(int(paused), {**self._route.labels, "msgflow.reason": reason})
