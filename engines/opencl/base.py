"""What all OpenCL kernels share: limits, plans, and the way a window runs."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from engines.kernel import Kernel, Operand, Operands, Phases, Plan, ProblemT, Terms, Window
from engines.opencl.cost import EPILOGUE_DEPTH, Load, Pace, Shape, Work, parts_of, schedule
from engines.opencl.device import device_errors
from engines.opencl.mirrors import whole
from engines.opencl.pipeline import Buffer, Pipeline
from engines.ops.configs import KernelInfo
from engines.ops.dtypes import DTYPES
from engines.ops.problem import FloatEpilogue, GemmProblem, Problem
from engines.ops.rules import Violation

if TYPE_CHECKING:
    from engines.opencl.engine import OpenClEngine

ConfigT = TypeVar("ConfigT")

WINDOW_BYTES = 1 << 30  # More results than any bus carries in one window.


class Detail(NamedTuple, Generic[ConfigT]):
    config: ConfigT
    part_shape: Shape
    corner: Shape  # Every launch begins on a multiple of this, wherever its window does.


class DeviceKernel(Kernel[ProblemT, Detail[ConfigT]]):
    """A subclass builds its programs, and enqueues the commands of one part of a window."""

    engine: "OpenClEngine"

    def __init__(self, engine: "OpenClEngine") -> None:
        self.engine = engine
        self.device = engine.hardware

    @abstractmethod
    def build(self, problem: ProblemT, config: ConfigT) -> object:
        """Return what `enqueue` finds as `plan.program`."""

    @abstractmethod
    def enqueue(
        self,
        pipeline: Pipeline,
        plan: Plan[ProblemT, Detail[ConfigT]],
        operands: Operands,
        part: Window,
        out: Buffer,
    ) -> None:
        """Upload what `part` reads, and launch what writes it densely to `out`."""

    def make_resident(
        self, pipeline: Pipeline, plan: Plan[ProblemT, Detail[ConfigT]], b: Operand
    ) -> None:
        whole(pipeline, b)

    def compile(self, plan: Plan[ProblemT, Detail[ConfigT]]) -> object:
        with device_errors():
            return self.build(plan.problem, plan.detail.config)

    def prepare(self, plan: Plan[ProblemT, Detail[ConfigT]], b: Operand) -> None:
        with device_errors(), Pipeline(self.device, overlap=False) as pipeline:
            self.make_resident(pipeline, plan, b)

    def run(
        self,
        plan: Plan[ProblemT, Detail[ConfigT]],
        operands: Operands,
        window: Window,
        out: Operand,
    ) -> Phases:
        parts = list(parts_of(window, plan.detail.part_shape))
        with device_errors():
            with Pipeline(self.device, overlap=len(parts) > 1) as pipeline:
                for part in parts:
                    edges = zip(part, plan.detail.corner, strict=True)
                    box = Window(*(range(x.start - x.start % unit, x.stop) for x, unit in edges))
                    results = pipeline.scratch(math.prod(map(len, box)) * out.host.itemsize)
                    self.enqueue(pipeline, plan, operands, box, results)
                    pipeline.download(out.host, part, results, box)
            return pipeline.phases

    def plan(
        self,
        problem: ProblemT,
        config: ConfigT,
        tiles: KernelInfo,
        load: Load,
        packed_bytes: int = 0,
    ) -> Plan[ProblemT, Detail[ConfigT]]:
        device = self.device
        window, part, seconds = schedule(problem, load, device, self.engine.rates)
        results = window[0] * window[1] * window[2] * DTYPES[problem.out_dtype].size
        copies = problem.a.nbytes + problem.b.nbytes + load.other_bytes
        scratch = packed_bytes + results + (copies if device.is_unified else 0)
        terms = Terms(*(each * device.hertz for each in seconds))
        detail = Detail(config, part, (1, load.row_unit, load.column_unit))
        return Plan(self, problem, tiles, 1, scratch, terms, window, detail)

    def loop_work(
        self, problem: GemmProblem, shape: Shape, groups: int, pace: Pace, depth: int
    ) -> Work:
        """A launch of `groups` that each loop over `depth`, unless memory is slower than that."""
        rates, (batches, rows, columns) = self.engine.rates, shape
        step = pace.seconds(groups, self.device.units)
        step *= rates.slowdowns.get(problem.accumulator, 1.0)
        lines = min(batches, problem.a.count) * rows + min(batches, problem.b.count) * columns
        reading = lines * depth * DTYPES[problem.a.dtype].size / rates.memory_bytes_per_second
        return Work(step * depth, max(reading - step * depth, 0.0), step * EPILOGUE_DEPTH)

    def check_float64(self, needed: bool) -> Iterator[Violation]:
        if needed and not self.device.has_float64:
            message = f"the job needs float64, which {self.device.name} lacks; use the engine cpu"
            yield Violation("device.float64", "engine", message)

    def check_memory(self, problem: Problem, others: Sequence[int] = ()) -> Iterator[Violation]:
        """`others` are the sizes of buffers besides A, B and the result."""
        device, sizes = self.device, [problem.a.nbytes, problem.b.nbytes, *others]
        if max(sizes) > device.max_buffer_bytes:
            seen, limit = f"a buffer of {max(sizes)} bytes", device.max_buffer_bytes
        elif (total := sum(sizes) + min(problem.out_bytes, WINDOW_BYTES)) > device.memory_bytes:
            seen, limit = f"{total} bytes", device.memory_bytes
        else:
            return
        message = f"the job needs {seen}; {device.name} allows {limit}"
        yield Violation("device.memory", "engine", message)


def addend_bytes(problem: GemmProblem) -> int:
    epilogue = problem.epilogue
    return epilogue.c.nbytes if isinstance(epilogue, FloatEpilogue) and epilogue.c else 0
