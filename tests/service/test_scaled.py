"""Scaled operands over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.jobs.support import until
from tests.service.stored import put
from tests.service.test_stored_operands import refused_alike
from tests.support import oracle
from tests.support.bodies import JSON, MULTIPART, SAFETENSORS, described, post, raw, result, typed
from tests.support.harness import tensors
from tests.support.scaled import E4M3, E5M2, FLOAT8_SLACK, scaled

A = tensors(a=(3, 70))["a"]


def assert_product(reply, a, b):
    out = result(reply)
    assert out.dtype == np.float32
    oracle.assert_close(out, *oracle.gemm({}, a, b), "float32")


def given(x, write):
    block = {"block": x.block} if x.block else {}
    return write(x.values) | {name: write(part) for name, part in x.parts.items()} | block


@pytest.mark.parametrize("engine", ["cpu", "opencl"])
def test_a_checkpoints_layer(http, engine):
    w = scaled(E4M3, (130, 70), [128, 32], scale="bfloat16")
    b = given(w, lambda x: put(http, x))
    document = {"b": b, "gemm_info": {"transpose_b": True}, "engine": engine}
    assert_product(post(http, "/v1/gemm", SAFETENSORS, {"a": A}, document), A, w.reals.T)
    assert_product(http.post("/v1/gemm", json=document | {"a": A.tolist()}), A, w.reals.T)


@pytest.mark.parametrize("engine", ["cpu", "opencl"])
def test_repeated_calls_in_fp8_each_bring_their_scales(http, engine):
    w = scaled(E4M3, (200, 256), [128, 128])
    document = {"gemm_info": {"transpose_b": True}, "engine": engine}
    document["a"] = {"attached": "a", "scale": {"attached": "a_scale"}, "block": [1, 128]}
    document["b"] = given(w, lambda x: put(http, x))
    for seed in range(1, 5):
        a = scaled(E4M3, (9, 256), [1, 128], seed=seed)
        reply = post(http, "/v1/gemm", SAFETENSORS, a.operands("a"), document)
        exact, mass = oracle.gemm({}, a.reals, w.reals.T)
        slack = FLOAT8_SLACK if reply.headers["Gemm-Kernel"] == "tensor_scaled" else 1
        oracle.assert_close(result(reply), exact, slack * mass, "float32")


@pytest.mark.parametrize(("form", "dtype"), [(SAFETENSORS, E5M2), (MULTIPART, "uint8")])
def test_everything_may_be_attached(http, form, dtype):
    a, b = scaled("int8", (3, 70), (3, 1)), scaled(dtype, (70, 19), (19,), "uint8")
    arrays = a.operands("a") | b.operands("b")
    document = {x: {"attached": x, "scale": {"attached": f"{x}_scale"}} for x in "ab"}
    document["b"]["zero_point"] = {"attached": "b_zero_point"}
    assert_product(post(http, "/v1/gemm", form, arrays, document), a.reals, b.reals)


def test_everything_may_be_json(http):
    a, b = scaled(E4M3, (3, 70)), scaled("uint8", (70, 19))
    document = {"a": typed(a.values), "b": typed(b.values) | {"scale": 0.25, "zero_point": 100}}
    reals = a.values, oracle.scaled(b.values, 0.25, 100)
    assert_product(http.post("/v1/gemm", json=document), *reals)


@pytest.mark.parametrize("form", [JSON, SAFETENSORS])
def test_fp8_is_stored_and_read_back(http, form):
    codes = np.arange(256, dtype=np.uint8).view(E4M3)
    data = [x if x == x else "NaN" for x in codes.astype(float).tolist()]
    assert http.put("/v1/tensors/codes", json={"dtype": E4M3, "data": data}).is_success
    reply = http.get("/v1/tensors/codes", headers={"Accept": form})
    if form == JSON:
        assert data in reply.json().values()
    else:
        assert reply.content[-256:-1] == codes.tobytes()[:-1]  # A NaN in JSON has no sign.


def test_bare_and_text_rows_take_the_dtype_of_an_fp8_tensor(http):
    put(http, np.zeros((1, 2), E5M2), "grown")
    assert http.post("/v1/tensors/grown/rows", json=[[1.1, -3]]).is_success
    assert http.post("/v1/tensors/grown/rows", **raw("0.5,7\n2,4\n", "text/csv")).is_success
    assert http.patch("/v1/tensors/grown", json={"rows": [0], "values": [[6, 5]]}).is_success
    out = result(http.post("/v1/gemm", json={"a": {"tensor": "grown"}, "b": [[1, 0], [0, 1]]}))
    assert out.tolist() == [[6, 5], [1, -3], [0.5, 7], [2, 4]]
    assert (
        http.post(
            "/v1/tensors/grown/rows", json={"dtype": "complex", "data": [[[1, 2]]]}
        ).status_code
        == 422
    )


def test_a_job_keeps_the_scale_that_it_was_given(http):
    w = scaled("int8", (70, 19), [32, 4], "int8")
    document = {"a": typed(A), "b": given(w, lambda x: put(http, x))}
    job = http.post("/v1/gemm", json=document, headers={"Prefer": "respond-async"})
    assert job.status_code == 202
    put(http, 0 * w.parts["scale"], document["b"]["scale"]["tensor"])
    until(lambda: http.get(job.headers["Location"]).json()["state"] == "done")
    assert_product(http.get(job.headers["Location"] + "/result"), A, w.reals)


def test_a_new_scale_is_never_served_an_old_form(http):
    w = scaled("int8", (70, 19)).values
    b = put(http, w) | {"scale": {"tensor": "changing"}}
    for scale in np.float32([[1] * 19, [2] * 19, range(19)]):
        put(http, scale, "changing")
        attached = {"b": b | {"scale": {"attached": "s"}}}
        for arrays, document in [({"a": A}, {"b": b}), ({"a": A, "s": scale}, attached)] * 2:
            assert_product(post(http, "/v1/gemm", SAFETENSORS, arrays, document), A, w * scale)


def test_values_and_scales_may_be_results_of_steps(http):
    x, w = scaled("int8", (3, 70), (3, 1)), scaled("int8", (19, 70), (19, 1))
    steps = [
        {"id": "x", "op": "view", "a": {"attached": "x"}},
        {"id": "s", "op": "view", "a": put(http, w.parts["scale"].ravel()), "reshape": [-1, 1]},
        {
            "id": "out", "op": "gemm", "gemm_info": {"transpose_b": True},
            "a": {"step": "x", "scale": {"attached": "by"}},
            "b": put(http, w.values) | {"scale": {"step": "s"}},
        },
    ]  # fmt: skip
    arrays = {"x": x.values, "by": x.parts["scale"]}
    reply = post(http, "/v1/chain", SAFETENSORS, arrays, {"steps": steps})
    assert_product(reply, x.reals, w.reals.T)
    assert http.put("/v1/chains/scaled", json={"steps": steps}).is_success
    inputs = {"x": typed(x.values), "by": x.parts["scale"].tolist()}
    reply = http.post("/v1/chain", json={"chain": "scaled", "inputs": inputs})
    assert_product(reply, x.reals, w.reals.T)


def test_callers_who_wait_together_keep_their_own_scales(http):
    w = scaled("int8", (70, 19), (19,))
    b, of_rows = given(w, lambda x: put(http, x)), np.float32([[1], [2], [3]])
    a = {"attached": "a", "scale": put(http, of_rows)}

    def call(seed):
        x = scaled(E4M3, (3, 70), seed=seed).values
        for document, reals in (({"b": b}, x), ({"a": a, "b": b}, oracle.scaled(x, of_rows))):
            assert_product(post(http, "/v1/gemm", SAFETENSORS, {"a": x}, document), reals, w.reals)

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(call, range(32)))


def test_descriptions_are_enough_for_a_dry_run(http):
    b = described(E4M3, 256, 128) | {"scale": described("float32", 2, 1), "block": [128, 128]}
    document = {"a": described("bfloat16", 4, 256), "b": b}
    assert http.post("/v1/gemm/validate", json=document).json()["out"]["dtype"] == "bfloat16"
    assert http.post("/v1/gemm/benchmark", json=document | {"repeat": 1}).json()["ops_per_second"]


@pytest.mark.parametrize(
    ("changes", "code", "field"),
    [
        ({"scale": [1, 2, 3]}, "scale.shape", "b.scale"),
        ({"scale": 1, "block": [32, 4]}, "scale.shape", "b.scale"),
        ({"scale": 1, "block": [0, 4]}, "field.value", "b.block[0]"),
        ({"scale": 1, "block": 32}, "field.value", "b.block"),
        ({"scale": None}, "field.value", "b.scale"),
        ({"scale": "x"}, "field.value", "b.scale"),
        ({"scale": {"attached": "s"}}, "field.missing", "b.scale.attached"),
        ({"scale": {"step": "s"}}, "field.unknown", "b.scale.step"),
        ({"scale": {"dtype": "float32", "data": 1, "scale": 1}}, "field.unknown", "b.scale.scale"),
        ({"scale": 1, "quantize": "int4"}, "b.quantize", "b.quantize"),
        ({"zero_point": 1}, "field.missing", "b.scale"),
        ({"scales": 1}, "field.unknown", "b.scales"),
    ],
)
def test_refusals(http, changes, code, field):
    b = put(http, np.ones((70, 19), np.int8), "refused") | changes
    assert refused_alike(http, "gemm", {"a": A.tolist(), "b": b}) == (code, field)


@pytest.mark.parametrize(
    ("op", "changes", "code", "field"),
    [
        ("gemm", {"a": {"dtype": E4M3, "data": [[500]]}}, "field.value", "a.data"),
        ("gemm", {"a": {"dtype": E4M3, "data": [["Infinity"]]}}, "field.value", "a.data"),
        ("gemm", {"b_block": [1, 1]}, "field.unknown", "b_block"),
        ("gemm", {"b_scale": 2}, "field.unknown", "b_scale"),
        ("gemm", {"c": {"dtype": "int8", "data": 1, "scale": 2}}, "field.unknown", "c.scale"),
        ("add", {"a": {"dtype": "int8", "data": 1, "scale": 2}}, "field.unknown", "a.scale"),
    ],
)
def test_only_a_and_b_of_gemm_have_scales(http, op, changes, code, field):
    assert refused_alike(http, op, {"a": [[1]], "b": [[1]]} | changes) == (code, field)
