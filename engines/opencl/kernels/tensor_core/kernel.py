"""Plans and launches of `tensor_core`."""

import math
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from engines.calibration.self_test import SelfTest
from engines.kernel import Plan
from engines.memo import lazy
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program
from engines.opencl.host import DeviceHost
from engines.opencl.kernels.base import Detail, check_unquantized_b
from engines.opencl.kernels.tensor_core.division import Dealer, Work
from engines.opencl.kernels.tensor_core.lines import Flag, Layout, Lines, Packers, layouts
from engines.opencl.kernels.tensor_core.maps import Map, build_writer, write_maps
from engines.opencl.kernels.tensor_core.ptx import (
    Retarget,
    has_registers,
    is_lengthy,
    source_for,
    stores_directly,
)
from engines.opencl.kernels.tensor_core.self_tested import SelfTested, Variant
from engines.opencl.kernels.tensor_core.shapes import STEP_BYTES, TILES, Format, Tile, format_of
from engines.opencl.model.cost import LaunchCost, Load, Shape, groups_of
from engines.operands.operand import Operand, Operands
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import GemmProblem, IntegerEpilogue, Patches
from engines.ops.problem import Window
from engines.ops.rules import Violation
from engines.planner.tiling import ceil_div

MAX_LINE_BYTES = 2**31 - 256  # The copy engine's coordinates are 32-bit.
SELF_TEST_SIZE = 200, 264, 301  # Over a tile each way. Lines across K are whole units.
CHUNK_ROWS = 16
ACTIVATION_CYCLES = 35  # That a warp takes for each column of a strip, if it is like GELU.
FLAG_COMMANDS = 4  # To clear two flags, and to read them.
OFFERED_TILES = 2  # Unless the kernel is forced. Scheduling a plan takes about a millisecond.


class Config(NamedTuple):
    tile: Tile
    format: Format
    a: Layout
    b: Layout

    @property
    def steps(self) -> tuple[int, int]:
        """Those of a tile, and the cycles of each."""
        cycles = self.tile.cycles(self.format, self.a.is_gathered)
        return ceil_div(self.b.line_bytes, STEP_BYTES), cycles


class Programs(NamedTuple):
    multiply: Program
    write_maps: Program | None
    packers: dict[str, Packers]  # By operand.


TensorPlan = Plan[GemmProblem, Detail[Config]]


