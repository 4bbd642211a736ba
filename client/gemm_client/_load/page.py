"""The report as one HTML file that loads nothing."""

import math
from collections.abc import Iterator, Mapping
from html import escape
from importlib.resources import files
from string import Template

from gemm_client._load import layout, plots
from gemm_client._load.summary import Report

SERVER_PHASES = ("decode", "queue", "compute")


def render(report: Report) -> str:
    template = Template(files("gemm_client._load").joinpath("page.html").read_text("utf-8"))
    shapes = ", ".join(each.name for each in report.stages[0].shapes)
    return template.substitute(
        url=escape(report.url),
        setup=escape(
            f"{shapes} · {report.seconds:g} s for each load, after {report.warmup:g} s of warm-up"
            f" · {report.started}"
        ),
        warnings="".join(f"<p>{escape(each)}</p>" for each in layout.warnings(report)),
        plots="\n".join(_plots(report)),
        tables="\n".join(map(_table, layout.grids(report))),
    )


def _plots(report: Report) -> Iterator[str]:
    stages = report.stages
    yield plots.bars("Requests a second", [(s.name, [s.requests_per_second]) for s in stages])
    yield plots.bars(
        "Where the mean request spends its time, ms",
        [(s.name, _spent(s.mean_ms)) for s in stages],
        (*SERVER_PHASES, "HTTP, network and client"),
    )
    yield plots.lines(
        "Latency by percentile, ms",
        [(s.name, [(_nines(mark), ms) for mark, ms in s.percentiles]) for s in stages],
        {_nines(mark): f"p{mark}" for mark in (0, 50, 90, 95, 99, 99.9)},
    )
    yield plots.lines(
        "The slowest request over time, ms",
        [(s.name, s.slowest_over_time) for s in stages],
        {at: f"{at:g} s" for at in (report.seconds * step / 5 for step in range(6))},
    )


def _spent(mean_ms: Mapping[str, float]) -> list[float]:
    inside = [mean_ms.get(name, 0) for name in SERVER_PHASES]
    return [*inside, max(0, mean_ms.get("total", 0) - sum(inside))]


def _nines(percentile: float) -> float:
    """Stretches the tail: p90 is at 1, p99 at 2."""
    return -math.log10(1 - percentile / 100)


def _table(grid: layout.Grid) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = row("th", grid.header) + "".join(row("td", cells) for cells in grid.rows)
    return f"<section><table><caption>{escape(grid.title)}</caption>{rows}</table></section>"
