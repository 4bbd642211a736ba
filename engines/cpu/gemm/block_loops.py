"""The loops over the tiles of one block, one for each regime. `multiply_block` sets them up.

A *strip* is the MR rows of A that meet every panel of the block in turn, so the block stays in L2
while the strips pass. Sums are finished a few panels at a time, while they are still in L1.

A row of A that is read in place may end within a word. That *tail* is copied, padded with zeros,
and multiplied in a step of its own.
"""

from typing import Any

from engines.cpu.gemm.block import (
    SIDE_TILE_AT,
    SUMS_ROW_BYTES,
    TAIL_TABLE_AT,
    TAILS_AT,
    TILE_AT,
    block_at,
    hints_at,
    set_side_tile,
    side_tile_at,
    tile_at,
)
from engines.cpu.gemm.work import blocked_at
from engines.cpu.jit.native import call, compiled, read, write
from engines.cpu.machine import TILE_ROWS
from engines.cpu.microkernels.amx import ROW_BYTES
from engines.cpu.microkernels.contract import FEW_ROWS, run_tile
from engines.cpu.output.epilogue import run_epilogue
from engines.cpu.packing.patches import point_at_rows
from engines.cpu.work import ceil_div

TAIL_READ_BYTES = 8  # A tail is cut from the last of its row.
PANELS_WORTH_ALIGNING = 4  # Rows that straddle cache lines cost the matrix unit a third.


def many_rows(address: int, own: int) -> int:
    """Each strip fetches its share of the next block, and each tile some rows of the next strip."""
    work, block, tile, hints = blocked_at(address), block_at(own), tile_at(own), hints_at(own)
    strips, height = ceil_div(block.rows, TILE_ROWS), TILE_ROWS
    if work.b_streams > 1 and not work.pack_a:  # A short last strip would wait on its few sums.
        height = ceil_div(block.rows, strips)
    panels, b_share = ceil_div(block.columns, work.panel_columns), _share_next_b(work, own, strips)
    # Asked for all at once, the next strip's rows would take L1's fill buffers from B.
    a_share = FEW_ROWS if panels * FEW_ROWS >= height else height
    hints.b_end = work.b + work.b_bytes
    for strip in range(strips):
        row = block.row + strip * height
        _open_strip(work, own, row, height)
        _ready_strip(work, own, strip, row)
        a_left = (work.a + work.a_bytes - block.a - row * work.a_row_stride) * work.fetches_a
        ahead = block.next_b - block.b + strip * b_share if block.next_b else 0
        for index in range(panels):
            next_a = (height + index * a_share) * work.a_row_stride
            hints.next_a_rows = a_share if next_a < a_left and index * a_share < height else 0
            hints.next_a = min(next_a, a_left - a_share * work.a_row_stride)
            hints.next_b = tile.b + ahead
            tile.columns = min(work.panel_columns, block.columns - index * work.panel_columns)
            run_tile(work, own + TILE_AT)
            _close_panel(address, work, own, row, index * work.panel_columns)
    return 0


