"""A folded chain must give what its steps would, and only what may be folded is."""

import numpy as np
import pytest

from engines.ops.configs import Add, Gemm, Mul, View
from engines.ops.request import Request
from engines.runtime import Runtime
from tests.engines.test_rowwise_conformance import softmax
from tests.support import oracle
from tests.support.availability import engines_to_test
from tests.support.harness import open_runtime, stored, tensors
from tests.support.plans import chain_of, start_graph

PRODUCT = Gemm(), {"a": "x", "b": "w"}
SWAP = View(permute=(1, 0))
SHAPES = {
    "x": (5, 7),
    "w": (7, 9),
    "row": (9,),
    "full": (5, 9),
    "column": (5, 1),
    "deep": (2, 5, 9),
}


@pytest.fixture(params=[x for x in engines_to_test() if x in ("cpu", "opencl")])
def runtime(request):
    return Runtime(open_runtime(request.param).engines[:1])


def step_by_step(steps, given):
    values = {name: x.astype(np.float64) for name, x in given.items()}
    for place, (config, sources) in enumerate(steps):
        document = config.model_dump(exclude_unset=True, exclude_none=True)
        operands = {name: values[x] for name, x in sources.items()}
        if config.op == "view":
            x = operands["a"][tuple(slice(*each or [None]) for each in config.slice)]
            values[place] = x.reshape(config.reshape or x.shape).transpose(
                config.permute or range(len(config.reshape or x.shape))
            )
        elif config.op == "softmax":
            values[place] = softmax(**operands, scale=config.scale, causal=config.causal)
        else:
            values[place] = getattr(oracle, config.op)(document, **operands)[0]
    return values


def launched(runtime, steps, given, keep=(), outputs=None, tolerance=1e-5):
    """The operations that are left to run, once repeated jobs have proved right."""
    expected, outputs = step_by_step(steps, given), outputs or {"out": len(steps) - 1}
    given, graph = given | {x: stored(given[x]) for x in keep}, chain_of(*steps, outputs=outputs)
    for _ in range(4):
        job, executable = start_graph(runtime, graph, given)
        for name, result in job.finish().items():
            wanted = expected[outputs[name]]
            assert result.shape == wanted.shape
            np.testing.assert_allclose(result.astype("f8"), wanted, tolerance, tolerance)
    busy = (x for x in executable.steps if not (x.is_empty or x.plan.problem.is_copy))
    return [x.request.config.op for x in busy]


@pytest.mark.parametrize(
    ("sums", "left"),
    [
        ([(Add(), {"a": 0, "b": "row"})], 0),
        ([(Add(alpha=-2.5), {"a": "row", "b": 0})], 0),
        ([(Add(beta=3, activation="relu"), {"a": 0, "b": "column"})], 0),
        ([(Add(), {"a": 0, "b": "row"}), (Add(), {"a": "full", "b": 1}),
          (Add(activation={"function": "leaky_relu", "a": 0.3}), {"a": 2})], 0),
        ([(Add(), {"a": 0, "b": "full"}), (Add(), {"a": 1, "b": "column"})], 1),
        ([(Add(activation="tanh"), {"a": 0}), (Add(), {"a": 1, "b": "row"})], 1),
        ([(Add(alpha=2), {"a": 0, "b": "row"})], 1),
        ([(Add(), {"a": 0, "b": 0})], 1),
        ([(Add(), {"a": 0, "b": "deep"})], 1),
        ([(Add(), {"a": "full", "b": "full"}), (Add(), {"a": 0, "b": 1})], 2),
        ([(Add(), {"a": 0, "b": "row"}), (Add(), {"a": 1, "b": 0})], 2),
        ([(Add(kernel="add"), {"a": 0, "b": "row"})], 1),
        ([(Add(out={"dtype": "float64"}), {"a": 0, "b": "row"})], 1),
    ],
)  # fmt: skip
def test_sums_after_a_product(runtime, sums, left):
    assert launched(runtime, [PRODUCT, *sums], tensors(**SHAPES)) == ["gemm"] + ["add"] * left


def test_a_sum_of_two_products_goes_into_the_later(runtime):
    steps = [PRODUCT, (Gemm(alpha=3), PRODUCT[1]), (Add(alpha=0.5), {"a": 0, "b": 1})]
    assert launched(runtime, steps, tensors(**SHAPES)) == ["gemm", "gemm"]


def test_a_product_that_is_an_output_keeps_its_own_value(runtime):
    steps, outputs = [PRODUCT, (Add(), {"a": 0, "b": "row"})], {"product": 0, "sum": 1}
    assert launched(runtime, steps, tensors(**SHAPES), outputs=outputs) == ["gemm", "add"]


def test_graphs_that_share_an_executable_keep_their_own_factors(runtime):
    for alpha, beta in [(2.5, 3.5), (-1.5, 0.25), (2.5, 0)]:
        steps = [(Gemm(alpha=alpha), PRODUCT[1]), (Add(beta=beta), {"a": 0, "b": "full"})]
        assert len(launched(runtime, steps, tensors(**SHAPES))) == (1 if beta else 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_residual_of_16_bits_stays_in_its_run(runtime, dtype):
    steps = [PRODUCT, (Gemm(), {"a": 0, "b": "v"}), (Add(), {"a": 1, "b": 0})]
    given = tensors(dtype, x=(5, 7), w=(7, 9), v=(9, 9))
    assert launched(runtime, steps, given, tolerance=0.1) == ["gemm", "gemm"]
    assert len(start_graph(runtime, chain_of(*steps), given)[1].compiled) == 1


@pytest.mark.parametrize("keep", [(), ("x", "w")])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_transpositions_before_a_product(runtime, keep, is_transposed):
    info = {"transpose_a": is_transposed, "transpose_b": is_transposed}
    steps = [(SWAP, {"a": "x"}), (SWAP, {"a": "w"}), (Gemm(gemm_info=info), {"a": 0, "b": 1})]
    given = tensors(x=(5, 7), w=(7, 9)) if is_transposed else tensors(x=(7, 5), w=(9, 7))
    assert launched(runtime, steps, given, keep) == ["gemm"]
    assert launched(runtime, steps, given, keep, {"out": 2, "x": 0}) == ["view", "gemm"]


@pytest.mark.parametrize(("permute", "left"), [((0, -1, 1), []), ((2, 1, 0), ["view"])])
def test_only_the_last_two_axes_are_a_transposition(runtime, permute, left):
    steps = [(Add(), {"a": "x", "b": "x"}), (View(permute=permute), {"a": 0})]
    steps += [(Gemm(), {"a": 1, "b": 1}), (Add(), {"a": 2, "b": 0})]
    assert launched(runtime, steps, tensors(x=(4, 4, 4))) == ["add", *left, "gemm"]


def test_a_violation_is_of_the_step_as_it_was_written(runtime):
    graph = chain_of(PRODUCT, (Add(), {"a": 0, "b": "x"}))
    executable = runtime.plan(graph, Request.of(Mul(), tensors(**SHAPES)).specs)
    assert [x.code for x in executable.violations] == ["add.broadcast"]
