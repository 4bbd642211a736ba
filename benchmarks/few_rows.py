"""A few rows against stored weights, on the GPU: `python -m benchmarks.few_rows`. Needs torch.

Times are the device's, for launches back to back, with the kernel that the planner takes. Copies of
the weights take turns, so that none is found in the device's L2.
"""

import argparse
from functools import partial
from itertools import product, zip_longest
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
FLOAT8 = "float8_e4m3fn"
WIDE, NARROW = ("float32", "bfloat16"), ("int8", FLOAT8, "int4")
ROWS, FLOAT8_ROWS = (1, 4, 16, 64, 256), (16, 256, 4096)
TARGETS = {"int4": (2.5, 2.5, 2.5, 1.5), "int8": (1.6,) * 3, FLOAT8: (1.6,) * 3}  # By ROWS.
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


def rotating(
    runtime: Runtime, config: BlockScaledGemm, rows: dict[str, Array], weights: dict[str, Stored]
) -> tuple[str, Timer]:
    """The kernel that the planner takes, on copies of the weights in turn."""
    given = {**rows, **weights}
    planned = Planned(runtime, Request.of(config, given))
    plan, (step,) = planned.chosen, planned.executable.steps
    slots = slots_for(step, runtime.shelf)
    arrays = {name: slots[name](dict(given.items())).host for name in plan.problem.inputs}
    operands, b = operands_of(arrays), arrays["b"]
    copies = [operands | {"b": Operand(b)} for _ in range(-(-PAST_L2_BYTES // b.nbytes))]
    return plan.kernel.name, our_stream(plan, copies)


def race(title: str, ours: tuple[str, Timer], peers: dict[str, Timer]) -> dict[str, float]:
    """Our speed over each peer's."""
    own = (seconds := take_turns({"ours": ours[1], **peers}, 3, 0, settle=0)).pop("ours")
    console.print(f"  {title}: {ours[0]}, {own * 1e6:.1f} µs")
    return {peer: each / own for peer, each in seconds.items()}


def compare(
    runtime: Runtime, kernel: str | None, name: str, m: int, weights: dict[str, Stored]
) -> dict[str, float]:
    """A is float32 beside float32 weights, and else bfloat16."""
    k, n = weights["b"].shape
    rows = random_array(TensorSpec(name if name in WIDE else "bfloat16", (m, k)))
    fields = {"kernel": kernel, "b_block": BLOCK if "b_scale" in weights else None}
    ours = rotating(runtime, BlockScaledGemm.model_validate(fields), {"a": rows}, weights)
    a = to_torch(rows).cuda()
    theirs = torch.randn(n, k, dtype=a.dtype, device="cuda").T
    peers = {f"cuBLAS's {rows.dtype}": torch_stream(partial(torch.matmul, a, theirs))}
    if name == "int4":
        peers["torch's int4"] = torchs_int4(a, n)
    return race(f"{m}×{n}×{k}", ours, peers)


def compare_in_float8(
    runtime: Runtime, m: int, weights: dict[str, Stored], in_blocks: bool
) -> float:
    """Over `_scaled_mm` with one scale for each operand, which is its quickest accurate way."""
    (k, n), b = weights["b"].shape, weights["b"].segments[0].rows
    a = random_array(TensorSpec(FLOAT8, (m, k)))
    a_scale = np.ones((m, -(-k // BLOCK[0]) if in_blocks else 1), np.float32)
    blocks = {"a_block": (1, BLOCK[0]) if in_blocks else None, "b_block": BLOCK}
    config = BlockScaledGemm.model_validate(blocks | {"out": {"dtype": "bfloat16"}})
    ours = rotating(runtime, config, {"a": a, "a_scale": a_scale}, weights)
    left, right = to_torch(a).cuda(), to_torch(b).cuda().T.contiguous().T
    one = torch.ones((), device="cuda")
    theirs = torch_stream(lambda: torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16))
    return race(f"{m}×{n}×{k}", ours, {"torch": theirs})["torch"]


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
        for m, in_blocks in product(FLOAT8_ROWS if name == FLOAT8 else (), (False, True)):
            ratio = geometric_mean(compare_in_float8(runtime, m, x, in_blocks) for x in weights)
            scales, target = ("1 × 128", None) if in_blocks else ("row", 0.95)
            report(f"fp8 by fp8, A scaled by {scales}, M = {m:,}, over `_scaled_mm`", ratio, target)


if __name__ == "__main__":
    main()
