"""`tensor_gemv`: a few octets of rows on the tensor cores, with both operands cut in registers."""

from collections.abc import Iterator

from engines.calibration.self_test import SelfTest
from engines.opencl.device.programs import source_of
from engines.opencl.kernels.base import check_unquantized_b
from engines.opencl.kernels.split_k import adding_program, adding_seconds
from engines.opencl.kernels.streamed import (
    Programs,
    Streamed,
    StreamedPlan,
    Strip,
    options_for,
    reader_defines,
)
from engines.opencl.kernels.tensor_core.self_tested import SelfTested, Variant
from engines.opencl.kernels.tensor_core.shapes import TERMS, term_products
from engines.opencl.kernels.tensor_core.warps import STEP, WARPS, split_depth
from engines.opencl.model.cost import LaunchCost, Load, Shape, groups_of
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.gemm_problem import GemmProblem
from engines.ops.rules import Violation
from engines.planner.overlap import exposed_reading
from engines.planner.tiling import ceil_div

WARP_COLUMNS = 64
COLUMNS = WARPS * WARP_COLUMNS
HALF_STRIPS = Strip(8, 4), Strip(16, 3)
STRIPS = {"float32": (Strip(8, 3), Strip(16, 2)), "float16": HALF_STRIPS, "bfloat16": HALF_STRIPS}
# Hopper's cycles for one step of a group: to cut B into terms, and for each product of each octet.
CUTTING_CYCLES, PRODUCT_CYCLES = {"float32": 540, "float16": 540, "bfloat16": 180}, 85
OVERLAP_NORM = 4  # As measured: its reading hides better than that of the kernels with a ring.
LONE_STEP_CYCLES = 2500
SELF_TEST_SIZE = 19, 264, 296  # Over a strip, a group and a split. Rows are aligned, as most are.


class TensorGemv(Streamed, SelfTested[Strip]):
    name = "tensor_gemv"

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        yield from super().validate(problem)
        yield from check_unquantized_b(problem, self.name)
        if self.name in self.engine.dropped:
            message = f"a is {problem.a.dtype}, which tensor_gemv cannot multiply here; use gemv"
            yield Violation("a.dtype.unsupported", "a", message)

    def plans(self, problem: GemmProblem) -> list[StreamedPlan]:
        short, tall = STRIPS[problem.b.dtype]
        return [self.plan_strip(problem, short if problem.m <= short.rows else tall)]

    def plan_strip(self, problem: GemmProblem, strip: Strip) -> StreamedPlan:
        rates, cycles = self.engine.rates, _step_cycles(problem, strip)

        def work(shape: Shape) -> LaunchCost:
            groups, split = self.divide(problem, strip, shape)
            splits = ceil_div(problem.k, split)
            step = max(ceil_div(groups * splits, self.device.units) * cycles, LONE_STEP_CYCLES)
            mac = split / STEP * step / self.device.hertz
            reading = exposed_reading(self.reading_seconds(problem, shape), mac, OVERLAP_NORM)
            return LaunchCost(mac, reading, adding_seconds(rates, shape, splits))

        info = KernelInfo(
            name=self.name, lhs_info=LhsInfo(m0=strip.rows), rhs_info=RhsInfo(n0=WARP_COLUMNS)
        )
        return self.plan(problem, strip, info, Load(work, strip.rows, WARP_COLUMNS, launches=2))

    def divide(self, problem: GemmProblem, strip: Strip, shape: Shape) -> tuple[int, int]:
        groups = groups_of(shape, (1, strip.rows, COLUMNS))
        return groups, split_depth(problem.k, groups, strip.crowd * self.device.units)

    def variant(self, problem: GemmProblem, config: Strip) -> Variant:
        return Variant(self.name, (problem.a.dtype, problem.b.dtype, problem.b.transposed, config))

    def self_test(self, problem: GemmProblem, config: Strip) -> tuple[SelfTest, StreamedPlan]:
        a, b = problem.a, problem.b
        self_test = SelfTest((a.dtype, b.dtype), SELF_TEST_SIZE, transpose_b=b.transposed)
        return self_test, self.plan_strip(self_test.problem, config)

    def build(self, problem: GemmProblem, config: Strip) -> Programs:
        source, options = source_for(defines_for(problem, config)), options_for(config.crowd)
        multiply = self.device.programs.get(self.name, source, options)
        return Programs(multiply, adding_program(self.device, problem))


def defines_for(problem: GemmProblem, strip: Strip) -> dict[str, int]:
    b = problem.b
    return reader_defines(problem, strip.rows // 8) | {
        "A_TERMS": TERMS[problem.a.dtype],
        "B_TERMS": TERMS[b.dtype],
        "PAIRED": b.transposed and b.dtype != "float32" and problem.k % 8 == 0,
        "WARPS": WARPS,
    }


def source_for(defines: dict[str, int]) -> str:
    return source_of(["weights", "reader", "warp", "terms", "tile_sums", "tensor_gemv"], defines)


def _step_cycles(problem: GemmProblem, strip: Strip) -> int:
    a_terms, b_terms = TERMS[problem.a.dtype], TERMS[problem.b.dtype]
    multiplying = strip.rows // 8 * term_products(a_terms, b_terms) * PRODUCT_CYCLES
    return CUTTING_CYCLES[problem.b.dtype] + multiplying
