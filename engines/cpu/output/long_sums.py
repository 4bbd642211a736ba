"""Keeps long float32 sums accurate, by carrying them into float64 totals a block at a time.

Each addition rounds by up to half a unit of the running sum, so the error grows with the number of
additions in a row, until small terms vanish altogether. With `GemmProblem.has_long_sums` no sum
takes more than BLOCK_STEPS of them before it is carried.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from engines.cpu.jit.code import F32, F64, Code, Value, Vector
from engines.cpu.jit.compiler import Routine
from engines.cpu.jit.elements import lanes_of
from engines.cpu.jit.native import call, clear, compiled
from engines.ops.gemm_problem import BLOCK_STEPS

BLOCKS_PER_CARRY = 32  # In a blocked kernel, whose tiles add each block of K to the sums.
MOST_SLICES = 128  # Between them, sums wait as float32. Whole splits may make it twice as many.
TOTAL_WIDENING = 2  # The bytes of a total, over those of a sum.


def carry(sums: Value, totals: Value, count: Value, is_last: Value) -> None:
    """Add `count` sums to their totals. They become zeros or, the last time, the totals."""
    code, lanes = sums.code, lanes_of(F64)
    for first, rest in code.chunks(count, lanes):
        total = code.load(Vector(F64, lanes), totals, first * 8, rest)
        total += code.load(Vector(F32, lanes), sums, first * 4, rest).to(F64)
        code.store(total, totals, first * 8, rest)
        code.store(code.where(is_last, total.to(F32), 0), sums, first * 4, rest)


def in_blocks(
    steps: Value, lines: Sequence[tuple[Value, Value]], count: Value | int, size: int = BLOCK_STEPS
) -> Iterator[tuple[Value, Value]]:
    """Yield (first, stop) inside a loop over blocks of `steps`, and carry the sums after each.

    `lines` are the addresses of some rows' `count` sums, each with that of its totals.
    """
    code = steps.code
    count = code.alike(steps, count)[1]
    zeros = code.constant(Vector(F64, lanes_of(F64)), 0)
    for first, rest in code.chunks(count, zeros.lanes):
        for _, totals in lines:
            code.store(zeros, totals, first * 8, rest)
    with code.loop(0, steps, size) as first:
        yield first, (stop := code.least(steps, first + size))
        for sums, totals in lines:
            carry(sums, totals, count, stop.equals(steps))


@dataclass(frozen=True)
class CarryRow(Routine):
    def emit(self, code: Code, sums: Value, totals: Value, size: Value, is_last: Value) -> None:
        carry(sums, totals, size // 4, is_last.differs(0))


@compiled
def carry_box(
    work: Any, totals: int, sums: int, stride: int, rows: int, columns: int, place: int,
    blocks: int, has_begun: int,
) -> None:  # fmt: skip
    """Called before block `place` of the `blocks` that a task adds to a box of sums."""
    is_last, size = place == blocks - 1, columns * work.sum_size
    if place % BLOCKS_PER_CARRY and not is_last:
        return
    for row in range(rows):
        line = totals + row * work.block_columns * work.sum_size * TOTAL_WIDENING
        if place == 0:
            clear(line, size * TOTAL_WIDENING)
        if has_begun:
            call(work.carry, sums + row * stride, line, size, int(is_last))
