"""Runs a message when there is no store. What `step.py` would commit is only sent, and failures are counted here."""

from collections import OrderedDict

from msgflow.core.errors import Outage
from msgflow.pipeline import verdicts
from msgflow.pipeline.effects import Effects
from msgflow.pipeline.ports import Interrupted, Runtime, Turn
from msgflow.pipeline.routing import Job
from msgflow.pipeline.run import RunFactory
from msgflow.pipeline.verdicts import Done, Tally, Verdict

_TALLIES_KEPT = 50_000
_HANDLED = Done("handled")


class Storeless:
    def __init__(self, runtime: Runtime, run: RunFactory) -> None:
        self._runtime, self._run = runtime, run
        self._tallies = OrderedDict[str, Tally]()

    async def take(self, job: Job, turn: Turn) -> tuple[Verdict, int]:
        """The verdict, and which attempt it was."""
        sqs_id, clock, random = job.letter.delivery.sqs_id, self._runtime.clock, self._runtime.random
        tally = self._tallies.get(sqs_id) or Tally.of(job.letter.stamp)
        async with turn.slot():
            verdict = verdicts.without_running(job, tally, clock.now(), random.random())
            try:
                if verdict is None:
                    await self._run(turn, job, tally.attempt, job.id, None).execute(self._send)
                    return _HANDLED, tally.attempt
            except (Outage, Interrupted):
                raise
            except Exception as error:
                verdict = verdicts.after_error(job, tally, error, clock.now(), random.random())
        self._tallies[sqs_id] = verdict.tally
        self._tallies.move_to_end(sqs_id)
        if len(self._tallies) > _TALLIES_KEPT:
            self._tallies.popitem(last=False)
        return verdict, tally.attempt

    def forget(self, job: Job) -> None:
        """Once its delivery is to be deleted."""
        self._tallies.pop(job.letter.delivery.sqs_id, None)

    async def _send(self, effects: Effects) -> None:
        if effects.packets:
            await self._runtime.transport.send(effects.packets)
