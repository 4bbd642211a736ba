"""The orders in which threads visit the blocks of B. Each is a body for the thread team.

An inline B is packed a block at a time into slots that are used again, so scratch does not grow
with B: one slot to a thread that works alone, or a ring of three that threads share. Many
threads may instead pack all of a window's columns first, and then treat them as a prepared B.
"""

from typing import Any

from engines.cpu.blocks import multiply_block, pack_block
from engines.cpu.native import atomic_add, call, compiled, ticks, wait_until_at_least
from engines.cpu.work import (
    COUNTER_BYTES,
    batch_offset,
    ceil_div,
    claim,
    own_scratch,
    task_box,
    task_count,
    work_at,
)

RING_SLOTS = 3
MAX_RING_CHUNKS = 120

# Counters, after the one that tasks are claimed from.
PACKED = COUNTER_BYTES  # For each slot, the panels ever packed into it.
RELEASED = PACKED + RING_SLOTS * COUNTER_BYTES  # For each slot, the chunks that are done with it.
PROGRESS = RELEASED + RING_SLOTS * COUNTER_BYTES  # For each chunk of rows, the blocks it has met.
PACKING = RELEASED  # Without a ring: the next part of the window to pack.
RING_AT = PROGRESS + MAX_RING_CHUNKS * 8 + 64


@compiled
def _switch(work: Any, on: int) -> int:
    if work.switch_amx:
        call(work.switch_amx, on)
    return 0


@compiled
def _prepared_block(
    work: Any, prepared: int, b_offset: int, k_index: int, column: int
) -> tuple[int, int]:
    """A prepared B is [matrix][panel][block of K]. Return a block's address and panel stride."""
    matrix = b_offset // (work.sections * work.k * work.n * work.b_size)
    panel = matrix * ceil_div(work.n, work.panel_columns) + column // work.panel_columns
    address = prepared + (panel * work.k_blocks + k_index) * work.panel_bytes
    return address, work.k_blocks * work.panel_bytes


def prepare_all(address: int, worker: int) -> int:
    """Pack the whole of B into `out`. Here a batch is one of B's own matrices."""
    work = work_at(address)
    _switch(work, 1)
    own, tasks = own_scratch(work, worker), task_count(work)
    while True:
        task = claim(work)
        if task >= tasks:
            break
        first_batch, batches, _, _, column, columns = task_box(work, task)
        for matrix in range(first_batch, first_batch + batches):
            offset = matrix * work.sections * work.k * work.n * work.b_size
            for k_index in range(work.k_blocks):
                block, stride = _prepared_block(work, work.out, offset, k_index, column)
                pack_block(work, own, work.b + offset, k_index, column, columns, block, stride)
    return _switch(work, 0)


def walk_alone(address: int, worker: int) -> int:
    """Each task is a box of the output over all of K, and threads share nothing."""
    work = work_at(address)
    _switch(work, 1)
    own, tasks = own_scratch(work, worker), task_count(work)
    in_slot = (-1, -1, -1)
    while True:
        task = claim(work)
        if task >= tasks:
            break
        first_batch, batches, row, rows, column, columns = task_box(work, task)
        for batch in range(first_batch, first_batch + batches):
            offset, slot = batch_offset(work.b_runs, batch), own + work.slot_at
            for k_index in range(work.k_blocks):
                if in_slot != (offset, k_index, column):
                    in_slot, started = (offset, k_index, column), ticks() if worker == 0 else 0
                    b = work.b + offset
                    pack_block(work, own, b, k_index, column, columns, slot, work.panel_bytes)
                    if worker == 0:
                        work.packing_ticks += ticks() - started
                multiply_block(
                    address, work, own, slot, 0, work.panel_bytes, own + work.sums_at,
                    batch, k_index, row, rows, column, columns,
                )  # fmt: skip
    return _switch(work, 0)


@compiled
def _pack_window(work: Any, own: int) -> int:
    """Pack with the other threads. Return where the whole of a prepared B would begin."""
    offset, parts = (
        batch_offset(work.b_runs, work.first_batch),
        ceil_div(work.columns, work.pack_columns),
    )
    prepared = work.scratch + RING_AT - _prepared_block(work, 0, offset, 0, work.first_column)[0]
    while True:
        task = atomic_add(work.scratch + PACKING, 1)
        if task >= parts * work.k_blocks:
            break
        k_index, part = divmod(task, parts)
        column = work.first_column + part * work.pack_columns
        columns = min(work.pack_columns, work.columns - part * work.pack_columns)
        block, stride = _prepared_block(work, prepared, offset, k_index, column)
        pack_block(work, own, work.b + offset, k_index, column, columns, block, stride)
        atomic_add(work.scratch + PACKED, 1)
    wait_until_at_least(work.scratch + PACKED, parts * work.k_blocks)
    return int(prepared)


