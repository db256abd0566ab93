"""Counts dead letters by type and error. No I/O."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from msgflow.core.text import shorten
from msgflow.ops.letters import DeadLetter

MAX_WORDINGS = 5
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|(?<![\w-])[\w-]*\d[\w-]*""")


@dataclass(frozen=True)
class Cause:
    type: str | None
    reason: str | None
    error: str | None
    count: int
    first_seen: float
    last_seen: float

    def __add__(self, other: "Cause") -> "Cause":
        first, last = min(self.first_seen, other.first_seen), max(self.last_seen, other.last_seen)
        return replace(self, count=self.count + other.count, first_seen=first, last_seen=last)


def summarize(letters: Iterable[DeadLetter]) -> list[Cause]:
    """The commonest first.

    One bug often words its error anew for each message. Errors that differ only in numbers and quoted text are
    counted together, with * for those parts, once there are more than MAX_WORDINGS of them: 404 stays apart from 500.
    """
    families = defaultdict[tuple[str | None, str, str], dict[str, Cause]](dict)
    for dead in letters:
        error = shorten(" ".join(dead.failure.error[:1000].split()), 300)
        name, colon, detail = error.partition(": ")
        pattern = name + colon + _PARTICULARS.sub("*", detail) if name.isidentifier() else _PARTICULARS.sub("*", error)
        wordings = families[dead.type, dead.failure.reason, pattern]
        cause = Cause(dead.type, dead.failure.reason or None, error or None, 1, dead.failed_at, dead.failed_at)
        if pattern in wordings:
            wordings[pattern] += cause
        elif error in wordings:
            wordings[error] += cause
        elif len(wordings) < MAX_WORDINGS:
            wordings[error] = cause
        else:
            merged = sum(wordings.values(), replace(cause, error=pattern))
            wordings.clear()
            wordings[pattern] = merged
    causes = (cause for wordings in families.values() for cause in wordings.values())
    return sorted(causes, key=lambda cause: (-cause.count, cause.first_seen))
