"""The CPU engine beside its peers: `python -m benchmarks.cpu [SECTION …]`.

Ours is the `compute` timing: host operands to host result, with B packed on the way. "served" reads
it from a real server's replies, whose caches and threads are cold from moving the bytes.
"""

import argparse
import re
import sys
from functools import partial
from statistics import geometric_mean

import httpx
import numpy as np
import safetensors.numpy
from rich.table import Table

from benchmarks.figures import report
from benchmarks.jobs import Planned
from benchmarks.peak import peak_timer
from benchmarks.peers import give_numpy_its_best, installed_peers, numpy_product
from benchmarks.server import serve
from benchmarks.turns import Timer, console, take_turns, timed
from engines.calibration.timing import random_array
from engines.cpu.arithmetic import HAS_BFLOAT16, HAS_VNNI
from engines.cpu.engine import CpuEngine
from engines.operands.tensors import Tensors
from engines.ops.configs import Config, Gemm, GemmInfo, GemmLowp, Mul
from engines.ops.dtypes import Array
from engines.ops.request import Request, TensorSpec
from engines.runtime import Runtime, default_cache_dir

SQUARES = [(size, size, size) for size in (256, 512, 1024, 2048)]
ALEXNET = [
    (3025, 96, 364), (729, 128, 1201), (169, 384, 2305), (169, 192, 1729), (169, 128, 1729),
    (1, 4096, 9216), (1, 4096, 4096), (1, 1000, 4096),
]  # fmt: skip
GOOGLENET = [
    (12544, 64, 147), (3136, 192, 576), (784, 128, 864), (784, 32, 192), (196, 256, 1152),
    (196, 64, 512), (49, 384, 1728), (1, 1008, 1024),
]  # fmt: skip


def operands(m: int, n: int, k: int, a: str = "float32", b: str = "") -> dict[str, Array]:
    specs = {"a": TensorSpec(a, (m, k)), "b": TensorSpec(b or a, (k, n))}
    return {name: random_array(spec) for name, spec in specs.items()}


def ours(runtime: Runtime, config: Config, arrays: Tensors, threads: int = 0) -> Timer:
    planned = Planned(runtime, Request.of(config, arrays))
    plan = next(plan for plan in planned.plans if threads in (0, plan.threads))

    def timer() -> float:
        job = planned.start(arrays, plan)
        job.finish()
        return job.seconds

    return timer


def served(client: httpx.Client, url: str, arrays: dict[str, Array]) -> Timer:
    body = memoryview(safetensors.numpy.save(arrays, {"request": '{"engine": "cpu"}'}))
    headers = {"content-type": "application/x-safetensors", "content-length": str(len(body))}

    def timer() -> float:
        slices = (body[start : start + 2**20] for start in range(0, len(body), 2**20))
        reply = client.post(f"{url}/v1/gemm", content=slices, headers=headers, timeout=60)
        reply.raise_for_status()
        return float(re.findall(r"compute;dur=([\d.]+)", reply.headers["server-timing"])[0]) / 1000

    return timer


def float32(runtime: Runtime, engine: CpuEngine) -> None:
    peers = installed_peers()
    names = ["ours", *peers, "ours served", "NumPy served"]
    table = Table("M×N×K", "kernel", *names, "of peak", title="float32 with inline B, GFLOP/s")
    results = {}
    numpy_server = sys.executable, "-m", "benchmarks.numpy_server"
    with serve() as url, serve(command=numpy_server) as numpy_url, httpx.Client() as client:
        for shape in SQUARES + ALEXNET + GOOGLENET:
            arrays = operands(*shape)
            plan = Planned(runtime, Request.of(Gemm(), arrays)).plans[0]
            timers = {
                "ours": ours(runtime, Gemm(), arrays),
                "ours served": served(client, url, arrays),
            }
            timers["NumPy served"] = served(client, numpy_url, arrays)
            timers |= {
                n: peer(*arrays.values(), engine.thread_pool.size) for n, peer in peers.items()
            }
            timers["peak"] = peak_timer(engine, plan.problem.operations)
            results[shape] = seconds = take_turns(timers, turn=0.05)
            table.add_row(
                "×".join(map(str, shape)),
                f"{plan.kernel.name} ×{plan.threads}",
                *(f"{plan.problem.operations / seconds[name] / 1e9:.1f}" for name in names),
                f"{seconds['peak'] / seconds['ours']:.0%}",
            )
    console.print(table)

    def speedup(name: str, over: str) -> float:
        return geometric_mean(seconds[over] / seconds[name] for seconds in results.values())

    pairs = [
        *(("ours", peer) for peer in peers),
        *(("ours served", x) for x in ("NumPy served", "NumPy")),
    ]
    for name, peer in pairs:
        report(f"float32, {name} over {peer}", speedup(name, peer), 1.0)
    largest = results[SQUARES[-1]]
    for name in ("ours", "ours served"):
        report(f"float32, {name} at 2048³, share of the peak", largest["peak"] / largest[name], 0.8)
    console.print(f"Peak: {2 * 2048**3 / largest['peak'] / 1e9:.0f} GFLOP/s")


