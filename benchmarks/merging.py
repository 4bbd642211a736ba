"""Many callers' single rows by one stored matrix, merged and not.

python -m benchmarks.merging [--size 4096] [--rounds 5]
"""

import argparse
import os
import re
import selectors
import statistics
import time
from typing import Any, Self

import httpx
import numpy as np
from rich.table import Table

from benchmarks.figures import report
from benchmarks.server import serve
from benchmarks.sockets import connect, posted, receive, receive_all
from benchmarks.turns import console
from engines.ops.dtypes import Array
from service.wire import npy
from tests.support.bodies import NPY, SAFETENSORS, encode

CLIENTS = 32

rng = np.random.default_rng(0)


class Caller:
    """Posts one prepared request over a plain socket, so that no client library is measured."""

    def __init__(self, url: str, request: bytes) -> None:
        self.request = request
        self.socket = connect((httpx.URL(url).host, httpx.URL(url).port or 80))
        self.merged = 0
        self._reply = bytearray(1 << 20)

    @classmethod
    def multiplying(cls, url: str, a: Array, b: str, **fields: Any) -> Self:
        document = {"b": {"tensor": b}, "engine": "cpu", **fields}
        return cls(url, posted(f"{url}/v1/gemm", **encode(SAFETENSORS, {"a": a}, document)))

    def call(self) -> bytes:
        self.socket.sendall(self.request)
        return self.await_reply()

    def await_reply(self) -> bytes:
        reply, view, filled = self._reply, memoryview(self._reply), 0
        while (head_end := reply.find(b"\r\n\r\n", 0, filled)) < 0:
            filled += receive(self.socket, view[filled:])
        facts = re.search(rb"gemm-merged: (\d+).*content-length: (\d+)", reply[:head_end], re.S)
        if not facts:
            raise RuntimeError(reply[:filled].decode(errors="replace"))
        self.merged, end = int(facts[1]), head_end + 4 + int(facts[2])
        receive_all(self.socket, view[filled:end])
        return bytes(view[head_end + 4 : end])


def put(http: httpx.Client, name: str, array: Array) -> None:
    """In pieces, so that a table is never copied."""
    header, data = npy.header(array.dtype, array.shape), array.reshape(-1).view(np.uint8).data
    pieces = [header, *(data[start : start + (1 << 20)] for start in range(0, len(data), 1 << 20))]
    headers = {"Content-Type": NPY, "Content-Length": str(sum(map(len, pieces)))}
    http.put(f"/v1/tensors/{name}", content=iter(pieces), headers=headers).raise_for_status()


def load(callers: list[Caller], seconds: float) -> tuple[float, float]:
    """Each caller sends again once it is answered. Return requests a second, and their company."""
    merged = []
    with selectors.DefaultSelector() as selector:
        started = time.perf_counter()
        for caller in callers:
            selector.register(caller.socket, selectors.EVENT_READ, caller)
            caller.socket.sendall(caller.request)
        while selector.get_map():
            for key, _ in selector.select():
                key.data.await_reply()
                merged.append(key.data.merged)
                if time.perf_counter() < started + seconds:
                    key.data.socket.sendall(key.data.request)
                else:
                    selector.unregister(key.fileobj)
    return len(merged) / (time.perf_counter() - started), statistics.mean(merged)


def merging(size: int, seconds: float, threads: int, rounds: int) -> None:
    weight = rng.standard_normal((size, size), np.float32)
    rows = rng.standard_normal((CLIENTS, 1, size), np.float32)
    with (
        serve(threads=threads) as on,
        serve("--merge-rows", 0, threads=threads) as off,
    ):
        urls, runs = {"on": on, "off": off}, {"on": [], "off": []}
        for url in urls.values():
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
                put(http, "weight", weight)
        for _ in range(1 + rounds):  # The first packs and compiles.
            for name, url in urls.items():
                callers = [Caller.multiplying(url, a, "weight") for a in rows]
                runs[name].append(load(callers, seconds))
                for caller in callers:
                    caller.socket.close()
    title = f"{CLIENTS} clients, single rows, {size}² float32"
    table, rates = Table("Merging", "Requests/s", "Mean Gemm-Merged", title=title), {}
    for name, each in runs.items():
        rates[name], company = np.median(each[1:], axis=0)
        table.add_row(name, f"{rates[name]:.0f}", f"{company:.1f}")
    console.print(table)
    report(f"{title}: merged over not merged", rates["on"] / rates["off"], 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="of the matrix for merging")
    parser.add_argument("--seconds", type=float, default=2, help="of each turn of the clients")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    merging(options.size, options.seconds, options.threads, options.rounds)


if __name__ == "__main__":
    main()
