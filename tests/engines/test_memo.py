"""A memo holds no more than its budget, whatever the sizes of its entries."""

import tracemalloc

import pytest

from engines.memo import memo
from engines.ops.configs import GemmLowp
from engines.ops.request import Request, TensorSpec

BUDGET = 1 << 20


def request_with_zero_points(seed):
    config = GemmLowp(b_zero_point=tuple(range(1000 + seed, 3000 + seed)))
    return Request.of(config, {"a": TensorSpec("int8", (1, 1))})


@pytest.mark.parametrize(
    ("key_of", "function"),
    [
        (int, float),
        (lambda seed: str(seed) * 10_000, len),
        (int, lambda seed: {str(place): [seed] for place in range(300)}),
        (request_with_zero_points, id),
    ],
    ids=["tiny", "long-keys", "large-results", "per-channel"],
)
def test_a_memo_stays_near_its_budget(key_of, function):
    remembered = memo(function, BUDGET)
    tracemalloc.start()
    try:
        for seed in range(40_000 if function is float else 200):
            remembered(key_of(seed))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * BUDGET


def test_a_result_is_computed_once_while_there_is_room():
    calls = []
    remembered = memo(lambda key: calls.append(key) or key * 2)
    assert [remembered(key) for key in (1, 2, 1, 2, 1)] == [2, 4, 2, 4, 2]
    assert calls == [1, 2]


def test_a_cycle_a_little_over_the_budget_mostly_hits():
    calls = []
    remembered = memo(lambda key: calls.append(key) or 1, BUDGET, lambda _: BUDGET // 100)
    for key in [*range(110)] * 20:
        remembered(key)
    assert 110 < len(calls) < 110 * 20 / 2