def squares(runtime: Runtime, engine: CpuEngine) -> None:
    for dtype in ("float32", "float64"):
        peers = installed_peers() if dtype == "float32" else {"NumPy": numpy_product}
        table = Table("side", "ours", *peers, "peak", title=f"{dtype} with inline B, GFLOP/s")
        shares, ratios = [], []
        for side in (1024, 2048, 4096):
            arrays, operations = operands(side, side, side, dtype), 2 * side**3
            timers = {"ours": ours(runtime, Gemm(), arrays)}
            timers |= {
                n: peer(*arrays.values(), engine.thread_pool.size) for n, peer in peers.items()
            }
            timers["peak"] = peak_timer(engine, operations, dtype)
            own, *others, peak = seconds = take_turns(timers).values()
            table.add_row(str(side), *(f"{operations / each / 1e9:.0f}" for each in seconds))
            shares.append(peak / own)
            ratios.append(min(others) / own)
        console.print(table)
        if dtype == "float32":
            report("Squares from 1024 to 4096, share of the peak", geometric_mean(shares), 0.9)
            report("4096³ over the fastest peer", ratios[-1], 0.95)
        else:
            report("Those squares in float64, over NumPy", geometric_mean(ratios), 1.0)


def dtypes(runtime: Runtime, engine: CpuEngine) -> None:
    size = (2048, 2048, 2048)
    names = ("float32", "float64", "float16", "bfloat16")
    timers = {name: ours(runtime, Gemm(), operands(*size, name)) for name in names}
    for a, b in (("uint8", "int8"), ("uint8", "uint8")):
        timers[f"{a} × {b}"] = ours(runtime, GemmLowp(), operands(*size, a, b))
    rounding = Gemm(gemm_info=GemmInfo(fast_math=True))
    timers["float32, fast_math"] = ours(runtime, rounding, operands(*size))
    seconds = take_turns(timers, turn=0.25)
    table = Table("dtype", "G op/s", "× float32", title="2048³ with inline B")
    for name, each in seconds.items():
        table.add_row(name, f"{2 * 2048**3 / each / 1e9:.0f}", f"{seconds['float32'] / each:.2f}")
    console.print(table)
    # Without their instructions, these types have no target.
    for name, target in (("uint8 × int8", HAS_VNNI and 3.3), ("bfloat16", HAS_BFLOAT16 and 1.7)):
        report(f"2048³ in {name}, over float32", seconds["float32"] / seconds[name], target or None)


def mul(runtime: Runtime, engine: CpuEngine) -> None:
    names = ("ours", "one thread", "NumPy")
    table = Table("elements", "threads", *names, title="float32 mul, µs")
    over_numpy, over_one = [], []
    for power in range(16, 27):
        arrays = {name: random_array(TensorSpec("float32", (1 << power,))) for name in "ab"}
        plan = Planned(runtime, Request.of(Mul(), arrays)).plans[0]
        timers = [
            ours(runtime, Mul(), arrays),
            ours(runtime, Mul(), arrays, threads=1),
            timed(partial(np.multiply, *arrays.values())),
        ]
        seconds = take_turns(dict(zip(names, timers, strict=True)), settle=0.01)
        over_numpy.append(seconds["NumPy"] / seconds["ours"])
        over_one += [seconds["one thread"] / seconds["ours"]] * (plan.threads > 1)
        table.add_row(f"2^{power}", str(plan.threads), *(f"{seconds[n] * 1e6:.1f}" for n in names))
    console.print(table)
    report("`mul` of 64K to 64M elements over NumPy, at the worst size", min(over_numpy), 1.0)
    report("Its threads over one, at the worst size that has them", min(over_one, default=1), 1.0)


def main() -> None:
    sections = {each.__name__: each for each in (float32, squares, dtypes, mul)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections), metavar="|".join(sections))
    chosen = parser.parse_args().sections
    engine = CpuEngine(default_cache_dir())
    console.print(f"{engine.device}; {give_numpy_its_best(engine.thread_pool.size)}")
    for name in chosen:
        sections[name](Runtime([engine]), engine)


if __name__ == "__main__":
    main()
