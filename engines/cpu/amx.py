"""Routines for Intel's matrix unit, whose eight registers each hold 16 rows of 64 bytes.

One instruction multiplies 16 × 16 words of A by 16 steps of 16 columns of a panel, so panels are
those of the vector tiles, padded with zeros to a multiple of 16 steps.
"""

from dataclasses import dataclass
from itertools import product

from llvmlite import ir

from engines.cpu.arithmetic import AMX_SIDE as SIDE
from engines.cpu.arithmetic import Arithmetic
from engines.cpu.code import CACHE_LINE, I8, I32, I64, Code, Value, Variable, Vector
from engines.cpu.jit import Routine
from engines.cpu.lookahead import take_turn
from engines.cpu.packing import Packer

REGISTERS = 8
ROW_BYTES = 64
REGISTER_BYTES = SIDE * ROW_BYTES
CHUNK_BYTES = 2 * REGISTER_BYTES  # Of a packed strip: 16 steps of its 32 rows.
ROWS_AHEAD = 8  # Of the next strip, that one call prefetches.


class Registers:
    """Emits the unit's instructions."""

    def __init__(self, code: Code) -> None:
        self.code = code

    def configure(self) -> None:
        config = [1, *[0] * 15, *[ROW_BYTES, 0] * REGISTERS, *[0] * 16, *[SIDE] * 8, *[0] * 8]
        place = self.code.spill(self.code.constant(Vector(I8, 64), config))
        self._emit("ldtilecfg", (), self.code.pointer(place))

    def release(self) -> None:
        self._emit("tilerelease", ())

    def zero(self, register: int) -> None:
        self._emit("tilezero", (register,))

    def load(self, register: int, start: Value, stride: Value, once: bool = False) -> None:
        """What is read `once` passes L1 by."""
        name = "tileloaddt164" if once else "tileloadd64"
        self._emit(name, (register,), self.code.pointer(start), stride)

    def store(self, register: int, start: Value, stride: Value) -> None:
        self._emit("tilestored64", (register,), self.code.pointer(start), stride)

    def multiply_add(self, arithmetic: Arithmetic, sums: int, a: int, b: int) -> None:
        signs = "".join("u" if each == "uint8" else "s" for each in (arithmetic.a, arithmetic.b))
        self._emit("tdpbf16ps" if arithmetic.a == "bfloat16" else f"tdpb{signs}d", (sums, a, b))

    def _emit(self, name: str, registers: tuple[int, ...], *others: Value) -> None:
        numbers = (self.code.constant(I8, each) for each in registers)
        self.code.call(f"llvm.x86.{name}", ir.VoidType(), *numbers, *others)


@dataclass(frozen=True)
class Switch(Routine):
    """A thread turns the unit on for a job. Left on, it would add 8 KiB to each context switch."""

    registers: type[Registers]

    def emit(self, code: Code, on: Value) -> None:
        registers = self.registers(code)
        for wanted in code.branches(on.differs(0)):
            (registers.configure if wanted else registers.release)()


