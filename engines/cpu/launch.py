"""From arrays to a running team in one native call: on cold caches, each line of Python counts."""

import ctypes
from collections.abc import Sequence

from engines import memory
from engines.cpu import native
from engines.cpu.claims import COUNTER_BYTES, SHARED_AT, open_claims
from engines.cpu.jit import Compiler
from engines.cpu.native import compiled, read, write
from engines.cpu.team import Team, run_body
from engines.cpu.work import Work, work_at
from engines.kernel import JointLaunch, Launch, Seconds
from engines.ops.dtypes import Array

ITEMS_AT = tuple.__basicsize__
DATA_AT = memory.DATA_AT


class Scratch:
    """What threads share, and a row for each.

    A thread has the same row in every plan: packing into lines that another core holds is slow.
    """

    def __init__(self, shared_bytes: int = 0, threads: int = 0, worker_bytes: int = 0) -> None:
        self.shared_bytes, self.threads, self.worker_bytes = shared_bytes, threads, worker_bytes
        self._arrays = memory.lasting(shared_bytes), memory.lasting(threads * worker_bytes)
        self._record = (ctypes.c_int64 * 3)(*map(memory.address, self._arrays), worker_bytes)
        self.address = ctypes.addressof(self._record)

    def grown(self, *sizes: int) -> "Scratch":
        return Scratch(*map(max, sizes, (self.shared_bytes, self.threads, self.worker_bytes)))


@compiled
def _open(address: int, arrays: int, scratch: int, shared: int) -> int:
    """Give a `Work` its addresses, and return where its part of the shared scratch ends.

    `arrays` is a Python tuple, which the caller holds, and `scratch` a `Scratch.address`.
    """
    work = work_at(address)
    for place in range(work.array_count):
        array = read(arrays + ITEMS_AT + 8 * place)
        write(address + work.array_fields[place], read(array + DATA_AT))
    work.scratch, work.packing_ticks = open_claims(work, shared), 0
    work.own_scratch, work.own_stride = read(scratch + 8), read(scratch + 16)
    native.clear(work.scratch, SHARED_AT)
    return int(work.scratch + work.shared_bytes)


def _launch(team: int, address: int, arrays: int, scratch: int) -> int:
    work = work_at(address)
    _open(address, arrays, scratch, read(scratch))
    return run_body(team, work.body, address, work.threads)


def _launch_all(team: int, listing: int, arrays: int, scratch: int) -> int:
    """`listing` is the address of `_walk_all`, a count, and the address of each `Work`."""
    shared, threads = read(scratch), 1
    for place in range(read(listing + 8)):
        address = read(listing + 16 + 8 * place)
        shared = _open(address, read(arrays + ITEMS_AT + 8 * place), scratch, shared)
        threads = max(threads, work_at(address).threads)
    return run_body(team, read(listing), listing, threads)


def _walk_all(listing: int, worker: int) -> int:
    """A thread that finds no more tasks in one window goes on to the next, and waits for nobody."""
    for place in range(read(listing + 8)):
        address = read(listing + 16 + 8 * place)
        if worker < work_at(address).threads:
            native.call(work_at(address).body, address, worker)
    return 0


def _shared_bytes(work: Work) -> int:
    return int(work.threads * COUNTER_BYTES + work.shared_bytes)


def _may_pack(work: Work) -> bool:
    return bool(work.pack_b and (work.pack_columns or not work.b_prepared))


class Launcher:
    def __init__(self, compiler: Compiler, threads: int) -> None:
        self.team = Team(compiler, threads)
        self.scratch = Scratch()
        self._compiler = compiler
        self._launch = compiler.entry(_launch)

    def bind(self, work: Work) -> Launch:
        """What runs `work`, as it is at that time, on the arrays that it expects."""
        native_launch, threads, packs = self._launch, work.threads, _may_pack(work)
        shared, own = _shared_bytes(work), work.worker_bytes
        address = ctypes.addressof(work)

        def launch(arrays: tuple[Array, ...]) -> Seconds:
            team, room = self.team, self._scratch_for(shared, threads, own)
            ticks = native_launch(team.address, address, id(arrays), room.address)
            packing = work.packing_ticks if packs else 0
            return packing * team.tick_seconds, 0.0, (ticks - packing) * team.tick_seconds

        return launch

    def bind_all(self, works: Sequence[Work]) -> JointLaunch:
        """For windows that may run in any order. They take a tuple of arrays each."""
        native_launch = self._compiler.entry(_launch_all)
        head = self._compiler.loop(_walk_all).address, len(works)
        listing = (ctypes.c_int64 * (2 + len(works)))(*head, *map(ctypes.addressof, works))
        shared, threads = sum(map(_shared_bytes, works)), max(each.threads for each in works)
        own = max(each.worker_bytes for each in works)

        def launch(arrays: tuple[tuple[Array, ...], ...]) -> Seconds:
            team, room = self.team, self._scratch_for(shared, threads, own)
            ticks = native_launch(team.address, ctypes.addressof(listing), id(arrays), room.address)
            packing = sum([each.packing_ticks for each in works])
            return packing * team.tick_seconds, 0.0, (ticks - packing) * team.tick_seconds

        return launch

    def _scratch_for(self, shared: int, threads: int, own: int) -> Scratch:
        room = self.scratch
        if shared > room.shared_bytes or threads > room.threads or own > room.worker_bytes:
            room = self.scratch = room.grown(shared, threads, own)
        return room
