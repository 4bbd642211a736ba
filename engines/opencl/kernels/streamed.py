"""What kernels share that read A and B where they lie, over splits of K (source/reader.cl)."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from engines.kernel import Plan
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.device import UNIT_REGISTERS
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program
from engines.opencl.kernels.base import Detail, DeviceKernel
from engines.opencl.kernels.split_k import partial_sums, reduce_splits
from engines.opencl.model.cost import Shape
from engines.operands.operand import Operands
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Window
from engines.ops.rules import Violation
from engines.planner.tiling import ceil_div

THREADS = 128  # Of a work-group.


class Strip(NamedTuple):
    rows: int  # Of a work-group.
    crowd: int  # K is split until each unit has this many groups.


class Programs(NamedTuple):
    multiply: Program
    reduce_splits: Program


StreamedPlan = Plan[GemmProblem, Detail[Strip]]


class Streamed(DeviceKernel[GemmProblem, Strip]):
    operations = ("gemm",)

    @abstractmethod
    def divide(self, problem: GemmProblem, strip: Strip, shape: Shape) -> tuple[int, int]:
        """The groups that cover the outputs once, and the split of K that each takes."""

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        if problem.patches:
            message = f"{self.name} reads no K-sections; use tiled"
            yield Violation("convolution.unsupported", "gemm_info.convolution", message)
        if problem.accumulator != "float32":
            message = f"a is {problem.a.dtype}; {self.name} takes float32, float16 or bfloat16"
            yield Violation("a.dtype.unsupported", "a", message)
        yield from self.check_float64(problem.out_dtype == "float64")
        yield from self.footprint(Strip(1, 1)).check(problem)

    def enqueue(
        self, pipeline: Pipeline, plan: StreamedPlan, operands: Operands, part: Window, out: Buffer
    ) -> None:
        problem, shape = plan.problem, (len(part.batches), len(part.rows), len(part.columns))
        groups, split = self.divide(problem, plan.detail.config, shape)
        splits = ceil_div(problem.k, split)
        partial = partial_sums(pipeline, shape, splits)
        pipeline.launch(
            plan.program.multiply,
            groups * splits,
            THREADS,
            *arguments.geometry(problem, part),
            device_copies.a_rows(pipeline, problem, operands["a"], part),
            device_copies.b_columns(pipeline, problem, operands["b"], part),
            arguments.longs(split),
            partial,
        )
        reduce_splits(pipeline, plan, operands, part, partial, splits, out)


def registers_for(crowd: int) -> int:
    """Of a work-item. Given a few more, the compiler would leave a group to a second wave."""
    return min(UNIT_REGISTERS // (crowd * THREADS) // 8 * 8, 255)


def options_for(crowd: int) -> list[str]:
    """For NVIDIA's compiler. See IS_CAPPED in source/common.cl."""
    return [f"-cl-nv-maxrregcount={registers_for(crowd)}"]


def reader_defines(problem: GemmProblem, rows: int, specialize: bool = True) -> dict[str, int]:
    a, b = problem.a, problem.b
    defines = {
        "ROWS": rows,
        "A_DTYPE": arguments.DTYPE_CODES[a.dtype],
        **arguments.weights_defines(b),
        "B_TRANSPOSED": b.transposed,
        "LONG_SUMS": problem.has_long_sums,
    }
    if specialize:
        defines["A_TRANSPOSED"] = a.transposed
        defines["A_ALIGNED"] = a.columns % 4 == 0
        defines["B_ALIGNED"] = b.columns % 4 == 0
    return defines
