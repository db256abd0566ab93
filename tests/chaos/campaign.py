"""Sends the traffic, and does harm while it flows. The seed fixes both; the timing is the machine's."""

import math
import re
import time
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path
from random import Random

from tests.chaos import blows, timer_checker, traffic
from tests.chaos.crew import WORKERS, Crew
from tests.chaos.dead_letters import DeadLetters
from tests.chaos.outbox import plan
from tests.chaos.outbox.checker import OVERTAKEN
from tests.chaos.outbox.producers import Producers
from tests.chaos.sender import Sender
from tests.chaos.stores.servers import Server
from tests.chaos.verdict import Judge
from tests.support.kafka import Cluster
from tests.support.referee import Referee
from tests.support.workers import Workers

_BURST_RATE, _BURST_CALLS = 0.5, 4
_MESSAGES_OF_FULL_TRICKLE = 10_000  # For each round. A longer run gets as many faults, further apart.
_LARGEST_CHUNK = 300
_LARGEST_BACKLOG = 1000  # With more, the workers spend their time keeping messages hidden.
_STRUCK_BY = 0.85  # The share of the traffic by which all blows are dealt, so that the last one meets some too.
_TRANSACTIONS_AT_FIRST, _TRANSACTIONS_PER_MESSAGE = 100, 0.1
_PATIENCE = 90
_QUIET = traffic.LONGEST_TIMER + 3
_WORKERS_ONLY = "Receive|Delete|Change"
_HARMLESS = re.compile("GetQueueUrl|(Delete|Change).*(receipt handle has expired|not available for visibility change)")


@dataclass(frozen=True)
class Site:
    """What a campaign runs on."""

    referee: Referee
    database: Server
    kafka: Cluster
    workers: Workers
    folder: Path


