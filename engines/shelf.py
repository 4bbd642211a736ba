"""Forms of stored rows that outlive a job: packed, quantized, joined, or on a device."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar, cast

from engines.ops.dtypes import Array

FormT = TypeVar("FormT")

AMORTISED_OVER = 200  # Uses. Charged in full, a table would never be packed or moved to a GPU.


class Segment:
    """Rows of a stored tensor that never change: C-ordered, aligned and in native byte order.

    Their forms go when this object does, so a replaced tensor cannot be served from a cache.
    """

    __slots__ = ("__weakref__", "forms", "rows")

    def __init__(self, rows: Array) -> None:
        self.rows = rows
        self.forms: dict[tuple[Part, Hashable], object] = {}


class Part(NamedTuple):
    """What a form is made of."""

    first_row: int | None  # Of a piece of the segment; None for all rows up to the segment's end.
    quantize: str | None


class Origin(NamedTuple):
    segment: Segment
    part: Part


class Shelf:
    """A byte budget for forms. The one that has gone unused longest makes room for a new one."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.hits = self.misses = 0
        self._sizes: OrderedDict[tuple[weakref.ref[Segment], Part, Hashable], int] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def held(self) -> int:
        with self._lock:
            return sum(size for entry, size in self._sizes.items() if entry[0]())

    def fetch(self, origin: Origin, key: Hashable, size: int, make: Callable[[], FormT]) -> FormT:
        """An evicted form lives on for as long as a running job holds it."""
        segment, part = origin
        if (found := self.find(segment, part, key)) is not None:
            return cast(FormT, found)
        with self._lock:
            self.misses += 1
        if size > self.limit:
            return make()
        self.trim(self.limit - size)
        form = make()
        with self._lock:
            segment.forms[part, key], self._sizes[weakref.ref(segment), part, key] = form, size
        return form

    def find(self, segment: Segment, part: Part, key: Hashable) -> object | None:
        with self._lock:
            try:
                self._sizes.move_to_end((weakref.ref(segment), part, key))
            except KeyError:
                return None
            self.hits += 1
            return segment.forms[part, key]

    def trim(self, size: int) -> None:
        """Evict forms until they take at most `size` bytes."""
        with self._lock:
            self._sizes = OrderedDict(item for item in self._sizes.items() if item[0][0]())
            held = sum(self._sizes.values())
            while held > size:
                (reference, part, key), freed = self._sizes.popitem(last=False)
                held -= freed
                if segment := reference():
                    del segment.forms[part, key]
