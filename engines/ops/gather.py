"""`take` and `view`, which only move elements."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from engines.errors import InvalidRequestError
from engines.memo import lazy
from engines.ops.configs import Config, Take, View
from engines.ops.dtypes import DTYPES, Array
from engines.ops.operation import Operation, Resolution
from engines.ops.problem import BatchRun, Box, Context, Input, Problem, Stack
from engines.ops.promotion import check_known
from engines.ops.request import Request, Shape, TensorSpec
from engines.ops.rules import MAX_RANK, Violation
from engines.ops.scalars import Scalars
from engines.ops.shapes import check_out_shape
from engines.ops.strides import Axis, Strided, merged, stages_of

WHOLE_TABLE_BYTES = 256 << 20
MOST_KEPT_OFFSETS = 128  # With a plan. More are made for each run.


@dataclass(frozen=True)
class GatherProblem(Problem):
    """out[batch, row, column] = a[indices[batch] + row · row_stride + column · column_stride].

    A negative entry of `indices` gives zeros. No other leads outside `a`.
    """

    a: Stack  # As one row.
    row_stride: int
    column_stride: int

    @lazy
    def inputs(self) -> Mapping[str, Input]:
        indices = Stack("int64", self.batch, 1, 1, (BatchRun(1, self.batch, 1),))
        return {"a": Input(self.a, "--"), "indices": Input(indices, "--")}

    def resized(self, shape: Box, stacks: Mapping[str, Stack]) -> Self:
        return replace(self, batch=shape[0])

    @property
    def units(self) -> Box:
        return 1, self.m, self.n

    @property
    def out_dtype(self) -> str:
        return self.a.dtype

    @property
    def operations(self) -> int:
        return 0


@dataclass(frozen=True)
class CopyProblem(GatherProblem):
    is_copy = True


def _take(request: Request, config: Take) -> Resolution:
    a, indices = request.operands["a"], request.operands["indices"]
    shape = *indices.shape, *a.shape[1:]
    if violations := (*_check_take(a, indices), *_check_result(config, a.dtype, shape)):
        return Resolution(violations)
    count, width, size = a.shape[0], math.prod(a.shape[1:]), math.prod(shape)
    checked, limits = partial(_checked, count), {"indices": count}
    outputs = {"out": TensorSpec(a.dtype, shape)}
    # A device may keep a small table that lies in one piece. Of others, the host picks the rows.
    if a.stored and (len(a.runs) > 1 or a.is_edited or not 0 < a.nbytes <= WHOLE_TABLE_BYTES):
        problem = _copy(request, a.dtype, size)
        return Resolution((), outputs, problem, picked={"a": ("indices", checked)}, limits=limits)
    stack = Stack(a.dtype, 1, 1, max(count * width, 1))
    problem = GatherProblem(
        max(math.prod(indices.shape), 1), 1, max(width, 1), Context.of(request), stack, 0, 1
    )
    views: dict[str, Any] = {"indices": lambda given: checked(given) * width}
    if not count:
        views["a"] = lambda _: np.zeros(1, DTYPES[a.dtype].numpy)
    return Resolution((), outputs, problem, views, limits=limits)


def _checked(count: int, indices: Array) -> Array:
    """Raises InvalidRequestError."""
    if indices.min() < -1 or indices.max() >= count:
        wrong = indices[(indices < -1) | (indices >= count)][0]
        message = f"indices holds {wrong}, but a has {count} rows, which are numbered from 0"
        raise InvalidRequestError([Violation("take.range", "indices", message)])
    return indices.astype(np.int64).ravel()


def _copy(request: Request, dtype: str, size: int) -> GatherProblem:
    size = max(size, 1)
    return CopyProblem(1, 1, size, Context.of(request), Stack(dtype, 1, 1, size), 0, 1)


def _view(request: Request, config: View) -> Resolution:
    a = request.operands["a"]
    try:
        ranges, reshaped, order = stages_of(config, a.shape)
    except InvalidRequestError as error:
        return Resolution(error.violations)
    shape = tuple([reshaped[axis] for axis in order])
    if violations := (*_check_result(config, a.dtype, shape),):
        return Resolution(violations)

    given, outputs, picked = a.shape, {"out": TensorSpec(a.dtype, shape)}, {}
    if a.stored and given and (count := len(ranges[0])) != given[0]:
        picked["a"], ranges[0], given = ranges[0], range(count), (count, *given[1:])
    views: dict[str, Any] = {}
    strided = Strided.dense(given).sliced(ranges)
    if order != sorted(order) and 0 not in shape:
        if not (split := strided.reshaped(reshaped)):  # So it is copied first.
            views["a"] = partial(_cut, given, ranges)
            given, split = reshaped, Strided.dense(reshaped)
        strided = split.permuted(order)
    axes, start, size = merged(strided.axes), strided.start, math.prod(given)
    if 0 in shape or axes in ([Axis(size, 1)], [] if size == 1 else None):
        return Resolution((), outputs, _copy(request, a.dtype, size), views, picked=picked)

    *outer, rows, columns = [Axis(1, 1)] * (2 - len(axes)) + axes
    batch, context = math.prod([axis.length for axis in outer]), Context.of(request)
    problem = GatherProblem(
        batch, rows.length, columns.length, context._replace(stored=context.stored - {*picked}),
        Stack(a.dtype, 1, 1, size), rows.stride, columns.stride,
    )  # fmt: skip
    kept = _offsets(start, outer) if batch <= MOST_KEPT_OFFSETS else None
    views["indices"] = lambda _: _offsets(start, outer) if kept is None else kept
    return Resolution((), outputs, problem, views, picked=picked)


def _cut(shape: Shape, ranges: Sequence[range], array: Array) -> Array:
    return array.reshape(shape)[tuple(slice(x.start, x.stop) for x in ranges)]


def _offsets(start: int, axes: Sequence[Axis]) -> Array:
    offsets = np.array([start], np.int64)
    for length, stride in axes:
        offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
    return offsets


def _check_take(a: TensorSpec, indices: TensorSpec) -> Iterator[Violation]:
    if not a.shape:
        yield Violation("a.rank", "a", "a is a scalar; it needs at least one axis")
    if indices.dtype not in DTYPES or DTYPES[indices.dtype].kind != "integer":
        yield Violation("take.dtype", "indices", f"indices is {indices.dtype}; use integers")


def _check_result(config: Config, dtype: str, shape: Shape) -> Iterator[Violation]:
    yield from check_known("a", dtype, "a.dtype.unsupported")
    yield from check_out_shape(config.out, shape)
    if config.out.dtype not in (None, dtype):
        message = f"out.dtype is {config.out.dtype}, but {config.op} keeps {dtype}; add converts"
        yield Violation("out.dtype.mismatch", "out.dtype", message)
    if len(shape) > MAX_RANK:
        message = f"the result would have {len(shape)} axes; the limit is {MAX_RANK}"
        yield Violation("shape.too_large", "out", message)


_ARGUMENTS = Scalars().operand | {"indices": np.zeros(1, np.int64)}

TAKE = Operation(
    Take,
    _take,
    lambda _: _ARGUMENTS,
    required={"a": "float32", "indices": "int64"},
    usual_result="float32",
    bare_dtype=lambda _, lent, name, document: "int64" if name == "indices" else "float64",
)
VIEW = Operation(View, _view, lambda _: _ARGUMENTS, {"a": "float32"}, "float32")
