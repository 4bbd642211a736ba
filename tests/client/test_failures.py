"""Keys, retries, and everything that can stand between a client and its answer."""

import asyncio
import pickle
import threading
import time

import numpy as np
import pytest
from gemm_client import (
    AccessError,
    AsyncClient,
    BusyError,
    Client,
    DeadlineError,
    ServiceError,
    UnexpectedReplyError,
    UnreachableError,
)
from gemm_client._endpoint import Endpoint

from tests.client.mock import RESULT_HEADERS, mock, problem, product
from tests.support.server import free_port, serve

A = np.arange(4.0).reshape(2, 2)


@pytest.fixture(params=["direct", "httpx", "async"])
def square(request):
    def plain(url, **options):
        if request.param == "httpx":
            options["transport"] = Endpoint(url).transport()
        with Client(url, **options) as client:
            return client.gemm(A, A)

    async def waiting(url, **options):
        async with AsyncClient(url, **options) as client:
            return await client.gemm(A, A)

    return plain if request.param != "async" else lambda *a, **k: asyncio.run(waiting(*a, **k))


def test_the_key(monkeypatch):
    monkeypatch.delenv("GEMM_API_KEY", raising=False)
    with serve(env={"GEMM_API_KEY": "sesame"}) as url:
        large = np.ones((2000, 2000))  # Refused while it is still being sent.
        with Client(url) as client, pytest.raises(AccessError):
            client.gemm(large, large)
        monkeypatch.setenv("GEMM_API_KEY", "sesame\n")
        monkeypatch.setenv("GEMM_URL", url)
        with Client() as client:
            assert client.engines()
        with Client(api_key="barley") as client, pytest.raises(AccessError):
            client.engines()


@pytest.mark.parametrize("spelling", ["{}/", " {}\n", "{bare}"])
def test_urls_as_people_type_them(url, square, spelling):
    assert (square(spelling.format(url, bare=url.removeprefix("http://"))) == A @ A).all()


@pytest.mark.parametrize(
    "text", ["ftp://localhost", "http://", "localhost:port", "localhost:99999", "localhost/?a=1"]
)
def test_a_bad_url_is_refused_at_once(text):
    with pytest.raises(UnreachableError, match="URL"):
        Client(text)


def test_a_password_in_the_url_is_not_repeated():
    with pytest.raises(UnreachableError, match="GEMM_API_KEY") as caught:
        Client("http://me:hunter2@localhost")
    assert "hunter2" not in str(caught.value)


def test_a_busy_server_is_asked_again_when_it_says(square):
    refusals, arrivals = [problem(429, retry_after="1"), problem(503, retry_after="0")], []

    def answer(body):
        arrivals.append(time.monotonic())
        return refusals.pop(0) if refusals else product(body)

    with mock(answer) as url:
        assert (square(url) == A @ A).all()
    assert len(arrivals) == 3
    assert arrivals[1] - arrivals[0] >= 1


@pytest.mark.parametrize(
    ("reply", "error", "text"),
    [
        (problem(503, retry_after="3600"), BusyError, "not now"),
        (problem(503), BusyError, "not now"),
        (problem(504, retry_after="0"), DeadlineError, "not now"),
        (problem(500), ServiceError, "not now"),
        ((502, {}, b"<h1>Bad Gateway</h1>"), ServiceError, "502"),
        ((200, {}, b"<h1>Welcome</h1>"), UnexpectedReplyError, "check the URL"),
        ((200, RESULT_HEADERS, b"junk"), UnexpectedReplyError, "check the URL"),
        ((404, {}, b"[]"), UnexpectedReplyError, "404"),
        ((308, {"Location": "/elsewhere"}, b""), UnexpectedReplyError, "/elsewhere"),
        ((200, {"Content-Length": 99}, b"short"), UnreachableError, "lost the connection"),
    ],
)
def test_replies_that_are_final(square, reply, error, text):
    requests = []
    with mock(lambda body: requests.append(body) or reply) as url, pytest.raises(error) as caught:
        square(url)
    assert caught.type is error
    assert text in str(caught.value)
    assert len(requests) == 1
    assert vars(pickle.loads(pickle.dumps(caught.value))) == vars(caught.value)


def test_retries_run_out(square):
    with mock(lambda _: problem(429, retry_after="0")) as url, pytest.raises(BusyError):
        square(url, retry_seconds=0.2)


def test_a_server_that_is_down(square):
    with pytest.raises(UnreachableError, match="cannot connect"):
        square(f"127.0.0.1:{free_port()}")


def test_a_server_that_stays_silent(square):
    release = threading.Event()
    with mock(lambda body: release.wait(30) and product(body)) as url:
        with pytest.raises(UnreachableError, match="in time"):
            square(url, timeout=0.05)
        release.set()


@pytest.mark.parametrize(("hang_up", "connections"), [(False, 1), (True, 3)])
def test_a_connection_is_kept_until_the_server_closes_it(hang_up, connections):
    handlers = []

    def answer(request):
        handlers.append(threading.current_thread())
        status, headers, body = product(request)
        return status, {**headers, **({"Content-Length": len(body)} if hang_up else {})}, body

    with mock(answer) as url, Client(url) as client:
        for _ in range(3):
            assert (client.gemm(A, A) == A @ A).all()
            if hang_up:
                handlers[-1].join()
    assert len(set(handlers)) == connections


def test_a_reply_in_chunks(square):
    def answer(request):
        status, headers, body = product(request)
        pieces = [body[start : start + 7] for start in range(0, len(body), 7)] + [b""]
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(each), each) for each in pieces)
        return status, {**headers, "Transfer-Encoding": "chunked"}, chunks

    with mock(answer) as url:
        assert (square(url) == A @ A).all()


def test_an_early_result_that_failed_is_not_taken_if_its_trailers_are_lost():
    def answer(request):
        status, headers, body = product(request)
        chunks = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body) - 4, body[:-4])
        return status, {**headers, "Transfer-Encoding": "chunked", "Gemm-Length": len(body)}, chunks

    with (
        mock(answer) as url,
        Client(url) as client,
        pytest.raises(UnreachableError, match="cut short"),
    ):
        client.gemm(A, A)


def test_proxy_variables_are_heeded(square, monkeypatch):
    down = f"127.0.0.1:{free_port()}"
    with mock(product) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        assert (square(down) == A @ A).all()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(UnreachableError):
            square(down)
