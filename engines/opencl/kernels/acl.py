"""ACL's kernels: `native` packs nothing, `reshaped_only_rhs` packs B, and `reshaped` both."""

from abc import abstractmethod
from collections.abc import Hashable, Iterator
from itertools import product
from typing import ClassVar, NamedTuple, TypeVar, cast

import pyopencl as cl

from engines.kernel import Packer, Plan, Tiling
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, gemm_source
from engines.opencl.kernels import acl_rules
from engines.opencl.kernels.base import Detail, DeviceKernel, check_unquantized_b
from engines.opencl.kernels.packing import NO_PACKING, Packed, Packing, build_packer
from engines.opencl.model.cost import LaunchCost, Load, Pace, Shape, groups_of
from engines.operands.operand import Operand, Operands
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Window
from engines.ops.rules import Violation
from engines.planner.tiling import round_up

GROUP_M, GROUP_N = 4, 16  # Work-items of a group.
DEFAULT_SIZE = 4  # Of m0, n0, k0, v0 and h0. Paces are measured with it.

InfoT = TypeVar("InfoT", LhsInfo, RhsInfo)


class Blocks(NamedTuple):
    """Valid tiles, as the kernel reads them."""

    m0: int
    n0: int
    k0: int
    a: Packing | None
    b: Packing | None

    @property
    def packings(self) -> list[Packing]:
        return [packing for packing in (self.a, self.b) if packing]


class AclPrograms(NamedTuple):
    multiply: Program
    pack: Program | None


AclPlan = Plan[GemmProblem, Detail[Blocks]]


