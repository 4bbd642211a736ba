"""`tensor_core` beside torch, on random shapes of each class. Needs an NVIDIA GPU and torch.

python -m benchmarks.tensor_cores [CLASS ...] [--shapes 20] [--seed 0] [--every-tile]

Times are the device's, for launches back to back. B is stored, but for batches, and whatever
packing the other operands need is counted. The tile is the planner's. The worst gap comes first.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from operator import attrgetter
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import torch
from rich.table import Table
from torch.nn import functional

from benchmarks.figures import report
from benchmarks.jobs import operands_of
from benchmarks.turns import Timer, console, take_turns
from engines.kernel import AnyPlan
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.engine import open_engines
from engines.opencl.kernels.script import Recorder
from engines.opencl.kernels.tensor_core.lines import Lines
from engines.operands.operand import Operand
from engines.ops.configs import Gemm, GemmLowp
from engines.ops.dtypes import DTYPES, Array
from engines.ops.problem import Window
from engines.ops.request import Request, TensorSpec
from engines.ops.table import resolve
from engines.runtime import Runtime, default_cache_dir

TURN_SECONDS = 0.003
OPERATIONS = 5e9, 6e11  # Of a shape.
CHECKED = 64  # Rows or batches. Of images, it is the last alone.

Peer = Callable[..., torch.Tensor]


class Case(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    info: dict[str, Any]
    peers: list[Peer]  # The first is also the reference, in float64. The quickest counts.


def size(rng: np.random.Generator, least: int, most: int, unit: int = 64) -> int:
    return round(math.exp(rng.uniform(math.log(least), math.log(most))) / unit) * unit


def dense(rng: np.random.Generator) -> Case:
    m, n, k = (size(rng, 128, 14336) for _ in range(3))

    def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch._int_mm(a, b.T) if a.dtype == torch.int8 else a @ b.T

    return Case({"a": (m, k), "b": (n, k)}, {"transpose_b": True}, [multiply])


def with_gelu(rng: np.random.Generator) -> Case:
    shapes, info, _ = dense(rng)
    peers: list[Peer] = [
        lambda a, b, bias: functional.gelu(functional.linear(a, b, bias)),
        lambda a, b, bias: torch._addmm_activation(bias, a, b.T, use_gelu=True),
    ]
    return Case(shapes | {"bias": shapes["b"][:1]}, info | {"activation": "gelu"}, peers)


def convolution(rng: np.random.Generator) -> Case:
    side, stride = int(rng.choice([7, 14, 28, 56, 112])), int(rng.choice([1, 1, 1, 2]))
    channels, filters = size(rng, 64, 512), size(rng, 64, 512)

    def convolve(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return functional.conv2d(a.permute(0, 3, 1, 2), b, None, stride, 1).permute(0, 2, 3, 1)

    shapes = {"a": (size(rng, 8, 128, 8), side, side, channels), "b": (3, 3, channels, filters)}
    return Case(shapes, {"convolution": {"padding": [1] * 4, "stride": [stride] * 2}}, [convolve])


def batches(rng: np.random.Generator) -> Case:
    """Attention's two products, or many small ones."""
    length, head = size(rng, 128, 2048), int(rng.choice([64, 128]))
    kinds = (length, length, head), (length, head, length), (size(rng, 16, 128, 8),) * 3
    m, n, k = kinds[kind := rng.integers(3)]
    count = max(size(rng, 5e7, 5e8, 1) // (m * n + m * k + n * k), 1)
    if kind == 0:
        shapes = {"a": (count, m, k), "b": (count, n, k)}
        return Case(shapes, {"transpose_b": True}, [lambda a, b: torch.bmm(a, b.mT)])
    return Case({"a": (count, m, k), "b": (count, k, n)}, {}, [lambda a, b: torch.bmm(a, b)])


class Class(NamedTuple):
    dtype: str
    draw: Callable[[np.random.Generator], Case]
    target: float
    least: float | None = None  # For any one shape.


CLASSES = {
    "float16": Class("float16", dense, 1.0, 0.8),
    "bfloat16": Class("bfloat16", dense, 1.0, 0.8),
    "gelu": Class("float16", with_gelu, 1.15),
    "int8": Class("int8", dense, 1.3),
    "float32": Class("float32", dense, 2.5, 1.0),
    "complex64": Class("complex64", dense, 2.0),
    "float64": Class("float64", dense, 0.9),
    "complex128": Class("complex128", dense, 0.9),
    "convolutions": Class("float16", convolution, 0.8),
    "batches": Class("float16", batches, 0.9),
}


def to_torch(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def to_numpy(tensor: torch.Tensor) -> Array:
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")].numpy
    return tensor.view(torch.uint8).cpu().numpy().view(dtype)


def our_stream(plan: AnyPlan, turns: list[dict[str, Operand]], out: Buffer | None = None) -> Timer:
    """Those sets of operands take turns."""
    plan = plan.compiled
    kernel, problem, device = plan.kernel, plan.problem, plan.kernel.device
    out, whole = out or device.allocate(problem.out_bytes), Window(*map(range, problem.shape))
    with Recorder(device) as recorder:
        for operands in turns:
            with Pipeline(device, overlap=False) as pipeline:
                kernel.enqueue(pipeline, plan, operands, whole, out)
            for each in (x for name, x in operands.items() if name != problem.weights):
                each.forms = {key: x for key, x in each.forms.items() if not isinstance(x, Lines)}
            kernel.enqueue(recorder, plan, operands, whole, out)
    enqueue = partial(recorder.launches.enqueue, device.untimed, timed=False)
    timer = _back_to_back(enqueue, device.untimed.finish)
    return lambda: timer() / len(turns)


def torch_stream(function: Callable[[], object]) -> Timer:
    """As a graph, so that the device does not wait for Python."""
    function()
    graph, count = torch.cuda.CUDAGraph(), 4
    graph_stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(graph_stream):
        function()
        graph.capture_begin()
        for _ in range(count):
            function()
        graph.capture_end()
    torch.cuda.synchronize()  # Both streams would use one workspace.
    timer = _back_to_back(graph.replay, torch.cuda.synchronize)
    return lambda: timer() / count


def _back_to_back(enqueue: Callable[[], object], wait: Callable[[], object]) -> Timer:
    def run(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            enqueue()
        wait()
        return (time.perf_counter() - started) / count

    return partial(run, math.ceil(TURN_SECONDS / min(run(2), run(2))))


def cases(runtime: Runtime, kind: Class, seed: int) -> Iterator[tuple[Case, list[AnyPlan]]]:
    """Each with its plans, the quickest launches first."""
    rng, config = np.random.default_rng(seed), GemmLowp if kind.dtype == "int8" else Gemm
    kernel = next(x for x in runtime.engines[0].kernels if x.name == "tensor_core")
    while case := kind.draw(rng):
        is_stored = kind.draw is not batches
        specs = {
            name: TensorSpec(kind.dtype, shape, stored=is_stored and name == "b")
            for name, shape in case.shapes.items()
        }
        request = Request.of(config(kernel="tensor_core", gemm_info=case.info), specs)
        problem = resolve(request).problem
        if OPERATIONS[0] <= problem.operations <= OPERATIONS[1]:
            yield case, kernel.plans(problem)


def compare(case: Case, plans: list[AnyPlan], dtype: str) -> tuple[dict[str, float], list[float]]:
    """The seconds of torch and of each plan; and torch's error, and the worst of ours."""
    kind, problem, device = getattr(torch, dtype), plans[0].problem, plans[0].kernel.device
    tensors = {
        name: torch.randint(-128, 128, shape, dtype=kind, device="cuda") if dtype == "int8"
        else torch.randn(shape, dtype=kind, device="cuda")
        for name, shape in case.shapes.items()
    }  # fmt: skip
    arrays = {x: to_numpy(y.float() if x == "bias" else y) for x, y in tensors.items()}
    if problem.patches:
        tensors["b"] = (
            tensors["b"].permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        )
    checked = slice(-1 if problem.patches else -CHECKED, None)
    cut = {x: y[checked] if x == "a" or problem.batch > 1 else y for x, y in tensors.items()}
    exact = case.peers[0](
        **{x: y.to(torch.promote_types(kind, torch.float64)) for x, y in cut.items()}
    )
    theirs = case.peers[0](**tensors)[checked]
    results, out = [theirs], device.allocate(problem.out_bytes)
    timers = {f"torch {i}": torch_stream(partial(x, **tensors)) for i, x in enumerate(case.peers)}
    operands = operands_of(arrays)
    for plan in plans:
        cl.enqueue_fill_buffer(device.launches, out, np.uint8(255), 0, problem.out_bytes)
        tile = plan.detail.config.tile
        name = f"{tile.instruction} {tile.m}×{tile.n}{' in turns' * tile.alternates}"
        timers[name] = our_stream(plan, [operands], out)
        last = np.empty(theirs.shape, DTYPES[problem.out_dtype].numpy)
        cl.enqueue_copy(
            device.launches, last.view(np.uint8), out, src_offset=problem.out_bytes - last.nbytes
        )
        results.append(to_torch(last).cuda())
    errors = [float(((x - exact).norm() / exact.norm()).nan_to_num(1)) for x in results]
    return take_turns(timers, 3, 0, settle=0), [errors[0], max(errors[1:])]


def show(runtime: Runtime, name: str, options: argparse.Namespace) -> None:
    kind, rows, count = CLASSES[name], [], None if options.every_tile else 1
    drawn = [(x, y[:count]) for x, y in islice(cases(runtime, kind, options.seed), options.shapes)]
    with ThreadPoolExecutor() as threads:  # The compiler takes longer than all the timing.
        [*threads.map(attrgetter("compiled"), (x for _, plans in drawn for x in plans))]
    for case, plans in drawn:
        (seconds, errors), problem = compare(case, plans, kind.dtype), plans[0].problem
        peer = min(seconds.pop(f"torch {i}") for i in range(len(case.peers)))
        shape = "×".join(map(str, (*problem.shape, problem.sections * problem.k)))
        tiles = ", ".join(f"{tile}: {each * 1e6:.1f}" for tile, each in seconds.items())
        rows.append(
            (peer / next(iter(seconds.values())), errors, shape, f"{peer * 1e6:.1f}", tiles)
        )
    table = Table(
        "Ratio", "Torch's error", "Ours", "Batch×M×N×K", "Torch, µs", "Ours", title=name, box=None
    )
    for ratio, errors, *cells in sorted(rows):
        table.add_row(f"{ratio:.2f}", *(f"{x:.1e}" for x in errors), *cells)
    console.print(table)
    ratios = [row[0] for row in rows]
    report(f"{name}, over torch", geometric_mean(ratios), kind.target)
    report(f"{name}, the worst shape", min(ratios), kind.least)
    if name in ("float32", "complex64"):
        worst = max(ours / theirs for _, (theirs, ours), *_ in rows)
        report(f"{name}, its error over cuBLAS's, at worst", worst, 2, at_most=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*", default=list(CLASSES))
    parser.add_argument("--shapes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every-tile", action="store_true", help="also time the other tiles")
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark = False, True
    runtime = Runtime(open_engines(default_cache_dir())[:1])
    console.print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in options.classes:
        show(runtime, name, options)


if __name__ == "__main__":
    main()
