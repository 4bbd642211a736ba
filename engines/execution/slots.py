"""A *slot* finds one input of a step among what the step is given, and gives it as kernels need it.

It knows the input by its name alone, so it serves wherever the step stands in a graph. All that
dtypes and shapes decide is decided when the slot is made. It is left to guard against what they do
not show: an array that is strided, unaligned or in the other byte order.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from engines.execution.recipes import recipe_slot
from engines.operands.excerpts import columns_of, part_of
from engines.operands.operand import Operand, Operands
from engines.operands.shelf import Shelf
from engines.operands.tensors import Rows, Stored, StoredOperand
from engines.ops.dtypes import ALL_DTYPES, Array
from engines.ops.operation import LastingView
from engines.ops.problem import LIVE, Cut, Stack
from engines.planner.placement import Step

Values = dict[Hashable, Any]  # Inputs and arguments, and results as operands: a job's, or a step's.
Slot = Callable[[Values], Operand]
# A piece's operands and, unless its columns are adjacent, their numbers.
Binding = tuple[Operands, Array | None]
View = Callable[[Array], Array] | None

PLAIN = 0x101  # NumPy's flags for C order and alignment.


def slots_for(step: Step, shelf: Shelf) -> dict[str, Slot]:
    """`shelf` keeps what is made of stored tensors in the host's memory."""
    problem, engine, specs = step.plan.problem, step.plan.kernel.engine, step.request.operands
    slots: dict[str, Slot] = {"scalars": _scalars}
    for name, (stack, _) in problem.inputs.items():
        view = step.resolution.views.get(name)
        is_plain = name in specs and is_read_as_it_is(step, name)
        if name in (problem.weights, LIVE) and step.pieces:
            continue
        if problem.is_copy and name != "a":
            continue
        if name in step.resolution.recipes:
            slots[name] = recipe_slot(step, name, shelf)
        elif rows := step.resolution.picked.get(name):
            slots[name] = _picked(name, _rows_for(rows, step, shelf), view)
        elif name == LIVE:
            slots[name] = _not_deleted("b", stack.columns)
        elif name == problem.weights and engine.shards_weights and problem.weights_axis is not None:
            slots[name] = _sharded(name)
        elif name in step.linked and is_plain:
            slots[name] = _result(name, engine.result_form)
        elif name in step.linked:
            slots[name] = _converted_result(name, specs[name].shape, stack.dtype, view)
        elif name not in specs or not specs[name].stored:
            slots[name] = _inline(name, stack.dtype, view)
        elif is_plain or stack.quantize:
            slots[name] = _stored(name, shelf)
        elif view is None or isinstance(view, LastingView):
            slots[name] = _kept_conversion(name, shelf, stack, view)
        else:
            slots[name] = _converted_stored(name, shelf, stack.dtype, view)
    return slots


def is_read_as_it_is(step: Step, name: str) -> bool:
    """Whether that operand is the problem's input of the same name, with no conversion."""
    dtype = step.plan.problem.inputs[name].stack.dtype
    return name not in step.resolution.views and dtype == step.request.operands[name].dtype


class PieceSlot:
    """From the step's other operands, to all that a piece of its table reads."""

    def __init__(self, step: Step, rows: Rows, first_column: int, shelf: Shelf) -> None:
        plan, self._rows, self._first_column, self._shelf = step.plan, rows, first_column, shelf
        problem, self._is_kept, self._is_sharded = (
            plan.problem,
            plan.prepares,
            plan.kernel.engine.shards_weights,
        )
        self._name, self._is_masked = problem.weights, LIVE in problem.inputs
        columns = range(first_column, first_column + rows.length)
        self._cuts = {  # Of the inputs that differ from column to column.
            name: Cut(stack, None, None, columns)
            for name, (stack, axes) in problem.inputs.items()
            if axes[1] == "n" and stack.columns > 1 and name not in (self._name, LIVE)
            if rows.is_patch or rows.length < problem.n
        }

    def __call__(self, values: Values, operands: Operands) -> Binding:
        table, rows = values[self._name], self._rows
        if self._is_sharded:
            weights: Operand = StoredOperand(table.part(rows))
        else:
            weights = table.piece(self._shelf, rows)
            weights = weights if self._is_kept else Operand(weights.host)
        own, numbers = (
            {**operands, self._name: weights},
            table.numbers(rows) if rows.is_patch else None,
        )
        if self._is_masked:
            own[LIVE] = Operand(table.live(rows, self._first_column))
        for name, cut in self._cuts.items():
            whole = operands[name]
            own[name] = (
                part_of(whole, cut) if numbers is None else columns_of(whole, cut.stack, numbers)
            )
        return own, numbers


def _scalars(values: Values) -> Operand:
    return Operand(values["scalars"])


def _conformed(array: Array, dtype: np.dtype[Any], view: View) -> Operand:
    array = view(array) if view else array
    is_plain = array.dtype == dtype and array.flags.num & PLAIN == PLAIN
    return Operand(array if is_plain else np.array(array, dtype, order="C"))


def _inline(key: Hashable, dtype: str, view: View) -> Slot:
    wanted = ALL_DTYPES[dtype].numpy
    return lambda values: _conformed(values[key], wanted, view)


def _result(link: Hashable, form: Hashable | None) -> Slot:
    return lambda values: values[link].twin(form)


def _converted_result(link: Hashable, shape: tuple[int, ...], dtype: str, view: View) -> Slot:
    wanted = ALL_DTYPES[dtype].numpy
    return lambda values: _conformed(values[link].fetched().reshape(shape), wanted, view)


def _stored(key: Hashable, shelf: Shelf) -> Slot:
    return lambda values: values[key].whole(shelf)


def _converted_stored(key: Hashable, shelf: Shelf, dtype: str, view: View) -> Slot:
    def convert(values: Values) -> Operand:
        return _conformed(
            values[key].quantized(None).whole(shelf).host, ALL_DTYPES[dtype].numpy, view
        )

    return convert


def _kept_conversion(key: Hashable, shelf: Shelf, stack: Stack, view: View) -> Slot:
    wanted, form = ALL_DTYPES[stack.dtype].numpy, (stack.dtype, view)
    return lambda values: values[key].converted(
        shelf, form, stack.nbytes, lambda rows: _conformed(rows, wanted, view).host
    )


def _rows_for(
    rows: range | tuple[str, Callable[[Array], Array]], step: Step, shelf: Shelf
) -> Callable[[Stored, Values], Array]:
    if isinstance(rows, range):
        return lambda table, _: table.run(rows)
    name, check = rows
    spec = step.request.operands[name]
    if name in step.linked:
        numbers = _converted_result(name, spec.shape, "int64", check)
    elif spec.stored:
        numbers = _converted_stored(name, shelf, "int64", check)
    else:
        numbers = _inline(name, "int64", check)
    return lambda table, values: table.take(numbers(values).host)


def _picked(key: Hashable, rows_of: Callable[[Stored, Values], Array], view: View) -> Slot:
    return lambda values: _conformed(rows := rows_of(values[key], values), rows.dtype, view)


def _not_deleted(key: Hashable, count: int) -> Slot:
    """For a table whose values are not read, so that it has no pieces."""
    return lambda values: Operand(np.resize(~values[key].edits.deleted, count))


def _sharded(key: Hashable) -> Slot:
    return lambda values: StoredOperand(values[key])
