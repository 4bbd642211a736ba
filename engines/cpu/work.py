"""The record that tells compiled loops and routines about one window of one problem.

`Work` is the head that all kernels share. One that needs more extends it with a record of its own.
"""

import ctypes
import struct
from typing import Any

from engines.cpu.jit.code import F64, I64, Value
from engines.cpu.jit.native import Record, compiled, integers, record_reader
from engines.ops.problem import MAX_BATCH_RUNS, Stack, Window
from engines.ops.quantized import PANEL_COLUMNS
from engines.ops.scalars import Scalars

# What each launch writes. Addresses that it does not give are 0.
_WINDOW = "first_batch first_row first_column batches rows columns first_k_block stop_k_block"
_ARGUMENTS = integers(
    _WINDOW,
    "a b c bias a_zero_point b_zero_point multiplier shift a_scale b_scale",
    "only skip live scalars out",
    "sums",  # Where they wait between slices.
    "packed",  # Where B is to be packed on the way.
    "padding",  # A section of what lies outside a convolution's image.
    "first_index packing_ticks",
)
ARGUMENT_BYTES = 8 * len(_ARGUMENTS)
_ARGUMENTS_OF_WINDOW = struct.Struct(f"8q{ARGUMENT_BYTES - 64}x")


def batch_run_fields(*operands: str) -> list[tuple[str, Any]]:
    """For each run: inner, length, and stride."""
    return [(f"{name}_runs", ctypes.c_int64 * (3 * MAX_BATCH_RUNS)) for name in operands]


class Work(Record):
    """Strides are in bytes, and 0 along a broadcast axis. A routine that is not needed is 0."""

    _fields_ = (
        _ARGUMENTS
        + integers(
            "claims scratch own_scratch own_stride",  # Set by the launcher.
            "body threads shared_bytes worker_bytes task_batches task_rows task_columns",
            "m n k sum_size out_size out_row_stride is_flipped k_block k_blocks slice_blocks",
            *(f"{x}_bytes {x}_row_stride {x}_column_stride" for x in "abc"),
            "splits split_stride",  # Of split-K. The stride is that of a row of sums.
            "top_k",  # Then `out` is a ranking, whose rows have no columns.
            "tile epilogue offer add_splits reduce_splits",  # Routines.
        )
        + batch_run_fields(*"abc")
    )

    def arguments(self, window: Window, slice_index: int) -> bytes:
        """The first ARGUMENT_BYTES for a launch, but for its addresses."""
        batches, rows, columns = window
        if self.is_flipped:
            rows, columns = columns, rows
        first = slice_index * self.slice_blocks
        return _ARGUMENTS_OF_WINDOW.pack(
            batches.start, rows.start, columns.start, len(batches), len(rows), len(columns),
            first, min(first + self.slice_blocks, self.k_blocks),
        )  # fmt: skip

    def describe(self, name: str, stack: Stack) -> None:
        """Fill in the strides of operand `name`, by its logical rows and columns."""
        setattr(self, f"{name}_bytes", nbytes := stack.nbytes)
        if stack.quantize:  # Only the first column of a panel has an address.
            self.b_column_stride = stack.quantize.panel_bytes(stack.rows) // PANEL_COLUMNS
            return
        matrix_bytes = nbytes // stack.matrices
        size = matrix_bytes // (stack.rows * stack.columns)
        strides = [stack.columns * size * (stack.rows > 1), size * (stack.columns > 1)]
        row, column = reversed(strides) if stack.transposed else strides
        setattr(self, f"{name}_row_stride", row)
        setattr(self, f"{name}_column_stride", column)
        if runs := [
            x for inner, length, step in stack.runs for x in (inner, length, step * matrix_bytes)
        ]:
            getattr(self, f"{name}_runs")[: len(runs)] = runs


work_at = record_reader(Work)


def field(work: Value, name: str, kind: type[Work] = Work) -> Value:
    """Read a field from inside a routine."""
    return work.code.load(I64, work, getattr(kind, name).offset)


def scalar(work: Value, name: str) -> Value:
    """Likewise one of the `Scalars`, as float64."""
    return work.code.load(F64, field(work, "scalars"), 8 * Scalars._fields.index(name))


def end_of(work: Value, operand: str) -> Value:
    """The address after A or B, beyond which nothing should be prefetched."""
    return field(work, operand) + field(work, f"{operand}_bytes")


@compiled
def batch_offset(runs: Any, batch: int) -> int:
    offset = 0
    for run in range(0, 3 * MAX_BATCH_RUNS, 3):
        if runs[run]:  # Mostly no division is needed, and one costs as much as a tiny product.
            step = batch if runs[run] == 1 else batch // runs[run]
            offset += (step if step < runs[run + 1] else step % runs[run + 1]) * runs[run + 2]
    return offset


@compiled
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@compiled
def task_count(work: Any) -> int:
    tasks = ceil_div(work.rows, work.task_rows) * ceil_div(work.columns, work.task_columns)
    return tasks * ceil_div(work.batches, work.task_batches)


@compiled
def task_box(work: Any, task: int) -> tuple[int, int, int, int, int, int]:
    """First batch, row and column of a task, each with its count. Rows change fastest."""
    rest, row = divmod(task, ceil_div(work.rows, work.task_rows))
    batch, column = divmod(rest, ceil_div(work.columns, work.task_columns))
    batch, row, column = batch * work.task_batches, row * work.task_rows, column * work.task_columns
    return (
        work.first_batch + batch, min(work.task_batches, work.batches - batch),
        work.first_row + row, min(work.task_rows, work.rows - row),
        work.first_column + column, min(work.task_columns, work.columns - column),
    )  # fmt: skip


@compiled
def out_address(work: Any, batch: int, row: int, column: int) -> int:
    return int(work.out + (batch * work.m + row) * work.out_row_stride + column * work.out_size)


@compiled
def own_scratch(work: Any, worker: int) -> int:
    return int(work.own_scratch + worker * work.own_stride)
