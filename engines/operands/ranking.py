"""The best scores so far of each row, which stand in for the result when `top_k` is given."""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from engines import memory
from engines.operands.operand import Operand
from engines.ops.dtypes import Array
from engines.ops.problem import Window
from engines.ops.rules import MAX_EXTENT

NAN_KEY = -(2**63)
NO_INDEX = 2**63 - 1
MAGNITUDE = 2**63 - 1
STEP_ENTRIES = 1 << 17  # That are sorted at once, in about a window's time.
COMPARISON_SECONDS = 3e-9  # In NumPy's sort.


def keys_of(scores: Array) -> Array:
    """int64 keys in the order of the scores, with NaN lowest and both zeros equal."""
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        wide = scores.astype(np.float64) + 0.0
    return np.where(np.isnan(wide), NAN_KEY, _flip(wide.view(np.int64)))


def _flip(bits: Array) -> Array:
    """Between a float64's bits and its key, either way. The lowest key is a NaN."""
    flipped: Array = bits >> 63
    flipped &= MAGNITUDE
    flipped ^= bits
    return flipped


@lru_cache
def _empty_entry(floor: float | None) -> Array:
    key = NAN_KEY if floor is None else keys_of(np.array([floor]))[0]
    return _pairs(np.array([key, NO_INDEX]))


def _pairs(entries: Array) -> Array:
    """As one element each, which NumPy copies several times as fast."""
    return entries.view(np.complex128)


class Ranking(Operand):
    """`host` is int64 [batch, m, 1 + k, 2]: for each row a lock word, then k of (key, index).

    A row's entries are a binary heap with the worst first. A larger key is better, and among equal
    keys a lower index. That order is total, so the outcome does not depend on the order of offers.
    """

    __slots__ = ("first_index", "sign")

    def __init__(self, batch: int, m: int, k: int, sign: int = 1, floor: float = math.nan) -> None:
        """Its scores are merits: values times `sign`. It takes none under `floor`."""
        super().__init__(memory.empty((batch, m, 1 + k, 2), np.int64))
        _pairs(self.host)[...] = _empty_entry(None if math.isnan(floor) else floor)
        self.host[:, :, 0], self.sign = 0, sign
        self.first_index = 0  # Of the problem's first column, where a table comes in pieces.

    @staticmethod
    def nbytes(rows: int, k: int) -> int:
        """With what sorting it takes."""
        return 3 * rows * (1 + k) * 16

    @staticmethod
    def sorting_seconds(rows: int, k: int) -> float:
        return rows * k * math.log2(1 + k) * COMPARISON_SECONDS

    def offer(self, window: Window, scores: Array, columns: Array) -> None:
        """Merge candidates [batches, rows, any] into the window's rows. A column of −1 is none."""
        offered = np.stack([keys_of(scores), columns.astype(np.int64) + self.first_index], axis=-1)
        offered[columns < 0] = NAN_KEY, NO_INDEX
        _merge(self._entries(window), offered)

    def offer_sorted(self, window: Window, offered: Array) -> None:
        """Entries like its own, the worst first, with indices from the window's first column."""
        entries, first = self._entries(window), self.first_index + window.columns.start
        if first:
            offered = offered.copy()
            offered[..., 1] = np.minimum(offered[..., 1], NO_INDEX - first) + first
        is_empty = entries.shape == offered.shape and (entries[..., 1] == NO_INDEX).all()
        if is_empty and (offered[:, :, 0, 0] >= entries[:, :, 0, 0]).all():
            _pairs(entries)[...] = _pairs(offered)
        else:
            _merge(entries, offered)

    def _entries(self, window: Window) -> Array:
        batches, rows, _ = window
        return self.host[batches.start : batches.stop, rows.start : rows.stop, 1:]

    def sequel(self) -> "Ranking":
        """An empty one, which takes nothing worse than what this one holds."""
        batch, m, k, _ = self.host[:, :, 1:].shape
        sequel = Ranking(batch, m, k, self.sign)
        sequel.host[:, :, 1:, 0] = self.host[:, :, 1:2, 0]
        return sequel

    def absorb(self, other: "Ranking", numbers: Array) -> None:
        """Merge the entries of another, whose indices are places among those ascending numbers."""
        offered = other.host[:, :, 1:]
        indices = offered[..., 1]
        is_real = indices != NO_INDEX
        indices[is_real] = numbers[indices[is_real]]
        _merge(self.host[:, :, 1:], offered)

    def write(self, values: Array, indices: Array) -> Iterator[bool]:
        """Sort the entries into the results, a step at a time. Yields whether that is done."""
        values, indices, written = values.reshape(-1), indices.reshape(-1), 0
        worst = np.iinfo(values.dtype).min if values.dtype.kind in "iu" else -np.inf
        for best in _sorted_runs(self.host.reshape(-1, *self.host.shape[2:])[:, 1:]):
            run = slice(written, written + best.size // 2)
            scores, found = _flip(best[..., 0]).view(np.float64).reshape(-1), indices[run]
            found.reshape(best.shape[:-1])[...] = best[..., 1]
            if found.max(initial=0) == NO_INDEX:
                is_empty = found == NO_INDEX
                scores[is_empty], found[is_empty] = worst, -1
            with np.errstate(over="ignore"):  # A score beyond the result's range is infinite.
                values[run] = scores if self.sign > 0 else 0.0 - scores
            written = run.stop
            yield written == len(values)


def _merge(entries: Array, offered: Array) -> None:
    best = _best_first(np.concatenate([entries, offered], axis=2))
    entries[...] = best[:, :, entries.shape[2] - 1 :: -1]


def _sorted_runs(rows: Array) -> Iterator[Array]:
    """The entries of [rows, k, 2] in the order of the results. A step may yield none."""
    if height := STEP_ENTRIES // rows.shape[1]:
        for first in range(0, len(rows), height):
            yield _best_first(rows[first : first + height])
        return
    pending = [*rows[::-1]]
    while pending:  # Quicksort's partitions, until a run is short enough.
        run = pending.pop()
        if len(run) <= STEP_ENTRIES:
            yield _best_first(run)
            continue
        sample = _best_first(run[:: len(run) // 64])
        key, index = sample[len(sample) // 2]
        is_better = (run[:, 0] > key) | ((run[:, 0] == key) & (run[:, 1] < index))
        if not is_better.any():  # Places that no row has taken are all alike.
            is_better = (run[:, 0] == key) & (run[:, 1] == index)
            yield run.compress(is_better, axis=0)
            pending.append(run.compress(~is_better, axis=0))
            continue
        pending += run.compress(~is_better, axis=0), run.compress(is_better, axis=0)
        yield run[:0]


def _best_first(entries: Array) -> Array:
    """NumPy sorts by one key five times as fast as by two, so ties get a pass of their own."""
    keys = entries[..., 0]
    if (keys[..., :-1] < keys[..., 1:]).all():  # As merges and devices leave them.
        return entries[..., ::-1, :]
    keys = (entries := _sorted_by(entries, ~keys))[..., 0]
    if (differs := keys[..., :-1] != keys[..., 1:]).all():
        return entries
    places = np.minimum(entries[..., 1], MAX_EXTENT)
    places[..., 1:] += differs.cumsum(axis=-1) * (MAX_EXTENT + 1)
    return _sorted_by(entries, places)


def _sorted_by(entries: Array, keys: Array) -> Array:
    order = keys.argsort()
    order += np.arange(0, keys.size, keys.shape[-1]).reshape(*keys.shape[:-1], 1)
    return _pairs(entries).take(order)[..., None].view(np.int64)
