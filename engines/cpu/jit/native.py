"""What compiled loops need beyond arithmetic: raw memory, calls by address, and atomics.

Arm may show a thread's plain writes to others in any order, so only atomics order anything here.
All but `publish` are sequentially consistent: each also releases what its thread wrote before, and
acquires what was released to it.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from engines.cpu.jit.code import I1, I8, I32, I64
from engines.cpu.jit.compiler import LOOP_OPTIONS
from engines.cpu.machine import IS_X86, ISA

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def compiled(function: FunctionT) -> FunctionT:
    """Mark a helper of the loops. It is compiled into them, and cannot be called from Python."""
    return cast(FunctionT, register_jitable(**LOOP_OPTIONS)(function))


def primitive(emit: Callable[..., Any]) -> Callable[..., int]:
    """Make an intrinsic of int64 or float64 arguments out of `emit(builder, *arguments)`."""

    def typed(_: Any, *arguments: Any) -> Any:
        def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return emit(builder, *cgutils.unpack_tuple(builder, values[0])) or I64(0)

        kinds = [each if each == types.float64 else types.int64 for each in arguments]
        return types.int64(types.StarArgTuple(kinds)), codegen

    return cast(Callable[..., int], intrinsic(typed))


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


def call_c(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result or ir.VoidType(), [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@primitive
def call(builder: Any, address: Any, *arguments: Any) -> None:
    pointer = ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer()
    builder.call(builder.inttoptr(address, pointer), arguments)


class Record(ctypes.Structure):
    """Python fills it in, and compiled code reads it. A subclass's fields follow its parent's."""


def integers(*names: str) -> list[tuple[str, Any]]:
    """Fields of a record, from names with spaces between them."""
    return [(name, ctypes.c_int64) for name in " ".join(names).split()]


def record_reader(kind: type[Record], offset: int = 0) -> Callable[[int], Any]:
    """Make an intrinsic that views what lies `offset` bytes after an address as such a record."""
    fields = [x for each in reversed(kind.__mro__) for x in vars(each).get("_fields_", ())]
    record = numba.from_dtype(np.dtype(fields))

    def typed(_: Any, address: Any) -> Any:
        def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return builder.inttoptr(
                builder.add(values[0], I64(offset)), context.get_value_type(record)
            )

        return record(types.int64), codegen

    return cast(Callable[[int], Any], intrinsic(typed))


@primitive
def read(builder: Any, address: Any) -> Any:
    return builder.load(_word(builder, address))


@primitive
def read_byte(builder: Any, address: Any) -> Any:
    return builder.zext(builder.load(builder.inttoptr(address, I8.as_pointer())), I64)


@primitive
def lowest_bit(builder: Any, word: Any) -> Any:
    """Its place, in a word that is not 0."""
    return builder.cttz(word, I1(1))


@primitive
def clear(builder: Any, address: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(address, I8.as_pointer()), size, 0)


@primitive
def copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    pointers = (builder.inttoptr(each, I8.as_pointer()) for each in (target, source))
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@primitive
def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _word(builder, address))


@primitive
def atomic_read(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_word(builder, address), "seq_cst", 8)


@primitive
def publish(builder: Any, address: Any, value: Any) -> None:
    """Write, so that whoever reads the value sees all earlier writes too. It waits for nothing."""
    builder.store_atomic(value, _word(builder, address), "release", 8)


@primitive
def atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    """Returns the value before."""
    return builder.atomic_rmw("add", _word(builder, address), amount, "seq_cst")


@primitive
def atomic_swap(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", _word(builder, address), value, "seq_cst")


@primitive
def ticks(builder: Any) -> Any:
    """A cheap clock of constant but unknown rate."""
    return call_c(builder, "llvm.readcyclecounter", I64)


@primitive
def pause(builder: Any) -> None:
    if IS_X86:
        call_c(builder, "llvm.x86.sse2.pause", None)
    elif ISA.is_neon:  # Arm's `yield` takes no time on most cores, and a barrier does.
        call_c(builder, "llvm.aarch64.isb", None, I32(15))


@primitive
def yield_core(builder: Any) -> None:
    call_c(builder, "sched_yield", I32)


# CPython's own locks are portable semaphores, and need no GIL.
@primitive
def sleep_on(builder: Any, lock: Any) -> None:
    call_c(builder, "PyThread_acquire_lock", I32, _word(builder, lock), I32(1))


@primitive
def wake(builder: Any, lock: Any) -> None:
    call_c(builder, "PyThread_release_lock", None, _word(builder, lock))


@compiled
def relax(spins: int) -> None:
    """One turn of a busy wait. It gives way now and then: the awaited thread may need this core."""
    pause()
    if spins % 64 == 63:
        yield_core()


@compiled
def wait_until_at_least(address: int, value: int) -> None:
    spins = 0
    while atomic_read(address) < value:
        relax(spins)
        spins += 1
