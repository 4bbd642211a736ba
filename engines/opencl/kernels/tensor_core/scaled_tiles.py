"""The tiles of `tensor_scaled`, with their sources and their pace."""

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
from engines.planner.tiling import round_up

FETCHING_REGISTERS = 32
SPARE_REGISTERS = 16  # For addresses and scales.
SHORTEST_RING = 3


def _tile(columns: int, rows: int, crowd: int = 1) -> Tile:
    """Its m and n are the instruction's, which computes the transpose."""
    return Tile("wgmma", columns, rows, 0, 0, 0, 0, crowd=crowd)


TILES = (
    _tile(64, 8, 3), _tile(128, 8, 2), _tile(64, 16, 3), _tile(128, 16, 2), _tile(128, 32),
    _tile(128, 64), _tile(192, 64), _tile(128, 128), _tile(192, 128),
)  # fmt: skip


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
        depths = [x for x in (128, 64, 32) if x <= b.head_depth]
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
        own = ring_defines(tile, FETCHING_REGISTERS)["MULTIPLYING_REGISTERS"]
        return needed <= (own if tile.m > PANEL_COLUMNS else tile.registers)

    @property
    def stage_bytes(self) -> int:
        tile, form = self.tile, self.format
        row = form.b_planes * form.size * STEP_BYTES + 4 * self.is_in_blocks
        return round_up(tile.n * row + tile.m // PANEL_COLUMNS * self.b.block_bytes, 1024)

    @property
    def stages(self) -> int:
        return min((self.tile.shared_bytes - 1024) // self.stage_bytes, 32)

    @property
    def step_cycles(self) -> int:
        tile, form = self.tile, self.format
        return tile.m * max(form.b_planes * form.size * tile.n * STEP // 3000, 3)


def configs_for(problem: GemmProblem) -> list[Config]:
    return [x for tile in TILES if (x := Config.of(problem, tile)).stages >= SHORTEST_RING]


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
        "A_PLANES": config.format.b_planes,
        "A_SCALED": problem.a_scales > 0,
        "A_IN_BLOCKS": config.is_in_blocks,
        "OUT_DTYPE": arguments.DTYPE_CODES[epilogue.dtype],
        "ACTIVATION": list(ACTIVATIONS).index(epilogue.activation),
        "BIASED": epilogue.bias,
        "HAS_ADDENDS": bool(epilogue.c),
    }
    files = ["fragments", *RING_FILES, "weights", "warp", "widening", "shuffled", "scaled_stages"]
    head = wgmma_macros(config.format, tile.n, (False,))
    return head + gemm_source([*files, "tensor_scaled"], defines)
