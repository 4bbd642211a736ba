"""Builds programs once, and keeps them in memory and on disk."""

import hashlib
import logging
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from engines.opencl.activations import activation_source
from engines.opencl.arguments import PRELUDE

RECORD = np.dtype("V1")  # Any void type makes PyOpenCL pass the bytes as they are.
KEPT_PROGRAMS = 256  # Callers choose tiles, so there is no end to the variants.

Rewrite = Callable[[bytes], bytes]  # Of a program's binary, which is then loaded again.

log = logging.getLogger(__name__)

# Some drivers write a log for every build that succeeds. A failure's log is in its error.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


@cache
def _read(name: str) -> str:
    return (resources.files(__package__) / "kernels" / f"{name}.cl").read_text(encoding="utf-8")


def source_of(files: Sequence[str], defines: Mapping[str, int]) -> str:
    """The defines, common.cl and `files`."""
    head = [f"#define {name} {value:d}" for name, value in {**PRELUDE, **defines}.items()]
    return "\n".join([*head, *(_read(name) for name in ("common", *files))])


def gemm_source(files: Sequence[str], defines: Mapping[str, int]) -> str:
    """Like `source_of`, with the types of sums, the activations and the epilogue ahead."""
    tail = [_read(name) for name in ("epilogue", *files)]
    return "\n".join([source_of(["sums"], defines), activation_source(), *tail])


class Program:
    """A built kernel. It holds its arguments, so launching it takes the engine's lock."""

    def __init__(self, kernel: cl.Kernel) -> None:
        self.kernel = kernel
        self._typed = False

    def launch(
        self,
        queue: cl.CommandQueue,
        groups: int,
        threads: int,
        args: Sequence[Any],
        wait_for: list[cl.Event],
    ) -> cl.Event:
        if not self._typed:  # PyOpenCL would otherwise spend 15 µs on guessing each record's type.
            self.kernel.set_arg_types([RECORD if isinstance(x, bytes) else None for x in args])
            self._typed = True
        return self.kernel(queue, (groups * threads,), (threads,), *args, wait_for=wait_for)


class Programs:
    def __init__(self, context: cl.Context, folder: Path) -> None:
        """`folder` holds the binaries of this device and driver alone."""
        self.folder = folder
        self._context = context
        self._building: dict[str, threading.Lock] = {}
        self._load = lru_cache(KEPT_PROGRAMS)(self._load_or_build)
        exact = (
            context.devices[0].single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        )
        self._options = ("-w", "-cl-fp32-correctly-rounded-divide-sqrt") if exact else ("-w",)

    def get(
        self, name: str, source: str, options: Sequence[str] = (), rewrite: Rewrite | None = None
    ) -> Program:
        """Threads that ask for one program share its build; other programs do not wait for it."""
        with self._building.setdefault(source, threading.Lock()):
            try:
                return self._load(name, source, (*self._options, *options), rewrite)
            finally:
                self._building.pop(source, None)

    def _load_or_build(
        self, name: str, source: str, options: tuple[str, ...], rewrite: Rewrite | None
    ) -> Program:
        digest = hashlib.sha256(repr((source, options)).encode()).hexdigest()[:24]
        path = self.folder / f"{name}-{digest}.bin"
        if binary := _read_binary(path):
            program = cl.Program(self._context, self._context.devices, [binary]).build(options)
        else:
            program = cl.Program(self._context, source).build(options)
            if rewrite:
                binary = rewrite(bytes(program.binaries[0]))
                program = cl.Program(self._context, self._context.devices, [binary]).build(options)
            _write_binary(path, bytes(program.binaries[0]))
        return Program(cl.Kernel(program, name))


def _read_binary(path: Path) -> bytes | None:
    """Drivers crash on damaged binaries, so each file starts with its checksum."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else None


def _write_binary(path: Path, binary: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(binary).digest() + binary)
        Path(file.name).replace(path)
    except OSError as error:
        log.warning("The next start will compile this program again: %s", error)
