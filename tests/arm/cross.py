"""Compiles for Arm on any host, into the cache of a process that runs under emulation.

Importing this before Numba turns Numba into a cross-compiler, for the core that NUMBA_CPU_NAME and
NUMBA_CPU_FEATURES name. As a program, it takes orders from `emulated.py` on its standard input.
"""

import pickle
import sys
from types import SimpleNamespace

from llvmlite import binding

TRIPLE = "aarch64-unknown-linux-gnu"

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.get_process_triple = lambda: TRIPLE
binding.Target.from_default_triple = lambda: binding.Target.from_triple(TRIPLE)

from engines.cpu.jit.compiler import Compiler  # noqa: E402


class CrossCompiler(Compiler):
    """It never calls what it has compiled."""

    def _compile(self, function, is_entry=False):
        self.last = super()._compile(function, is_entry)
        return self.last if is_entry else SimpleNamespace(ctypes=lambda: 1)

    def assembly(self, routine):
        """Of one that is not in the cache."""
        self.routine(routine)
        return self.last._library.get_asm_str()


def main():
    while sys.stdin.buffer.peek():
        folder, method, subject = pickle.load(sys.stdin.buffer)
        getattr(CrossCompiler(folder), method)(subject)
        print("done", flush=True)


if __name__ == "__main__":
    main()