def walk_prepared(address: int, worker: int) -> int:
    """A task is several blocks wide, so that each block can be fetched during the one before."""
    work = work_at(address)
    _switch(work, 1)
    own, tasks = own_scratch(work, worker), task_count(work)
    prepared, started = work.b, ticks()
    if work.pack_columns:
        prepared = _pack_window(work, own)
        if worker == 0:
            work.packing_ticks = ticks() - started
    while True:
        task = claim(work)
        if task >= tasks:
            break
        first_batch, batches, row, rows, first_column, columns = task_box(work, task)
        stop = first_column + columns
        for batch in range(first_batch, first_batch + batches):
            offset = batch_offset(work.b_runs, batch)
            for column in range(first_column, stop, work.block_columns):
                beside = column + work.block_columns
                for k_index in range(work.k_blocks):
                    block, stride = _prepared_block(work, prepared, offset, k_index, column)
                    after = block + work.panel_bytes
                    if k_index == work.k_blocks - 1:
                        after = _prepared_block(work, prepared, offset, 0, beside)[0] * (
                            beside < stop
                        )
                    multiply_block(
                        address, work, own, block, after, stride, own + work.sums_at,
                        batch, k_index, row, rows, column, min(beside, stop) - column,
                    )  # fmt: skip
    return _switch(work, 0)


def walk_ring(address: int, worker: int) -> int:
    """Threads share each block, which is packed once, while the one before is being multiplied.

    Round i is the panels of block i to pack, then the chunks of rows to multiply by block i − 1.
    Tasks are claimed in that order and wait only for earlier ones, so no set of threads deadlocks.
    """
    work = work_at(address)
    _switch(work, 1)
    own, counters = own_scratch(work, worker), work.scratch
    panels, chunks = work.task_columns // work.panel_columns, ceil_div(work.rows, work.task_rows)
    column_blocks = ceil_div(work.columns, work.task_columns)
    blocks = work.batches * column_blocks * work.k_blocks
    ring = work.scratch + RING_AT
    partial_sums = ring + RING_SLOTS * work.slot_bytes

    while True:
        task = claim(work)
        if task >= (blocks + 1) * (panels + chunks):
            break
        index, part = divmod(task, panels + chunks)
        index -= part >= panels
        if not 0 <= index < blocks:
            continue
        lap, slot = divmod(index, RING_SLOTS)
        block, counter = ring + slot * work.slot_bytes, counters + slot * COUNTER_BYTES
        rest, k_index = divmod(index, work.k_blocks)
        batch, within = divmod(rest, column_blocks)
        batch, column = work.first_batch + batch, work.first_column + within * work.task_columns
        columns = min(work.task_columns, work.first_column + work.columns - column)

        if part < panels:
            wait_until_at_least(counter + RELEASED, lap * chunks)
            started, skipped = ticks(), part * work.panel_columns
            if skipped < columns:
                b = work.b + batch_offset(work.b_runs, batch)
                count, panel = (
                    min(work.panel_columns, columns - skipped),
                    block + part * work.panel_bytes,
                )
                pack_block(work, own, b, k_index, column + skipped, count, panel, work.panel_bytes)
            if worker == 0:
                work.packing_ticks += ticks() - started
            atomic_add(counter + PACKED, 1)
        else:
            chunk = part - panels
            row, progress = chunk * work.task_rows, counters + PROGRESS + 8 * chunk
            wait_until_at_least(counter + PACKED, (lap + 1) * panels)
            wait_until_at_least(progress, index)
            multiply_block(
                address, work, own, block, 0, work.panel_bytes,
                partial_sums + row * work.task_columns * work.sum_size, batch, k_index,
                work.first_row + row, min(work.task_rows, work.rows - row), column, columns,
            )  # fmt: skip
            atomic_add(progress, 1)
            atomic_add(counter + RELEASED, 1)
    return _switch(work, 0)
