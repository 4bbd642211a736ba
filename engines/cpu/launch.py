"""From arrays to a running team in one native call: on cold caches, each line of Python counts."""

import ctypes

from engines import memory
from engines.cpu import native
from engines.cpu.claims import open_claims
from engines.cpu.jit import Compiler
from engines.cpu.native import read, write
from engines.cpu.team import Team, run_body
from engines.cpu.walks import SHARED_AT
from engines.cpu.work import Work, work_at
from engines.kernel import Launch, Seconds
from engines.ops.dtypes import Array

ITEMS_AT = tuple.__basicsize__
DATA_AT = memory.DATA_AT


def _launch(team: int, address: int, arrays: int, scratch: int) -> int:
    """`arrays` is a tuple, and `scratch` an array: Python objects, which the caller holds."""
    work = work_at(address)
    for place in range(work.array_count):
        array = read(arrays + ITEMS_AT + 8 * place)
        write(address + work.array_fields[place], read(array + DATA_AT))
    work.scratch, work.packing_ticks = open_claims(work, read(scratch + DATA_AT)), 0
    native.clear(work.scratch, SHARED_AT)
    return run_body(team, work.body, address, work.threads)


class Launcher:
    def __init__(self, compiler: Compiler, threads: int) -> None:
        self.team = Team(compiler, threads)
        self.scratch = memory.empty((0,))
        integer, python = ctypes.c_int64, ctypes.py_object
        prototype = ctypes.CFUNCTYPE(integer, ctypes.c_void_p, ctypes.c_void_p, python, python)
        self._launch = prototype(compiler.loop(_launch).address)

    def bind(self, work: Work) -> Launch:
        """What runs `work`, as it is at that time, on the arrays that it expects."""
        native_launch, size, packs = self._launch, work.scratch_bytes, bool(work.pack_b)
        address = ctypes.c_void_p(ctypes.addressof(work))

        def launch(arrays: tuple[Array, ...]) -> Seconds:
            team = self.team
            if size > len(self.scratch):
                self.scratch = memory.empty((size,))
            seconds = native_launch(team.pointer, address, arrays, self.scratch) * team.tick_seconds
            packing = work.packing_ticks * team.tick_seconds if packs else 0.0
            return packing, 0.0, seconds - packing

        return launch
