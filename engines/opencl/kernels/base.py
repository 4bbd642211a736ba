"""What all OpenCL kernels share: limits, plans, and the way a window runs."""

import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar, cast

from engines import hurry
from engines.calibration.self_test import KnownAnswer
from engines.errors import DeviceError
from engines.kernel import AnyPlan, Kernel, Launch, Offer, Plan, ProblemT, Terms
from engines.opencl.device import device_copies
from engines.opencl.device.device import device_errors
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.host import DeviceHost
from engines.opencl.model.cost import (
    EPILOGUE_DEPTH,
    LaunchCost,
    Load,
    Pace,
    Shape,
    parts_of,
    schedule,
)
from engines.opencl.model.footprint import Footprint
from engines.opencl.output.results import results_for
from engines.operands.excerpts import Excerpt
from engines.operands.operand import Operand, Operands
from engines.operands.shelf import AMORTISED_OVER
from engines.ops.configs import KernelInfo
from engines.ops.dtypes import ALL_DTYPES, DTYPES
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Window
from engines.ops.rules import Violation
from engines.planner.tiling import ceil_div

ConfigT = TypeVar("ConfigT")


class Detail(NamedTuple, Generic[ConfigT]):
    config: ConfigT
    part_shape: Shape
    corner: Shape  # Every launch begins on a multiple of this, wherever its window does.
    excerpt_shape: Shape | None  # If the operands do not fit the device whole.
    device_bytes: int  # What the job holds there, besides kept forms.
    replays: bool  # Whether it is one part, of nothing but uploads and launches.
    load: Load


