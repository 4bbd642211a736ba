"""How a launch of `tensor_core` deals its tiles out to the multiprocessors, and what that costs."""

from typing import NamedTuple

from engines.opencl.kernels.tensor_core.shapes import Format, Tile
from engines.planner.tiling import ceil_div

MOST_SPLITS, MOST_WAVES = 64, 3  # Of a tile, and of all splits.
SPLIT_CYCLES = 2000  # To count a split, and to wait for the first of its sums.
PARTIAL_BYTES_PER_CYCLE = 35  # That one multiprocessor writes or reads of those.
STARTING_CYCLES = 4200  # Of a launch: to write its tensor maps, and to fill its ring.


class Division(NamedTuple):
    """That of source/wgmma.cl."""

    tiles: int
    whole: int
    splits: int

    @property
    def cut(self) -> int:
        return self.tiles - self.whole

    @property
    def tasks(self) -> int:
        return self.whole + self.cut * self.splits


def divide(
    tile: Tile, form: Format, tiles: int, steps: int, step_cycles: int, units: int
) -> Division:
    """Where the last wave is short, its tiles are split along K, if that repays adding them up."""
    best, wave = Division(tiles, tiles, 1), units * tile.crowd
    if tile.instruction != "wgmma" or not (rest := tiles % wave):
        return best
    ideal = round((steps * step_cycles / _partial_cycles(tile, form)) ** 0.5)
    most = min(steps, ideal, MOST_SPLITS)
    counts = {min(waves * wave // rest, most) for waves in range(1, MOST_WAVES + 1)} - {0, 1}
    others = [Division(tiles, tiles - rest, splits) for splits in sorted(counts)]
    return min(
        [best, *others], key=lambda x: sum(cycles_of(tile, form, x, steps, step_cycles, 0, units))
    )


def cycles_of(
    tile: Tile,
    form: Format,
    division: Division,
    steps: int,
    step_cycles: int,
    store_cycles: float,
    units: int,
) -> tuple[float, float]:
    """Those that the busiest multiprocessor spends on multiplying, and on all else."""
    waves, last = ceil_div(division.whole, units), ceil_div(division.cut * division.splits, units)
    partial = _partial_cycles(tile, form)
    adding = last * (SPLIT_CYCLES + partial) + bool(last) * division.splits * partial
    multiplying = (waves * steps + last * ceil_div(steps, division.splits)) * step_cycles
    return multiplying, (waves + bool(last)) * store_cycles + adding


def _partial_cycles(tile: Tile, form: Format) -> float:
    return form.sum_size * tile.m * tile.n / PARTIAL_BYTES_PER_CYCLE
