"""`take` and `view`, which only move elements."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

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

WHOLE_TABLE_BYTES = 256 << 20
MOST_KEPT_OFFSETS = 128  # With a plan. More are made for each run.


class Axis(NamedTuple):
    length: int
    stride: int  # In elements.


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
        ranges = _ranges(config.slice, a.shape)
        reshaped = _reshaped(config.reshape, sliced := tuple(map(len, ranges)))
        order = _order(config.permute, len(reshaped))
    except InvalidRequestError as error:
        return Resolution(error.violations)
    shape = tuple([reshaped[axis] for axis in order])
    if violations := (*_check_result(config, a.dtype, shape),):
        return Resolution(violations)

    given, outputs, picked = a.shape, {"out": TensorSpec(a.dtype, shape)}, {}
    if a.stored and sliced[:1] != given[:1]:
        picked["a"], ranges[0], given = ranges[0], range(sliced[0]), (sliced[0], *given[1:])
    views: dict[str, Any] = {}
    axes, start = _sliced(given, ranges)
    if order != sorted(order) and 0 not in shape:
        if (split := _split(axes, reshaped)) is None:  # No strides describe it, so it is copied.
            views["a"] = partial(_cut, given, ranges)
            given, (split, start) = reshaped, _sliced(reshaped, [*map(range, reshaped)])
        axes = [split[axis] for axis in order]
    axes, size = _merged(axes), math.prod(given)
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


def _sliced(shape: Shape, ranges: Sequence[range]) -> tuple[list[Axis], int]:
    """With the offset of the first element."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    pairs = [*zip(ranges, strides, strict=True)]
    return [Axis(len(x), stride) for x, stride in pairs], sum([x.start * y for x, y in pairs])


def _cut(shape: Shape, ranges: Sequence[range], array: Array) -> Array:
    return array.reshape(shape)[tuple(slice(x.start, x.stop) for x in ranges)]


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """The fewest axes that visit the same elements in the same order."""
    merged: list[Axis] = []
    for length, stride in axes:
        if merged and merged[-1].stride == length * stride:
            merged[-1] = Axis(merged[-1].length * length, stride)
        elif length != 1:
            merged.append(Axis(length, stride))
    return merged


def _split(axes: Sequence[Axis], shape: Shape) -> list[Axis] | None:
    """Those elements in that shape, if strides can describe it."""
    runs, split, (left, stride) = _merged(axes), list[Axis](), Axis(1, 1)
    for length in reversed(shape):
        if left == 1 < length:
            left, stride = runs.pop()
        if left % length:
            return None
        split.insert(0, Axis(length, stride))
        left, stride = left // length, stride * length
    return split


def _offsets(start: int, axes: Sequence[Axis]) -> Array:
    offsets = np.array([start], np.int64)
    for length, stride in axes:
        offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
    return offsets


def _refusal(field: str, given: object, advice: str) -> InvalidRequestError:
    message = f"{field} is {given}; {advice}".replace("None", "null")
    return InvalidRequestError([Violation(f"view.{field}", field, message)])


def _ranges(bounds: Sequence[tuple[int | None, int | None] | None], shape: Shape) -> list[range]:
    if len(bounds) > len(shape):
        raise _refusal("slice", f"for {len(bounds)} axes", f"a has the shape {list(shape)}")
    bounds = *bounds, *[None] * (len(shape) - len(bounds))
    return [range(n)[slice(*x or [None])] for x, n in zip(bounds, shape, strict=True)]


def _reshaped(wanted: Shape | None, shape: Shape) -> Shape:
    if wanted is None:
        return shape
    lengths = [x or (shape[axis] if axis < len(shape) else 0) for axis, x in enumerate(wanted)]
    size, known = math.prod(shape), math.prod([x for x in lengths if x != -1])
    if lengths.count(-1) == 1 and known > 0:
        lengths[lengths.index(-1)] = size // known
    if min(lengths, default=0) < 0 or math.prod(lengths) != size:
        advice = f"it must hold the {size} elements of {list(shape)}, and have at most one −1"
        raise _refusal("reshape", list(wanted), advice)
    return tuple(lengths)


def _order(wanted: Shape | None, rank: int) -> list[int]:
    order = [*range(rank)] if wanted is None else [x + rank * (x < 0) for x in wanted]
    if sorted(order) != [*range(rank)]:
        raise _refusal("permute", list(wanted or ()), f"it must list each of {rank} axes once")
    return order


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
