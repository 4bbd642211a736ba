"""A few rows against stored weights, on the GPU: `python -m benchmarks.few_rows`. Needs torch.

Times are the device's, for launches back to back, with the kernel that the planner takes. Copies of
the weights take turns, so that none is found in the device's L2.
"""

import argparse
from functools import partial
from statistics import geometric_mean

import numpy as np
import torch
from rich.table import Table

from benchmarks.jobs import Planned, operands_of
from benchmarks.tensor_cores import our_stream, to_torch, torch_stream
from benchmarks.turns import console, take_turns
from engines.calibration.timing import random_array
from engines.execution.slots import slots_for
from engines.opencl.engine import open_engines
from engines.operands.operand import Operand
from engines.operands.shelf import Segment
from engines.operands.tensors import Stored
from engines.ops.configs import BlockScaledGemm
from engines.ops.dtypes import Array
from engines.ops.quantized import FORMATS
from engines.ops.request import Request, TensorSpec
from engines.runtime import Runtime, default_cache_dir

# N and K, of the feed-forward blocks of Llama 70B and 13B.
SIZES = [(28672, 8192), (8192, 28672), (13824, 5120), (5120, 13824)]
WIDE, NARROW = ("float32", "float16", "bfloat16"), (*FORMATS, "float8_e4m3fn")
ROWS = {"float32": (1, 4, 16, 256), "bfloat16": (1, 4, 16, 32, 64, 256)}  # By the dtype of A.
BLOCK = 128, 128  # Of fp8's scales.
PAST_L2_BYTES = 150 << 20


def weights_of(matrix: Array, name: str) -> dict[str, Stored]:
    if name in FORMATS:
        return {"b": Stored(matrix.shape, (Segment(matrix),), name)}  # type: ignore[arg-type]
    arrays = {"b": random_array(TensorSpec(name, matrix.shape))}
    if name in NARROW:
        arrays["b_scale"] = np.ones(-(-np.array(matrix.shape) // BLOCK), np.float32)
    return {key: Stored(x.shape, (Segment(x),)) for key, x in arrays.items()}


def compare(
    runtime: Runtime, kernel: str | None, rows: Array, weights: dict[str, Stored],
    theirs: torch.Tensor,
) -> tuple[str, float, float, float, float]:  # fmt: skip
    """The kernel, its seconds, its share of the bandwidth, and its speed over both peers."""
    fields = {"kernel": kernel, "b_block": BLOCK if "b_scale" in weights else None}
    request = Request.of(BlockScaledGemm.model_validate(fields), {"a": rows, **weights})
    planned = Planned(runtime, request)
    plan, (step,) = planned.chosen, planned.executable.steps
    b = slots_for(step, 0, runtime.shelf)["b"](dict(weights.items())).host
    operands = operands_of({"a": rows.astype(plan.problem.a.dtype)})
    copies = [operands | {"b": Operand(b)} for _ in range(-(-PAST_L2_BYTES // b.nbytes))]
    a = to_torch(rows).cuda()
    timers = {
        "ours": our_stream(plan, copies),
        "float32": torch_stream(partial(torch.matmul, a.float(), theirs)),
        "bfloat16": torch_stream(partial(torch.matmul, a.bfloat16(), theirs.bfloat16())),
    }
    ours, wide, narrow = take_turns(timers, 3, 0, settle=0).values()
    bandwidth = plan.kernel.engine.describe_rates()["memory_bytes_per_second"]
    return plan.kernel.name, ours, b.nbytes / ours / bandwidth, wide / ours, narrow / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs=2, type=int, action="append", metavar=("N", "K"))
    parser.add_argument("--weights", nargs="+", choices=WIDE + NARROW, default=WIDE + NARROW)
    parser.add_argument("--kernel", help="in place of the planner's choice")
    options = parser.parse_args()
    runtime = Runtime(open_engines(default_cache_dir())[:1])
    figures = "µs", "of bandwidth", "over torch's float32", "bfloat16"
    table = Table("B", "A", "M", "kernel", *figures, box=None)
    matrices = [random_array(TensorSpec("float32", (k, n))) for n, k in options.size or SIZES]
    peers = [to_torch(each).cuda() for each in matrices]
    for name in options.weights:
        weights = [weights_of(each, name) for each in matrices]
        for dtype in ROWS if name in NARROW else ["float32"]:
            for m in ROWS[dtype]:
                rows = [random_array(TensorSpec(dtype, (m, len(each)))) for each in matrices]
                cases = zip(rows, weights, peers, strict=True)
                found = [compare(runtime, options.kernel, *each) for each in cases]
                kernels, seconds, shares, *ratios = zip(*found, strict=True)
                table.add_row(
                    name, dtype, str(m), ", ".join(dict.fromkeys(kernels)),
                    " ".join(f"{each * 1e6:.0f}" for each in seconds),
                    f"{geometric_mean(shares):.0%}", *(f"{geometric_mean(x):.2f}" for x in ratios),
                )  # fmt: skip
    console.print(table)


if __name__ == "__main__":
    main()
