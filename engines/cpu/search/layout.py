"""What the routines of a search share: their records, and how a screen lies in memory.

screen   the centre, as float64; a head for each panel of PANEL_ROWS rows; a plane for each stage
  head     the `Terms` of its rows, one after the other, as float32; then their tails
    tails    a byte for each stage of each row, four to a word: see screen.py
  plane    that stage's steps of each panel. So a stage that is not read costs no bandwidth
    step     four bytes of each row: the row's integers, plus 128 if the CPU wants them unsigned

scratch  for each query a `Query` and its integers; then each query as float64
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from engines.cpu.arithmetic import HAS_BYTE_DOTS, HAS_VNNI
from engines.cpu.jit.code import CACHE_LINE, Value
from engines.cpu.jit.native import integers, record_reader
from engines.cpu.machine import ISA
from engines.cpu.work import Work, field
from engines.planner.tiling import ceil_div, round_up

# Without VNNI, x86 adds the products of several steps in 16 bits before it widens them.
ADDS_IN_PAIRS = ISA.is_avx and not HAS_VNNI
GROUP_STEPS = 2 if ADDS_IN_PAIRS else 1
# Between turns at prefetching. With Arm's dot products a step is too brief to have its own.
TURN_STEPS = 4 if ISA.is_neon and HAS_BYTE_DOTS else GROUP_STEPS
CHUNK = 16  # Elements that a routine takes at once. Rows are padded to whole chunks.
PANEL_VECTORS = 4 if ISA.vector_bytes == 64 or (ISA.is_neon and HAS_BYTE_DOTS) else 2
VECTOR_ROWS = ISA.vector_bytes // 4
PANEL_ROWS = PANEL_VECTORS * VECTOR_ROWS
STEP_BYTES = 4 * PANEL_ROWS
STRIP_QUERIES = 6 if HAS_BYTE_DOTS else 4 if ISA.registers == 32 else 3
STAGES = 8  # Parts of a row, after any of which it may be dropped.
MOST_DEPTH = 1 << 16  # Longer sums of bytes could overflow.


class Terms(NamedTuple):
    """Of a row x, less the centre, that is kept as scale · x̂."""

    scale: Value
    offset: Value  # What the centre adds to its score.
    error: Value  # ‖x − scale · x̂‖, or NaN if the row must always be scored.
    norm: Value  # ‖scale · x̂‖


TAILS_AT = len(Terms._fields) * STEP_BYTES
HEAD_BYTES = TAILS_AT + STAGES * PANEL_ROWS


class Query:
    """Byte offsets in a query's record."""

    # The tile's: a word of bits, an int32 to begin sums with, and four float32.
    SURVIVORS, START, BAR, OF_OFFSET, OF_ERROR, OF_NORM = 0, 8, 12, 16, 20, 24
    NORM, CONSTANT, INVERSE_SCALE = 32, 40, 48  # float64
    UNSETTLED = 56  # In the first record: the strips that outlasted a panel's first test.
    TAIL_START, OF_TAIL = 64, 96  # For each stage an int32, and a float32.
    INTEGERS = 2 * CACHE_LINE


class SearchWork(Work):
    _fields_ = integers(
        "padded_k stage_k stages centre_bytes panels query_bytes wide_at",
        "only_stride skip_stride only_listed skip_listed",
        "quantize prepare rescore",  # Routines.
    )


search_at = record_reader(SearchWork)


def search_field(work: Value, name: str) -> Value:
    return field(work, name, SearchWork)


def panels_for(rows: int) -> int:
    """An odd count keeps the planes out of each other's sets of the caches."""
    return ceil_div(rows, PANEL_ROWS) | 1


class Panel:
    """The one of that number, in the screen at that address."""

    def __init__(self, work: Value, screen: Value, number: Value) -> None:
        heads, panels = screen + search_field(work, "centre_bytes"), search_field(work, "panels")
        self._depth, self.stage_k = (search_field(work, x) for x in ("padded_k", "stage_k"))
        self.head, self.stage_bytes = heads + number * HEAD_BYTES, self.stage_k * PANEL_ROWS
        self._steps = heads + panels * HEAD_BYTES + number * self.stage_bytes
        self._stages, self._plane_bytes = search_field(work, "stages"), panels * self.stage_bytes

    @contextmanager
    def each_stage(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """A loop over the number of each, its first element, its end, and its steps."""
        code, size = self.head.code, self.stage_k
        with code.loop(0, self._stages) as stage:
            end = code.least(stage * size + size, self._depth)
            yield stage, stage * size, end, self._steps + stage * self._plane_bytes


class Sizes(NamedTuple):
    depth: int

    @property
    def padded(self) -> int:
        return round_up(self.depth, CHUNK)

    @property
    def stage(self) -> int:
        return round_up(ceil_div(self.padded, STAGES), CHUNK)

    @property
    def centre_bytes(self) -> int:
        return 8 * self.padded

    @property
    def query_bytes(self) -> int:
        return Query.INTEGERS + round_up(self.padded, CACHE_LINE)

    def screen_bytes(self, rows: int) -> int:
        return self.centre_bytes + panels_for(rows) * (
            HEAD_BYTES + PANEL_ROWS * round_up(self.padded, self.stage)
        )

    def scratch_bytes(self, queries: int) -> int:
        """With room for one more row in float64, for a routine's own use."""
        return queries * (self.query_bytes + self.centre_bytes) + self.centre_bytes
