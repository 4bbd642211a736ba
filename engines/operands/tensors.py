"""Stored tensors, as the engines read them: whole, or a table in pieces."""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from engines import memory
from engines.memo import lazy
from engines.operands.edits import Edits, Patch
from engines.operands.operand import Operand
from engines.operands.shelf import Origin, Part, Segment, Shelf
from engines.ops.dtypes import Array, name_of
from engines.ops.problem import Stack
from engines.ops.quantized import FORMATS, PANEL_COLUMNS, FormatName
from engines.ops.request import Shape, TensorSpec

PIECE_BYTES = 256 << 20  # Of a table. A piece is packed, uploaded and evicted as one.
QUANTIZED = "quantized"  # The key of a weight-only form.


class Rows(NamedTuple):
    """Those of one piece."""

    segment: int  # Or, if it `is_patch`, the patch.
    first: int
    length: int
    is_patch: bool = False


def pieces_of(table: TensorSpec, most: int | None = None) -> list[Rows]:
    """Of up to so many bytes. Quantized pieces serve all engines, and so are alike for all."""
    most = most if most and not table.quantize else PIECE_BYTES
    pieces, row_bytes = [], table.nbytes // table.shape[0]
    for is_patch, counts in ((False, table.runs or table.shape[:1]), (True, table.patches or ())):
        for place, count in enumerate(counts):
            step = -(-count // -(-count * row_bytes // most)) if count else 1
            starts = range(0, count, step)
            pieces += [Rows(place, at, min(step, count - at), is_patch) for at in starts]
    return pieces


def parts_of(table: TensorSpec) -> list[Rows]:
    """For an engine that cuts a table itself: all of its segments as one, and each patch."""
    patches = enumerate(table.patches or ())
    return [Rows(0, 0, table.shape[0]), *(Rows(place, 0, n, True) for place, n in patches)]


@dataclass(frozen=True)
class Stored:
    """One version of a stored tensor: at least one segment, joined along the first axis.

    Versions that share rows should share their `Segment` objects, and so their prepared forms.
    """

    shape: Shape
    segments: tuple[Segment, ...]
    quantize: FormatName | None = None
    edits: Edits | None = None
    # Holds the forms that are made of several segments, and so go with this version.
    _joint: Segment = field(default_factory=lambda: Segment(np.empty(0)), compare=False)
    _latest: dict[tuple[int, int], TensorSpec] = field(
        default_factory=dict, init=False, compare=False
    )

    @lazy
    def patches(self) -> Sequence[Patch]:
        return self.edits.patches if self.edits else ()

    @lazy
    def origin(self) -> Origin:
        """Of the forms of the whole."""
        is_plain = len(self.segments) == 1 and not self.patches
        return Origin(self.segments[0] if is_plain else self._joint, Part(None, self.quantize))

    @property
    def spec(self) -> TensorSpec:
        first = self.segments[0]
        if spec := self._latest.get(changes := (first.changes, self.origin.segment.changes)):
            return spec
        ends = (first, Part(0, self.quantize)), self.origin
        forms = frozenset(key for end, part in ends for of, key in list(end.forms) if of == part)
        runs = tuple([len(each.rows) for each in self.segments]) if self.shape else ()
        patches = tuple([len(each.marks) for each in self.patches]) if self.edits else None
        spec = TensorSpec(
            name_of(first.rows.dtype), self.shape, False, True, self.quantize, forms, runs, patches
        )
        self._latest.clear()
        return self._latest.setdefault(changes, spec)

    def quantized(self, name: FormatName | None) -> "Stored":
        return replace(self, quantize=name)

    def take(self, numbers: Array) -> Array:
        """A copy of those rows, which must exist, or zeros for −1. No others are read."""
        first, start = self.segments[0].rows, 0
        if self.origin.segment is self.segments[0] and numbers.min(initial=0) >= 0:
            return first.take(numbers, 0)
        rows = np.zeros((len(numbers), *first.shape[1:]), first.dtype)
        for segment in self.segments:
            is_here = (numbers >= start) & (numbers < start + len(segment.rows))
            rows[is_here] = segment.rows[numbers[is_here] - start]
            start += len(segment.rows)
        if self.edits:
            self.edits.apply(numbers, rows)
        return rows

    def run(self, rows: range) -> Array:
        if self.origin.segment is self.segments[0]:
            return self.segments[0].rows[rows.start : rows.stop]
        return self.take(np.arange(rows.start, rows.stop))

    def joined(self) -> Array:
        """All rows. It is a copy unless they lie in one segment as they are."""
        if len(self.segments) == 1 and not self.patches:
            return self.segments[0].rows
        rows = np.concatenate([segment.rows for segment in self.segments])
        for patch in self.patches:
            rows[patch.numbers] = patch.segment.rows
        return rows

    def whole(self, shelf: Shelf) -> Operand:
        origin = self.origin
        if self.quantize:
            return self._quantized(shelf, origin, self.shape, self.joined)
        if origin.segment is self.segments[0]:
            return Operand(self.segments[0].rows, origin)
        size = sum(segment.rows.nbytes for segment in self.segments)
        return Operand(shelf.fetch(origin, "joined", size, self.joined), origin)

    def converted(
        self, shelf: Shelf, key: Hashable, size: int, convert: Callable[[Array], Array]
    ) -> Operand:
        """The copy is kept, and so are its own forms."""
        array = shelf.fetch(self.origin, key, size, lambda: convert(self.joined()))
        return Operand(array, Origin(self.origin.segment, Part(None, key)))

    def made(
        self, shelf: Shelf, make: Callable[..., Array], others: "Sequence[Tensor]", stack: Stack
    ) -> tuple["Stored", Origin]:
        """What a recipe makes of it and of `others`, which is kept until they are outdated."""
        key, segment = Made(make, tuple(map(_version_of, others))), self.origin.segment

        def follow() -> Stored:
            shelf.drop(segment, lambda old: isinstance(old, Made) and old.yields_to(key))
            array = make(memory.lasting(stack.nbytes), self.joined(), *map(array_of, others))
            return (Panels if stack.quantize else Stored)(stack.shape[1:], (Segment(array),))

        return shelf.fetch(self.origin, key, stack.nbytes, follow), Origin(segment, Part(None, key))

    def columns(self, columns: slice) -> Array:
        """A copy of those places along its last axis."""
        part = np.concatenate([each.rows[..., columns] for each in self.segments])
        for patch in self.patches:
            part[patch.numbers] = patch.segment.rows[..., columns]
        return part

    def piece(self, shelf: Shelf, rows: Rows) -> Operand:
        segment = (
            self.patches[rows.segment].segment if rows.is_patch else self.segments[rows.segment]
        )
        origin, own = Origin(segment, Part(rows.first, self.quantize)), segment.rows[_run_of(rows)]
        if self.quantize:
            return self._quantized(shelf, origin, own.T.shape, lambda: own.T)
        return Operand(own, origin)

    def part(self, rows: Rows) -> "Stored":
        """One of `parts_of`, as a tensor of its own."""
        segments = (self.patches[rows.segment].segment,) if rows.is_patch else self.segments
        return Stored((rows.length, *self.shape[1:]), segments, self.quantize)

    def numbers(self, rows: Rows) -> Array:
        """Those in the table of a patch's rows."""
        return self.patches[rows.segment].numbers[_run_of(rows)]

    def live(self, rows: Rows, first_number: int) -> Array:
        """A mask of those rows of a piece that are neither deleted nor replaced."""
        assert self.edits
        if rows.is_patch:
            return self.edits.live[1 + rows.segment][_run_of(rows)]
        return self.edits.live[0][first_number : first_number + rows.length]

    def _quantized(
        self, shelf: Shelf, origin: Origin, shape: Shape, weights: Callable[[], Array]
    ) -> Operand:
        form = FORMATS[str(self.quantize)]
        size = form.nbytes(*shape)

        def quantize() -> Array:
            return form.quantize(weights(), memory.lasting(size))

        return Operand(shelf.fetch(origin, QUANTIZED, size, quantize), origin)


class Panels(Stored):
    """A [K, N] matrix whose one segment has the layout of quantized.py."""

    def columns(self, columns: slice) -> Array:
        """They begin with a panel."""
        panels = self.segments[0].rows.reshape(-(-self.shape[1] // PANEL_COLUMNS), -1)
        return panels[columns.start // PANEL_COLUMNS : -(-columns.stop // PANEL_COLUMNS)]


class Made(NamedTuple):
    """The key of what a recipe has made. It holds no tensor, so a replaced one leaves the disk."""

    make: Callable[..., Array]
    versions: tuple[Hashable, ...]

    def yields_to(self, newer: "Made") -> bool:
        """Of those that came of a request's own values, only the latest stays."""
        stored = [x for x in self.versions if isinstance(x, weakref.ref)]
        is_passing = self.make == newer.make and len(stored) < len(self.versions)
        return is_passing or any(segment() is None for segment in stored)


def _version_of(tensor: "Tensor") -> Hashable:
    if isinstance(tensor, Stored):
        return weakref.ref(tensor.origin.segment)
    return tensor.dtype, tensor.shape, hashlib.sha256(tensor.tobytes()).digest()


def array_of(tensor: "Tensor") -> Array:
    return tensor.joined() if isinstance(tensor, Stored) else tensor


class StoredOperand(Operand):
    """For a kernel that cuts stored weights itself. `host` is only the first segment."""

    __slots__ = ("stored",)

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored.segments[0].rows)
        self.stored = stored


def _run_of(rows: Rows) -> slice:
    return slice(rows.first, rows.first + rows.length)


Tensor = Array | Stored
Tensors = Mapping[str, Tensor]
