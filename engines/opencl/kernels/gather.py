"""The kernel `gather`, which makes the copies of `take` and `view`."""

from collections.abc import Iterator

from engines.kernel import Plan
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, source_of
from engines.opencl.kernels.base import Detail
from engines.opencl.kernels.elementwise import ElementwiseKernel
from engines.opencl.model.cost import groups_of
from engines.operands.operand import Operands
from engines.ops.dtypes import DTYPES
from engines.ops.gather import GatherProblem
from engines.ops.problem import Window
from engines.ops.rules import Violation
from engines.planner.tiling import ceil_div


class Gather(ElementwiseKernel[GatherProblem]):
    name = "gather"
    operations = ("take", "view")

    def validate(self, problem: GatherProblem) -> Iterator[Violation]:
        return self.footprint(None).check(problem)

    def build(self, problem: GatherProblem, config: None) -> Program:
        defines = {"SIZE": DTYPES[problem.out_dtype].size}
        return self.device.programs.get("gather", source_of(["gather"], defines))

    def enqueue(
        self, pipeline: Pipeline, plan: Plan[GatherProblem, Detail[None]], operands: Operands,
        part: Window, out: Buffer,
    ) -> None:  # fmt: skip
        problem, threads = plan.problem, self.device.flat_threads
        units = groups_of(map(len, part), (1, 1, 16 // DTYPES[problem.out_dtype].size))
        pipeline.launch(
            plan.program, ceil_div(units, threads), threads,
            arguments.box_record(part), arguments.longs(problem.row_stride, problem.column_stride),
            *(device_copies.whole(pipeline, operands[name]) for name in problem.inputs), out,
        )  # fmt: skip
