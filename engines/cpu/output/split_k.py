"""Split-K: threads divide K, where the result is too small to give each a good part of its own.

Every *split* of K has its own sums. They are added in order, so the result does not depend on which
thread took which split. The window is of one batch.
"""

from dataclasses import dataclass
from typing import Any

from engines.cpu.jit.code import CACHE_LINE, Code, Value, Variable, Vector
from engines.cpu.jit.compiler import Compiler, Routine
from engines.cpu.jit.elements import STORAGE, lanes_of
from engines.cpu.jit.native import atomic_add, call, compiled, wait_until_at_least
from engines.cpu.machine import ISA
from engines.cpu.output.epilogue import run_epilogue
from engines.cpu.threads.work_stealing import COUNTER_BYTES, SHARED_AT
from engines.cpu.work import Work, ceil_div, work_at
from engines.ops.dtypes import DTYPES
from engines.planner import tiling

# The shared scratch's counters: tasks that are done, and runs of sums that are claimed.
MULTIPLIED, ADDING = 0, COUNTER_BYTES
RUN_UNIT = 64  # Columns.


@dataclass(frozen=True)
class SplitK:
    splits: int
    rows: int
    columns: int
    accumulator: str

    @property
    def stride(self) -> int:
        return tiling.round_up(self.columns * DTYPES[self.accumulator].size, CACHE_LINE)

    @property
    def nbytes(self) -> int:
        return self.splits * self.rows * self.stride

    def joining_counts(self, threads: int) -> dict[str, float]:
        adders = min(threads, self.rows * tiling.ceil_div(self.columns, RUN_UNIT))
        return {"barrier": 1, "line.band": self.nbytes / CACHE_LINE / adders}

    def describe(self, work: Work, compiler: Compiler) -> None:
        work.splits, work.split_stride = self.splits, self.stride
        work.add_splits = compiler.routine(AddSplits(self.accumulator))
        work.reduce_splits = compiler.loop(_reduce_splits).address


@dataclass(frozen=True)
class AddSplits(Routine):
    """Add the later splits' sums to the first's, in one row. It has room for whole vectors."""

    accumulator: str

    def emit(self, code: Code, sums: Value, size: Value, split_bytes: Value, splits: Value) -> None:
        element = STORAGE[self.accumulator]
        vector = Vector(element, lanes_of(element))
        with code.loop(0, size, ISA.vector_bytes) as offset:
            total = Variable(code.load(vector, sums, offset))
            with code.loop(1, splits) as split:
                total.value += code.load(vector, sums + split * split_bytes, offset)
            code.store(total.value, sums, offset)


@compiled
def split_sums(work: Any, split: int, row: int, column: int) -> int:
    """Their address. Between slices they must wait in memory of the job's own."""
    start = work.sums or work.scratch + SHARED_AT
    start += (split * work.rows + row - work.first_row) * work.split_stride
    return int(start + (column - work.first_column) * work.sum_size)


@compiled
def count_split_task(work: Any) -> None:
    if work.reduce_splits:
        atomic_add(work.scratch + MULTIPLIED, 1)  # Releases the task's sums to whoever adds them.


@compiled
def reduce_splits(address: int, work: Any, tasks: int) -> None:
    """After the last slice, wait for that many tasks. Help to add the splits and finish them."""
    if work.reduce_splits and work.stop_k_block == work.k_blocks:
        call(work.reduce_splits, address, tasks)


def _reduce_splits(address: int, tasks: int) -> int:
    work = work_at(address)
    wait_until_at_least(work.scratch + MULTIPLIED, tasks)
    height, stride = ceil_div(work.rows, work.threads), work.split_stride
    down = ceil_div(work.rows, height)
    width = ceil_div(work.columns, work.threads // down * RUN_UNIT) * RUN_UNIT
    while True:
        run, part = divmod(atomic_add(work.scratch + ADDING, 1), down)
        first, place = run * width, part * height
        if first >= work.columns:
            return 0
        row, column = work.first_row + place, work.first_column + first
        rows, columns = min(height, work.rows - place), min(width, work.columns - first)
        sums, size = split_sums(work, 0, row, column), columns * work.sum_size
        for each in range(rows):
            call(work.add_splits, sums + each * stride, size, work.rows * stride, work.splits)
        run_epilogue(address, work, sums, stride, work.first_batch, row, column, rows, columns)
