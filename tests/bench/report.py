"""Markdown tables from results. Pure. A round maps each row's name to its figures."""

import re
from statistics import median

COLUMNS = {
    "rate": ("Messages/s", ",.0f"),
    "cpu_ms": ("CPU ms per message", ".2f"),
    "requests": ("Requests per message", ".3f"),
    "mb": ("Peak MB", ".0f"),
    "order": ("Order", ""),
    "median_ms": ("Median ms", ".1f"),
    "p95_ms": ("95th percentile ms", ".1f"),
    "per_minute": ("Requests a minute", ".0f"),
    "cpu_percent": ("CPU, % of a core", ".1f"),
    "load": ("Load average", ".1f"),
}

# What it says, the part, the figure, the peer whose figure divides msgflow's, and the bound.
TARGETS = [
    ("No-op handler: CPU per message, over taskiq-aio-sqs's", "noop", "cpu_ms", "taskiq-aio-sqs", "at most", 1 / 3),
    ("No-op handler: SQS requests per message", "noop", "requests", None, "at most", 0.22),
    ("Standard queue: messages a second, over fanferro's", "standard", "rate", "fanferro", "at least", 0.9),
    ("FIFO queue: messages a second, over fanferro's, order kept", "fifo", "rate", "fanferro", "at least", 1),
]


def summary(rounds):
    """Each figure's median. One round's failure or broken order stands for all."""
    rows = {}
    for name in rounds[-1]:
        seen = [each[name] for each in rounds if name in each]
        rows[name] = next((row for row in seen if "failed" in row), None) or {
            key: (min if key == "order" else median)(row[key] for row in seen) for key in seen[-1]
        }
    return rows


def line(row):
    return "; ".join(f"{COLUMNS[key][0]} {value:{COLUMNS[key][1]}}" for key, value in row.items())


def tables(results):
    """By part, and "targets" if all that they need was measured."""
    found = {part: _table(rounds) for part, rounds in results.items()}
    if all(target[1] in results for target in TARGETS):
        rows = [_target(results, *target) for target in TARGETS]
        found["targets"] = _markdown(["Measure", "Target", "Each round", "Holds"], rows, "---")
    return found


def fill_in(page, tables):
    """Replaces the table that follows each `<!-- bench: NAME -->`."""
    for name, table in tables.items():
        page = re.sub(rf"(<!-- bench: {name} -->\n\n)(\|.*\n)*", lambda m, table=table: f"{m[1]}{table}\n", page)
    return page


def _table(rounds):
    rows = summary(rounds)
    keys = [key for key in COLUMNS if any(key in row for row in rows.values())]
    cells = [
        [f"{name}: {row['failed']}" if "failed" in row else name]
        + [format(row[key], COLUMNS[key][1]) if key in row else "" for key in keys]
        for name, row in rows.items()
    ]
    corner = f"Median of {len(rounds)} rounds" if len(rounds) > 1 else "One round"
    return _markdown([corner, *(COLUMNS[key][0] for key in keys)], cells, "---:")


def _target(results, text, part, key, peer, side, bound):
    target, rounds = f"{side} {bound:.2f}", results[part]
    if any("failed" in rows[name] for rows in rounds for name in ("msgflow", peer or "msgflow")):
        return [text, target, "", "not measured"]
    values = [rows["msgflow"][key] / (rows[peer][key] if peer else 1) for rows in rounds]
    held = sum(
        (value <= bound if side == "at most" else value >= bound) and rows["msgflow"].get("order", "kept") == "kept"
        for value, rows in zip(values, rounds, strict=True)
    )
    verdict = "yes" if held == len(rounds) else f"in {held} of {len(rounds)}" if held else "no"
    return [text, target, ", ".join(f"{value:.2f}" for value in values), verdict]


def _markdown(head, rows, align):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---", *[align] * (len(head) - 1)], *rows])
