"""How a launch on the tensor cores deals its tiles out to the multiprocessors, and its cost."""

from typing import NamedTuple

import numpy as np

from engines.memo import lazy
from engines.opencl.device import arguments
from engines.opencl.device.device import Device
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.kernels.tensor_core.shapes import Format, Tile
from engines.opencl.model.cost import LaunchCost
from engines.planner.overlap import exposed_reading
from engines.planner.tiling import ceil_div

RESIDENT_WARPS = 64  # The most that a multiprocessor holds.
MOST_SPLITS, MOST_WAVES = 64, 3  # Of a tile, and of all splits.
SPLIT_CYCLES = 5200  # To count a split, and to wait for the first of its sums.
PARTIAL_BYTES_PER_CYCLE = 44  # That one multiprocessor writes or reads of those.
STARTING_CYCLES = 3600  # Of a launch, to fill its ring.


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
        return self._device.holding(np.zeros(self._device.units * RESIDENT_WARPS, np.uint32))

    def groups(self, tile: Tile, division: Division) -> int:
        return min(division.tasks, self._device.units * tile.crowd)

    def arguments(
        self, pipeline: Pipeline, tile: Tile, form: Format, division: Division
    ) -> list[object]:
        size = division.cut * division.splits * tile.warps * 16 * tile.n * form.sum_size
        partial = pipeline.scratch(size) if size else None
        return [arguments.longs(*division), partial, self._counters]


class Work(NamedTuple):
    """Of one launch. Cycles are a multiprocessor's."""

    tile: Tile
    form: Format
    tiles: int
    steps: int  # Of a tile.
    step_cycles: int
    store_cycles: float  # Of a tile.
    moving_seconds: float  # That memory takes for the operands and the results.

    def divide(self, device: Device) -> Division:
        """Where the last wave is short, its tiles are split along K, if that repays adding them."""
        tiles, units = self.tiles, device.units
        best = Division(tiles, tiles, 1)
        if self.tile.instruction != "wgmma" or not (rest := tiles % (units * self.tile.crowd)):
            return best
        ideal = round((self.steps * self.step_cycles / self._partial_cycles) ** 0.5)
        most = min(self.steps, ideal, MOST_SPLITS)
        counts = {min(waves * units // rest, most) for waves in range(1, MOST_WAVES + 1)} - {0, 1}
        others = [Division(tiles, tiles - rest, splits) for splits in sorted(counts)]
        return min([best, *others], key=lambda x: sum(self._cost(x, device)))

    def cost(self, device: Device) -> LaunchCost:
        return self._cost(self.divide(device), device)

    def _cost(self, division: Division, device: Device) -> LaunchCost:
        """The busiest multiprocessor decides. Splits are added once memory has done its part."""
        (_, whole, splits), units, partial = division, device.units, self._partial_cycles
        waves, last = ceil_div(whole, units), ceil_div(division.cut * splits, units)
        steps = waves * self.steps + last * ceil_div(self.steps, splits)
        mac = steps * self.step_cycles / device.hertz
        exposed = self.store_cycles  # Of each tile but the last.
        if self.tile.alternates:
            exposed = max(exposed - self.steps * self.step_cycles, 0) / 2
        storing = ((waves + bool(last) - 1) * exposed + self.store_cycles) / device.hertz
        adding = last * (SPLIT_CYCLES + partial) + bool(last) * splits * partial
        moving = exposed_reading(self.moving_seconds, mac + storing)
        return LaunchCost(mac, moving, storing + (adding + STARTING_CYCLES) / device.hertz)

    @property
    def _partial_cycles(self) -> float:
        size = self.form.sum_size * self.tile.m * self.tile.n
        return size * (1 + self.tile.alternates) / PARTIAL_BYTES_PER_CYCLE
