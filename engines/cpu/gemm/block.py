"""A block of B, which is KC × NC: how it is packed, and how a box of sums is set up to meet it.

It lies as panels of [step][panel_columns] words. Each ends with one more row, for its column sums.
"""

from ctypes import sizeof
from typing import Any

from engines.cpu.jit.native import Record, call, clear, compiled, integers, record_reader, write
from engines.cpu.machine import ISA
from engines.cpu.microkernels.contract import (
    HINTS_AT,
    RECORDS_BYTES,
    HintsRecord,
    OperandsRecord,
    run_tile,
)
from engines.cpu.output.long_sums import TOTAL_WIDENING, carry_box
from engines.cpu.output.split_k import split_sums
from engines.cpu.work import batch_offset, ceil_div, out_address

SUMS_ROW_BYTES = ISA.tile_vectors * ISA.vector_bytes


class Block(Record):
    """What `multiply_block` tells a block loop, beside the operands of its tiles."""

    _fields_ = integers(
        "a b next_b sums",  # A's matrix, this block, the one to fetch or 0, and the box's sums.
        "batch row rows column columns",  # The box.
        "k_index section sections first k",  # See `k_range`.
        "is_final",  # Whether the sums are complete after this block.
        "sums_wait",  # Whether each has a place of its own, or finished ones make room.
        "unfinished",  # Columns of the strip whose sums the epilogue has yet to see.
    )


# A worker's scratch begins with a strip's row sums. Then come its tails and their addresses, the
# records of the block, of its tile and of one beside that, and the table of A's rows.
TAILS_AT, TAIL_TABLE_AT, BLOCK_AT = 128, 192, 256
TILE_AT, SIDE_TILE_AT, TABLE_AT = (BLOCK_AT + sizeof(Block) + i * RECORDS_BYTES for i in range(3))
block_at, tile_at = record_reader(Block, BLOCK_AT), record_reader(OperandsRecord, TILE_AT)
hints_at = record_reader(HintsRecord, TILE_AT + HINTS_AT)
side_tile_at = record_reader(OperandsRecord, SIDE_TILE_AT)
_side_hints_at = record_reader(HintsRecord, SIDE_TILE_AT + HINTS_AT)

Panels = tuple[int, int, int]  # The tile's `b`, `panel_stride` and `b_step`.
Box = tuple[int, int, int, int]  # The first row and column, each with its count.


@compiled
def k_range(work: Any, k_index: int) -> tuple[int, int, int, int]:
    """First section and first element of a block of K, each with its count.

    A block is a part of one section, or several whole ones.
    """
    if work.k_block < work.k:
        section, part = divmod(k_index, ceil_div(work.k, work.k_block))
        return section, 1, part * work.k_block, min(work.k_block, work.k - part * work.k_block)
    section = k_index * work.section_block
    return section, min(work.section_block, work.sections - section), 0, work.k


@compiled
def blocks_of(work: Any, split: int) -> tuple[int, int]:
    """The first block of K in this slice's split, and its stop."""
    first = work.first_k_block + split * work.split_blocks
    return first, min(first + work.split_blocks, work.stop_k_block)


@compiled
def set_side_tile(own: int, table: int, rows: int, b: int, columns: int, sums: int) -> None:
    """To one step, with nothing to fetch. The caller may add to its operands."""
    clear(own + SIDE_TILE_AT, RECORDS_BYTES)
    _side_hints_at(own).next_b = b
    tile = side_tile_at(own)
    tile.a_table, tile.rows, tile.b, tile.columns, tile.sums = table, rows, b, columns, sums
    tile.sections = tile.steps = 1


