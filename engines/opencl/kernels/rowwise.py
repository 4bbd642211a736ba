"""The kernel `rowwise`, for `normalize` and `softmax`."""

from collections.abc import Iterator

from engines.kernel import Plan
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, gemm_source
from engines.opencl.kernels.base import Detail
from engines.opencl.kernels.elementwise import ElementwiseKernel
from engines.operands.operand import Operands
from engines.ops.gemm_problem import FloatEpilogue
from engines.ops.problem import Window
from engines.ops.rowwise import RowProblem
from engines.ops.rules import Violation
from engines.ops.scalars import Scalars
from engines.planner.tiling import ceil_div

ITEM_ELEMENTS = 16  # Of a row. Fewer would not repay a work-item's start.


class Rowwise(ElementwiseKernel[RowProblem]):
    name = "rowwise"
    operations = ("normalize", "softmax")

    @property
    def specialize(self) -> bool:
        """A CPU would take longer to compile a program for each pair of dtypes than it gained."""
        return not self.device.is_cpu

    @property
    def _threads(self) -> int:
        return 1 << self.device.flat_threads.bit_length() - 1

    def validate(self, problem: RowProblem) -> Iterator[Violation]:
        yield from self.check_float64(problem.accumulator == "float64")
        yield from self.footprint(None).check(problem)

    def build(self, problem: RowProblem, config: None) -> Program:
        defines = {"STORED": arguments.DTYPE_CODES[problem.accumulator], "THREADS": self._threads}
        is_short = problem.n <= ITEM_ELEMENTS * self._threads
        defines |= {"ACTIVATED": False, "HELD": is_short * ITEM_ELEMENTS // 4}
        defines |= {kind.upper(): kind == problem.kind for kind in ("softmax", "layer", "l2")}
        mask, codes = dict(problem.stacks).get("mask"), arguments.DTYPE_CODES
        known = {"A_DTYPE": codes[problem.dtype], "OUT_DTYPE": codes[problem.result]}
        known |= {"HAS_MASK": bool(mask), "MASK_STEP": bool(mask and mask.columns > 1)}
        in_quads = self.specialize and is_short and problem.n % 4 == 0
        defines |= {name: value * in_quads for name, value in {**known, "IN_QUADS": 1}.items()}
        defines["IS_AMPERE_OR_LATER"] = self.device.capability >= (8, 0)
        return self.device.programs.get("rowwise", gemm_source(["rowwise"], defines))

    def enqueue(
        self, pipeline: Pipeline, plan: Plan[RowProblem, Detail[None]], operands: Operands,
        part: Window, out: Buffer,
    ) -> None:  # fmt: skip
        problem, stacks, x = plan.problem, dict(plan.problem.stacks), arguments.scalars_of(operands)
        rows, count = part._replace(columns=range(problem.n)), len(part.batches) * len(part.rows)
        read = {x: device_copies.elements(pipeline, operands[x], stacks[x], rows) for x in stacks}
        team = min(1 << (ceil_div(problem.n, ITEM_ELEMENTS) - 1).bit_length(), self._threads)
        epilogue = FloatEpilogue(problem.result, c=stacks.get("mask", stacks["a"]))
        scalars = Scalars(alpha_real=x.scale, beta_real=x.epsilon)
        pipeline.launch(
            plan.program, ceil_div(count * team, self._threads), self._threads,
            arguments.box_record(part), arguments.stack_record(stacks["a"]),
            arguments.float_record(epilogue, problem.accumulator, scalars), arguments.longs(team),
            *map(read.get, ("a", "mask", "weight", "bias")), out,
        )  # fmt: skip
