"""`tensor_scaled`: a narrow B on Hopper's tensor cores, against floats or against fp8."""

import math
from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

from engines.calibration.self_test import SelfTest
from engines.kernel import Plan
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program
from engines.opencl.host import DeviceHost
from engines.opencl.kernels.base import Detail
from engines.opencl.kernels.tensor_core.division import Dealer, Work
from engines.opencl.kernels.tensor_core.kernel import FLAG_COMMANDS
from engines.opencl.kernels.tensor_core.lines import Lines, Packers
from engines.opencl.kernels.tensor_core.maps import Map, build_writer, write_maps
from engines.opencl.kernels.tensor_core.ptx import Retarget
from engines.opencl.kernels.tensor_core.scaled_tiles import TILES, Config, configs_for, source_for
from engines.opencl.kernels.tensor_core.self_tested import SelfTested, Variant
from engines.opencl.kernels.tensor_core.shuffled import STEP, Shuffled
from engines.opencl.kernels.tensor_core.weight_only import check_narrow_b
from engines.opencl.model.cost import LaunchCost, Load, Shape, groups_of
from engines.operands.operand import Operand, Operands
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import FLOAT8_PRODUCT, GemmProblem
from engines.ops.problem import Window
from engines.ops.rules import Violation

SELF_TEST_STEPS = 3


class Programs(NamedTuple):
    multiply: Program
    write_maps: Program
    packers: Packers
    shuffle: Program


ScaledPlan = Plan[GemmProblem, Detail[Config]]


