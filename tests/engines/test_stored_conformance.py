"""Every kernel on a stored B: in segments, narrower than A, weight-only, and ranked by `top_k`."""

from dataclasses import replace

import numpy as np
import pytest

from engines.ops.configs import Gemm, GemmLowp
from tests.support import oracle
from tests.support.edits import edited
from tests.support.harness import Subject, bytes_pair, open_runtime, stored, tensors

TABLE = {"gemm_info": {"transpose_b": True}}
SIZES = [
    (1, 1, 1),
    (1, 65, 33),
    (2, 63, 31),
    (3, 64, 32),
    (4, 129, 97),
    (5, 17, 64),
    (13, 200, 1100),
]


def small_integers(dtype="float32", seed=0, **shapes):
    """Their products are exact in any order, and full of ties."""
    rng = np.random.default_rng(seed)
    kind = oracle.numpy_dtype(dtype)
    return {name: rng.integers(-2, 3, shape).astype(kind) for name, shape in shapes.items()}


def check_gemm(kernel, document, given, **plain):
    """`plain` holds the values that operands of `given` stand for."""
    expected = oracle.gemm(document, **(given | plain))
    for result in kernel.results(Gemm, document, given):
        oracle.assert_close(result, *expected, "float32")


def check_ranking(kernel, kind, document, given, scores, k, dtype=None):
    values, indices = oracle.top_k(scores, k)
    with np.errstate(over="ignore"):
        values = values.astype(dtype or values.dtype)
    for job in kernel.jobs(kind, document | {"top_k": k}, given):
        np.testing.assert_array_equal(job.results["indices"], indices, strict=True)
        assert job.results["values"].dtype == values.dtype
        np.testing.assert_array_equal(oracle.widen(job.results["values"]), oracle.widen(values))


@pytest.mark.parametrize("cuts", [(), (1,), (64, 64, 130, 131)])
def test_a_table_in_segments_takes_its_columns_of_every_operand(float_kernel, cuts):
    x = tensors(a=(2, 5, 40), b=(200, 40), c=(5, 200), bias=(200,))
    document = {"alpha": 0.5, "beta": -2, "gemm_info": {"transpose_b": True, "activation": "relu"}}
    given = x | {"b": stored(x["b"], cuts), "bias": stored(x["bias"], (7,))}
    for _ in range(2):  # The second time, prepared forms exist.
        check_gemm(float_kernel, document, given, b=x["b"], bias=x["bias"])


def test_an_integer_table_in_segments(lowp_kernel):
    x = bytes_pair((7, 50), (150, 50)) | {"bias": np.arange(150, dtype=np.int32)}
    stage = {"type": "integer", "dtype": "int16", "multiplier": [*range(1, 151)], "shift": 12}
    document = {"a_zero_point": 3, "b_zero_point": [*range(-75, 75)]}
    document["gemm_info"] = {"transpose_b": True, "output_stage": stage}
    given = x | {"b": stored(x["b"], (1, 70))}
    for result in lowp_kernel.results(GemmLowp, document, given):
        np.testing.assert_array_equal(result, oracle.gemmlowp(document, **x), strict=True)


@pytest.mark.parametrize("shape", [(40, 70), (3, 40, 70), (40,)])
def test_segments_along_k_or_the_batch_are_joined(float_kernel, shape):
    x = tensors(a=(9, 40), b=shape)
    check_gemm(float_kernel, {}, {name: stored(each, (2,)) for name, each in x.items()}, **x)


