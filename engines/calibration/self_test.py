"""A small problem with a known answer, which a kernel must get right before it is trusted."""

from dataclasses import replace
from typing import Any

import numpy as np

from engines.execution.job import Job
from engines.execution.steps import Piece
from engines.kernel import AnyPlan
from engines.operands.operand import Operand
from engines.ops.attention import Attention
from engines.ops.dtypes import ALL_DTYPES, DTYPES, Array
from engines.ops.gemm_problem import FLOAT8_DEPTH
from engines.ops.problem import Stack
from engines.ops.quantized import Format
from engines.ops.request import Request
from engines.ops.samples import problem_of, product
from engines.ops.scalars import Scalars
from engines.ops.table import resolve

RAGGED = 133, 264, 301  # M, N and K: over a tile each way, and no multiple of a step.


class KnownAnswer:
    problem: Any
    _arrays: dict[str, Array]
    _expected: Array

    def run(self, plan: AnyPlan) -> str | None:
        """Say what is wrong with the plan's answer, if anything."""
        operands = {name: Operand(array) for name, array in self._arrays.items()}
        (answer,) = Job.of(plan.problem, [Piece(plan)], operands).finish().values()
        wrong, count = np.count_nonzero(answer != self._expected), answer.size
        dtype = self.problem.dtype
        return f"{wrong} of {count} results of a {dtype} self-test were wrong" if wrong else None


class SelfTest(KnownAnswer):
    """Its operands are small integers, whose sums are exact in every format."""

    def __init__(
        self, dtypes: tuple[str, str] = ("float32", "float32"), size: tuple[int, int, int] = RAGGED,
        form: Format | None = None, **info: bool,
    ) -> None:  # fmt: skip
        rng = np.random.default_rng()  # Fresh, since a recycled buffer may hold an earlier answer.
        (m, n, k), is_float = size, DTYPES[dtypes[0]].kind == "float"
        left, right = rng.integers(0, 8, (m, k)), rng.integers(0, 8, (k, n))
        is_stored = bool(form) or (dtypes[0] == "float32" != dtypes[1])
        request = product(
            *size, dtypes[0], b_dtype=dtypes[1], out="float32" if is_float else None,
            stored=is_stored, quantize=None, **info if is_float else {},
        )  # fmt: skip
        self.problem, arrays = problem_of(request), Scalars().operand
        for (name, (stack, _)), x in zip(self.problem.inputs.items(), (left, right), strict=True):
            dtype = DTYPES[stack.dtype].numpy
            arrays[name] = np.array(x.T if stack.transposed else x, dtype, order="C")
        if form:
            self.problem = replace(self.problem, b=Stack("float32", 1, k, n, quantize=form))
            arrays["b"], right = _scaled(form, right, rng)
        self._arrays, self._left, self._right = arrays, left, right
        self._expected = left @ right

    def in_float8(self, dtype: str, a_scales: int) -> None:
        """Make A that, with so many scales in each row."""
        problem, arrays = self.problem, self._arrays
        self.problem = replace(problem, a=problem.a._replace(dtype=dtype), a_scales=a_scales)
        arrays["a"] = arrays["a"].astype(ALL_DTYPES[dtype].numpy)
        if a_scales:
            scales = np.random.default_rng().integers(1, 4, (a_scales, problem.m))
            arrays["a_scale"] = scales.astype(np.float32)
            factors = scales[np.arange(problem.k) // FLOAT8_DEPTH % a_scales].T
            self._expected = self._left * factors @ self._right


class AttentionTest(KnownAnswer):
    """Each query is one of the keys, and beside its own score the others weigh nothing."""

    def __init__(self, dtype: str) -> None:
        rng, (m, keys, depth) = np.random.default_rng(), (70, 100, 32)
        k = 1 - 2 * (rng.permutation(keys)[:, None] >> np.arange(depth) % 7 & 1)
        v, chosen = rng.integers(1, 100, (keys, depth)), rng.integers(0, keys, m)
        given = {"q": k[chosen], "k": k, "v": v}
        self._arrays = {name: x.astype(DTYPES[dtype].numpy) for name, x in given.items()}
        self.problem = resolve(Request.of(Attention(), self._arrays)).problem
        self._arrays |= Scalars(scale=16).operand
        self._expected = v[chosen]


def _scaled(form: Format, values: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """With small scales and zero points: as it is laid out, and what that stands for."""
    (k, n), dtype = values.shape, ALL_DTYPES.get(form.values, DTYPES["int8"]).numpy
    group = np.arange(k) // form.group_depth(k)
    scales, points = rng.integers(1, 4, (2, group[-1] + 1, n))
    points *= bool(form.zero_points)
    target = np.empty(form.nbytes(k, n), np.uint8)
    form.lay_out(values.astype(dtype), scales, points, target)
    return target, (values - points[group]) * scales[group]
