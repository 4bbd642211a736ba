"""A call that repeats an earlier one's head must be answered as if it were new."""

import socket
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from service.settings import Settings
from service.store.store import Store
from tests.jobs.support import until
from tests.store.support import put, storing
from tests.support.bodies import (
    SAFETENSORS,
    refusal,
    reply_on,
    result,
    safetensors_file,
)
from tests.support.server import START_SECONDS, command_after, samples

# This server marks the replies that it gives from memory.
MARKING = """
    from service.routes import repeats
    real = repeats.Repeats._reply
    def marked(*arguments):
        headers, pieces = real(*arguments)
        return headers + [(b"was-repeat", b"1")], pieces
    repeats.Repeats._reply = marked
"""
STORED = {"b": {"tensor": "w"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def http(folder):
    with storing(folder, command=command_after(MARKING)) as client:
        # Each engine that opens drops the plans, and so makes a repeat new again.
        until(lambda: client.get("/readyz").is_success, START_SECONDS)
        yield client


def request(arrays, document=None, op="gemm", **headers):
    body = safetensors_file(arrays, document)
    lines = [f"POST /v1/{op} HTTP/1.1", "Host: test", f"Content-Type: {SAFETENSORS}"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body


@contextmanager
def line(http):
    with socket.create_connection((http.base_url.host, http.base_url.port), 120) as connection:

        def call(data):
            connection.sendall(data)
            return reply_on(connection)

        call.socket = connection
        yield call


def until_repeated(call, data):
    """The first few compile, and make the forms of stored tensors."""
    replies = (call(data) for _ in range(20))
    return next(reply for reply in replies if "was-repeat" in reply.headers)


def pair(seed):
    a, b = np.random.default_rng(seed).integers(-9, 9, (2, 5, 5)).astype(np.float32)
    return {"a": a, "b": b}


@pytest.mark.parametrize("accept", [SAFETENSORS, "application/x-npy"])
def test_each_repeat_has_its_own_values_id_and_count(http, accept):
    with line(http) as call:
        first = call(request(pair(0), {"alpha": 2}, Accept=accept))
        until_repeated(call, request(pair(0), {"alpha": 2}, Accept=accept))
        before, ids, marks = samples(http), set(), []
        for arrays in map(pair, range(1, 6)):
            reply = call(request(arrays, {"alpha": 2}, Accept=accept))
            np.testing.assert_array_equal(result(reply), 2 * arrays["a"] @ arrays["b"])
            marks.append(reply.headers.pop("was-repeat", None))
            assert reply.headers.keys() == first.headers.keys()
            assert reply.headers["content-type"] == accept
            ids.add(reply.headers["x-request-id"])
    assert any(marks)  # Not all, since plans are made anew whenever an engine opens.
    after, counted = samples(http), ("gemm_requests_total", "/v1/gemm", "200")
    assert len(ids) == after[counted] - before[counted] == 5
    assert not after["gemm_memory_held_bytes",]


def test_other_factors_are_obeyed_and_judged(http):
    arrays = pair(1) | {"c": np.full((5, 5), 3, np.float32)}
    product, marks = arrays["a"] @ arrays["b"], []
    with line(http) as call:
        until_repeated(call, request(arrays, {"alpha": 0.5, "beta": 2.5}))
        for alpha, beta in [(1.5, -0.25), (-1234567.5, 0.125), (2, 0), (1, 4), (0, 1.5), (3, 5)]:
            reply = call(request(arrays, {"alpha": alpha, "beta": beta}))
            np.testing.assert_allclose(result(reply), alpha * product + 3 * beta, rtol=1e-6)
            marks.append("was-repeat" in reply.headers)
        assert any(marks[:2])
        for wrong in (1e39, True, "x", None):
            assert call(request(arrays, {"alpha": wrong, "beta": 2.5})).status_code == 422


def test_a_whole_factor_keeps_integers_whole_and_another_does_not(http):
    arrays = {name: x.astype(np.int32) for name, x in pair(2).items()}
    with line(http) as call:
        until_repeated(call, request(arrays, {"alpha": 2}))
        for alpha in (7, 0.5, 3.0, 1.5, 2**31):
            expected = (arrays["a"] @ arrays["b"]) * (
                np.int32(alpha) if alpha in (3, 7) else float(alpha)
            )
            reply = call(request(arrays, {"alpha": alpha}))
            np.testing.assert_array_equal(result(reply), expected, strict=True)


def test_a_few_dozen_rows_of_a_layer_are_a_repeat_too(http):
    a, w = (np.ones(shape, np.float32) for shape in ((24, 1024), (1024, 8)))
    put(http, "w", w)
    with line(http) as call:  # Only a request that comes in one read can be.
        replies = [call(request({"a": x * a}, STORED)) for x in range(100)]
    assert any("was-repeat" in reply.headers for reply in replies)
    assert all((result(reply) == 1024 * x).all() for x, reply in enumerate(replies))


def test_a_given_id_comes_back(http):
    with line(http) as call:
        assert (
            until_repeated(call, request(pair(0), X_Request_Id="mine")).headers["x-request-id"]
            == "mine"
        )


def test_it_reads_the_tensor_that_is_stored_now(http):
    a, b = pair(7).values()
    put(http, "w", b)
    with line(http) as call:
        until_repeated(call, data := request({"a": a}, STORED))
        for other in (2 * b, b[:, :3].copy()):
            put(http, "w", other)
            np.testing.assert_array_equal(result(call(data)), a @ other)
            np.testing.assert_array_equal(result(until_repeated(call, data)), a @ other)
        put(http, "w", b[:3].copy())
        assert refusal(call(data), 422)
        http.delete("/v1/tensors/w")
        assert refusal(call(data), 404)["code"] == "tensor.unknown"


def test_what_only_begins_like_a_repeat_is_parsed(http):
    arrays, others = pair(1), pair(2)
    with line(http) as call:
        until_repeated(call, data := request(arrays))
        call.socket.sendall(data[:-1])
        np.testing.assert_array_equal(result(call(data[-1:])), arrays["a"] @ arrays["b"])

        call.socket.sendall(data + request(others) + request(others, Connection="close"))
        replies = call.socket.makefile("rb").read().split(b"HTTP/1.1 200 OK")[1:]
        expected = [(x["a"] @ x["b"]).tobytes() for x in (arrays, others, others)]
        assert [each[-100:] for each in replies] == expected


def test_a_repeat_within_another_body_is_only_data(http):
    with line(http) as call:
        until_repeated(call, data := request(pair(1)))
        head = b"POST /v1/gemm HTTP/1.1\r\nContent-Length: %d\r\nExpect: 100-continue\r\n\r\n"
        call.socket.sendall(head % len(data))
        assert call.socket.recv(100).startswith(b"HTTP/1.1 100")
        assert refusal(call(data), 400)["code"] == "body.unreadable"


@pytest.mark.parametrize(
    ("document", "headers", "status"),
    [
        ({"store_as": "kept"}, {}, 201),
        ({}, {"Prefer": "respond-async"}, 202),
        ({}, {"Origin": "http://other.example"}, 403),
        ({"timeout_ms": 1e-6}, {}, 504),
    ],
)
def test_other_kinds_of_answer_stay_what_they_are(http, document, headers, status):
    with line(http) as call:
        until_repeated(call, request(pair(1)))
        assert {call(request(pair(1), document, **headers)).status_code for _ in range(4)} == {
            status
        }


def test_it_sees_what_another_process_has_stored(http, folder):
    (a, b), other = pair(8).values(), Store(Settings(data_dir=folder))
    put(http, "shared", b)
    with line(http) as call:
        for factor in range(2, 5):
            for _ in range(3):
                until_repeated(call, data := request({"a": a}, {"b": {"tensor": "shared"}}))
            other.put_array("shared", factor * b)
            np.testing.assert_array_equal(result(call(data)), factor * a @ b)


@pytest.mark.parametrize("b", [{"attached": "x"}, {"tensor": "w"}])
def test_it_runs_the_chain_that_is_saved_now(http, b):
    x = pair(3)["a"]
    put(http, "w", x)
    with line(http) as call:
        for alpha in range(2, 5):
            step = {"id": "y", "op": "gemm", "alpha": alpha, "a": {"attached": "x"}, "b": b}
            assert http.put("/v1/chains/square", json={"steps": [step]}).is_success
            data = request({"x": x}, {"chain": "square"}, "chain", Accept="application/x-npy")
            for reply in (call(data), *(until_repeated(call, data) for _ in range(3))):
                np.testing.assert_array_equal(result(reply), alpha * x @ x)
        http.delete("/v1/chains/square")
        assert refusal(call(data), 404)["code"] == "chain.unknown"


@pytest.fixture(scope="module")
def layer(http):
    """A call that is long enough to wait for company, by its seed, and its result."""
    put(http, "wide", b := np.random.default_rng(0).integers(-9, 9, (8192, 1024)).astype("f4"))

    def case(seed):
        a = np.random.default_rng(seed).integers(-9, 9, (1, 8192)).astype(np.float32)
        return request({"a": a}, {"b": {"tensor": "wide"}, "engine": "cpu"}), a @ b

    with line(http) as call:
        until_repeated(call, case(0)[0])
    return case


def test_repeats_that_come_together_are_merged_and_may_leave(http, layer):
    cases, merged = [*map(layer, range(24))], 0
    for _ in range(10):
        with ExitStack() as stack:
            sockets = [stack.enter_context(line(http)).socket for _ in cases]
            for each, (data, _) in zip(sockets, cases, strict=True):
                each.sendall(data)
            for leaving in sockets[1::2]:
                leaving.close()
            for each, (_, expected) in zip(sockets[::2], cases[::2], strict=True):
                np.testing.assert_array_equal(result(reply := reply_on(each)), expected)
                merged += "was-repeat" in reply.headers and reply.headers["gemm-merged"] != "1"
    assert merged
    deadline = time.monotonic() + 30
    while samples(http)["gemm_memory_held_bytes",]:
        assert time.monotonic() < deadline


def test_a_request_behind_one_that_waits_is_answered_in_its_turn(http, layer):
    cases = [*map(layer, range(30))]
    with line(http) as call:
        call.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for data, _ in cases:
            call.socket.sendall(data)
            time.sleep(1e-4)
        call.socket.sendall(b"GET /healthz HTTP/1.1\r\nConnection: close\r\n\r\n")
        replies = call.socket.makefile("rb").read().split(b"HTTP/1.1 200 OK")[1:-1]
    assert [each[-4096:] for each in replies] == [expected.tobytes() for _, expected in cases]
