"""From arrays to a running team in one native call: on cold caches, each line of Python counts."""

import ctypes

from engines import memory
from engines.cpu import native
from engines.cpu.claims import COUNTER_BYTES, SHARED_AT, open_claims
from engines.cpu.jit import Compiler
from engines.cpu.native import read, write
from engines.cpu.team import Team, run_body
from engines.cpu.work import Work, work_at
from engines.kernel import Launch, Seconds
from engines.ops.dtypes import Array

ITEMS_AT = tuple.__basicsize__
DATA_AT = memory.DATA_AT


class Scratch:
    """What threads share, and a row for each.

    A thread has the same row in every plan: packing into lines that another core holds is slow.
    """

    def __init__(self, shared_bytes: int = 0, threads: int = 0, worker_bytes: int = 0) -> None:
        self.shared_bytes, self.threads, self.worker_bytes = shared_bytes, threads, worker_bytes
        self._arrays = memory.empty((shared_bytes,)), memory.empty((threads, worker_bytes))
        self.record = (ctypes.c_int64 * 3)(*map(memory.address, self._arrays), worker_bytes)

    def grown(self, *sizes: int) -> "Scratch":
        return Scratch(*map(max, sizes, (self.shared_bytes, self.threads, self.worker_bytes)))


def _launch(team: int, address: int, arrays: int, scratch: int) -> int:
    """`arrays` is a Python tuple, which the caller holds, and `scratch` a `Scratch.record`."""
    work = work_at(address)
    for place in range(work.array_count):
        array = read(arrays + ITEMS_AT + 8 * place)
        write(address + work.array_fields[place], read(array + DATA_AT))
    work.scratch, work.packing_ticks = open_claims(work, read(scratch)), 0
    work.own_scratch, work.own_stride = read(scratch + 8), read(scratch + 16)
    native.clear(work.scratch, SHARED_AT)
    return run_body(team, work.body, address, work.threads)


class Launcher:
    def __init__(self, compiler: Compiler, threads: int) -> None:
        self.team = Team(compiler, threads)
        self.scratch = Scratch()
        pointer = ctypes.c_void_p
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, pointer, pointer, ctypes.py_object, pointer)
        self._launch = prototype(compiler.loop(_launch).address)

    def bind(self, work: Work) -> Launch:
        """What runs `work`, as it is at that time, on the arrays that it expects."""
        native_launch, threads, packs = self._launch, work.threads, bool(work.pack_b)
        shared, own = threads * COUNTER_BYTES + work.shared_bytes, work.worker_bytes
        address = ctypes.c_void_p(ctypes.addressof(work))

        def launch(arrays: tuple[Array, ...]) -> Seconds:
            team, room = self.team, self.scratch
            if shared > room.shared_bytes or threads > room.threads or own > room.worker_bytes:
                room = self.scratch = room.grown(shared, threads, own)
            seconds = native_launch(team.pointer, address, arrays, room.record) * team.tick_seconds
            packing = work.packing_ticks * team.tick_seconds if packs else 0.0
            return packing, 0.0, seconds - packing

        return launch
