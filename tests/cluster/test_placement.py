"""Sharding and pricing, which need no processes."""

from collections import Counter

import numpy as np
import pytest

from engines.cluster import costs
from engines.cluster.engine import Sharded
from engines.cluster.messages import Abilities
from engines.cluster.shards import Shard, place_shards
from engines.kernel import Engine
from engines.ops.configs import Gemm
from engines.ops.request import Request, TensorSpec
from engines.runtime import Runtime
from tests.support.harness import open_runtime
from tests.support.plans import Planned


def holders(shards):
    return [each.holder for each in shards]


def test_shards_move_only_as_far_as_a_change_of_workers_calls_for():
    shards = [Shard(number, slice(0), 100) for number in range(64)]
    place_shards(shards, dict.fromkeys("abc", 1.0))
    first = holders(shards)
    place_shards(shards, dict.fromkeys("abc", 1.0))
    assert holders(shards) == first
    place_shards(shards, dict.fromkeys("abcd", 1.0))
    assert np.count_nonzero(np.array(holders(shards)) != first) <= 24
    assert all(set(holders(shards[start : start + 12])) == set("abcd") for start in range(52))
    place_shards(shards, {"a": 3.0, "d": 1.0})
    assert Counter(holders(shards))["a"] == pytest.approx(48, abs=2)


def priced(workers, link=1e9):
    """The real CPU, beside workers that are each as fast as it is."""
    cpu, cluster = open_runtime("cpu").engines[0], Engine("cluster")
    square = dict.fromkeys("ab", TensorSpec("float32", (2048, 2048)))
    speed = 2 * 2048**3 / Planned(Runtime([cpu]), Request.of(Gemm(), square)).chosen.seconds
    cluster.rates = costs.Rates(
        [Abilities([], 1 << 40, {"float32": speed}, speed / 100)] * workers, 1e-3, link
    )
    cluster.kernels = [Sharded(cluster)]
    return Runtime([cpu, cluster])


def chosen(runtime, m, n, k, stored=False):
    specs = {"a": TensorSpec("float32", (m, k)), "b": TensorSpec("float32", (k, n), stored=stored)}
    return Planned(runtime, Request.of(Gemm(top_k=1), specs)).chosen


@pytest.mark.parametrize(
    ("link", "size", "stored", "engine"),
    [
        (1e9, (64, 64, 64), False, "cpu"),
        (1e10, (8192, 8192, 8192), False, "cluster"),
        (1e7, (8192, 8192, 8192), False, "cpu"),
        (1e8, (256, 8_000_000, 384), True, "cluster"),
    ],
)
def test_auto_takes_the_cluster_where_it_wins(link, size, stored, engine):
    assert chosen(priced(8, link), *size, stored).kernel.engine.name == engine


def test_auto_takes_the_cluster_for_a_table_that_fits_nowhere_else(monkeypatch):
    assert chosen(priced(1, 1e6), 1, 1_000_000, 384, True).kernel.engine.name == "cpu"
    monkeypatch.setattr(open_runtime("cpu").engines[0], "stored_room", 1 << 30)
    assert chosen(priced(1, 1e6), 1, 1_000_000, 384, True).kernel.engine.name == "cluster"


def test_inline_windows_are_nearly_square():
    _, rows, columns = chosen(priced(8, 1e10), 8192, 8192, 8192).window_shape
    assert 0.5 < rows / columns < 2
    assert rows * columns <= 8192**2 / 8


def test_an_engine_that_is_replaced_after_a_fault_has_the_same_room():
    old, new = Engine("opencl"), Engine("opencl")
    runtime = Runtime([old])
    old.stored_room = 1 << 30
    runtime.replace(old, new)
    assert runtime.engines[0].stored_room == 1 << 30
