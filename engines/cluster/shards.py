"""How a stored B is cut along N, and which worker has each part."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from engines.operands.shelf import Segment
from engines.operands.tensors import Stored
from engines.ops.dtypes import Array
from engines.planner.tiling import balance

HolderT = TypeVar("HolderT")

# A segment has this many shards, within these sizes. The least is the most that an append writes.
SHARDS_PER_SEGMENT, LEAST_BYTES, MOST_BYTES = 32, 8 << 20, 64 << 20
COLUMN_UNIT = 64  # A panel.


@dataclass(eq=False)
class Shard(Generic[HolderT]):
    id: int
    columns: slice  # Of its segment if B is a table, and else of B.
    nbytes: int
    holder: HolderT | None = None


@dataclass(slots=True)
class Placed(Generic[HolderT]):
    shard: Shard[HolderT]
    first: int  # Its first column in B.
    source: Stored  # Of a table, only its segment.
    is_table: bool

    @property
    def count(self) -> int:
        return int(self.shard.columns.stop - self.shard.columns.start)

    def read(self) -> Array:
        """Only this much of the tensor is ever copied."""
        if self.is_table:
            return self.source.segments[0].rows[self.shard.columns]
        return self.source.columns(self.shard.columns)


class Shards(Generic[HolderT]):
    """Shards last as long as their segments do, so an append leaves all others where they are."""

    def __init__(self) -> None:
        self.dead: deque[Shard[HolderT]] = deque()  # Their segments have gone.
        self._ids = itertools.count(1)
        self._cuts: dict[bool, weakref.WeakKeyDictionary[Segment, list[Shard[HolderT]]]] = {
            is_table: weakref.WeakKeyDictionary() for is_table in (False, True)
        }

    def of(self, b: Stored, is_table: bool) -> list[Placed[HolderT]]:
        """In the order of their columns."""
        if not is_table:
            size = sum(each.rows.nbytes for each in b.segments)
            shards = self._cut(b.origin.segment, is_table, b.shape[-1], size)
            return [Placed(each, each.columns.start, b, is_table) for each in shards]
        placed, first = [], 0
        for segment in b.segments:
            rows = Stored(segment.rows.shape, (segment,))
            for shard in self._cut(segment, is_table, len(segment.rows), segment.rows.nbytes):
                placed.append(Placed(shard, first + shard.columns.start, rows, is_table))
            first += len(segment.rows)
        return placed

    def _cut(self, owner: Segment, is_table: bool, n: int, size: int) -> list[Shard[HolderT]]:
        if owner not in (cuts := self._cuts[is_table]) and n:
            wanted = min(max(size // SHARDS_PER_SEGMENT, LEAST_BYTES), MOST_BYTES)
            step = balance(n, wanted * n // size + COLUMN_UNIT, COLUMN_UNIT)
            spans = [slice(first, min(first + step, n)) for first in range(0, n, step)]
            cuts[owner] = [Shard(next(self._ids), x, size * (x.stop - x.start) // n) for x in spans]
            weakref.finalize(owner, self.dead.extend, cuts[owner]).atexit = False
        return cuts.get(owner, [])


def place_shards(shards: Sequence[Shard[HolderT]], speeds: Mapping[HolderT, float]) -> None:
    """Give every shard a holder, so that each run of columns keeps them all about equally busy.

    A shard stays where it is unless its holder is gone, or over a shard ahead of the idlest.
    """
    busy, largest = dict.fromkeys(speeds, 0.0), max(shard.nbytes for shard in shards)
    for shard in shards:
        best = min(busy, key=lambda each: busy[each] + shard.nbytes / speeds[each])
        holder, tolerated = shard.holder, busy[best] + 1.01 * largest / speeds[best]
        if holder is None or busy.get(holder, math.inf) > tolerated:
            holder = shard.holder = best
        busy[holder] += shard.nbytes / speeds[holder]
