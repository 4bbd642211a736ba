"""`gemv`: few rows or few outputs, at the speed of memory. K is split to fill the device."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from engines.kernel import Operands, Plan, Window
from engines.opencl import arguments, mirrors
from engines.opencl.base import Detail, DeviceKernel
from engines.opencl.cost import Load, Pace, Shape, Work, groups_of
from engines.opencl.pipeline import Buffer, Pipeline
from engines.opencl.programs import Program, source_of
from engines.opencl.spans import add_spans, adding_program, adding_seconds, partial_sums
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.problem import GemmProblem
from engines.ops.rules import Violation
from engines.planner.tiling import ceil_div, round_up

if TYPE_CHECKING:
    from engines.opencl.engine import OpenClEngine

COLUMNS, SLICES, THREADS = 64, 8, 128  # Of a work-group, as kernels/gemv.cl has them.
CROWD = 8  # Groups for each compute unit, which keep enough loads in flight.


class Format(NamedTuple):
    blocks: int  # That a work-item fetches at once.
    widening: float  # Operations for each weight.
    slowdown: float  # Against float32, on an H100. Fewer bytes leave more of A in the cache.

    @property
    def step(self) -> int:
        return 4 * self.blocks * SLICES


FORMATS = {
    "float32": Format(2, 0.5, 1.0),
    "float16": Format(4, 1.5, 0.65),
    "bfloat16": Format(4, 1.5, 0.65),
    "int8": Format(4, 2.5, 0.37),
    "int4": Format(8, 2.5, 0.38),
}


class Strip(NamedTuple):
    rows: int  # Of a work-group.
    crowd: int = CROWD  # K is split until each unit has this many groups.


class Programs(NamedTuple):
    multiply: Program
    add_spans: Program


GemvPlan = Plan[GemmProblem, Detail[Strip]]


class Gemv(DeviceKernel[GemmProblem, Strip]):
    name = "gemv"
    operations = ("gemm",)

    def __init__(self, engine: "OpenClEngine") -> None:
        super().__init__(engine)
        # As for `tiled`, a CPU would spend more on compiling variants than they gain.
        self.specialize = not self.device.is_cpu
        self.heights = (1, 2, 4, 8) if self.specialize else (2,)

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        if problem.patches:
            message = "gemv reads no K-sections; use tiled"
            yield Violation("convolution.unsupported", "gemm_info.convolution", message)
        if problem.accumulator != "float32":
            message = f"a is {problem.a.dtype}; gemv takes float32, float16 or bfloat16"
            yield Violation("a.dtype.unsupported", "a", message)
        yield from self.check_float64(problem.out_dtype == "float64")
        yield from self.footprint(Strip(1)).check(problem)

    def estimate(self, problem: GemmProblem) -> list[GemvPlan]:
        rows = next((each for each in self.heights if each >= problem.m), self.heights[-1])
        return [self.plan_strip(problem, Strip(rows))]

    def plan_strip(self, problem: GemmProblem, strip: Strip) -> GemvPlan:
        rates, form = self.engine.rates, _format_of(problem)
        # The tallest strip of float32 was measured. Alone, a group mostly waits for each step.
        measured, plain = (
            rates.paces.get(pace_name(problem.b.transposed), Pace()),
            FORMATS["float32"],
        )
        effort = form.slowdown * (strip.rows + form.widening) / (self.heights[-1] + plain.widening)
        waiting = (plain.step / form.step + effort) / 2
        pace = Pace(measured.alone * waiting, measured.crowded * effort)

        def work(shape: Shape) -> Work:
            groups, span = self._split(problem, strip, shape)
            spans = ceil_div(problem.k, span)
            mac, reading, merge = self.loop_work(problem, shape, groups * spans, pace, span)
            return Work(mac, reading, merge + adding_seconds(rates, shape, spans))

        info = KernelInfo(
            name=self.name, lhs_info=LhsInfo(m0=strip.rows), rhs_info=RhsInfo(n0=COLUMNS)
        )
        return self.plan(problem, strip, info, Load(work, strip.rows, COLUMNS, launches=2))

    def _split(self, problem: GemmProblem, strip: Strip, shape: Shape) -> tuple[int, int]:
        """The groups that cover the outputs once, and the span of K that each takes."""
        groups = groups_of(shape, (1, strip.rows, COLUMNS))
        spans = max(round(strip.crowd * self.device.units / groups), 1)
        return groups, round_up(ceil_div(problem.k, spans), _format_of(problem).step)

    def build(self, problem: GemmProblem, config: Strip) -> Programs:
        a, b, get = problem.a, problem.b, self.device.programs.get
        defines = {
            "ROWS": config.rows,
            "BLOCKS": _format_of(problem).blocks,
            "A_DTYPE": arguments.DTYPE_CODES[a.dtype],
            "WEIGHTS": arguments.weights_code(b),
            "B_TRANSPOSED": b.transposed,
        }
        if self.specialize:
            defines["A_TRANSPOSED"] = a.transposed
            defines["A_ALIGNED"] = a.columns % 4 == 0
            defines["B_ALIGNED"] = b.columns % 4 == 0
        return Programs(
            get("gemv", source_of(["weights", "gemv"], defines)),
            adding_program(self.device, problem),
        )

    def enqueue(
        self, pipeline: Pipeline, plan: GemvPlan, operands: Operands, part: Window, out: Buffer
    ) -> None:
        problem, shape = plan.problem, (len(part.batches), len(part.rows), len(part.columns))
        groups, span = self._split(problem, plan.detail.config, shape)
        spans = ceil_div(problem.k, span)
        partial = partial_sums(pipeline, shape, spans)
        pipeline.launch(
            plan.program.multiply,
            groups * spans,
            THREADS,
            *arguments.geometry(problem, part),
            arguments.longs(span),
            mirrors.a_rows(pipeline, problem, operands["a"], part),
            mirrors.b_columns(pipeline, problem, operands["b"], part),
            partial,
        )
        add_spans(pipeline, plan, operands, part, partial, spans, out)


def pace_name(b_transposed: bool) -> str:
    return "gemv transposed" if b_transposed else "gemv"


def _format_of(problem: GemmProblem) -> Format:
    return FORMATS[problem.b.quantize or problem.b.dtype]