@compiled
def pack_block(
    work: Any, own: int, b: int, k_index: int, column: int, columns: int, target: int,
    panel_stride: int,
) -> None:  # fmt: skip
    section, sections, first, k = k_range(work, k_index)
    if work.b_quantized:
        call(work.pack_b, b, work.b_column_stride, column, columns, first, k, target, panel_stride)
        return
    steps, table = ceil_div(k, work.depth), own + TABLE_AT
    row_bytes, end = work.panel_columns * work.b_word_bytes, work.b + work.b_bytes
    for each in range(sections):
        source = b + ((section + each) * work.k + first) * work.b_row_stride
        source += column * work.b_column_stride
        packed = target + each * steps * row_bytes
        if not work.b_along:
            call(work.pack_b, source, work.b_row_stride, columns, k, packed, panel_stride, end)
            continue
        for group in range(0, columns, work.b_group):
            count = min(work.b_group, columns - group)
            for line in range(count):
                write(table + 8 * line, source + (group + line) * work.b_column_stride)
            panel, within = divmod(group, work.panel_columns)
            place = packed + panel * panel_stride + within * work.b_word_bytes
            # Hardware prefetchers find short lines too late, so the next group is asked for.
            ahead = work.b_group * work.b_column_stride
            is_within = source + group * work.b_column_stride + 2 * ahead <= end
            call(work.pack_b, table, count, k, place, ahead * is_within * work.b_prepared)

    steps *= sections
    for index in range(ceil_div(columns, work.panel_columns)):
        panel, padding = target + index * panel_stride, -steps & work.step_unit - 1
        if padding:
            clear(panel + steps * row_bytes, padding * row_bytes)
        if work.needs_column_sums:  # They are the product of a row of ones with the panel.
            write(table, work.a_ones)
            count = min(work.panel_columns, columns - index * work.panel_columns)
            sums = panel + work.panel_bytes - SUMS_ROW_BYTES
            set_side_tile(own, table, 1, panel, count, sums)
            side_tile_at(own).steps = steps
            run_tile(work, own + SIDE_TILE_AT)


@compiled
def _within_block(work: Any, column: int) -> int:
    """In bytes of sums. Where B is read in place, a task's last panel may be a box of its own."""
    return int((column - work.first_column) % work.task_columns * work.b_in_place * work.sum_size)


@compiled
def _sums_of_box(
    work: Any, own: int, batch: int, split: int, row: int, column: int
) -> tuple[int, int]:
    """Their address and stride. Between slices they must wait in memory of the job's own."""
    if work.reduce_splits:
        return split_sums(work, split, row, column), work.split_stride
    if work.sums_in_out:
        return out_address(work, batch, row, column), work.out_row_stride
    if not work.sums:
        return own + work.sums_at + _within_block(work, column), work.block_columns * work.sum_size
    line = (batch - work.first_batch) * work.rows + row - work.first_row
    stride = work.columns * work.sum_size
    return work.sums + line * stride + (column - work.first_column) * work.sum_size, stride


@compiled
def multiply_block(
    address: int, work: Any, own: int, b: Panels, next_b: int, batch: int, split: int, k_index: int,
    box: Box,
) -> None:  # fmt: skip
    """Add the block's terms to a box of sums, and after the last block of K, finish the box."""
    block, tile = block_at(own), tile_at(own)
    block.a, block.batch, block.k_index = work.a + batch_offset(work.a_runs, batch), batch, k_index
    (block.b, tile.panel_stride, tile.b_step), block.next_b = b, next_b
    block.row, block.rows, block.column, block.columns = box
    block.section, block.sections, block.first, block.k = k_range(work, k_index)
    block.sums, tile.sums_stride = _sums_of_box(work, own, batch, split, block.row, block.column)
    block.sums_wait = work.sums_in_out | (work.k_blocks > 1) | (work.tile_panels > 1)
    block.is_final = (
        (work.epilogue > 0) & (k_index == work.k_blocks - 1) & (work.reduce_splits == 0)
    )

    tile.a_table, tile.a_step, tile.sections = own + TABLE_AT, work.a_step, block.sections
    tile.steps = block.k // work.depth if work.has_tails else ceil_div(block.k, work.depth)
    if work.pack_a:
        tile.sections, tile.steps = 1, block.sections * tile.steps
    first, stop = blocks_of(work, split)
    tile.accumulates = work.first_k_block + k_index - first
    if work.carry:
        totals = own + work.totals_at + _within_block(work, block.column) * TOTAL_WIDENING
        carry_box(
            work, totals, block.sums, tile.sums_stride, block.rows, block.columns, k_index - first,
            stop - first, tile.accumulates,
        )  # fmt: skip
    clear(own + TILE_AT + HINTS_AT, RECORDS_BYTES - HINTS_AT)
    call(work.block_loop, address, own)