def few_rows(address: int, own: int) -> int:
    """One strip, whose tile takes a group of a prepared B's panels and fetches the next group."""
    work, block, tile, hints = blocked_at(address), block_at(own), tile_at(own), hints_at(own)
    _open_strip(work, own, block.row, TILE_ROWS)
    _ready_strip(work, own, 0, block.row)
    width, stride = work.tile_panels * work.panel_columns, tile.panel_stride
    last = block.b + ceil_div(work.n - block.column, work.panel_columns) * stride
    last -= (block.k_index + 1) * work.panel_bytes  # Of B's last panel. Nothing lies beyond it.
    for first in range(0, block.columns, width):
        tile.columns = min(width, block.columns - first)
        after = tile.b + work.tile_panels * stride
        if first + width >= block.columns:
            after = block.next_b or tile.b
        hints.next_b = min(after, last - (tile.columns - 1) // work.panel_columns * stride)
        run_tile(work, own + TILE_AT)
        for within in range(first, first + tile.columns, work.panel_columns):
            _close_panel(address, work, own, block.row, within)
    return 0


def matrix_unit(address: int, own: int) -> int:
    """Each strip fetches its share of the next block. Fetching A gains nothing here."""
    work, block, tile, hints = blocked_at(address), block_at(own), tile_at(own), hints_at(own)
    strips = ceil_div(block.rows, work.strip_rows)
    b_share = _share_next_b(work, own, strips)
    for strip in range(strips):
        row = block.row + strip * work.strip_rows
        _open_strip(work, own, row, work.strip_rows)
        _align_strip(work, own)
        if work.needs_row_sums:
            _sum_rows(work, own)
        ahead = block.next_b - block.b + strip * b_share if block.next_b else 0
        for within in range(0, block.columns, work.panel_columns):
            hints.next_b = tile.b + ahead
            tile.columns = min(work.panel_columns, block.columns - within)
            run_tile(work, own + TILE_AT)
            _close_panel(address, work, own, row, within)
    return 0


@compiled
def _share_next_b(work: Any, own: int, strips: int) -> int:
    """Set the pace at which tiles fetch the next block. Return a strip's bytes of each run."""
    tile, hints = tile_at(own), hints_at(own)
    if block_at(own).next_b:
        row_bytes = work.panel_columns * work.b_word_bytes
        hints.next_b_step = ceil_div(row_bytes, strips * work.b_streams)
    share = hints.next_b_step * tile.sections * tile.steps
    hints.next_b_gap = strips * share * (work.b_streams > 1)
    return int(share)


@compiled
def _open_strip(work: Any, own: int, row: int, height: int) -> None:
    """Point the tile at those rows of A, at the first panel, and at their sums."""
    block, tile = block_at(own), tile_at(own)
    tile.rows, tile.b, block.unfinished = min(height, block.row + block.rows - row), block.b, 0
    tile.sums = block.sums + (row - block.row) * tile.sums_stride * block.sums_wait
    terms = block.section, block.sections, block.first, block.k
    point_at_rows(work, tile.a_table, block.a, row, tile.rows, terms, own + work.margins_at)


@compiled
def _ready_strip(work: Any, own: int, strip: int, row: int) -> None:
    """For vector tiles: pack its rows or copy their tails, and sum them for B's zero point."""
    block, tile = block_at(own), tile_at(own)
    if work.pack_a:
        _pack_strip(work, own, strip, row)
    tail_bits = 8 * work.a_size * (block.k - tile.steps * work.depth) * work.has_tails
    for i in range(tile.rows if tail_bits else 0):
        last = read(read(tile.a_table + 8 * i) + block.k * work.a_size - TAIL_READ_BYTES)
        write(own + TAILS_AT + 8 * i, last >> 64 - tail_bits & (1 << tail_bits) - 1)
        write(own + TAIL_TABLE_AT + 8 * i, own + TAILS_AT + 8 * i)
    if work.needs_row_sums:
        _sum_rows(work, own)
        if tail_bits:
            _add_tails(work, own, work.b_ones, 1, own, work.sum_size)


@compiled
def _pack_strip(work: Any, own: int, strip: int, row: int) -> None:
    """Copy the strip's rows, and point the table at the copy."""
    block, tile = block_at(own), tile_at(own)
    place, k = strip % work.strips_per_pack, block.k
    packed = own + work.strips_at + place * work.strip_bytes
    stride = work.strip_bytes // TILE_ROWS if work.a_step == work.word_bytes else work.word_bytes
    if work.a_along:
        section_bytes = ceil_div(k, work.depth) * work.a_step
        for each in range(block.sections):
            entry = tile.a_table + each * TILE_ROWS * 8
            call(work.pack_a, entry, tile.rows, k, packed + each * section_bytes, stride)
    elif place == 0:  # Several strips at once, so that whole cache lines of A are used.
        source = block.a + row * work.a_row_stride + block.first * work.a_column_stride
        rows = min(work.strips_per_pack * TILE_ROWS, block.row + block.rows - row)
        end = work.a + work.a_bytes
        call(work.pack_a, source, work.a_column_stride, rows, k, packed, work.strip_bytes, end)
    for i in range(TILE_ROWS):
        write(tile.a_table + 8 * i, packed + i * stride)


@compiled
def _align_strip(work: Any, own: int) -> None:
    """Like `_pack_strip` for the matrix unit, if the rows need it."""
    block, tile = block_at(own), tile_at(own)
    is_brief = ceil_div(block.columns, work.panel_columns) < PANELS_WORTH_ALIGNING
    tile.a_stride, packed = work.a_row_stride, own + work.strips_at
    if work.a_in_place and (read(tile.a_table) % ROW_BYTES == 0 or is_brief):
        return
    for each in range(block.sections):
        entry = tile.a_table + each * work.strip_rows * 8
        call(work.pack_a, entry, tile.rows, block.k, packed, each * ceil_div(block.k, work.depth))
    write(tile.a_table, packed)
    tile.a_stride = ROW_BYTES


@compiled
def _sum_rows(work: Any, own: int) -> None:
    """They are the product of the strip with a column of ones."""
    tile, side = tile_at(own), side_tile_at(own)
    set_side_tile(own, tile.a_table, tile.rows, work.b_ones, 1, own)
    side.sections, side.steps, side.sums_stride = tile.sections, tile.steps, work.sum_size
    side.a_step, side.a_stride = tile.a_step, tile.a_stride
    run_tile(work, own + SIDE_TILE_AT)


@compiled
def _add_tails(work: Any, own: int, b: int, columns: int, sums: int, stride: int) -> None:
    set_side_tile(own, own + TAIL_TABLE_AT, tile_at(own).rows, b, columns, sums)
    side_tile_at(own).sums_stride, side_tile_at(own).accumulates = stride, 1
    run_tile(work, own + SIDE_TILE_AT)


@compiled
def _close_panel(address: int, work: Any, own: int, row: int, within: int) -> None:
    """Do what the tile has left undone for those columns of the box, and move it on."""
    block, tile = block_at(own), tile_at(own)
    column, columns = block.column + within, min(work.panel_columns, block.columns - within)
    if work.has_tails and block.k > tile.steps * work.depth:
        last_step = tile.b + tile.steps * work.panel_columns * work.b_word_bytes
        _add_tails(work, own, last_step, columns, tile.sums, tile.sums_stride)
    if work.subtract_zero_points:
        call(
            work.subtract_zero_points, address, tile.sums, tile.sums_stride, row, column, tile.rows,
            columns, own, tile.b + work.panel_bytes - SUMS_ROW_BYTES, block.sections * block.k,
        )  # fmt: skip
    tile.b, tile.sums = tile.b + tile.panel_stride, tile.sums + columns * work.sum_size
    ready = block.unfinished = block.unfinished + columns
    if block.is_final and (ready >= work.epilogue_columns or within + columns == block.columns):
        sums, first = tile.sums - ready * work.sum_size, column + columns - ready
        run_epilogue(
            address, work, sums, tile.sums_stride, block.batch, row, first, tile.rows, ready
        )
        block.unfinished, tile.sums = 0, tile.sums if block.sums_wait else sums
