"""`tiled`: any product, through local memory and registers."""

from collections.abc import Iterator

from engines.calibration.self_test import SelfTest
from engines.errors import DeviceError
from engines.kernel import AnyPlan, Plan
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, gemm_source
from engines.opencl.host import DeviceHost
from engines.opencl.kernels.base import Detail, DeviceKernel
from engines.opencl.kernels.tiles import SMALLEST, Tile, tiles_for
from engines.opencl.model.cost import LaunchCost, Load, Pace, Shape, groups_of
from engines.operands.operand import Operands
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.dtypes import DOUBLES, DTYPES
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Window
from engines.ops.rules import Violation
from engines.planner.tiling import round_up

TiledPlan = Plan[GemmProblem, Detail[Tile]]

SELF_TEST_SIZE = 132, 136, 40  # Over a tile each way, and aligned as calibration's products are.


class Tiled(DeviceKernel[GemmProblem, Tile]):
    name = "tiled"
    operations = ("gemm", "gemmlowp")

    def __init__(self, engine: DeviceHost) -> None:
        super().__init__(engine)
        self.tiles = tiles_for(self.device)
        # A GPU gains from a program for each layout. On a CPU, compiling them would cost more.
        self.specialize = not self.device.is_cpu

    def drop_failing_tiles(self) -> None:
        """Those that the device refuses or gets wrong. Raises DeviceError if none is left."""
        self_test = SelfTest(size=SELF_TEST_SIZE)

        def works(tile: Tile) -> bool:
            if failure := self.find_failure(self_test, self.plan_tile(self_test.problem, tile)):
                self.engine.dropped[f"{self.name} ({tile})"] = failure
            return not failure

        tiles = [x for x in self.tiles if x.fits(self.device, "float32") and works(x)]
        if not any(tile.fits(self.device, "complex64") for tile in tiles):  # Sums of 8 bytes.
            if not works(SMALLEST):
                raise DeviceError(self.engine.dropped[f"{self.name} ({SMALLEST})"])
            tiles.append(SMALLEST)
        self.tiles = tuple(tiles)

    def compile(self, plan: TiledPlan) -> AnyPlan:
        """A variant with more registers than the self-test's may need smaller groups."""
        compiled, tile = super().compile(plan), plan.detail.config
        if tile.threads <= compiled.program.max_threads or tile == SMALLEST:
            return compiled
        return self.give_way(plan, self.plan_tile(plan.problem, SMALLEST))

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        yield from self.check_float64(
            problem.accumulator in DOUBLES or problem.out_dtype in DOUBLES
        )
        yield from self.footprint(self.tiles[0]).check(problem)

    def plans(self, problem: GemmProblem) -> list[TiledPlan]:
        tiles = [tile for tile in self.tiles if tile.fits(self.device, problem.accumulator)]
        return [self.plan_tile(problem, tile) for tile in tiles or [SMALLEST]]

    def plan_tile(self, problem: GemmProblem, tile: Tile) -> TiledPlan:
        pace = self.engine.rates.paces.get(self.pace_name(tile, problem.b.transposed), Pace())
        depth = round_up(problem.sections * problem.k, tile.k)

        def work(shape: Shape) -> LaunchCost:
            groups = groups_of(shape, (1, tile.m, tile.n))
            return self.loop_work(problem, shape, groups, pace, depth)

        info = KernelInfo(
            name=self.name,
            lhs_info=LhsInfo(m0=tile.item_m, k0=tile.k, v0=tile.m // tile.item_m),
            rhs_info=RhsInfo(n0=tile.item_n, k0=tile.k, h0=tile.n // tile.item_n),
        )
        return self.plan(problem, tile, info, Load(work, tile.m, tile.n))

    def pace_name(self, tile: Tile, b_transposed: bool) -> str:
        """Which tile is quickest depends on B's layout, where each has a program of its own."""
        return f"{tile.name} transposed" if b_transposed and self.specialize else tile.name

    def build(self, problem: GemmProblem, config: Tile) -> Program:
        defines = arguments.epilogue_defines(problem) | {
            "TILE_M": config.m,
            "TILE_N": config.n,
            "TILE_K": config.k,
            "ITEM_M": config.item_m,
            "ITEM_N": config.item_n,
            "THREADS": config.threads,
            "CONVOLUTION": problem.patches is not None,
        }
        if self.specialize:
            for side, stack in (("A", problem.a), ("B", problem.b)):
                defines[f"{side}_TRANSPOSED"] = stack.transposed
                defines[f"{side}_ALIGNED"] = stack.columns % 4 == 0
        options = []
        narrow = DTYPES[problem.accumulator].size == 4
        if config.registers and narrow and self.device.vendor == "nvidia":
            options.append(f"-cl-nv-maxrregcount={config.registers}")
            defines["IS_CAPPED"] = True
        files = ["panels", "tiled"]
        if problem.b.quantize or DTYPES[problem.b.dtype].size < DTYPES[problem.a.dtype].size:
            defines |= arguments.weights_defines(problem.b)
            files[1:1] = "weights", "weight_panels"
        source = gemm_source(files, defines)
        return self.device.programs.get("tiled", source, options)

    def enqueue(
        self, pipeline: Pipeline, plan: TiledPlan, operands: Operands, part: Window, out: Buffer
    ) -> None:
        problem, tile = plan.problem, plan.detail.config
        pipeline.launch(
            plan.program,
            groups_of(map(len, part), plan.detail.corner),
            tile.threads,
            *arguments.geometry(problem, part),
            arguments.patches_record(problem.patches, operands),
            device_copies.a_rows(pipeline, problem, operands["a"], part),
            device_copies.b_columns(pipeline, problem, operands["b"], part),
            arguments.epilogue_record(problem, operands),
            *device_copies.epilogue_buffers(pipeline, problem, operands, part),
            out,
        )
