"""Block and task sizes for the blocked kernels, from the cache sizes, with what each way costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from engines.cpu.arithmetic import Arithmetic, arithmetic_for, packing_shift
from engines.cpu.blocks import PANEL_ROW_BYTES, STRIP_PITCH, TABLE_AT
from engines.cpu.costs import finish_counts, line_counts
from engines.cpu.host import Box, Split, busiest_share
from engines.cpu.machine import ISA, TILE_ROWS, Caches
from engines.cpu.walks import MAX_RING_CHUNKS, RING_AT, RING_SLOTS
from engines.ops.dtypes import DTYPES
from engines.ops.problem import GemmProblem, IntegerEpilogue, Stack
from engines.planner.tiling import balance, ceil_div, round_up

L2_SHARE = 0.5  # For a block of B. Strips of A and of sums pass through the rest.
TRANSPOSED_STRIPS = 8  # 48 rows, which is whole cache lines in every dtype of 4 bytes or more.
SUMS_IN_FLIGHT = 6  # A tile with fewer vectors of sums waits on the latency of its multiply-adds.
RING_ROWS = 256  # To a thread. With fewer, fetching a block from a distant core cannot be hidden.
RING_CALLS = 40  # A chunk's four atomic operations on contended lines, in calls.
MAX_PARTIAL_ROWS = 1536


class Layout(NamedTuple):
    """Fields of `Work`."""

    k_block: int
    section_block: int
    k_blocks: int
    panel_bytes: int
    slot_bytes: int
    strip_bytes: int
    strips_per_pack: int
    sums_in_out: bool
    strips_at: int
    slot_at: int
    sums_at: int


@dataclass(frozen=True, kw_only=True)
class Blocking(Split):
    layout: Layout
    ring: bool
    staged_a: Stack | None


class KBlocks(NamedTuple):
    elements: int  # Of a section, in one block.
    sections: int  # In one block.
    blocks: int
    steps: int  # In one block.
    total_steps: int


def k_blocks(problem: GemmProblem, arithmetic: Arithmetic, caches: Caches) -> KBlocks:
    """These depend on B alone, so that a prepared B serves any A."""
    # A strip of A takes under half of L1, and four panels fit in B's share of L2.
    limit = min(
        caches.l1 // 2 // (STRIP_PITCH * arithmetic.word_bytes) * 5 // 4,
        int(caches.l2 * L2_SHARE) // (3 * PANEL_ROW_BYTES),
    )
    steps, sections = ceil_div(problem.k, arithmetic.depth), problem.sections
    if steps > limit:
        block = balance(steps, limit, arithmetic.words_per_vector)
        count = sections * ceil_div(steps, block)
        return KBlocks(block * arithmetic.depth, 1, count, block, sections * steps)
    group = balance(sections, limit // steps)
    return KBlocks(problem.k, group, ceil_div(sections, group), group * steps, sections * steps)


def blockings(
    problem: GemmProblem,
    window: Box,
    threads: int,
    caches: Caches,
    packs_a: bool,
    staged_a: Stack | None,
) -> Iterator[Blocking]:
    arithmetic = arithmetic_for(problem.a.dtype)
    depth, width = k_blocks(problem, arithmetic, caches), arithmetic.panel_columns
    batches, rows, columns = window[0], min(window[1], problem.m), min(window[2], problem.n)
    panels, strips = ceil_div(columns, width), ceil_div(rows, TILE_ROWS)
    if batches * panels * strips < threads:
        return
    widest = max(int(caches.l2 * L2_SHARE) // (depth.steps * PANEL_ROW_BYTES), 1)
    sums_in_out = DTYPES[problem.out_dtype].size == arithmetic.word_bytes
    tallest = rows if sums_in_out or depth.blocks == 1 else min(rows, MAX_PARTIAL_ROWS)

    def blocking(task: Box, ring: bool) -> Blocking:
        panel_bytes = (depth.steps + 1) * PANEL_ROW_BYTES
        slot_bytes = task[2] // width * panel_bytes
        strips_per_pack = TRANSPOSED_STRIPS if problem.a.transposed else 1
        strip_bytes = (
            round_up((depth.steps + 1) * STRIP_PITCH * arithmetic.word_bytes, 64) * packs_a
        )
        strips_at = round_up(TABLE_AT + 8 * max(depth.sections * TILE_ROWS, width), 64)
        slot_at = strips_at + strips_per_pack * strip_bytes
        sums_at = slot_at + (0 if ring else slot_bytes)
        row_bytes = 0 if sums_in_out else task[2] * arithmetic.word_bytes
        waiting_rows = TILE_ROWS if depth.blocks == 1 else round_up(task[1], TILE_ROWS)
        ring_bytes = RING_SLOTS * slot_bytes + (depth.blocks > 1) * rows * row_bytes
        layout = Layout(
            depth.elements, depth.sections, depth.blocks, panel_bytes, slot_bytes, strip_bytes,
            strips_per_pack, sums_in_out, strips_at, slot_at, sums_at,
        )  # fmt: skip
        box = batches, rows, columns
        counts = _counts(problem, arithmetic, depth, caches, box, task, threads, ring, packs_a)
        if staged_a:
            covered = batches * rows * columns / (problem.batch * problem.m * problem.n)
            counts["stage"] = problem.a.nbytes / DTYPES[problem.a.dtype].size * covered
        return Blocking(
            task, counts, round_up(sums_at + waiting_rows * row_bytes, 128),
            RING_AT + ring * ring_bytes, layout=layout, ring=ring, staged_a=staged_a,
        )  # fmt: skip

    if threads == 1 or batches >= 4 * threads:
        task_batches = balance(batches, ceil_div(batches, 16 * threads))
        yield blocking(
            (task_batches, balance(rows, tallest, TILE_ROWS), balance(panels, widest) * width),
            False,
        )
        return
    for task_panels in {balance(panels, max(widest >> halvings, 1)) for halvings in range(4)}:
        for parts in {min(each, strips) for each in (1, 2, 4, threads, 4 * threads, 16 * threads)}:
            task_rows = balance(
                rows, min(round_up(ceil_div(rows, parts), TILE_ROWS), tallest), TILE_ROWS
            )
            yield blocking((1, task_rows, task_panels * width), False)
    if rows >= RING_ROWS * threads:
        chunks = min(8 * threads, MAX_RING_CHUNKS)
        task_rows = round_up(ceil_div(rows, chunks), TILE_ROWS)
        yield blocking((1, task_rows, balance(panels, widest) * width), True)


def _counts(
    problem: GemmProblem, arithmetic: Arithmetic, depth: KBlocks, caches: Caches, window: Box,
    task: Box, threads: int, ring: bool, packs_a: bool,
) -> dict[str, float]:  # fmt: skip
    batches, rows, columns = window
    row_tasks, column_tasks = ceil_div(rows, task[1]), ceil_div(columns, task[2])
    tasks = ceil_div(batches, task[0]) * row_tasks * column_tasks
    share = batches * busiest_share(tasks * (depth.blocks if ring else 1), threads)

    vectors, strips = ceil_div(columns, arithmetic.words_per_vector), ceil_div(rows, TILE_ROWS)
    macs = sum(
        max(height * width, SUMS_IN_FLIGHT) * down * across
        for height, down in _pieces(rows, TILE_ROWS)
        for width, across in _pieces(vectors, ISA.tile_vectors)
    )
    epilogue = problem.epilogue
    shifted = packing_shift(problem.b.dtype, arithmetic.b)
    if shifted or (isinstance(epilogue, IntegerEpilogue) and epilogue.b_zero_point):
        macs += strips * column_tasks * SUMS_IN_FLIGHT  # For the row sums.

    # A thread packs a block again for each of its tasks, unless its slot still holds it.
    packings = row_tasks if depth.blocks > 1 else min(row_tasks, threads)
    panels = ceil_div(vectors, ISA.tile_vectors)
    b_vectors = (1 if ring else packings) * depth.total_steps
    counts = {
        f"mac.{arithmetic.name}": macs * depth.total_steps,
        "pack.across": 0.0 if problem.b.transposed else b_vectors * panels * ISA.tile_vectors,
        "pack.along": b_vectors * vectors if problem.b.transposed else 0.0,
        "call": strips * depth.blocks * (panels + column_tasks * (1 + depth.sections)),
        "merge": rows * vectors * depth.blocks,
    }
    if packs_a:
        a_vectors = strips * column_tasks * depth.total_steps
        if problem.a.transposed:
            counts["pack.across"] += a_vectors
        else:
            counts["pack.along"] += a_vectors * STRIP_PITCH / arithmetic.words_per_vector
    if ring:  # Every thread reads what others have just written, and chunks change hands.
        counts["line.shared"] = threads * b_vectors * vectors * ISA.vector_bytes / 64
        counts["call"] += RING_CALLS * row_tasks * column_tasks * depth.blocks
    counts |= finish_counts(problem, rows * vectors)

    footprint = problem.a.nbytes + problem.b.nbytes + problem.out_bytes
    k = problem.sections * problem.k
    b_bytes = (threads if ring else packings) * k * columns * DTYPES[problem.b.dtype].size
    counts |= line_counts(caches, footprint, b_bytes, ".packed")
    a_bytes = column_tasks * rows * k * DTYPES[problem.a.dtype].size
    sums_bytes = rows * vectors * depth.blocks * ISA.vector_bytes
    counts |= line_counts(caches, footprint, a_bytes + sums_bytes, ".passing")
    return {name: count * share for name, count in counts.items()}


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    """The whole tiles and the edge tile along an axis, each as (size, how many)."""
    return [(size, count // size), (count % size, int(count % size > 0))]
