"""A few rows against stored weights, on the GPU: `python -m benchmarks.few_rows`. Needs torch.

Times are the device's, for launches back to back, with the kernel that the planner takes. Every
matrix is several times the size of the device's L2, quantized too.
"""

from statistics import geometric_mean

import torch
from rich.table import Table

from benchmarks.tensor_cores import our_stream, to_torch, torch_stream
from benchmarks.turns import console, take_turns
from engines.binding import bind
from engines.job import Job
from engines.opencl.engine import open_engines
from engines.ops.configs import Gemm
from engines.ops.quantized import FORMATS
from engines.ops.request import Request, TensorSpec
from engines.planner.probe import random_array
from engines.runtime import Runtime, default_cache_dir
from engines.shelf import Segment
from engines.tensors import Stored

SIZES = [(28672, 8192), (8192, 28672)]  # N and K, of Llama 70B's feed-forward block.
ROWS = (1, 4, 16, 256)


def compare(runtime: Runtime, m: int, b: Stored, theirs: torch.Tensor) -> tuple[str, float, float]:
    """The kernel, its share of the memory's bandwidth, and its speed over torch's float32."""
    tensors = {"a": random_array(TensorSpec("float32", (m, b.shape[0]))), "b": b}
    verdict = runtime.judge(Request.of(Gemm(), tensors))
    ((plan, operands, _),) = bind(verdict, tensors, runtime.shelf)
    Job.of(plan, operands, verdict.out).finish()
    peer = torch_stream(to_torch(tensors["a"]).cuda(), theirs.T)
    seconds = take_turns({"ours": our_stream(plan, operands), "peer": peer}, 3, 0, settle=0)
    bandwidth = plan.kernel.engine.describe_rates()["memory_bytes_per_second"]
    share = plan.problem.b.nbytes / seconds["ours"] / bandwidth
    return plan.kernel.name, share, seconds["peer"] / seconds["ours"]


def main() -> None:
    runtime = Runtime(open_engines(default_cache_dir())[:1])
    table = Table("B", "M", "kernel", "of bandwidth", "over torch's float32", box=None)
    matrices = [random_array(TensorSpec("float32", (k, n))) for n, k in SIZES]
    peers = [to_torch(each).cuda() for each in matrices]
    for name in ("float32", "float16", "bfloat16", *FORMATS):
        quantize = name if name in FORMATS else None
        segments = [Segment(x if quantize else x.astype(name, copy=False)) for x in matrices]
        weights = [Stored(each.rows.shape, (each,), quantize) for each in segments]
        for m in ROWS:
            rows = [compare(runtime, m, *each) for each in zip(weights, peers, strict=True)]
            kernels, shares, ratios = zip(*rows, strict=True)
            table.add_row(
                name, str(m), ", ".join(dict.fromkeys(kernels)),
                f"{geometric_mean(shares):.0%}", f"{geometric_mean(ratios):.2f}",
            )  # fmt: skip
    console.print(table)


if __name__ == "__main__":
    main()
