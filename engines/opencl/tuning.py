"""The search for the tiles of `tiled`."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

from engines.calibration.self_test import SelfTest
from engines.calibration.timing import time_plan
from engines.calibration.tuning import Search
from engines.kernel import Plan
from engines.opencl.calibration import in_one_window, product_of
from engines.opencl.engine import OpenClEngine
from engines.opencl.kernels.tiles import Tile, save_tuned, shipped_tiles
from engines.ops.gemm_problem import GemmProblem
from engines.planner.tiling import round_up

SIDES, DEPTHS, ITEM_SIDES = (32, 64, 128, 256), (8, 16, 32), (4, 8)
NVIDIA_REGISTERS = (None, 128, 168)  # Caps that let four or three groups of 128 share a unit.
LARGEST_SECONDS = 0.002  # Of the largest product that is timed.
REPEAT = 3


class TileSearch(Search[Tile]):
    def __init__(self, engine: OpenClEngine) -> None:
        self._engine, device = engine, engine.hardware
        self.title = f"tiled on {engine.name} ({device.name})"
        self.shipped = [tile for tile in shipped_tiles(device) if tile.fits(device, "float32")]
        side = round_up(round((engine.rates.macs_per_second * LARGEST_SECONDS) ** (1 / 3)), 256)
        sizes = [(side, False), (side, True), *((side // part, False) for part in (2, 4, 8))]
        self.workloads = [f"{n}³{', transpose_b' * transposed}" for n, transposed in sizes]
        self._problems = [product_of(n, n, n, transposed=transposed) for n, transposed in sizes]
        # The programs that are timed, and one that has neither operand aligned.
        self._self_tests = [
            SelfTest(size=(261, 264, 76)),
            SelfTest(size=(261, 264, 76), transpose_b=True),
            SelfTest(size=(261, 263, 77), transpose_a=True),
        ]

    def alternatives(self) -> list[Tile]:
        device = self._engine.hardware
        caps = NVIDIA_REGISTERS if device.vendor == "nvidia" else (None,)
        tiles = [
            tile
            for sizes in product(SIDES, SIDES, DEPTHS, ITEM_SIDES, ITEM_SIDES, caps)
            if (tile := Tile(*sizes)).is_legal and tile.fits(device, "float32")
            if tile not in self.shipped
        ]
        return sorted(tiles, key=lambda tile: min(_distance(tile, each) for each in self.shipped))

    def build(self, config: Tile) -> None:
        for problem in (*self._problems, *(self_test.problem for self_test in self._self_tests)):
            self._engine.tiled.compile(self._plan(problem, config))

    def find_failure(self, config: Tile) -> str | None:
        failures = (
            self_test.run(self._plan(self_test.problem, config)) for self_test in self._self_tests
        )
        return next(filter(None, failures), None)

    def measure(self, config: Tile) -> list[float]:
        plans = (self._plan(problem, config) for problem in self._problems)
        return [time_plan(plan, REPEAT).phases.kernel for plan in plans]

    def keep(self, winners: Sequence[Tile]) -> None:
        """The smallest shipped tile stays, as it fits every dtype. A name stands for one tile."""
        tiles: dict[str, Tile] = {}
        for tile in (*winners, self.shipped[-1]):
            tiles.setdefault(tile.name, tile)
        self._engine.tiled.tiles = tuple(tiles.values())
        save_tuned(self._engine.hardware, self._engine.tiled.tiles)
        self._engine.calibrate()

    def _plan(self, problem: GemmProblem, tile: Tile) -> Plan[Any, Any]:
        return in_one_window(self._engine.tiled.plan_tile(problem, tile))


def _distance(one: Tile, other: Tile) -> float:
    """How many doublings and halvings lie between them."""
    sizes = zip(one[:-1], other[:-1], strict=True)
    return sum(abs(math.log2(x / y)) for x, y in sizes) + (one.registers != other.registers)
