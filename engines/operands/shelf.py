"""Forms of stored rows that outlive a job: packed, quantized, joined, or on a device."""

import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

from engines.ops.dtypes import Array

FormT = TypeVar("FormT")

AMORTISED_OVER = 200  # Uses. Charged in full, a table would never be packed or moved to a GPU.


class Segment:
    """Rows of a stored tensor that never change: C-ordered, aligned and in native byte order.

    Their forms go when this object does, so a replaced tensor cannot be served from a cache.
    """

    __slots__ = ("__weakref__", "changes", "forms", "rows")

    def __init__(self, rows: Array) -> None:
        self.rows = rows
        self.forms: dict[tuple[Part, Hashable], Shelved] = {}
        self.changes = 0  # Of `forms`.


class Part(NamedTuple):
    """What a form is made of."""

    first_row: int | None  # Of a piece of the segment; None for the whole tensor.
    change: Hashable  # A weight-only format, a conversion, or None.


class Origin(NamedTuple):
    segment: Segment
    part: Part


@dataclass(slots=True, weakref_slot=True)
class Shelved:
    form: object
    size: int
    shelf: "Shelf"
    last_use: int  # The shelf's count of uses at that time.

    def use(self) -> None:
        self.shelf.uses = self.last_use = self.shelf.uses + 1


class Shelf:
    """A byte budget for forms. The one that has gone unused longest makes room for a new one."""

    __slots__ = ("_lock", "_segments", "limit", "misses", "uses")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.uses = self.misses = 0
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._lock = threading.Lock()

    @property
    def hits(self) -> int:
        return self.uses - self.misses

    @property
    def held(self) -> int:
        with self._lock:
            return sum(shelved.size for shelved, _, _ in self._contents())

    def fetch(self, origin: Origin, key: Hashable, size: int, make: Callable[[], FormT]) -> FormT:
        """An evicted form lives on for as long as a running job holds it."""
        if (found := self.find(origin, key)) is not None:
            return cast(FormT, found)
        with self._lock:
            self.uses, self.misses = self.uses + 1, self.misses + 1
        if size > self.limit:
            return make()
        self.trim(self.limit - size)
        form, (segment, part) = make(), origin
        with self._lock:
            segment.forms[part, key] = Shelved(form, size, self, self.uses)
            segment.changes += 1
            self._segments.add(segment)
        return form

    def find(self, origin: Origin, key: Hashable) -> object:
        """It takes no lock and reorders nothing, which would cost as much as a small product."""
        shelved = origin.segment.forms.get((origin.part, key))
        if shelved is None or shelved.shelf is not self:
            return None
        shelved.use()
        return shelved.form

    def trim(self, size: int) -> None:
        """Evict forms until they take at most `size` bytes."""
        with self._lock:
            for shelved, segment, key in sorted(self._contents(), key=lambda x: -x[0].last_use):
                if (size := size - shelved.size) < 0:
                    segment.forms.pop(key, None)
                    segment.changes += 1

    def drop(self, segment: Segment, is_outdated: Callable[[Hashable], bool]) -> None:
        """Evict the forms that have such a key, and those that any shelf has made of them."""
        with self._lock:
            for part, key in list(segment.forms):
                if is_outdated(key) or is_outdated(part.change):
                    segment.forms.pop((part, key), None)
                    segment.changes += 1

    def _contents(self) -> list[tuple[Shelved, Segment, tuple[Part, Hashable]]]:
        return [
            (shelved, segment, key)
            for segment in self._segments
            for key, shelved in segment.forms.copy().items()  # Other shelves may be adding theirs.
            if shelved.shelf is self
        ]
