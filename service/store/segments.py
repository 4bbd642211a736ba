"""Segment files: a header of one cache line, then C-ordered rows that never change."""

import _thread
import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from engines.ops.dtypes import Array
from service.store.manifest import FORMAT

HEADER = f"gemm-service segment, format {FORMAT}".ljust(63).encode() + b"\n"

# Python's own mmap keeps a descriptor open for each file, and a checkpoint has thousands.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def fault(path: str, nbytes: int) -> str | None:
    """What is wrong with a segment that should hold `nbytes` of rows, if anything."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            size, header = os.fstat(file.fileno()).st_size, file.read(len(HEADER))
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    if size != len(HEADER) + nbytes:
        return f"has {size} bytes where it should have {len(HEADER) + nbytes}"
    return None if header == HEADER else f"is no segment of format {FORMAT}"


def mapped(path: Path | str) -> Array:
    """The bytes after the header, read-only. They outlive the file's name."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        size = os.fstat(file.fileno()).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = _Pages(address + len(HEADER), size - len(HEADER))
    # The last mapping of a deleted file frees its blocks, which is too slow for the event loop.
    # Unlike `threading`, this call takes no lock, and so is safe in a finalizer.
    weakref.finalize(pages, _thread.start_new_thread, _libc.munmap, (address, size)).atexit = False
    return np.asarray(pages)


class _Pages:
    def __init__(self, address: int, size: int) -> None:
        read_only = True
        self.__array_interface__ = {"data": (address, read_only), "shape": (size,), "typestr": "u1"}
