"""The CPU engine and its list of kernels."""

import sys
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import llvmlite
import numba

from engines import ops
from engines.cache import digest, fingerprint, open_folder
from engines.calibration.rates import Pace, at_once, calibrated, kept_rates
from engines.cpu import machine
from engines.cpu.add import Add
from engines.cpu.arithmetic import HAS_VNNI
from engines.cpu.attention import Attention
from engines.cpu.bytewise.kernel import Bytewise
from engines.cpu.calibration.rates import measure_rates
from engines.cpu.calibration.tuning import tuned
from engines.cpu.costs import Rates
from engines.cpu.direct import Direct
from engines.cpu.gather import Gather
from engines.cpu.gemm.kernels import Amx, Hybrid, Interleaved
from engines.cpu.gemv.kernel import Gemv
from engines.cpu.grouped import Grouped
from engines.cpu.host import Host
from engines.cpu.mul import Elementwise
from engines.cpu.rowwise import Rowwise
from engines.cpu.search.kernels import Scan, Screened

KERNELS = (
    Interleaved,
    Hybrid,
    Gemv,
    Direct,
    Elementwise,
    Add,
    Scan,
    Screened,
    Rowwise,
    Gather,
    Attention,
    Grouped,
)


class CpuEngine(Host):
    def __init__(
        self, cache_dir: Path, threads: int | None = None, rates: Rates | None = None
    ) -> None:
        """Without `rates` it calibrates, unless it has before."""
        threads = threads or machine.usable_threads()
        tables = fingerprint(Path(ops.__file__).parent)  # Activations and scalars are compiled in.
        compilers = sys.version, numba.__version__, llvmlite.__version__
        version = fingerprint(Path(__file__).parent, compilers, tables)
        folder = open_folder(cache_dir / "cpu", version, digest(machine.TARGET))
        super().__init__(folder, threads)
        has_amx = machine.request_amx()
        self.kernels = [kernel(self) for kernel in KERNELS]
        if has_amx:
            self.kernels = [*self.kernels, Amx(self)]
        if machine.ISA.is_avx and not HAS_VNNI:
            self.kernels = [*self.kernels, Bytewise(self)]
        # Tuning outlasts a version of the code.
        hardware = digest(machine.describe_cpu(), self.caches)
        self.tuned_path = cache_dir / "cpu" / f"shares-{hardware}.json"
        self.caches = tuned(self.caches, self.tuned_path)
        self._cache_dir = cache_dir
        self._rates_path = folder / f"rates-{digest(hardware, threads, has_amx)}.bin"
        self.use(rates or self._calibrated(at_once))

    def use(self, rates: Rates) -> None:
        self.rates, self.hertz = rates, rates.hertz

    def kept_rates(self) -> Rates | None:
        return kept_rates(self._rates_path, Rates, self.thread_pool.size)

    def calibrate_aside(self, pace: Pace) -> Rates:
        """On an engine of its own, since that tries flags which this one's plans must not see."""
        with closing(CpuEngine(self._cache_dir, self.thread_pool.size, self.rates)) as twin:
            return twin._calibrated(pace)

    def _calibrated(self, pace: Pace) -> Rates:
        measure = partial(measure_rates, self, pace)
        return calibrated(self._rates_path, Rates, measure, self.thread_pool.size, pace=pace)

    def describe_rates(self) -> Mapping[str, float]:
        cycles = {f"cycles.{name}": each for name, each in self.rates.cycles.items()}
        return {"hertz": self.hertz} | cycles
