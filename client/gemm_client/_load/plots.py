"""Plots as inline SVG, so that the report needs no script and no plotting library."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from gemm_client._load.summary import Points
from gemm_client._text import figure

WIDTH, HEIGHT = 500, 260
LEFT, RIGHT, TOP, BOTTOM = 50, 480, 12, 232  # The edges of a line plot's data.
BAR_LEFT, BAR_RIGHT, BAR_PITCH = 90, 440, 34
# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999")


def lines(title: str, series: Sequence[tuple[str, Points]], ticks: Mapping[float, str]) -> str:
    """Lines over a logarithmic y axis. `ticks` labels the x axis, which starts at 0."""
    values = [y for _, points in series for _, y in points] or [1]
    low = math.floor(math.log10(min(values)))
    high = max(low + 1, math.ceil(math.log10(max(values))))

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x / max(ticks), 1)

    def up(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (math.log10(y) - low) / (high - low), 1)

    steps = (1, 2, 5) if high - low <= 3 else (1,)
    levels = [step * 10.0**power for power in range(low, high) for step in steps] + [10.0**high]
    marks = [_text(across(x), BOTTOM + 18, label, "middle") for x, label in ticks.items()]
    for y in levels:
        marks.append(f'<path class="grid" d="M{LEFT} {up(y)}H{RIGHT}"/>')
        marks.append(_text(LEFT - 8, up(y), f"{y:,g}", "end"))
    for index, (_, points) in enumerate(series):
        path = " ".join(f"{across(x)},{up(y)}" for x, y in points)
        marks.append(f'<polyline points="{path}" stroke="{_colour(index)}"/>')
    return _figure(title, HEIGHT, marks, [name for name, _ in series])


def bars(title: str, rows: Sequence[tuple[str, Sequence[float]]], parts: Sequence[str] = ()) -> str:
    """A stacked bar for each row, with its total. `parts` names what is stacked."""
    scale = (BAR_RIGHT - BAR_LEFT) / (max(sum(values) for _, values in rows) or 1)
    marks = []
    for row, (name, values) in enumerate(rows):
        x, y = float(BAR_LEFT), (row + 0.5) * BAR_PITCH
        marks.append(_text(x - 8, y, name, "end"))
        for index, value in enumerate(values):
            box = f'x="{x:.1f}" y="{y - 11}" width="{value * scale:.1f}" height="22"'
            marks.append(f'<rect {box} fill="{_colour(index)}"/>')
            x += value * scale
        marks.append(_text(x + 6, y, figure(sum(values)), "start"))
    return _figure(title, len(rows) * BAR_PITCH, marks, parts)


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _figure(title: str, height: int, marks: Iterable[str], legend: Sequence[str]) -> str:
    keys = (
        f'<li><i style="background:{_colour(index)}"></i>{escape(name)}</li>'
        for index, name in enumerate(legend)
    )
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{escape(title)}">'
        f'{"".join(marks)}</svg><ul class="legend">{"".join(keys)}</ul></figure>'
    )
