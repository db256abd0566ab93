"""Starts what has fallen due in the store, where no delivery would."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import aclosing
from functools import partial

from msgflow.core import telemetry
from msgflow.core.errors import MsgflowError
from msgflow.pipeline.pipeline import Pipeline
from msgflow.pipeline.ports import Runtime
from msgflow.worker.lanes import Lanes
from msgflow.worker.tasks import Warnings

_EVERY = 2
_GAUGE_EVERY, _PURGE_EVERY = 30, 60
_MOST_AT_ONCE = 500


class Sweeper:
    def __init__(self, pipeline: Pipeline, lanes: Mapping[str, Lanes], runtime: Runtime) -> None:
        self._pipeline, self._lanes, self._runtime = pipeline, lanes, runtime
        self._warnings = Warnings(60)

    async def keep_sweeping(self) -> None:
        for seconds in range(0, 2**62, _EVERY):
            try:
                # An app that holds nothing now may have done so in an earlier deployment.
                if self._pipeline.app.holds_messages or seconds % _PURGE_EVERY == 0:
                    await self.sweep()
                if seconds % _PURGE_EVERY == 0:
                    await self.purge()
                if seconds % _GAUGE_EVERY == 0 and telemetry.measuring():
                    await self._count_held()
            except MsgflowError as error:
                self._warnings.warn("sweep", f"{self._pipeline.app.name}: could not sweep the store. {error}")
            await asyncio.sleep(_EVERY)

    async def sweep(self) -> float | None:
        """Start the lines that are due. Returns when the soonest is or was due, if any waits."""
        soonest, now = None, self._runtime.clock.now()
        async with aclosing(self._pipeline.waiting()) as listings:
            async for listing in listings:
                soonest = soonest or listing.due
                lanes = self._lanes.get(listing.queue) or next(iter(self._lanes.values()))
                if listing.due > now:
                    break
                if lanes.sweeps < _MOST_AT_ONCE:
                    lanes.sweep(listing)
        return soonest

    async def purge(self) -> None:
        if store := self._pipeline.app.store:
            await self._runtime.runner.in_thread(partial(store.purge, self._runtime.clock.now()))

    async def _count_held(self) -> None:
        if not self._pipeline.app.holds_messages:
            return
        counts = Counter[str]()
        async for listing in self._pipeline.waiting():
            counts.update((await self._pipeline.read_line(listing)).value.held)
        for name, route in self._pipeline.routes.items():
            telemetry.held.set(counts[name], route.labels)
