"""What the CPU's kernels need of their engine: the compiler, the pool and the rates."""

from pathlib import Path

from engines.cpu import machine
from engines.cpu.costs import TYPICAL_RATES
from engines.cpu.jit.compiler import Compiler
from engines.cpu.threads.launch import Launcher
from engines.cpu.threads.pool import ThreadPool
from engines.cpu.threads.script import CpuScript
from engines.kernel import Engine, Phases


class Host(Engine):
    launches_in_python = True
    shortest_script = 2

    def __init__(self, folder: Path, threads: int) -> None:
        super().__init__("cpu", f"{machine.describe_cpu()}, {threads} threads")
        self.caches = machine.read_caches()
        self.compiler = Compiler(folder)
        self.launcher = Launcher(self.compiler, threads)
        self.rates = TYPICAL_RATES

    @property
    def thread_pool(self) -> ThreadPool:
        return self.launcher.thread_pool

    def script(self) -> CpuScript:
        return CpuScript(self.launcher)

    def wait(self, timed: bool) -> Phases | None:
        return self.launcher.spent(timed)

    def close(self) -> None:
        self.thread_pool.close()
