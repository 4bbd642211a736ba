"""`top_k` in the epilogue: a score is compared with its row's worst while it is in a register.

Of a long row only about k · ln(N / k) pass, so threads can share one heap to a row.
"""

from engines.cpu.jit.code import F32, F64, I64, Code, Value, Variable
from engines.cpu.jit.compiler import Compiler
from engines.cpu.jit.elements import narrow, widen
from engines.cpu.jit.native import atomic_read, atomic_swap, compiled, read_byte, relax, write
from engines.cpu.work import Work, field, work_at
from engines.operands.ranking import MAGNITUDE, NAN_KEY

ENTRY_BYTES = 16
KEY, INDEX = 0, 8


class Selector:
    """Emits the selection for one row, whose part of the `Ranking` lies at `heap`."""

    def __init__(self, code: Code, work: Value, dtype: str, heap: Value) -> None:
        self._code, self._work, self._dtype, self._heap = code, work, dtype, heap
        self._exact = F64 if dtype in ("float64", "int32") else F32
        self._worst = Variable(self._read_worst())

    def _read_worst(self) -> Value:
        return worst_of(self._heap).to(self._exact)

    def select(self, results: Value, column: Value, count: Value | None) -> None:
        code = self._code
        scores = widen(narrow(results, self._dtype), self._dtype, self._exact)
        with code.when(~(scores < self._worst.value).all()):
            count = code.constant(I64, scores.lanes) if count is None else count
            offer_scores(self._work, self._heap, scores.to(F64), column, count)
            self._worst.value = self._read_worst()


def worst_of(heap: Value) -> Value:
    """Read without the lock: it only rises, so a stale one merely lets more scores pass.

    It is an aligned word, which x86 and Arm both read and write whole.
    """
    return _flip(heap.code.load(I64, heap, ENTRY_BYTES + KEY)).cast("bitcast", F64)


def offer_scores(work: Value, heap: Value, scores: Value, column: Value, count: Value) -> None:
    """Those of `count` adjacent columns, in float64."""
    code, scores = work.code, scores + 0.0
    keys = code.where(scores.equals(scores), _flip(scores.view(I64)), NAN_KEY)
    code.call_address(field(work, "offer"), work, heap, code.spill(keys), count, column)


def describe_ranking(work: Work, top_k: int, compiler: Compiler) -> None:
    work.top_k, work.offer = top_k, compiler.loop(_offer).address
    work.out_row_stride, work.out_size = (1 + top_k) * ENTRY_BYTES, 0


def _flip(bits: Value) -> Value:
    return bits ^ bits >> 63 & MAGNITUDE


@compiled
def _is_worse(entry: int, key: int, index: int) -> bool:
    own = atomic_read(entry + KEY)
    return own < key or (own == key and atomic_read(entry + INDEX) > index)


@compiled
def _replace_worst(heap: int, k: int, key: int, index: int) -> None:
    """Entries count from 1, so those below entry i are 2i and 2i + 1."""
    hole = 1
    while 2 * hole <= k:
        child = 2 * hole
        left = heap + child * ENTRY_BYTES
        if child < k and _is_worse(
            left + ENTRY_BYTES, atomic_read(left + KEY), atomic_read(left + INDEX)
        ):
            child += 1
        below = heap + child * ENTRY_BYTES
        if not _is_worse(below, key, index):
            break
        write(heap + hole * ENTRY_BYTES + KEY, atomic_read(below + KEY))
        write(heap + hole * ENTRY_BYTES + INDEX, atomic_read(below + INDEX))
        hole = child
    write(heap + hole * ENTRY_BYTES + KEY, key)
    write(heap + hole * ENTRY_BYTES + INDEX, index)


def _offer(address: int, heap: int, keys: int, count: int, column: int) -> int:
    work, spins = work_at(address), 0
    while atomic_swap(heap, 1):  # A lock. Its swaps acquire and release the plain writes between.
        relax(spins)
        spins += 1
    for lane in range(count):
        key, index = atomic_read(keys + 8 * lane), work.first_index + column + lane
        is_live = not work.live or read_byte(work.live + column + lane)
        if is_live and _is_worse(heap + ENTRY_BYTES, key, index):
            _replace_worst(heap, work.top_k, key, index)
    atomic_swap(heap, 0)
    return 0
