"""Saved chains: kept like tensors, checked when saved, merged across callers, and models of /v2."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gemm_client import Client

from engines.ops.configs import Add, Gemm, Normalize, Search, Softmax, Take, View
from engines.ops.request import TensorSpec
from tests.store.support import storing
from tests.support.attention import assert_attended, attended
from tests.support.bodies import described, refusal
from tests.support.harness import open_runtime, tensors
from tests.support.plans import chain_of

W, WIDE = tensors(w=(9, 4), wide=(600, 600)).values()
X, STORED = {"attached": "x"}, {"tensor": "w"}
ROWS = {"id": "rows", "op": "take", "a": STORED, "indices": X}
PATH = "/v1/chains/c"


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with storing(tmp_path_factory.mktemp("data")) as own:
        yield own


@pytest.fixture
def client(http):
    with Client(str(http.base_url)) as own:
        own.put("w", W)
        yield own


def run(http, inputs, **fields):
    return http.post("/v1/chain", json={"chain": "c", "inputs": inputs} | fields)


def test_its_life(http, client):
    http.delete(PATH)
    first = http.put(PATH, json={"steps": [ROWS]})
    assert (first.status_code, first.json()["inputs"]) == (201, ["x"])
    assert http.get(PATH).json() == {"steps": [ROWS]}
    assert http.get("/v1/chains").json() == {"chains": [first.json()]}
    assert np.array_equal(np.float32(run(http, {"x": [2]}).json()["rows"]["data"]), W[[2]])
    client.put("w", 2 * W)
    assert np.array_equal(client.run_chain("c", {"x": np.int32([2])}).out, 2 * W[[2]])
    doubled = {"steps": [{"id": "y", "op": "add", "a": X, "alpha": 2}]}
    assert refusal(http.put(PATH, json=doubled, headers={"If-None-Match": "*"}), 412)
    assert (
        http.put(PATH, json=doubled, headers={"If-Match": first.headers["ETag"]}).status_code == 200
    )
    assert client.run_chain("c", {"x": np.int32([2])}).out == [4]
    assert http.delete(PATH).status_code == 204
    assert refusal(run(http, {"x": 1}), 404)["code"] == "chain.unknown"


def test_no_route_of_tensors_reaches_it(http, client):
    http.put(PATH, json={"steps": [ROWS]})
    assert [each["name"] for each in client.tensors()] == ["w"]
    assert not client.tensors("~")
    client.delete_all("~")
    assert refusal(http.delete("/v1/tensors/~c"), 422)["code"] == "tensor.name"
    assert refusal(http.post("/v1/view", json={"a": {"tensor": "~c"}}), 422)
    assert http.get(PATH).status_code == 200


@pytest.mark.parametrize(
    ("step", "status", "field"),
    [
        ({"op": "gemm", "b": STORED}, 422, "steps.1.b"),
        ({"op": "gemm", "b": {"tensor": "absent"}}, 404, "steps.1.b.tensor"),
        ({"op": "normalize", "weight": [1, 2]}, 422, "steps.1.weight"),
        ({"op": "add", "b": [1, 2]}, 422, "steps.1.b"),
        ({"op": "view", "reshape": [0, -1], "permute": [0, 2, 1]}, 422, "steps.1.permute"),
        ({"op": "softmax", "scael": 2}, 422, "steps.1.scael"),
        ({"op": "softmax", "mask": {"step": "later"}}, 422, "steps.1.mask.step"),
    ],
)
def test_one_that_cannot_work_is_refused(http, client, step, status, field):
    steps = [ROWS, {"id": "y", "a": {"step": "rows"}} | step]
    assert refusal(http.put("/v1/chains/bad", json={"steps": steps}), status)["field"] == field


@pytest.mark.parametrize(
    ("inputs", "fields", "field"),
    [
        ({}, {}, "steps.0.indices.attached"), ({"x": 1, "z": 1}, {}, "inputs.z"),
        ({"x": [9]}, {}, "indices"), ({"x": 1}, {"steps": [ROWS]}, "chain"), ([], {}, "inputs"),
    ],
)  # fmt: skip
def test_a_bad_run(http, client, inputs, fields, field):
    http.put(PATH, json={"steps": [ROWS]})
    assert refusal(run(http, inputs, **fields), 422)["field"] == field


def test_inputs_of_any_chain_and_dry_runs(http, client):
    reply = http.post("/v1/chain", json={"steps": [ROWS], "inputs": {"x": -1}})
    assert reply.json()["rows"]["data"] == [0] * 4
    http.put(PATH, json={"steps": [ROWS]})
    request = {"chain": "c", "inputs": {"x": {"dtype": "int64", "shape": [50]}}}
    assert http.post("/v1/chain/validate", json=request).json()["out"]["shape"] == [50, 4]
    assert http.post("/v1/chain/benchmark", json=request).json()["steps"][0]["id"] == "rows"


def test_a_bare_input_is_a_mask_wherever_a_view_of_it_is(http):
    steps = [
        {"id": "row", "op": "view", "a": X, "reshape": [1, -1]},
        {"id": "real", "op": "add", "a": {"step": "row"}, "out": {"dtype": "float32"}},
        {"id": "y", "op": "softmax", "a": {"step": "real"}, "mask": {"step": "row"}},
    ]
    assert http.put(PATH, json={"steps": steps}).is_success
    assert run(http, {"x": [1, 0, 1]}).json()["y"]["data"] == [[0.5, 0, 0.5]]


def test_a_job_keeps_the_chain_that_it_was_given(http, client):
    http.put(PATH, json={"steps": [ROWS]})
    request = {"chain": "c", "inputs": {"x": 3}}
    job = http.post("/v1/chain", json=request, headers={"Prefer": "respond-async"}).json()
    http.delete(PATH)
    assert np.array_equal(client.wait(job["id"], progress=False).out, W[3])


def test_it_is_a_model_of_v2(http, client):
    http.put(PATH, json={"steps": [ROWS]})
    model = http.get("/v2/models/c").json()
    assert model["inputs"] == [{"name": "x", "datatype": "INT64", "shape": [-1, -1]}]
    assert model["outputs"] == [{"name": "rows", "datatype": "FP32", "shape": [-1, 4]}]
    assert "c" in [each["name"] for each in http.post("/v2/repository/index").json()]
    inputs = [{"name": "x", "datatype": "INT64", "shape": [1], "data": [5]}]
    parameters = {"request": json.dumps({"engine": "cpu"}), "timeout": 10**8}
    reply = http.post("/v2/models/c/infer", json={"inputs": inputs, "parameters": parameters})
    assert np.array_equal(np.float32(reply.json()["outputs"][0]["data"]), W[5])


def test_callers_merge_and_each_gets_its_own(client):
    client.put("wide", WIDE)
    wide = client.tensor("wide")
    x = wide[client.input("x", "int64", (None, None))] @ wide + WIDE[0]
    client.save_chain("attend", (x @ x.mT).softmax(0.01) @ x, engine="cpu")

    def call(seed):
        ids = np.random.default_rng(seed).integers(0, 600, (1 + seed % 2, 30 + seed % 3 // 2))
        return ids, client.run_chain("attend", {"x": ids})

    with ThreadPoolExecutor(16) as threads:
        answers = [*threads.map(call, range(160))]
    assert any(result.merged > 1 for _, result in answers)
    for ids, result in answers:
        x = np.float64(WIDE[ids]) @ WIDE + WIDE[0]
        powers = np.exp(0.01 * (x @ x.mT - (x @ x.mT).max(-1, keepdims=True)))
        np.testing.assert_allclose(
            result.out, powers / powers.sum(-1, keepdims=True) @ x, atol=1e-3
        )
    client.delete("wide")


def test_attention_is_fused_for_runs_dry_runs_and_merged_callers(http, client):
    x, mask = (
        client.input("x", "float32", (None, None, 64)),
        client.input("mask", "bool", (None,) * 4),
    )
    q, k, v = (x.reshape(None, None, 4, 16).swapaxes(1, 2) for _ in range(3))
    heads = (q @ k.mT / 4).softmax(mask=mask) @ v
    client.save_chain("c", heads.swapaxes(1, 2).reshape(None, None, -1), engine="cpu")

    def call(seed):
        given = tensors(seed=seed, x=(1, 300, 64), mask=(1, 1, 1, 300))
        return (given := given | {"mask": given["mask"] > 0}), client.run_chain("c", given)

    with ThreadPoolExecutor(16) as threads:
        answers = [*threads.map(call, range(96))]
    assert any(result.merged > 1 for _, result in answers)
    for given, result in answers:
        split = given["x"].reshape(1, 300, 4, 16).swapaxes(1, 2)
        expected = attended(split, split, split, given["mask"], 0.25).swapaxes(1, 2)
        assert_attended(result.out, expected.reshape(1, 300, 64))
        assert "attention" in result.kernel
    inputs = {"x": described("float32", 2, 9, 64), "mask": described("bool", 2, 1, 1, 9)}
    for route in ("estimate", "benchmark"):
        reply = http.post(f"/v1/chain/{route}", json={"chain": "c", "inputs": inputs})
        assert reply.status_code == 200, reply.text
        assert '"attention"' in reply.text


@pytest.mark.parametrize(
    ("config", "operands", "shape", "stacks"),
    [
        (Gemm(), {"a": "x", "b": "square"}, (1, 1), True),
        (Gemm(), {"a": "square", "b": "x"}, (1, 1), False),
        (Gemm(), {"a": "x", "b": "x"}, (1, 1), False),
        (Gemm(), {"a": "x", "b": "x"}, (1, 1, 1), True),
        (Gemm(), {"a": "x", "b": "square"}, (1,), False),
        (Gemm(gemm_info={"transpose_a": True}), {"a": "x", "b": "square"}, (1, 1), False),
        (Add(), {"a": "x", "b": "column"}, (1, 3), False),
        (Add(), {"a": "x", "b": "square"}, (1,), False),
        (Add(), {"a": "square"}, (1, 1), False),
        (Normalize(), {"a": "x"}, (1,), False),
        (Softmax(causal=True), {"a": "x"}, (1, 3), False),
        (Softmax(causal=True), {"a": "x"}, (1, 3, 3), True),
        (View(reshape=(0, -1)), {"a": "x"}, (1, 3, 3), True),
        (View(reshape=(1, -1)), {"a": "x"}, (1, 3, 3), False),
        (View(slice=((0, 1),)), {"a": "x"}, (1, 3), False),
        (View(permute=(1, 0)), {"a": "x"}, (1, 1), False),
        (Take(), {"a": "x", "indices": "numbers"}, (1, 3), False),
        (Search(), {"a": "x", "b": "square", "only": "numbers"}, (1, 1), True),
        (Search(), {"a": "x", "b": "x"}, (1, 1), False),
    ],
)
def test_only_steps_that_keep_callers_apart_stack(config, operands, shape, stacks):
    shapes = {"x": shape, "square": (1, 1), "column": (2, 1)}
    specs = [(x, TensorSpec("float32", y)) for x, y in shapes.items()]
    specs.append(("numbers", TensorSpec("int64", (1,))))
    executable = open_runtime("cpu").plan(chain_of((config, operands)), tuple(specs))
    executable.check()
    assert executable.can_stack(frozenset("x")) == stacks
