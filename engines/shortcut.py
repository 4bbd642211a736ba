"""A short way from tensors to a result, for a plan of few steps that has been bound before.

Binding takes longer than a small product does. For the same request it only finds the same arrays
again, so the first job's binding is kept as a list of where to look.
"""

from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from engines import memory
from engines.errors import DeadlineError
from engines.job import NO_PHASES, TOO_LATE, Job, Piece, added
from engines.kernel import Operand, Plan
from engines.ops.dtypes import DTYPES, Array
from engines.ops.request import TensorSpec
from engines.shelf import Part, Shelf
from engines.tensors import QUANTIZED, Intermediate, Stored, Tensors

MAX_CONSTANT_BYTES = 256 << 10  # Of vectors made from the config, which stay with the verdict.
LAYOUT_FLAGS = 0x103  # NumPy's bits for C order, Fortran order and alignment.


class Inline(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    layout: int


class Kept(NamedTuple):
    name: str
    shelf: Shelf
    part: Part
    form: Hashable | None  # None for the rows themselves.


class Shortcut:
    def __init__(
        self, plan: Plan[Any, Any], out: TensorSpec, inline: list[Inline], kept: list[Kept],
        resident: list[str], constants: dict[str, Array],
    ) -> None:  # fmt: skip
        self.plan, self.out, self.lock = plan, out, plan.kernel.engine.lock
        # Plain tuples unpack twice as fast as named ones.
        self._inline, self._kept = [x[:] for x in inline], [x[:] for x in kept]
        self._resident, self._constants = resident, [*constants.values()]
        self._device_form = form = plan.kernel.engine.result_form
        self._allocate = memory.allocator(out.shape, DTYPES[out.dtype].numpy, form is not None)
        names = [*constants, *(x.name for x in inline), *(x.name for x in kept), *resident]
        self.launches = plan.kernel.launches_for(plan, names)

    def start(self, tensors: Tensors, deadline: float, may_stay: bool = False) -> Job | None:
        """None if a tensor is laid out otherwise this time, or a form has gone."""
        started, arrays = perf_counter(), self._constants.copy()
        tensor: Any
        for name, dtype, layout in self._inline:
            if type(tensor := tensors[name]) is Intermediate:
                tensor = tensor.array
            if tensor.dtype is not dtype or tensor.flags.num & LAYOUT_FLAGS != layout:
                return None
            arrays.append(tensor)
        for name, shelf, part, form in self._kept:
            if len(segments := tensors[name].segments) > 1:  # type: ignore[union-attr]
                return None
            tensor = shelf.find(segments[0], part, form) if form else segments[0].rows
            if tensor is None:
                return None
            arrays.append(tensor)
        if self._device_form:
            return self._start_on_device(tensors, arrays, deadline, started, may_stay)
        arrays.append(self._allocate())
        return ShortJob(self, tuple(arrays), deadline, started)

    def _start_on_device(
        self, tensors: Tensors, found: list[Any], deadline: float, started: float, may_stay: bool
    ) -> Job | None:
        for name in self._resident:
            forms = x.operand.forms if isinstance(x := tensors[name], Intermediate) else {}
            if self._device_form not in forms:
                return None
            found.append(forms[self._device_form])
        return DeviceJob(self, (*found, self._allocate()), deadline, started, may_stay)


class ShortJob(Job):
    done, _phases, _steps_taken = False, NO_PHASES, 0

    def __init__(
        self, shortcut: Shortcut, arrays: tuple[Array, ...], deadline: float, started: float
    ) -> None:
        self.plan, self.deadline, self.result = shortcut.plan, deadline, arrays[-1]
        self._shortcut = shortcut
        self._arrays: tuple[Any, ...] = arrays
        self.seconds = perf_counter() - started

    @property
    def results(self) -> dict[str, Array]:
        return {"out": self.result}

    @property
    def progress(self) -> float:
        return self._steps_taken / len(self._shortcut.launches)

    def intermediate(self, name: str = "out") -> Intermediate:
        return Intermediate(self._shortcut.out, Operand(self.result))

    def step(self) -> None:
        if self.done:
            return
        shortcut, taken = self._shortcut, self._steps_taken
        with shortcut.lock:
            started = perf_counter()
            if started > self.deadline:
                raise DeadlineError(TOO_LATE)
            phases = shortcut.launches[taken](self._arrays)
        self._phases = added(self._phases, phases) if taken else phases
        self._steps_taken = taken = taken + 1
        self.seconds += perf_counter() - started
        if taken == len(shortcut.launches):
            self.done, self._arrays = True, ()
            self.plan.note_run(self.seconds)


class DeviceJob(ShortJob):
    """Its launch takes the result as an `Operand`, which may be left on the device."""

    def __init__(
        self, shortcut: Shortcut, arrays: tuple[Any, ...], deadline: float, started: float,
        may_stay: bool,
    ) -> None:  # fmt: skip
        problem = shortcut.plan.problem
        self._out = Operand(arrays[-1].reshape(problem.batch, problem.m, problem.n))
        self._out.may_stay, self._spec = may_stay, shortcut.out
        super().__init__(shortcut, arrays, deadline, started)
        self._arrays = (*arrays[:-1], self._out)

    def intermediate(self, name: str = "out") -> Intermediate:
        return Job.intermediate(self, name)


def shortcut_for(
    plan: Plan[Any, Any], tensors: Tensors, pieces: Sequence[Piece], out: TensorSpec, shelf: Shelf
) -> Shortcut | None:
    """None if binding had to copy a tensor, or to cut one."""
    if len(pieces) != 1:
        return None
    inline, kept, resident, constants = [], [], [], {}
    for name, operand in pieces[0].operands.items():
        tensor, address = tensors.get(name), memory.address(operand.host)
        if isinstance(tensor, Intermediate):
            if plan.kernel.engine.result_form in operand.forms:
                resident.append(name)
                continue
            tensor = tensor.array
        if tensor is None:
            constants[name] = operand.host
        elif isinstance(tensor, np.ndarray) and address == memory.address(tensor):
            if not tensor.flags.forc:  # Then its flags would not tell its strides.
                return None
            inline.append(Inline(name, tensor.dtype, tensor.flags.num & LAYOUT_FLAGS))
        elif isinstance(tensor, Stored) and len(tensor.segments) == 1 and operand.origin:
            if form := plan.kernel.stored_form(plan, name):
                kept.append(Kept(name, plan.kernel.engine.shelf, operand.origin.part, form))
            else:
                kept.append(Kept(name, shelf, operand.origin.part, tensor.quantize and QUANTIZED))
        else:
            return None
    if sum(each.nbytes for each in constants.values()) > MAX_CONSTANT_BYTES:
        return None
    return Shortcut(plan, out, inline, kept, resident, constants)
