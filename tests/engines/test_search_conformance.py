"""Every kernel of `search`, under every plan, against a ranking in float64."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.errors import InvalidRequestError
from engines.ops.configs import Search
from engines.ops.request import Request, TensorSpec
from tests.support.edits import edited
from tests.support.harness import open_runtime, stored, tensors
from tests.support.neighbours import assert_neighbours
from tests.support.plans import Planned

METRICS = "dot", "cosine", "l2"


def check(subject, document, a, b, table=None, **filters):
    """`table` is `b` as it is stored, with its deleted rows."""
    operand, deleted = table or (b, ())
    jobs = [*subject.jobs(Search, document, {"a": a, "b": operand, **filters})]
    assert jobs
    for job in jobs:
        assert_neighbours(job.results, a, b, deleted=deleted, **document, **filters)
    return jobs[0].results


def hard_tables(rng, n, depth):
    x = rng.standard_normal((n, depth))
    yield "plain", x
    yield "outlier rows", x * np.where(rng.random((n, 1)) < 0.05, 1e6, 1)
    yield "outlier dimensions", x * np.where(np.arange(depth) % 11 == 3, 3e3, 1)
    yield "any norms", x * 10 ** rng.uniform(-18, 18, (n, 1))
    yield "huge", x * 1e18
    yield "tiny", x * 1e-21
    yield "subnormal", x * 1e-42
    yield "a common offset", x + 1e4
    yield "near-duplicates", x[rng.integers(0, 3, n)] + 1e-5 * x
    yield "duplicates", x[rng.integers(0, 7, n)]
    yield "whole numbers", rng.integers(-1, 2, (n, depth))
    yield "zero rows", x * (rng.random((n, 1)) < 0.5)
    yield (
        "not finite",
        np.where(rng.random(x.shape) < 0.01, rng.choice([np.nan, np.inf], x.shape), x),
    )


@pytest.mark.parametrize("metric", METRICS)
def test_hard_tables(search_kernel, metric):
    rng = np.random.default_rng(0)
    for name, rows in hard_tables(rng, 700, 37):
        b = rows.astype(np.float32)
        with np.errstate(all="ignore"):
            near = b[:4] * (1 + 1e-3 * rng.standard_normal((4, 37), np.float32))
        a = np.concatenate([b[4:7], near, rng.standard_normal((3, 37), np.float32), 0 * near[:1]])
        print(name)
        check(search_kernel, {"metric": metric, "k": 5}, a, b, (stored(b, (300, 301)), ()))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scale", [1e-140, 1, 1e140])
def test_float64_is_ranked_beyond_float32(search_kernel, metric, scale):
    x = np.random.default_rng(1).standard_normal((400, 20))
    b = scale * (x[0] + 1e-5 * x)
    assert check(search_kernel, {"metric": metric}, b[:3], b)["values"].dtype == np.float64


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "uint8", "int8"])
def test_dtypes(search_kernel, dtype):
    own, b = tensors(dtype, a=(4, 50), b=(333, 50)).values()
    for a, metric in ((own, "l2"), (tensors(a=(2, 50))["a"], "cosine")):
        check(search_kernel, {"metric": metric}, a, b)


@settings(max_examples=25)
@given(
    m=st.sampled_from([1, 2, 3, 4, 5, 6, 7, 9, 100]),
    n=st.sampled_from([1, 7, 8, 15, 16, 17, 63, 64, 65, 255, 257, 1100]),
    depth=st.sampled_from([1, 3, 4, 15, 16, 17, 33, 130]),
    k=st.sampled_from([1, 2, 10, 300]),
)
def test_sizes_around_edges(search_kernel, m, n, depth, k):
    check(search_kernel, {"k": k}, *tensors(a=(m, depth), b=(n, depth)).values())


def test_windows(search_kernel):
    a, b = tensors(a=(11, 24), b=(900, 24)).values()
    only = np.random.default_rng(0).random((11, 900)) < 0.3
    check(replace(search_kernel, window_shape=(1, 4, 256)), {"metric": "l2"}, a, b, only=only)


@pytest.mark.parametrize(
    ("a", "b"),
    [((5,), (9, 5)), ((2, 3, 5), (9, 5)), ((0, 5), (9, 5)), ((2, 5), (0, 5)), ((2, 0), (9, 0))],
)
@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_vectors_batches_and_empty_axes(search_kernel, a, b, metric):
    a, b = tensors(a=a, b=b).values()
    for table in (None, (stored(b), ())):
        check(search_kernel, {"metric": metric, "k": 12}, a, b, table, skip=np.int64([]))


def test_a_row_is_at_distance_0_from_itself_and_its_twins_follow_in_order(search_kernel):
    b = np.tile(1e3 + tensors(b=(97, 45))["b"], (5, 1))
    found = check(search_kernel, {"metric": "l2", "k": 5}, b[:9], b, (stored(b, (100, 333)), ()))
    assert found["values"].tobytes() == bytes(9 * 5 * 4)
    assert (found["indices"] == np.arange(9)[:, None] + 97 * np.arange(5)).all()


FILTERS = [
    {"only": np.int32([5, 499, 5, 77, -1])},
    {"only": np.int64([])},
    {"only": np.array(3)},
    {"only": np.arange(500) % 2 == 0},
    {"only": np.ones(123, bool), "skip": np.arange(60, dtype=np.uint16)},
    {"skip": np.ones(490, bool)},
    {"only": np.arange(28).reshape(7, 4) * 17, "skip": np.arange(500) % 3 == 0},
    {"skip": np.random.default_rng(0).random((7, 444)) < 0.9},
    {"only": np.full(500, 128, np.uint8).view(bool)},
]


@pytest.mark.parametrize("filters", FILTERS)
def test_filters(search_kernel, filters):
    a, b = tensors(a=(7, 19), b=(500, 19)).values()
    for table in (None, (stored(b, (70, 401)), ())):
        check(search_kernel, {"k": 6}, a, b, table, **filters)


@settings(max_examples=20)
@given(seed=st.integers(0, 999), only=st.sampled_from([None, (6,), (4, 9)]), skips=st.booleans())
def test_short_lists_on_edited_tables(search_kernel, seed, only, skips):
    """They repeat, meet each other and the patches, and lie at the edges of pieces and windows."""
    rng = np.random.default_rng(seed)
    b = rng.integers(-2, 3, (700, 9)).astype(np.float32)
    table, b, deleted = edited(b, rng, cuts=(100, 130))
    pool = [-1, 0, 99, 100, 255, 256, 699, *deleted[:2], *(x.numbers[0] for x in table.patches)]
    filters = {"only": rng.choice(pool, only)} if only else {}
    filters |= {"skip": rng.choice(pool, (4, 3))} if skips or not only else {}
    kernel = replace(search_kernel, window_shape=(1, 3, 256) if seed % 2 else None)
    check(
        kernel,
        {"metric": "l2", "k": 700 if seed % 3 else 2},
        b[pool[-4:]],
        b,
        (table, deleted),
        **filters,
    )


def test_lists_for_each_query_take_no_memory_for_each_row():
    table = TensorSpec("float32", (10**7, 32), stored=True, runs=(10**7,))
    for name in ("only", "skip"):
        specs = {"a": TensorSpec("float32", (1000, 32)), "b": table}
        request = Request.of(Search(), specs | {name: TensorSpec("int64", (1000, 50))})
        assert Planned(open_runtime("cpu"), request).executable.memory_bytes < 10**7


@pytest.mark.parametrize("number", [-2, 500, 2**40])
def test_a_filter_may_name_only_rows_that_exist(search_kernel, number):
    a, b = tensors(a=(7, 19), b=(500, 19)).values()
    with pytest.raises(InvalidRequestError, match=f"skip holds {number}, but b has 500 rows"):
        check(search_kernel, {}, a, b, skip=np.int64([1, number]))


@pytest.mark.parametrize("metric", METRICS)
def test_a_value_that_was_returned_is_a_threshold_that_keeps_its_row(search_kernel, metric):
    a, b = tensors(a=(30,), b=(600, 30)).values()
    best = check(search_kernel, {"metric": metric}, a, b)
    for place, value in enumerate(best["values"].tolist()[:6]):
        found = check(search_kernel, {"metric": metric, "threshold": value}, a, b)
        assert found["indices"].tolist() == [*best["indices"][: place + 1], *[-1] * (9 - place)]


def test_a_k_of_far_more_than_the_rows(search_kernel):
    check(search_kernel, {"k": 70_000}, *tensors(a=(1, 4), b=(50, 4)).values())


@settings(max_examples=12)
@given(seed=st.integers(0, 999), metric=st.sampled_from(METRICS), k=st.sampled_from([3, 400]))
def test_edited_tables(search_kernel, seed, metric, k):
    rng = np.random.default_rng(seed)
    b = rng.integers(-2, 3, (300, 9)).astype(np.float32)
    table, b, deleted = edited(b, rng, cuts=(100, 130))
    filters = {"skip": rng.random((4, 280)) < 0.3} if seed % 2 else {}
    check(search_kernel, {"metric": metric, "k": k}, b[::75] + 1, b, (table, deleted), **filters)
