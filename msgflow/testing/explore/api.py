"""`explore` itself: its arguments, its surroundings and its verdict."""

import asyncio
import re
import warnings
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

from msgflow.app import App, check_parts
from msgflow.core import options
from msgflow.core.errors import ConfigError
from msgflow.core.message import Message
from msgflow.core.resources import Queue, Topic, local_names
from msgflow.core.spec import Lifespan
from msgflow.core.store import Store
from msgflow.testing.explore.loop import SteppingLoop
from msgflow.testing.explore.offline import without_aws
from msgflow.testing.explore.scenario import Scenario
from msgflow.testing.explore.search import Plan, Search, Trial
from msgflow.testing.explore.story import log_as_steps

T = TypeVar("T")
_REPLAY = re.compile(r"-|\d{1,9}:\d{1,9}(,\d{1,9}:\d{1,9})*")
_LEAK = (
    "The first run passed, but fails when it is repeated, so runs affect each other. "
    "Create what the handlers change in a lifespan, which every run enters afresh.\n\n"
)


@dataclass(frozen=True)
class Explored:
    runs: int
    sampled: bool
    """The budget ended before every order had been tried, both undisturbed and with each single disturbance."""
    disturbances: int = -1
    """Every run with up to this many disturbances was tried. -1 if not even every order was."""


def explore(
    app: App | Iterable[App],
    messages: Iterable[tuple[Queue | Topic, Message | str | Mapping[str, Any]]],
    check: Callable[[Any], object],
    *,
    store: Store | None = None,
    lifespan: Lifespan | None = None,
    budget: int = 500,
    seed: int = 0,
    replay: str | None = None,
) -> Explored:
    """Deliver `messages` in every order that the queues allow, and call `check(aws)` at the end of each run.

    Each order is then tried with one disturbance (a duplicate, a crash, a second handler meanwhile, or a delivery so
    late that a retry comes first), and then with two. Past `budget` runs the rest is sampled by `seed`, with a warning
    unless all runs with one disturbance were tried. A run of more than 200 steps counts as several.

    Every run has an empty store, and enters `lifespan`, or else the apps' own, afresh. Handlers' sessions work on a
    copy of the SQLite database of `store`. A failure raises an AssertionError that tells the shortest failing run
    found, and the `replay` that repeats only that run.
    """
    apps, pairs = list(app) if isinstance(app, Iterable) else [app], list(messages)
    if not apps or not all(isinstance(one, App) for one in apps):
        raise ConfigError("explore takes an app, or a list of apps, as its first argument.")
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ConfigError("explore takes one or more messages, each with its target: [(orders, OrderPaid(...))].")
    if not callable(check):
        raise ConfigError("check must be a function that asserts the end state: def check(aws).")
    if replay is not None and not (isinstance(replay, str) and _REPLAY.fullmatch(replay)):
        raise ConfigError(f"replay={replay!r} names no run. Copy it from the end of a failure's message.")
    options.whole("budget", budget, least=1)
    check_parts(store, lifespan)

    async def run(scenario: Scenario) -> Explored | AssertionError:
        async with scenario.with_database(store):
            return await (_search(scenario, budget, seed) if replay is None else _replay(scenario, replay))

    with without_aws() as dynamo, local_names(), log_as_steps():
        scenario = Scenario(apps, pairs, check, lifespan, dynamo)
        result = simulate(run(scenario))
    if isinstance(result, AssertionError):
        raise result
    for text in sorted(scenario.warnings):
        warnings.warn(text, stacklevel=2)
    if result.sampled:
        warnings.warn(
            f"explore used its budget of {budget:,} runs, so it sampled by seed={seed!r} and some runs were not tried. "
            "Raise budget=, or pass fewer messages.",
            stacklevel=2,
        )
    return result


def simulate(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run it on a SteppingLoop, whether or not this thread has a loop already."""

    def run() -> T:
        with asyncio.Runner(loop_factory=SteppingLoop) as runner:
            return runner.run(coroutine)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(copy_context().run, run).result()
    return run()


async def _search(scenario: Scenario, budget: int, seed: int) -> Explored | AssertionError:
    search = Search(scenario.run, budget, seed)
    if (failed := await search.shortest_failure()) is None:
        return Explored(search.runs, sampled=search.covered < 1, disturbances=search.covered)
    if search.runs == 1:
        return _error(failed)
    await scenario.run(first := Trial({}))
    return _error(failed, _LEAK if first.failure else "")


async def _replay(scenario: Scenario, replay: str) -> Explored | AssertionError:
    plan: Plan = {int(number): int(option) for number, option in re.findall(r"(\d+):(\d+)", replay)}
    await scenario.run(trial := Trial(dict(plan)))
    if any(trial.plan.get(number, 0) != option or number >= len(trial.costs) for number, option in plan.items()):
        scenario.warnings.add(
            f"These handlers and messages have no run {replay!r}, so another was tried. Drop replay= to try them all."
        )
    return _error(trial) if trial.failure else Explored(1, sampled=False)


def _error(trial: Trial, note: str = "") -> AssertionError:
    replay = ",".join(f"{number}:{option}" for number, option in sorted(trial.plan.items())) or "-"
    error = AssertionError(
        f"{note}This run fails:\n\n{trial.story}\n\n{type(trial.failure).__name__}: {trial.failure}\n\n"
        f'Repeat it with explore(..., replay="{replay}").'
    )
    error.__cause__ = trial.failure
    return error
