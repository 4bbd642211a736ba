"""Aligned host buffers that are recycled.

Faulting in fresh pages for a 1024² result costs a tenth of computing it, so large buffers return
to a pool when the last array that views them is gone.
"""

import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from engines.ops.dtypes import Array

ALIGNMENT = 64
POOLED_FROM_BYTES = 64 << 10
HUGE_PAGE_BYTES = 2 << 20

Block = memoryview


def map_pages(size: int) -> Block:
    """Return anonymous memory, on huge pages where it is large enough and the system has them."""
    if size < HUGE_PAGE_BYTES // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(pages, np.uint8).ctypes.data % HUGE_PAGE_BYTES
    return memoryview(pages)[start : start + size]


def size_class(size: int) -> int:
    """Round up to one of four sizes per power of two, so that similar requests share blocks."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


class Pool:
    """Hands out blocks from `source`, and keeps at most `idle_limit` bytes of returned ones."""

    def __init__(self, source: Callable[[int], Block], idle_limit: int) -> None:
        self.source = source
        self.idle_limit = idle_limit
        self._idle: deque[Block] = deque()
        self._lock = threading.RLock()  # A finalizer may run while its own thread is in `take`.

    def switch(self, source: Callable[[int], Block], idle_limit: int) -> None:
        """Take blocks from another source from now on."""
        with self._lock:
            self.source, self.idle_limit = source, idle_limit
            self._idle.clear()

    def take(self, size: int) -> Array:
        wanted = size_class(size)
        with self._lock:
            idle = list(self._idle)
            found = next((block for block in reversed(idle) if len(block) == wanted), None)
            self._idle = deque(block for block in idle if block is not found)
        block = self.source(wanted) if found is None else found
        owner = np.frombuffer(block, np.uint8, size)
        weakref.finalize(owner, self._give_back, block).atexit = False
        return owner

    def _give_back(self, block: Block) -> None:
        with self._lock:
            self._idle.append(block)
            while len(self._idle) > 64 or sum(map(len, self._idle)) > self.idle_limit:
                self._idle.popleft()


POOL = Pool(map_pages, idle_limit=512 << 20)


def empty(shape: tuple[int, ...], dtype: npt.DTypeLike = np.uint8) -> Array:
    """Like `numpy.empty`, but aligned to a cache line, and recycled when it is large."""
    element: np.dtype[Any] = np.dtype(dtype)
    size = math.prod(shape) * element.itemsize
    if size >= POOLED_FROM_BYTES:
        return np.ndarray(shape, element, POOL.take(size))
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, element, raw, -raw.ctypes.data % ALIGNMENT)
