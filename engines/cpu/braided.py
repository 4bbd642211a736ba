"""One strip of A against a stored B, with vectors as wide as a cache line.

The terms of a sum may come in any order, so a panel is cut along K into runs, which take turns step
by step. The hardware fetches several runs that are being read faster than one.
"""

from dataclasses import dataclass

from engines.cpu.code import CACHE_LINE, Value
from engines.cpu.tile import Reader, Tile, Totals

RUNS = 6  # Four are slower on Intel's, and twelve no faster.


@dataclass(frozen=True)
class BraidedTile(Tile):
    """As its runs end, it asks for the beginnings of those of the panel at `b_ahead`."""

    def _add_section(
        self, totals: Totals, starts: list[Value], steps: Value, a_step: Value, reader: Reader
    ) -> None:
        code, row_bytes, panel = steps.code, self.arithmetic.row_bytes, reader.b.value
        length, near = (steps + (RUNS - 1)) // RUNS, self.fetching.near_bytes
        to_next = reader.wanted.value - panel - length * row_bytes
        with code.loop(0, length) as first:
            ahead = code.where((length - first) * row_bytes > near, near, to_next + near)
            with code.loop(first, steps, length) as step:
                row = panel + step * row_bytes
                for line in range(0, row_bytes, CACHE_LINE):
                    code.prefetch(row, ahead + line)
                self._step(totals, starts, step * a_step, row)
        for place in (reader.b, reader.wanted):
            place.value += steps * row_bytes
