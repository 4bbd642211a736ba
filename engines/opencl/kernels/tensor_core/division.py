"""How a launch on the tensor cores deals its tiles out to the multiprocessors, and its cost."""

from typing import NamedTuple

import numpy as np

from engines.memo import lazy
from engines.opencl.device import arguments
from engines.opencl.device.device import Device
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.kernels.tensor_core.shapes import Format, Tile
from engines.planner.tiling import ceil_div

UNIT_WARPS = 64
MOST_SPLITS, MOST_WAVES = 64, 3  # Of a tile, and of all splits.
SPLIT_CYCLES = 2000  # To count a split, and to wait for the first of its sums.
PARTIAL_BYTES_PER_CYCLE = 35  # That one multiprocessor writes or reads of those.
STARTING_CYCLES = 2500  # Of a launch, to fill its ring.


class Division(NamedTuple):
    """That of source/tasks.cl."""

    tiles: int
    whole: int
    splits: int

    @property
    def cut(self) -> int:
        return self.tiles - self.whole

    @property
    def tasks(self) -> int:
        return self.whole + self.cut * self.splits


class Dealer:
    """What persistent groups need, to take their tasks."""

    def __init__(self, device: Device) -> None:
        self._device = device

    @lazy
    def _counters(self) -> Buffer:
        """One for each warp of a wave. Launches leave them at zero."""
        return self._device.holding(np.zeros(self._device.units * UNIT_WARPS, np.uint32))

    def groups(self, tile: Tile, division: Division) -> int:
        return min(division.tasks, self._device.units * tile.crowd)

    def arguments(
        self, pipeline: Pipeline, tile: Tile, form: Format, division: Division
    ) -> list[object]:
        size = division.cut * division.splits * tile.warps * 16 * tile.n * form.sum_size
        partial = pipeline.scratch(size) if size else None
        return [arguments.longs(*division), partial, self._counters]


def divide(
    tile: Tile, form: Format, tiles: int, steps: int, step_cycles: int, units: int
) -> Division:
    """Where the last wave is short, its tiles are split along K, if that repays adding them up."""
    best, wave = Division(tiles, tiles, 1), units * tile.crowd
    if tile.instruction != "wgmma" or not (rest := tiles % wave):
        return best
    ideal = round((steps * step_cycles / _partial_cycles(tile, form)) ** 0.5)
    most = min(steps, ideal, MOST_SPLITS)
    counts = {min(waves * units // rest, most) for waves in range(1, MOST_WAVES + 1)} - {0, 1}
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
