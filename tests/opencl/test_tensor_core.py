"""The parts of `tensor_core` that any device can run. On NVIDIA's, conformance tests the rest."""

from itertools import product

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest

from engines.opencl.device.pipeline import Pipeline
from engines.opencl.kernels.tensor_core import kernel as tensor_core
from engines.opencl.kernels.tensor_core.lines import Layout, Lines, Packers
from engines.opencl.kernels.tensor_core.shapes import instructions_for
from engines.operands.operand import Operand
from engines.ops.configs import Gemm
from engines.ops.problem import Stack
from engines.ops.request import Request
from engines.runtime import Runtime
from tests.support import oracle
from tests.support.harness import tensors
from tests.support.plans import Planned


def lay_out(engine, values, along_k, is_split=False, summed=False, **more):
    """Lay [matrix, line, k] values out in two goes. Return the form, and its bytes by plane."""
    stored = np.ascontiguousarray(values if along_k else values.mT)
    size = 2 if is_split else values.real.itemsize
    stack = Stack(values.dtype.name, *stored.shape, transposed=not along_k)
    layout, device = Layout(stack, along_k, size, is_split, 128, summed, **more), engine.hardware
    lines, operand = Lines(device, layout, device.allocate), Operand(stored)
    packers = Packers.build(device, layout)
    with Pipeline(device, overlap=False) as pipeline:
        lines.fill(pipeline, packers, operand, 0, values.shape[1] // 2)
        buffer = lines.fill(pipeline, packers, operand, stack.matrices - 1, layout.lines)
    packed = np.empty((stack.matrices, layout.planes, layout.lines, layout.pitch), np.uint8)
    cl.enqueue_copy(device.launches, packed, buffer)
    return lines, packed


@pytest.mark.parametrize("dtype", ["uint8", "int8", "float16", "float32"])
def test_lines_are_contiguous_along_k_and_padded_with_zeros(engine, dtype):
    for k, along_k in product([1, 15, 128, 131], [False, True]):
        values = tensors(dtype, x=(3, 37, k))["x"]
        lines, packed = lay_out(engine, values, along_k, summed="int" in dtype)
        packed = packed[:, 0].view(dtype)
        np.testing.assert_array_equal(packed[..., :k], values)
        assert not packed[..., k:].any()
        if "int" in dtype:
            sums = np.empty((3, 37), np.int32)
            cl.enqueue_copy(engine.hardware.launches, sums, lines.sums)
            np.testing.assert_array_equal(sums, values.sum(axis=-1))


@pytest.mark.parametrize("along_k", [False, True])
def test_each_section_of_a_filter_begins_a_unit(engine, along_k):
    values = tensors("float16", x=(1, 21, 9 * 11))["x"]
    packed = lay_out(engine, values, along_k, sections=9)[1][0, 0].view(np.float16)
    sections = packed[:, : 9 * 16].reshape(21, 9, 16)
    np.testing.assert_array_equal(sections[..., :11], values.reshape(21, 9, 11))
    assert np.count_nonzero(packed) == np.count_nonzero(values)


@pytest.mark.parametrize("along_k", [False, True])
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_real_products_of_complex_lines_are_the_parts_of_theirs(engine, dtype, along_k):
    a, b = tensors(dtype, a=(2, 5, 19), b=(2, 7, 19)).values()
    is_split = dtype == "complex64"
    sides = (lay_out(engine, x, along_k, is_split, is_doubled=x is b)[1] for x in (a, b))
    kind = ml_dtypes.bfloat16 if is_split else np.float64
    left, right = (each.view(kind).astype(float).sum(axis=1) for each in sides)
    np.testing.assert_allclose((left @ right.mT).view(complex), a.astype(complex) @ b.mT, 1e-12)


@pytest.mark.parametrize("along_k", [False, True])
def test_three_bfloat16_terms_add_up_to_the_float32(engine, along_k):
    rng = np.random.default_rng(0)
    values = rng.choice([-1, 0, 1], (2, 50, 77)) * 2 ** rng.uniform(-102, 127, (2, 50, 77))
    lines, packed = lay_out(engine, values.astype(np.float32), along_k, is_split=True)
    terms = packed.view(ml_dtypes.bfloat16)[..., :77].astype(np.float64)
    np.testing.assert_array_equal(terms.sum(axis=1), values.astype(np.float32))
    assert (abs(terms[:, 1:]) <= abs(terms[:, :-1]) / 256).all()
    assert lines.is_faithful(engine.hardware)


def test_two_terms_add_up_to_any_finite_float16(engine):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].reshape(1, -1, 64)
    lines, packed = lay_out(engine, values, along_k=False, is_split=True)
    assert packed.shape[1] == 2
    np.testing.assert_array_equal(packed.view(ml_dtypes.bfloat16).astype(float).sum(axis=1), values)
    assert lines.is_faithful(engine.hardware)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *(("float32", each) for each in (np.inf, np.nan, 3.4e38, 1e-35, -1e-45)),
        *product(["float16", "bfloat16"], [np.inf, np.nan]),
    ],
)
def test_values_that_do_not_split_are_noticed(engine, dtype, value):
    values = np.ones((1, 4, 9), dtype)
    values[0, 3, 8] = value
    assert not lay_out(engine, values, True, is_split=True)[0].is_faithful(engine.hardware)


WRITES_NOTHING = "kernel void mma({}) {{}}".format(
    ", ".join(
        [f"const R{size} r{i}" for i, size in enumerate([6, 13, 13, 4, 4, 13, 1, 1])]
        + [f"global char *p{i}" for i in range(5)]
        + ["const R18 epilogue", "global char *c", "global char *bias", "global char *out"]
    )
)
RECORDS = "".join(f"typedef struct {{ long x[{n}]; }} R{n};\n" for n in (1, 4, 6, 13, 18))


@pytest.mark.parametrize(
    ("source", "reason"),
    [("this is no program", "BUILD_PROGRAM_FAILURE"), (RECORDS + WRITES_NOTHING, "were wrong")],
    ids=["does not build", "is wrong"],
)
def test_a_kernel_that_fails_its_self_test_is_dropped_and_tiled_serves(
    engine, monkeypatch, source, reason
):
    monkeypatch.setattr(tensor_core, "source_for", lambda *_: source)
    engine.kernels = (engine.tiled, tensor_core.TensorCore(engine, ["mma"]))
    runtime, arrays = Runtime([engine]), tensors("float16", a=(20, 30), b=(30, 40))
    job = Planned(runtime, Request.of(Gemm(kernel="tensor_core"), arrays)).start(arrays)
    oracle.assert_close(job.finish(), *oracle.gemm({}, **arrays), "float32")
    assert job.plan.kernel.name == "tiled"
    assert reason in engine.dropped["tensor_core (mma)"]

    later = Planned(runtime, Request.of(Gemm(alpha=2), arrays))
    assert {plan.kernel.name for plan in later.plans} == {"tiled"}


def test_instructions_follow_the_generation():
    found = [instructions_for(each) for each in [(0, 0), (7, 5), (8, 9), (9, 0), (12, 0)]]
    assert found == [(), (), ("mma",), ("wgmma", "mma", "dmma"), ("mma",)]
