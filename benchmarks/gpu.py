"""The kernel `tiled` beside cuBLAS: `python -m benchmarks.gpu`. Needs a GPU, and torch with CUDA.

Kernel times are of the whole product in one launch, by the device's clock. Host-to-host times
start and end in pinned memory, for torch as for us. The two take turns, and medians are shown.
"""

import argparse
import statistics
from functools import partial
from typing import Any

import numpy as np
import torch
from rich.table import Table

from benchmarks.figures import report
from benchmarks.jobs import Planned, operands_of, random_operands
from benchmarks.turns import Timer, console, take_turns, timed
from engines.execution.job import Job
from engines.execution.steps import Piece
from engines.kernel import Plan
from engines.opencl.calibration import in_one_window
from engines.operands.operand import Operand
from engines.ops.configs import Gemm
from engines.ops.dtypes import Array
from engines.ops.request import Request, TensorSpec
from engines.runtime import Runtime

Shape = tuple[int, int, int]

TURN_SECONDS = 0.02
RIVAL_PLANS = 4  # The chosen plan is timed beside the next few by estimate.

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


def our_kernel(plan: Plan[Any, Any], operands: dict[str, Operand]) -> Timer:
    piece = Piece(in_one_window(plan, plan.problem.shape))

    def run() -> float:
        job = Job.of(plan.problem, [piece], operands)
        job.finish()
        return job.phases.kernel

    return run


def torch_kernel(a: torch.Tensor, b: torch.Tensor) -> Timer:
    def run() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(1_000_000)  # Cycles. The device must not wait for Python between events.
        start.record()
        torch.matmul(a, b)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return run


def compare(runtime: Runtime, shape: Shape, transpose_b: bool, rounds: int) -> dict[str, float]:
    request = request_for(shape, transpose_b, engine="opencl", kernel="tiled")
    planned, arrays = Planned(runtime, request), random_operands(request)
    plan, out = planned.chosen, planned.out
    a, b = (torch.from_numpy(arrays[name]).pin_memory() for name in "ab")
    result = torch.empty(out.shape, pin_memory=True)

    def upload() -> tuple[torch.Tensor, torch.Tensor]:
        right = b.cuda(non_blocking=True)
        return a.cuda(non_blocking=True), right.T if transpose_b else right

    def ours(plan: Plan[Any, Any]) -> Array:
        return planned.start(arrays, plan).finish()

    def theirs() -> torch.Tensor:
        return result.copy_(torch.matmul(*upload()))

    np.testing.assert_allclose(ours(plan)[::61], theirs().numpy()[::61], atol=1e-5 * shape[2])
    resident = operands_of(arrays)
    on_device = {"ours": our_kernel(plan, resident), "peer": torch_kernel(*upload())}
    kernel, cublas = take_turns(on_device, rounds, TURN_SECONDS, settle=0).values()
    ours_by_plan = {
        str(i): timed(partial(ours, x)) for i, x in enumerate(planned.plans[:RIVAL_PLANS])
    }
    from_host = {"peer": timed(theirs), **ours_by_plan}
    peer, *plans = take_turns(from_host, rounds, TURN_SECONDS, settle=0).values()
    operations = plan.problem.operations / 1e12
    return {
        "kernel TFLOP/s": operations / kernel,
        "cuBLAS TFLOP/s": operations / cublas,
        "kernel ratio": cublas / kernel,
        "host ms": plans[0] * 1e3,
        "torch ms": peer * 1e3,
        "host ratio": peer / plans[0],
        "estimate / time": plan.seconds / plans[0],
        "chosen / best": plans[0] / min(plans),
    }


def show(
    runtime: Runtime, title: str, shapes: list[Shape], transpose_b: bool, rounds: int
) -> dict[str, float]:
    rows = {
        "×".join(map(str, each)): compare(runtime, each, transpose_b, rounds) for each in shapes
    }
    columns = list(next(iter(rows.values())))
    means = {
        name: statistics.geometric_mean(row[name] for row in rows.values()) for name in columns
    }
    table = Table("M×N×K", *columns, title=title, box=None)
    for name, row in {**rows, "geometric mean": means}.items():
        table.add_row(name, *(f"{value:.2f}" for value in row.values()))
    console.print(table)
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each rival")
    parser.add_argument("--transpose-b", action="store_true", help="B is [N, K], as in PyTorch")
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = False
    runtime = Runtime.open()
    console.print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float32, TF32 off")
    means = show(runtime, "Large", SHAPES, options.transpose_b, options.rounds)
    show(runtime, "Small and skinny", SMALL_SHAPES, options.transpose_b, options.rounds)
    report("Large, kernel speed over cuBLAS's", means["kernel ratio"], 0.8)
    report("Large, the chosen plan's time over the best", means["chosen / best"], 1.1, at_most=True)
    for size in (16, 4096):
        plan = Planned(runtime, request_for((size,) * 3)).chosen
        console.print(f"auto sends {size}³ to {plan.kernel.engine.name} ({plan.kernel.name})")
    runtime.close()


if __name__ == "__main__":
    main()
