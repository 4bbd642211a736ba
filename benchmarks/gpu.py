"""The OpenCL engine beside cuBLAS: `python -m benchmarks.gpu`. Needs a GPU, and torch with CUDA.

Kernel times are of the whole product in one launch, by the device's clock. Host-to-host times
start and end in pinned memory, for torch as for us. The two take turns, and medians are shown.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from engines.job import Job
from engines.kernel import Operand, Plan
from engines.opencl.calibration import in_one_window
from engines.ops.configs import Gemm
from engines.ops.dtypes import Array
from engines.ops.request import Request, TensorSpec
from engines.planner.probe import random_operands
from engines.runtime import Runtime

Shape = tuple[int, int, int]

SHAPES: list[Shape] = [
    *((size,) * 3 for size in (2048, 4096, 8192)),
    (512, 4096, 4096), (2048, 3072, 768), (8192, 768, 3072),
    (4096, 14336, 4096), (2048, 4096, 14336),
    (3000, 3000, 3000), (4097, 4095, 4099), (5124, 9124, 2560),
]  # fmt: skip
SMALL_SHAPES: list[Shape] = [
    (256, 256, 256), (512, 512, 512), (1024, 1024, 1024), (8, 4096, 4096), (12544, 64, 147),
]  # fmt: skip


def request_for(shape: Shape, transpose_b: bool = False, **fields: Any) -> Request:
    m, n, k = shape
    specs = {"a": (m, k), "b": (n, k) if transpose_b else (k, n)}
    config = Gemm(gemm_info={"transpose_b": transpose_b}, **fields)
    return Request.of(config, {name: TensorSpec("float32", each) for name, each in specs.items()})


def take_turns(repeat: int, *rivals: Callable[[], float]) -> list[float]:
    """Each rival's median seconds. A turn is three runs, of which the first only warms up."""
    rounds = [[min([rival() for _ in range(3)][1:]) for rival in rivals] for _ in range(repeat)]
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def our_kernel(
    plan: Plan[Any, Any], operands: dict[str, Operand], out: TensorSpec
) -> Callable[[], float]:
    plan = in_one_window(plan)

    def run() -> float:
        job = Job(plan, operands, out)
        job.finish()
        return job.phases.kernel

    return run


def torch_kernel(a: torch.Tensor, b: torch.Tensor) -> Callable[[], float]:
    def run() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.matmul(a, b)  # Keeps the device busy while the timed launch is enqueued.
        start.record()
        torch.matmul(a, b)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return run


def wall_clock(work: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return run


def compare(runtime: Runtime, shape: Shape, transpose_b: bool, repeat: int) -> dict[str, float]:
    request = request_for(shape, transpose_b, engine="opencl")
    verdict, arrays = runtime.judge(request), random_operands(request)
    plan, out = verdict.accepted()
    a, b = (torch.from_numpy(arrays[name]).pin_memory() for name in "ab")
    result = torch.empty(out.shape, pin_memory=True)

    def upload() -> tuple[torch.Tensor, torch.Tensor]:
        right = b.cuda(non_blocking=True)
        return a.cuda(non_blocking=True), right.T if transpose_b else right

    def ours(plan: Plan[Any, Any]) -> Array:
        return runtime.start(replace(verdict, plans=(plan,)), arrays).finish()

    def theirs() -> torch.Tensor:
        return result.copy_(torch.matmul(*upload()))

    np.testing.assert_allclose(ours(plan)[::61], theirs().numpy()[::61], atol=1e-5 * shape[2])
    resident = {name: Operand(x) for name, x in verdict.bind(arrays).items()}
    kernel, cublas = take_turns(repeat, our_kernel(plan, resident, out), torch_kernel(*upload()))
    runs = [wall_clock(lambda each=each: ours(each)) for each in verdict.plans[:4]]
    peer, *plans = take_turns(repeat, wall_clock(theirs), *runs)
    operations = plan.problem.operations / 1e12
    return {
        "kernel TFLOP/s": operations / kernel,
        "cuBLAS TFLOP/s": operations / cublas,
        "kernel ratio": cublas / kernel,
        "host to host ms": plans[0] * 1e3,
        "torch ms": peer * 1e3,
        "host ratio": peer / plans[0],
        "estimate / time": plan.seconds / plans[0],
        "chosen / best": plans[0] / min(plans),
    }


def show(
    runtime: Runtime, title: str, shapes: list[Shape], transpose_b: bool, repeat: int
) -> Table:
    rows = {
        "×".join(map(str, each)): compare(runtime, each, transpose_b, repeat) for each in shapes
    }
    columns = list(next(iter(rows.values())))
    means = {
        name: statistics.geometric_mean(row[name] for row in rows.values()) for name in columns
    }
    table = Table("M×N×K", *columns, title=title, box=None)
    for name, row in {**rows, "geometric mean": means}.items():
        table.add_row(name, *(f"{value:.2f}" for value in row.values()))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3, help="turns for each rival")
    parser.add_argument("--transpose-b", action="store_true", help="B is [N, K], as in PyTorch")
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = False
    runtime, console = Runtime.open(), Console(width=150)
    console.print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float32, TF32 off")
    for title, shapes in (("Large", SHAPES), ("Small and skinny", SMALL_SHAPES)):
        console.print(show(runtime, title, shapes, options.transpose_b, options.repeat))
    for size in (16, 4096):
        plan, _ = runtime.judge(request_for((size,) * 3)).accepted()
        console.print(f"auto sends {size}³ to {plan.kernel.engine.name} ({plan.kernel.name})")
    runtime.close()


if __name__ == "__main__":
    main()
