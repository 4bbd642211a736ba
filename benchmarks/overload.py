"""The server under strain: `python -m benchmarks.overload [SECTION …]`. `rate` needs wrk."""

import argparse
import asyncio
import re
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from statistics import median

import httpx
import numpy as np
import psutil
from gemm_client import Client

from benchmarks.figures import report
from benchmarks.floors import empty_route
from benchmarks.server import launch, serve
from benchmarks.turns import console, take_turns, timed
from benchmarks.wire import Caller, squares
from service.settings import RESIDENT_BYTES
from tests.jobs.support import submit
from tests.service.stored import put, whole_numbers
from tests.support.bodies import JSON, MULTIPART, SAFETENSORS, begun, encode, long_job
from tests.support.server import peak_bytes

CAP = 2 << 30
OVERLOAD = 10
MAX_CONNECTIONS = 900


def connected(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, timeout=600, trust_env=False)


class Crowd:
    """Callers that send a product, and check every value of each answer."""

    def __init__(self, url: str, request: bytes, answer: bytes) -> None:
        self.outcomes: Counter[str] = Counter()
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._url, self._answer = httpx.URL(url), answer
        head = f"Host: benchmark\r\nContent-Type: {SAFETENSORS}\r\nContent-Length: {len(request)}"
        self._request = f"POST /v1/gemm HTTP/1.1\r\n{head}\r\n\r\n".encode() + request

    async def call(self) -> None:
        address = self._url.host, self._url.port
        reader, writer = self._idle.pop() if self._idle else await asyncio.open_connection(*address)
        writer.write(self._request)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        status = head[9:12].decode()
        self.outcomes[
            "wrong" if status == "200" and not body.endswith(self._answer) else status
        ] += 1
        self._idle.insert(0, (reader, writer))

    async def closed_loop(self, callers: int, seconds: float) -> float:
        async def loop() -> None:
            while time.perf_counter() < started + seconds:
                await self.call()

        started, before = time.perf_counter(), self.outcomes["200"]
        await asyncio.gather(*(loop() for _ in range(callers)))
        return (self.outcomes["200"] - before) / (time.perf_counter() - started)

    async def open_loop(self, rate: float, seconds: float) -> float:
        """Return the right answers a second, while the load lasted."""
        started, before, calls = time.perf_counter(), self.outcomes["200"], set()
        for number in range(int(rate * seconds)):
            await asyncio.sleep(started + number / rate - time.perf_counter())
            if len(calls) >= MAX_CONNECTIONS:
                raise SystemExit("The server holds on to too many requests")
            calls.add(call := asyncio.create_task(self.call()))
            call.add_done_callback(calls.discard)
        useful = (self.outcomes["200"] - before) / (time.perf_counter() - started)
        await asyncio.gather(*calls)
        return useful


def overload(seconds: float) -> None:
    """The server has the budgets that it would take under the cap, and its peak is read."""
    a, b, spare = whole_numbers(256, 1024), whole_numbers(1024, 16384), CAP - RESIDENT_BYTES
    budgets = "--max-memory-bytes", spare // 2, "--max-prepared-bytes", spare // 3
    scores = a @ b
    request = encode(SAFETENSORS, {"a": a}, {"b": {"tensor": "w"}})["content"]
    with launch(*budgets) as (url, server), connected(url) as http, asyncio.Runner() as loop:
        put(http, b, "w")
        crowd = Crowd(url, request, scores.tobytes())
        loop.run(crowd.closed_loop(2, 2))
        before = loop.run(crowd.closed_loop(2, 10))
        useful = loop.run(crowd.open_loop(OVERLOAD * before, seconds))
        peak, held = (before + loop.run(crowd.closed_loop(2, 10))) / 2, peak_bytes(server.pid)
    console.print(f"256×16384×1024 at {OVERLOAD} times {before:.1f}/s: {dict(crowd.outcomes)}")
    report(
        "Wrong answers and 500s", crowd.outcomes["wrong"] + crowd.outcomes["500"], 0, at_most=True
    )
    report("Useful throughput, over its peak", useful / peak, 0.85)
    report("Peak resident memory, GiB", held / 2**30, CAP / 2**30, at_most=True)


