"""Kernels in inline PTX, which a driver may refuse or get wrong, and so are tested on first use."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

from engines import hurry
from engines.calibration.self_test import SelfTest
from engines.kernel import AnyPlan, Plan
from engines.opencl.host import DeviceHost
from engines.opencl.kernels.base import ConfigT, Detail, DeviceKernel
from engines.ops.gemm_problem import GemmProblem


class Variant(NamedTuple):
    name: str  # Under which it is dropped, with all others of that name.
    traits: Hashable  # Plans that share them are tested once.


class SelfTested(DeviceKernel[GemmProblem, ConfigT]):
    peak = 64

    def __init__(self, engine: DeviceHost) -> None:
        super().__init__(engine)
        self._failures: dict[Variant, str | None] = {}

    @abstractmethod
    def variant(self, problem: GemmProblem, config: ConfigT) -> Variant: ...

    @abstractmethod
    def self_test(
        self, problem: GemmProblem, config: ConfigT
    ) -> tuple[SelfTest, Plan[GemmProblem, Detail[ConfigT]]]:
        """A known product of the same variant, with its plan."""

    def passes(self, problem: GemmProblem, config: ConfigT) -> bool:
        """Whether its variant passes its self-test. Otherwise it is dropped."""
        if (variant := self.variant(problem, config)) not in self._failures:
            hurry.need(hurry.BUILD_SECONDS)
            self._failures[variant] = self.find_failure(*self.self_test(problem, config))
        if failure := self._failures[variant]:
            self.engine.dropped[variant.name] = failure
        return not failure

    def compile(self, plan: Plan[GemmProblem, Detail[ConfigT]]) -> AnyPlan:
        """If its variant fails its self-test, `tiled` stands in."""
        if self.passes(plan.problem, plan.detail.config):
            return super().compile(plan)
        return self.give_way(plan, self.engine.fallback(plan.problem))
