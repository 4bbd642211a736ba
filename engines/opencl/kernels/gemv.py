"""`gemv`: few rows or few outputs, at the speed of memory. K is split to fill the device."""

from engines.kernel import AnyPlan
from engines.opencl.device.programs import source_of
from engines.opencl.host import DeviceHost
from engines.opencl.kernels.split_k import adding_program, adding_seconds, splits_for
from engines.opencl.kernels.streamed import (
    THREADS,
    Programs,
    Streamed,
    StreamedPlan,
    Strip,
    options_for,
    reader_defines,
)
from engines.opencl.model.cost import LaunchCost, Load, Pace, Shape, groups_of
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.gemm_problem import GemmProblem
from engines.planner.overlap import exposed_reading
from engines.planner.tiling import ceil_div, round_up

COLUMNS, SLICES = 64, 8  # Of a work-group, as source/gemv.cl has them.
# The groups that share a compute unit, by their rows. Left to itself, NVIDIA's compiler takes
# too many registers for that, or too few to keep its loads in flight.
CROWDS = {1: 7, 2: 4, 4: 4, 8: 4}
LOP3_CAPABILITY = 5, 0
BLOCKS, USUAL_BLOCKS = {"float32": 2, "int4": 8}, 4  # Fetched at once.
NARROW_NORM = 1.5  # Between 1, where reading and widening add up, and the longer of the two.
WEIGHT_ROWS = 0.75  # Reading and widening a weight takes as long as this many rows' arithmetic.


class Gemv(Streamed):
    name = "gemv"

    def __init__(self, engine: DeviceHost) -> None:
        super().__init__(engine)
        # As for `tiled`, a CPU would spend more on compiling variants than they gain.
        self.specialize = not self.device.is_cpu
        self.heights = tuple(CROWDS) if self.specialize else (2,)

    def plans(self, problem: GemmProblem) -> list[StreamedPlan]:
        rows = next((each for each in self.heights if each >= problem.m), self.heights[-1])
        return [self.plan_strip(problem, Strip(rows, CROWDS[rows]))]

    def plan_strip(self, problem: GemmProblem, strip: Strip) -> StreamedPlan:
        rates = self.engine.rates
        # The tallest strip of float32 was measured. Alone, a group mostly waits for each step.
        measured = rates.paces.get(pace_name(problem.b.transposed), Pace())
        effort = (strip.rows + WEIGHT_ROWS) / (self.heights[-1] + WEIGHT_ROWS)
        waiting = (BLOCKS["float32"] / _blocks_of(problem) + effort) / 2
        pace = Pace(measured.alone * waiting, measured.crowded * effort)

        def work(shape: Shape) -> LaunchCost:
            groups, split = self.divide(problem, strip, shape)
            splits = ceil_div(problem.k, split)
            mac, reading, merge = self.loop_work(problem, shape, groups * splits, pace, split)
            if problem.b.quantize:  # Widening takes about as long as reading, and hides it badly.
                reading = exposed_reading(self.reading_seconds(problem, shape), mac, NARROW_NORM)
            return LaunchCost(mac, reading, merge + adding_seconds(rates, shape, splits))

        info = KernelInfo(
            name=self.name, lhs_info=LhsInfo(m0=strip.rows), rhs_info=RhsInfo(n0=COLUMNS)
        )
        return self.plan(problem, strip, info, Load(work, strip.rows, COLUMNS, launches=2))

    def divide(self, problem: GemmProblem, strip: Strip, shape: Shape) -> tuple[int, int]:
        groups = groups_of(shape, (1, strip.rows, COLUMNS))
        splits = splits_for(groups, strip.crowd * self.device.units) if strip.crowd else 1
        return groups, round_up(ceil_div(problem.k, splits), 4 * _blocks_of(problem) * SLICES)

    def compile(self, plan: StreamedPlan) -> AnyPlan:
        """A variant with more registers than the self-test's may be refused its groups."""
        if (compiled := super().compile(plan)).program.multiply.max_threads >= THREADS:
            return compiled
        return self.give_way(plan, self.engine.fallback(plan.problem))

    def build(self, problem: GemmProblem, config: Strip) -> Programs:
        defines = reader_defines(problem, config.rows, self.specialize)
        defines["BLOCKS"] = _blocks_of(problem)
        defines["HAS_LOP3"] = self.device.capability >= LOP3_CAPABILITY
        options = options_for(CROWDS[config.rows]) if self.device.vendor == "nvidia" else []
        source = source_of(["weights", "reader", "gemv"], defines | {"IS_CAPPED": bool(options)})
        multiply = self.device.programs.get("gemv", source, options)
        return Programs(multiply, adding_program(self.device, problem))


def pace_name(b_transposed: bool) -> str:
    return "gemv transposed" if b_transposed else "gemv"


def _blocks_of(problem: GemmProblem) -> int:
    b = problem.b
    return BLOCKS.get(b.quantize.values if b.quantize else b.dtype, USUAL_BLOCKS)
