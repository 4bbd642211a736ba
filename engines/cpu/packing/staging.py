"""A plain copy of A, for kernels that read A where it lies and cannot read this one."""

import math

import numpy as np

from engines import memory
from engines.ops.dtypes import DTYPES, Array
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Stack
from engines.planner.tiling import round_up

SMALL_ELEMENTS = 1 << 14  # Their copy need be neither aligned nor recycled.


def staged_stack(a: Stack, dtype: str, depth: int = 1) -> Stack | None:
    """A as rows of `dtype`, padded with zeros to a multiple of `depth`; None if it already is."""
    rows, k = (a.columns, a.rows) if a.transposed else (a.rows, a.columns)
    plain = Stack(dtype, a.matrices, rows, round_up(k, depth), a.runs)
    return None if plain == a else plain


def stage(stack: Stack, plain: Stack, a: Array) -> Array:
    if plain.shape == stack.shape and not stack.transposed and a.size < SMALL_ELEMENTS:
        return a.astype(DTYPES[plain.dtype].numpy)
    source = a.reshape(stack.shape)
    source = source.mT if stack.transposed else source
    target = memory.empty(plain.shape, DTYPES[plain.dtype].numpy)
    np.copyto(target[..., : source.shape[-1]], source)
    target[..., source.shape[-1] :] = 0
    return target


def staging_counts(
    problem: GemmProblem, window: tuple[int, int, int], plain: Stack | None
) -> dict[str, float]:
    """The copy is made once for a job, and each window is charged its share."""
    share = math.prod(window) / (problem.batch * problem.m * problem.n)
    return {"stage": math.prod(plain.shape) * share, "stage.call": share} if plain else {}
