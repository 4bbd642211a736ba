"""No kernel touches memory outside its operands: each buffer here borders a forbidden page."""

import signal
import subprocess
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from engines import memory
from engines.cpu.threads.launch import Scratch
from engines.execution import slots
from engines.operands.operand import Operand
from engines.ops.configs import Gemm, Normalize, Search, Softmax, Take, View
from engines.runtime import Runtime
from tests.cpu.amx_emulation import AMX, with_amx
from tests.cpu.bytewise_support import BYTEWISE, with_bytewise
from tests.cpu.guards import guarded, guarded_copies
from tests.engines import test_grouped_conformance as grouped
from tests.engines.test_gather_conformance import check as check_copy
from tests.engines.test_rowwise_conformance import check as check_rows
from tests.support import attention, oracle
from tests.support.harness import Subject, bytes_pair, stored, tensors
from tests.support.neighbours import assert_neighbours
from tests.support.scaled import E4M3, scaled
from tests.support.scaled import check as check_scaled

SIZES = [(1, 1, 1), (7, 1, 9), (1, 9, 7), *((1 + n % 13, n, 1 + n * 5 % 67) for n in range(2, 132))]


@pytest.fixture(params=[True, False], ids=["end", "start"])
def subject(request, cpu, monkeypatch):
    engine, conformed = with_bytewise(with_amx(cpu.engines[0])), slots._conformed
    runtime = Runtime([engine])

    def guarded_operand(*arguments):
        engine.launcher.use(engine.thread_pool, Scratch())  # Each job gets just what it asks for.
        return Operand(guarded_copies({"": conformed(*arguments).host}, request.param)[""])

    monkeypatch.setattr(slots, "_conformed", guarded_operand)
    monkeypatch.setattr(memory, "empty", lambda *args: guarded(*args, at_end=request.param))
    monkeypatch.setattr(memory, "lasting", lambda size: memory.empty((size,)))
    return lambda kernel: Subject(runtime, "cpu", kernel)


def shapes(m, n, k, transposed):
    return {"a": (k, m), "b": (n, k)} if transposed else {"a": (m, k), "b": (k, n)}


@pytest.mark.parametrize("kernel", ["interleaved", "hybrid", "gemv", "direct", AMX])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "complex64"])
def test_gemm(subject, kernel, dtype):
    for (m, n, k), transposed in product(SIZES, [False, True]):
        info = {"transpose_a": transposed, "transpose_b": transposed}
        arrays = tensors(dtype, **shapes(m, n, k, transposed), c=(m, n), bias=(n,))
        subject(kernel).gemm({"gemm_info": info}, **arrays)


@pytest.mark.parametrize("kernel", ["interleaved", "hybrid", "gemv", AMX, BYTEWISE])
def test_gemmlowp(subject, kernel):
    for (m, n, k), transposed in product(SIZES, [False, True]):
        stage = {"type": "fixed_point", "dtype": "int8", "real_multiplier": [0.001] * n}
        info = {"transpose_a": transposed, "transpose_b": transposed, "output_stage": stage}
        document = {"a_zero_point": [3] * m, "b_zero_point": [5] * n, "gemm_info": info}
        arrays = bytes_pair(*shapes(m, n, k, transposed).values())
        subject(kernel).gemmlowp(document, **arrays, bias=np.arange(n, dtype=np.int32))


@pytest.mark.parametrize("kernel", ["hybrid", "gemv"])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_prepared_and_weight_only_b(subject, kernel, quantize):
    for m, n, k in SIZES:
        x = tensors(a=(m, k), b=(k, n))
        expected = oracle.gemm(
            {}, x["a"], oracle.dequantized(x["b"], quantize) if quantize else x["b"]
        )
        for result in subject(kernel).results(Gemm, {}, x | {"b": stored(x["b"], (), quantize)}):
            oracle.assert_close(result, *expected, "float32")


@pytest.mark.parametrize("kernel", ["hybrid", "gemv", AMX, BYTEWISE])
def test_scaled_operands(subject, kernel):
    for m, n, k in SIZES[::3]:
        a, bias = scaled("uint8", (m, k), (m, 1), "uint8"), np.ones(n, np.float32)
        check_scaled(subject(kernel), kept="", a=a, b=scaled("int8", (k, n), (n,)), bias=bias)
        check_scaled(subject(kernel), a=a, b=scaled("int8", (k, n), [32, 1], "int8"))
        check_scaled(subject(kernel), kept="", a=a, b=scaled(E4M3, (k, n), (n,)))


@pytest.mark.parametrize("kernel", ["hybrid", AMX, BYTEWISE])
def test_prepared_bytes(subject, kernel):
    for m, n, k in SIZES:
        replace(subject(kernel), prepared=True).gemmlowp(
            {"a_zero_point": 3}, **bytes_pair((m, k), (k, n))
        )


