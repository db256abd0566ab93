"""Which runs to try. A run is the list of its choices, so this knows nothing of queues."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random

Plan = dict[int, int]
"""The option to take, by the number of the choice. Any other choice takes its first option."""

DEPTH = 2
_STEPS_PER_RUN = 200
_SHRINK_RUNS = 150
_DISTURB = 0.1


@dataclass
class Trial:
    """One run. Options cost 1 if they disturb it (a duplicate, a crash, an overlap, a long wait), and else 0."""

    plan: Plan
    random: Random | None = None
    """Makes the choices instead, and writes them into the plan."""
    costs: list[Sequence[int]] = field(default_factory=list)
    disturbances: int = 0
    steps: int = 0
    failure: BaseException | None = None
    story: object = None

    def choose(self, costs: Sequence[int]) -> int:
        self.steps += 1
        if len(costs) == 1:
            return 0
        number = len(self.costs)
        if self.random:
            cost = self.disturbances < DEPTH and self.random.random() < _DISTURB
            self.plan[number] = self.random.choice([i for i, c in enumerate(costs) if c == cost] or [0])
        if not 0 < self.plan.get(number, 0) < len(costs):
            self.plan.pop(number, None)
        self.costs.append(costs)
        self.disturbances += costs[self.plan.get(number, 0)]
        return self.plan.get(number, 0)

    @property
    def size(self) -> tuple[int, int, int]:
        return self.disturbances, self.steps, len(self.plan)

    @property
    def weight(self) -> int:
        return 1 + self.steps // _STEPS_PER_RUN


class Search:
    """Every order undisturbed, then with one disturbance, then with two, for as long as the budget lasts."""

    def __init__(self, run: Callable[[Trial], Awaitable[None]], budget: int, seed: int) -> None:
        self._run, self._budget, self._random = run, budget, Random(seed)
        self._levels: list[list[tuple[Plan, int, int]]] = [[({}, 0, 0)], *([] for _ in range(DEPTH))]
        self._spent = 0
        self.runs = 0

    @property
    def covered(self) -> int:
        """The most disturbances with which every run has been tried, or -1."""
        return next((depth for depth, level in enumerate(self._levels) if level), DEPTH + 1) - 1

    async def shortest_failure(self) -> Trial | None:
        while self._spent < self._budget and self.covered < DEPTH:
            # Orders alone could use up any budget, and then no crash would ever be tried.
            sampling = self.covered < 0 and self._spent * 2 >= self._budget
            trial = await (self._try({}, self._random) if sampling else self._next(self.covered + 1))
            if trial.failure:
                return await self._shrink(trial) if trial.plan else trial
        return None

    async def _try(self, plan: Plan, random: Random | None = None) -> Trial:
        trial = Trial(plan, random)
        await self._run(trial)
        trial.plan = {number: option for number, option in trial.plan.items() if option and number < len(trial.costs)}
        self._spent += trial.weight
        self.runs += 1
        return trial

    async def _next(self, depth: int) -> Trial:
        level = self._levels[depth]
        index = self._random.randrange(len(level))
        level[index], level[-1] = level[-1], level[index]
        parent, number, option = level.pop()
        trial = await self._try({**parent, number: option})
        # Only later choices are varied, so no run is reached twice.
        for later in range(number + 1 if option else 0, len(trial.costs)):
            for other, cost in enumerate(trial.costs[later]):
                if other and depth + cost <= DEPTH:
                    self._levels[depth + cost].append((trial.plan, later, other))
        return trial

    async def _shrink(self, best: Trial) -> Trial:
        limit = self._spent + _SHRINK_RUNS
        plans = _simpler(best.plan)
        while self._spent < limit:
            if (plan := next(plans, None)) is not None:
                trial = await self._try(plan)
            elif self.covered < min(best.disturbances, DEPTH):
                trial = await self._next(self.covered + 1)
            else:
                break
            if trial.failure and trial.size < best.size:
                best, plans = trial, _simpler(trial.plan)
        return best


def _simpler(plan: Plan) -> Iterator[Plan]:
    for number in plan:
        yield {n: option for n, option in plan.items() if n < number}
    for number in plan:
        yield {n: option for n, option in plan.items() if n != number}
        yield from ({**plan, number: option} for option in range(1, plan[number]))
