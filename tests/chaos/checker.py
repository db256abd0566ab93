"""Judges a campaign by what was sent and what can be seen from outside. Pure, and uses nothing of msgflow's."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.chaos.traffic import HOPELESS

KINDS = ("lost", "twice", "out of order", "wrong state", "phantom", "innocent dead letter", "wrong cause", "stalled")
_REASONS = {"fragile": ("exhausted", "crashed"), "garbage": ("undecodable",), "killer": ("crashed",)}


@dataclass
class Evidence:
    rows: list[tuple[str, int]]
    """The business table's key and number, in the order of writing."""
    events: list[tuple[str, int, int]]
    """The downstream queue's key, number and count, in its order."""
    dead: list[str]
    """The ids in the DLQs at the end."""
    waiting: list[str]
    """The ids still on a source queue or held in the store."""
    reasons: set[tuple[str, str | None]] = field(default_factory=set)
    """The id and reason of each dead letter, also of those that were redriven."""


def refused_to_start(code, log):
    """It met AccessDenied, or no database, and said so. Its other queues may have run handlers by then."""
    return code == 1 and "Listening on" not in log and log.rstrip().rpartition("\n")[2].startswith("Error: ")


def check(items, evidence):
    """The findings by kind. None means a clean campaign."""
    findings = defaultdict(list)
    traits = {item.id: item.trait for item in items}
    due = {id for id, trait in traits.items() if trait not in HOPELESS}
    parked = {*evidence.dead, *evidence.waiting}

    for place, effects in (("table", evidence.rows), ("downstream", evidence.events)):
        seen, last = Counter(), {}
        for key, number, *_ in effects:
            seen[id := f"{key}.{number}"] += 1
            if id not in due:
                findings["phantom"].append(f"{id} in {place}")
            elif seen[id] > 1:
                findings["twice"].append(f"{id} in {place}")
            elif number < last.get(key, 0):
                findings["out of order"].append(f"{id} after {last[key]} in {place}")
            last[key] = max(number, last.get(key, 0))
        findings["lost"] += [f"{id} in {place}" for id in sorted(due - seen.keys() - parked)]

    findings["lost"] += [f"{id} in its DLQ" for id in sorted(traits.keys() - due - parked)]
    findings["wrong state"] = [f"{key}.{n} counted {count}" for key, n, count in evidence.events if count != n]
    findings["innocent dead letter"] = [id for id in evidence.dead if traits.get(id) not in (*HOPELESS, "fragile")]
    findings["wrong cause"] = sorted(
        f"{id}: {reason}" for id, reason in evidence.reasons if reason not in _REASONS.get(traits.get(id), ())
    )
    findings["stalled"] = [*evidence.waiting, *(id for id in evidence.dead if traits.get(id) == "fragile")]
    return {kind: findings[kind] for kind in KINDS if findings[kind]}
