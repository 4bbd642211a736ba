"""The kernel `grouped`, for convolutions in groups: nothing is packed, and no zeros are multiplied.

A tile is a strip of pixels by a few vectors of adjacent filters. Where a group fills much of a
vector, each channel of a pixel is broadcast, as in any product. Narrower groups lie side by side in
one vector, and a shuffle gives each lane a channel of its own group. For a depthwise filter that
shuffle is the identity.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from engines.cpu.base import CpuKernel, Partition
from engines.cpu.costs import busiest_share, epilogue_counts, line_counts
from engines.cpu.jit.code import F64, I32, I64, Code, Type, Value, Variable, Vector, size_of
from engines.cpu.jit.compiler import Routine
from engines.cpu.jit.elements import STORAGE, broadcast_as, lanes_of, load_as
from engines.cpu.jit.native import call, integers, record_reader
from engines.cpu.machine import ISA
from engines.cpu.output.epilogue import describe_epilogue, epilogue_routine, run_epilogue
from engines.cpu.packing.patches import describe_patches, find_padding
from engines.cpu.threads.launch import Finder
from engines.cpu.threads.work_stealing import claim
from engines.cpu.work import Work, field, own_scratch, scalar, task_box, task_count
from engines.kernel import Plan
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import GROUPED, GemmProblem, IntegerEpilogue, Patches
from engines.ops.problem import Box
from engines.planner.tiling import balance, ceil_div, round_up

STRIP_ROWS = 6
MOST_VECTORS = 4 if ISA.registers > 16 else 2  # Of a tile.
TASK_STRIPS, TASK_COLUMNS = 16, 512


class GroupedWork(Work):
    _fields_ = integers(
        "a_size sections convolving", *Patches._fields,
        "group_columns tile_groups tile_columns sums_stride sums_at point",
    )  # fmt: skip


_grouped_at = record_reader(GroupedWork)


@dataclass(frozen=True)
class GroupedTile(Routine):
    """sums[:STRIP_ROWS, :columns] of the pixels in `table`, from their channel `first` on.

    Whole vectors are stored, so tiles must go from left to right.
    """

    a: str
    b: str
    accumulator: str
    has_long_sums: bool  # Then they are made in float64.
    zero_points: tuple[bool, bool]
    vectors: int
    groups: int = 1  # Of a vector. With more, each has so many channels and columns.
    channels: int = 0
    columns: int = 0

    @classmethod
    def of(cls, problem: GemmProblem) -> "GroupedTile":
        epilogue, points = problem.epilogue, (False, False)
        if isinstance(epilogue, IntegerEpilogue):
            points = epilogue.a_zero_point, epilogue.b_zero_point
        dtypes = problem.a.dtype, problem.b.dtype, problem.accumulator
        tile, columns = cls(*dtypes, problem.has_long_sums, points, 1), problem.n // problem.groups
        if (groups := min(tile.lanes // columns, 2 * tile.lanes // problem.k)) > 1:
            tile = replace(tile, groups=groups, channels=problem.k, columns=columns)
            columns = problem.n if groups * columns == tile.lanes else 1
        vectors = ceil_div(balance(columns, MOST_VECTORS * tile.lanes), tile.lanes)
        return replace(tile, vectors=vectors)

    @property
    def element(self) -> Type:
        return F64 if self.has_long_sums else STORAGE[self.accumulator]

    @property
    def lanes(self) -> int:
        return lanes_of(self.element)

    @property
    def width(self) -> int:
        return self.vectors * (self.groups * self.columns or self.lanes)

    def emit(
        self, code: Code, work: Value, table: Value, first: Value, column: Value, columns: Value,
        sums: Value,
    ) -> None:  # fmt: skip
        stride, kept = field(work, "sums_stride", GroupedWork), STORAGE[self.accumulator]
        zeros, starts = code.constant(Vector(self.element, self.lanes), 0), range(self.vectors)
        for is_whole in code.branches(columns.equals(self.vectors * self.lanes)):
            counts = [
                None if is_whole else code.clip(columns - j * self.lanes, 0, self.lanes)
                for j in starts
            ]
            totals = [[Variable(zeros) for _ in counts] for _ in range(STRIP_ROWS)]
            self._multiply(work, table, first, column, counts, totals)
            for i, row in enumerate(totals):
                for j, total in enumerate(row):
                    offset = stride * i + j * self.lanes * size_of(kept)
                    code.store(total.value.to(kept), sums, offset)

    def _multiply(
        self, work: Value, table: Value, first: Value, column: Value, counts: list[Value | None],
        totals: list[list[Variable]],
    ) -> None:  # fmt: skip
        code, element, lanes, k = work.code, self.element, self.lanes, field(work, "k")
        filters, row_bytes = field(work, "b"), field(work, "n") * DTYPES[self.b].size
        places = [(column + j * lanes, count) for j, count in enumerate(counts)]
        (of_a, of_b), size = self.zero_points, DTYPES[self.a].size
        a_point = scalar(work, "fill").to(I32) if of_a else None
        points = field(work, "b_zero_point")
        b_points = [load_as(I32, "int32", lanes, points, *x) if of_b else None for x in places]

        def add(step: Value, vectors: Sequence[int], factors: Iterator[Value]) -> None:
            row = filters + step * row_bytes
            ys = {j: load_as(element, self.b, lanes, row, *places[j]) for j in vectors}
            ys = {j: y - point if (point := b_points[j]) else y for j, y in ys.items()}
            for sums, x in zip(totals, factors, strict=True):
                for j, y in ys.items():
                    sums[j].value = _multiply_add(x - a_point if a_point else x, y, sums[j].value)

        with code.loop(0, field(work, "sections", GroupedWork)) as section:
            entries = table + section * (8 * STRIP_ROWS)
            pixels = [code.load(I64, entries, 8 * i) + first * size for i in range(STRIP_ROWS)]
            if self.groups == 1:
                with code.loop(0, k) as channel:
                    broadcast = partial(broadcast_as, element, self.a, lanes, offset=channel * size)
                    add(section * k + channel, range(self.vectors), map(broadcast, pixels))
            else:
                groups = [min(lane // self.columns, self.groups - 1) for lane in range(lanes)]
                for j, count in enumerate(counts):
                    skipped = j * self.groups * self.channels * size
                    held = [self._channels_of(x + skipped, count) for x in pixels]
                    for place in range(self.channels):
                        order = [group * self.channels + place for group in groups]
                        add(section * k + place, [j], (x.pick(order) for x in held))

    def _channels_of(self, pixel: Value, columns: Value | None) -> Value:
        """Those of the groups that so many columns are of."""
        channels = self.groups * self.channels
        lanes = round_up(channels, self.lanes)
        count = columns // self.columns * self.channels if columns else None
        if not count and channels < lanes:
            count = pixel.code.constant(I64, channels)
        return load_as(self.element, self.a, lanes, pixel, pixel.code.constant(I64, 0), count)


def _multiply_add(x: Value, y: Value, total: Value) -> Value:
    return x.code.lanewise("fmuladd", x, y, total) if x.real else x * y + total


@dataclass(frozen=True)
class PointAtPixels(Routine):
    """Like `point_at_rows`, a tap at a time: with few channels, that would take the longest.

    Rows past the strip's `height` read padding.
    """

    def emit(self, code: Code, work: Value, table: Value, row: Value, height: Value) -> None:
        at = Patches(*(field(work, name, GroupedWork) for name in Patches._fields))  # type: ignore[arg-type]
        a, padding, pixel_bytes = (field(work, x) for x in ("a", "padding", "a_row_stride"))
        image = (line := row // at.out_width) // at.out_height
        x, y, corners = row - line * at.out_width, line - image * at.out_height, []
        for _ in range(STRIP_ROWS):
            top, left = y * at.stride_y - at.top, x * at.stride_x - at.left
            start = a + ((image * at.height + top) * at.width + left) * pixel_bytes
            corners.append((top, left, start))
            x = code.where(ends_line := x.equals(at.out_width - 1), 0, x + 1)
            y = code.where(ends_line, y + 1, y)
            y, image = (
                code.where(y < at.out_height, y, 0),
                image + code.where(y < at.out_height, 0, 1),
            )
        tops, lefts, starts = (code.vector_of(each) for each in zip(*corners, strict=True))
        entry, is_row = Variable(table), code.lanes_below(height, STRIP_ROWS)
        with code.loop(0, at.filter_height * at.dilation_y, at.dilation_y) as down:
            is_in_line = is_row & (tops + down >= 0) & (tops + down < at.height)
            with code.loop(0, at.filter_width * at.dilation_x, at.dilation_x) as across:
                is_inside = is_in_line & (lefts + across >= 0) & (lefts + across < at.width)
                pixels = starts + (down * at.width + across) * pixel_bytes
                code.store(code.where(is_inside, pixels, padding), entry.value)
                entry.value += 8 * STRIP_ROWS


def _macro_kernel(address: int, worker: int) -> int:
    work = _grouped_at(address)
    tasks, table = task_count(work), own_scratch(work, worker)
    sums, width, is_shared = table + work.sums_at, work.group_columns, work.tile_groups > 1
    while True:
        task = claim(work, worker, tasks)
        if task < 0:
            return 0
        _, _, first_row, rows, first, columns = task_box(work, task)
        origin = first - first % width if is_shared else first  # Where the sums begin.
        for row in range(first_row, first_row + rows, STRIP_ROWS):
            height = min(STRIP_ROWS, first_row + rows - row)
            call(work.point, address, table, row, height)
            column, group = origin, origin // width
            while column < first + columns:
                stop = work.n if is_shared else (group + 1) * width
                count, at = min(work.tile_columns, stop - column), (column - origin) * work.sum_size
                call(work.tile, address, table, group * work.k, column, count, sums + at)
                column += count
                group += work.tile_groups if is_shared or column == stop else 0
            start = sums + (first - origin) * work.sum_size
            run_epilogue(address, work, start, work.sums_stride, 0, row, first, height, columns)


class Grouped(CpuKernel[GemmProblem, Partition]):
    name = "grouped"
    operations = (GROUPED,)

    def partitions(self, problem: GemmProblem, window: Box, threads: int) -> Iterator[Partition]:
        (_, rows, columns), tile = window, GroupedTile.of(problem)
        height = min(TASK_STRIPS * STRIP_ROWS, ceil_div(rows, 4 * threads))
        task = 1, balance(rows, height, STRIP_ROWS), balance(columns, TASK_COLUMNS, 64)
        if (tasks := ceil_div(rows, task[1]) * ceil_div(columns, task[2])) < threads:
            return
        width = problem.n // problem.groups
        across = columns / (tile.width if tile.groups > 1 else width / ceil_div(width, tile.width))
        tiles, steps = ceil_div(rows, STRIP_ROWS) * across, problem.sections * problem.k
        loads = tile.vectors * 2 if tile.groups > 1 else 1  # Of A, for each pixel and step.
        counts = epilogue_counts(problem, rows * columns / tile.lanes) | {
            "direct.mac": tiles * STRIP_ROWS * steps * (tile.vectors + loads),
            "gather": (rows * problem.sections / 2 + 4 * rows) * ceil_div(columns, task[2]),
            "merge": 2 * tiles * STRIP_ROWS * tile.vectors,
            "call": tiles,
        }
        footprint = problem.a.nbytes + problem.b.nbytes + problem.out_bytes
        moved = footprint * rows * columns / (problem.m * problem.n)
        counts |= line_counts(self.engine.caches, footprint, moved)
        share = busiest_share(tasks, threads)
        scratch = _table_bytes(problem) + STRIP_ROWS * _sums_stride(problem, task)
        yield Partition(task, {name: count * share for name, count in counts.items()}, scratch)

    def build(self, plan: Plan[GemmProblem, Partition]) -> Work:
        problem, compiler, tile = plan.problem, self.engine.compiler, GroupedTile.of(plan.problem)
        work = self.new_work(GroupedWork, plan, _macro_kernel)
        work.a_size, work.sum_size = (DTYPES[x].size for x in (tile.a, tile.accumulator))
        work.k, work.sections = problem.k, problem.sections
        work.group_columns = problem.n // problem.groups
        work.tile_groups, work.tile_columns = (
            tile.width // tile.columns if tile.columns else 1,
            tile.width,
        )
        work.sums_at, work.sums_stride = (
            _table_bytes(problem),
            _sums_stride(problem, plan.detail.task),
        )
        work.tile, work.point = map(compiler.routine, (tile, PointAtPixels()))
        describe_patches(work, problem.patches, problem.a)
        describe_epilogue(work, problem, compiler)
        work.epilogue = work.epilogue or compiler.routine(epilogue_routine(problem))
        return work

    def finders(self, plan: Plan[Any, Partition]) -> dict[str, Finder]:
        return {"padding": partial(find_padding, plan.problem.a.columns, plan.problem.a)}


def _table_bytes(problem: GemmProblem) -> int:
    return round_up(8 * STRIP_ROWS * problem.sections, 128)


def _sums_stride(problem: GemmProblem, task: Box) -> int:
    """With room for tiles that begin before the task's columns, or end after them."""
    row = task[2] * DTYPES[problem.accumulator].size
    return round_up(row + (1 + MOST_VECTORS) * ISA.vector_bytes, 64)
