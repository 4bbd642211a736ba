"""Small jobs on the GPU, from host to host: `python -m benchmarks.gpu_latency`. Needs torch.

B is on the device. A and the result are in pinned memory for torch, and for us from 64 KiB.
"""

from dataclasses import replace
from statistics import geometric_mean

import torch
from rich.table import Table

from benchmarks.cpu import operands
from benchmarks.tensor_cores import to_torch
from benchmarks.turns import console, take_turns, timed
from engines.opencl.engine import open_engines
from engines.ops.configs import Gemm
from engines.ops.request import Request
from engines.runtime import Runtime, default_cache_dir
from engines.shelf import Segment
from engines.tensors import Stored, Tensors

SHAPES = [(1, 4096, 4096), (4, 3072, 768), (16, 4096, 4096), (64, 1600, 6400), (256, 256, 256)]


def compare(runtime: Runtime, shape: tuple[int, int, int], dtype: str) -> dict[str, float]:
    a, b = operands(*shape, dtype).values()
    tensors: Tensors = {"a": a, "b": Stored(b.shape, (Segment(b),))}
    verdict = runtime.judge(Request.of(Gemm(), tensors))
    plain = replace(verdict, plans=(replace(verdict.plans[0]),))
    plain.plans[0].shortcut = False
    left, right = to_torch(a).pin_memory(), to_torch(b).cuda()
    result = torch.empty(shape[:2], dtype=left.dtype, pin_memory=True)
    timers = {
        "ours": timed(lambda: runtime.start(verdict, tensors).finish()),
        "not replayed": timed(lambda: runtime.start(plain, tensors).finish()),
        "torch": timed(lambda: result.copy_(left.cuda(non_blocking=True) @ right)),
    }
    return take_turns(timers, 15, 0.01, settle=0) | {"estimate": verdict.plans[0].seconds}


def main() -> None:
    runtime = Runtime(open_engines(default_cache_dir())[:1])
    rows = {
        f"{'×'.join(map(str, shape))} {dtype}": compare(runtime, shape, dtype)
        for dtype in ("float32", "float16")
        for shape in SHAPES
    }
    names = list(next(iter(rows.values())))
    rows["geometric mean"] = {x: geometric_mean(row[x] for row in rows.values()) for x in names}
    table = Table("M×N×K", *names, title=f"{torch.cuda.get_device_name()}, µs", box=None)
    for title, row in rows.items():
        table.add_row(title, *(f"{seconds * 1e6:.0f}" for seconds in row.values()))
    console.print(table)


if __name__ == "__main__":
    main()
