"""The source of a tensor-core program, and the retargeting that Hopper's needs."""

import re
from dataclasses import dataclass

from engines.opencl.device import arguments
from engines.opencl.device.programs import gemm_source
from engines.opencl.kernels.tensor_core.lines import layouts
from engines.opencl.kernels.tensor_core.shapes import Format, Tile
from engines.ops.activations import ACTIVATIONS
from engines.ops.dtypes import DOUBLES, DTYPES
from engines.ops.gemm_problem import FloatEpilogue, GemmProblem, IntegerEpilogue

_SHORT_ACTIVATIONS = {"identity", "linear", "relu", "bounded_relu", "lu_bounded_relu", "leaky_relu"}
LOADING_REGISTERS, GATHERING_REGISTERS = 40, 88
RING_FILES = "hopper", "ring", "tasks"


@dataclass(frozen=True)
class Retarget:
    tile: Tile | None = None  # If the program has a ring.

    def __call__(self, binary: bytes) -> bytes:
        """Turn the PTX that OpenCL compiled for sm_90 into the program that was meant."""
        ptx = re.sub(r"\.target sm_90\b", ".target sm_90a", binary.decode())
        ptx = ptx.replace("//SM90A ", "")
        if tile := self.tile:
            ptx = ptx.replace("ring[1024]", f"ring[{tile.shared_bytes}]")
            # `setmaxnreg` must know how many registers each work-item starts with.
            ptx = re.sub(r"\.entry[^)]*\)", rf"\g<0>\n.maxnreg {tile.registers}", ptx)
        return ptx.encode()


def stores_directly(problem: GemmProblem, tile: Tile) -> bool:
    """Whether the copy engine can store the results, which needs rows of whole 16-byte units."""
    epilogue, size = problem.epilogue, DTYPES[problem.out_dtype].size
    lanes = DTYPES[problem.out_dtype].lanes
    if tile.instruction != "wgmma" or tile.n * size // lanes % 128 or problem.n * size % 16:
        return False
    if isinstance(epilogue, IntegerEpilogue):
        return epilogue == IntegerEpilogue("int32")
    if lanes > 1:
        is_plain = epilogue.alpha != "complex" and not (epilogue.c or epilogue.bias)
    else:
        is_plain = not epilogue.c or epilogue.c.columns == problem.n
    return is_plain and (problem.accumulator in DOUBLES) == (problem.out_dtype in DOUBLES)


def is_lengthy(problem: GemmProblem) -> bool:
    """Whether its activation is more than a few instructions."""
    return problem.epilogue.activation not in _SHORT_ACTIVATIONS


def has_registers(problem: GemmProblem, tile: Tile) -> bool:
    """Gathering takes so many that the largest tiles have too few left for the common epilogue."""
    if tile.alternates:
        return not problem.patches and stores_directly(problem, tile)
    return not problem.patches or tile.m * tile.n <= 128 * 192 or stores_directly(problem, tile)


def source_for(problem: GemmProblem, form: Format, tile: Tile) -> str:
    defines = arguments.epilogue_defines(problem) | {
        "TF32": form.a == "tf32",
        "LONG_SUMS": form.has_long_sums,
        "CONVOLUTION": bool(problem.patches),
        "TILE_N": tile.n,
    }
    files = ["fragments", "k_sections"]
    if tile.instruction != "wgmma":
        shape = "m8n8k4" if form.size == 8 else f"m16n8k{32 // form.size}"
        types = f"{form.sums}.{form.a}.{form.b}.{form.sums}"
        head = f'#define MMA "mma.sync.aligned.{shape}.row.col.{types}"\n'
        return head + gemm_source([*files, "mma"], defines)

    a, b = layouts(problem, form, tile)
    defines |= ring_defines(tile, GATHERING_REGISTERS if problem.patches else LOADING_REGISTERS) | {
        "STAGES": tile.stages(form),
        "CHUNKS": tile.chunks,
        "SPLITS": form.is_split,
        "IN_TURNS": tile.alternates,
        "B_PLANES": form.b_planes,
        "A_ACROSS": a.is_across,
        "B_ACROSS": b.is_across,
        "DIRECT": 0,
    }
    if stores_directly(problem, tile):
        defines["DIRECT"] = arguments.DTYPE_CODES[problem.out_dtype]
        if isinstance(epilogue := problem.epilogue, FloatEpilogue):
            defines["ACTIVATION"] = list(ACTIVATIONS).index(epilogue.activation)
            defines["IS_LENGTHY"] = is_lengthy(problem)
            defines["BIASED"] = epilogue.bias
            defines["ADDENDS"] = arguments.DTYPE_CODES[epilogue.c.dtype] if epilogue.c else 0
    transposes = (False,) if form.is_split else (a.is_across, b.is_across)
    head = "" if form.size == 8 else wgmma_macros(form, tile.n, transposes)
    files += [*RING_FILES, *["warp", "terms"] * form.is_split]
    return head + gemm_source([*files, "stages", "direct_store", "wgmma"], defines)


def ring_defines(tile: Tile, fetching_registers: int) -> dict[str, int]:
    spare = (tile.registers - fetching_registers) // (tile.warps // 4) // 8 * 8
    return {
        "IS_AMPERE_OR_LATER": True,
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "FETCHING_REGISTERS": fetching_registers,
        "MULTIPLYING_REGISTERS": tile.registers + spare,
    }


def wgmma_macros(form: Format, n: int, transposes: tuple[bool, ...]) -> str:
    """Those are of the operands in shared memory. With one only, the left is in registers."""
    count, depth = n // 2, 32 // form.size
    right = count + (1 if len(transposes) == 2 else 4)
    registers, left = (
        "{" + ", ".join(f"%{i}" for i in range(*ends)) + "}"
        for ends in ((0, count), (count, right))
    )
    modes = [1, 1] * (form.sums == "f32") + [*map(int, transposes)] * (form.size == 2)
    operands = registers, left if len(transposes) == 1 else f"%{count}", f"%{right}", "keep", *modes
    instruction = (
        f"{{.reg .pred keep; setp.ne.b32 keep, %{right + 1}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{n}k{depth}.{form.sums}.{form.a}.{form.b} "
        f"{', '.join(map(str, operands))};}}"
    )
    constraint = "+r" if form.sums == "s32" else "+f"
    sums = ", ".join(f'"{constraint}"(d[{i}])' for i in range(count))
    return f'#define WGMMA "{instruction}"\n#define SUMS {sums}\n'
