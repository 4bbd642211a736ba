"""How `gemv`'s threads divide K: each reads a band of B's rows, which lies in one piece.

Every band has its own sums in the shared scratch. They are added in order, so the result does not
depend on which thread took which band.
"""

from dataclasses import dataclass
from typing import Any

from engines.cpu.claims import COUNTER_BYTES, claim
from engines.cpu.code import Code, Value, Variable, Vector
from engines.cpu.elements import STORAGE, lanes_of
from engines.cpu.epilogue import finish_box
from engines.cpu.jit import Routine
from engines.cpu.machine import ISA
from engines.cpu.native import atomic_add, call, compiled, wait_until_at_least
from engines.cpu.streaming import STREAM_ROWS
from engines.cpu.walks import SHARED_AT
from engines.cpu.work import batch_offset, ceil_div, work_at

# The shared scratch begins with counters: tasks that are done, and runs of sums that are claimed.
MULTIPLIED, ADDING = 0, COUNTER_BYTES
RUN_UNIT = 64  # Columns.


@dataclass(frozen=True)
class AddBands(Routine):
    """Add the later bands' sums to the first's, in one row. It has room for whole vectors."""

    accumulator: str

    def emit(self, code: Code, sums: Value, size: Value, band_bytes: Value, bands: Value) -> None:
        element = STORAGE[self.accumulator]
        vector = Vector(element, lanes_of(element))
        with code.loop(0, size, ISA.vector_bytes) as offset:
            total = Variable(code.load(vector, sums, offset))
            with code.loop(1, bands) as band:
                total.value += code.load(vector, sums + band * band_bytes, offset)
            code.store(total.value, sums, offset)


@compiled
def _multiply_band(address: int, work: Any, band: int, first: int, stride: int) -> None:
    """For one task's columns, from the window's `first` on."""
    column, columns = work.first_column + first, min(work.task_columns, work.columns - first)
    step, depth = band * work.k_block, min(work.k_block, work.k - band * work.k_block)
    a = work.a + batch_offset(work.a_runs, work.first_batch) + step * work.a_column_stride
    b = work.b + batch_offset(work.b_runs, work.first_batch) + step * work.b_row_stride
    for place in range(0, work.rows, STREAM_ROWS):
        row, rows = work.first_row + place, min(STREAM_ROWS, work.rows - place)
        sums = work.scratch + SHARED_AT + (band * work.rows + place) * stride
        call(
            work.tile, address, a + row * work.a_row_stride, b + column * work.b_column_stride,
            sums + first * work.sum_size, stride, row, column, rows, columns, depth,
        )  # fmt: skip


def walk_bands(address: int, worker: int) -> int:
    """The window is of one batch."""
    work = work_at(address)
    bands, across = ceil_div(work.k, work.k_block), ceil_div(work.columns, work.task_columns)
    stride = across * work.task_columns * work.sum_size
    while True:
        task = claim(work, worker, bands * across)
        if task < 0:
            break
        _multiply_band(address, work, task // across, task % across * work.task_columns, stride)
        atomic_add(work.scratch + MULTIPLIED, 1)
    wait_until_at_least(work.scratch + MULTIPLIED, bands * across)
    height = ceil_div(work.rows, work.threads)
    down = ceil_div(work.rows, height)
    width = ceil_div(work.columns, work.threads // down * RUN_UNIT) * RUN_UNIT
    while True:
        run, part = divmod(atomic_add(work.scratch + ADDING, 1), down)
        first, place = run * width, part * height
        if first >= work.columns:
            return 0
        sums = work.scratch + SHARED_AT + place * stride + first * work.sum_size
        rows, columns = min(height, work.rows - place), min(width, work.columns - first)
        for row in range(rows):
            size = columns * work.sum_size
            call(work.add_bands, sums + row * stride, size, work.rows * stride, bands)
        row, column = work.first_row + place, work.first_column + first
        finish_box(address, work, sums, stride, work.first_batch, row, column, rows, columns)
