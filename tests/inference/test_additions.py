"""What the protocol lets clients add to a request, and the form of its errors."""

import json

import httpx
import pytest

from service.wire.inference import request
from tests.support.server import serve

INFER = "/v2/models/gemm/infer"
DOUBLED = json.dumps({"alpha": 2})


@pytest.fixture(scope="module")
def http():
    with serve() as url, httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        yield client


def body(top, of_input):
    a, b = ({"name": x, "datatype": "FP64", "shape": [1, 1], "data": [3]} for x in "ab")
    return {"inputs": [a | of_input, b]} | top


@pytest.mark.parametrize(
    ("top", "of_input"),
    [
        ({"model_name": "gemm", "model_version": "1"}, {}),
        ({"parameters": None, "id": None, "outputs": None}, {"parameters": None}),
        ({"parameters": dict.fromkeys(["request", "timeout", "binary_data_output", "alpha"])}, {}),
        ({"parameters": {"content_type": "pd", "headers": {"x": "y"}}}, {}),
        ({}, {"parameters": {"content_type": "np", "binary_data_size": None}, "contents": None}),
        ({"parameters": {"request_id": "7", "requester": "me", "engine": "x", "trace": True}}, {}),
        ({"parameters": {"request_metadata": '{"user": 1, "scale": 2}', "note": "{"}}, {}),
        ({"outputs": [{"name": "out", "parameters": None}]}, {}),
        ({"outputs": [{"name": "out", "parameters": {"classification": 0, "mine": 1.5}}]}, {}),
    ],
)
def test_additions_are_ignored(http, top, of_input):
    reply = http.post(INFER, json=body(top, of_input))
    assert reply.status_code == 200, reply.text
    assert reply.json()["outputs"][0]["data"] == [9]


def test_our_parameters_work_beside_additions(http):
    reply = http.post(INFER, json=body({"parameters": {"request": DOUBLED, "tenant": "a"}}, {}))
    assert reply.json()["outputs"][0]["data"] == [18]


@pytest.mark.parametrize(
    ("top", "of_input", "field"),
    [
        ({"parameters": {"alpha": 2}}, {}, "parameters.alpha"),
        ({"parameters": {"activation": "relu"}}, {}, "parameters.activation"),
        ({"parameters": {"requets": '{"alhpa": 2}'}}, {}, "parameters.requets"),
        ({"parameters": {"options": DOUBLED}}, {}, "parameters.options"),
        ({"params": {"request": DOUBLED}}, {}, "params"),
        ({"request": {"alpha": 2}}, {}, "request"),
        ({"top_k": 1}, {}, "top_k"),
        ({}, {"parameters": {"request": DOUBLED}}, "inputs[0].parameters.request"),
        (
            {"outputs": [{"name": "out", "parameters": {"shared_memory_region": "r"}}]},
            {},
            "outputs[0].parameters.shared_memory_region",
        ),
    ],
)
def test_an_addition_that_was_meant_to_change_the_result_is_refused(http, top, of_input, field):
    reply = http.post(INFER, json=body(top, of_input))
    assert reply.status_code == 422, reply.text
    assert reply.json()["violations"][0]["field"] == field


@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("POST", INFER, {}, 400),
        ("GET", INFER, {}, 405),
        ("GET", "/v2/models/absent", {}, 404),
        ("GET", "/v2/absent", {}, 404),
        ("GET", "/v2?x=1", {}, 422),
        ("GET", "/v2", {"Origin": "null"}, 403),
    ],
)
def test_errors_have_the_protocols_form(http, method, path, headers, status):
    reply = http.request(method, path, headers=headers, content="{")
    assert (reply.status_code, reply.headers["Content-Type"]) == (status, "application/json")
    assert reply.json()["error"] == reply.json()["detail"]


def test_remembered_heads_are_bounded_in_bytes():
    def kept_share(count, values):
        def head(number):
            given = {"name": "a", "datatype": "FP64", "shape": [values], "data": [1] * values}
            text = json.dumps({"id": str(number), "inputs": [given]}, separators=",:").encode()
            assert len(text) <= request.REMEMBERED_HEAD_BYTES
            return request.parse(text, memoryview(b"")).head

        first = [*map(head, range(count))]
        return sum(head(number) is each for number, each in enumerate(first)) / count

    assert kept_share(200, 900) < 0.5
    assert kept_share(20, 1) > 0.5  # It may be full, and drop a few.
