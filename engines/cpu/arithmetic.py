"""The table of multiply-add instructions that tiles are built from.

A *word* is what one lane of an instruction consumes from each operand: `depth` neighbours along K,
in the packed dtype. It is as large as a sum, or for Arm's `mmla` as two sums. A *step* is
one word along K. B may be packed in a narrower dtype than A, and is then widened as it is loaded.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from engines.cpu.jit import neon
from engines.cpu.jit.code import I16, I32, I64, BFloat, Type, Value, Vector
from engines.cpu.jit.elements import STORAGE, times_i, widen
from engines.cpu.machine import ISA, TILE_ROWS
from engines.memo import lazy
from engines.ops.dtypes import COMPLEX, DTYPES
from engines.ops.gemm_problem import GemmProblem

AMX_SIDE = 16  # Rows, and words in a row, of a matrix register.
AMX_VECTORS = 2  # Of a panel: one for each of the registers that hold B.
NARROW_FROM_STEPS = 512  # A shallower panel stays in L2, padding and all.
SHORT_INTEGERS = "int32 in uint64"  # The name of an arithmetic that only a tile may choose.


@dataclass(frozen=True)
class Arithmetic:
    name: str
    a: str  # The packed dtypes.
    b: str
    accumulator: str
    panel_vectors: int = ISA.tile_vectors

    @lazy
    def sum_bytes(self) -> int:
        return DTYPES[self.accumulator].size

    @lazy
    def word_bytes(self) -> int:
        return 2 * self.sum_bytes if self.is_mmla else self.sum_bytes

    @lazy
    def depth(self) -> int:
        return self.word_bytes // DTYPES[self.a].size

    @lazy
    def words_per_vector(self) -> int:
        """The columns in a vector of sums. For `mmla` their words fill two vectors of B."""
        return ISA.vector_bytes // self.sum_bytes

    @lazy
    def panel_columns(self) -> int:
        return self.panel_vectors * self.words_per_vector

    @lazy
    def is_amx(self) -> bool:
        return self.name.startswith("amx")

    @lazy
    def is_mmla(self) -> bool:
        """Whether an instruction multiplies two rows by two columns."""
        return ISA.is_neon and (self.name == "bfloat16" or (self.name == "int8" and HAS_I8MM))

    @lazy
    def strip_rows(self) -> int:
        return 2 * AMX_SIDE if self.is_amx else TILE_ROWS

    @lazy
    def step_unit(self) -> int:
        """Blocks of K are padded to a multiple of this many steps."""
        return AMX_SIDE if self.is_amx else 1

    @lazy
    def b_word_bytes(self) -> int:
        return self.depth * DTYPES[self.b].size

    @lazy
    def row_bytes(self) -> int:
        """Of one step of a panel."""
        return self.panel_columns * self.b_word_bytes

    @lazy
    def widens_b(self) -> bool:
        return self.b_word_bytes < self.word_bytes

    @lazy
    def widens_freely(self) -> bool:
        """AVX2 widens bytes as it loads them, and the 16-bit multiplications hide that."""
        return self.widens_b and self.name == "int16" and ISA.name == "avx2"

    def fitted(self, problem: GemmProblem) -> "Arithmetic":
        """With narrower panels, for a deep B that would fill at most half of one."""
        least = max(problem.n, ISA.vector_bytes // self.b_word_bytes)  # Packers write vectors.
        vectors, steps = self.panel_vectors, problem.sections * problem.k // self.depth
        while steps >= NARROW_FROM_STEPS and vectors // 2 * self.words_per_vector >= least:
            vectors //= 2
        return self if vectors == self.panel_vectors else replace(self, panel_vectors=vectors)

    def load_b(self, row: Value, index: int) -> Value:
        """That vector of a panel's row."""
        lanes = ISA.vector_bytes // DTYPES[self.a].size
        offset = index * lanes * DTYPES[self.b].size
        if not self.widens_b:
            return row.code.load(self.vector, row, offset)
        raw = row.code.load(Vector(STORAGE[self.b], lanes), row, offset)
        return widen(raw, self.b, STORAGE[self.a]).view(self.vector.element)

    def terms(self, row: Value, vectors: int) -> Iterator["Term"]:
        """The multiply-adds that make up a step, over so many vectors of a panel's row."""

        def load() -> list[Value]:
            return [self.load_b(row, index) for index in range(vectors)]

        if self.name == SHORT_INTEGERS:
            yield Term(0, I32, load(), _add_signed_product)
            return
        if self.name == "uint64":  # In halves, a · b = a₀b₀ + 2³² (a₀b₁ + a₁b₀), modulo 2⁶⁴.
            yield Term(0, I32, load(), _add_low_product)
            yield Term(0, I32, [y & -(2**32) for y in load()], _add_high_product)
            yield Term(4, I32, [y << 32 for y in load()], _add_high_product)
            return
        yield Term(0, self.vector.element, ys := load(), self.multiply_add)
        if self.name in COMPLEX:  # a · b = re(a) · b + im(a) · ib
            turned = [times_i(y) for y in ys]
            yield Term(self.word_bytes // 2, self.vector.element, turned, self.multiply_add)

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        """All three are vectors of the accumulator's storage type."""
        code = total.code
        if self.is_mmla:
            return neon.mmla(total, a, b, self.a)
        if self.name == "bfloat16":
            pairs = (x.view(I16).cast("bitcast", BFloat()) for x in (a, b))
            return code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)
        if self.name == "int8":
            return byte_dots(total, a, b, self.a)
        if self.name == "int16":
            return _in_order(total + paired_products(a.view(I16), b.view(I16)))
        return code.lanewise("fmuladd", a, b, total) if total.real else total + a * b

    @lazy
    def vector(self) -> Vector:
        lanes = self.words_per_vector * DTYPES[self.accumulator].lanes
        return Vector(STORAGE[self.accumulator], lanes)


