"""The orders in which threads visit the blocks of B. Each is a body for the thread pool.

An inline B is packed a block at a time into each thread's own slot, so scratch does not grow with
B, unless it is read in place. Many threads may instead pack a window's part together, and then
treat it as a prepared B.
"""

from typing import Any

from engines.cpu.gemm.block import blocks_of, k_range, multiply_block, pack_block
from engines.cpu.gemm.work import blocked_at
from engines.cpu.jit.native import atomic_add, call, compiled, ticks, wait_until_at_least
from engines.cpu.output.split_k import count_split_task, reduce_splits
from engines.cpu.threads.work_stealing import COUNTER_BYTES, SHARED_AT, claim, claim_grain, run_of
from engines.cpu.work import batch_offset, ceil_div, own_scratch, task_box, task_count

# The shared scratch's counters: parts of B that are claimed, and that are packed.
PACKING, PACKED = 0, COUNTER_BYTES


@compiled
def _leave(work: Any) -> int:
    if work.release_amx:
        call(work.release_amx)
    return 0


@compiled
def prepared_block(
    work: Any, prepared: int, b_offset: int, k_index: int, column: int
) -> tuple[int, int]:
    """A prepared B is [matrix][panel][block of K]. Return a block's address and panel stride."""
    matrix = b_offset // (work.sections * work.k * work.n * work.b_size)
    panel = matrix * ceil_div(work.n, work.panel_columns) + column // work.panel_columns
    address = prepared + (panel * work.packed_blocks + k_index) * work.panel_bytes
    return address, work.packed_blocks * work.panel_bytes


def prepare_all(address: int, worker: int) -> int:
    """Pack the whole of B into `out`. Here a batch is one of B's own matrices."""
    work = blocked_at(address)
    own, tasks = own_scratch(work, worker), task_count(work)
    while True:
        task = claim(work, worker, tasks)
        if task < 0:
            break
        first_batch, batches, _, _, column, columns = task_box(work, task)
        for matrix in range(first_batch, first_batch + batches):
            offset = matrix * work.sections * work.k * work.n * work.b_size
            for k_index in range(work.first_k_block, work.stop_k_block):
                block, stride = prepared_block(work, work.out, offset, k_index, column)
                pack_block(work, own, work.b + offset, k_index, column, columns, block, stride)
    return _leave(work)


@compiled
def _corner(work: Any, offset: int, k_index: int, column: int) -> int:
    """Where a block begins in B."""
    section, _, first, _ = k_range(work, k_index)
    row = section * work.k + first
    return int(work.b + offset + row * work.b_row_stride + column * work.b_column_stride)


def over_own_blocks(address: int, worker: int) -> int:
    """Each task is a box of the output over a split of K, and threads share no block."""
    work = blocked_at(address)
    own, boxes = own_scratch(work, worker), task_count(work)
    slot, in_slot, tasks = own + work.slot_at, (-1, -1, -1), work.splits * boxes
    own_first, own_stop = run_of(work, worker, tasks)
    row_bytes = work.panel_columns * work.b_word_bytes
    copy = slot, work.panel_bytes, row_bytes
    packing, spared = 0, 0  # Ticks for a block, and the tasks that would be done in that time.
    while True:
        task, begun = claim(work, worker, tasks, spared), ticks()
        if task < 0:
            break
        split, box = divmod(task, boxes)
        first_batch, batches, row, rows, column, columns = task_box(work, box)
        first_block, stop_block = blocks_of(work, split)
        in_place = columns // work.panel_columns * work.panel_columns * work.b_in_place
        beside, packed = column + in_place, columns - in_place
        for batch in range(first_batch, first_batch + batches):
            offset = batch_offset(work.b_runs, batch)
            for k_index in range(first_block, stop_block):
                if packed and in_slot != (offset, k_index, column):
                    in_slot, started = (offset, k_index, column), ticks()
                    b = work.b + offset
                    pack_block(work, own, b, k_index, beside, packed, slot, work.panel_bytes)
                    packing = ticks() - started
                    if worker == 0:
                        work.packing_ticks += packing
                if in_place:
                    lying = _corner(work, offset, k_index, column), row_bytes, work.b_row_stride
                    left = row, rows, column, in_place
                    multiply_block(address, work, own, lying, 0, batch, split, k_index, left)
                if packed:
                    right = row, rows, beside, packed
                    multiply_block(address, work, own, copy, 0, batch, split, k_index, right)
        # To help another, a thread must pack its block. Near its end, that only delays both.
        spared = packing // max(ticks() - begun, 1) if own_first <= task < own_stop else 0
        count_split_task(work)
    reduce_splits(address, work, tasks)
    return _leave(work)


