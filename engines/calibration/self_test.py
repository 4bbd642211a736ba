"""A small product with a known answer, which a kernel must get right before it is trusted."""

import numpy as np

from engines.execution.job import Job
from engines.execution.steps import Piece
from engines.kernel import AnyPlan
from engines.operands.operand import Operand
from engines.ops.dtypes import DTYPES
from engines.ops.quantized import FORMATS, FormatName
from engines.ops.samples import problem_of, product
from engines.ops.scalars import Scalars

RAGGED = 133, 264, 301  # M, N and K: over a tile each way, and no multiple of a step.


class SelfTest:
    """Its operands are small integers, whose sums are exact in every format."""

    def __init__(
        self, dtypes: tuple[str, str] = ("float32", "float32"), size: tuple[int, int, int] = RAGGED,
        quantize: FormatName | None = None, **info: bool,
    ) -> None:  # fmt: skip
        rng = np.random.default_rng()  # Fresh, since a recycled buffer may hold an earlier answer.
        (m, n, k), is_float = size, DTYPES[dtypes[0]].kind == "float"
        left, right = rng.integers(0, 8, (m, k)), rng.integers(0, 8, (k, n))
        if form := quantize and FORMATS[quantize]:
            right[:: form.group_depth(k)] = -form.greatest  # So that every scale is 1.
        self._expected = left @ right
        is_stored = bool(quantize) or (dtypes[0] == "float32" != dtypes[1])
        request = product(
            *size, dtypes[0], b_dtype=dtypes[1], out="float32" if is_float else None,
            stored=is_stored, quantize=quantize, **info if is_float else {},
        )  # fmt: skip
        self.problem, arrays = problem_of(request), Scalars().operand
        for (name, (stack, _)), x in zip(self.problem.inputs.items(), (left, right), strict=True):
            if form and stack.quantize:
                arrays[name] = form.quantize(x, np.empty(stack.nbytes, np.uint8))
            else:
                arrays[name] = np.array(
                    x.T if stack.transposed else x, DTYPES[stack.dtype].numpy, order="C"
                )
        self._arrays = arrays

    def run(self, plan: AnyPlan) -> str | None:
        """Say what is wrong with the plan's answer, if anything."""
        operands = {name: Operand(array) for name, array in self._arrays.items()}
        (answer,) = Job.of(plan.problem, [Piece(plan)], operands).finish().values()
        wrong, count = np.count_nonzero(answer != self._expected), self._expected.size
        dtype = self.problem.dtype
        return f"{wrong} of {count} results of a {dtype} self-test were wrong" if wrong else None
