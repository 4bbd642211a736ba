"""`normalize` and `softmax`, whose every result depends on its whole row."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from engines.ops.configs import Config, Normalize, Softmax
from engines.ops.dtypes import DTYPES, FLOATS, HALVES, Array
from engines.ops.elementwise import ElementwiseProblem
from engines.ops.operation import Lender, Operation, Resolution, whole_dtype_of
from engines.ops.problem import Box, Context, Stack
from engines.ops.promotion import promoted
from engines.ops.request import Arrays, Request, Shape, TensorSpec
from engines.ops.rules import Violation, one_of
from engines.ops.scalars import Scalars
from engines.ops.shapes import batch_runs, broadcast, check_out_shape, significant, to_rank

EPSILONS = {"layer": 1e-5, "rms": 1e-6, "l2": 1e-12}


@dataclass(frozen=True)
class RowProblem(ElementwiseProblem):
    """`weight` and `bias` are [n], in the accumulator's dtype. `mask` is bool, and broadcasts."""

    accumulator: str
    kind: str  # `softmax`, or a kind of `normalize`.

    @property
    def units(self) -> Box:
        return 1, 1, self.n

    @property
    def operations(self) -> int:
        return 5 * self.batch * self.m * self.n


def _normalize(request: Request, config: Normalize) -> Resolution:
    specs = request.operands
    a, out = specs["a"], config.out.dtype or specs["a"].dtype
    if violations := (*_check(config, specs), *_check_vectors(specs)):
        return Resolution(violations)
    accumulator = promoted("float32", out, *[spec.dtype for spec in specs.values()])
    m, n = max(math.prod(a.shape[:-1]), 1), max(a.shape[-1], 1)
    stacks = (
        ("a", Stack(a.dtype, 1, m, n)),
        *[(name, Stack(accumulator, 1, 1, n)) for name in ("weight", "bias") if name in specs],
    )
    problem = RowProblem(1, m, n, Context.of(request), stacks, out, accumulator, config.kind)
    return Resolution((), {"out": TensorSpec(out, a.shape)}, problem)


def _softmax(request: Request, config: Softmax) -> Resolution:
    a, mask = request.operands["a"], request.operands.get("mask")
    if violations := (*_check(config, {"a": a}), *(check_mask(mask, a.shape) if mask else ())):
        return Resolution(violations)
    shape, views = (1, 1) if 0 in a.shape else to_rank(a.shape, max(len(a.shape), 2)), {}
    own = to_rank(mask.shape if mask and 0 not in a.shape else (), len(shape))
    if config.causal:
        views["mask"], own = partial(_causal, own, shape[-2], shape[-1]), (*own[:-2], *shape[-2:])
    masks = [("mask", _stack("bool", own, shape))] if mask or config.causal else []
    shape = shape if masks else (math.prod(shape[:-1]), shape[-1])
    out, stacks = config.out.dtype or a.dtype, (("a", _stack(a.dtype, shape, shape)), *masks)
    problem = RowProblem(
        *stacks[0][1].shape, Context.of(request), stacks, out, promoted("float32", a.dtype, out),
        "softmax",
    )  # fmt: skip
    return Resolution((), {"out": TensorSpec(out, a.shape)}, problem, views)


def _stack(dtype: str, own: Shape, shape: Shape) -> Stack:
    return Stack(dtype, math.prod(own[:-2]), own[-2], own[-1], batch_runs(own[:-2], shape[:-2]))


def _causal(shape: Shape, rows: int, columns: int, mask: Array) -> Array:
    both: Array = np.logical_and(mask.reshape(shape), np.tri(rows, columns, dtype=bool))
    return both


def _check(config: Config, specs: Mapping[str, TensorSpec]) -> Iterator[Violation]:
    dtypes = {name: spec.dtype for name, spec in specs.items()} | {"out.dtype": config.out.dtype}
    for name, dtype in dtypes.items():
        if dtype not in (None, *FLOATS):
            yield Violation("row.dtype", name, f"{name} is {dtype}; use {one_of(FLOATS)}")
    if not specs["a"].shape:
        yield Violation("a.rank", "a", "a is a scalar; it needs at least one axis")
    yield from check_out_shape(config.out, specs["a"].shape)


def _check_vectors(specs: Mapping[str, TensorSpec]) -> Iterator[Violation]:
    row = specs["a"].shape[-1:]
    for name, spec in specs.items():
        if name != "a" and row and significant(spec.shape) != significant(row):
            message = f"{name} has shape {list(spec.shape)}; it must be a row of a, {list(row)}"
            yield Violation("normalize.shape", name, message)


def check_mask(mask: TensorSpec, shape: Shape) -> Iterator[Violation]:
    if mask.dtype not in DTYPES or not DTYPES[mask.dtype].is_whole:
        message = f"mask is {mask.dtype}; use bool or integers, where 0 leaves an entry out"
        yield Violation("softmax.mask", "mask", message)
    elif broadcast(mask.shape, shape) != shape:
        message = f"mask has shape {list(mask.shape)}; it must broadcast to a's {list(shape)}"
        yield Violation("softmax.mask", "mask", message)


def _bare_dtype(_: Operation, lent: Lender, name: str, document: Mapping[str, Any]) -> str:
    if name == "mask":
        return whole_dtype_of(document[name])
    dtype = next((x for x in map(lent, ("a", "weight", "bias")) if x in FLOATS), "float64")
    return "float32" if dtype in HALVES else dtype


def _softmax_arguments(config: Softmax) -> Arrays:
    """`causal` is applied to the mask, so it needs one."""
    return Scalars(scale=config.scale).operand | {"mask": np.array(True)}


NORMALIZE = Operation(
    Normalize,
    _normalize,
    lambda x: Scalars(epsilon=EPSILONS[x.kind] if x.epsilon is None else x.epsilon).operand,
    required={"a": "float32"},
    usual_result="float32",
    optional=("weight", "bias"),
    bare_dtype=_bare_dtype,
    stand_ins=lambda _: {"epsilon": None},
)
SOFTMAX = Operation(
    Softmax,
    _softmax,
    _softmax_arguments,
    required={"a": "float32"},
    usual_result="float32",
    optional=("mask",),
    bare_dtype=_bare_dtype,
    stand_ins=lambda _: {"scale": None},
)
