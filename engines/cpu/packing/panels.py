"""Routines that lay A and B out as tiles read them, as words of the packed dtype.

A *line* is a column of B or a row of A. Either the lines lie side by side in memory (B, or A
transposed) or each is contiguous along K (A, or B transposed). All become [step][line], except that
contiguous rows of A stay so. The last word of a line is padded with zeros.
"""

from dataclasses import dataclass
from itertools import product

from llvmlite import ir

from engines.cpu.arithmetic import Arithmetic, packing_shift
from engines.cpu.jit.code import CACHE_LINE, F32, I64, Code, Value, Vector, size_of
from engines.cpu.jit.compiler import Compiler, Routine
from engines.cpu.jit.elements import STORAGE, narrow, widen
from engines.cpu.jit.transposing import transpose
from engines.cpu.machine import ISA
from engines.cpu.packing.weights import PackWeights
from engines.cpu.work import Work
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import GemmProblem

PREFETCH_ROWS = 8  # Hardware prefetchers do not follow short runs a long stride apart.


@dataclass(frozen=True)
class Packer(Routine):
    source: str
    packed: str
    depth: int
    lines: int  # Of one panel or group.
    pitch: int  # Words from one step to the next.

    @property
    def source_bytes(self) -> int:
        return DTYPES[self.source].size

    @property
    def word_bytes(self) -> int:
        return self.depth * DTYPES[self.packed].size

    def load(self, base: Value, first: Value, length: int, count: Value | None) -> Value:
        """Load and convert `length` elements, as integers of the packed dtype's width."""
        element = ir.IntType(8 * self.source_bytes)
        raw = base.code.load(Vector(element, length), base, first * self.source_bytes, count)
        if packing_shift(self.source, self.packed):
            return raw ^ -128
        if self.source == self.packed:
            return raw
        raw = raw.view(STORAGE[self.source])
        if self.packed == "bfloat16":
            return narrow(widen(raw, self.source, F32), self.packed)
        packed = STORAGE[self.packed]
        return widen(raw, self.source, packed).view(ir.IntType(8 * size_of(packed)))


@dataclass(frozen=True)
class PackAcross(Packer):
    """Pack `count` adjacent lines, `k` deep, into panels that lie `panel_bytes` apart.

    It prefetches no row from the `end` of the operand on.
    """

    def emit(
        self, code: Code, source: Value, stride: Value, count: Value, k: Value, target: Value,
        panel_bytes: Value, end: Value,
    ) -> None:  # fmt: skip
        panels = (count + (self.lines - 1)) // self.lines
        for first, rest in code.chunks(k, self.depth):
            step = target + first * (self.pitch * self.word_bytes // self.depth)
            present = [
                first + d if rest is None else code.least(first + d, k - 1)
                for d in range(self.depth)
            ]
            rows = [source + stride * row for row in present]
            ahead = stride * (PREFETCH_ROWS * self.depth)
            ahead = code.where(rows[-1] + ahead < end, ahead, 0)
            with code.loop(0, panels) as panel:
                line = panel * self.lines
                for whole in code.branches(count - line >= self.pitch):
                    for row in rows:
                        for offset in range(0, self.pitch * self.source_bytes, CACHE_LINE):
                            code.prefetch(row + ahead + line * self.source_bytes, offset)
                    left = None if whole else count - line
                    parts = [self.load(row, line, self.pitch, left) for row in rows]
                    if rest is not None:
                        parts = [code.where(rest > d, part, 0) for d, part in enumerate(parts)]
                    code.store(_interleave(parts), step, panel * panel_bytes)


@dataclass(frozen=True)
class PackAlong(Packer):
    """Pack `k` elements of each of `count` lines, whose addresses stand in `table`.

    It transposes `lines` at once, which is a vector's words; those past `count` repeat the last.
    Unless `ahead` is 0, it prefetches what lies that many bytes after what it reads.
    """

    def emit(
        self, code: Code, table: Value, count: Value, k: Value, target: Value, ahead: Value
    ) -> None:
        starts = [code.load(I64, table, code.least(count - 1, i) * 8) for i in range(self.lines)]
        length, word = self.lines * self.depth, ir.IntType(8 * self.word_bytes)
        for first, rest in code.chunks(k, length):
            done, size = first * self.source_bytes, length * self.source_bytes
            with code.when((ahead > 0) & (done & CACHE_LINE - 1 < size)):
                for start, line in product(starts, range(0, size, CACHE_LINE)):
                    code.prefetch(start + ahead, done + line)
            vectors = [self.load(start, first, length, rest) for start in starts]
            if rest is not None:
                vectors = [code.where(code.lanes_below(rest, length), x, 0) for x in vectors]
            chunk = target + first * (self.pitch * self.word_bytes // self.depth)
            for step, vector in enumerate(transpose([x.view(word) for x in vectors])):
                offset = step * self.pitch * self.word_bytes
                if rest is None:
                    self.store(vector, chunk, offset)
                else:
                    with code.when(rest > step * self.depth):
                        self.store(vector, chunk, offset)

    def store(self, words: Value, target: Value, offset: int) -> None:
        words.code.store(words, target, offset)


@dataclass(frozen=True)
class PackRows(Packer):
    """Convert `k` elements of each of `count` rows, whose addresses stand in `table`.

    They stay rows, `stride` bytes apart. It writes whole vectors.
    """

    def emit(
        self, code: Code, table: Value, count: Value, k: Value, target: Value, stride: Value
    ) -> None:
        size = DTYPES[self.packed].size
        length = ISA.vector_bytes // size
        with code.loop(0, count) as row:
            source, copy = code.load(I64, table, row * 8), target + row * stride
            for first, rest in code.chunks(k, length):
                code.store(self.load(source, first, length, rest), copy, first * size)


def choose_b_packer(
    work: Work, problem: GemmProblem, arithmetic: Arithmetic, compiler: Compiler
) -> None:
    depth, columns = arithmetic.depth, arithmetic.panel_columns
    work.b_along, work.b_group = problem.b.transposed, ISA.vector_bytes // arithmetic.b_word_bytes
    packer, lines = (PackAlong, work.b_group) if work.b_along else (PackAcross, columns)
    if problem.b.quantize:
        work.b_quantized = True
        work.pack_b = compiler.routine(PackWeights(problem.b.quantize, columns))
    else:
        work.pack_b = compiler.routine(packer(problem.b.dtype, arithmetic.b, depth, lines, columns))


def _interleave(rows: list[Value]) -> Value:
    """Join the i-th elements of 1, 2 or 4 rows into the i-th word."""
    while len(rows) > 1:
        wider = ir.IntType(16 * size_of(rows[0].element))
        rows = [x.zip(y).view(wider) for x, y in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0]
