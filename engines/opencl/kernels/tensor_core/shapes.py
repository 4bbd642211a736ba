"""The tables of the tensor-core kernels: operand formats and tiles."""

from typing import NamedTuple

from engines.opencl.device.device import UNIT_REGISTERS
from engines.ops.dtypes import DOUBLES
from engines.ops.gemm_problem import GemmProblem

STEP_BYTES = 128  # Of K, in one stage.
CHUNK_BYTES = 2048
LONGEST_RING = 10  # With more stages under way, memory serves the groups unevenly.
PLANE_AREA, PRODUCT_CYCLES = 29, 85  # A step's outputs in a cycle, and what it takes besides.
DOUBLE_MACS = 108  # In a cycle of one of Hopper's multiprocessors.
UNIT_SHARED_BYTES = 228 << 10  # Hopper's. Of each group's share, the system takes up to 2 KiB.
# The bfloat16s that add up to a value, or to each of its parts.
TERMS = {"complex64": 3, "float32": 3, "float16": 2, "bfloat16": 1}


class Format(NamedTuple):
    """What the instructions multiply, by PTX's names."""

    a: str
    b: str
    sums: str
    size: int  # Bytes of an element.
    a_planes: int = 1
    b_planes: int = 1
    has_long_sums: bool = False

    @property
    def is_split(self) -> bool:
        """Into bfloat16 terms: those of B as planes, and those of A as it is read."""
        return self.a_planes > 1

    @property
    def sum_size(self) -> int:
        return max(self.size, 4)

    @property
    def products(self) -> int:
        return term_products(self.a_planes, self.b_planes)


def term_products(a_terms: int, b_terms: int) -> int:
    """Those that reach 2^-24 of the whole."""
    return sum(i + j <= 2 for i in range(a_terms) for j in range(b_terms))


PTX_TYPES = {
    "float16": "f16", "bfloat16": "bf16", "uint8": "u8", "int8": "s8",
    "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2",
}  # fmt: skip
TF32 = Format("tf32", "tf32", "f32", 4)


def format_of(problem: GemmProblem) -> Format | None:
    a, b, is_long = problem.a.dtype, problem.b.dtype, problem.has_long_sums
    if problem.b.quantize or (b != a and a != "float32" and problem.accumulator != "int32"):
        return None  # Only the terms of a split float32 meet a narrower B.
    if a in DOUBLES:
        return Format("f64", "f64", "f64", 8)
    if a in ("float32", "complex64"):
        # It is the copy engine that rounds to tf32, and it does not load K-sections.
        if problem.fast_math and a == b == "float32" and not problem.patches:
            return TF32._replace(has_long_sums=is_long)
        return Format("bf16", "bf16", "f32", 2, TERMS[a], TERMS[b], is_long)
    if a not in PTX_TYPES:
        return None
    sums, size = ("s32", 1) if problem.accumulator == "int32" else ("f32", 2)
    return Format(PTX_TYPES[a], PTX_TYPES[b], sums, size, has_long_sums=is_long)


class Tile(NamedTuple):
    """The cycles are one multiprocessor's on a busy H100. Only their ratios matter elsewhere."""

    instruction: str  # "wgmma", "mma", or "dmma" for doubles.
    m: int
    n: int
    step_cycles: int  # For each 128 bytes of K.
    store_cycles: int  # For 16-bit results that are stored directly.
    epilogue_cycles: int  # For results that take the common epilogue.
    gathering_cycles: int  # That a step takes longer if it gathers K-sections.
    chunks: int = 2
    crowd: int = 1  # The groups that share a multiprocessor.
    alternates: bool = False  # Whether two warpgroups each take every other tile whole.

    @property
    def warps(self) -> int:
        """Those that multiply."""
        return max(self.m // 16, 4) if self.instruction == "wgmma" else 4

    @property
    def threads(self) -> int:
        return 32 * (self.warps + 4 * (self.instruction == "wgmma"))

    @property
    def shared_bytes(self) -> int:
        return UNIT_SHARED_BYTES // self.crowd - 2048

    @property
    def registers(self) -> int:
        """With which each work-item starts."""
        return min(UNIT_REGISTERS // (self.crowd * self.threads) // 8 * 8, 168)

    def stages(self, form: Format) -> int:
        room = self.shared_bytes - 1024 - self.warps * self.chunks * CHUNK_BYTES
        stage = ((1 + form.is_split) * self.m + form.b_planes * self.n) * STEP_BYTES
        return min(room // stage, LONGEST_RING)

    def cycles(self, form: Format, gathers: bool) -> int:
        """Of a step."""
        if form.size == 8 and self.instruction == "wgmma":
            return self.m * self.n * STEP_BYTES // 8 // DOUBLE_MACS
        # Further products of the same planes need not wait for loads.
        multiplying = form.products * (max(self.m, 64) * self.n // PLANE_AREA + PRODUCT_CYCLES)
        step = max(multiplying, self.step_cycles) if form.is_split else self.step_cycles
        return step + (1 + form.is_split) * gathers * self.gathering_cycles

    def takes(self, form: Format) -> bool:
        """Doubles, split float32s and long sums each need twice the registers for their sums."""
        if self.instruction != "wgmma":  # Its stages have no room for planes.
            return (form.size == 8) == (self.instruction == "dmma") and not form.is_split
        has_room = self.n <= 128 and self.registers >= 168 and not self.alternates
        if form.size == 8:
            return has_room and self.m >= 128
        return has_room or not (form.is_split or form.has_long_sums)


TILES = (
    Tile("wgmma", 128, 256, 1350, 2850, 16000, 130, chunks=4),
    Tile("wgmma", 192, 192, 1480, 2700, 18000, 160, chunks=1),
    Tile("wgmma", 128, 192, 995, 1950, 12000, 270),
    Tile("wgmma", 128, 192, 920, 5300, 24000, 270, chunks=1, alternates=True),
    Tile("wgmma", 192, 128, 1005, 1800, 12000, 280),
    Tile("wgmma", 128, 128, 685, 1250, 8000, 450),
    Tile("wgmma", 128, 64, 455, 1250, 4000, 330),
    Tile("wgmma", 64, 128, 480, 350, 4000, 130, crowd=2),
    Tile("wgmma", 64, 64, 290, 1100, 3000, 380),
    Tile("wgmma", 32, 64, 380, 500, 1500, 300, crowd=3),
    Tile("wgmma", 16, 64, 170, 1700, 3000, 300),
    Tile("wgmma", 16, 32, 150, 1700, 2000, 300),
    Tile("mma", 128, 128, 2000, 8000, 8000, 400),
    Tile("dmma", 128, 64, 2200, 4000, 4000, 400),
)


def instructions_for(capability: tuple[int, int]) -> tuple[str, ...]:
    """`mma.sync` came to stay with Ampere. Only these two have more, at a useful speed."""
    more = {(8, 0): ("mma", "dmma"), (9, 0): ("wgmma", "mma", "dmma")}
    return more.get(capability, ("mma",) if capability >= (8, 0) else ())