@dataclass(frozen=True)
class PackChunks(Packer):
    """Copy `k` elements of each of `count` rows into a strip, from its step `first_step` on.

    A strip is [chunk][row][16 steps]. The last chunk is filled up with zeros.
    """

    def emit(
        self, code: Code, table: Value, count: Value, k: Value, strip: Value, first_step: Value
    ) -> None:
        length, shift = SIDE * self.depth, first_step & SIDE - 1
        start = strip + first_step // SIDE * CHUNK_BYTES
        head = code.least(k, (-shift & SIDE - 1) * self.depth)  # Up to the next whole chunk.
        whole = start + code.where(shift > 0, CHUNK_BYTES, 0)
        with code.loop(0, count) as row:
            source, at = code.load(I64, table, row * 8), row * ROW_BYTES
            with code.when(shift > 0):
                words = self.load(source, code.constant(I64, 0), length, head)
                code.store(words, start, at + shift * 4, (SIDE - shift) * self.depth)
            for first, rest in code.chunks(k - head, length):
                words = self.load(source, head + first, length, rest)
                code.store(words, whole, at + first * (CHUNK_BYTES // length))


@dataclass(frozen=True)
class MatrixTile(Routine):
    """`Tile` for up to 32 rows of a packed `strip`.

    `table` serves only to prefetch what lies `a_ahead` after the first ROWS_AHEAD rows in it.
    """

    arithmetic: Arithmetic
    b_streams: int
    registers: type[Registers]

    def emit(
        self, code: Code, rows: Value, columns: Value, table: Value, _: Value, steps: Value,
        strip: Value, panel: Value, sums: Value, sums_stride: Value, accumulate: Value,
        a_ahead: Value, b_ahead: Value, b_ahead_step: Value, b_gap: Value, lookahead: Value,
    ) -> None:  # fmt: skip
        unit = self.registers(code)
        chunks = (steps + (SIDE - 1)) // SIDE
        a_stride, b_stride = (code.constant(I64, x) for x in (ROW_BYTES, self.arithmetic.row_bytes))
        for is_tall in code.branches(rows > SIDE):
            height, width = (2, 2) if is_tall else (1, 4)
            cells = dict(enumerate(product(range(height), range(width))))
            ahead = _Ahead(code, table, a_ahead, b_ahead, b_ahead_step, b_gap, 4 // width)
            with code.loop(0, columns, width * SIDE) as first:
                box = _Box(sums + first * 4, sums_stride, rows, columns - first, height, width)
                places = [box.place(*cell) for cell in cells.values()]
                for is_begun in code.branches(accumulate.differs(0)):
                    if is_begun:
                        box.copy(inward=True)
                    for register, place in enumerate(places):
                        unit.load(register, place, box.stride) if is_begun else unit.zero(register)
                with code.loop(0, chunks) as chunk:
                    a = strip + chunk * CHUNK_BYTES
                    b = panel + chunk * SIDE * b_stride + first * 4
                    for register, (i, j) in cells.items():
                        left, right = 4 + i, 6 + j % 2
                        if j == 0:
                            unit.load(left, a + i * REGISTER_BYTES, a_stride)
                        if i == 0:
                            unit.load(right, b + j * ROW_BYTES, b_stride, once=True)
                        unit.multiply_add(self.arithmetic, register, left, right)
                    ahead.fetch(chunk, first // (width * SIDE), self.b_streams)
                    take_turn(lookahead, level=2)
                for register, place in enumerate(places):
                    unit.store(register, place, box.stride)
                box.copy(inward=False)


class _Ahead:
    """The prefetches of a call, spread evenly over the chunks of its `passes`."""

    def __init__(
        self, code: Code, table: Value, a_ahead: Value, b_ahead: Value, b_step: Value, b_gap: Value,
        passes: int,
    ) -> None:  # fmt: skip
        self._code, self._table, self._a_ahead, self._passes = code, table, a_ahead, passes
        self._wanted, self._gap = Variable(b_ahead), b_gap
        self._share = b_step * (SIDE // passes)
        self._stride = code.where(b_step > CACHE_LINE, b_step, CACHE_LINE)

    def fetch(self, chunk: Value, turn: Value, b_streams: int) -> None:
        code, rows = self._code, ROWS_AHEAD // self._passes
        for row in range(rows):
            start = code.load(I64, self._table, (turn * rows + row) * 8)
            code.prefetch(start + self._a_ahead, chunk * ROW_BYTES, level=2)
        with code.loop(0, self._share, self._stride) as offset:
            for stream in range(b_streams):
                code.prefetch(self._wanted.value + offset, self._gap * stream, level=2)
        self._wanted.value += self._share


class _Box:
    """Sums that registers load and store whole. At an edge they pass through the stack."""

    def __init__(
        self, sums: Value, stride: Value, rows: Value, columns: Value, height: int, width: int
    ) -> None:
        self._code = code = sums.code
        self._sums, self._sums_stride = sums, stride
        self._rows, self._columns = rows, code.least(columns, width * SIDE)
        self._is_cut = (rows < height * SIDE) | (columns < width * SIDE)
        self._start = code.where(self._is_cut, code.reserve(4 * REGISTER_BYTES), sums)
        self.stride = code.where(self._is_cut, width * ROW_BYTES, stride)

    def place(self, i: int, j: int) -> Value:
        return self._start + self.stride * (i * SIDE) + j * ROW_BYTES

    def copy(self, inward: bool) -> None:
        code, vector = self._code, Vector(I32, SIDE)
        with code.when(self._is_cut), code.loop(0, self._rows) as row:
            ends = self._sums + row * self._sums_stride, self._start + row * self.stride
            source, target = ends if inward else ends[::-1]
            for first, rest in code.chunks(self._columns, SIDE):
                code.store(code.load(vector, source, first * 4, rest), target, first * 4, rest)
