"""Float GEMM on every kernel, against NumPy in float64."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from engines.ops.activations import ACTIVATIONS
from engines.ops.configs import Gemm
from tests.support import oracle
from tests.support.harness import tensors

FLOATS = ["float32", "float64", "float16", "bfloat16"]
DTYPES = [*FLOATS, "complex64"]
TRANSPOSES = list(product([False, True], repeat=2))

# (M, N, K, alpha, beta)
ACL_GRID = [
    (37, 51, 23, -0.75, -0.35), (37, 51, 23, -0.75, 0), (17, 21, 13, 1, 0),
    (3, 1, 315, 1, 0), (64, 43, 315, 1, 0), (64, 32, 315, 1, 0), (37, 32, 315, 1, 0),
    (13, 33, 21, 1, 0), (1, 23, 31, 1, 0), (2, 16, 8, 1, 0), (429, 871, 923, 1, 0),
    (1, 783, 1021, 1, 0), (12, 21, 38, 0.2, 1.2), (1023, 213, 681, 0.2, 1.2),
    (1, 17, 32, 0.4, 0.7), (1, 623, 941, 0.4, 0.7),
]  # fmt: skip
NETWORK_GRID = [
    (3025, 96, 364), (729, 128, 1201), (169, 384, 2305), (169, 192, 1729), (169, 128, 1729),
    (1, 4096, 9216), (1, 4096, 4096), (1, 1000, 4096), (12544, 64, 147), (3136, 192, 576),
    (784, 128, 864), (784, 32, 192), (196, 256, 1152), (196, 64, 512), (49, 384, 1728),
    (1, 1008, 1024),
]  # fmt: skip


def operands(m, n, k, dtype="float32", transposes=(False, False), **others):
    a, b = (k, m) if transposes[0] else (m, k), (n, k) if transposes[1] else (k, n)
    return tensors(dtype, a=a, b=b, **others)


def transposing(transposes, **info):
    return {"gemm_info": {"transpose_a": transposes[0], "transpose_b": transposes[1], **info}}


def test_acl_grid(float_kernel):
    for m, n, k, alpha, beta in ACL_GRID:
        float_kernel.gemm({"alpha": alpha, "beta": beta}, **operands(m, n, k, c=(m, n)))


def test_alexnet_and_googlenet(float_kernel):
    for shape in NETWORK_GRID:
        float_kernel.gemm(**operands(*shape))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes_around_tile_edges(float_kernel, dtype):
    ms = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 63, 64, 65, 127, 129, 257]
    ns = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 128, 129, 257]
    ks = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 65, 255, 513, 1100]
    for i in range(2 * len(ns)):  # The lengths are coprime, so pairs keep changing.
        m, n, k = ms[i % len(ms)], ns[i % len(ns)], ks[i % len(ks)]
        float_kernel.gemm(**operands(m, n, k, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposes", TRANSPOSES[1:])
def test_transposes(float_kernel, dtype, transposes):
    for shape in [(1, 37, 70), (37, 1, 70), (5, 7, 1), (3, 67, 33), (70, 131, 1101), (64, 64, 64)]:
        float_kernel.gemm(transposing(transposes), **operands(*shape, dtype, transposes))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7,), (7,)), ((7,), (7, 5)), ((3, 7), (7,)), ((7,), (2, 7, 5)), ((2, 3, 7), (7,)),
        ((2, 3, 7), (7, 5)), ((3, 7), (2, 7, 5)), ((2, 3, 7), (2, 7, 5)), ((5, 1, 7), (1, 7, 5)),
        ((2, 1, 3, 7), (4, 7, 5)), ((2, 1, 3, 1, 2, 2, 3, 7), (4, 1, 2, 1, 2, 7, 5)),
        ((300, 16, 16), (300, 16, 16)),
    ],
)  # fmt: skip
def test_numpy_batch_and_vector_rules(float_kernel, a, b):
    float_kernel.gemm(**tensors(a=a, b=b))


@pytest.mark.parametrize("b", [(7, 19), (3, 7, 19)])
def test_c_broadcasts(float_kernel, b):
    shapes = [(), (19,), (5, 1), (5, 19), (3, 1, 19), (2, 1, 5, 19), (2, 3, 1, 1), (2, 3, 5, 19)]
    for c in shapes:
        arrays = tensors(a=(2, 3, 5, 7), b=b, c=c, bias=(19,))
        float_kernel.gemm({"alpha": 0.5, "beta": -2}, **arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations(float_kernel, dtype):
    assert set(oracle.ACTIVATIONS) == set(ACTIVATIONS)
    for function in ACTIVATIONS:
        info = {"activation": {"function": function, "a": 1.25, "b": -0.5}}
        # One term to a sum, so that the activation sees exact values, out to where exp overflows.
        wide = np.geomspace(1e-9, 800, 150)
        x = np.concatenate([wide, -wide, np.linspace(-7, 7, 201), [np.inf, -np.inf, np.nan]])
        float_kernel.gemm({"gemm_info": info}, a=np.ones((2, 1), dtype), b=x[None].astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_bias_and_activation_apply_once_after_all_of_k(float_kernel, dtype):
    info = {"activation": {"function": "lu_bounded_relu", "a": 8, "b": 2}}
    arrays = operands(13, 70, 4500, dtype, c=(13, 70), bias=(70,))
    float_kernel.gemm({"alpha": -0.75, "beta": -0.35, "gemm_info": info}, **arrays)


@pytest.mark.parametrize(("dtype", "out"), list(product(FLOATS, repeat=2)))
def test_out_dtype(float_kernel, dtype, out):
    float_kernel.gemm({"out": {"dtype": out}}, **operands(9, 35, 1300, dtype, bias=(35,)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("out", "bits"), [("bfloat16", 8), ("float16", 11)])
def test_results_round_once_to_nearest_even_and_keep_nan(float_kernel, dtype, out, bits):
    half, tiny = 2.0**-bits, np.finfo(dtype).eps
    cases = {1 + half: 1, 1 + 3 * half: 1 + 4 * half, 1 + half + tiny: 1 + 2 * half}
    cases |= {1 + 3 * half - tiny: 1 + 2 * half, np.inf: np.inf, np.nan: np.nan, 3.4e38: np.inf}
    b = np.array([list(cases)], dtype)
    b.view(f"u{b.itemsize}")[0, -2] |= 2 ** (8 * b.itemsize - 1) - 1  # Adding to this NaN carries.
    arrays = {"a": np.array([[1], [-1]], dtype), "b": b}
    expected = np.array([[1], [-1]]) * np.array(list(cases.values()))
    for result in float_kernel.results(Gemm, {"out": {"dtype": out}}, arrays):
        np.testing.assert_array_equal(result.astype(np.float64), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_sums_are_kept_wide(float_kernel, dtype):
    ones = np.ones(4096, oracle.numpy_dtype(dtype))
    for result in float_kernel.results(Gemm, {}, {"a": ones[None], "b": ones[:, None]}):
        assert result.astype(np.float64).tolist() == [[4096]]


def test_complex_scalars_and_addends(float_kernel):
    arrays = operands(9, 21, 600, "complex64", c=(9, 1), bias=(21,))
    float_kernel.gemm({"alpha": [0.5, -2], "beta": [0, 1]}, **arrays)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposes", [(False, False), (True, True), (False, True)])
def test_nan_and_infinity_reach_only_their_rows_and_columns(float_kernel, dtype, transposes):
    arrays = operands(11, 37, 19, dtype, transposes)
    arrays["a"][3, 0], arrays["a"][-1, -1] = np.nan, np.inf
    arrays["b"][0, 5], arrays["b"][-1, -1] = -np.inf, np.nan
    float_kernel.gemm(transposing(transposes), **arrays)


@pytest.mark.parametrize(
    ("k", "a_exponents", "b_exponents"),
    [
        (16384, (0, 1), (0, 1)),
        (300, (-40, 40), (-40, 40)),
        (300, (-140, -120), (100, 120)),
        (300, (126, 128), (-100, -90)),
    ],
    ids=["deep", "wide", "subnormal", "huge"],
)
def test_float32_keeps_its_precision(float_kernel, k, a_exponents, b_exponents):
    """Terms are positive, so a bias in the rounding adds up, as it would not in a random sum."""
    rng = np.random.default_rng(0)
    a = (2 ** rng.uniform(*a_exponents, (40, k)) * 0.999).astype(np.float32)
    b = (2 ** rng.uniform(*b_exponents, (k, 72))).astype(np.float32)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    for result in float_kernel.results(Gemm, {}, {"a": a, "b": b}):
        np.testing.assert_allclose(result, exact, rtol=np.finfo(np.float32).eps * np.sqrt(k))


def test_fast_math_stays_within_its_format(float_kernel):
    arrays = operands(70, 136, 300)
    exact, mass = oracle.gemm({}, **arrays)
    rounding = 2**-10 if float_kernel.engine.startswith("opencl") else 2**-7  # tf32 or bfloat16.
    for result in float_kernel.results(Gemm, {"gemm_info": {"fast_math": True}}, arrays):
        assert (abs(result - exact) <= rounding * mass).all()


def test_c_is_not_read_when_beta_is_zero(float_kernel):
    for m, n in [(64, 64), (7, 19)]:
        float_kernel.gemm({"beta": 0}, **operands(m, n, 9), c=np.full((m, n), np.nan, np.float32))


def test_empty_shapes(float_kernel):
    for a, b in [((0, 3), (3, 4)), ((2, 3), (3, 0)), ((0, 2, 3), (3, 4)), ((0,), (0,))]:
        float_kernel.gemm(**tensors(a=a, b=b))
    document = {"beta": 2, "gemm_info": {"activation": "logistic"}}
    float_kernel.gemm(document, **tensors(a=(2, 5, 0), b=(0, 19), c=(2, 5, 19), bias=(19,)))


def test_3d_fields(float_kernel):
    for as_3d, depth, transposed in product([False, True], [0, 7], [False, True]):
        info = {"reinterpret_input_as_3d": as_3d, "depth_output_gemm3d": depth}
        m = (7, 5) if as_3d else (35,)
        a = (2, *m[:-1], 23, m[-1]) if transposed else (2, *m, 23)
        document = transposing((transposed, False), **info)
        for c in [(1, 51), (7, 1, 51) if depth else (35, 1)]:
            float_kernel.gemm(document, **tensors(a=a, b=(23, 51), c=c))


@pytest.mark.parametrize("dtype", DTYPES)
def test_convolution(float_kernel, dtype):
    cases = [
        ((2, 9, 11, 3), (3, 3, 3, 17), {"padding": (1, 1, 1, 1)}),
        ((1, 17, 16, 5), (5, 2, 5, 70), {"stride": (2, 3), "padding": (2, 0, 1, 3)}),
        ((3, 8, 8, 16), (2, 3, 16, 8), {"dilation": (3, 2)}),
        ((1, 5, 4, 1101), (2, 2, 1101, 19), {"padding": (0, 1, 1, 0)}),
        ((1, 12, 12, 67), (7, 7, 67, 5), {"padding": (3, 3, 3, 3), "stride": (2, 2)}),
        ((2, 1, 1, 1), (1, 1, 1, 1), {"padding": (2, 2, 2, 2)}),
        # A row of taps that passes both margins, and one that a block of K ends within.
        ((2, 3, 2, 4), (2, 7, 4, 9), {"padding": (1, 0, 8, 9), "dilation": (2, 1)}),
        ((1, 3, 9, 700), (1, 7, 700, 3), {"padding": (0, 0, 5, 6), "stride": (1, 2)}),
    ]
    for a, b, convolution in cases:
        info = {"convolution": convolution} | (
            {} if dtype == "complex64" else {"activation": "relu"}
        )
        float_kernel.gemm({"gemm_info": info}, **tensors(dtype, a=a, b=b, bias=b[-1:]))


def unaligned(array):
    shifted = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    shifted[...] = array
    return shifted


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def big_endian(array):
    return array.astype(array.dtype.newbyteorder(">"))


def strided(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


@pytest.mark.parametrize("form", [unaligned, read_only, big_endian, strided, np.asfortranarray])
def test_operands_in_any_memory_layout(float_kernel, form):
    for transposes in TRANSPOSES:
        arrays = operands(13, 21, 17, transposes=transposes, c=(13, 21), bias=(21,))
        float_kernel.gemm(transposing(transposes), **{n: form(x) for n, x in arrays.items()})


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_windows_and_prepared_b(float_kernel, dtype, prepared):
    """Windows may start at any row, and at any multiple of 256 columns."""
    kernel = replace(float_kernel, window_shape=(2, 37, 256), prepared=prepared)
    for transposes in TRANSPOSES:
        a, b = (3, 600, 80) if transposes[0] else (3, 80, 600), (3, 600, 530)
        b = (3, 530, 600) if transposes[1] else b
        arrays = tensors(dtype, a=a, b=b, c=(3, 80, 530), bias=(530,))
        kernel.gemm(transposing(transposes, activation="relu"), **arrays)
    info = {"convolution": {"padding": (1, 1, 1, 1)}}
    kernel.gemm({"gemm_info": info}, **tensors(dtype, a=(2, 7, 9, 5), b=(3, 3, 5, 300)))
