"""The kernel `screened`: bounds from bytes, and exact scores of the rows that may be the best."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from engines.kernel import Plan
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, source_of
from engines.opencl.host import DeviceHost
from engines.opencl.kernels.base import Detail, DeviceKernel
from engines.opencl.kernels.fetched_rows import (
    ALL_THERE,
    FETCHES,
    GATHERED_BYTES_PER_SECOND,
    rescore_fetching,
)
from engines.opencl.kernels.streamed import THREADS, options_for
from engines.opencl.model.cost import LaunchCost, Load, Shape
from engines.operands.operand import Operand, Operands
from engines.operands.tensors import PIECE_BYTES
from engines.ops.configs import KernelInfo
from engines.ops.dtypes import DTYPES
from engines.ops.filters import FILTERS
from engines.ops.problem import LIVE, Window
from engines.ops.rules import Violation
from engines.ops.search import SearchProblem, centre_of
from engines.planner.overlap import exposed_reading
from engines.planner.tiling import ceil_div, round_up

SPAN, BLOCK, STEP = 256, 32, 64  # As in source/search.cl.
TERMS_BYTES, BOUNDS_BYTES, ENTRY_BYTES = 16, 8, 12  # Of a line, of a block, and in a list.
WARP, STRIPS_ACROSS = 32, 4
SHORTEST_LIST, LONGEST_LOCAL_LIST = 256, 2048
MOST_SLICES = 16
SLICE_ROWS = 2048  # For each of the k best. In fewer, too many survivors would share a block.
MOST_SCORERS = 1024  # Of a work-group.
SURVIVORS = 12  # For each of the k best, on Gaussian rows.
TALL_CROWD = 3  # The warps of each scheduler, for the tallest strips.
MMA_MACS = 1100  # For each cycle of a compute unit, bounds included.
LIST_CYCLES = 60_000  # To score a list and to sort it, which is all latency.
QUANTIZING_PASSES = 12  # It takes as long as reading the rows so often.


class Config(NamedTuple):
    octets: int  # Of queries, in a strip.
    screen_bytes: int


class Lists(NamedTuple):
    """Those of source/rescore.cl."""

    k: int
    length: int
    slices: int


class Programs(NamedTuple):
    quantize_rows: Program
    quantize_queries: Program
    screen: Program
    rescore: Program
    merge_slices: Program


class Screen(NamedTuple):
    """A table's rows as bytes."""

    centre: Buffer
    rows: Buffer
    terms: Buffer


ScreenedPlan = Plan[SearchProblem, Detail[Config]]


