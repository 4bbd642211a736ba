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

RAGGED = 133, 264, 301  # M, N and K: over a tile each way, and no multiple of a step.


class Trial:
    """Its operands are small integers, whose sums are exact in every format."""

    def __init__(
        self, dtypes: tuple[str, str], info: GemmInfo, size: tuple[int, int, int] = RAGGED
    ) -> None:
        rng = np.random.default_rng()  # Fresh, since a recycled buffer may hold an earlier answer.
        m, n, k = size
        a, b = rng.integers(0, 8, (m, k)), rng.integers(0, 8, (k, n))
        self._expected = a @ b
        given = a.T if info.transpose_a else a, b.T if info.transpose_b else b
        arrays = {
            name: array.astype(DTYPES[dtype].numpy, order="C")
            for name, array, dtype in zip("ab", given, dtypes, strict=True)
        }
        config: Config = GemmLowp()
        if DTYPES[dtypes[0]].kind == "float":
            config = Gemm(out=OutInfo(dtype="float32"), gemm_info=info)
        resolution = resolve(Request.of(config, arrays))
        assert isinstance(resolution.problem, GemmProblem)
        assert resolution.out
        self.problem, self._out = resolution.problem, resolution.out
        self._operands = {name: Operand(x) for name, x in resolution.bind(arrays).items()}

    def run(self, plan: Plan[GemmProblem, Any]) -> str | None:
        """Say what is wrong with the plan's answer, if anything."""
        wrong = np.count_nonzero(Job.of(plan, self._operands, self._out).finish() != self._expected)
        count, dtype = self._expected.size, self.problem.a.dtype
        return f"{wrong} of {count} results of a {dtype} trial were wrong" if wrong else None
