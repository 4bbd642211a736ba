"""A pytest plugin for runs under QEMU, where compiling would take twenty times as long.

The host's Python, which HOST_PYTHON names, compiles each routine and loop into the cache folder.
The engine then loads it from there, as on any second start. Large products are left out.
"""

import os
import pickle
import subprocess
from functools import cache, wraps

from engines.cpu import host, machine
from engines.cpu.jit.compiler import Compiler
from engines.ops.configs import Gemm, GemmLowp
from engines.ops.request import Request
from engines.ops.table import resolve
from tests.support.harness import Subject

MOST_OPERATIONS = 1e7

left_out = []


@cache
def _cross_compiler():
    _, name, features = machine.TARGET
    return subprocess.Popen(
        [os.environ["HOST_PYTHON"], "-m", "tests.arm.cross"],
        env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


class HelpedCompiler(Compiler):
    def loop(self, function):
        return super().loop(self._ordered("loop", function))

    def entry(self, function):
        return super().entry(self._ordered("entry", function))

    def routine(self, routine):
        return super().routine(self._ordered("routine", routine))

    def _ordered(self, method, subject):
        if subject not in self._functions:
            helper = _cross_compiler()
            pickle.dump((self._folder, method, subject), helper.stdin)
            helper.stdin.flush()
            if helper.stdout.readline() != b"done\n":  # LLVM ends a process that it cannot serve.
                _cross_compiler.cache_clear()
                raise RuntimeError(f"{subject} did not compile")
        return subject


def _if_small(check, kind):
    @wraps(check)
    def checked(subject, document=None, **arrays):
        problem = resolve(Request.of(kind(**document or {}), arrays)).problem
        if problem and problem.operations > MOST_OPERATIONS:
            left_out.append(problem.shape)
        else:
            check(subject, document, **arrays)

    return checked


host.Compiler = HelpedCompiler
Subject.gemm = _if_small(Subject.gemm, Gemm)
Subject.gemmlowp = _if_small(Subject.gemmlowp, GemmLowp)


def pytest_collection_modifyitems(items):
    large = [x for x in items if x.originalname == "test_many_groups_and_a_long_row"]
    items[:] = [x for x in items if x not in large]
    left_out.extend(large)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.line(f"{len(left_out)} large products were left out.")


def pytest_unconfigure():
    _cross_compiler().communicate()
