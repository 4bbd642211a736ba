"""Aligned host buffers that are recycled.

Faulting in fresh pages for a 1024² result costs a tenth of computing it, so large buffers return
to a pool when the last array that views them is gone.
"""

import ctypes
import math
import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt

from engines.ops.dtypes import Array

ALIGNMENT = 64
POOLED_FROM_BYTES = 64 << 10
PLAIN_RESULT_BYTES = 256 << 10
HUGE_PAGE_BYTES = 2 << 20
MARGIN_BYTES = 16384  # After a kept form. Prefetches go so far, and are slow on absent pages.

BufferT = TypeVar("BufferT")

Block = memoryview
BYTE = np.dtype(np.uint8)

_DATA_AT = object.__basicsize__  # NumPy's ABI has an array's address right after its header.
_POINTER_AT = ctypes.c_size_t.from_address


def address(array: Array) -> int:
    """`array.ctypes.data`, without its microsecond."""
    return _POINTER_AT(id(array) + _DATA_AT).value


def map_pages(size: int) -> Block:
    """Return anonymous memory, on huge pages where it is large enough and the system has them."""
    if size < HUGE_PAGE_BYTES // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel that was built without them refuses the advice.
        pages.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(pages, np.uint8).ctypes.data % HUGE_PAGE_BYTES
    return memoryview(pages)[start : start + size]


def size_class(size: int) -> int:
    """Round up to one of four sizes per power of two, so that similar requests share blocks."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


class Pool:
    """Hands out blocks from `source`, and keeps at most `idle_limit` bytes of returned ones."""

    MAX_IDLE_BLOCKS = 64  # Not the module's: a block may come back at exit, once that is cleared.

    def __init__(self, source: Callable[[int], Block], idle_limit: int) -> None:
        self.source = source
        self.idle_limit = idle_limit
        self.ceiling = math.inf  # On `idle_limit`, whichever source sets that.
        self._idle: list[Block] = []  # The latest last, since its lines may still be in a cache.
        self._lent: dict[int, tuple[weakref.ref[Array], Block]] = {}
        self._lock = threading.RLock()  # A block may come back while its own thread is in `take`.

    def switch(self, source: Callable[[int], Block], idle_limit: int) -> None:
        """Take blocks from another source from now on. Those that are lent do not come back."""
        with self._lock:
            self.source, self.idle_limit = source, idle_limit
            self._lent.clear()
            self.clear()

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()

    def take(self, size: int) -> Array:
        return self.take_array(size_class(size), size, (size,), BYTE)

    def take_array(
        self, wanted: int, count: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Array:
        """In a block of `wanted` bytes, which is a size class."""
        with self._lock:
            is_latest = self._idle and len(self._idle[-1]) == wanted
            block = self._idle.pop() if is_latest else self._reuse(wanted)
        # Views keep this array alive. Of one from `np.ndarray`, they might keep only the block.
        owner = np.frombuffer(block := block or self.source(wanted), dtype, count)
        watcher = weakref.ref(owner, self._give_back)
        self._lent[id(watcher)] = watcher, block
        return owner.reshape(shape)

    def _reuse(self, size: int) -> Block | None:
        idle, self._idle = self._idle, []
        found = None
        for place in range(len(idle) - 1, -1, -1):
            if len(idle[place]) == size:
                found = idle.pop(place)
                break
        self._idle[:0] = idle
        return found

    def _give_back(self, watcher: weakref.ref[Array]) -> None:
        with self._lock:
            if (loan := self._lent.pop(id(watcher), None)) is None:
                return
            self._idle.append(loan[1])
            limit = min(self.idle_limit, self.ceiling)
            while len(self._idle) > self.MAX_IDLE_BLOCKS or sum(map(len, self._idle)) > limit:
                del self._idle[0]


POOL = Pool(map_pages, idle_limit=512 << 20)


class Spares(Generic[BufferT]):
    """Buffers for launches that run in order, so that one which is dead serves a later launch."""

    def __init__(self, allocate: Callable[[int], BufferT]) -> None:
        self._allocate, self._idle = allocate, list[BufferT]()
        self._sizes: dict[int, int] = {}  # By the buffer's id.

    def take(self, size: int) -> BufferT:
        """The latest that is large enough, and not twice that, since it may still be in a cache."""
        for place in reversed(range(len(self._idle))):
            if size <= self._sizes[id(self._idle[place])] < 2 * size:
                return self._idle.pop(place)
        buffer = self._allocate(size)
        self._sizes[id(buffer)] = size
        return buffer

    def give_back(self, buffer: BufferT) -> None:
        self._idle.append(buffer)


def lasting(size: int) -> Array:
    """Bytes for a form that is kept: never rounded up, pinned or recycled."""
    pages = np.frombuffer(map_pages(size + MARGIN_BYTES), np.uint8)
    pages[size:] = 0
    return pages[:size]


def empty(shape: tuple[int, ...], dtype: npt.DTypeLike = np.uint8) -> Array:
    """Like `numpy.empty`, but aligned to a cache line, and recycled when it is large."""
    element: np.dtype[Any] = np.dtype(dtype)
    size = math.prod(shape) * element.itemsize
    if size >= POOLED_FROM_BYTES:
        return POOL.take_array(size_class(size), math.prod(shape), shape, element)
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, element, raw, -address(raw) % ALIGNMENT)


def allocator(
    shape: tuple[int, ...], dtype: np.dtype[Any], for_device: bool = False
) -> Callable[[], Array]:
    """For results that come often. Aligning or recycling a small one costs more than it saves.

    A device fills the pool's pinned blocks faster, so there it pays sooner.
    """
    size = math.prod(shape) * dtype.itemsize
    if size > PLAIN_RESULT_BYTES or (for_device and size >= POOLED_FROM_BYTES):
        return partial(POOL.take_array, size_class(size), math.prod(shape), shape, dtype)
    return partial(np.empty, shape, dtype)
