"""One strip of A against a stored B, with vectors as wide as a cache line.

The terms of a sum may come in any order, so a panel is cut along K into runs, which take turns step
by step. The hardware fetches several runs that are being read faster than one, and fastest if it is
asked for one line of each in turn. So a step's prefetches go across the runs, not along its own.
"""

from dataclasses import dataclass

from engines.cpu.code import CACHE_LINE, Value, Variable
from engines.cpu.tile import Reader, Tile, Totals

RUNS = 12  # A multiple of the lines in a step. Sixteen are no faster.


@dataclass(frozen=True)
class BraidedTile(Tile):
    """As its runs end, it asks for the beginnings of those of the panel at `b_ahead`."""

    def _add_section(
        self, totals: Totals, starts: list[Value], steps: Value, a_step: Value, reader: Reader
    ) -> None:
        code, row_bytes, panel = steps.code, self.arithmetic.row_bytes, reader.b.value
        length, near = (steps + (RUNS - 1)) // RUNS, self.fetching.near_bytes
        gap, lines = length * row_bytes, row_bytes // CACHE_LINE
        with code.loop(0, length) as first:
            ahead, step = first * row_bytes + near, Variable(first)
            wanted = code.where(ahead < gap, panel + ahead, reader.wanted.value + ahead - gap)
            with (
                code.loop(wanted, wanted + row_bytes, CACHE_LINE) as line,
                code.loop(line, line + gap * RUNS, gap * lines) as across,
            ):
                for run in range(lines):
                    code.prefetch(across, gap * run)
                with code.when(step.value < steps):
                    self._step(totals, starts, step.value * a_step, panel + step.value * row_bytes)
                step.value += length
        for place in (reader.b, reader.wanted):
            place.value += steps * row_bytes
