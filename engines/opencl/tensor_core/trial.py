"""A small product with a known answer, which a kernel must get right before it is trusted."""

from typing import Any

import numpy as np

from engines.job import Job
from engines.kernel import Operand, Plan
from engines.ops.configs import Config, Gemm, GemmInfo, GemmLowp, OutInfo
from engines.ops.dtypes import DTYPES
from engines.ops.problem import GemmProblem
from engines.ops.request import Request
from engines.ops.resolve import resolve

M, N, K = 133, 264, 301  # Over a tile each way, and no multiple of a step.


class Trial:
    """Its operands are small integers, whose sums are exact in every format."""

    def __init__(self, like: GemmProblem) -> None:
        rng = np.random.default_rng()  # Fresh, since a recycled buffer may hold an earlier answer.
        a, b = rng.integers(0, 8, (M, K)), rng.integers(0, 8, (K, N))
        self._expected = a @ b
        arrays = {
            "a": a.astype(DTYPES[like.a.dtype].numpy),
            "b": b.astype(DTYPES[like.b.dtype].numpy),
        }
        config: Config = GemmLowp()
        if like.accumulator != "int32":
            config = Gemm(
                out=OutInfo(dtype="float32"), gemm_info=GemmInfo(fast_math=like.fast_math)
            )
        resolution = resolve(Request.of(config, arrays))
        assert isinstance(resolution.problem, GemmProblem)
        assert resolution.out
        self.problem, self._out = resolution.problem, resolution.out
        self._operands = {name: Operand(x) for name, x in resolution.bind(arrays).items()}

    def run(self, plan: Plan[GemmProblem, Any]) -> str | None:
        """Say what is wrong with the plan's answer, if anything."""
        wrong = np.count_nonzero(Job.of(plan, self._operands, self._out).finish() != self._expected)
        return (
            f"{wrong} of {M * N} results of a {self.problem.a.dtype} trial were wrong"
            if wrong
            else None
        )
