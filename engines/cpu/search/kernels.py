"""The kernels `scan`, which scores every row that passes the filters, and `screened`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import numpy as np

from engines import memory
from engines.cpu.base import CpuKernel, Packing, Partition
from engines.cpu.costs import Counts, busiest_share, line_counts
from engines.cpu.jit.code import CACHE_LINE
from engines.cpu.machine import ISA
from engines.cpu.output.selection import describe_ranking
from engines.cpu.search import macro_kernels
from engines.cpu.search.layout import (
    MOST_DEPTH,
    PANEL_ROWS,
    STRIP_QUERIES,
    SearchWork,
    Sizes,
    panels_for,
)
from engines.cpu.search.scores import PrepareQuery, Rescore
from engines.cpu.search.screen import QuantizeRow
from engines.cpu.search.tile import ScreenPanel
from engines.cpu.threads.launch import Finder
from engines.kernel import Plan
from engines.operands.operand import Operand, Operands
from engines.ops.dtypes import Array
from engines.ops.filters import FILTERS
from engines.ops.problem import Box, Window
from engines.ops.rules import Violation
from engines.ops.search import CENTRE_SAMPLES, SearchProblem, centre_of
from engines.planner.tiling import balance, ceil_div

MOST_TASK_QUERIES = 96
QUERIES_BYTES = 4 << 20  # Of a thread's scratch, if so many wide queries would take more.
TASKS_PER_THREAD = 16
WINDOW_TALLNESS = 1 / 1024  # Some dozens of queries hide the reading of the table.
SURVIVORS_PER_ENTRY = 6  # Rows that pass the screen, for each that enters a ranking.

SearchPlan = Plan[SearchProblem, Partition]


class Scan(CpuKernel[SearchProblem, Partition]):
    name = "scan"
    operations = ("search",)
    screens: ClassVar[bool] = False

    def window_units(self, problem: SearchProblem) -> tuple[int, int, float]:
        return STRIP_QUERIES, 256, WINDOW_TALLNESS

    def partitions(self, problem: SearchProblem, window: Box, threads: int) -> Iterator[Partition]:
        """Threads that share queries read the table once, but contend for their rankings."""
        queries, sizes = window[1], Sizes(problem.depth)
        most = min(MOST_TASK_QUERIES, max(QUERIES_BYTES // sizes.scratch_bytes(1), 1))
        height = balance(queries, most, STRIP_QUERIES if queries > most >= STRIP_QUERIES else 1)
        if threads == 1 or ceil_div(queries, height) >= 2 * threads:
            yield from self._divided(problem, window, threads, height, 1)
            return
        yield from self._divided(problem, window, threads, height, TASKS_PER_THREAD * threads)
        yield from self._divided(problem, window, threads, min(ceil_div(queries, threads), most), 1)

    def _divided(
        self, problem: SearchProblem, window: Box, threads: int, height: int, across: int
    ) -> Iterator[Partition]:
        (_, queries, columns), sizes = window, Sizes(problem.depth)
        down = ceil_div(queries, height)
        task = 1, height, balance(columns, ceil_div(columns, across), 4 * PANEL_ROWS)
        if (tasks := down * ceil_div(columns, task[2])) >= threads:
            masks = sum(
                queries if stack.rows > 1 else down
                for _, stack in problem.masks
                if not stack.listed
            )
            counts = {**self._counts(problem, queries, columns, down), "merge": masks * columns / 8}
            share = busiest_share(tasks, threads)
            counts = {name: count * share for name, count in counts.items()}
            yield self._partition(problem, task, counts, sizes.scratch_bytes(height))

    def _partition(self, problem: SearchProblem, task: Box, counts: Counts, own: int) -> Partition:
        return Partition(task, counts, own)

    def _counts(self, problem: SearchProblem, queries: int, columns: int, passes: int) -> Counts:
        rows, row_bytes = columns / problem.sparsity, problem.b.nbytes / problem.n
        if problem.sparsity > 1 and dict(problem.masks)["only"].rows > 1:
            passes = min(queries, passes * problem.sparsity)
        lines = line_counts(self.engine.caches, problem.b.nbytes, passes * rows * row_bytes)
        return lines | _scoring(problem, queries * (rows + 1))

    def build(self, plan: SearchPlan) -> SearchWork:
        problem, compiler = plan.problem, self.engine.compiler
        work, sizes = self.new_work(SearchWork, plan, macro_kernels.search), Sizes(problem.depth)
        work.k, work.padded_k, work.centre_bytes = problem.depth, sizes.padded, sizes.centre_bytes
        work.stage_k, work.stages = sizes.stage, ceil_div(sizes.padded, sizes.stage)
        work.panels, work.query_bytes = panels_for(problem.n), sizes.query_bytes
        work.wide_at = work.task_rows * sizes.query_bytes
        for name, stack in problem.masks:
            if name in FILTERS:
                setattr(work, f"{name}_stride", stack.nbytes // stack.rows * (stack.rows > 1))
                setattr(work, f"{name}_listed", stack.listed)
        work.prepare = compiler.routine(PrepareQuery(problem.a.dtype, problem.metric, self.screens))
        work.rescore = compiler.routine(Rescore(problem.b.dtype, problem.metric, self.screens))
        describe_ranking(work, problem.top_k, compiler)
        return work


class Screened(Scan):
    """It reads a byte for each element, and only a few of the rows themselves for each query."""

    name, screens = "screened", True

    def validate(self, problem: SearchProblem) -> Iterator[Violation]:
        if "only" in problem.lists:
            yield Violation("kernel.unknown", "kernel.name", "screened reads only as a mask")
        if problem.depth > MOST_DEPTH:
            message = f"the rows are {problem.depth} wide; screened takes {MOST_DEPTH}, so use scan"
            yield Violation("search.depth", "b", message)

    def _share(self, problem: SearchProblem) -> float:
        packing = _packing(problem)
        return self.engine.preparing_share(problem, packing.key, packing.size)

    def _partition(self, problem: SearchProblem, task: Box, counts: Counts, own: int) -> Partition:
        is_kept = self._share(problem) < 1
        held = 0 if is_kept else _packing(problem).size
        return Partition(task, counts, own, prepares=is_kept, held_bytes=held)

    def _counts(self, problem: SearchProblem, queries: int, columns: int, passes: int) -> Counts:
        sizes, k, row_bytes = Sizes(problem.depth), problem.top_k, problem.b.nbytes / problem.n
        rows = min(columns, columns * PANEL_ROWS / problem.sparsity)
        entries = k * (1 + math.log(max(problem.n / problem.sparsity / k, 1)))
        scored = queries * columns / problem.n * min(SURVIVORS_PER_ENTRY * entries, problem.n)
        caches, size = self.engine.caches, sizes.screen_bytes(problem.n)
        reading = passes * rows / problem.n * size * min(STRIP_QUERIES / queries * passes, 1)
        counts = {**line_counts(caches, size, reading), **_scoring(problem, scored + 8 * queries)}
        counts |= line_counts(caches, problem.b.nbytes, scored * row_bytes, ".packed")
        counts["screen.mac"] = queries * rows * (sizes.padded + 32) / ISA.vector_bytes
        making = self._share(problem) * queries / problem.m * columns / problem.n
        counts["screen.make"] = (
            making * (problem.n + 2 * CENTRE_SAMPLES) * sizes.padded / CACHE_LINE
        )
        return counts

    def build(self, plan: SearchPlan) -> SearchWork:
        work, problem, compiler = super().build(plan), plan.problem, self.engine.compiler
        work.tile = compiler.routine(ScreenPanel())
        work.quantize = compiler.routine(QuantizeRow(problem.b.dtype, problem.metric))
        compiler.loop(macro_kernels.quantize_all)
        return work

    def packing(self, plan: SearchPlan) -> Packing:
        return _packing(plan.problem)

    def finders(self, plan: SearchPlan) -> dict[str, Finder]:
        (key, size, _, _), shelf = _packing(plan.problem), self.engine.shelf

        def screen(operands: Operands, _: Operand) -> Array:
            return operands["b"].kept_form(
                shelf, key, size, partial(self._screen_of, plan, operands)
            )

        return {"packed": screen}

    def _screen_of(self, plan: SearchPlan, operands: Operands) -> Array:
        problem, packing = plan.problem, _packing(plan.problem)
        screen, rows = memory.lasting(packing.size), operands["b"].host.reshape(problem.n, -1)
        screen[: 8 * problem.depth].view(np.float64)[:] = centre_of(rows, problem.metric)
        self.pack(plan, packing, Window(range(1), range(1), range(problem.n)), operands, screen)
        return screen


def _packing(problem: SearchProblem) -> Packing:
    size = Sizes(problem.depth).screen_bytes(problem.n)
    return Packing(("screen", problem.metric), size, macro_kernels.quantize_all, 16 * PANEL_ROWS)


def _scoring(problem: SearchProblem, pairs: float) -> dict[str, float]:
    return {"score": pairs * Sizes(problem.depth).centre_bytes / ISA.vector_bytes, "call": pairs}
