"""A few rows against a weight-only B, which is widened straight into their sums."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from engines.cpu.gemv.streaming import Row, Stream
from engines.cpu.jit.code import CACHE_LINE, F32, Value, Variable, Vector
from engines.cpu.jit.elements import broadcast_as
from engines.cpu.microkernels.fetching import IS_WIDE, RUN_AHEAD_BYTES
from engines.cpu.packing.weights import (
    AHEAD_BYTES,
    LANES,
    fetch_ahead,
    load_scales,
    load_values,
    neighbouring_steps,
)
from engines.cpu.work import field
from engines.ops.quantized import PANEL_COLUMNS, Format


def _streamed(form: Format, group: Value, depth: Value, runs: int) -> Iterator[list[Value]]:
    """Like `neighbouring_steps`, with prefetches. Several runs lie apart in all of K."""
    code = group.code
    if runs == 1:
        for steps in neighbouring_steps(code, depth):
            fetch_ahead(form, group, steps[0], len(steps))
            yield steps
        return
    run, run_bytes = depth // runs, depth // runs * form.row_bytes
    to_next_panel = form.head_bytes + depth * form.row_bytes - run_bytes
    with code.loop(0, run) as step:
        ahead = step * form.row_bytes + RUN_AHEAD_BYTES * max(4 // runs, 1)
        ahead = code.where(ahead < run_bytes, ahead, ahead + to_next_panel)
        for d in range(runs):
            code.prefetch(group + form.head_bytes + run_bytes * d, ahead)
        yield [step + run * d for d in range(runs)]
    with code.loop(run * runs, depth) as step:
        yield [step]


@dataclass(frozen=True)
class StreamWeights(Stream):
    """Sums of a group's values stay in registers, and are scaled once."""

    form: Format
    reads_straight: bool

    def _multiply(
        self, work: Value, rows: list[Row], b: Value, b_points: Value, columns: Value, k: Value
    ) -> None:
        code = work.code
        with code.loop(0, columns, PANEL_COLUMNS) as first:
            lines = [replace(row, sums=row.sums + first * 4) for row in rows]
            for row in lines:
                code.store(code.constant(Vector(F32, PANEL_COLUMNS), 0), row.sums)
            self._add_panel(lines, b + first * field(work, "b_column_stride"), k)

    def _add_panel(self, rows: list[Row], panel: Value, k: Value) -> None:
        code, depth = k.code, self.form.group
        if not depth:
            for first, stop in self._blocks(k, rows, PANEL_COLUMNS):
                self._add_group(rows, panel, first, stop - first, first * self.form.row_bytes)
            return
        for first, stop in self._blocks((k + (depth - 1)) // depth, rows, PANEL_COLUMNS):
            with code.loop(first, stop) as index:
                group, done = panel + index * self.form.group_bytes(0), index * depth
                self._add_group(rows, group, done, code.least(k - done, depth))

    def _runs(self, rows: int) -> int:
        """Of one group, that are read side by side."""
        if self.reads_straight or self.form.group or self.has_long_sums:
            return 1
        return 8 if IS_WIDE else 4 if rows == 1 else 2  # With AVX2, addresses would spill.

    def _add_group(
        self, rows: list[Row], group: Value, done: Value, depth: Value, skipped: Value | int = 0
    ) -> None:
        """`depth` steps of it, which begin `skipped` bytes after its first."""
        code, form, runs, part = group.code, self.form, self._runs(len(rows)), group + skipped
        # Where a group takes several passes, only the first overlaps with memory.
        width = min((8 if len(rows) == 1 else 4) * LANES, PANEL_COLUMNS)
        lanes = range(0, width, LANES)
        for line in range(0, form.head_bytes, CACHE_LINE):
            code.prefetch(group, line + AHEAD_BYTES * (runs == 1))
        with code.loop(0, PANEL_COLUMNS, width) as within:
            totals = [[Variable(code.constant(self.vector, 0)) for _ in lanes] for _ in rows]
            for step in chain.from_iterable(_streamed(form, part, depth, runs)):
                xs = [broadcast_as(F32, "float32", LANES, row.a, (done + step) * 4) for row in rows]
                ys = load_values(form, group, within, step, len(lanes), skipped)
                for y, *column in zip(ys, *totals, strict=True):
                    for x, total in zip(xs, column, strict=True):
                        total.value = code.lanewise("fmuladd", x, y, total.value)
            for row, row_totals in zip(rows, totals, strict=True):
                for lane, total in zip(lanes, row_totals, strict=True):
                    self._add_scaled(total.value, group, within + lane, row.sums)

    def _add_scaled(self, total: Value, group: Value, column: Value, sums: Value) -> None:
        code, scale = group.code, load_scales(self.form, group, column)
        before = code.load(self.vector, sums, column * 4)
        code.store(code.lanewise("fmuladd", total, scale, before), sums, column * 4)
