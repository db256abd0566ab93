"""How often a failing message is tried, and how long it waits."""

from collections.abc import Callable, Iterable
from typing import Literal

from msgflow.core import options
from msgflow.core.errors import ConfigError
from msgflow.core.time import Duration, to_seconds

_GOLDEN = (1 + 5**0.5) / 2
_GROWTH: dict[str, Callable[[int], float]] = {
    "exponential": lambda n: 2 ** (n - 1),
    "fibonacci": lambda n: round(_GOLDEN**n / 5**0.5),
    "fixed": lambda n: 1,
}


class Retry:
    """A retry policy. `attempts` includes the first; `immediate` adds in-process tries to each attempt."""

    def __init__(
        self,
        attempts: int = 12,
        *,
        delay: Duration = 2,
        max_delay: Duration = 900,
        backoff: Literal["exponential", "fibonacci", "fixed"] | Callable[[int], Duration] = "exponential",
        jitter: float = 0.5,
        immediate: int = 0,
        give_up_on: type[BaseException] | Iterable[type[BaseException]] = (),
        via: Literal["delay", "visibility"] = "delay",
    ) -> None:
        if not callable(backoff):
            options.choice("backoff", backoff, *_GROWTH)
        options.choice("via", via, "delay", "visibility")
        if not (isinstance(jitter, int | float) and 0 <= jitter <= 1):
            raise ConfigError(f"jitter is the share of a delay left to chance, from 0 to 1, not {jitter!r}.")
        self.attempts = options.whole("attempts", attempts, least=1)
        self.delay = options.duration("delay", delay)
        self.max_delay = options.duration("max_delay", max_delay)
        self.backoff = backoff
        self.jitter = jitter
        self.immediate = options.whole("immediate", immediate, least=0)
        self.give_up_on = tuple(give_up_on) if isinstance(give_up_on, Iterable) else (give_up_on,)
        self.via = via
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in self.give_up_on):
            raise ConfigError(f"give_up_on takes exception classes, not {give_up_on!r}.")

    def __repr__(self) -> str:
        return f"Retry({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def wait_after(failures: int, policy: Retry, chance: float) -> float:
    """Seconds to wait after that many failures. `chance` is a random draw from 0 to 1."""
    if callable(policy.backoff):
        full = to_seconds(policy.backoff(failures))
    else:
        full = policy.delay * _GROWTH[policy.backoff](min(failures, 100))
    return min(full, policy.max_delay) * (1 - policy.jitter * chance)
