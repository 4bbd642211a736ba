"""The requests that calibration times: shapes in which different units of the model dominate."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

import numpy as np

from engines.cpu.host import Host
from engines.kernel import AnyPlan
from engines.ops.configs import Gemm
from engines.ops.quantized import FormatName
from engines.ops.request import Request, TensorSpec
from engines.ops.samples import elementwise, product
from engines.ops.table import resolve
from engines.planner.choice import Planner, survey

DRAWN, SEED = 30, 2023
MOST_MACS = 5e7  # For each thread, in a drawn probe.


def plans_on(host: Host, request: Request) -> Sequence[AnyPlan]:
    """The quickest first."""
    problem = resolve(request).problem
    assert problem
    return survey(problem, Planner([host]).kernels_for(request.config.op, host.name)).plans


def best_plan(host: Host, request: Request, kernel: str = "hybrid") -> AnyPlan:
    return next(plan for plan in plans_on(host, request) if plan.kernel.name == kernel)


def far_side(host: Host) -> int:
    """Of a square that outgrows L3."""
    return math.isqrt(min(host.caches.l3 * 2, 256 << 20) // 4)


class FlagProbe(NamedTuple):
    """A request that is timed with a flag and without."""

    request: Request
    kernel: str = "hybrid"
    least_gain: float = 1.0  # Above 1 if the flag has a price that the request does not show.


def flag_probes(host: Host) -> dict[str, FlagProbe]:
    """For each flag of `Rates`, in the order in which they are settled."""
    far = far_side(host)
    return {
        "paces_reads": FlagProbe(product(1, far, far, transpose_b=True), "gemv", least_gain=1.03),
        "reads_straight": FlagProbe(product(4, far, far, stored=True)),
        "fetches_near": FlagProbe(product(240, 512, 512, stored=True)),
    }


def probes(host: Host) -> Iterator[Request]:
    yield from _drawn(host.thread_pool.size)
    far = far_side(host)
    long = round(1400 * host.thread_pool.size ** (1 / 3))  # A cube of several slices.
    for shape in [(6, 16, 8), (3000, 130, 12), (1, far, far), (10, far, far), (far, 70, far // 2)]:
        yield product(*shape)
    yield from (product(long, long, long), product(1, far, far, transpose_b=True))
    for shape in [
        (5, 1000, 900),
        (4, far, far),
        (3, 500, 4000),
        (100, 700, 800),
        (300, 2000, 1000),
    ]:
        yield product(*shape, stored=True)
    yield from (product(2, 1500, 700, stored=True, quantize=name) for name in get_args(FormatName))
    yield from (product(1, 2 * far, 2 * far, "uint8", stored=True), product(2, 900, 700, "uint8"))
    yield from (product(2, 27, 3000, "uint8"), product(3, 500, 1100, "uint8", transpose_b=True))
    for shape in [(500, 130, 400), (1500, 3, 500), (9000, 7, 20)]:
        yield product(*shape, transpose_a=True)
    yield from (product(600, 256, 32, activation=name) for name in ("relu", "gelu"))
    for dtype in ("float64", "complex64", "bfloat16", "uint8"):
        yield product(360, 384, 512, dtype)
    yield from (product(600, 1000, 1000, dtype) for dtype in ("bfloat16", "uint8"))
    yield from (product(100, 320, k, "uint8", stored=True) for k in (3000, 3008))  # For `amx`.
    yield Request.of(Gemm(), dict.fromkeys("ab", TensorSpec("float32", (300, 20, 20))))
    for m, n in [(1, 100), (6, 3000), (200, 300)]:
        specs = {"a": TensorSpec("float32", (m, 64)), "b": TensorSpec("float32", (64, n))}
        yield Request.of(Gemm(top_k=10), specs)
    yield from map(elementwise, (4000, 50_000, 600_000))


def _drawn(threads: int) -> Iterator[Request]:
    """More threads give more plans to choose from, and so call for more probes."""
    rng, count = np.random.default_rng(SEED), DRAWN * threads.bit_length()
    sizes = np.exp(rng.uniform(np.log([1, 4, 4]), np.log(5000), (2 * count, 3))).round()
    for index, size in enumerate(sizes[sizes.prod(axis=1) < MOST_MACS * threads][:count]):
        m, n, k = map(int, size)
        yield product(m, n, k, transpose_b=index % 3 == 0)
