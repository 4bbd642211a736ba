"""Round trips of a float32 product, against Triton serving NumPy's matmul through PyTriton.

Each server has two threads for arithmetic, and is called by its own client, arrays in to array
out. Ours is also called by Triton's HTTP client.
PyTriton needs other versions of our dependencies, so the first run makes it a venv.
"""

import argparse
import os
import subprocess
import sysconfig
import venv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from gemm_client import Client
from rich.table import Table

from benchmarks.figures import report
from benchmarks.server import serve
from benchmarks.triton_task import checked_round_trip
from benchmarks.turns import console, take_turns
from tests.support.server import ROOT, free_port

THREADS = "2"
# How many times faster we mean to be, by size: with our own client, and with Triton's.
TARGETS = {64: (4, 2), 1024: (2, 1.5)}
TURN_SECONDS = 0.5
OURS, OURS_V2 = "gemm-service", "gemm-service, /v2"
PACKAGES = ("nvidia-pytriton==0.7.0", "threadpoolctl")


def prepare(folder: Path) -> None:
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    subprocess.run([folder / "bin" / "pip", "install", "--quiet", *PACKAGES], check=True)


@contextmanager
def peer(folder: Path, *arguments: str) -> Iterator[subprocess.Popen[str]]:
    # Left set, these two can halve NumPy's speed.
    env = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    env |= {"OPENBLAS_NUM_THREADS": THREADS, "PATH": f"{folder / 'bin'}:{env['PATH']}"}
    # Triton embeds whichever libpython it finds first, and that must be the venv's own.
    env["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
    command = [str(folder / "bin" / "python"), "-m", "benchmarks.triton_peer", *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, env=env, stdin=pipe, stdout=pipe, text=True) as child:
        try:
            yield child
        finally:
            child.terminate()
            child.communicate()  # Triton logs as it stops.


@contextmanager
def triton(folder: Path, url: str) -> Iterator[Callable[[str, int], float]]:
    def round_trip(protocol: str, size: int) -> float:
        assert caller.stdin
        assert caller.stdout
        print(protocol, size, file=caller.stdin, flush=True)
        return float(caller.stdout.readline())

    ports = str(free_port()), str(free_port())
    with peer(folder, "serve", *ports) as server:
        ready = next((line for line in server.stdout or () if line.startswith("ready")), None)
        if ready is None:
            raise SystemExit("Triton did not start")
        print("Triton is", ready)
        with peer(folder, "call", *ports, url.rpartition(":")[2]) as caller:
            yield round_trip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--venv", type=Path, default=ROOT / "build" / "triton-venv")
    arguments = parser.parse_args()
    folder = arguments.venv.resolve()
    prepare(folder)

    times = {}
    with serve(threads=int(THREADS)) as url, Client(url) as client, triton(folder, url) as theirs:
        for size in TARGETS:
            ours = partial(checked_round_trip, partial(client.gemm, engine="cpu"), size)
            timers = {f"Triton, {each}": partial(theirs, each, size) for each in ("HTTP", "gRPC")}
            timers = {OURS: ours, OURS_V2: partial(theirs, "ours", size), **timers}
            times[size] = take_turns(timers, arguments.rounds, TURN_SECONDS)

    table = Table("float32, ms", *times[64], box=None)
    for size, seconds in times.items():
        table.add_row(f"{size}³", *(f"{each * 1e3:.2f}" for each in seconds.values()))
    console.print(table)
    for size, seconds in times.items():
        own, same_client, (target, same_target) = (
            seconds.pop(OURS),
            seconds.pop(OURS_V2),
            TARGETS[size],
        )
        speedup = min(seconds.values()) / own
        report(f"Times faster than Triton's better protocol at {size}³", speedup, target)
        report(
            f"At {size}³ with Triton's HTTP client for both",
            seconds["Triton, HTTP"] / same_client,
            same_target,
        )


if __name__ == "__main__":
    main()
