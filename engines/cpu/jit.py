"""Turns routines and loops into machine code, on first use and through Numba's disk cache."""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from engines.cpu.code import I64, Code, Value

# Loops allocate nothing and never divide by zero, so they need neither runtime nor checks.
LOOP_OPTIONS = {"error_model": "numpy", "_nrt": False}


class Routine:
    """A frozen dataclass that describes one native function of int64 arguments.

    Its method `emit(code, *arguments)` writes the body.
    """

    emit: Callable[..., None]


_ROUTINES: dict[str, Routine] = {}


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _address_of(_: Any, name: Any) -> Any:
    """Emit the routine of that name beside the calling function, and evaluate to its address."""

    def codegen(context: Any, builder: Any, *_: Any) -> Any:
        routine = _ROUTINES[name.literal_value]
        arity = len(inspect.signature(routine.emit).parameters) - 1
        signature = ir.FunctionType(ir.VoidType(), [I64] * arity)
        function = ir.Function(builder.module, signature, name.literal_value)
        code = Code(ir.IRBuilder(function.append_basic_block()))
        routine.emit(code, *(Value(code, argument) for argument in function.args))
        code.builder.ret_void()
        return builder.ptrtoint(function, I64)

    return types.int64(name), codegen


class Compiler:
    """Numba's cache sees edits in one file only, so `folder` must be named after all of ours."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._functions: dict[object, Any] = {}  # Holding a function keeps its code mapped.

    def loop(self, function: Callable[..., Any]) -> Any:
        """Compile a function of int64 arguments. The result has `address`, and `ctypes` to call."""
        if function not in self._functions:
            self._functions.setdefault(function, self._compile(function))
        return self._functions[function]

    def entry(self, function: Callable[..., int]) -> Callable[..., int]:
        """Compile one that Python calls, without the GIL. On cold caches ctypes takes 20 µs."""
        if function not in self._functions:
            self._functions.setdefault(function, self._compile(function, numba.njit, nogil=True))
        (compiled,) = self._functions[function].overloads.values()
        return cast(Callable[..., int], compiled.entry_point)

    def routine(self, routine: Routine) -> int:
        """Return the routine's address."""
        if routine not in self._functions:
            # Numba can cache a closure over a string, though not one over an intrinsic.
            digest = hashlib.sha256(repr(routine).encode()).hexdigest()[:16]
            name = f"{type(routine).__name__}_{digest}"
            _ROUTINES[name] = routine

            def address() -> int:
                return _address_of(name)  # type: ignore[no-any-return]

            address.__qualname__ = name  # An index file of its own: processes race on shared ones.
            self._functions.setdefault(routine, self._compile(address))
        return int(self._functions[routine].ctypes())

    def _compile(self, function: Callable[..., Any], jit: Any = numba.cfunc, **extras: bool) -> Any:
        signature = types.int64(*[types.int64] * len(inspect.signature(function).parameters))
        with global_compiler_lock:
            before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(self._folder)
            try:
                return jit(signature, cache=self._writable(), **LOOP_OPTIONS, **extras)(function)
            finally:
                numba.config.CACHE_DIR = before

    def _writable(self) -> bool:
        """Given a folder that it cannot write, Numba would fall back to one that misses edits."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._folder.touch()
        except OSError:
            return False
        return True