class AclKernel(DeviceKernel[GemmProblem, Blocks], Packer):
    operations = ("gemm",)
    packs_a: ClassVar[bool] = False
    packs_b: ClassVar[bool] = False

    @staticmethod
    @abstractmethod
    def check_tiles(lhs: LhsInfo, rhs: RhsInfo) -> Iterator[Violation]:
        """The rules that need no problem and no device."""

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        yield from acl_rules.check_operands(problem, self.name)
        yield from check_unquantized_b(problem, self.name)
        yield from self._check(problem, *self._complete(problem))

    def plans(self, problem: GemmProblem) -> list[AclPlan]:
        lhs, rhs = self._complete(problem)
        blocks, rates = self._blocks(problem, lhs, rhs), self.engine.rates
        m0, n0, depth = blocks.m0, blocks.n0, round_up(problem.k, blocks.k0)
        # Loads and arithmetic are taken to weigh the same in the tile that was measured.
        effort = ((m0 + n0) / (2 * DEFAULT_SIZE) + m0 * n0 / DEFAULT_SIZE**2) / 2
        measured = rates.paces.get(self.name, Pace())
        pace = Pace(measured.alone * effort, measured.crowded * effort)

        def work(shape: Shape) -> LaunchCost:
            groups = groups_of(shape, (1, m0 * GROUP_M, n0 * GROUP_N))
            return self.loop_work(problem, shape, groups, pace, depth)

        def pack_seconds(packing: Packing | None) -> float:
            if not packing:
                return 0.0
            commands = len(packing.buffer_sizes) * rates.part_seconds
            return commands + packing.size / rates.packed_per_second

        load = Load(
            work, m0 * GROUP_M, n0 * GROUP_N, pack_seconds(blocks.a), pack_seconds(blocks.b)
        )
        tiles = KernelInfo(name=self.name, lhs_info=lhs, rhs_info=rhs)
        return [self.plan(problem, blocks, tiles, load)]

    def tilings(self, plan: AclPlan) -> dict[str, Tiling]:
        blocks = plan.detail.config
        return {
            name: Tiling(x.tile_lines, x.tile_depth, x.tiles, x.interleave, x.along_k)
            for name, x in (("a", blocks.a), ("b", blocks.b))
            if x
        }

    def build(self, problem: GemmProblem, config: Blocks) -> AclPrograms:
        a, b = config.a, config.b
        defines = arguments.epilogue_defines(problem) | {
            "M0": config.m0,
            "N0": config.n0,
            "K0": config.k0,
            "A_PACKED": self.packs_a,
            "B_PACKED": self.packs_b,
            "A_ALONG_K": a.along_k if a else not problem.a.transposed,
            "B_ALONG_K": b.along_k if b else problem.b.transposed,
            "B_IMAGE": b is not None and b.image,
            "GROUP_M": GROUP_M,
            "GROUP_N": GROUP_N,
        }
        multiply = self.device.programs.get("blocked", gemm_source(["packed", "blocked"], defines))
        return AclPrograms(multiply, build_packer(self.device) if b else None)

    def refit(self, config: Blocks, problem: GemmProblem) -> Blocks:
        a, b = config.a, config.b
        return config._replace(
            a=a and a._replace(stack=problem.a), b=b and b._replace(stack=problem.b)
        )

    def packed_sizes(self, config: Blocks) -> list[int]:
        return [size for packing in config.packings for size in packing.buffer_sizes]

    def kept_form(self, problem: GemmProblem, config: Blocks) -> tuple[Hashable, int]:
        if config.b:
            return config.b.key(self.device), sum(config.b.buffer_sizes)
        return super().kept_form(problem, config)

    def keep(self, plan: AclPlan, b: Operand) -> None:
        if packing := plan.detail.config.b:
            Packed.keep(self.device, self.engine.shelf, plan.program.pack, b, packing)
        else:
            super().keep(plan, b)

    def enqueue(
        self, pipeline: Pipeline, plan: AclPlan, operands: Operands, part: Window, out: Buffer
    ) -> None:
        problem, blocks = plan.problem, plan.detail.config
        pipeline.launch(
            plan.program.multiply,
            groups_of(map(len, part), plan.detail.corner),
            GROUP_M * GROUP_N,
            *arguments.geometry(problem, part),
            *(packing.record if packing else NO_PACKING for packing in (blocks.a, blocks.b)),
            self._left(pipeline, plan, operands["a"], part),
            self._right(pipeline, plan, operands["b"], part),
            arguments.epilogue_record(problem, operands),
            *device_copies.epilogue_buffers(pipeline, problem, operands, part),
            out,
        )

    def only_launches(self, problem: GemmProblem, config: Blocks) -> bool:
        return not (config.b and config.b.image)

    def _left(self, pipeline: Pipeline, plan: AclPlan, a: Operand, part: Window) -> cl.MemoryObject:
        if not (packing := plan.detail.config.a):
            return device_copies.a_rows(pipeline, plan.problem, a, part)
        matrix = device_copies.last_matrix(packing.stack, part.batches)
        packed = Packed.of(self.device, a, packing)
        return packed.fill(pipeline, plan.program.pack, a, matrix, part.rows.stop)

    def _right(
        self, pipeline: Pipeline, plan: AclPlan, b: Operand, part: Window
    ) -> cl.MemoryObject:
        if not (packing := plan.detail.config.b):
            return device_copies.b_columns(pipeline, plan.problem, b, part)
        matrix = device_copies.last_matrix(packing.stack, part.batches)
        packed = Packed.of(self.device, b, packing)
        return packed.fill(pipeline, plan.program.pack, b, matrix, part.columns.stop)

    def _complete(self, problem: GemmProblem) -> tuple[LhsInfo, RhsInfo]:
        """The first completion of the caller's tiles that is valid, or else the least wrong."""
        tried = []
        for tiles in self._completions(problem):
            if not (violations := list(self._check(problem, *tiles))):
                return tiles
            tried.append((len(violations), tiles))
        return min(tried, key=lambda each: each[0])[1]

    def _completions(self, problem: GemmProblem) -> Iterator[tuple[LhsInfo, RhsInfo]]:
        """Only the fields that this kernel reads are set. Images may need the later ones."""
        given = problem.context.kernel or KernelInfo(name=self.name)
        lhs, rhs = given.lhs_info, given.rhs_info
        vector = problem.m == 1 and not self.packs_a
        m0, usual_k0 = (1, 16) if vector else (DEFAULT_SIZE, DEFAULT_SIZE)
        shared_k0 = lhs.k0 if rhs.k0 is None else rhs.k0
        depths = (usual_k0,) if shared_k0 is None else (shared_k0, usual_k0)
        v0 = min(max(problem.m // max(lhs.m0 or m0, 1), 1), DEFAULT_SIZE)
        h0 = min(max(problem.n // max(rhs.n0 or DEFAULT_SIZE, 1), 1), DEFAULT_SIZE)
        widths = (h0, 1, 16, 64, 256) if rhs.export_to_cl_image else (h0,)
        for k0, n0, tiles, transpose in product(depths, (DEFAULT_SIZE, 16), widths, (True, False)):
            left, right = {"m0": m0}, {"n0": n0, "k0": k0, "export_to_cl_image": False}
            if self.packs_b:
                right |= {"h0": tiles, "interleave": True, "transpose": transpose}
            if self.packs_a:
                left |= {"k0": k0, "v0": v0, "interleave": True, "transpose": not transpose}
            yield _with_defaults(lhs, left), _with_defaults(rhs, right)

    def _check(self, problem: GemmProblem, lhs: LhsInfo, rhs: RhsInfo) -> Iterator[Violation]:
        violations = list(self.check_tiles(lhs, rhs))
        yield from violations
        blocks = None if violations else self._blocks(problem, lhs, rhs)
        if self.packs_b and rhs.export_to_cl_image:
            yield from acl_rules.check_image(
                problem.b.dtype, blocks.b if blocks else None, self.device
            )
        if blocks:
            yield from self.footprint(blocks).check(problem)

    def _blocks(self, problem: GemmProblem, lhs: LhsInfo, rhs: RhsInfo) -> Blocks:
        m0, n0, k0 = (cast(int, size) for size in (lhs.m0, rhs.n0, rhs.k0))
        a = b = None
        if lhs.v0:
            layout = m0, k0, lhs.v0, bool(lhs.interleave), not lhs.transpose
            a = Packing(problem.a, not problem.a.transposed, *layout)
        if rhs.h0:
            layout = n0, k0, rhs.h0, bool(rhs.interleave), bool(rhs.transpose)
            b = Packing(problem.b, problem.b.transposed, *layout, bool(rhs.export_to_cl_image))
        return Blocks(m0, n0, k0, a, b)


def _with_defaults(given: InfoT, defaults: dict[str, int]) -> InfoT:
    chosen = {name: value for name, value in given if name in defaults and value is not None}
    return given.model_validate(defaults | chosen)


class Native(AclKernel):
    name = "native"
    check_tiles = staticmethod(acl_rules.check_native)


class ReshapedOnlyRhs(AclKernel):
    name = "reshaped_only_rhs"
    packs_b = True
    check_tiles = staticmethod(acl_rules.check_reshaped_only_rhs)


class Reshaped(AclKernel):
    name = "reshaped"
    packs_a = packs_b = True
    check_tiles = staticmethod(acl_rules.check_reshaped)