class Term(NamedTuple):
    offset: int  # In a word of A, of the element that is broadcast.
    element: Type
    ys: list[Value]
    multiply_add: Callable[[Value, Value, Value], Value]


def _add_low_product(total: Value, a: Value, b: Value) -> Value:
    return _in_order(total + (_in_order(a).view(I64) & 2**32 - 1) * (b & 2**32 - 1))


def _add_signed_product(total: Value, a: Value, b: Value) -> Value:
    return _in_order(total + (_in_order(a).view(I64) << 32 >> 32) * (b << 32 >> 32))


def _add_high_product(total: Value, a: Value, b: Value) -> Value:
    return _in_order((total.view(I32) + a * b.view(I32)).view(I64))


def _in_order(x: Value) -> Value:
    return x.pinned() if ISA.is_avx else x


def x86_instruction(avx2: str, avx512: str, result: Vector, *arguments: Value) -> Value:
    """By LLVM's names for it at the two widths."""
    name = f"avx512.{avx512}.512" if ISA.name == "avx512" else f"avx2.{avx2}"
    return arguments[0].code.call(f"llvm.x86.{name}", result, *arguments)


def byte_dots(total: Value, a: Value, b: Value, dtype: str) -> Value:
    """Each int32 gains the products of four bytes. `dtype` is A's, and B's is `dot_partner`."""
    if ISA.is_neon:
        return neon.dot(total, a, b, dtype)
    name = f"llvm.x86.avx512.vpdpbusd.{8 * ISA.vector_bytes}"
    return total.code.call(name, total.type, total, *((a, b) if dtype == "uint8" else (b, a)))


def dot_partner(dtype: str) -> str:
    """Arm multiplies bytes of one sign, and x86 one of each."""
    return dtype if ISA.is_neon else "int8" if dtype == "uint8" else "uint8"


def byte_products(unsigned: Value, signed: Value) -> Value:
    """Of two x86 vectors' bytes, added two by two, with saturation."""
    pairs = Vector(I16, signed.lanes // 2)
    return x86_instruction("pmadd.ub.sw", "pmaddubs.w", pairs, unsigned, signed)


def paired_products(a: Value, b: Value) -> Value:
    """Of two vectors' 16-bit lanes, added two by two."""
    if ISA.is_avx:  # Beside shuffles, LLVM would not recognize it.
        return x86_instruction("pmadd.wd", "pmaddw.d", Vector(I32, a.lanes // 2), a, b)
    terms = a.to(I32) * b.to(I32)
    return terms.pick(range(0, terms.lanes, 2)) + terms.pick(range(1, terms.lanes, 2))


HAS_VNNI = "avx512vnni" in ISA if ISA.name == "avx512" else ISA.name == "avx2" and "avxvnni" in ISA
HAS_BYTE_DOTS = HAS_VNNI or (ISA.is_neon and "dotprod" in ISA)
HAS_I8MM = ISA.is_neon and "i8mm" in ISA
HAS_BFLOAT16 = "bf16" in ISA if ISA.is_neon else ISA.name == "avx512" and "avx512bf16" in ISA


@cache
def arithmetic_for(dtype: str) -> Arithmetic:
    """The fastest exact way to multiply an A of this dtype."""
    accumulator = DTYPES[dtype].accumulator
    if accumulator == "int32" and (HAS_I8MM or HAS_BYTE_DOTS):
        # B is shifted to the sign that the instruction takes, as it is packed.
        return Arithmetic("int8", dtype, "int8" if HAS_I8MM else dot_partner(dtype), accumulator)
    if accumulator == "int32":
        return Arithmetic("int16", "int16", "int16", accumulator)
    if dtype == "bfloat16" and HAS_BFLOAT16:
        return Arithmetic(dtype, dtype, dtype, accumulator)
    return Arithmetic(accumulator, accumulator, accumulator, accumulator)


def vector_arithmetics(problem: GemmProblem) -> Iterator[Arithmetic]:
    """Those that may be the quickest for this problem."""
    exact = arithmetic_for("float32" if problem.b.quantize else problem.a.dtype)
    is_narrower = DTYPES[problem.b.dtype].size < DTYPES[exact.b].size
    may_stay_narrow = problem.constant_b and is_narrower and exact.b != "float64"
    # For one strip, twice the bytes are level at best, and slow once other work has had the caches.
    if not may_stay_narrow or problem.m > TILE_ROWS:
        yield exact
    if may_stay_narrow:
        yield replace(exact, b=problem.b.dtype)
    if HAS_BFLOAT16 and _may_round(problem):
        yield arithmetic_for("bfloat16")


def amx_arithmetic(problem: GemmProblem) -> Arithmetic | None:
    a, b = problem.a.dtype, problem.b.dtype
    if problem.accumulator == "int32":
        return Arithmetic("amx.int8", a, b, "int32", AMX_VECTORS)
    if (a == "bfloat16" and not problem.b.quantize) or _may_round(problem):
        return Arithmetic("amx.bfloat16", "bfloat16", "bfloat16", "float32", AMX_VECTORS)
    return None


def _may_round(problem: GemmProblem) -> bool:
    return problem.fast_math and problem.a.dtype == "float32" and not problem.b.quantize


def packing_shift(source: str, packed: str) -> int:
    """What packing adds to every value, to move it into the other sign's range."""
    return {("uint8", "int8"): -128, ("int8", "uint8"): 128}.get((source, packed), 0)
