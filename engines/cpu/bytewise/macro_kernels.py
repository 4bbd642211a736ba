"""The loops of `bytewise`. Each is a body for the thread pool.

A task takes K in blocks so shallow that a strip's variants stay in L1 while all of its columns
pass. Its sums wait in scratch, as [strip][column][row], with one more column for those of A's rows.
An inline B is packed as words and then split into a slot, a block at a time.
"""

from typing import Any

from engines.cpu.bytewise.routines import (
    LANES,
    RECORD_BYTES,
    RECORDS_AT,
    STEP_BYTES,
    VECTOR_BYTES,
)
from engines.cpu.gemm.block import TABLE_AT, k_range, pack_block
from engines.cpu.gemm.macro_kernels import prepared_block
from engines.cpu.gemm.work import BlockedWork
from engines.cpu.jit.native import call, compiled, integers, record_reader
from engines.cpu.output.epilogue import run_epilogue
from engines.cpu.packing.patches import point_at_rows
from engines.cpu.threads.work_stealing import claim
from engines.cpu.work import (
    batch_offset,
    ceil_div,
    out_address,
    own_scratch,
    task_box,
    task_count,
)

Panels = tuple[int, int]  # The first one's address, and their stride.


class BytewiseWork(BlockedWork):
    _fields_ = integers(
        "words_at factors split_signs turn_sums",
        "row_offset",  # What packing takes from the sum of a row of A.
    )


_work_at = record_reader(BytewiseWork)


@compiled
def _records_of(work: Any, k_index: int) -> int:
    """Where a block begins in a prepared panel."""
    section, _, first, _ = k_range(work, k_index)
    step = section * ceil_div(work.k, work.depth) + first // work.depth
    return int(RECORDS_AT + step * RECORD_BYTES)


@compiled
def _split_block(
    work: Any, own: int, b: int, k_index: int, column: int, columns: int, panels: Panels, at: int
) -> None:
    steps, words = ceil_div(k_range(work, k_index)[3], work.depth), own + work.words_at
    pack_block(work, own, b, k_index, column, columns, words, steps * VECTOR_BYTES)
    for index in range(ceil_div(columns, LANES)):
        panel, source = panels[0] + index * panels[1], words + index * steps * VECTOR_BYTES
        call(work.split_signs, source, steps, panel, panel + at, k_index)


def prepare_all(address: int, worker: int) -> int:
    """Split the whole of B into `out`. Here a batch is one of B's own matrices."""
    work = _work_at(address)
    own, tasks = own_scratch(work, worker), task_count(work)
    while True:
        task = claim(work, worker, tasks)
        if task < 0:
            break
        matrix, _, _, _, column, columns = task_box(work, task)
        offset = matrix * work.sections * work.k * work.n
        panels = prepared_block(work, work.out, offset, 0, column)
        for k_index in range(work.k_blocks):
            at = _records_of(work, k_index)
            _split_block(work, own, work.b + offset, k_index, column, columns, panels, at)
    return 0


@compiled
def _sums_of_strip(work: Any, own: int, row: int) -> int:
    """Of the one that begins with that row of the task."""
    return int(own + work.sums_at + row * (work.task_columns + 1) * work.sum_size)


@compiled
def _multiply_strip(
    work: Any, own: int, a: int, k_index: int, row: int, rows: int, columns: int, records: Panels,
    is_last: bool, sums: int,
) -> None:  # fmt: skip
    """The block's last strip goes on to fetch the next block."""
    section, _, first, k = k_range(work, k_index)
    table, strip, vectors = own + TABLE_AT, own + work.strips_at, ceil_div(rows, LANES)
    steps, pitch = ceil_div(k, work.depth), work.strip_bytes // STEP_BYTES // vectors * STEP_BYTES
    point_at_rows(work, table, a, row, rows, (section, 1, first, k), 0)
    for index in range(vectors):
        count = min(LANES, rows - index * LANES)
        call(work.pack_a, table + 8 * index * LANES, count, k, strip + index * pitch, 0)
    ahead = records[0] + is_last * steps * RECORD_BYTES
    call(work.tile, vectors, strip, steps, *records, ahead, columns, work.factors, sums, k_index, 0)
    if work.needs_row_sums:
        ones, sums = work.b_ones, sums + work.task_columns * vectors * VECTOR_BYTES
        start = work.row_offset
        call(work.tile, vectors, strip, steps, ones, 0, ones, 1, work.factors, sums, k_index, start)


@compiled
def _finish_strip(
    address: int, work: Any, own: int, batch: int, row: int, rows: int, column: int, columns: int,
    panels: Panels, sums: int,
) -> None:  # fmt: skip
    column_stride = ceil_div(rows, LANES) * VECTOR_BYTES
    for first in range(row, row + rows, LANES):
        count, lanes = min(LANES, row + rows - first), sums + (first - row) * work.sum_size
        turned, stride = own + work.words_at, work.task_columns * work.sum_size
        if not work.epilogue:
            turned, stride = out_address(work, batch, first, column), work.out_row_stride
        call(work.turn_sums, lanes, column_stride, count, columns, *panels, turned, stride)
        for done in range(0, columns if work.subtract_zero_points else 0, LANES):
            call(
                work.subtract_zero_points, address, turned + done * work.sum_size, stride, first,
                column + done, count, min(LANES, columns - done),
                lanes + work.task_columns * column_stride, panels[0] + done // LANES * panels[1],
                work.sections * work.k,
            )  # fmt: skip
        if work.epilogue:
            run_epilogue(address, work, turned, stride, batch, first, column, count, columns)


def multiply_all(address: int, worker: int) -> int:
    work = _work_at(address)
    own, tasks = own_scratch(work, worker), task_count(work)
    while True:
        task = claim(work, worker, tasks)
        if task < 0:
            break
        batch, _, row, rows, column, columns = task_box(work, task)
        a, offset = work.a + batch_offset(work.a_runs, batch), batch_offset(work.b_runs, batch)
        panels = own + work.slot_at, work.panel_bytes
        if work.b_prepared:
            panels = prepared_block(work, work.b, offset, 0, column)
        for k_index in range(work.k_blocks):
            at = _records_of(work, k_index) if work.b_prepared else RECORDS_AT
            if not work.b_prepared:
                _split_block(work, own, work.b + offset, k_index, column, columns, panels, at)
            for done in range(0, rows, work.strip_rows):
                count, sums = min(work.strip_rows, rows - done), _sums_of_strip(work, own, done)
                records, is_last = (panels[0] + at, panels[1]), done + count == rows
                _multiply_strip(
                    work, own, a, k_index, row + done, count, columns, records, is_last, sums
                )
                if k_index == work.k_blocks - 1:
                    _finish_strip(
                        address, work, own, batch, row + done, count, column, columns, panels, sums
                    )
    return 0
