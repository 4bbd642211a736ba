"""The kernel `grouped`, for convolutions in groups."""

from collections.abc import Iterator

from engines.kernel import Plan
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, gemm_source
from engines.opencl.kernels.base import Detail, DeviceKernel
from engines.opencl.model.cost import LaunchCost, Load, Shape, groups_of
from engines.operands.operand import Operands
from engines.ops.configs import KernelInfo
from engines.ops.dtypes import DOUBLES, DTYPES
from engines.ops.gemm_problem import GROUPED, GemmProblem
from engines.ops.problem import Window
from engines.ops.rules import Violation
from engines.planner.overlap import exposed_reading
from engines.planner.tiling import ceil_div

ROWS = 4
CORNER = 1, ROWS, 4  # Of a work-item.
SLOWDOWN = 8  # Beside a tile of `tiled`, since it loads an operand for every few multiply-adds.

GroupedPlan = Plan[GemmProblem, Detail[None]]


class Grouped(DeviceKernel[GemmProblem, None]):
    name = "grouped"
    operations = (GROUPED,)

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        yield from self.check_float64(
            not {problem.accumulator, problem.out_dtype}.isdisjoint(DOUBLES)
        )
        yield from self.footprint(None).check(problem)

    def plans(self, problem: GemmProblem) -> list[GroupedPlan]:
        rates = self.engine.rates
        rate = rates.macs_per_second / rates.slowdowns.get(problem.accumulator, 1) / SLOWDOWN

        def work(shape: Shape) -> LaunchCost:
            share = shape[1] * shape[2] / (problem.m * problem.n)
            mac, moved = problem.operations / 2 / rate, problem.a.nbytes + problem.out_bytes
            reading = exposed_reading(moved / rates.memory_bytes_per_second, mac)
            return LaunchCost(share * mac, share * reading)

        load = Load(work, *CORNER[1:], streams=True)
        return [self.plan(problem, None, KernelInfo(name=self.name), load)]

    def build(self, problem: GemmProblem, config: None) -> Program:
        a, b, columns = problem.a.dtype, problem.b.dtype, problem.n // problem.groups
        is_aligned = problem.n % 4 == 0 and (a == b or DTYPES[a].size == 1)
        defines = arguments.epilogue_defines(problem) | {
            "ROWS": ROWS,
            "A_DTYPE": arguments.DTYPE_CODES[a],
            "B_DTYPE": arguments.DTYPE_CODES[b],
            "IS_ALIGNED": is_aligned,
            "IS_DEPTHWISE": is_aligned and columns == problem.k == 1,
            "IS_SHARED": columns % 4 == 0,
        }
        return self.device.programs.get(self.name, gemm_source(["grouped"], defines))

    def enqueue(
        self, pipeline: Pipeline, plan: GroupedPlan, operands: Operands, part: Window, out: Buffer
    ) -> None:
        problem, threads = plan.problem, self.device.flat_threads
        pipeline.launch(
            plan.program,
            ceil_div(groups_of(map(len, part), CORNER), threads),
            threads,
            *arguments.geometry(problem, part),
            arguments.patches_record(problem.patches, operands),
            arguments.longs(problem.groups),
            device_copies.a_rows(pipeline, problem, operands["a"], part),
            device_copies.whole(pipeline, operands["b"]),
            arguments.epilogue_record(problem, operands),
            *device_copies.epilogue_buffers(pipeline, problem, operands, part),
            out,
        )
