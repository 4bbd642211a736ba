"""A run's launches on the CPU: a `Work` for each, with all but a few of its addresses filled in."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import numpy as np

from engines import memory
from engines.cpu.threads.launch import Finder, Launcher, scratch_sizes
from engines.cpu.work import ARGUMENT_BYTES, Work
from engines.kernel import AnyPlan, Script
from engines.operands.operand import Operand, Operands
from engines.operands.ranking import Ranking
from engines.ops.dtypes import Array


class CpuScript(Script):
    """What a job supplies or takes is read and written where it lies."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._works = launcher, list[Work]()
        self._pattern = cache(_pattern)  # A model's layers share their plans.
        self._spares = memory.Spares(lambda size: memory.empty((size,)))
        self._stand_ins: list[Array] = []  # For what is given, and then for what leaves.
        self._patches: list[tuple[Work, str, int]] = []  # A field, and the stand-in that it is of.
        self._held: dict[int, object] = {}  # All else that a `Work` has the address of.

    def given(self, like: Operand) -> Operand:
        self._stand_ins.append(like.host.view())  # Two inputs of this job may be one array.
        return Operand(self._stand_ins[-1])

    def resident(self, like: Operand) -> Operand:
        return Operand(self._spares.take(like.host.nbytes))

    def leaving(self, like: Operand, stays: bool) -> Operand:
        self._stand_ins.append(like.host)
        return like

    def release(self, result: Operand) -> None:
        self._spares.give_back(result.host)

    def add(self, plan: AnyPlan, operands: Operands, out: Operand) -> None:
        (pattern, fields, finders), weights = self._pattern(plan), plan.problem.weights
        self._works.append(work := type(pattern).from_buffer_copy(pattern))
        work.first_index = out.first_index if isinstance(out, Ranking) else 0
        arrays = {field: operands[name].host for field, name in fields.items()}
        arrays |= {field: find(operands, out) for field, find in finders.items()}
        numbers = {id(x): number for number, x in enumerate(self._stand_ins)}
        kept: list[object] = [x.host for name, x in operands.items() if x.origin or name == weights]
        kept += [x for each in operands.values() if each.origin for x in each.forms.values()]
        self._held |= {id(x): x for x in kept}
        for field, array in (arrays | {"out": out.host}).items():
            if id(array) in numbers:
                self._patches.append((work, field, numbers[id(array)]))
                continue
            setattr(work, field, memory.address(array))
            if id(array) not in self._held:
                self._held[id(array)] = array
                self.nbytes += array.nbytes

    def finish(self) -> None:
        del self._stand_ins, self._pattern
        self._addresses = np.array([*map(ctypes.addressof, self._works)], np.int64)
        self._sizes = [*map(max, zip(*map(scratch_sizes, self._works), strict=True))]

    def play(self, given: Sequence[Operand], leaving: Sequence[Operand], timed: bool) -> None:
        addresses = [memory.address(x.host) for x in (*given, *leaving)]
        for work, field, number in self._patches:
            setattr(work, field, addresses[number])
        self._launcher.run_all(self._addresses, self._sizes)


def _pattern(plan: AnyPlan) -> tuple[Work, dict[str, str], dict[str, Finder]]:
    """The `Work` of its one launch, without addresses, and where those come from."""
    kernel, work = cast(Any, plan.kernel), type(plan.program).from_buffer_copy(plan.program)
    memoryview(work).cast("B")[:ARGUMENT_BYTES] = work.arguments(next(plan.windows()), 0)
    return work, kernel.fields(plan), kernel.finders(plan)