class TensorCore(SelfTested[Config]):
    name = "tensor_core"
    operations = ("gemm", "gemmlowp")

    def __init__(self, engine: DeviceHost, instructions: Collection[str]) -> None:
        super().__init__(engine)
        self.tiles = [tile for tile in TILES if tile.instruction in instructions]
        self._dealer = Dealer(self.device)

    @lazy
    def _fills(self) -> Buffer:
        return self.device.holding(np.arange(256, dtype=np.uint8).repeat(16))

    def _name_with(self, tile: Tile) -> str:
        return f"{self.name} ({tile.instruction})"

    def _usable(self, form: Format) -> list[Tile]:
        dropped = self.engine.dropped
        return [x for x in self.tiles if x.takes(form) and self._name_with(x) not in dropped]

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        epilogue = problem.epilogue
        if problem.patches and isinstance(epilogue, IntegerEpilogue) and epilogue.b_zero_point:
            message = "tensor_core does not sum K-sections, as b_zero_point needs; use tiled"
            yield Violation("convolution.unsupported", "gemm_info.convolution", message)
        if problem.b.quantize:
            yield from check_unquantized_b(problem, self.name)
            return
        form = format_of(problem)
        if not (form and self._usable(form)):
            dtypes = f"{problem.a.dtype} by {problem.b.dtype}"
            message = f"tensor_core cannot multiply {dtypes} here; use tiled"
            yield Violation("a.dtype.unsupported", "a", message)
            return
        config = _config(problem, form, self._usable(form)[0])
        if (size := max(config.a.line_bytes, config.b.line_bytes)) > MAX_LINE_BYTES:
            message = f"a row of a takes {size} bytes; tensor_core takes {MAX_LINE_BYTES}"
            yield Violation("device.memory", "a", message)
        yield from self.footprint(config).check(problem)

    def plans(self, problem: GemmProblem) -> list[TensorPlan]:
        form, whole = format_of(problem), (problem.batch, problem.m, problem.n)
        assert form
        configs = [
            _config(problem, form, x) for x in self._usable(form) if has_registers(problem, x)
        ]
        configs.sort(key=lambda x: sum(self._cost(problem, x, whole)) + self._packing(x)[0])
        offered = configs if problem.context.kernel else configs[:OFFERED_TILES]
        return [self.plan_config(problem, config) for config in offered]

    def plan_config(self, problem: GemmProblem, config: Config) -> TensorPlan:
        tile, form, a, b = config
        depth = (STEP_BYTES if tile.instruction == "wgmma" else 64) // form.size
        info = KernelInfo(
            name=self.name,
            lhs_info=LhsInfo(m0=tile.m, k0=depth),
            rhs_info=RhsInfo(n0=tile.n, k0=depth),
        )
        work, (a_seconds, b_seconds) = partial(self._cost, problem, config), self._packing(config)
        # One operand is packed for each part, and the other once. Split ones each have a flag.
        packs, flags = (not a.in_place) + (not b.in_place), FLAG_COMMANDS * form.is_split
        load = Load(work, tile.m, _corner(problem, tile)[2], a_seconds, b_seconds, 1 + (packs > 0))
        return self.plan(problem, config, info, load._replace(window_commands=packs // 2 + flags))

    def _packing(self, config: Config) -> list[float]:
        """The seconds for A, and for B."""
        rate, sides = self.engine.rates.memory_bytes_per_second / 2, (config.a, config.b)
        return [x.packing_traffic / rate for x in sides]

    def work(self, problem: GemmProblem, config: Config, shape: Shape) -> Work:
        (tile, form, a, b), (batches, rows, columns) = config, shape
        store: float = tile.epilogue_cycles
        if stores_directly(problem, tile):
            store = tile.store_cycles * DTYPES[problem.out_dtype].size / 2
        store += is_lengthy(problem) * ACTIVATION_CYCLES * tile.n * (1 + tile.alternates)
        moved = min(batches, problem.a.matrices) * rows * a.planes * a.line_bytes
        moved += min(batches, problem.b.matrices) * columns * b.planes * b.line_bytes
        moved += math.prod(shape) * DTYPES[problem.out_dtype].size
        moving = moved / self.engine.rates.memory_bytes_per_second
        tiles = groups_of(shape, _corner(problem, tile))
        return Work(tile, form, tiles, *config.steps, store, moving)

    def _cost(self, problem: GemmProblem, config: Config, shape: Shape) -> LaunchCost:
        return self.work(problem, config, shape).cost(self.device)

    def variant(self, problem: GemmProblem, config: Config) -> Variant:
        traits = config.format, problem.a.dtype, config.a.is_across, config.b.is_across
        return Variant(self._name_with(config.tile), (*traits, bool(problem.patches)))

    def self_test(self, problem: GemmProblem, config: Config) -> tuple[SelfTest, TensorPlan]:
        self_test = SelfTest(
            (problem.a.dtype, problem.b.dtype), SELF_TEST_SIZE, fast_math=config.format.a == "tf32",
            transpose_a=config.a.is_across, transpose_b=not config.b.is_across,
        )  # fmt: skip
        if problem.patches:  # An image of one column, and a filter of one tap.
            m = self_test.problem.m
            patches = Patches(m, 1, m, 1, 1, 1, 1, 1, 1, 1, top=0, left=0)
            self_test.problem = replace(self_test.problem, patches=patches)
        return self_test, self.plan_config(self_test.problem, self.refit(config, self_test.problem))

    def build(self, problem: GemmProblem, config: Config) -> Programs:
        tile, form = config.tile, config.format
        name, rewrite = ("wgmma", Retarget(tile)) if tile.instruction == "wgmma" else ("mma", None)
        source = source_for(problem, form, tile)
        multiply = self.device.programs.get(name, source, rewrite=rewrite)
        a, b = (Packers.build(self.device, layout) for layout in (config.a, config.b))
        return Programs(multiply, build_writer(self.device) if rewrite else None, {"a": a, "b": b})

    def refit(self, config: Config, problem: GemmProblem) -> Config:
        return _config(problem, config.format, config.tile)

    def packed_sizes(self, config: Config) -> list[int]:
        return [config.a.packed_bytes, config.b.packed_bytes]

    def kept_form(self, problem: GemmProblem, config: Config) -> tuple[Hashable, int]:
        if config.b.in_place:
            return super().kept_form(problem, config)
        return config.b.key(self.device), config.b.packed_bytes + config.b.sums_bytes

    def keep(self, plan: TensorPlan, b: Operand) -> None:
        packers, layout = plan.program.packers["b"], plan.detail.config.b
        Lines.keep(self.device, self.engine.shelf, packers, b, layout)

    def enqueue(
        self, pipeline: Pipeline, plan: TensorPlan, operands: Operands, part: Window, out: Buffer
    ) -> None:
        problem, (tile, form, a, b) = plan.problem, plan.detail.config
        shape, buffers, sums = (len(part.batches), len(part.rows), len(part.columns)), [], []
        ends = {"a": (device_copies.last_matrix(a.stack, part.batches), part.rows.stop)}
        if problem.patches:
            ends["a"] = part.rows[-1] // problem.units[1], a.lines
        ends["b"] = device_copies.last_matrix(b.stack, part.batches), part.columns.stop
        for name, layout in (("a", a), ("b", b)):
            lines, packers = Lines.of(self.device, operands[name], layout), plan.program.packers
            buffers.append(lines.fill(pipeline, packers[name], operands[name], *ends[name]))
            sums.append(lines.sums)
        division = self.work(problem, plan.detail.config, shape).divide(self.device)
        groups, persistent = division.tasks, list[object]()
        if tile.instruction == "wgmma":
            groups = self._dealer.groups(tile, division)
            maps = write_maps(pipeline, plan.program.write_maps, *_maps(plan, shape, *buffers, out))
            flag = self._flag_of(operands).buffer if form.is_split else None
            persistent = [maps, *self._dealer.arguments(pipeline, tile, form, division), flag]
        pipeline.launch(
            plan.program.multiply,
            groups,
            tile.threads,
            *arguments.geometry(problem, part),
            a.record,
            b.record,
            arguments.patches_record(problem.patches, operands),
            *map(arguments.longs, (problem.sections * problem.k, b.line_bytes)),
            *buffers,
            *sums,
            self._fills,
            *persistent,
            arguments.epilogue_record(problem, operands),
            *device_copies.epilogue_buffers(pipeline, problem, operands, part),
            out,
        )

    def only_launches(self, problem: GemmProblem, config: Config) -> bool:
        """Split operands have flags, and a stored B that is summed where it lies has two forms."""
        has_two_forms = problem.constant_b and config.b.in_place and config.b.summed
        return not (config.format.is_split or has_two_forms)

    def is_faithful(self, config: Config, operands: Operands) -> bool:
        """Infinities and values near the ends of float32's range do not split."""
        return not config.format.is_split or (
            Lines.of(self.device, operands["b"], config.b).is_faithful(self.device)
            and not self._flag_of(operands).is_set(self.device)
        )

    def _flag_of(self, operands: Operands) -> Flag:
        """A job's own, for A."""
        return operands["scalars"].form(Flag, partial(Flag, self.device, self.device.allocate))


def _config(problem: GemmProblem, form: Format, tile: Tile) -> Config:
    return Config(tile, form, *layouts(problem, form, tile))


def _maps(plan: TensorPlan, shape: Shape, *buffers: Buffer) -> Iterator[Map]:
    """Of A, of B and of the results. What the copy engine does not move has an empty one."""
    problem, (tile, form, a, b), (batches, rows, columns) = plan.problem, plan.detail.config, shape
    for x, count, buffer in zip((a, b), (tile.m, tile.n), buffers, strict=False):
        own = Map(
            buffer, x.record, 64 if x.is_across else min(64, count, x.lines), form.a == "tf32"
        )
        yield Map() if x.is_gathered else own
    if stores_directly(problem, tile):
        row_bytes = columns * DTYPES[problem.out_dtype].size
        yield Map(buffers[-1], arguments.longs(rows, batches, row_bytes, row_bytes), CHUNK_ROWS)


def _corner(problem: GemmProblem, tile: Tile) -> Shape:
    return 1, tile.m, tile.n // DTYPES[problem.a.dtype].lanes
