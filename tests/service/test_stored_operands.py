"""Stored tensors as operands, `top_k` and `store_as`."""

import httpx
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.service.stored import assert_results, best, put, whole_numbers
from tests.support.bodies import JSON, MULTIPART, NPY, SAFETENSORS, described, post, refusal, result
from tests.support.server import serve

A, B = whole_numbers(3, 17), whole_numbers(17, 65)


@pytest.fixture(scope="module")
def b(http):
    return put(http, B)


def refused_alike(http, op, document):
    """The deciding violation, once validate has agreed with the run."""
    reply, verdict = (http.post(f"/v1/{op}{x}", json=document) for x in ("", "/validate"))
    first = refusal(reply, 422)
    assert verdict.json()["valid"] is False
    assert verdict.json()["violations"] == reply.json()["violations"]
    return first["code"], first["field"]


@pytest.mark.parametrize("engine", ["cpu", "opencl"])
def test_every_operand_may_be_stored(http, b, engine):
    c, bias = whole_numbers(3, 65), whole_numbers(65)
    document = {"a": put(http, A), "b": b, "c": put(http, c), "bias": put(http, bias)}
    reply = http.post("/v1/gemm", json=document | {"engine": engine})
    assert_array_equal(result(reply), A @ B + c + bias, strict=True)
    document = {"a": b, "b": put(http, np.float32(3)), "engine": engine}
    assert_array_equal(result(http.post("/v1/mul", json=document)), B * 3, strict=True)

    x, w = whole_numbers(3, 17, dtype=np.uint8), whole_numbers(17, 65, dtype=np.int8)
    points = whole_numbers(65, dtype=np.int32)
    document = {"a": put(http, x), "b": put(http, w), "b_zero_point": put(http, points)}
    reply = http.post("/v1/gemmlowp", json=document | {"engine": engine})
    assert_array_equal(result(reply), x @ (w - points), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_bare_list_is_float32_beside_a_stored_16_bit_b(http, dtype):
    document = {"a": [[4097, 1]], "b": put(http, np.eye(2, dtype=dtype)), "engine": "cpu"}
    assert_array_equal(
        result(http.post("/v1/gemm", json=document)), np.float32([[4097, 1]]), strict=True
    )
    assert result(http.post("/v1/mul", json=document)).dtype == dtype


@pytest.mark.parametrize(("form", "bound"), [("int8", 0.015), ("int4", 0.12)])
def test_quantize_reaches_the_kernel(http, form, bound):
    rng = np.random.default_rng(0)
    a, weight = rng.standard_normal((4, 96), np.float32), rng.standard_normal((96, 70), np.float32)
    document = {"b": put(http, weight) | {"quantize": form}, "engine": "cpu"}
    out = result(post(http, "/v1/gemm", SAFETENSORS, {"a": a}, document))
    assert bound / 10 < np.linalg.norm(out - a @ weight) / np.linalg.norm(a @ weight) < bound
    shelf = http.get("/v1/engines").json()["engines"][0]["shelf"]
    assert 0 < shelf["held"] <= shelf["limit"]


@pytest.mark.parametrize(("form", "answer"), [(JSON, JSON), (MULTIPART, SAFETENSORS)])
def test_top_k_gives_values_and_indices(http, b, form, answer):
    document = {"b": b, "top_k": 5, "engine": "cpu"}
    reply = post(http, "/v1/gemm", form, {"a": A}, document)
    assert reply.headers["Content-Type"] == answer
    assert_results(reply, best(A @ B, 5))
    refused = post(http, "/v1/gemm", form, {"a": A}, document, accept=NPY)
    assert "2 tensors" in refusal(refused, 406)["message"]
    outputs = post(http, "/v1/gemm/validate", form, {"a": A}, document).json()["outputs"]
    assert outputs == {"values": described("float32", 3, 5), "indices": described("int64", 3, 5)}


def test_large_results_come_in_both_forms(http, b):
    a = whole_numbers(701, 17)
    for accept in (JSON, SAFETENSORS):
        document = {"b": b, "top_k": 65, "engine": "cpu"}
        reply = post(http, "/v1/gemm", SAFETENSORS, {"a": a}, document, accept)
        assert_results(reply, best(a @ B, 65))


def test_a_replaced_tensor_is_never_served_from_a_cache(http):
    for seed in range(3):
        weight = whole_numbers(17, 65, seed=seed)
        operand = put(http, weight, "replaced")
        for _ in range(3):
            reply = post(http, "/v1/gemm", SAFETENSORS, {"a": A}, {"b": operand})
            assert_array_equal(result(reply), A @ weight)


def test_an_etag_pins_the_version(http):
    document = {"a": [[1]], "b": [[2]], "store_as": "pinned"}
    etag = http.post("/v1/gemm", json=document).json()["etag"]
    pinned = {"a": [[3]], "b": {"tensor": "pinned", "etag": etag}}
    assert result(http.post("/v1/gemm", json=pinned)) == 6
    http.post("/v1/gemm", json=document | {"b": [[5]]})
    for path in ("/v1/gemm", "/v1/gemm/validate"):
        assert refusal(http.post(path, json=pinned), 412)["field"] == "b.etag"


def test_dry_runs_take_stored_operands(http, b):
    document = {"a": described("float32", 8, 17), "b": b}
    assert http.post("/v1/gemm/validate", json=document).json()["out"]["shape"] == [8, 65]
    assert http.post("/v1/gemm/estimate", json=document).json()["chosen"]["seconds"] > 0
    assert http.post("/v1/gemm/benchmark", json=document).json()["ops_per_second"] > 0
    unknown = http.post("/v1/gemm/validate", json=document | {"b": {"tensor": "absent"}})
    assert refusal(unknown, 404)["field"] == "b.tensor"


@pytest.mark.parametrize(
    ("changes", "code", "field"),
    [
        (lambda b: {"b": b | {"quantize": "int3"}}, "field.value", "b.quantize"),
        (lambda b: {"b": b | {"quantise": "int8"}}, "field.unknown", "b.quantise"),
        (lambda b: {"b": {"tenzor": "w"}}, "field.unknown", "b.tenzor"),
        (lambda b: {"b": {"tensor": ["w"]}}, "field.value", "b.tensor"),
        (lambda b: {"b": {"tensor": "../w"}}, "tensor.name", "b.tensor"),
        (lambda b: {"c": b | {"quantize": "int8"}}, "b.quantize", "c.quantize"),
        (lambda b: {"c": {"step": "h"}}, "field.unknown", "c.step"),
        (lambda b: {"store_as": "a/b"}, "tensor.name", "store_as"),
        (lambda b: {"store_as": 1}, "field.value", "store_as"),
        (lambda b: {"store_as": "best", "top_k": 2}, "field.value", "store_as"),
    ],
)
def test_refusals(http, b, changes, code, field):
    assert refused_alike(http, "gemm", {"a": A.tolist(), "b": b} | changes(b)) == (code, field)


def test_a_dtype_that_no_operation_takes_breaks_a_rule(http):
    odd = put(http, np.ones((1, 1), ml_dtypes.float8_e8m0fnu))
    byte = {"dtype": "uint8", "data": [[1]]}
    assert refused_alike(http, "gemm", {"a": [[1]], "b": odd})[0] == "b.dtype.mismatch"
    assert refused_alike(http, "gemm", {"a": odd, "b": odd})[0] == "a.dtype.unsupported"
    assert refused_alike(http, "gemmlowp", {"a": byte, "b": odd})[0] == "lowp.b.dtype"
    assert refused_alike(http, "mul", {"a": odd, "b": [1]})[0] == "mul.dtype.unsupported"
    unread = {"a": [[2]], "b": [[3]], "c": odd, "beta": 0}
    assert result(http.post("/v1/gemm", json=unread)) == 6


def test_store_as_replies_with_the_description_only(http, b):
    reply = post(http, "/v1/gemm", MULTIPART, {"a": A}, {"b": b, "store_as": "kept"}, accept=NPY)
    assert reply.status_code == 201
    assert reply.json().keys() == {"name", "dtype", "shape", "bytes", "etag", "deleted"}
    assert reply.headers["Location"] == "/v1/tensors/kept"
    assert_array_equal(result(http.post("/v1/mul", json={"a": {"tensor": "kept"}, "b": 1})), A @ B)


@pytest.mark.opencl
def test_shelves_have_their_limits_and_a_read_only_server_stores_nothing():
    settings = {"GEMM_MAX_PREPARED_BYTES": 4321, "GEMM_MAX_DEVICE_PREPARED_SHARE": 0}
    with serve("--read-only", env=settings) as url, httpx.Client(base_url=url) as http:
        engines = http.get("/v1/engines").json()["engines"]
        assert [each["shelf"]["limit"] for each in engines[:2]] == [4321, 0]
        for path in ("/v1/gemm", "/v1/gemm/validate"):
            reply = http.post(path, json={"a": [[1]], "b": [[1]], "store_as": "kept"})
            assert refusal(reply, 403)["field"] == "store_as"
