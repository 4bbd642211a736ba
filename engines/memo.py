"""Remembered results, within a budget of bytes.

What is remembered here is keyed by callers' input, and one entry may be a thousand times the size
of another, so a limit on their number bounds nothing. A memo that is full drops entries at random:
a hit stays as quick as a dict's, and calls that need a little more than the budget mostly hit.
"""

import random
import sys
import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Generic, TypeVar, cast
from weakref import WeakSet

from pydantic import BaseModel

ResultT = TypeVar("ResultT")

DEFAULT_BUDGET_BYTES = 4 << 20
SLOT_BYTES = 192  # Of the table itself, for each entry.
NUMBER_BYTES = 40  # A Python number, and the pointer to it.
MODEL_BYTES = 640  # A pydantic model, without its values.
LONGEST_RECORD = 32  # A longer tuple that starts with a number holds only numbers.


def weight(value: object) -> int:
    """About the bytes in a tree of containers and models. Other objects count as leaves."""
    if isinstance(value, tuple | list):
        if len(value) > LONGEST_RECORD and type(value[0]) in (int, float):
            return NUMBER_BYTES * len(value)
        return sys.getsizeof(value) + sum(map(weight, value))
    if isinstance(value, dict):
        return sys.getsizeof(value) + sum(map(weight, value.items()))
    if hasattr(value, "__pydantic_fields_set__"):  # Defaults are shared.
        model = cast(BaseModel, value)
        given = [x for name, x in vars(model).items() if name in model.model_fields_set]
        return MODEL_BYTES + weight(given) + weight(model.model_extra)
    return sys.getsizeof(value)


class Memo(dict[Hashable, ResultT]):
    def __init__(self, budget_bytes: int = DEFAULT_BUDGET_BYTES) -> None:
        self._budget, self._held = budget_bytes, 0
        self._sizes: list[tuple[Hashable, int]] = []  # Also of keys that were deleted or replaced.
        self._lock = threading.Lock()

    def keep(self, key: Hashable, result: ResultT, size: int) -> ResultT:
        """`size` is the bytes of both."""
        with self._lock:
            sizes, self._held = self._sizes, self._held + SLOT_BYTES + size
            while self._held > self._budget and sizes:
                place = random.randrange(len(sizes))
                sizes[place], sizes[-1] = sizes[-1], sizes[place]
                dropped, freed = sizes.pop()
                self.pop(dropped, None)
                self._held -= freed
            sizes.append((key, SLOT_BYTES + size))
            self[key] = result
        return result

    def clear(self) -> None:
        with self._lock:
            super().clear()
            self._sizes, self._held = [], 0


class Shared:
    """What several entries of a memo hold is charged to the first of them."""

    def __init__(self) -> None:
        self._charged = WeakSet[Any]()

    def first_share(self, value: Any) -> int:
        """Its `nbytes`, once."""
        is_new = value not in self._charged
        self._charged.add(value)
        return cast(int, value.nbytes) * is_new


def memo(
    function: Callable[..., ResultT],
    budget_bytes: int = DEFAULT_BUDGET_BYTES,
    result_bytes: Callable[[ResultT], int] = weight,
) -> Callable[..., ResultT]:
    """Like `functools.cache`, for positional arguments. It may be used as a bare decorator."""
    known = Memo[ResultT](budget_bytes)

    @wraps(function)
    def remembered(*arguments: Hashable) -> ResultT:
        if (result := known.get(arguments)) is None:
            result = function(*arguments)
            known.keep(arguments, result, weight(arguments) + result_bytes(result))
        return result

    return remembered


class lazy(Generic[ResultT]):  # noqa: N801
    """`functools.cached_property`, without the lock that Python 3.11 shares among instances."""

    def __init__(self, compute: Callable[[Any], ResultT]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> ResultT:
        result = instance.__dict__[self._name] = self._compute(instance)
        return result
