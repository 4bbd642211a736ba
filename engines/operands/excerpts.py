"""A box of a problem's outputs as a problem of its own, for a small device or a worker."""

from typing import Generic, Self, TypeVar, cast

import numpy as np

from engines import memory
from engines.operands.operand import Operand, Operands
from engines.ops.dtypes import Array
from engines.ops.problem import Box, Cut, Problem, Stack, Window

ProblemT = TypeVar("ProblemT", bound=Problem)


class Excerpt(Generic[ProblemT]):
    def __init__(self, problem: ProblemT, window: Window, shape: Box) -> None:
        """It is `window`, but for the axes that `shape` leaves whole, and in whole units."""
        axes = zip(window, problem.units, shape, problem.shape, strict=True)
        self.box = Window(*(
            range(x.start - x.start % unit, min(x.stop + -x.stop % unit, extent))
            if size < extent else range(extent)
            for x, unit, size, extent in axes
        ))  # fmt: skip
        self.problem, self._cuts = problem.excerpt(self.box)

    @classmethod
    def largest(cls, problem: ProblemT, shape: Box) -> Self:
        """Of those that windows of that shape have: the one that straddles most units."""
        axes = zip(problem.units, shape, problem.shape, strict=True)
        starts = [min(unit - 1, extent - size) for unit, size, extent in axes]
        window = Window(*(range(at, at + size) for at, size in zip(starts, shape, strict=True)))
        return cls(problem, window, shape)

    def operands(self, operands: Operands) -> Operands:
        return {
            name: part_of(operand, self._cuts[name]) if name in self._cuts else operand
            for name, operand in operands.items()
        }


def part_of(operand: Operand, cut: Cut) -> Operand:
    """The latest part is kept, with its forms, for the windows that read it too."""
    latest = cast(dict[Cut, Operand], operand.form(Cut, dict))
    if cut in latest:
        return latest[cut]
    latest.clear()
    stack, batches, *axes = cut
    rows, columns = (slice(x.start, x.stop) if x else slice(None) for x in axes)
    if stack.listed:
        part = operand.fetched().reshape(1, stack.rows, -1)[:, rows] - (columns.start or 0)
    else:
        part = operand.fetched().reshape(stack.shape)[:, rows, columns]
    if batches:
        part = part[[stack.matrix_of(batch) for batch in batches]]
    if not part.flags.c_contiguous:
        strided, part = part, memory.empty(part.shape, part.dtype)
        part[...] = strided
    latest[cut] = Operand(part)
    return latest[cut]


def columns_of(operand: Operand, stack: Stack, numbers: Array) -> Operand:
    """Those with these numbers, which ascend."""
    if not stack.listed:
        return Operand(operand.fetched().reshape(stack.shape).take(numbers, 2))
    places = numbers.searchsorted(lists := operand.fetched().reshape(stack.rows, -1))
    return Operand(np.sort(np.where(numbers.take(places, mode="clip") == lists, places, -1)))
