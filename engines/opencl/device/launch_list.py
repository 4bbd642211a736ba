"""Launches whose arguments are set once, and which one native call then enqueues without the GIL.

PyOpenCL takes half as long again as the driver does for a launch, and 200 µs to make a kernel
object, so these go to OpenCL's C interface, by way of the library that PyOpenCL itself calls.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import numba
import numpy as np
import pyopencl as cl

from engines import memory
from engines.errors import DeviceError
from engines.opencl.device.programs import Program

WORD = ctypes.c_size_t


def _function(name: str, result: Any, *arguments: Any) -> Any:
    """As the linker would find it: a library that is preloaded, such as oclgrind's, comes first."""
    function = getattr(ctypes.CDLL(None), name, None) or getattr(ctypes.CDLL(cl._cl.__file__), name)
    function.restype, function.argtypes = result, arguments
    return function


_create = _function("clCreateKernel", WORD, WORD, ctypes.c_char_p, ctypes.c_void_p)
_set_argument = _function(
    "clSetKernelArg", ctypes.c_int, WORD, ctypes.c_uint, WORD, ctypes.c_char_p
)
_release = _function("clReleaseKernel", ctypes.c_int, WORD)
_enqueue = _function(
    "clEnqueueNDRangeKernel", ctypes.c_int, WORD, WORD, ctypes.c_uint, *[WORD] * 3, ctypes.c_uint,
    WORD, WORD,
)  # fmt: skip


def _enqueue_all(queue: int, rows: Any, events: int) -> int:
    """A row is a kernel, its work-items and those of a group. `events` is an address, or 0."""
    for i in range(len(rows)):
        items, threads = rows[i, 1:].ctypes, rows[i, 2:].ctypes
        event = events + 8 * i if events else 0
        status: int = _enqueue(queue, rows[i, 0], 1, 0, items.data, threads.data, 0, 0, event)
        if status:
            return status
    return 0


@cache
def native_loop() -> Callable[[int, Any, int], int]:
    """It holds an address of this process, so it is compiled at each start, in a moment."""
    loop = numba.njit("int64(int64, int64[:, ::1], int64)", nogil=True)(_enqueue_all)
    return cast(Callable[[int, Any, int], int], loop)


class LaunchList:
    def __init__(self) -> None:
        self.arguments: dict[int, object] = {}  # Each buffer once. A kernel does not hold them.
        self._rows, self._phases, self._kernels = (
            np.empty((0, 3), np.int64),
            list[str](),
            list[int](),
        )
        weakref.finalize(self, _release_all, self._kernels).atexit = False

    def add(
        self, program: Program, groups: int, threads: int, args: Sequence[Any], phase: str
    ) -> None:
        status, like = ctypes.c_int(), program.kernel
        kernel = _create(like.program.int_ptr, like.function_name.encode(), ctypes.byref(status))
        _check("clCreateKernel", status.value)
        self._kernels.append(kernel)
        for place, value in enumerate(args):
            if not isinstance(value, bytes):
                self.arguments[id(value)] = value
                value = bytes(WORD(0 if value is None else value.int_ptr))
            _check("clSetKernelArg", _set_argument(kernel, place, len(value), value))
        self._rows = np.append(self._rows, [(kernel, groups * threads, threads)], axis=0)
        self._phases.append(phase)

    def enqueue(self, queue: cl.CommandQueue, timed: bool) -> list[tuple[str, cl.Event]]:
        """Return each launch's phase and event, if they are `timed`."""
        if not timed:
            _check("clEnqueueNDRangeKernel", native_loop()(queue.int_ptr, self._rows, 0))
            return []
        handles = np.zeros(len(self._rows), np.int64)
        status = native_loop()(queue.int_ptr, self._rows, memory.address(handles))
        events = [cl.Event.from_int_ptr(x, retain=False) for x in handles.tolist() if x]
        _check("clEnqueueNDRangeKernel", status)
        return [*zip(self._phases, events, strict=True)]


def _check(call: str, status: int) -> None:
    if status:
        raise DeviceError(f"OpenCL failed: {call}: status {status}")


def _release_all(kernels: list[int]) -> None:
    for kernel in kernels:
        _release(kernel)