@pytest.mark.parametrize("kernel", [AMX])
@pytest.mark.parametrize("prepared", [False, True])
def test_matrix_registers_stop_at_the_edges(subject, kernel, prepared):
    edges, amx = (1, 15, 16, 17, 31, 32, 33, 49), replace(subject(kernel), prepared=prepared)
    for m, n, k in product(edges, edges, (64, 192)):
        amx.gemmlowp({}, **bytes_pair((m, k), (k, n)))
        amx.gemm({}, **tensors("bfloat16", a=(m, k // 2), b=(k // 2, n)))


@pytest.mark.parametrize("kernel", [BYTEWISE])
@pytest.mark.parametrize("prepared", [False, True])
def test_tall_strips_of_bytes(subject, kernel, prepared):
    tall, points = replace(subject(kernel), prepared=prepared), {"b_zero_point": 5}
    for m, n, k in product((17, 63, 64, 65, 129, 257), (1, 16, 33), (3, 64, 701)):
        tall.gemmlowp(points, **bytes_pair((m, k), (k, n)))


@pytest.mark.parametrize("kernel", ["interleaved", "hybrid"])
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_narrow_panels(subject, kernel, prepared, transposed):
    narrow, info = replace(subject(kernel), prepared=prepared), {"transpose_b": transposed}
    points = {"a_zero_point": 3, "b_zero_point": 5}
    for m, n, k in [(1, 1, 2051), (7, 4, 2561), (5, 9, 2050), (20, 16, 2049), (13, 17, 2304)]:
        b = (n, k) if transposed else (k, n)
        for dtype in ("float32", "float16", "bfloat16", "complex64"):
            narrow.gemm({"gemm_info": info}, **tensors(dtype, a=(m, k), b=b))
        narrow.gemmlowp({"gemm_info": info, **points}, **bytes_pair((m, k), b))


@pytest.mark.parametrize("kernel", ["interleaved", "hybrid", AMX])
def test_convolution(subject, kernel):
    document = {"gemm_info": {"convolution": {"padding": (1, 0, 0, 1)}}}
    for channels in range(1, 20):
        a, b = (1, 3, 4, channels), (2, 2, channels, 2 * channels)
        subject(kernel).gemm(document, **tensors(a=a, b=b))
        subject(kernel).gemmlowp(document | {"a_zero_point": 9}, **bytes_pair(a, b))


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex64", "uint8", "int16"])
def test_mul(subject, dtype):
    for n in range(1, 70):
        subject("elementwise").mul(**tensors(dtype, a=(3, n), b=(n,)))
        subject("elementwise").mul(**tensors(dtype, a=(3, 1), b=(3, n)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
def test_add(subject, dtype):
    for n in range(1, 70):
        subject("add").add({}, "float32", **tensors(dtype, a=(3, n)) | tensors(b=(n,)))


@pytest.mark.parametrize("kernel", ["scan", "screened"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_search(subject, kernel, dtype):
    for m, n, k in SIZES:
        arrays = tensors(dtype, a=(m, k), b=(n, k)) | {"skip": np.arange(n) % 3 == 1}
        for job in subject(kernel).jobs(Search, {"k": 3}, arrays):
            assert_neighbours(job.results, arrays["a"], arrays["b"], k=3, skip=arrays["skip"])


@pytest.mark.parametrize("kernel", ["interleaved", "hybrid"])
@pytest.mark.parametrize("dtype", ["int32", "int64", "complex128"])
def test_wide_dtypes(subject, kernel, dtype):
    for (m, n, k), transposed in product(SIZES[::3], [False, True]):
        arrays = tensors(dtype, **shapes(m, n, k, transposed))
        a, b = (x.T if transposed else x for x in arrays.values())
        info = {"transpose_a": transposed, "transpose_b": transposed}
        for found in subject(kernel).results(Gemm, {"gemm_info": info}, arrays):
            np.testing.assert_allclose(found, a @ b, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_between_products(subject, dtype):
    rowwise, gather = subject("rowwise"), subject("gather")
    for n in range(1, 70):
        a, weight = tensors(dtype, a=(3, n), weight=n).values()
        check_rows(rowwise, Normalize, {}, a=a, weight=weight, bias=weight)
        check_rows(rowwise, Softmax, {}, a=a, mask=weight > 0)
        check_copy(gather, View, {"permute": (1, 0)}, a.T, a=a)
        check_copy(gather, Take, {}, a[[2, 0]], a=a, indices=np.array([2, 0]))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_attention(subject, dtype):
    for m, keys, depth in SIZES[:70:3]:
        given = attention.operands(dtype, 5 * m + 4, keys, depth, m)
        mask = attention.random_mask(5 * m + 4, keys)
        assert attention.check(subject("attention"), scale=0.1, **given, mask=mask)


def test_one_byte_too_far_is_caught():
    script = (
        "import ctypes, resource; from tests.cpu.guards import guarded; "
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
        "x = guarded((10,)); ctypes.string_at(x.ctypes.data, 11)"
    )
    code = subprocess.run([sys.executable, "-c", script], capture_output=True).returncode
    assert -code in (signal.SIGSEGV, signal.SIGBUS)


@pytest.mark.parametrize("sizes", grouped.GROUPS, ids=str)
def test_convolutions_in_groups(subject, sizes):
    document, given = grouped.document(sizes[0]), grouped.shapes(*sizes, (1, 3, 23))
    subject("grouped").gemm(document, **tensors(**given))
    points = {"a_zero_point": 3, "b_zero_point": [5] * given["b"][-1]}
    subject("grouped").gemmlowp(document | points, **bytes_pair(*given.values()))
