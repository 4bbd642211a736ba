"""The kernel `add`."""

from collections.abc import Iterator

from engines.kernel import Plan
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, gemm_source
from engines.opencl.kernels.base import Detail
from engines.opencl.kernels.elementwise import ElementwiseKernel
from engines.operands.operand import Operands
from engines.ops.add import AddProblem
from engines.ops.dtypes import DOUBLES
from engines.ops.gemm_problem import FloatEpilogue
from engines.ops.problem import Window
from engines.ops.rules import Violation
from engines.planner.tiling import ceil_div


class Add(ElementwiseKernel[AddProblem]):
    name = "add"
    operations = ("add",)

    def validate(self, problem: AddProblem) -> Iterator[Violation]:
        yield from self.check_float64(problem.accumulator in DOUBLES)
        yield from self.footprint(None).check(problem)

    def build(self, problem: AddProblem, config: None) -> Program:
        stored = arguments.DTYPE_CODES[problem.accumulator]
        defines = {"STORED": stored, "ACTIVATED": problem.activation != "identity"}
        return self.device.programs.get("add", gemm_source(["add"], defines))

    def enqueue(
        self, pipeline: Pipeline, plan: Plan[AddProblem, Detail[None]], operands: Operands,
        part: Window, out: Buffer,
    ) -> None:  # fmt: skip
        problem, stacks, threads = plan.problem, dict(plan.problem.stacks), self.device.flat_threads
        epilogue = FloatEpilogue(problem.result, c=stacks.get("b"), activation=problem.activation)
        read = {x: device_copies.elements(pipeline, operands[x], stacks[x], part) for x in stacks}
        quads = len(part.batches) * len(part.rows) * ceil_div(len(part.columns), 4)
        pipeline.launch(
            plan.program, ceil_div(quads, threads), threads,
            arguments.box_record(part), arguments.stack_record(stacks["a"]),
            arguments.float_record(epilogue, problem.accumulator, arguments.scalars_of(operands)),
            read["a"], read.get("b"), out,
        )  # fmt: skip
