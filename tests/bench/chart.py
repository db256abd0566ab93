"""Draws the side-by-side results as an SVG. Pure."""

from html import escape

from tests.bench.report import COLUMNS, summary

_PANELS = [
    ("standard", "rate", "Standard queue", "messages a second; more is better"),
    ("fifo", "rate", "FIFO queue, 100 keys", "messages a second; more is better"),
    ("noop", "cpu_ms", "No-op handler: CPU", "ms per message; less is better"),
    ("noop", "requests", "No-op handler: SQS requests", "per message; less is better"),
]
PARTS = {panel[0] for panel in _PANELS}
_WIDTH, _HEIGHT, _LABEL, _BAR, _ROW = 440, 240, 150, 220, 24


def draw(results):
    shapes = ['<rect width="100%" height="100%" fill="#fff"/>']
    for index, (part, key, title, unit) in enumerate(_PANELS):
        shapes += [
            f'<g transform="translate({index % 2 * _WIDTH} {index // 2 * _HEIGHT})">',
            f'<text x="20" y="28" font-size="15" font-weight="bold">{title}</text>',
            f'<text x="20" y="46" fill="#59636e">{unit}</text>',
            *_bars(summary(results[part]), key),
            "</g>",
        ]
    width, height = 2 * _WIDTH, 2 * _HEIGHT - _ROW
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#1f2328">\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _bars(rows, key):
    longest = max(row.get(key, 0) for row in rows.values())
    for index, (name, row) in enumerate(rows.items()):
        y, length = 60 + index * _ROW, row[key] / longest * _BAR if key in row else 0
        label = format(row[key], COLUMNS[key][1]) if key in row else row["failed"]
        label += "" if row.get("order", "kept") == "kept" else ", order broken"
        colour = "#0969da" if name.startswith("msgflow") else "#afb8c1"
        yield f'<text x="{_LABEL - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{_LABEL}" y="{y}" width="{length:.1f}" height="18" fill="{colour}"/>'
        yield f'<text x="{_LABEL + length + 6:.1f}" y="{y + 13}">{escape(label)}</text>'
