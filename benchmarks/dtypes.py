"""Integer and complex products, and a large CSV file, over HTTP beside NumPy in process.

python -m benchmarks.dtypes [--size 1024] [--megabytes 100]
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gemm_client import Client

from benchmarks.figures import report
from benchmarks.server import serve
from benchmarks.turns import take_turns, timed

rng = np.random.default_rng(0)


def products(client: Client, size: int) -> None:
    """Values under 2²⁰ sum exactly in float64. Only int64's time depends on the values."""
    for dtype, bits, target in (
        ("int64", 20, 50), ("int64", 63, 10), ("int32", 31, 50), ("complex128", 20, 1)
    ):  # fmt: skip
        a, b = rng.integers(-(2**bits), 2**bits, (2, size, size)).astype(dtype)
        a, b = (a + 1j * b, b - 1j * a) if dtype == "complex128" else (a, b)
        ours = timed(partial(client.matmul, a, b))
        timers = {"ours": ours, "NumPy": timed(partial(np.matmul, a, b))}
        if dtype == "complex128":
            seconds = take_turns(timers, 5)
        else:  # NumPy takes seconds.
            seconds = take_turns({"ours": ours}, 5) | {"NumPy": timers["NumPy"]()}
        name = f"{dtype} under 2^{bits}" if dtype == "int64" else dtype
        report(f"{size}³ in {name}, over NumPy", seconds["NumPy"] / seconds["ours"], target)


def table(client: Client, megabytes: int) -> None:
    with TemporaryDirectory() as folder:
        path, rows = Path(folder, "table.csv"), rng.standard_normal((1000, 100))
        np.savetxt(path, rows, "%.6f", ",")
        path.write_bytes((text := path.read_bytes()) * (megabytes * 10**6 // len(text)))
        timers = {
            "ours": timed(partial(client.put, "table", path)),
            "NumPy": timed(partial(np.loadtxt, path, delimiter=",")),
        }
        seconds = take_turns(timers, 2)
    ratio = seconds["ours"] / seconds["NumPy"]
    report(f"Storing a CSV file of {megabytes} MB, over `loadtxt`'s time", ratio, 1.5, at_most=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--megabytes", type=int, default=100)
    options = parser.parse_args()
    with serve() as url, Client(url) as client:
        products(client, options.size)
        table(client, options.megabytes)


if __name__ == "__main__":
    main()