class TensorScaled(SelfTested[Config]):
    name = "tensor_scaled"
    operations = ("gemm", FLOAT8_PRODUCT)
    peak = 128

    def __init__(self, engine: DeviceHost) -> None:
        super().__init__(engine)
        self._dealer = Dealer(self.device)

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        # Nothing can stand in for a product in fp8, so it is tested before it may be chosen.
        if problem.family == FLOAT8_PRODUCT and self.name not in self.engine.dropped:
            for config in self._offered(problem):
                self.passes(problem, config)
        if violations := [*check_narrow_b(problem, self)]:
            yield from violations
            return
        config = Config.of(problem, TILES[0])
        if config.a.is_split and config.b.form.values == "float8_e5m2":
            message = "infinity in b would meet terms of a float32 a that are 0; use weight_only"
            yield Violation("a.dtype.unsupported", "a", message)
        yield from self.footprint(config).check(problem)

    def _offered(self, problem: GemmProblem) -> list[Config]:
        """The quickest, unless the kernel is forced."""
        configs = configs_for(problem)
        configs.sort(key=lambda x: sum(self._cost(problem, x, problem.shape)))
        return configs if problem.context.kernel else configs[:1]

    def plans(self, problem: GemmProblem) -> list[ScaledPlan]:
        return [self.plan_config(problem, config) for config in self._offered(problem)]

    def plan_config(self, problem: GemmProblem, config: Config) -> ScaledPlan:
        tile, a, rate = config.tile, config.a, self.engine.rates.memory_bytes_per_second / 2
        info = KernelInfo(
            name=self.name,
            lhs_info=LhsInfo(m0=tile.n, k0=STEP),
            rhs_info=RhsInfo(n0=tile.m, k0=STEP),
        )
        load = Load(
            partial(self._cost, problem, config), tile.n, tile.m,
            pack_seconds=a.packing_traffic / rate,
            b_pack_seconds=2 * config.b.nbytes / rate,
            launches=3 - a.in_place - problem.constant_b,
            window_commands=FLAG_COMMANDS // 2 * a.is_split,
        )  # fmt: skip
        return self.plan(problem, config, info, load)

    def work(self, problem: GemmProblem, config: Config, shape: Shape) -> Work:
        tile, written = config.tile, math.prod(shape) * DTYPES[problem.out_dtype].size
        moving = self.reading_seconds(problem, shape)
        moving += written / self.engine.rates.memory_bytes_per_second
        tiles, steps = groups_of(shape, (1, tile.n, tile.m)), config.b.steps
        return Work(
            tile, config.format, tiles, steps, config.step_cycles, tile.store_cycles, moving
        )

    def _cost(self, problem: GemmProblem, config: Config, shape: Shape) -> LaunchCost:
        return self.work(problem, config, shape).cost(self.device)

    def variant(self, problem: GemmProblem, config: Config) -> Variant:
        traits = problem.a.dtype, problem.b.quantize, min(problem.a_scales, 2), config.tile
        return Variant(self.name, traits)

    def self_test(self, problem: GemmProblem, config: Config) -> tuple[SelfTest, ScaledPlan]:
        dtype = "float32" if config.b.as_bytes else problem.a.dtype
        size = config.tile.n + 3, config.tile.m + 8, SELF_TEST_STEPS * STEP - 40
        self_test = SelfTest((dtype, dtype), size, problem.b.quantize)
        if config.b.as_bytes:
            count = SELF_TEST_STEPS if config.is_in_blocks else problem.a_scales
            self_test.in_float8(problem.a.dtype, count)
        return self_test, self.plan_config(self_test.problem, self.refit(config, self_test.problem))

    def build(self, problem: GemmProblem, config: Config) -> Programs:
        device, source = self.device, source_for(problem, config)
        multiply = device.programs.get(self.name, source, rewrite=Retarget(config.tile))
        packers = Packers.build(device, config.a)
        return Programs(multiply, build_writer(device), packers, config.b.build(device))

    def refit(self, config: Config, problem: GemmProblem) -> Config:
        return Config.of(problem, config.tile)

    def packed_sizes(self, config: Config) -> list[int]:
        return [config.a.packed_bytes, config.b.nbytes]

    def kept_form(self, problem: GemmProblem, config: Config) -> tuple[Hashable, int]:
        return config.b.key(self.device), config.b.nbytes

    def keep(self, plan: ScaledPlan, b: Operand) -> None:
        Shuffled.keep(self.device, self.engine.shelf, plan.program.shuffle, b, plan.detail.config.b)

    def enqueue(
        self, pipeline: Pipeline, plan: ScaledPlan, operands: Operands, part: Window, out: Buffer
    ) -> None:
        problem, config, programs = plan.problem, plan.detail.config, plan.program
        a, b, tile = operands["a"], operands["b"], config.tile
        rows, weights = Lines.of(self.device, a, config.a), Shuffled.of(self.device, b, config.b)
        matrix = device_copies.last_matrix(problem.a, part.batches)
        lines = rows.fill(pipeline, programs.packers, a, matrix, part.rows.stop)
        shape = len(part.batches), len(part.rows), len(part.columns)
        division = self.work(problem, config, shape).divide(self.device)
        height = min(tile.n, config.a.lines)  # Padding a box takes longer than filling it.
        pipeline.launch(
            programs.multiply,
            self._dealer.groups(tile, division),
            tile.threads,
            arguments.box_record(part),
            arguments.stack_record(problem.a),
            arguments.longs(config.b.steps),
            device_copies.whole(pipeline, operands["a_scale"]) if problem.a_scales else None,
            weights.fill(pipeline, programs.shuffle, b, part.columns.stop),
            write_maps(pipeline, programs.write_maps, Map(lines, config.a.record, height)),
            *self._dealer.arguments(pipeline, tile, config.format, division),
            arguments.epilogue_record(problem, operands),
            *device_copies.epilogue_buffers(pipeline, problem, operands, part),
            out,
        )

    def only_launches(self, problem: GemmProblem, config: Config) -> bool:
        return not config.a.is_split  # That has a flag.

    def is_faithful(self, config: Config, operands: Operands) -> bool:
        return Lines.of(self.device, operands["a"], config.a).is_faithful(self.device)
