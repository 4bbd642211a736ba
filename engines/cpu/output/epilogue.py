"""Routines that turn sums into results, a strip at a time, while the strip is still in L1."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, cast

from engines.cpu.arithmetic import Arithmetic, packing_shift
from engines.cpu.jit import elements
from engines.cpu.jit.code import F32, I32, I64, Code, Value, Variable, Vector
from engines.cpu.jit.compiler import Compiler, Routine
from engines.cpu.jit.elements import STORAGE, broadcast_as, lanes_of, load_as, store_as, store_down
from engines.cpu.jit.native import call, compiled
from engines.cpu.jit.transcendental import math_for
from engines.cpu.output.selection import Selector, describe_ranking
from engines.cpu.work import Work, batch_offset, field, out_address, scalar
from engines.ops.activations import ACTIVATIONS
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import FloatEpilogue, GemmProblem, IntegerEpilogue, StageKind
from engines.ops.scalars import Factor, Scalars

TRANSCENDENTAL = {"soft_relu", "elu", "logistic", "tanh", "swish", "gelu", "gelu_tanh"}
OF_COLUMNS = "bias", "multiplier", "shift", "b_scale"

Loader = Callable[[str, str], Value]  # (operand, dtype) to the lanes that match the sums.


@dataclass(frozen=True)
class _Epilogue(Routine):
    """out[:rows, :columns] = epilogue(sums), of the box that begins at `first_row` and `column`.

    `sums` may be `out` itself. If `ranked`, a row of `out` is a heap to offer results to.
    If it `is_flipped`, rows of sums are columns of `out`, and `column` is the first row's place.
    """

    accumulator: str
    dtype: str
    bias: bool
    ranked: bool
    _: KW_ONLY
    is_flipped: bool = False

    @property
    def lanes(self) -> int:
        """Of the sums that are finished at once."""
        return lanes_of(STORAGE[self.accumulator])

    def emit(
        self, code: Code, work: Value, sums: Value, sums_stride: Value, out: Value, c: Value,
        first_row: Value, column: Value, rows: Value, columns: Value,
    ) -> None:  # fmt: skip
        lanes, width = self.lanes, DTYPES[self.accumulator].lanes
        out_stride = field(work, "out_size" if self.is_flipped else "out_row_stride")
        c_stride, a_scales = field(work, "c_row_stride"), field(work, "a_scale")
        vectors = {name: field(work, name) for name in OF_COLUMNS}
        apply = self._prepare(code, work)
        with code.loop(0, rows) as row:
            offset = (column + row if self.is_flipped else column) * DTYPES[self.accumulator].size
            starts = {name: start + offset for name, start in vectors.items()}
            starts["sums"], starts["c"] = sums + row * sums_stride, c + row * c_stride
            starts["a_scale"] = a_scales + (first_row + row) * 4
            target = out + row * out_stride
            selector = Selector(code, work, self.dtype, target) if self.ranked else None
            for first, rest in code.chunks(columns * width, lanes):
                results = apply(partial(self._load, starts, first, rest))
                if selector:
                    selector.select(results, column + first, rest)
                elif self.is_flipped:
                    store_down(self.dtype, results, target, first, rest, field(work, "m"))
                else:
                    store_as(self.dtype, results, target, first, rest)

    def _load(
        self, starts: dict[str, Value], first: Value, rest: Value | None, name: str, dtype: str
    ) -> Value:
        element = STORAGE[self.accumulator if name in ("c", "c of the row") else dtype]
        if name == "c of the row":
            return broadcast_as(element, dtype, self.lanes, starts["c"], 0)
        if name == "a_scale" or (self.is_flipped and name in OF_COLUMNS):
            return broadcast_as(element, dtype, self.lanes, starts[name], 0)
        return load_as(element, dtype, self.lanes, starts[name], first, rest)

    def _prepare(self, code: Code, work: Value) -> Callable[[Loader], Value]:
        """Read the scalars, ahead of the loops, and return what emits one vector of results."""
        raise NotImplementedError


class Linear:
    """Emits factors and activations. It reads their scalars as it is made, ahead of any loop."""

    def __init__(self, work: Value, dtype: str, lanes: int) -> None:
        self._scalars = {
            x: scalar(work, x).to(STORAGE[dtype]).splat(lanes) for x in Scalars._fields
        }

    def scaled(self, x: Value, name: str, kind: Factor) -> Value:
        real, imaginary = self._scalars[f"{name}_real"], self._scalars[f"{name}_imaginary"]
        if kind == "complex":
            return elements.complex_product(x, real, imaginary)
        return x * real if kind else x

    def activated(self, x: Value, function: str) -> Value:
        a, b = self._scalars["activation_a"], self._scalars["activation_b"]
        return cast(Value, ACTIVATIONS[function].formula(math_for(x), x, a, b))


@dataclass(frozen=True)
class FloatRoutine(_Epilogue):
    alpha: Factor
    beta: Factor  # None without `c`.
    c_dtype: str
    c_is_column: bool
    activation: str

    @property
    def lanes(self) -> int:
        # A polynomial is one long chain, so those of two vectors are interleaved.
        has_polynomial = self.accumulator == "float32" and self.activation in TRANSCENDENTAL
        return super().lanes * (2 if has_polynomial else 1)

    def _prepare(self, code: Code, work: Value) -> Callable[[Loader], Value]:
        dtype, linear = self.accumulator, Linear(work, self.accumulator, self.lanes)

        def apply(load: Loader) -> Value:
            x = linear.scaled(load("sums", dtype), "alpha", self.alpha)
            if self.beta:
                c = load("c of the row" if self.c_is_column else "c", self.c_dtype)
                x += linear.scaled(c, "beta", self.beta)
            return linear.activated(x + load("bias", dtype) if self.bias else x, self.activation)

        return apply


@dataclass(frozen=True)
class ScaledRoutine(_Epilogue):
    activation: str

    def _prepare(self, code: Code, work: Value) -> Callable[[Loader], Value]:
        linear = Linear(work, "float32", self.lanes)

        def apply(load: Loader) -> Value:
            x = load("sums", "int32").to(F32) * load("a_scale", "float32")
            x = linear.scaled(x * load("b_scale", "float32"), "alpha", "real")
            return linear.activated(
                x + load("bias", "float32") if self.bias else x, self.activation
            )

        return apply


@dataclass(frozen=True)
class IntegerRoutine(_Epilogue):
    stage: StageKind | None

    def _prepare(self, code: Code, work: Value) -> Callable[[Loader], Value]:
        offset = scalar(work, "offset").to(I64)
        low, high = scalar(work, "low"), scalar(work, "high")

        def apply(load: Loader) -> Value:
            x = load("sums", "int32")
            if self.bias:
                x = code.lanewise("sadd.sat", x, load("bias", "int32"))
            if self.stage is None:
                return x
            if self.stage == "integer":
                y = _scale_exactly(x, load("multiplier", "int32"), load("shift", "int32"), offset)
            elif self.stage in ("double", "single"):
                scale = _round_twice if self.stage == "double" else _round_once
                y = scale(x, load("multiplier", "int32"), load("shift", "int32"), offset)
            else:
                y = _scale_real(self.stage, x.to(F32) * load("multiplier", "float32"), offset)
            return code.clip(y, low.to(y.element), high.to(y.element))

        return apply


def _scale_exactly(x: Value, multiplier: Value, shift: Value, offset: Value) -> Value:
    product = (x.to(I64) + offset) * multiplier.to(I64)
    # Only −2³² · −2³¹ overflows, and only it gives the least int64.
    return x.code.where(product.equals(-(2**63)), 2**63 - 1, product) >> shift.to(I64)


def _round_once(x: Value, multiplier: Value, shift: Value, zero_point: Value) -> Value:
    bits = shift.to(I64) + 31
    return ((x.to(I64) * multiplier.to(I64) + (1 << bits - 1)) >> bits) + zero_point


def _doubled_high_half(x: Value, y: Value) -> Value:
    """x · y / 2³¹, rounded and saturated. Even and odd lanes are multiplied where they lie."""
    pairs, others = x.view(I64), y.view(I64)
    even = (pairs << 32 >> 32) * (others << 32 >> 32) + 2**30 >> 31
    odd = (pairs >> 32) * (others >> 32) + 2**30 << 1
    high = even.view(I32).pick((i + i % 2 * x.lanes for i in range(x.lanes)), odd.view(I32))
    return x.code.where(high.equals(-(2**31)), 2**31 - 1, high)  # Only an overflow gives that.


def _round_twice(x: Value, multiplier: Value, shift: Value, zero_point: Value) -> Value:
    code = x.code
    high, right = _doubled_high_half(x, multiplier), code.lanewise("smax", shift, 0)
    # Ties go away from zero, so a negative value needs one more to round up.
    mask = (1 << right) - 1
    threshold = (mask >> 1) - (high >> 31)
    rounded = code.where(high & mask > threshold, (high >> right) + 1, high >> right)
    result = Variable(code.lanewise("sadd.sat", rounded, zero_point.to(I32)))
    # A shift to the left leaves nothing to round a second time, but may outgrow int32.
    with code.when(~(shift >= 0).all()):
        wide = code.clip(_round_once(x, multiplier, shift, zero_point), -(2**31), 2**31 - 1)
        result.value = code.where(shift < 0, wide.to(I32), result.value)
    return result.value


def _scale_real(stage: StageKind, y: Value, zero_point: Value) -> Value:
    code = y.code
    if stage == "half_even":  # In integers from here: float32 would round a large zero point.
        return code.lanewise("rint", code.clip(y, -(2.0**40), 2.0**40)).to(I64) + zero_point
    y += zero_point.to(F32)
    return code.lanewise("round", y) if stage == "half_away" else y


@dataclass(frozen=True)
class SubtractZeroPoints(Routine):
    """Correct the sums of one block of `k` terms, by Σ(a − α)(b − β) = Σab − αΣb − β(Σa − kα).

    `row_sums` holds Σa, and each panel's Σb stands in its row at `column_sums`. `shift` is what
    packing added to B.
    """

    of_a: bool
    of_b: bool
    shift: int

    @property
    def needs_row_sums(self) -> bool:
        return self.of_b or self.shift != 0

    def emit(
        self, code: Code, work: Value, sums: Value, sums_stride: Value, row: Value, column: Value,
        rows: Value, columns: Value, row_sums: Value, column_sums: Value, k: Value,
    ) -> None:  # fmt: skip
        vector = Vector(I32, lanes_of(I32))
        a_points, b_points = field(work, "a_zero_point"), field(work, "b_zero_point")
        for first, rest in code.chunks(columns, vector.count):
            b_point = code.constant(vector, self.shift)
            if self.of_b:
                b_point += code.load(vector, b_points, (column + first) * 4, rest)
            with code.loop(0, rows) as i:
                a_point = code.constant(I32, 0)
                target = sums + i * sums_stride
                x = code.load(vector, target, first * 4, rest)
                if self.of_a:
                    a_point = code.load(I32, a_points, (row + i) * 4)
                    x -= a_point * code.load(vector, column_sums, first * 4)
                if self.needs_row_sums:
                    x -= b_point * (code.load(I32, row_sums, i * 4) - k.to(I32) * a_point)
                code.store(x, target, first * 4, rest)


def subtraction_for(problem: GemmProblem, arithmetic: Arithmetic) -> SubtractZeroPoints | None:
    """None if the sums need no correction."""
    epilogue, shift = problem.epilogue, packing_shift(problem.b.dtype, arithmetic.b)
    if not isinstance(epilogue, IntegerEpilogue):
        return None
    routine = SubtractZeroPoints(epilogue.a_zero_point, epilogue.b_zero_point, shift)
    return routine if routine.of_a or routine.needs_row_sums else None


def epilogue_routine(problem: GemmProblem, is_flipped: bool = False) -> _Epilogue:
    epilogue = problem.epilogue
    common = problem.accumulator, epilogue.dtype, epilogue.bias, problem.top_k > 0
    if not isinstance(epilogue, FloatEpilogue):
        if epilogue.stage == "scaled":
            return ScaledRoutine(*common, epilogue.activation)
        return IntegerRoutine(*common, epilogue.stage, is_flipped=is_flipped)
    c = (epilogue.c.dtype, epilogue.c.columns == 1) if epilogue.c else ("", False)
    factors = epilogue.alpha, epilogue.beta
    return FloatRoutine(*common, *factors, *c, epilogue.activation, is_flipped=is_flipped)


def only_copies(problem: GemmProblem) -> bool:
    """Whether sums are results as they stand."""
    plain = FloatEpilogue(problem.accumulator), IntegerEpilogue("int32", *problem.epilogue[1:3])
    return not problem.top_k and problem.epilogue in plain


def describe_epilogue(work: Work, problem: GemmProblem, compiler: Compiler) -> None:
    """`finish` is left 0 where sums may be written straight to the result."""
    if work.is_flipped or work.splits > 1 or not only_copies(problem):
        work.epilogue = compiler.routine(epilogue_routine(problem, bool(work.is_flipped)))
    if problem.top_k:
        describe_ranking(work, problem.top_k, compiler)


@compiled
def run_epilogue(
    address: int, work: Any, sums: int, stride: int, batch: int, row: int, column: int, rows: int,
    columns: int,
) -> None:  # fmt: skip
    c = work.c + batch_offset(work.c_runs, batch)
    c += row * work.c_row_stride + column * work.c_column_stride
    out = out_address(work, batch, row, column)
    if work.is_flipped:
        out, column = work.out + ((batch * work.n + column) * work.m + row) * work.out_size, row
    call(work.epilogue, address, sums, stride, out, c, row, column, rows, columns)
