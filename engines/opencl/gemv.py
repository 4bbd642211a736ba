"""`gemv`: few rows or few outputs, at the speed of memory. K is split to fill the device."""

from typing import TYPE_CHECKING, NamedTuple

from engines.opencl.cost import Load, Pace, Shape, Work, exposed, groups_of
from engines.opencl.programs import source_of
from engines.opencl.spans import adding_program, adding_seconds
from engines.opencl.streamed import Programs, Streamed, StreamedPlan, Strip, reader_defines
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.problem import GemmProblem
from engines.planner.tiling import ceil_div, round_up

if TYPE_CHECKING:
    from engines.opencl.engine import OpenClEngine

COLUMNS, SLICES = 64, 8  # Of a work-group, as kernels/gemv.cl has them.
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


class Gemv(Streamed):
    name = "gemv"

    def __init__(self, engine: "OpenClEngine") -> None:
        super().__init__(engine)
        # As for `tiled`, a CPU would spend more on compiling variants than they gain.
        self.specialize = not self.device.is_cpu
        self.heights = (1, 2, 4, 8) if self.specialize else (2,)

    def estimate(self, problem: GemmProblem) -> list[StreamedPlan]:
        rows = next((each for each in self.heights if each >= problem.m), self.heights[-1])
        return [self.plan_strip(problem, Strip(rows, CROWD))]

    def plan_strip(self, problem: GemmProblem, strip: Strip) -> StreamedPlan:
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
            groups, span = self.split(problem, strip, shape)
            spans = ceil_div(problem.k, span)
            mac, reading, merge = self.loop_work(problem, shape, groups * spans, pace, span)
            if strip.rows > 2:  # Fewer groups fit a unit, so they hide less of each other's waits.
                reading = exposed(self.reading_seconds(problem, shape), mac)
            return Work(mac, reading, merge + adding_seconds(rates, shape, spans))

        info = KernelInfo(
            name=self.name, lhs_info=LhsInfo(m0=strip.rows), rhs_info=RhsInfo(n0=COLUMNS)
        )
        return self.plan(problem, strip, info, Load(work, strip.rows, COLUMNS, launches=2))

    def split(self, problem: GemmProblem, strip: Strip, shape: Shape) -> tuple[int, int]:
        groups = groups_of(shape, (1, strip.rows, COLUMNS))
        spans = max(round(strip.crowd * self.device.units / groups), 1)
        return groups, round_up(ceil_div(problem.k, spans), _format_of(problem).step)

    def build(self, problem: GemmProblem, config: Strip) -> Programs:
        defines = reader_defines(problem, config.rows, self.specialize)
        defines["BLOCKS"] = _format_of(problem).blocks
        source = source_of(["weights", "reader", "gemv"], defines)
        return Programs(
            self.device.programs.get("gemv", source), adding_program(self.device, problem)
        )


def pace_name(b_transposed: bool) -> str:
    return "gemv transposed" if b_transposed else "gemv"


def _format_of(problem: GemmProblem) -> Format:
    return FORMATS[problem.b.quantize or problem.b.dtype]