@compiled
def _pack_window(work: Any, own: int) -> int:
    """Pack with the other threads. Return where the whole of a prepared B would begin."""
    offset = batch_offset(work.b_runs, work.first_batch)
    parts = ceil_div(work.columns, work.pack_columns)
    skipped, _ = prepared_block(work, 0, offset, work.first_k_block, work.first_column)
    prepared = work.scratch + SHARED_AT - skipped
    tasks = parts * (work.stop_k_block - work.first_k_block)
    while True:
        task = atomic_add(work.scratch + PACKING, 1)
        if task >= tasks:
            break
        k_index, part = work.first_k_block + task // parts, task % parts
        column = work.first_column + part * work.pack_columns
        columns = min(work.pack_columns, work.columns - part * work.pack_columns)
        block, stride = prepared_block(work, prepared, offset, k_index, column)
        pack_block(work, own, work.b + offset, k_index, column, columns, block, stride)
        atomic_add(work.scratch + PACKED, 1)  # Releases the block to all that wait below.
    wait_until_at_least(work.scratch + PACKED, tasks)
    return int(prepared)


@compiled
def _opening(work: Any, prepared: int, task: int, boxes: int) -> int:
    """The first block of a task."""
    split, box = divmod(task, boxes)
    batch, _, _, _, column, _ = task_box(work, box)
    offset = batch_offset(work.b_runs, batch)
    return prepared_block(work, prepared, offset, blocks_of(work, split)[0], column)[0]


def over_prepared_blocks(address: int, worker: int) -> int:
    """Each block is fetched during the one before, which may be the last of another task.

    Given `packed`, it fills that from B as it goes, and meets each block while it is in L2.
    """
    work = blocked_at(address)
    own, boxes = own_scratch(work, worker), task_count(work)
    prepared, tasks = work.packed or work.b, work.splits * boxes
    if work.pack_columns:
        started = ticks()
        prepared = _pack_window(work, own)
        if worker == 0:
            work.packing_ticks = ticks() - started
    own_first, own_stop = run_of(work, worker, tasks)
    while True:
        task, count = claim_grain(work, worker, tasks, work.task_grain, 0)
        if task < 0:
            break
        split, box = divmod(task, boxes)
        first_batch, batches, row, rows, first_column, _ = task_box(work, box)
        stop = min(first_column + count * work.task_columns, work.first_column + work.columns)
        first_block, stop_block = blocks_of(work, split)
        for batch in range(first_batch, first_batch + batches):
            offset = batch_offset(work.b_runs, batch)
            for column in range(first_column, stop, work.block_columns):
                beside = column + work.block_columns
                columns = min(beside, stop) - column
                for k_index in range(first_block, stop_block):
                    block, stride = prepared_block(work, prepared, offset, k_index, column)
                    after = 0
                    if work.packed:
                        pack_block(work, own, work.b, k_index, column, columns, block, stride)
                    elif k_index + 1 < stop_block:
                        after = block + work.panel_bytes
                    elif beside < stop:
                        after, _ = prepared_block(work, prepared, offset, first_block, beside)
                    elif own_first <= task < own_stop - count and batches == 1:
                        after = _opening(work, prepared, task + count, boxes)
                    b, part = (block, stride, 0), (row, rows, column, columns)
                    multiply_block(address, work, own, b, after, batch, split, k_index, part)
        count_split_task(work)
    reduce_splits(address, work, tasks)
    return _leave(work)
