"""An array as kernels get it."""

from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar, cast

from engines.operands.shelf import Origin, Shelf
from engines.ops.dtypes import Array

FormT = TypeVar("FormT")


class Operand:
    """An array, and the other forms that exist of it: packed, or on a device.

    A form lasts as long as its handle, so every window of a step finds what an earlier one made.
    """

    __slots__ = ("fetch", "finished", "forms", "host", "origin")

    def __init__(self, host: Array, origin: Origin | None = None) -> None:
        self.host = host
        self.origin = origin  # Where a stored operand's forms are kept between jobs.
        self.forms: dict[Hashable, object] = {}
        # A result that stays on its device is there as the engine's `result_form`, and this
        # fills `host` from it. It needs no lock.
        self.fetch: Callable[[], object] | None = None
        self.finished = 0  # Of a result that is being computed, the first elements that are final.

    def form(self, key: Hashable, make: Callable[[], FormT]) -> FormT:
        if key not in self.forms:
            self.forms[key] = make()
        return cast(FormT, self.forms[key])

    def finds_form(self, shelf: Shelf, key: Hashable) -> bool:
        """Whether it has that form, or has now taken it from the shelf."""
        if (
            key not in self.forms
            and self.origin
            and (form := shelf.find(self.origin, key)) is not None
        ):
            self.forms[key] = form
        return key in self.forms

    def kept_form(self, shelf: Shelf, key: Hashable, size: int, make: Callable[[], FormT]) -> FormT:
        """Like `form`, but that of a stored operand stays on the shelf for later jobs."""
        if key not in self.forms:
            self.forms[key] = shelf.fetch(self.origin, key, size, make) if self.origin else make()
        return cast(FormT, self.forms[key])

    def twin(self, form: Hashable | None = None) -> "Operand":
        """Another handle on the same values, with no form but that one. Else it has `host`."""
        if form not in self.forms:
            return Operand(self.fetched())
        twin = Operand(self.host)
        twin.forms[form], twin.fetch = self.forms[form], self.fetched
        return twin

    def fetched(self) -> Array:
        if self.fetch:
            self.fetch()
            self.fetch = None
        return self.host


Operands = Mapping[str, Operand]
