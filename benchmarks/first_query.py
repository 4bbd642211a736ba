"""The first query on a stored table, which verifies its checksums, beside another checkout's.

python -m benchmarks.first_query [--against CHECKOUT] [--megabytes 1000] [--rounds 5]

Each round stores the table again, so that the server has neither read nor packed it.
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import psutil
from rich.table import Table

from benchmarks.figures import report
from benchmarks.server import launch
from benchmarks.turns import console
from engines.ops.dtypes import Array
from service.wire import npy
from tests.support.bodies import NPY, SAFETENSORS, encode
from tests.support.server import ROOT

WIDTH = 384
SEARCH = {"b": {"tensor": "table"}, "gemm_info": {"transpose_b": True}, "top_k": 10}


class Server:
    def __init__(self, stack: ExitStack, checkout: Path, cache: Path | None) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = {"PYTHONPATH": checkout} | ({"GEMM_CACHE_DIR": cache} if cache else {})
        url, process = stack.enter_context(launch("--data-dir", self.folder, cwd=checkout, env=env))
        self.process = psutil.Process(process.pid)
        self.http = stack.enter_context(httpx.Client(base_url=url, timeout=600, trust_env=False))

    def put(self, table: Array) -> None:
        data, step = table.reshape(-1).view(np.uint8).data, 1 << 20
        pieces = [data[start : start + step] for start in range(0, len(data), step)]
        body = iter([npy.header(table.dtype, table.shape), *pieces])
        reply = self.http.put("/v1/tensors/table", content=body, headers={"Content-Type": NPY})
        reply.raise_for_status()

    def leave_page_cache(self) -> None:
        for path in self.folder.rglob("*.segment"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def query(self, queries: Array) -> float:
        request = encode(SAFETENSORS, {"a": queries}, SEARCH | {"engine": "cpu"})
        started = time.perf_counter()
        self.http.post("/v1/gemm", **request).raise_for_status()
        return time.perf_counter() - started

    def measure(self, table: Array, queries: Array, cached: bool) -> tuple[float, float, float]:
        """The seconds of the first query, the server's CPU seconds in it, and the second query."""
        self.put(table)
        if not cached:
            self.leave_page_cache()
        time.sleep(0.5)  # The version that was replaced is unmapped meanwhile.
        before, first = sum(self.process.cpu_times()[:2]), self.query(queries)
        return first, sum(self.process.cpu_times()[:2]) - before, self.query(queries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="the root of another checkout")
    parser.add_argument("--its-cache", type=Path, help="by default, build/test-cache in it")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--queries", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    table = rng.random((options.megabytes * 10**6 // (4 * WIDTH), WIDTH), np.float32)
    queries = rng.random((options.queries, WIDTH), np.float32)
    title = f"Top 10 of {len(table):,} × {WIDTH} float32; medians of {options.rounds}"
    columns = "Page cache", "Checkout", "First, ms", "Its CPU, ms", "Second, ms", "First, ratio"
    shown = Table(*columns, title=title)
    with ExitStack() as stack:
        servers = {"this": Server(stack, ROOT, None)}
        if other := options.against:
            cache = options.its_cache or other / "build" / "test-cache"
            servers[str(other)] = Server(stack, other.resolve(), cache.resolve())
        for server in servers.values():  # This compiles.
            server.measure(table, queries, cached=True)
        for cached in (True, False):
            rounds = [
                [server.measure(table, queries, cached) for server in servers.values()]
                for _ in range(options.rounds)
            ]
            for place, name in enumerate(servers):
                times = np.median([each[place] for each in rounds], axis=0) * 1000
                ratio = statistics.median(each[place][0] / each[-1][0] for each in rounds)
                if not place:
                    where = "in the page cache" if cached else "on disk"
                    report(f"The first query on {options.megabytes:,} MB {where}, ms", times[0])
                figures = *(f"{each:.0f}" for each in times), f"{ratio:.2f}"
                shown.add_row("holds it" if cached else "dropped", name, *figures)
    console.print(shown)


if __name__ == "__main__":
    main()
