"""A few rows against stored weights, on the GPU: `python -m benchmarks.few_rows`. Needs torch.

Times are the device's, for launches back to back, with the kernel that the planner takes. Copies of
the weights take turns, so that none is found in the device's L2.
"""

import argparse
from functools import partial
from itertools import zip_longest
from statistics import geometric_mean

import numpy as np
import torch

from benchmarks.figures import report
from benchmarks.jobs import Planned, operands_of
from benchmarks.tensor_cores import our_stream, to_torch, torch_stream
from benchmarks.turns import Timer, console, take_turns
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

# N and K, of layers of Llama 8B, 13B and 70B. In bfloat16 each is twice the size of L2 or more.
SIZES = [(14336, 4096), (4096, 14336), (13824, 5120), (8192, 8192)]
WIDE, NARROW = ("float32", "bfloat16"), ("int8", "float8_e4m3fn", "int4")
ROWS = 1, 4, 16, 64, 256
TARGETS = {
    "int4": (2.5, 2.5, 2.5, 1.5),
    "int8": (1.6,) * 3,
    "float8_e4m3fn": (1.6,) * 3,
}  # By ROWS.
INT4_GROUP = 32
BLOCK = 128, 128  # Of fp8's scales.
PAST_L2_BYTES = 150 << 20


def weights_of(matrix: Array, name: str) -> dict[str, Stored]:
    if name in FORMATS:
        return {"b": Stored(matrix.shape, (Segment(matrix),), name)}  # type: ignore[arg-type]
    arrays = {"b": random_array(TensorSpec(name, matrix.shape))}
    if name in NARROW:
        arrays["b_scale"] = np.ones(-(-np.array(matrix.shape) // BLOCK), np.float32)
    return {key: Stored(x.shape, (Segment(x),)) for key, x in arrays.items()}


def torchs_int4(a: torch.Tensor, n: int) -> Timer:
    k, count = a.shape[1], -(-PAST_L2_BYTES * 2 // (n * a.shape[1]))
    nibbles = torch.randint(0, 256, (count, n, k // 2), dtype=torch.uint8, device="cuda")
    packed = [torch._convert_weight_to_int4pack(each, 8) for each in nibbles]
    scales = torch.rand(count, k // INT4_GROUP, n, 2, dtype=a.dtype, device="cuda")
    pairs = [*zip(packed, scales, strict=True)]
    timer = torch_stream(lambda: [torch._weight_int4pack_mm(a, x, INT4_GROUP, y) for x, y in pairs])
    return lambda: timer() / count


def compare(
    runtime: Runtime, kernel: str | None, name: str, m: int, weights: dict[str, Stored]
) -> dict[str, float]:
    """Its speed over each peer's. A is float32 beside float32 weights, and else bfloat16."""
    k, n = weights["b"].shape
    rows = random_array(TensorSpec(name if name in WIDE else "bfloat16", (m, k)))
    fields = {"kernel": kernel, "b_block": BLOCK if "b_scale" in weights else None}
    request = Request.of(BlockScaledGemm.model_validate(fields), {"a": rows, **weights})
    planned = Planned(runtime, request)
    plan, (step,) = planned.chosen, planned.executable.steps
    b = slots_for(step, 0, runtime.shelf)["b"](dict(weights.items())).host
    operands = operands_of({"a": rows.astype(plan.problem.a.dtype)})
    copies = [operands | {"b": Operand(b)} for _ in range(-(-PAST_L2_BYTES // b.nbytes))]
    a = to_torch(rows).cuda()
    theirs = torch.randn(n, k, dtype=a.dtype, device="cuda").T
    timers = {"ours": our_stream(plan, copies)}
    timers[f"cuBLAS's {rows.dtype}"] = torch_stream(partial(torch.matmul, a, theirs))
    if name == "int4":
        timers["torch's int4"] = torchs_int4(a, n)
    ours = (seconds := take_turns(timers, 3, 0, settle=0)).pop("ours")
    rate = b.nbytes / ours / 1e12
    console.print(f"  {m}×{n}×{k}: {plan.kernel.name}, {ours * 1e6:.1f} µs, {rate:.2f} TB/s")
    return {peer: each / ours for peer, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs=2, type=int, action="append", metavar=("N", "K"))
    parser.add_argument("--weights", nargs="+", choices=WIDE + NARROW, default=WIDE + NARROW)
    parser.add_argument("--kernel", help="in place of the planner's choice")
    options = parser.parse_args()
    runtime = Runtime(open_engines(default_cache_dir())[:1])
    matrices = [random_array(TensorSpec("float32", (k, n))) for n, k in options.size or SIZES]
    for name in options.weights:
        weights = [weights_of(each, name) for each in matrices]
        for m, target in zip_longest(ROWS, TARGETS.get(name, ())):
            found = [compare(runtime, options.kernel, name, m, each) for each in weights]
            for peer, wanted in zip(found[0], (target, target and 1), strict=False):
                ratio = geometric_mean(each[peer] for each in found)
                report(f"{name}, M = {m}, over {peer}", ratio, wanted)


if __name__ == "__main__":
    main()
