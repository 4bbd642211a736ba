"""The parts of `tensor_scaled` that any device can run. On Hopper, conformance tests the rest."""

import numpy as np
import pyopencl as cl
import pytest

from engines.opencl.device.pipeline import Pipeline
from engines.opencl.kernels.tensor_core import scaled as tensor_scaled
from engines.opencl.kernels.tensor_core.shuffled import Order, Shuffled
from engines.operands.operand import Operand
from engines.ops.configs import BlockScaledGemm
from engines.ops.problem import Stack
from engines.ops.quantized import FORMATS, Format
from engines.ops.request import Request
from engines.ops.table import resolve
from engines.runtime import Runtime
from tests.support import oracle
from tests.support.harness import tensors
from tests.support.plans import Planned
from tests.support.scaled import E4M3, E5M2, request_of, scaled

K, N = 300, 133


def shuffle(engine, form, as_bytes, values, scales):
    """In two goes. Return its bytes as [panel, step, block]."""
    device, order = engine.hardware, Order(Stack("float32", 1, K, N, quantize=form), as_bytes)
    plain = Operand(form.lay_out(values, scales, -scales, np.empty(form.nbytes(K, N), np.uint8)))
    shuffled = Shuffled(order, device.allocate)
    with Pipeline(device, overlap=False) as pipeline:
        for columns in (64, N):
            shuffled.fill(pipeline, order.build(device), plain, columns)
    blocks = np.empty((3, 3, order.block_bytes), np.uint8)
    cl.enqueue_copy(device.launches, blocks, shuffled.buffer)
    return blocks


@pytest.mark.parametrize(
    ("form", "as_bytes"),
    [
        (FORMATS["int4"], False),
        (Format("int8", 64, "bytes"), False),
        (Format(E5M2), False),
        (Format(E5M2, 256), True),
    ],
    ids=str,
)
def test_weights_lie_in_the_order_of_the_instruction(engine, form, as_bytes):
    rng, is_int4 = np.random.default_rng(0), form.values == "int4"
    values = rng.integers(*(-8, 8) if is_int4 else (-128, 128), (K, N), np.int8)
    scales = rng.integers(1, 99, (-(-K // form.group_depth(K)), N)).astype(np.float32)
    heads, slices = np.split(
        shuffle(engine, form, as_bytes, values, scales), [-4096 if is_int4 else -8192], axis=2
    )
    codes = slices.view(np.int8)
    if is_int4:
        codes = np.stack([slices & 15, slices >> 4], -1).astype(np.int8) - 8
    # NVIDIA's fragments: `side` is the row or that plus 8, and `half` a half of the depth.
    axes, lengths = {
        (True, False): ("word element half side", (2, 2, 2, 2)),
        (False, False): ("word half element side", (2, 2, 2, 2)),
        (False, True): ("word half side element", (1, 2, 2, 4)),
    }[is_int4, as_bytes]
    names = ["panel", "step", "slice", "couple", "lane", *axes.split()]
    wanted = "step slice word half lane element panel couple side"
    codes = codes.reshape(3, 3, 4, 32, 4, *lengths).transpose([*map(names.index, wanted.split())])
    np.testing.assert_array_equal(codes.reshape(384, 192), np.pad(values, ((0, 84), (0, 59))))

    depth, parts = min(form.group or 128, 128), 1 + bool(form.zero_points)
    heads = heads.copy().view(form.scale_dtype).reshape(3, 384 // depth, parts, 64)
    own = scales[np.minimum(np.arange(0, 384, depth), K - 1) // form.group_depth(K)]
    found = heads.transpose(2, 1, 0, 3).reshape(parts, -1, 192)[..., :N]
    np.testing.assert_array_equal(found, [own, -own][:parts])


@pytest.mark.parametrize("by", [(), (2, 5, 1), [1, 1000], [2, 128], [4, 256]], ids=str)
def test_an_fp8_a_is_offered_as_it_is_with_its_scales_by_depth(by):
    a = scaled(E5M2, (2, 5, K), by)
    document, given, _ = request_of({}, a=a, b=scaled(E4M3, (K, N)))
    other = resolve(Request.of(BlockScaledGemm(**document), given)).equivalent
    scales = other.views["a_scale"](a.parts["scale"])
    assert other.problem.inputs["a_scale"].stack.shape == (1, *scales.shape)
    reals = a.values.reshape(10, K).astype(float) * scales[np.arange(K) // 128 % len(scales)].T
    np.testing.assert_array_equal(reals, a.reals.reshape(10, K))


@pytest.mark.parametrize(
    "a",
    [scaled(E4M3, (5, K), [1, 64]), scaled(E4M3, (5, K), (), "float32"), scaled("int8", (5, K))],
    ids=["shallow blocks", "a zero point", "integers"],
)
def test_another_scaled_a_is_widened(a):
    document, given, _ = request_of({}, a=a, b=scaled(E4M3, (K, N)))
    assert not resolve(Request.of(BlockScaledGemm(**document), given)).equivalent


@pytest.mark.parametrize(
    "a", [scaled(E4M3, (5, K), [1, 128]), tensors(a=(5, K))["a"]], ids=["fp8", "float32"]
)
def test_if_it_does_not_build_it_is_dropped_and_tiled_serves(engine, monkeypatch, a):
    monkeypatch.setattr(tensor_scaled, "source_for", lambda *_: "this is no program")
    monkeypatch.setattr(type(engine.tiled), "estimate", dearly(type(engine.tiled).estimate))
    engine.kernels = (engine.tiled, tensor_scaled.TensorScaled(engine))
    document, given, reals = request_of({}, a=a, b=scaled(E4M3, (K, N)))
    job = Planned(Runtime([engine]), Request.of(BlockScaledGemm(**document), given)).start(given)
    oracle.assert_close(job.finish(), *oracle.gemm({}, **reals), "float32")
    assert job.plan.kernel.name == "tiled"
    assert "BUILD_PROGRAM_FAILURE" in engine.dropped["tensor_scaled"]


def dearly(estimate):
    """So that any other kernel is preferred."""
    return lambda *given: [offer._replace(floor=1.0) for offer in estimate(*given)]
