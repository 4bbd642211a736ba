"""The tiles of `tensor_scaled`, with their sources and their pace."""

import math
from typing import NamedTuple, cast

from engines.opencl.device import arguments
from engines.opencl.device.programs import gemm_source
from engines.opencl.kernels.tensor_core.lines import Layout
from engines.opencl.kernels.tensor_core.ptx import RING_FILES, ring_defines, wgmma_macros
from engines.opencl.kernels.tensor_core.shapes import PTX_TYPES, STEP_BYTES, Format, Tile
from engines.opencl.kernels.tensor_core.shuffled import STEP, Order
from engines.ops.activations import ACTIVATIONS
from engines.ops.dtypes import FLOAT8
from engines.ops.gemm_problem import FloatEpilogue, GemmProblem
from engines.ops.quantized import PANEL_COLUMNS
from engines.planner.tiling import ceil_div, round_up

FETCHING_REGISTERS = 32
SPARE_REGISTERS = 8  # For addresses and scales.
SHORTEST_RING = 3
LOADING_BYTES = 64 << 10  # Of weights. With more under way, memory serves the groups unevenly.
BYTE_MACS = 4096  # In a cycle of a multiprocessor.
# On an H100: the cycles of a step with next to no rows, and how far many fall short of that peak.
PACES = {
    "int4": (620, 1.7), "widened bytes": (780, 1.4), "fp8": (400, 1.6), "fp8 in blocks": (400, 2.3),
}  # fmt: skip
STORE_CYCLES = 20  # For each row of a tile.


def _tile(columns: int, rows: int, crowd: int = 1) -> Tile:
    """Its m and n are the instruction's, which computes the transpose."""
    return Tile("wgmma", columns, rows, 0, rows * STORE_CYCLES, 0, 0, crowd=crowd)


TILES = _tile(128, 8, 2), _tile(128, 16, 2), _tile(128, 32), _tile(128, 64), _tile(128, 128)
FLOAT8_TILES = *TILES, _tile(192, 128)  # Widening would spill that one's registers.


class Config(NamedTuple):
    tile: Tile
    format: Format  # Its `a` is the weights, which are the instruction's left operand.
    a: Layout
    b: Order
    is_in_blocks: bool  # Whether A has a scale for each step.
    set_depth: int = 32
    sets: int = 1

    @classmethod
    def of(cls, problem: GemmProblem, tile: Tile) -> "Config":
        a, b = problem.a, Order(problem.b, problem.a.dtype in FLOAT8)
        form = Format("bf16", "bf16", "f32", 2, b_planes=3)
        if a.dtype != "float32":
            left = PTX_TYPES[b.form.values if b.as_bytes else a.dtype]
            form = Format(left, PTX_TYPES[a.dtype], "f32", 2 - b.as_bytes)
        lines = Layout(a, not a.transposed, form.size, a.dtype == "float32", 16, summed=False)
        least = cls(tile, form, lines, b, problem.a_scales > 1)
        depths = [x for x in (128, 64, 32) if x <= min(b.head_depth, 128 // form.size)]
        ways = [
            least._replace(set_depth=depth, sets=batch // depth)
            for batch in (128, 64)
            for depth in depths
            if depth <= batch
        ]
        return next((x for x in ways if x.fits_registers), least)

    @property
    def fits_registers(self) -> bool:
        tile, depth = self.tile, self.sets * self.set_depth
        needed = tile.n // 2 * (1 + self.sets) + depth * self.format.size // 8 + SPARE_REGISTERS
        return needed <= ring_defines(tile, FETCHING_REGISTERS)["MULTIPLYING_REGISTERS"]

    @property
    def stage_bytes(self) -> int:
        tile, form = self.tile, self.format
        row = form.b_planes * form.size * STEP_BYTES + 4 * self.is_in_blocks
        return round_up(tile.n * row + tile.m // PANEL_COLUMNS * self.b.block_bytes, 1024)

    @property
    def stages(self) -> int:
        tile, room = self.tile, (self.tile.shared_bytes - 512) // self.stage_bytes
        loading = ceil_div(LOADING_BYTES, tile.m // PANEL_COLUMNS * self.b.block_bytes)
        return room if tile.n > 64 else min(room, loading)

    @property
    def step_cycles(self) -> int:
        """Of a multiprocessor."""
        tile, form, values = self.tile, self.format, self.b.form.values
        kind = "int4" if values == "int4" else "widened bytes"
        if self.b.as_bytes:
            kind = "fp8 in blocks" if self.is_in_blocks else "fp8"
        waiting, slowness = PACES[kind]
        multiplying = tile.m * tile.n * STEP * form.size * form.b_planes / BYTE_MACS
        return round(math.hypot(waiting, slowness * multiplying))


def configs_for(problem: GemmProblem) -> list[Config]:
    tiles = FLOAT8_TILES if problem.a.dtype in FLOAT8 else TILES
    return [x for tile in tiles if (x := Config.of(problem, tile)).stages >= SHORTEST_RING]


def source_for(problem: GemmProblem, config: Config) -> str:
    tile, epilogue = config.tile, cast(FloatEpilogue, problem.epilogue)
    defines = {
        **arguments.epilogue_defines(problem),
        **ring_defines(tile, FETCHING_REGISTERS),
        **config.b.defines,
        "STORED": arguments.DTYPE_CODES["float32"],
        "HAS_LOP3": True,
        "AS_FLOAT16": problem.a.dtype == "float16",
        "STAGES": config.stages,
        "SET_DEPTH": config.set_depth,
        "SETS": config.sets,
        "IN_TURNS": config.b.form.values == "int4",
        "A_PLANES": config.format.b_planes,
        "A_SCALED": problem.a_scales > 0,
        "A_IN_BLOCKS": config.is_in_blocks,
        "IN_QUADS": problem.n % 4 == 0,
        "OUT_DTYPE": arguments.DTYPE_CODES[epilogue.dtype],
        "ACTIVATION": list(ACTIVATIONS).index(epilogue.activation),
        "BIASED": epilogue.bias,
        "HAS_ADDENDS": bool(epilogue.c),
    }
    files = ["fragments", *RING_FILES, "weights", "warp", "widening", "shuffled", "scaled_stages"]
    head = wgmma_macros(config.format, tile.n, (False,))
    return head + gemm_source([*files, "tensor_scaled"], defines)
