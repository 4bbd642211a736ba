"""What every micro-kernel promises, and the two records that it is called with.

    tile(operands, hints):  sums[:rows, :columns] = A @ B, plus what they held if it `accumulates`

- It reads only those rows of A, but whole vectors of B, for which panels are padded.
- It touches no sum outside its rows and columns, and writes nothing else.
- Hints steer prefetches alone. Whatever they hold, the sums are the same.

A *step* is one word of each row of A and each column of B. Distances are in bytes.
"""

from typing import Any, NamedTuple

from engines.cpu.jit.code import I64, Code, Value
from engines.cpu.jit.compiler import Routine
from engines.cpu.jit.native import Record, call, compiled, integers

STRIP_PITCH = 8  # Words from one step to the next, in a strip whose rows lie side by side.
FEW_ROWS = 2  # Of the next strip, for a tile to fetch where later ones take the rest.


class Operands(NamedTuple):
    rows: Value
    columns: Value
    sections: Value
    steps: Value  # Of each section. Those of the next follow them in B.
    a_table: Value  # For each section, the addresses at which a strip's rows begin.
    a_step: Value  # If it is STRIP_PITCH words, each row begins a word after the one before.
    a_stride: Value  # From row to row, for the matrix unit, which takes only the first address.
    b: Value  # A panel: [step][panel_columns] words.
    b_step: Value  # Where B is read in place. A packed panel's steps are adjacent.
    panel_stride: Value  # For a tile of several panels.
    sums: Value
    sums_stride: Value
    accumulates: Value


class Hints(NamedTuple):
    """What later tiles will read."""

    next_a: Value  # How far it lies beyond this tile's rows,
    next_a_rows: Value  # and beyond how many: none, FEW_ROWS, or more for all.
    next_b: Value  # The first of the runs that the tile's `Fetching` asks for.
    next_b_step: Value  # How far each run advances with a step.
    next_b_gap: Value  # From one run to the next.
    b_end: Value  # Of a B that is read in place.


HINTS_AT = 8 * len(Operands._fields)
RECORDS_BYTES = HINTS_AT + 8 * len(Hints._fields)
# As the loops fill them in.
OperandsRecord, HintsRecord = (
    type(each.__name__, (Record,), {"_fields_": integers(*each._fields)})
    for each in (Operands, Hints)
)


class MicroKernel(Routine):
    def emit(self, code: Code, operands: Value, hints: Value) -> None:
        self.multiply(
            Operands(*(code.load(I64, operands, at) for at in range(0, HINTS_AT, 8))),
            Hints(*(code.load(I64, hints, at) for at in range(0, RECORDS_BYTES - HINTS_AT, 8))),
        )

    def multiply(self, tile: Operands, hints: Hints) -> None:
        raise NotImplementedError


@compiled
def run_tile(work: Any, records: int) -> None:
    call(work.tile, records, records + HINTS_AT)