class Screened(DeviceKernel[SearchProblem, Config]):
    name = "screened"
    operations = ("search",)

    def __init__(self, engine: DeviceHost) -> None:
        super().__init__(engine)
        self.has_mma = self.device.capability >= (8, 0)
        # Of a group that quantizes one. Queries are few, and a caller waits for each.
        self._query_threads = min(4 if self.device.is_cpu else 3 * WARP, self.device.flat_threads)
        self._row_threads = min(self._query_threads, WARP)

    def validate(self, problem: SearchProblem) -> Iterator[Violation]:
        if problem.is_product or problem.lists:
            message = "screened ranks no NaN and reads no lists, so it takes search, with masks"
            yield Violation("kernel.unknown", "kernel.name", message)
        yield from self.check_float64(True)
        yield from self.footprint(Config(1, 0)).check(problem)

    def plans(self, problem: SearchProblem) -> list[ScreenedPlan]:
        device, rates, screen_bytes = self.device, self.engine.rates, _screen_bytes(problem)
        if screen_bytes <= self.engine.shelf.limit < screen_bytes + problem.b.nbytes:
            problem = replace(problem, keeps_rows=not problem.constant_b)
        heights = (1, 4, 8) if self.has_mma else (1, 2)
        octets = next((x for x in heights if 8 * x >= problem.m), heights[-1])
        rate = rates.macs_per_second / rates.slowdowns.get("int32", 1) / 2
        rate = MMA_MACS * device.units * device.hertz if self.has_mma else rate
        bandwidth, row_bytes = rates.memory_bytes_per_second, problem.b.nbytes / problem.n

        def work(shape: Shape) -> LaunchCost:
            _, queries, rows = shape
            mac = round_up(queries, 8 * octets) * rows * _pitch(problem) / rate
            reading = exposed_reading(rows * (_pitch(problem) + TERMS_BYTES) / bandwidth, mac)
            lists = self._lists(problem, queries, rows)
            scored = min(lists.length + SURVIVORS * lists.k, rows / lists.slices)
            moved = queries * (rows / BLOCK * 2 * BOUNDS_BYTES + lists.slices * scored * row_bytes)
            waiting = (1 + scored / lists.length) * LIST_CYCLES / device.hertz
            if not problem.keeps_rows:
                waiting += self._fetching_seconds(rows * row_bytes, queries * scored * row_bytes)
            return LaunchCost(mac, reading, moved / bandwidth + waiting)

        entries = 4 * ENTRY_BYTES * min(problem.top_k / problem.n, 1)
        load = Load(
            work, 8 * octets, 1, b_pack_seconds=QUANTIZING_PASSES * problem.b.nbytes / bandwidth,
            launches=4, bytes_per_score=BOUNDS_BYTES / BLOCK + entries,
        )  # fmt: skip
        config = Config(octets, screen_bytes)
        return [self.plan(problem, config, KernelInfo(name=self.name), load)]

    def _fetching_seconds(self, table_bytes: float, scored_bytes: float) -> float:
        """Each piece of a table finds its own best rows."""
        pieces = math.ceil(table_bytes / (self.engine.piece_bytes or PIECE_BYTES))
        trips = 2 * FETCHES * pieces * self.engine.rates.launch_seconds
        return trips + min(pieces * scored_bytes, table_bytes) / GATHERED_BYTES_PER_SECOND

    def _lists(self, problem: SearchProblem, queries: int, rows: int) -> Lists:
        """Slices fill the device. Each finds its own bar, and scores as many rows as one would."""
        k = min(problem.top_k, rows)
        slices = min(2 * self.device.units // queries, rows // (SLICE_ROWS * k), MOST_SLICES)
        slices = max(slices, 1) if problem.keeps_rows else 1
        return Lists(k, max(2 << (k - 1).bit_length(), SHORTEST_LIST), slices)

    def build(self, problem: SearchProblem, config: Config) -> Programs:
        metric = {"L2": problem.metric == "l2", "COSINE": problem.metric == "cosine"}

        def program(name: str, *options: str, **defines: int) -> Program:
            defines |= {
                "STORED": arguments.DTYPE_CODES["float64"],
                "IS_GPU": not self.device.is_cpu,
            }
            source = source_of(["sums", "search", name], defines)
            return self.device.programs.get(name, source, options)

        length, table = self._lists(problem, 1, problem.n).length, problem.b.dtype
        local = SHORTEST_LIST if length == SHORTEST_LIST else LONGEST_LOCAL_LIST
        local *= length <= local and local * ENTRY_BYTES < self.device.local_bytes
        heights = [mask.rows for _, mask in problem.masks]
        masks = {"HAS_MASKS": bool(heights), "OWN_MASKS": max(heights, default=0) > 1}
        cap = options_for(TALL_CROWD) if self.has_mma and config.octets == 8 else []
        is_crowded = self.device.vendor == "nvidia" and length >= MOST_SCORERS
        crowded = options_for(MOST_SCORERS // THREADS) * is_crowded
        return Programs(
            program("quantize", OCTETS=0, THREADS=self._row_threads, **metric),
            program("quantize", OCTETS=config.octets, THREADS=self._query_threads, **metric),
            program("screen", *cap, OCTETS=config.octets, HAS_MMA=self.has_mma, **masks),
            program(
                "rescore", *crowded, TABLE=arguments.DTYPE_CODES[table], SIZE=DTYPES[table].size,
                LOCAL=local, FETCHED=not problem.keeps_rows, **metric,
            ),
            program("merge_slices"),
        )  # fmt: skip

    def refit(self, config: Config, problem: SearchProblem) -> Config:
        return Config(config.octets, _screen_bytes(problem))

    def packed_sizes(self, config: Config) -> list[int]:
        return [config.screen_bytes]

    def kept_form(self, problem: SearchProblem, config: Config) -> tuple[Hashable, int]:
        return self._key(problem), config.screen_bytes + problem.b.nbytes * problem.keeps_rows

    def keep(self, plan: ScreenedPlan, b: Operand) -> None:
        def make() -> Screen:
            with Pipeline(self.device, overlap=False) as pipeline:
                return self._screen(pipeline, plan, rows, self.device.allocate_lasting)

        if plan.problem.keeps_rows:
            super().keep(plan, b)
        rows = b if plan.problem.keeps_rows else Operand(b.host)
        b.kept_form(self.engine.shelf, self._key(plan.problem), _screen_bytes(plan.problem), make)

    def only_launches(self, problem: SearchProblem, config: Config) -> bool:
        """The host finds the centre of a table."""
        return problem.constant_b and problem.keeps_rows

    def _key(self, problem: SearchProblem) -> Hashable:
        return "screen", self.device, problem.metric

    def _screen(
        self, pipeline: Pipeline, plan: ScreenedPlan, b: Operand, allocate: Callable[[int], Buffer]
    ) -> Screen:
        problem, lines = plan.problem, round_up(plan.problem.n, SPAN)
        centre = centre_of(b.fetched().reshape(problem.n, problem.depth), problem.metric)
        sizes = centre.nbytes, lines * _pitch(problem), lines * TERMS_BYTES
        screen = Screen(*map(allocate, sizes))
        pipeline.upload(screen.centre, device_copies.bytes_of(centre), 0, centre.nbytes)
        dtype = arguments.DTYPE_CODES[problem.b.dtype]
        pipeline.launch(
            plan.program.quantize_rows, lines, self._row_threads,
            *map(arguments.longs, (dtype, problem.depth, 0, problem.n)),
            device_copies.whole(pipeline, b), *screen, None, phase="pack",
        )  # fmt: skip
        return screen

    def enqueue(
        self, pipeline: Pipeline, plan: ScreenedPlan, operands: Operands, part: Window, out: Buffer
    ) -> None:
        problem, programs, device, b = plan.problem, plan.program, self.device, operands["b"]
        screen = b.form(
            self._key(problem), lambda: self._screen(pipeline, plan, b, device.allocate)
        )
        queries, stacks, height = len(part.rows), dict(problem.masks), 8 * plan.detail.config.octets
        strips, dtype = ceil_div(queries, height), arguments.DTYPE_CODES[problem.a.dtype]
        quantized = [pipeline.scratch(strips * height * x) for x in (_pitch(problem), TERMS_BYTES)]
        wide = pipeline.scratch(8 * queries * (2 + problem.depth))
        pipeline.launch(
            programs.quantize_queries, strips * height, self._query_threads,
            *map(arguments.longs, (dtype, problem.depth, part.rows.start, queries)),
            device_copies.lines(pipeline, operands["a"], problem.a, 0, part.rows.stop, True),
            screen.centre, *quantized, wide, phase="pack",
        )  # fmt: skip

        strides = (problem.n * (x in stacks and stacks[x].rows > 1) for x in FILTERS)
        records = arguments.box_record(part), arguments.longs(problem.depth, *strides)
        masks = [
            device_copies.whole(pipeline, operands[x]) if x in stacks else None
            for x in (LIVE, *FILTERS)
        ]
        spans = part.columns[-1] // SPAN - part.columns.start // SPAN + 1
        bounds = pipeline.scratch(queries * spans * SPAN // BLOCK * BOUNDS_BYTES)
        across, threads = min(strips, STRIPS_ACROSS), device.flat_threads
        pipeline.launch(
            programs.screen, ceil_div(round_up(strips, across) * spans * WARP, threads), threads,
            *records, arguments.longs(across), *quantized, *screen[1:], *masks, bounds,
        )  # fmt: skip

        lists = self._lists(problem, queries, len(part.columns))
        best = [pipeline.scratch(queries * lists.slices * lists.length * size) for size in (8, 4)]
        scorers = min(lists.length, 16 if device.is_cpu else MOST_SCORERS)
        rescore = partial(
            pipeline.launch, programs.rescore, queries * lists.slices,
            min(scorers, programs.rescore.max_threads),
            *records, arguments.longs(*lists), wide, *masks, bounds, *best,
        )  # fmt: skip
        if problem.keeps_rows:
            rescore(device_copies.whole(pipeline, b), *ALL_THERE)
        else:
            rescore_fetching(pipeline, rescore, b.host.reshape(problem.n, problem.depth))
        pipeline.launch(
            programs.merge_slices, ceil_div(queries * lists.slices * lists.k, threads), threads,
            records[0], *map(arguments.longs, lists), *best, out,
        )  # fmt: skip


def _pitch(problem: SearchProblem) -> int:
    return round_up(problem.depth, STEP)


def _screen_bytes(problem: SearchProblem) -> int:
    return round_up(problem.n, SPAN) * (_pitch(problem) + TERMS_BYTES)