def test_one_tensor_serves_both_ways_round(float_kernel):
    x = tensors(a=(20, 70), b=(70, 70))
    given = x | {"b": stored(x["b"])}
    for document in ({}, TABLE, {}):
        check_gemm(float_kernel, document, given, b=x["b"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("transposed", [False, True])
def test_float32_meets_a_narrower_b(float_kernel, dtype, transposed):
    for m, n, k in SIZES:
        b = tensors(dtype, b=(n, k) if transposed else (k, n))["b"]
        given = tensors(a=(m, k)) | {"b": stored(b)}
        check_gemm(float_kernel, TABLE if transposed else {}, given, b=b)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("transposed", [False, True])
def test_weight_only_formats(float_kernel, quantize, transposed):
    for m, n, k in SIZES:
        x = tensors(a=(m, k), b=(k, n), bias=(n,))
        x["b"] *= np.logspace(-3, 3, n, dtype=np.float32)
        x["b"][:, 1::9] = 0
        weights = oracle.dequantized(x["b"], quantize)
        b, weights = (x["b"].T, weights.T) if transposed else (x["b"], weights)
        given = x | {"b": stored(b, (1, len(b) // 2 + 1), quantize)}
        check_gemm(float_kernel, TABLE if transposed else {}, given, b=weights)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_weight_only_formats_in_windows_with_any_a(float_kernel, quantize):
    x = tensors("float16", a=(3, 70, 9), b=(70, 600))
    x["b"][5, 3], x["b"][40, 300] = np.nan, np.inf
    given = x | {"b": stored(x["b"], quantize=quantize)}
    kernel = replace(float_kernel, window_shape=(2, 5, 256))
    weights = oracle.dequantized(x["b"], quantize)
    check_gemm(kernel, {"gemm_info": {"transpose_a": True}}, given, b=weights)


@pytest.mark.parametrize(("quantize", "bound"), [("int8", 0.015), ("int4", 0.12)])
def test_weight_only_error_on_gaussian_weights(runtime, quantize, bound):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in [(4, 4096), (4096, 128)])
    exact = oracle.widen(a) @ oracle.widen(b)
    error = runtime.run(Gemm(), a=a, b=stored(b, quantize=quantize)) - exact
    assert bound / 10 < np.linalg.norm(error) / np.linalg.norm(exact) <= bound


@pytest.mark.parametrize(
    ("m", "n", "top_k"), [(1, 1, 1), (1, 5000, 10), (3, 17, 17), (7, 65, 1), (20, 700, 300)]
)
def test_top_k_breaks_ties_by_index(float_kernel, m, n, top_k):
    x = small_integers(a=(m, 24), b=(n, 24), bias=(n,))
    scores = oracle.gemm(TABLE, **x)[0].astype(np.float32)
    for b in (x["b"], stored(x["b"], (1, n // 2 + 1))):
        check_ranking(float_kernel, Gemm, TABLE, x | {"b": b}, scores, top_k)


@pytest.mark.parametrize("name", ["screened", "scan"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_top_k_of_a_large_table_is_a_search(name, dtype):
    """Unlike `search` itself, it ranks NaN last, and has no threshold."""
    subject = Subject(open_runtime("cpu"), "cpu", name)
    a, b = small_integers(dtype, a=(2, 2, 24), b=(2100, 24)).values()
    a[1, 0, 3], b[[5, 2000], 1], b[7, 2], a[0, 1] = np.nan, np.nan, np.inf, -abs(a[0, 1])
    b[100:, 0], a[0, 1, 0] = 40, -2  # Nearly all of one query's scores are negative.
    scores = oracle.gemm(TABLE, a, b)[0]
    for k in (1, 150, 2100):
        check_ranking(subject, Gemm, TABLE, {"a": a, "b": stored(b, (900,))}, scores, k, a.dtype)
    table, rows, deleted = edited(b[10:].repeat(2, 0)[:2500], np.random.default_rng(0))
    live = np.delete(np.arange(2500), deleted)
    _, places = oracle.top_k(oracle.gemm(TABLE, a[0], rows)[0][:, live], 9)
    for job in subject.jobs(Gemm, TABLE | {"top_k": 9}, {"a": a[0], "b": table}):
        assert (job.results["indices"] == live[places]).all()


def test_top_k_over_windows_batches_and_blocks_of_k(float_kernel):
    x = small_integers(a=(3, 9, 1300), b=(3, 1300, 600), c=(9, 600))
    scores = oracle.gemm({}, **x)[0].astype(np.float32)
    check_ranking(replace(float_kernel, window_shape=(2, 5, 256)), Gemm, {}, x, scores, 7)


def test_top_k_puts_nan_last_and_zeros_together(float_kernel):
    row = [np.nan, -np.inf, -0.0, np.inf, 0.0, np.nan, -1, 1e-30] * 5
    x = {"a": np.array([[1], [-1], [np.nan], [0]], np.float32), "b": np.array([row], np.float32)}
    scores = oracle.gemm({}, **x)[0].astype(np.float32)
    for top_k in (3, 33, 40):
        check_ranking(float_kernel, Gemm, {}, x, scores, top_k)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_top_k_ranks_scores_before_they_are_narrowed(float_kernel, dtype):
    x = small_integers(dtype, a=(24,), b=(24, 300)) | {"bias": np.full(300, 3000, np.float32)}
    check_ranking(float_kernel, Gemm, {}, x, oracle.gemm({}, **x)[0], 20, x["a"].dtype)


@pytest.mark.parametrize(
    ("dtype", "query", "rows"),
    [
        ("bfloat16", [1, 1], [[256, 0.25], [256, 0.75], [256, 0.5]]),
        ("float16", [300, 300], [[200, 200], [300, 300], [250, 250]]),
    ],
)
def test_top_k_tells_apart_scores_that_narrow_alike(float_kernel, dtype, query, rows):
    a, b = (np.array(each, oracle.numpy_dtype(dtype)) for each in ([query], rows))
    for table in (b, stored(b), stored(b, [1])):
        for job in float_kernel.jobs(Gemm, TABLE | {"top_k": 3}, {"a": a, "b": table}):
            assert job.results["indices"].tolist() == [[1, 2, 0]]


def test_top_k_of_rising_scores_and_of_an_empty_sum(float_kernel):
    x = {"a": np.ones((2, 1), np.float32), "b": np.arange(3000, dtype=np.float32)[None]}
    check_ranking(float_kernel, Gemm, {}, x, x["a"] * x["b"], 5)
    x = {"a": np.ones((2, 0), np.float32), "b": stored(np.ones((30, 0), np.float32))}
    check_ranking(float_kernel, Gemm, TABLE, x, np.zeros((2, 30), np.float32), 5)
    x = {"a": np.ones((0, 4), np.float32), "b": stored(np.ones((30, 4), np.float32))}
    check_ranking(float_kernel, Gemm, TABLE, x, np.zeros((0, 30), np.float32), 5)


@pytest.mark.parametrize("dtype", [None, "uint8", "int8"])
def test_top_k_of_integers(lowp_kernel, dtype):
    x = bytes_pair((5, 40), (400, 40)) | {"bias": np.full(400, 0 if dtype else 2**30, np.int32)}
    stage = dtype and {"type": "integer", "dtype": dtype, "multiplier": 1, "shift": 10}
    document = {"a_zero_point": 9, "gemm_info": {"transpose_b": True, "output_stage": stage}}
    given = x | {"b": stored(x["b"], (100,))}
    check_ranking(lowp_kernel, GemmLowp, document, given, oracle.gemmlowp(document, **x), 50)


@pytest.mark.parametrize("seed", range(4))
def test_an_edited_matrix(float_kernel, seed):
    """Deleted rows are zeros in a product, and are never ranked."""
    a, rows, bias, left = small_integers(a=(3, 20), b=(150, 20), bias=(150,), x=(2, 150)).values()
    table, rows, deleted = edited(rows, np.random.default_rng(seed), cuts=(70,) * (seed % 2))
    check_gemm(float_kernel, TABLE, {"a": a, "b": table, "bias": bias}, b=rows)
    check_gemm(float_kernel, {}, {"a": left, "b": table}, b=rows)
    check_gemm(float_kernel, {}, {"a": table, "b": a.T.copy()}, a=rows)
    live, k = np.delete(np.arange(150), deleted), (4, 150)[seed // 2]
    for alpha in (1, 0):
        values, places = oracle.top_k((alpha * a @ rows.T + bias)[:, live], min(k, len(live)))
        padding, document = [(0, 0), (0, k - values.shape[1])], TABLE | {"top_k": k, "alpha": alpha}
        for job in float_kernel.jobs(Gemm, document, {"a": a, "b": table, "bias": bias}):
            assert (job.results["values"] == np.pad(values, padding, constant_values=-np.inf)).all()
            assert (
                job.results["indices"] == np.pad(live[places], padding, constant_values=-1)
            ).all()


def test_deleted_rows_of_bytes_are_not_ranked(lowp_kernel):
    a, rows = bytes_pair((3, 20), (90, 20)).values()
    table, rows, deleted = edited(rows, np.random.default_rng(1))
    points, live = np.arange(90) - 40, np.delete(np.arange(90), deleted)
    values, places = oracle.top_k((a.astype(int) @ (rows.T - points))[:, live], len(live))
    document = TABLE | {"top_k": 90, "b_zero_point": points.tolist()}
    for job in lowp_kernel.jobs(GemmLowp, document, {"a": a, "b": table}):
        assert (job.results["values"][:, : len(live)] == values).all()
        assert (job.results["indices"] == np.c_[live[places], np.full((3, len(deleted)), -1)]).all()
