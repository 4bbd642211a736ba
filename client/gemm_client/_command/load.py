"""`gemm load`."""

import json
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Exit, Option

from gemm_client._command.files import UsageError, blaming, check_output
from gemm_client._command.flags import AsJson, EngineName, Url
from gemm_client._command.progress import connect
from gemm_client._command.terminal import notes, print_json, print_table
from gemm_client._endpoint import Endpoint
from gemm_client._load import layout, page
from gemm_client._load.generator import Settings, Stage, generate
from gemm_client._load.summary import Report, summarize
from gemm_client._load.workload import Workload, constant_b, read_mix
from gemm_client._operands import Spec

N = TypeVar("N", int, float)

MAX_LANES = 1024
MAX_RATE = 100_000
MAX_SECONDS = 86_400


def load(
    shape: Annotated[
        list[str] | None,
        Option(metavar="MxNxK[:DTYPE][:WEIGHT]", help="Repeat for a mix.", show_default="64x64x64"),
    ] = None,
    mix: Annotated[Path | None, Option(help="A file with one such shape a line.")] = None,
    concurrency: Annotated[
        list[str] | None,
        Option(metavar="N,...", help="Closed loop: requests in flight.", show_default="1"),
    ] = None,
    rate: Annotated[
        list[str] | None, Option(metavar="R,...", help="Open loop: requests a second.")
    ] = None,
    connections: Annotated[int, Option(min=1, max=MAX_LANES, help="For the open loop.")] = 64,
    seconds: Annotated[float, Option(min=0.01, max=MAX_SECONDS, help="For each load.")] = 10,
    warmup: Annotated[float, Option(min=0, max=MAX_SECONDS, help="Seconds not counted.")] = 1,
    timeout: Annotated[float, Option(min=0.001, max=MAX_SECONDS, help="For each request.")] = 60,
    processes: Annotated[int | None, Option(min=1, show_default="one for each core")] = None,
    engine: EngineName = None,
    stored: Annotated[bool, Option("--stored", help="Store each B, and send only A.")] = False,
    output: Annotated[
        list[Path] | None, Option("--output", "-o", help="Write a .html or .json report.")
    ] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Measure throughput and latency under load."""
    if math.isnan(seconds + warmup + timeout):
        raise UsageError("--seconds, --warmup and --timeout take numbers")
    rates = _numbers("--rate", rate, float, MAX_RATE)
    stages = [Stage(each) for each in _numbers("--concurrency", concurrency, int, MAX_LANES)]
    stages += [Stage(connections, each) for each in rates]
    for path in output or ():
        check_output(path, (".html", ".json"))
    processes = processes or os.cpu_count() or 1
    workloads = _workloads(shape, mix)
    settings = Settings(Endpoint(url).url, workloads, engine, seconds, warmup, timeout, processes)

    with _storing(settings) if stored else nullcontext(settings) as settings:
        report = _measure(settings, stages or [Stage(1)])
    if as_json:
        print_json(asdict(report))
    else:
        for grid in layout.grids(report):
            print_table(grid.header, grid.rows, range(1, len(grid.header)), grid.title)
    for warning in layout.warnings(report):
        notes.print(f"Warning, {warning}", style="yellow")
    for path in output or ():
        html = path.suffix.lower() == ".html"
        with blaming(path):
            path.write_text(page.render(report) if html else json.dumps(asdict(report)), "utf-8")
    if any(stage.errors or not stage.requests for stage in report.stages):
        raise Exit(1)


@contextmanager
def _storing(settings: Settings) -> Iterator[Settings]:
    settings = replace(settings, prefix=f"load-{secrets.token_hex(4)}.")
    try:
        with connect(settings.url) as client:
            for index, each in enumerate(settings.mix):
                client.put(f"{settings.prefix}{index}", constant_b(each).astype(each.dtype))
        yield settings
    finally:
        with connect(settings.url) as client:
            client.delete_all(settings.prefix)


def _measure(settings: Settings, stages: list[Stage]) -> Report:
    # One run of each shape meets any refusal now, and has the server compile its kernel.
    with connect(settings.url) as client:
        for index, each in enumerate(settings.mix):
            a, b = Spec(each.dtype, (each.m, each.k)), Spec(each.dtype, (each.k, each.n))
            client.benchmark(
                each.op, a, settings.stored(index) or b, engine=settings.engine, repeat=1
            )
    started = datetime.now(UTC).isoformat(timespec="seconds")
    reports = []
    for stage in stages:
        with notes.status(f"Loading the server: {stage}", refresh_per_second=2):
            reports.append(summarize(settings, stage, generate(settings, stage)))
    return Report(settings.url, started, settings.seconds, settings.warmup, reports)


def _items(values: list[str] | None) -> list[str]:
    return [item for value in values or () for item in value.split(",") if item.strip()]


def _numbers(flag: str, values: list[str] | None, kind: type[N], most: float) -> Iterator[N]:
    for item in _items(values):
        try:
            number = kind(item)
        except ValueError:
            number = kind("0")
        if not 0 < number <= most:
            what = "whole numbers" if kind is int else "numbers"
            raise UsageError(f"{flag} takes {what} above 0 and up to {most}, not {item!r}")
        yield number


def _workloads(shapes: list[str] | None, mix: Path | None) -> tuple[Workload, ...]:
    with blaming("--shape"):
        workloads = list(map(Workload.parse, _items(shapes)))
    if mix:
        with blaming(mix):
            workloads += read_mix(mix)
    return tuple(workloads or [Workload.parse("64x64x64")])
