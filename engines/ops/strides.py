"""Where the elements of a view lie in its source."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from engines.errors import InvalidRequestError
from engines.ops.configs import Config, View
from engines.ops.request import Shape
from engines.ops.rules import Violation


class Axis(NamedTuple):
    length: int
    stride: int  # In elements.


class Strided(NamedTuple):
    axes: tuple[Axis, ...]
    start: int = 0

    @classmethod
    def dense(cls, shape: Shape) -> Self:
        return cls(tuple([Axis(x, math.prod(shape[at + 1 :])) for at, x in enumerate(shape)]))

    @property
    def shape(self) -> Shape:
        return tuple([axis.length for axis in self.axes])

    def sliced(self, ranges: Sequence[range]) -> "Strided":
        pairs = [(x, axis.stride) for x, axis in zip(ranges, self.axes, strict=True)]
        start = self.start + sum([x.start * stride for x, stride in pairs])
        return Strided(tuple([Axis(len(x), stride) for x, stride in pairs]), start)

    def reshaped(self, shape: Shape) -> "Strided | None":
        """None if no strides describe that. It must not be empty."""
        runs, axes, (left, stride) = merged(self.axes), list[Axis](), Axis(1, 1)
        for length in reversed(shape):
            if left == 1 < length:
                left, stride = runs.pop()
            if left % length:
                return None
            axes.insert(0, Axis(length, stride))
            left, stride = left // length, stride * length
        return Strided(tuple(axes), self.start)

    def permuted(self, order: Sequence[int]) -> "Strided":
        return Strided(tuple([self.axes[axis] for axis in order]), self.start)


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The fewest axes that visit the same elements in the same order."""
    runs: list[Axis] = []
    for length, stride in axes:
        if runs and runs[-1].stride == length * stride:
            runs[-1] = Axis(runs[-1].length * length, stride)
        elif length != 1:
            runs.append(Axis(length, stride))
    return runs


def swaps(config: Config, axis: int) -> bool:
    """Whether it is a view that only swaps that axis, counted from the end, with the next."""
    if not isinstance(config, View) or config.slice or config.reshape is not None or config.kernel:
        return False
    order = [*range(rank := len(config.permute or ()))]
    if rank >= -axis:
        order[axis], order[axis + 1] = order[axis + 1], order[axis]
    return rank >= -axis and [x + rank * (x < 0) for x in config.permute or ()] == order


def stages_of(view: View, shape: Shape) -> tuple[list[range], Shape, list[int]]:
    """Its slices, its new shape and its order of axes, in full. Raises InvalidRequestError."""
    ranges = _ranges(view.slice, shape)
    reshaped = _reshaped(view.reshape, tuple(map(len, ranges)))
    return ranges, reshaped, _order(view.permute, len(reshaped))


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