def fairness() -> None:
    with serve() as url, connected(url) as http:
        large = put(http, whole_numbers(4096, 4096))
        small = Caller(url, SAFETENSORS, squares(64))
        small.call()
        document = {"a": large, "b": large, "engine": "cpu"}
        jobs = [submit(http, json=document) for _ in range(12)]
        probes = {"64³": timed(small.call), "/healthz": timed(lambda: http.get("/healthz"))}
        waits: dict[str, list[float]] = {name: [] for name in probes}
        while http.get(jobs[-1]).json()["state"] == "queued":
            for name, probe in [*probes.items()] * 20:
                waits[name].append(probe())
                time.sleep(0.005)
        for name, each in waits.items():
            p99 = np.percentile(each, 99) * 1000
            report(f"p99 of {name} beside 4096³ jobs, ms", p99, 25, at_most=True)
        http.delete(jobs[-1])

    body = long_job()
    headers = {"Content-Type": SAFETENSORS, "Content-Length": len(body)}
    with serve("--max-queue-seconds", 1e6) as url:
        following = Caller(url, SAFETENSORS, squares(256))
        following.call()
        with ExitStack() as callers:
            for _ in range(20):
                callers.enter_context(begun(url, "/v1/gemm", headers, body))
            time.sleep(3)
        report(
            "The next request after twenty are abandoned, ms",
            timed(following.call)() * 1000,
            100,
            at_most=True,
        )


def _wrk(url: str, body: bytes) -> float:
    escaped = "".join(f"\\{byte}" for byte in body)
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(f'wrk.method = "POST"; wrk.body = "{escaped}"\n')
        script.write(f'wrk.headers["Content-Type"] = "{SAFETENSORS}"\n')
        script.flush()
        text = subprocess.check_output(
            ["wrk", "-t1", "-c16", "-d3s", "-s", script.name, url], text=True
        )
    assert "Non-2xx" not in text, text
    return float(re.findall(r"Requests/sec:\s*([\d.]+)", text)[0])


def rate() -> None:
    body = encode(SAFETENSORS, {name: whole_numbers(16, 16) for name in "ab"})["content"]
    with serve() as ours, empty_route() as theirs:
        turns = [(_wrk(f"{ours}/v1/gemm", body), _wrk(theirs, b"")) for _ in range(3)]
    own, bare = map(median, zip(*turns, strict=True))
    console.print(f"An empty route: {bare:.0f} requests/s")
    report("16³ under wrk, requests/s", own, round(bare / 2))


def memory() -> None:
    """Shapes change all the time, so that every cache fills and overflows."""
    rng, resident = np.random.default_rng(0), []
    with launch() as (url, server), connected(url) as http:
        put(http, whole_numbers(64, 300), "w")
        for number in range(100_000):
            m, n = rng.integers(1, 40 if number % 50 else 400, 2)
            arrays = {"a": np.ones((m, 64), "f4"), "b": np.ones((64, n), "f4")}
            form = (SAFETENSORS, SAFETENSORS, MULTIPART)[number % 3] if m * n > 20 else JSON
            document = ({}, {"top_k": 1}, {"alhpa": 1}, {"b": {"tensor": "w"}})[number % 4]
            if "b" in document:
                del arrays["b"]
            reply = http.post("/v1/gemm", **encode(form, arrays, document))
            assert reply.status_code == (422 if "alhpa" in document else 200), reply.text
            if number % 10_000 == 9_999:
                resident.append(psutil.Process(server.pid).memory_info().rss / 2**20)
    console.print("Resident MiB after each 10,000 requests:", *map(round, resident))
    report(
        "Resident memory after 100,000 requests, over that after 20,000",
        resident[-1] / resident[1],
        1.05,
        at_most=True,
    )


def growth() -> None:
    with launch() as (url, server), Client(url) as client:
        costs, b = [], whole_numbers(1024, 1024)
        client.gemm(b[:9], b)
        idle = psutil.Process(server.pid).memory_info().rss
        for rows in (5000, 50_000):
            seconds = take_turns({"": timed(partial(client.gemm, whole_numbers(rows, 1024), b))})
            costs.append((seconds[""], peak_bytes(server.pid) - idle))
    for name, small, large in zip(("time", "memory"), *costs, strict=True):
        report(f"The {name} of ten times the rows", large / small, 10, at_most=True)


def main() -> None:
    sections = {each.__name__: each for each in (overload, fairness, rate, memory, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections), metavar="|".join(sections))
    parser.add_argument("--seconds", type=float, default=300, help="of the overload")
    arguments = parser.parse_args()
    sections["overload"] = partial(overload, arguments.seconds)
    for name in arguments.sections:
        sections[name]()


if __name__ == "__main__":
    main()
