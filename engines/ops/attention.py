"""`attention`: softmax(q · kᵀ) · v, with operands read through their views and no scores written.

Callers cannot name it: fusing.py finds it among a chain's steps. What it refuses, they run.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from engines.errors import InvalidRequestError
from engines.memo import lazy
from engines.ops.configs import Config, View
from engines.ops.dtypes import FLOATS, Array
from engines.ops.gemm_problem import MOST_PLAIN_TERMS
from engines.ops.operation import Operation, Resolution
from engines.ops.problem import MAX_BATCH_RUNS, Box, Context, Input, Problem, Stack
from engines.ops.request import Request, Shape, TensorSpec
from engines.ops.rowwise import check_mask
from engines.ops.rules import Violation
from engines.ops.scalars import Scalars
from engines.ops.shapes import broadcast, to_rank
from engines.ops.strides import Strided, stages_of

NAMES = "q", "k", "v"
MOST_KEYS = MOST_PLAIN_TERMS  # More would need carried sums, and outlast a window.
FEW_KEYS = 1024  # One task takes all keys of its queries, so more of them need as many queries.


class Attention(Config):
    op = "attention"

    views: tuple[tuple[View, ...], ...] = (), (), ()  # For q, k and v, those to apply in turn.
    is_k_across: bool = False  # Whether k is then [depth, keys].
    scale: float = 1.0
    causal: bool = False
    joins_heads: bool = False  # Whether the result is [queries, heads, width] in its last axes.


class Matrices(NamedTuple):
    """Where an operand has a matrix for each head of each batch. All counts are of elements."""

    stack: Stack  # All of it, as one row.
    start: int
    row_stride: int
    column_stride: int
    strides: tuple[int, ...]  # Along the problem's `lead`.


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """Each of the `m` queries has a row of results, in which the heads lie side by side.

    A matrix of q is [m, depth], and its rows are dense. Those of k are [keys, depth], of v
    [keys, width] and of `mask` [keys, m].
    """

    lead: Shape  # The axes that its matrices lie along, the heads' last. None has the length 1.
    heads: int
    keys: int
    depth: int
    causal: bool
    operands: tuple[tuple[str, Matrices], ...]

    @lazy
    def inputs(self) -> Mapping[str, Input]:
        return {name: Input(x.stack, "--") for name, x in self.operands}

    def resized(self, shape: Box, stacks: Mapping[str, Stack]) -> Self:
        """Only for its sizes: no kernel takes excerpts."""
        return replace(self, batch=shape[0], m=shape[1])

    @property
    def width(self) -> int:
        return self.n // self.heads

    @property
    def units(self) -> Box:
        return 1, 1, self.n

    @property
    def out_dtype(self) -> str:
        return self.dtype

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.heads * self.m * self.keys * (self.depth + self.width)


UNFUSED = Violation("kernel.unknown", "", "these steps of attention are run one by one")


def scale_range(dtype: str) -> tuple[float, float]:
    """For its magnitude, within which −∞ times it stays so, and 0 too."""
    limits = np.finfo(np.float64 if dtype == "float64" else np.float32)
    return float(limits.tiny), float(limits.max)


def _resolve(request: Request, config: Attention) -> Resolution:
    with suppress(InvalidRequestError):
        if resolution := _fused(request, config):
            return resolution
    return Resolution((UNFUSED,))


def _fused(request: Request, config: Attention) -> Resolution | None:
    specs, mask = request.operands, request.operands.get("mask")
    dtype = specs["q"].dtype
    if dtype not in FLOATS or any(specs[x].dtype != dtype or specs[x].stored for x in NAMES):
        return None
    q, k, v = map(_viewed, (specs[x].shape for x in NAMES), config.views)
    if not (q and k and v and len(q.axes) == len(k.axes) == len(v.axes) >= 2 + config.joins_heads):
        return None
    k = _transposed(k) if config.is_k_across else k
    (*_, m, depth), (*_, keys, width) = q.shape, v.shape
    lead = broadcast(q.shape[:-2], k.shape[:-2])
    if lead is None or broadcast(lead, v.shape[:-2]) != lead or k.shape[-2:] != (keys, depth):
        return None
    if keys > min(MOST_KEYS, max(FEW_KEYS, math.prod(lead) * m)) or q.axes[-1].stride != 1:
        return None

    stacks = {x: Stack(dtype, 1, 1, math.prod(specs[x].shape)) for x in NAMES}
    strided, views, scores = {"q": q, "k": k, "v": v}, {}, (*lead, m, keys)
    if mask:
        if any(check_mask(mask, scores)):
            return None
        *outer, rows, columns = shape = to_rank(mask.shape, len(scores))
        stacks["mask"] = Stack("bool", 1, 1, math.prod(shape))
        strided["mask"] = Strided.dense((*outer, columns, rows))
        if rows > 1 < columns:
            views["mask"] = partial(_by_key, shape)
    if len(axes := [axis for axis, length in enumerate(lead) if length > 1]) > MAX_BATCH_RUNS:
        return None
    operands = tuple([(x, _matrices(stacks[x], strided[x], axes)) for x in stacks])
    heads = lead[-1] if config.joins_heads else 1
    problem = AttentionProblem(
        math.prod(lead) // heads, m, heads * width, Context.of(request),
        tuple([lead[axis] for axis in axes]), heads, keys, depth, config.causal, operands,
    )  # fmt: skip
    shape = (*lead[:-1], m, heads, width) if config.joins_heads else (*lead, m, width)
    return Resolution((), {"out": TensorSpec(dtype, shape)}, problem, views)


def _viewed(shape: Shape, views: Sequence[View]) -> Strided | None:
    """None if it is empty, or no strides describe it."""
    strided = Strided.dense(shape)
    for view in views:
        ranges, shape, order = stages_of(view, strided.shape)
        if 0 in shape or not (reshaped := strided.sliced(ranges).reshaped(shape)):
            return None
        strided = reshaped.permuted(order)
    return None if 0 in shape else strided


def _transposed(x: Strided) -> Strided:
    return x._replace(axes=(*x.axes[:-2], x.axes[-1], x.axes[-2]))


def _by_key(shape: Shape, mask: Array) -> Array:
    return mask.reshape(shape).swapaxes(-1, -2)


def _matrices(stack: Stack, strided: Strided, axes: Sequence[int]) -> Matrices:
    *strides, row, column = [stride * (length > 1) for length, stride in strided.axes]
    return Matrices(stack, strided.start, row, column, tuple([strides[axis] for axis in axes]))


ATTENTION = Operation(
    Attention,
    _resolve,
    lambda x: Scalars(scale=x.scale).operand,
    required=dict.fromkeys(NAMES, "float32"),
    usual_result="float32",
    optional=("mask",),
)
