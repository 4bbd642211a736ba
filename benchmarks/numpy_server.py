"""Our server with NumPy's matmul as its only kernel, so that both meet the same cold operands."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engines.kernel import AnyPlan, Engine, Kernel, Launch, Offer, Plan, Terms
from engines.ops.configs import KernelInfo
from engines.ops.gemm_problem import GemmProblem
from service.cli.main import main
from service.scheduling import opening


class Matmul(Kernel[GemmProblem, None]):
    """Plain products only. Its estimate of nothing has it run on the event loop, with no hop."""

    name = "numpy"
    operations = ("gemm",)

    def estimate(self, problem: GemmProblem) -> Sequence[Offer]:
        plan = Plan(self, problem, KernelInfo(name=self.name), 1, 0, Terms(1), problem.shape, None)
        return [Offer(0, lambda: [plan])]

    def compile(self, plan: AnyPlan) -> AnyPlan:
        return replace(plan, program=np.matmul)

    def launches(self, plan: AnyPlan) -> list[Launch]:
        return [lambda x, out: plan.program(x["a"].host, x["b"].host, out=out.host[0])]


if __name__ == "__main__":
    engine, kernel = Engine("cpu"), Matmul()
    opening.open_devices = lambda _: []
    engine.kernels, kernel.engine = [kernel], engine
    engine.wait = lambda timed: None
    opening.open_cpu = lambda _: engine
    main()