class Campaign:
    def __init__(self, stack, site, items, *, seed, deck, rounds):
        """`deck` has the blows of one round. `stack` ends the processes."""
        self.items, self._site, self._deck, self._rounds = items, site, deck, rounds
        self._referee, self._random = site.referee, Random(seed)
        self.done = Counter()
        """What was done to the system."""
        self.fired = Counter()
        """The AWS faults that met a request."""
        self.troubles = []
        """What a worker did that none should, whatever the checkers find, and the faults that missed."""
        self._crew = Crew(site.workers, site.database, site.folder, self.done, self.troubles)
        self._producers = Producers(stack, site.folder, seed, site.database.lacks)
        self._dead_letters = DeadLetters(stack, site.referee, site.folder, every=min(2 + len(items) / 20_000, 10))
        self._judge = Judge(site.referee, site.database, self._dead_letters, site.folder)
        self._sender = Sender(site.referee.url, site.kafka.servers)
        self._backlog = min(300 + len(items) // 20, _LARGEST_BACKLOG)
        self._struck, self._paced = set(), 0
        self._stats, self._moved_at = site.referee.stats(), time.monotonic()

    def run(self, seconds, *, until_a_tick=True):
        """Returns the verdict. After `seconds` no new message is begun, and `items` shrinks to those that were."""
        if not self._wait_until(lambda: len(self._crew.working) == WORKERS or self.troubles) or self.troubles:
            raise RuntimeError(f"The workers did not start. See their logs in {self._site.folder}.")
        began = time.time() + _QUIET  # By then a worker has stored the schedule.
        self._set_aws_faults()
        self._send_and_strike(seconds)
        verdict = self._settle(began, ended=max(time.time(), began + traffic.TICK_SECONDS * until_a_tick))
        self._referee.faults()
        self._crew.dismiss()
        self._audit(verdict)
        return verdict

    def _send_and_strike(self, seconds):
        """The blows are spread over the traffic or over the time, whichever runs out first."""
        order, sender, started = traffic.sending_order(self.items, self._random), self._sender, time.monotonic()
        dealt = [blow for _ in range(self._rounds) for blow in self._random.sample(self._deck, len(self._deck))]
        gap = _STRUCK_BY / (len(dealt) + 1)
        schedule = deque((gap * (index + 1), blow) for index, blow in enumerate(dealt))
        chunk = math.ceil(min(len(order) * gap / 2, len(order) / 50, _LARGEST_CHUNK))
        report_at, deadline = started + 60, started + seconds
        while sender.sent < len(order) and self._wait_until(self._has_room):
            sender.send(order[sender.sent : sender.sent + chunk])
            self._keep_producers_in_step(sender.sent / len(order))
            progress = max(sender.sent / len(order), (time.monotonic() - started) / seconds)
            while schedule and schedule[0][0] <= progress:
                self._strike(schedule.popleft()[1])
            if time.monotonic() > report_at:
                report_at += 60
                print(f"{sender.sent:,} of {len(order):,} sent in {time.monotonic() - started:.0f} s", flush=True)
            if time.monotonic() > deadline:
                self.items, order = traffic.cut_short(self.items, order, sender.sent)
                deadline = math.inf
        sender.flush()
        self.done["sent"] = sender.sent

    def _keep_producers_in_step(self, share_sent):
        while self._paced < _TRANSACTIONS_AT_FIRST * share_sent + _TRANSACTIONS_PER_MESSAGE * self._sender.sent:
            self._paced += 1
            self._producers.order()

    def _settle(self, began, ended):
        """Judges whenever all has been quiet for a while, until nothing is missing or nothing moves any more."""
        self._dead_letters.every, verdict, judged = 0.3, None, None

        def complete():
            nonlocal verdict, judged
            if self._producers.idle and not self._crew.frozen and not self._queued():
                # Only a web transaction can still bring about a moment that a blow waits for.
                if any(not blow.endswith(blows.KAFKA) for blow in self._crew.wanted):
                    self._producers.order(plan.COMMIT)
                elif time.monotonic() > self._moved_at + _QUIET and time.time() > ended:
                    if judged != (state := (self._moved_at, self._stats["accepted"][traffic.TICKS])):
                        verdict, judged = self._judge.judge(self.items, began, ended), state
                    return not verdict.may_improve
            return False

        return verdict if self._wait_until(complete) else self._judge.judge(self.items, began, ended)

    def _wait_until(self, condition):
        """Returns False if no message has moved for too long."""
        since = time.monotonic()
        while time.monotonic() < max(since, self._moved_at) + _PATIENCE:
            self._tend()
            if condition():
                return True
            time.sleep(0.1)
        self.troubles.append(f"Nothing moved for {_PATIENCE} s.")
        return False

    def _tend(self):
        self._crew.tend()
        self._producers.tend()
        self._dead_letters.tend()
        before, self._stats = self._stats, self._referee.stats()
        if self._stats["depth"][plan.STANDARD] > 1000:
            self._judge.collect()
        if _movement(before) != _movement(self._stats):
            self._moved_at = time.monotonic()

    def _queued(self):
        return sum(self._stats["depth"][queue] for queue in traffic.QUEUES)

    def _has_room(self):
        """The mock cluster keeps only 5 MB a partition, so Kafka's backlog is limited too."""
        in_kafka = self._sender.records - self._stats["accepted"][traffic.RECORDS]
        return self._queued() < self._backlog and in_kafka < 2 * self._backlog and self._producers.has_room

    def _strike(self, blow):
        """Two workers are at work first, so that one can take over from the other."""
        if not self._wait_until(lambda: self._crew.calm and len(self._crew.working) > 1):
            return
        self._struck.add(blow)
        if blow in blows.AT_MOMENTS:
            self._crew.want(blow)
            self._wait_briefly_until(lambda: blow not in self._crew.wanted)
        elif blow in plan.KILLS:
            self._producers.order(blow)
        elif blow in blows.AWS:
            self._burst(blow)
            self.done["burst of AWS faults"] += 1
        else:
            self._strike_a_process(blow)
            self.done[blow] += 1

    def _strike_a_process(self, blow):
        chance = self._random.random()
        if blow in blows.DATABASE:
            self._site.database.restart(blow, seconds=2 * chance)
        elif blow == blows.BROKER:
            self._site.kafka.set_up(False)
            time.sleep(1 + 2 * chance)
            self._site.kafka.set_up(True)
        else:
            working = self._crew.working
            self._crew.signal(working[int(chance * len(working))], blow)

    def _wait_briefly_until(self, condition):
        """Or a small run would send all its traffic, and deal all its blows, in the first seconds."""
        deadline = time.monotonic() + 2
        self._wait_until(lambda: condition() or time.monotonic() > deadline)

    def _burst(self, mode):
        def fired():
            counts = self._stats["fired"].items()
            return sum(count for name, count in counts if re.match(f"{mode} ({_WORKERS_ONLY})", name))

        before, burst = fired(), {"mode": mode, "rate": _BURST_RATE, "times": _BURST_CALLS}
        self._set_aws_faults(burst | {"action": _WORKERS_ONLY}, burst | {"action": "Send"})
        self._wait_briefly_until(lambda: fired() > before)

    def _set_aws_faults(self, *bursts):
        share = min(1, self._rounds * _MESSAGES_OF_FULL_TRICKLE / len(self.items))
        trickle = ({"mode": mode, "rate": rate * share} for mode, rate in blows.AWS.items() if mode in self._deck)
        self._referee.faults(*bursts, *trickle, seed=self._random.randrange(2**32))

    def _audit(self, verdict):
        """A campaign whose faults missed proves nothing."""
        stats = self._referee.stats()
        for name, count in stats["fired"].items():
            self.fired[name.split()[0]] += count
        self.done.update({**self._producers.fates, **verdict.happened, "redrive": self._dead_letters.redrives})
        needed = {*self._struck, *plan.FATES, *timer_checker.FATES, OVERTAKEN, "redrive"}
        missed = needed - (self.done + self.fired).keys() - {*self._site.database.lacks}
        self.troubles += [f"This never happened: {name}." for name in sorted(missed)]
        self.troubles += [f"AWS would refuse {name}" for name in stats["refusals"] if not _HARMLESS.match(name)]
        if self._dead_letters.crashed:
            self.troubles.append("A redrive crashed.")


def _movement(stats):
    """Ticks are left out, since they go on when all else is stuck."""
    queues = [queue for queue in stats["accepted"] if queue != traffic.TICKS]
    return [(stats["accepted"][queue], queue != plan.STANDARD and stats["depth"][queue]) for queue in queues]
