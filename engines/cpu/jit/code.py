"""A thin layer over llvmlite's builder, so that vector code reads like the arithmetic it does.

Addresses are 64-bit integers, and integers are signed. A scalar or a Python number that meets a
vector is broadcast to it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba.core import cgutils

from engines.cpu.machine import IS_X86, ISA

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
Vector = ir.VectorType
Type = Any
CaseT = TypeVar("CaseT")

CACHE_LINE = 64


class BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for this type."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


def element_of(kind: Type) -> Type:
    return kind.element if isinstance(kind, Vector) else kind


def size_of(kind: Type) -> int:
    if isinstance(kind, Vector):
        return int(kind.count) * size_of(kind.element)
    return 4 if kind == F32 else 8 if kind == F64 else int(kind.width) // 8


def suffix(kind: Type) -> str:
    """How the name of an overloaded LLVM intrinsic spells a type."""
    return (
        f"v{kind.count}{suffix(kind.element)}" if isinstance(kind, Vector) else kind.intrinsic_name
    )


Operator = Callable[["Value", "Value | float"], "Value"]


def _operator(integer: str, real: str = "", reflected: bool = False) -> Operator:
    def apply(self: "Value", other: "Value | float") -> "Value":
        x, y = self.code.alike(other, self) if reflected else self.code.alike(self, other)
        return Value(x.code, getattr(x.code.builder, real if x.real else integer)(x.ir, y.ir))

    return apply


def _comparison(relation: str) -> Operator:
    def apply(self: "Value", other: "Value | float") -> "Value":
        x, y = self.code.alike(self, other)
        compare = x.code.builder.fcmp_ordered if x.real else x.code.builder.icmp_signed
        return Value(x.code, compare(relation, x.ir, y.ir))

    return apply


class Value:
    def __init__(self, code: "Code", value: Any) -> None:
        self.code, self.ir, self.type = code, value, value.type
        self.element = element_of(value.type)
        self.lanes: int = getattr(value.type, "count", 1)
        self.real = self.element in (F32, F64)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__ = _operator("udiv")  # Of values that are not negative.
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", reflected=True)
    __rshift__ = _operator("ashr")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")  # Both are false beside NaN.

    def __neg__(self) -> "Value":
        return Value(self.code, self.code.builder.fneg(self.ir)) if self.real else 0 - self

    def __invert__(self) -> "Value":
        return Value(self.code, self.code.builder.not_(self.ir))

    def all(self) -> "Value":
        """Whether a comparison holds in every lane."""
        return Value(self.code, self.code.builder.bitcast(self.ir, ir.IntType(self.lanes))).equals(
            -1
        )

    def bits(self) -> "Value":
        """A comparison's lanes, from the lowest bit of an int64 up."""
        packed = self.code.builder.bitcast(self.ir, ir.IntType(self.lanes))
        return Value(self.code, self.code.builder.zext(packed, I64))

    def lane(self, place: int) -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.ir, I32(place)))

    def reduce(self, intrinsic: str) -> "Value":
        """Combine the lanes of an integer vector."""
        name = f"llvm.vector.reduce.{intrinsic}.{suffix(self.type)}"
        return self.code.call(name, self.element, self)

    def greater(self, other: "Value") -> "Value":
        """If either is NaN, it is `other`."""
        return self.code.where(self > other, self, other)

    def folded(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combine the lanes, half with half."""
        x = self
        while x.lanes > 1:
            x = combine(x.pick(range(x.lanes // 2)), x.pick(range(x.lanes // 2, x.lanes)))
        return x.lane(0)

    def pinned(self) -> "Value":
        """The same, made here in a register: LLVM would regroup sums until they spill."""
        signature = ir.FunctionType(self.type, [self.type])
        register = "=r,0" if not isinstance(self.type, Vector) else "=v,0" if IS_X86 else "=w,0"
        return Value(self.code, self.code.builder.asm(signature, "", register, [self.ir], True))

    def _with_element(self, element: Type) -> Type:
        return Vector(element, self.lanes) if isinstance(self.type, Vector) else element

    def cast(self, instruction: str, element: Type) -> "Value":
        """Apply one of LLVM's conversions to every lane."""
        convert = getattr(self.code.builder, instruction)
        return Value(self.code, convert(self.ir, self._with_element(element)))

    def to(self, element: Type, signed: bool = True) -> "Value":
        """Convert by value. Integers wrap, and reals must fit."""
        wider, to_real = size_of(element) > size_of(self.element), element in (F32, F64)
        if self.real:
            instruction = ("fpext" if wider else "fptrunc") if to_real else "fptosi"
        else:
            instruction = ("sitofp" if signed else "uitofp") if to_real else "trunc"
            if wider and not to_real:
                instruction = "sext" if signed else "zext"
        return self.cast(instruction, element)

    def view(self, element: Type) -> "Value":
        """The same bits, as a vector of another element."""
        kind = Vector(element, size_of(self.type) // size_of(element))
        return Value(self.code, self.code.builder.bitcast(self.ir, kind))

    def splat(self, lanes: int) -> "Value":
        one = self.code.builder.insert_element(Vector(self.type, 1)(None), self.ir, I32(0))
        return Value(self.code, one).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], second: "Value | None" = None) -> "Value":
        """Choose lanes of this vector followed by `second`."""
        chosen = list(lanes)
        mask = Vector(I32, len(chosen))(chosen)
        return Value(
            self.code, self.code.builder.shuffle_vector(self.ir, (second or self).ir, mask)
        )

    def zip(self, other: "Value") -> "Value":
        """Alternate the lanes of two vectors."""
        return self.pick((i // 2 + i % 2 * self.lanes for i in range(2 * self.lanes)), other)


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._slot = cgutils.alloca_once(self._code.builder, initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.ir, self._slot)


class Code:
    """The body of one function."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def constant(self, kind: Type, number: Any) -> Value:
        if isinstance(kind, Vector) and not isinstance(number, list):
            number = [number] * kind.count
        return Value(self, kind(number))

    def vector_of(self, lanes: Sequence[Value]) -> Value:
        vector = Vector(lanes[0].type, len(lanes))(None)
        for place, lane in enumerate(lanes):
            vector = self.builder.insert_element(vector, lane.ir, I32(place))
        return Value(self, vector)

    def alike(self, x: Value | float, y: Value | float) -> tuple[Value, Value]:
        """Bring two operands to one type. Two Python numbers become int64."""
        values = [each for each in (x, y) if isinstance(each, Value)]
        kind = next((each.type for each in values if isinstance(each.type, Vector)), None)
        kind = kind or (values[0].type if values else I64)

        def fit(each: Value | float) -> Value:
            if not isinstance(each, Value):
                return self.constant(kind, each)
            return each if each.type == kind else each.splat(kind.count)

        return fit(x), fit(y)

    def call(self, name: str, result: Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self, self.builder.call(function, [each.ir for each in arguments]))

    def call_address(self, address: Value, *arguments: Value) -> None:
        pointer = ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer()
        self.builder.call(self.builder.inttoptr(address.ir, pointer), [x.ir for x in arguments])

    def lanewise(self, intrinsic: str, first: Value, *others: Value | float) -> Value:
        """Call an LLVM intrinsic whose operands and result share one type."""
        rest = (self.alike(first, each)[1] for each in others)
        return self.call(f"llvm.{intrinsic}.{suffix(first.type)}", first.type, first, *rest)

    def where(self, condition: Value, then: Value | float, otherwise: Value | float) -> Value:
        x, y = self.alike(then, otherwise)
        return Value(self, self.builder.select(condition.ir, x.ir, y.ir))

    def clip(self, x: Value, low: Value | float, high: Value | float) -> Value:
        """NaN stays NaN."""
        raised = self.where(x < low, low, x)
        return self.where(raised > high, high, raised)

    def least(self, x: Value, y: Value | int) -> Value:
        return self.where(x < y, x, y)

    def lanes_below(self, count: Value, lanes: int) -> Value:
        return self.constant(Vector(I32, lanes), list(range(lanes))) < count.to(I32)

    # Control flow

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        first, last = self.alike(start, stop)
        builder, index = self.builder, Variable(first)
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch((first < last).ir, body, after)
        builder.position_at_end(body)
        yield index.value
        index.value += step
        latch = builder.cbranch((index.value < last).ir, body, after)
        latch.set_metadata("llvm.loop", self._as_written())
        builder.position_at_end(after)

    def _as_written(self) -> Any:
        """Loop metadata that stops LLVM's unrolling and vectorising, which only cost time here."""
        module = self.builder.module
        hint = module.add_metadata(["llvm.loop.disable_nonforced"])
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, hint)
        return node

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return cast(AbstractContextManager[None], self.builder.if_then(condition.ir))

    def cases(self, selector: Value, cases: dict[int, CaseT]) -> Iterator[CaseT]:
        """Iterate at compile time over what `selector` may be at run time."""
        after = self.builder.append_basic_block()
        switch = self.builder.switch(selector.ir, after)
        for number, case in cases.items():
            block = self.builder.append_basic_block()
            switch.add_case(selector.type(number), block)
            self.builder.position_at_end(block)
            yield case
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def branches(self, condition: Value) -> Iterator[bool]:
        return self.cases(condition, {1: True, 0: False})

    def chunks(self, count: Value, size: int) -> Iterator[tuple[Value, Value | None]]:
        """Yield (start, None) inside a loop over whole chunks, then (start, rest) for any rest."""
        whole = count // size * size
        with self.loop(0, whole, size) as start:
            yield start, None
        with self.when(whole < count):
            yield whole, count - whole

    # Memory. With a `count`, only that many lanes are touched, and the others load as zero.

    def pointer(self, base: Value, offset: Value | int = 0, kind: Type = I8) -> Value:
        start = self.builder.inttoptr(base.ir, I8.as_pointer())
        byte = self.builder.gep(start, [self.alike(base, offset)[1].ir])
        return Value(self, self.builder.bitcast(byte, kind.as_pointer()))

    def load(
        self, kind: Type, base: Value, offset: Value | int = 0, count: Value | None = None
    ) -> Value:
        pointer, zero = self.pointer(base, offset, kind), self.constant(kind, 0)
        if count is None:
            return Value(self, self.builder.load(pointer.ir, align=1))
        if size_of(kind.element) >= ISA.masked_bytes:
            mask, name = self.lanes_below(count, kind.count), f"llvm.masked.load.{suffix(kind)}.p0"
            return self.call(name, kind, pointer, self.constant(I32, 1), mask, zero)
        if size_of(kind) % ISA.masked_bytes == 0:
            return self._load_by_words(kind, base + offset, count)
        bounce = cgutils.alloca_once_value(self.builder, zero.ir)
        self._copy(bounce, pointer.ir, count, kind)
        return Value(self, self.builder.load(bounce))

    def broadcast(self, element: Type, base: Value, offset: Value | int) -> Value:
        """Fill a register with one element, as a factor.

        Arm multiplies by a lane for free, but the load that LLVM would choose takes a vector unit.
        """
        value, lanes = self.load(element, base, offset), ISA.vector_bytes // size_of(element)
        if not ISA.is_neon:
            return value.splat(lanes)
        first = self.builder.insert_element(Vector(element, lanes)(ir.Undefined), value.ir, I32(0))
        return Value(self, first).pinned().pick([0] * lanes)

    def _load_by_words(self, kind: Type, start: Value, count: Value) -> Value:
        """Mask whole words, and put in the last elements one by one. A copy would stall loads."""
        size = size_of(kind.element)
        lanes = self.constant(Vector(I8, kind.count), [*range(kind.count)])
        words = self.load(Vector(I32, size_of(kind) // 4), start, 0, count * size >> 2)
        value, harmless = words.view(kind.element), self.reserve(size)
        for lane in (count - back for back in range(1, 4 // size)):
            element = self.load(kind.element, self.where(lane < 0, harmless, start + lane * size))
            value = self.where(lanes.equals(lane.to(I8)), element, value)
        return value

    def store(
        self, value: Value, base: Value, offset: Value | int = 0, count: Value | None = None
    ) -> None:
        pointer = self.pointer(base, offset, value.type)
        if count is None:
            self.builder.store(value.ir, pointer.ir, align=1)
        elif size_of(value.element) >= ISA.masked_bytes:
            mask = self.lanes_below(count, value.lanes)
            name = f"llvm.masked.store.{suffix(value.type)}.p0"
            self.call(name, ir.VoidType(), value, pointer, self.constant(I32, 1), mask)
        else:
            bounce = cgutils.alloca_once_value(self.builder, value.ir)
            self._copy(pointer.ir, bounce, count, value.type)

    def spill(self, value: Value) -> Value:
        """Store a value on the stack, and return its address."""
        slot = cgutils.alloca_once(self.builder, value.type)
        self.builder.store(value.ir, slot)
        return Value(self, self.builder.ptrtoint(slot, I64))

    def reserve(self, size: int) -> Value:
        """The address of that many bytes on the stack, on a cache line."""
        with self.builder.goto_entry_block():  # Numba's own helper would zero it, byte by byte.
            slot = self.builder.alloca(I8, size)
        slot.align = CACHE_LINE
        return Value(self, self.builder.ptrtoint(slot, I64))

    def _copy(self, target: Any, source: Any, count: Value, kind: Type) -> None:
        cgutils.raw_memcpy(self.builder, target, source, count.ir, size_of(kind.element))

    def copy(self, target: Value, source: Value, size: Value) -> None:
        cgutils.raw_memcpy(
            self.builder, self.pointer(target).ir, self.pointer(source).ir, size.ir, 1
        )

    def fence(self) -> None:
        """Start nothing more until the loads and prefetches so far are done with.

        A light loop otherwise queues a hundred of them, which Ice Lake serves a fifth slower.
        """
        if IS_X86:
            self.call("llvm.x86.sse2.lfence", ir.VoidType())

    def prefetch(
        self, base: Value, offset: Value | int = 0, level: int = 1, to_write: bool = False
    ) -> None:
        """Ask for a cache line in L1 or L2. It never faults, but should stay within an operand.

        A page that is not in memory never enters the TLB, so some CPUs walk the page tables for
        each prefetch of it. In a virtual machine that takes a hundred cycles.
        """
        options = (self.constant(I32, each) for each in (int(to_write), 4 - level, 1))
        self.call("llvm.prefetch.p0", ir.VoidType(), self.pointer(base, offset), *options)
