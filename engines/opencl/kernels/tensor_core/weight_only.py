"""`weight_only`: a narrow B on the tensor cores, widened in registers as it streams by."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from engines.calibration.self_test import SelfTest
from engines.kernel import Plan
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, gemm_source
from engines.opencl.kernels.base import Detail
from engines.opencl.kernels.streamed import options_for, registers_for
from engines.opencl.kernels.tensor_core.division import STARTING_CYCLES
from engines.opencl.kernels.tensor_core.self_tested import SelfTested, Variant
from engines.opencl.kernels.tensor_core.shapes import TERMS
from engines.opencl.kernels.tensor_core.warps import STEP, WARPS
from engines.opencl.model.cost import LaunchCost, Load, Shape, groups_of
from engines.operands.operand import Operands
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Window
from engines.ops.quantized import PANEL_COLUMNS, Format
from engines.ops.rules import Violation
from engines.planner.overlap import exposed_reading
from engines.planner.tiling import ceil_div

OCTETS = 1, 2, 4
CROWD = 2  # A unit holds eight warps. With more, fewer of its registers would be left for loads.
UNIT_WARPS = CROWD * WARPS
MOST_STEPS = 4  # Of a batch.
SPARE_REGISTERS = 64  # For widened weights, terms and addresses.
# A scheduler's cycles for a step, by its instructions: to widen it, and for each term of an octet.
WIDENING_CYCLES = {"int4": 130, "int8": 200, "float8_e4m3fn": 150, "float8_e5m2": 200}
TERM_CYCLES, SCHEDULERS = 90, 4
OVERLAP_NORM = 1.5  # Its loads wait for a batch of products, and those for a batch of loads.
WAVE_CYCLES = 3000  # For the first loads, and for the epilogue.


class Strip(NamedTuple):
    octets: int  # Of rows.
    warps: int = UNIT_WARPS  # Of a work-group.

    @property
    def rows(self) -> int:
        return 8 * self.octets


WeightPlan = Plan[GemmProblem, Detail[Strip]]


class WeightOnly(SelfTested[Strip]):
    name = "weight_only"
    operations = ("gemm",)

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        if not (violations := [*check_narrow_b(problem, self)]):
            yield from self.footprint(Strip(1)).check(problem)
        yield from violations

    def plans(self, problem: GemmProblem) -> list[WeightPlan]:
        strips = (Strip(octets, UNIT_WARPS // x) for octets in OCTETS for x in (1, 2, 4))
        best = min(strips, key=lambda strip: sum(self._work(problem, strip, problem.shape)))
        return [self.plan_strip(problem, best)]

    def plan_strip(self, problem: GemmProblem, strip: Strip) -> WeightPlan:
        info = KernelInfo(
            name=self.name, lhs_info=LhsInfo(m0=strip.rows), rhs_info=RhsInfo(n0=PANEL_COLUMNS)
        )
        load = Load(lambda shape: self._work(problem, strip, shape), strip.rows, PANEL_COLUMNS)
        return self.plan(problem, strip, info, load)

    def _work(self, problem: GemmProblem, strip: Strip, shape: Shape) -> LaunchCost:
        device, form = self.device, cast(Format, problem.b.quantize)
        warps = groups_of(shape, (1, strip.rows, PANEL_COLUMNS)) * strip.warps
        step = WIDENING_CYCLES[form.values] + strip.octets * TERMS[problem.a.dtype] * TERM_CYCLES
        wave = (
            WAVE_CYCLES + ceil_div(problem.k, STEP * strip.warps) * step * UNIT_WARPS / SCHEDULERS
        )
        mac = ceil_div(warps, UNIT_WARPS * device.units) * wave / device.hertz
        reading = exposed_reading(self.reading_seconds(problem, shape), mac, OVERLAP_NORM)
        return LaunchCost(mac, reading, STARTING_CYCLES / device.hertz)

    def variant(self, problem: GemmProblem, config: Strip) -> Variant:
        return Variant(
            self.name, (problem.a.dtype, problem.b.quantize, _is_aligned(problem), config)
        )

    def self_test(self, problem: GemmProblem, config: Strip) -> tuple[SelfTest, WeightPlan]:
        """Over a strip and a panel, and a batch of steps."""
        k = _batch_for(problem, config) * config.warps * STEP + (40 if _is_aligned(problem) else 45)
        size, dtypes = (config.rows + 3, 72, k), (problem.a.dtype, problem.a.dtype)
        self_test = SelfTest(dtypes, size, problem.b.quantize)
        return self_test, self.plan_strip(self_test.problem, config)

    def build(self, problem: GemmProblem, config: Strip) -> Program:
        source = source_for(defines_for(problem, config))
        return self.device.programs.get(self.name, source, options_for(CROWD))

    def enqueue(
        self, pipeline: Pipeline, plan: WeightPlan, operands: Operands, part: Window, out: Buffer
    ) -> None:
        problem = plan.problem
        pipeline.launch(
            plan.program,
            groups_of(map(len, part), plan.detail.corner),
            32 * plan.detail.config.warps,
            arguments.box_record(part),
            arguments.stack_record(problem.a),
            device_copies.a_rows(pipeline, problem, operands["a"], part),
            device_copies.b_columns(pipeline, problem, operands["b"], part),
            arguments.epilogue_record(problem, operands),
            *device_copies.epilogue_buffers(pipeline, problem, operands, part),
            out,
        )


def check_narrow_b(problem: GemmProblem, kernel: SelfTested[Any]) -> Iterator[Violation]:
    if not (form := problem.b.quantize):
        message = f"b is not narrow, and {kernel.name} reads nothing else; use tensor_core"
        yield Violation("b.quantize", "b.quantize", message)
        return
    if form.zero_points == "reals":
        message = f"{kernel.name} takes a zero_point only in the integer dtype of b; use gemv"
        yield Violation("b.quantize", "b.zero_point", message)
    if kernel.name in kernel.engine.dropped:
        message = f"a is {problem.a.dtype}, which {kernel.name} cannot multiply here; use tiled"
        yield Violation("a.dtype.unsupported", "a", message)
    yield from kernel.check_float64(problem.out_dtype == "float64")


def _batch_for(problem: GemmProblem, strip: Strip) -> int:
    """As many steps as a lane's registers hold twice over."""
    form, size = cast(Format, problem.b.quantize), DTYPES[problem.a.dtype].size
    head, values = form.head_bytes // 32, form.row_bytes // form.row_depth // 4
    step = values + 2 * strip.octets * size + (head if form.group else 0)
    room = registers_for(CROWD) - SPARE_REGISTERS - 16 * strip.octets - (0 if form.group else head)
    return max(min(room // (2 * step), MOST_STEPS), 1)


def defines_for(problem: GemmProblem, strip: Strip) -> dict[str, int]:
    return {
        **arguments.epilogue_defines(problem),
        **arguments.weights_defines(problem.b),
        "OCTETS": strip.octets,
        "BATCH": _batch_for(problem, strip),
        "WARPS": UNIT_WARPS,
        "ALIGNED": _is_aligned(problem),
        "A_DTYPE": arguments.DTYPE_CODES[problem.a.dtype],
        "TERMS": TERMS[problem.a.dtype],
        "HAS_LOP3": True,
    }


def source_for(defines: dict[str, int]) -> str:
    files = ["weights", "warp", "widening", "terms", "tile_sums", "weight_only"]
    return gemm_source(files, defines)


def _is_aligned(problem: GemmProblem) -> bool:
    return not problem.a.transposed and problem.k % 8 == 0
