"""Slots for inputs that are made of several operands, as a scaled one is."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from engines import memory
from engines.operands.operand import Operand
from engines.operands.shelf import Shelf
from engines.operands.tensors import Stored, StoredOperand, Tensor, array_of
from engines.planner.placement import Step


def recipe_slot(step: Step, name: str, shelf: Shelf) -> Callable[[Mapping[Hashable, Any]], Operand]:
    """What it makes of a stored tensor is kept on the `shelf`."""
    problem, (make, others) = step.plan.problem, step.resolution.recipes[name]
    specs, linked = step.request.operands, step.linked
    stack, shards = problem.inputs[name].stack, step.plan.kernel.engine.shards_weights
    is_sharded = shards and name == problem.weights and problem.weights_axis is not None
    wanted = [(each, specs[each].shape) for each in (name, *others)]

    def slot(values: Mapping[Hashable, Any]) -> Operand:
        tensors: list[Tensor] = [
            values[each].fetched().reshape(shape) if each in linked else values[each]
            for each, shape in wanted
        ]
        if not isinstance(own := tensors[0], Stored):
            return Operand(make(memory.empty((stack.nbytes,)), *map(array_of, tensors)))
        made, origin = own.made(shelf, make, tensors[1:], stack)
        return StoredOperand(made) if is_sharded else Operand(made.joined(), origin)

    return slot


def may_remake(step: Step) -> bool:
    """Whether a form of a stored tensor depends on values that each job brings."""
    specs, recipes = step.request.operands, step.resolution.recipes.items()
    return any(specs[name].stored > specs[x].stored for name, each in recipes for x in each.others)
