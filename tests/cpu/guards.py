"""Arrays that border a forbidden page."""

import ctypes
import math
import mmap

import numpy as np


def guarded(shape, dtype=np.uint8, at_end=True):
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for guard in (0, page + inner):
        address = ctypes.c_void_p(pages.ctypes.data + guard)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    return np.ndarray(shape, dtype, pages, page + (inner - size) * at_end)


def guarded_copies(arrays, at_end=True):
    copies = {name: guarded(x.shape, x.dtype, at_end) for name, x in arrays.items()}
    for name, copy in copies.items():
        copy[...] = arrays[name]
    return copies
