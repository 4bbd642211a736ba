"""From a `Work` to a running pool in one native call. It holds no GIL, and sees only addresses."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from operator import gt

from engines import memory
from engines.cpu.jit import native
from engines.cpu.jit.compiler import Compiler
from engines.cpu.jit.native import Record, integers, record_reader
from engines.cpu.threads.pool import ThreadPool, run_body
from engines.cpu.threads.work_stealing import COUNTER_BYTES, SHARED_AT, open_claims
from engines.cpu.work import ARGUMENT_BYTES, Work, work_at
from engines.kernel import Launch, Phases
from engines.operands.operand import Operand, Operands
from engines.ops.dtypes import Array
from engines.ops.problem import Window

Finder = Callable[[Operands, Operand], Array]  # Of an array that is not an operand's `host`.


class Scratch:
    """What threads share, and a row for each.

    A thread has the same row in every plan: packing into lines that another core holds is slow.
    """

    def __init__(self, shared_bytes: int = 0, threads: int = 0, worker_bytes: int = 0) -> None:
        self.sizes = shared_bytes, threads, worker_bytes
        self.arrays = memory.lasting(shared_bytes), memory.lasting(threads * worker_bytes)


class _State(Record):
    """What native code knows of a launcher, and the ticks that it has spent."""

    _fields_ = integers("pool shared own shared_bytes threads worker_bytes ticks packing_ticks")


_state_at = record_reader(_State)


def _run(address: int, state_address: int) -> int:
    """Return 0, having done nothing, if the scratch is too small."""
    work, state = work_at(address), _state_at(state_address)
    shared_bytes = work.threads * COUNTER_BYTES + work.shared_bytes
    if (
        shared_bytes > state.shared_bytes
        or work.threads > state.threads
        or work.worker_bytes > state.worker_bytes
    ):
        return 0
    _launch(address, state_address)
    return 1


def _run_all(addresses: int, count: int, state_address: int) -> int:
    for place in range(count):
        _launch(native.read(addresses + 8 * place), state_address)
    return 0


@native.compiled
def _launch(address: int, state_address: int) -> None:
    work, state = work_at(address), _state_at(state_address)
    work.scratch, work.packing_ticks = open_claims(work, state.shared), 0
    work.own_scratch, work.own_stride = state.own, state.worker_bytes
    native.clear(work.scratch, SHARED_AT)
    state.ticks += run_body(state.pool, work.body, address, work.threads)
    state.packing_ticks += work.packing_ticks


def scratch_sizes(work: Work) -> tuple[int, int, int]:
    """Those of the least `Scratch` that it takes."""
    return work.threads * COUNTER_BYTES + work.shared_bytes, work.threads, work.worker_bytes


class Launcher:
    """Its launches, and `spent`, take the engine's lock."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self._state, self._run = _State(), compiler.entry(_run)
        self._run_all = compiler.entry(_run_all)
        self.use(ThreadPool(compiler, threads), Scratch())

    def use(self, thread_pool: ThreadPool, scratch: Scratch) -> None:
        state, self.thread_pool, self.scratch = self._state, thread_pool, scratch
        state.pool = thread_pool.address
        state.shared, state.own = map(memory.address, scratch.arrays)
        state.shared_bytes, state.threads, state.worker_bytes = scratch.sizes

    def bind(
        self, work: Work, window: Window, slice_index: int, fields: Mapping[str, str],
        finders: Mapping[str, Finder],
    ) -> Launch:  # fmt: skip
        """`fields` has the operand whose address goes into each field, unless a finder does."""
        run, address, state = self._run, ctypes.addressof(work), ctypes.addressof(self._state)
        head = memoryview(work).cast("B")[:ARGUMENT_BYTES]
        arguments = work.arguments(window, slice_index)
        plain, found = [x for x in fields.items() if x[0] not in finders], [*finders.items()]
        address_of, is_ranked = memory.address, work.top_k

        def launch(operands: Operands, out: Operand) -> None:
            head[:] = arguments
            for field, name in plain:
                setattr(work, field, address_of(operands[name].host))
            for field, find in found:
                setattr(work, field, address_of(find(operands, out)))
            work.out = address_of(out.host)
            if is_ranked:
                work.first_index = out.first_index  # type: ignore[attr-defined]
            while not run(address, state):
                self._make_room(scratch_sizes(work))

        return launch

    def run_all(self, works: Array, sizes: Sequence[int]) -> None:
        """Launch each `Work` at those addresses. `sizes` are the greatest of their scratch."""
        if any(map(gt, sizes, self.scratch.sizes)):
            self._make_room(sizes)
        self._run_all(memory.address(works), len(works), ctypes.addressof(self._state))

    def spent(self, timed: bool) -> Phases | None:
        """Since it was last asked."""
        state, tick = self._state, self.thread_pool.tick_seconds
        packing, ticks = state.packing_ticks, state.ticks
        state.packing_ticks = state.ticks = 0
        return Phases(packing * tick, 0.0, (ticks - packing) * tick) if timed else None

    def _make_room(self, sizes: Sequence[int]) -> None:
        self.use(self.thread_pool, Scratch(*map(max, sizes, self.scratch.sizes)))