class DeviceKernel(Kernel[ProblemT, Detail[ConfigT]]):
    """A subclass builds its programs, and enqueues the commands of one part of a window."""

    engine: DeviceHost
    peak: ClassVar[float] = 4  # Its rate is at most so many times the best that was measured.

    def __init__(self, engine: DeviceHost) -> None:
        self.engine = engine
        self.device = engine.hardware

    @abstractmethod
    def plans(self, problem: ProblemT) -> Sequence[Plan[ProblemT, Detail[ConfigT]]]:
        """At least one, for a valid problem."""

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

    def refit(self, config: ConfigT, problem: ProblemT) -> ConfigT:
        """The same choices, for an excerpt of the problem that they were made for."""
        return config

    def packed_sizes(self, config: ConfigT) -> list[int]:
        return []

    def kept_form(self, problem: ProblemT, config: ConfigT) -> tuple[Hashable, int]:
        """The key and the size of the form that `keep` makes of the weights."""
        return self.device, problem.inputs[str(problem.weights)].stack.nbytes

    def keep(self, plan: Plan[ProblemT, Detail[ConfigT]], b: Operand) -> None:
        device_copies.keep(self.device, self.engine.shelf, b)

    def is_faithful(self, config: ConfigT, operands: Operands) -> bool:
        """False if a window met values that the kernel cannot multiply, so `tiled` must."""
        return True

    def only_launches(self, problem: ProblemT, config: ConfigT) -> bool:
        """Whether `enqueue` needs no commands but uploads and launches, and one form of B."""
        return True

    def estimate(self, problem: ProblemT) -> Sequence[Offer]:
        rates = self.engine.rates
        floor = rates.least_seconds(problem, self.peak)
        floor += min(rates.launch_seconds, rates.replay_seconds)
        return [Offer(floor, partial(self.plans, problem))]

    def compile(self, plan: Plan[ProblemT, Detail[ConfigT]]) -> AnyPlan:
        hurry.need(hurry.BUILD_SECONDS)  # Even a program that is built may wait for another.
        with device_errors():
            if plan.problem.top_k:
                self.engine.selector.program(DTYPES[plan.problem.out_dtype].size)
            return replace(plan, program=self.build(plan.problem, plan.detail.config))

    def give_way(self, plan: AnyPlan, other: AnyPlan) -> AnyPlan:
        """`other`, compiled, to stand in for a plan that cannot run."""
        return (other.staying if plan.stays else other).compiled

    def find_failure(self, self_test: KnownAnswer, plan: AnyPlan) -> str | None:
        """Why the plan does not build or fails its self-test, if it does."""
        try:
            return self_test.run(DeviceKernel.compile(self, plan))
        except DeviceError as error:
            return str(error)

    def launches(self, plan: Plan[ProblemT, Detail[ConfigT]]) -> Iterable[Launch]:
        return (partial(self.run, plan, window) for window in plan.windows())

    def can_record(self, plan: Plan[ProblemT, Detail[ConfigT]]) -> bool:
        return plan.detail.replays

    def staying(self, plan: Plan[ProblemT, Detail[ConfigT]]) -> Plan[ProblemT, Detail[ConfigT]]:
        """It is spared the download, and so may need no parts."""
        if plan.problem.is_copy or plan.problem.out_bytes > self.device.result_bytes:
            return plan
        load = plan.detail.load._replace(stays=True)
        staying = self.plan(plan.problem, plan.detail.config, plan.tiles, load)
        return replace(staying, prepares=plan.prepares)

    def keep_stored(self, plan: Plan[ProblemT, Detail[ConfigT]], operands: Operands) -> None:
        """Whether the weights are kept is the plan's choice. Other stored operands always are."""
        self.engine.make_room(plan.detail.device_bytes)
        for name, operand in operands.items():
            if not operand.origin:
                continue
            if name != plan.problem.weights:
                device_copies.keep(self.device, self.engine.shelf, operand)
            elif plan.prepares:
                self.keep(plan, operand)

    def run(
        self, plan: Plan[ProblemT, Detail[ConfigT]], window: Window, operands: Operands,
        out: Operand,
    ) -> None:  # fmt: skip
        engine, own, read, origin = self.engine, plan, operands, (0, 0, 0)
        with device_errors():
            results = results_for(plan, operands, out, self.device, engine.selector)
            if shape := plan.detail.excerpt_shape:
                excerpt = Excerpt(plan.problem, window, shape)
                own, read = self._plan_excerpt(plan, excerpt), excerpt.operands(operands)
                origin = cast(Shape, tuple(axis.start for axis in excerpt.box))
            self.keep_stored(own, read)  # A part that was cut from an operand is not stored.
            parts = list(parts_of(window, plan.detail.part_shape))
            pipeline = engine.pipeline(overlap=len(parts) > 1)
            for part in parts:
                box = _box_around(part, plan.detail.corner, origin)
                buffer = results.buffer_for(pipeline, box)
                self.enqueue(pipeline, own, read, _moved(box, origin) if shape else box, buffer)
                results.collect(pipeline, buffer, part, box)
            pipeline.end_window()
            if self.is_faithful(own.detail.config, read):
                results.deliver()
            else:
                other = self.give_way(plan, replace(engine.fallback(plan.problem), prepares=False))
                cast(Self, other.kernel).run(other, window, operands, out)

    def _plan_excerpt(
        self, plan: Plan[ProblemT, Detail[ConfigT]], excerpt: Excerpt[ProblemT]
    ) -> Plan[ProblemT, Detail[ConfigT]]:
        config = self.refit(plan.detail.config, excerpt.problem)
        detail, program = plan.detail._replace(config=config), self.build(excerpt.problem, config)
        return replace(plan, problem=excerpt.problem, detail=detail, program=program)

    def footprint(self, config: ConfigT) -> Footprint[ProblemT]:
        return Footprint(self.device, lambda each: self.packed_sizes(self.refit(config, each)))

    def plan(
        self, problem: ProblemT, config: ConfigT, tiles: KernelInfo, load: Load
    ) -> Plan[ProblemT, Detail[ConfigT]]:
        device, rates, footprint = self.device, self.engine.rates, self.footprint(config)
        given = load
        fits, shares, kept_bytes = footprint.fits(problem), self._upload_shares(problem), 0
        if weights := problem.weights:
            key, size = self.kept_form(problem, config)
            # The pieces of a table are planned apart, and each of them fits.
            keeps = self.engine.can_keep(problem, size) and (fits or problem.weights_axis == 0)
            shares[weights] = self.engine.preparing_share(problem, key, size) if keeps else 1.0
            load = load._replace(b_pack_seconds=shares[weights] * load.b_pack_seconds)
            kept_bytes = size * keeps
        uploads = [(shares[name] * x.stack.nbytes, x) for name, x in problem.inputs.items()]
        replays = fits and self.only_launches(problem, config)
        load = load._replace(replays=replays)
        largest = footprint.largest_window(problem, load, fits)
        window, part, seconds = schedule(problem, load, device, rates, uploads, largest)

        excerpt_shape, held = None, problem
        if not fits:
            excerpt_shape = footprint.excerpt_shape(problem, window)
            held = Excerpt.largest(problem, excerpt_shape).problem
            # Parts are copied on the host first, and those of B again for each row of windows.
            again = 2 * (ceil_div(problem.m, window[1]) - 1) * (held.n < problem.n)
            extra = sum(size * (1 + again * ("m" not in x.axes)) for size, x in uploads)
            seconds = seconds._replace(
                transfer=seconds.transfer + extra / rates.upload_bytes_per_second
            )
        results = math.prod(window) * DTYPES[problem.out_dtype].size
        device_bytes = max(sum(footprint.sizes(held)) - kept_bytes, 0) + results
        scratch = device_bytes if device.is_unified or not fits else 0
        terms = Terms(*(each * device.hertz for each in seconds))
        corner, replays = (1, load.row_unit, load.column_unit), replays and part == problem.shape
        detail = Detail(config, part, corner, excerpt_shape, device_bytes, replays, given)
        return Plan(
            self,
            problem,
            tiles,
            1,
            scratch,
            terms,
            window,
            detail,
            kept_bytes > 0,
            stays=load.stays,
        )

    def _upload_shares(self, problem: ProblemT) -> dict[str, float]:
        """Nothing of what is on the device already, and little of what will stay there."""
        shares, (_, _, stored, forms) = {}, problem.context
        for name, (stack, _) in problem.inputs.items():
            will_stay = name in stored and stack.nbytes <= self.engine.shelf.limit
            is_there = (name, self.device) in forms
            shares[name] = 0.0 if is_there else 1 / AMORTISED_OVER if will_stay else 1.0
        return shares

    def loop_work(
        self, problem: GemmProblem, shape: Shape, groups: int, pace: Pace, depth: int
    ) -> LaunchCost:
        """A launch of `groups` that each loop over `depth`, unless memory is slower than that."""
        step = pace.seconds(groups, self.device.units)
        step *= self.engine.rates.slowdowns.get(problem.accumulator, 1.0)
        reading = self.reading_seconds(problem, shape)
        return LaunchCost(step * depth, max(reading - step * depth, 0.0), step * EPILOGUE_DEPTH)

    def reading_seconds(self, problem: GemmProblem, shape: Shape) -> float:
        """To read once what a launch needs of A and B."""
        a, b, (batches, rows, columns) = problem.a, problem.b, shape
        row_bytes = problem.sections * problem.k * ALL_DTYPES[a.dtype].size
        read = min(batches, a.matrices) * rows * row_bytes
        read += min(batches, b.matrices) * columns * b.nbytes // (b.matrices * problem.n)
        return read / self.engine.rates.memory_bytes_per_second

    def check_float64(self, needed: bool) -> Iterator[Violation]:
        if needed and not self.device.has_float64:
            message = f"the job needs float64, which {self.device.name} lacks; use the engine cpu"
            yield Violation("device.float64", "engine", message)


def check_unquantized_b(problem: GemmProblem, kernel: str) -> Iterator[Violation]:
    if form := problem.b.quantize:
        message = f"b is {form.values} with scales, which {kernel} cannot read; use tiled or gemv"
        yield Violation("b.quantize", "b.quantize", message)


def _box_around(part: Window, corner: Shape, origin: Shape) -> Window:
    axes = zip(part, corner, origin, strict=True)
    return Window(*(range(x.start - (x.start - at) % unit, x.stop) for x, unit, at in axes))


def _moved(box: Window, origin: Shape) -> Window:
    return Window(*(range(x.start - at, x.stop - at) for x, at in zip(box, origin, strict=True)))
