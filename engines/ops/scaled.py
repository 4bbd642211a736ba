"""Scaled operands of gemm, whose bytes stand for `(values − zero_point) · scale`.

The scale of `b` is the operand `b_scale`, and so on. Kernels meet them in one of three ways:

    on the integer units   both are integers, and their scales hold for all of K
    as narrow weights      `b` is a matrix whose scales suit the layout of quantized.py
    widened                any other, which becomes reals before a kernel sees it

An fp8 `a` beside narrow fp8 weights is also offered as it is, to kernels with such instructions.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from engines.ops.configs import Block, Gemm
from engines.ops.dtypes import DTYPES, FLOAT8, FLOATS, HALVES, Array
from engines.ops.gemm_problem import FLOAT8_DEPTH
from engines.ops.operation import SCALE_PARTS, LastingView, Recipe
from engines.ops.quantized import GROUP_DEPTHS, PANEL_COLUMNS, Format
from engines.ops.request import Shape, TensorSpec
from engines.ops.rules import Violation, one_of
from engines.ops.shapes import broadcasts_to, significant, to_rank

BYTES = "int8", "uint8"
MOST_INTEGER_TERMS = (2**31 - 1) // 255**2  # No int32 sum of so many can overflow.
FEWEST_COLUMNS = PANEL_COLUMNS // 4  # Fewer take less room as float32 than in a panel.
ONE, ZERO = np.ones((), np.float32), np.zeros((), np.float32)


class Scaling(NamedTuple):
    """How the values of one operand stand for reals."""

    name: str
    values: TensorSpec
    parts: Mapping[str, TensorSpec]  # Its scale and its zero point, as far as it has them.
    block: Block | None
    is_k_last: bool  # Among the axes of its values.

    def check(self) -> Iterator[Violation]:
        name, (dtype, shape, *_) = self.name, self.values
        if dtype not in (*BYTES, *FLOAT8):
            message = f"{name} is {dtype}; values with a scale are {one_of([*BYTES, *FLOAT8])}"
            yield Violation("scale.dtype", name, message)
        if "scale" not in self.parts and (self.parts or self.block):
            message = f"{name} has a {'block' if self.block else 'zero_point'}, so it needs a scale"
            yield Violation("field.missing", f"{name}.scale", message)
        if self.block and len(shape) < 2:
            message = f"{name} has shape {list(shape)}; only matrices have blocks"
            yield Violation("scale.shape", f"{name}.block", message)
            return
        for part, spec in self.parts.items():
            field, kinds = f"{name}.{part}", ["float"] + ["integer"] * (part == "zero_point")
            if spec.dtype not in DTYPES or DTYPES[spec.dtype].kind not in kinds:
                wanted = one_of(FLOATS) if part == "scale" else f"{dtype}, as {name} is, or float32"
                yield Violation("scale.dtype", field, f"{field} is {spec.dtype}; use {wanted}")
            if advice := self._misfit(part, spec.shape):
                message = f"{field} has shape {list(spec.shape)}; for {list(shape)} values {advice}"
                yield Violation("scale.shape", field, message)

    def _misfit(self, part: str, given: Shape) -> str | None:
        """What would fit, unless that shape does."""
        shape = self.values.shape
        if self.block:
            grid = (*shape[:-2], *(-(-x // y) for x, y in zip(shape[-2:], self.block, strict=True)))
            is_whole = broadcasts_to(given, grid) and (1, 1, *given)[-2:] == grid[-2:]
            if is_whole or (part == "zero_point" and not significant(given)):
                return None
            return f"in blocks of {list(self.block)} it must be {list(grid)}"
        if broadcasts_to(given, shape):
            return None
        if len(shape) < 2:
            return f"it must be [] or {list(shape)}"
        return (
            f"it must be [] for the tensor, {[*shape[:-1], 1]} for each row or "
            f"{[shape[-1]]} for each column; or give block"
        )

    @property
    def _k_axis(self) -> int:
        return -1 if self.is_k_last or len(self.values.shape) < 2 else -2

    @property
    def depth(self) -> int | None:
        """How many values in a row along K share their scale and zero point. None is all."""
        if all((1, 1, *x.shape)[self._k_axis] == 1 for x in self.parts.values()):
            return None
        return self.block[self._k_axis] if self.block else 1

    @property
    def is_whole(self) -> bool:
        """Whether its values, less their zero points, are integers within ±255."""
        dtype = self.values.dtype
        return dtype in BYTES and self.parts.get("zero_point", self.values).dtype == dtype

    @property
    def format(self) -> Format | None:
        """As narrow weights, if it can be laid out so."""
        (dtype, shape, *_), depth = self.values, self.depth
        group = depth and next((x for x in GROUP_DEPTHS if depth % x == 0), 0)
        if len(shape) != 2 or group == 0 or shape[not self.is_k_last] < FEWEST_COLUMNS:
            return None
        points: Literal["bytes", "reals"] | None = None
        if "zero_point" in self.parts or dtype == "uint8":
            points = "bytes" if self.is_whole else "reals"
        return Format("int8" if dtype in BYTES else dtype, group, points)

    def recipe(self, make: Callable[..., Array]) -> Recipe:
        return Recipe(make, tuple([f"{self.name}_{part}" for part in self.parts]))

    def views_for_lines(self) -> dict[str, LastingView]:
        """What gives each row of A, or column of B, a scale and a zero point of its own."""
        lines = [*self.values.shape]
        lines[self._k_axis] = 1
        view = LastingView((Spreading(tuple(lines), self.block),))
        return {
            f"{self.name}_{part}": view
            for part, spec in self.parts.items()
            if math.prod(spec.shape) != math.prod(lines)
        }

    def view_by_depth(self) -> LastingView:
        """What gives the rows of A their scales as [each FLOAT8_DEPTH of K or all of it, row]."""
        *rows, k = self.values.shape
        if self.depth:
            return LastingView((Spreading((*rows, k), self.block, (1, FLOAT8_DEPTH)), _by_depth))
        return LastingView((Spreading((*rows, 1), self.block), _by_depth))


def _by_depth(scales: Array) -> Array:
    return scales.reshape(-1, scales.shape[-1]).T


def scalings_of(config: Gemm, specs: Mapping[str, TensorSpec]) -> dict[str, Scaling]:
    info, scalings = config.gemm_info, {}
    for name, is_k_last in (("a", not info.transpose_a), ("b", info.transpose_b)):
        parts = {part: specs[x] for part in SCALE_PARTS if (x := f"{name}_{part}") in specs}
        block = getattr(config, f"{name}_block", None)
        if parts or block or specs[name].dtype in FLOAT8:
            scalings[name] = Scaling(name, specs[name], parts, block, is_k_last)
    return scalings


def counted_dtypes(a: str | None, b: str | None) -> tuple[str, str]:
    """What they meet as, where None is a scaled operand."""
    usual = next((x for x in (a, b) if x in HALVES), None) or "float32"
    return usual if a is None else a, usual if b is None else b


def suit_integer_units(scalings: Mapping[str, Scaling], k: int) -> bool:
    """Whether the product is an exact sum of integers, scaled by its row and by its column."""
    if len(scalings) < 2 or k > MOST_INTEGER_TERMS:
        return False
    a, b = scalings["a"], scalings["b"]
    is_one_matrix = len(b.values.shape) <= 2 and (a.is_k_last or len(a.values.shape) <= 2)
    return is_one_matrix and all(x.is_whole and not x.depth for x in (a, b))


def suit_float8_units(scalings: Mapping[str, Scaling]) -> bool:
    """Whether the product is sums of fp8 by fp8, each scaled by its row and by its column."""
    are_plain = (
        x.values.dtype in FLOAT8 and "zero_point" not in x.parts for x in scalings.values()
    )
    if len(scalings) < 2 or not all(are_plain):
        return False
    return scalings["a"].is_k_last and not (scalings["a"].depth or 0) % FLOAT8_DEPTH


@dataclass(frozen=True)
class Spreading:
    """From a scale or a zero point, to one for every `steps` values of that shape."""

    shape: Shape
    block: Block | None
    steps: Block = (1, 1)  # Along the last two axes. They divide the block's sides.

    def __call__(self, part: Array) -> Array:
        part, shape = part.reshape(to_rank(part.shape, len(self.shape))), [*self.shape]
        for axis in (-2, -1) if self.block else ():
            shape[axis] = -(-shape[axis] // self.steps[axis])
            if self.block and part.shape[axis] > 1:
                part = part.take(
                    np.arange(shape[axis]) * self.steps[axis] // self.block[axis], axis
                )
        return np.broadcast_to(part, shape)


@dataclass(frozen=True)
class Widening:
    dtype: str
    block: Block | None
    view: Callable[[Array], Array] | None  # Of the reals.

    def __call__(self, target: Array, values: Array, *parts: Array) -> Array:
        dtype, spread = DTYPES[self.dtype], Spreading(values.shape, self.block)
        if values.dtype.kind in "iu":
            reals = values.astype(dtype.real)
        else:  # Looking them up is several times quicker than converting each.
            codes = np.arange(256, dtype=np.uint8).view(values.dtype)
            reals = codes.astype(dtype.real)[values.view(np.uint8)]
        with np.errstate(all="ignore"):
            for apply, part in [*zip((np.multiply, np.subtract), parts, strict=False)][::-1]:
                apply(reals, spread(part.astype(dtype.real)), out=reals)
        reals = self.view(reals) if self.view else reals
        np.copyto(target := target.view(dtype.numpy).reshape(reals.shape), reals)
        return target


@dataclass(frozen=True)
class LayingOut:
    form: Format
    block: Block | None
    is_transposed: bool

    def __call__(
        self, target: Array, values: Array, scale: Array = ONE, zero_point: Array = ZERO
    ) -> Array:
        block = self.block or (1, 1)
        parts = [x.reshape(to_rank(x.shape, 2)) for x in (scale, zero_point)]
        if self.is_transposed:
            values, parts, block = values.T, [x.T for x in parts], block[::-1]
        spread = Spreading(values.shape, block, (self.form.group_depth(len(values)), 1))
        with np.errstate(over="ignore"):
            scale, zero_point = (spread(x.astype(np.float32)) for x in parts)
        return self.form.lay_out(values, scale, zero_point, target)
