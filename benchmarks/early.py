"""What a caller gains if a large result leaves while it is computed. `b` is stored.

python -m benchmarks.early [--rounds 5] [--engine auto]

The reader is on loopback, and paces itself like a link. The request is not paced.
"""

import argparse
import math
import socket
import time
from functools import partial

import httpx
import numpy as np
from gemm_client import Client
from gemm_client._http import SPARE_BYTES, read_reply

from benchmarks.figures import report
from benchmarks.server import serve
from benchmarks.sockets import connect, posted
from benchmarks.turns import take_turns, timed
from engines.ops.dtypes import Array
from tests.support.bodies import SAFETENSORS, encode
from tests.support.server import REMOTE_CALLERS, command_after

SHAPES = (4096, 64, 4096), (4096, 384, 4096), (8192, 768, 3072), (2048, 2048, 2048)  # M, K, N.
LINKS = {"loopback": math.inf, "10 Gbit/s": 10e9 / 8, "1 Gbit/s": 1e9 / 8}  # Bytes a second.
ASKING = {"whole": {}, "early": {"Prefer": "early-result", "TE": "trailers"}}
SLACK_SECONDS = 1e-3  # That a link may be ahead or behind. Idling for longer earns it nothing.


def call(connection: socket.socket, request: bytes, rate: float) -> None:
    connection.sendall(request)
    reading, due = read_reply(memoryview(bytearray(SPARE_BYTES))), 0.0
    try:
        buffer = next(reading)
        while True:
            count = connection.recv_into(buffer, int(min(len(buffer), rate * SLACK_SECONDS)))
            due = max(due, (now := time.perf_counter()) - SLACK_SECONDS) + count / rate
            if due > now + SLACK_SECONDS:
                time.sleep(due - now)
            buffer = reading.send(count)
    except StopIteration as end:
        if (reply := end.value[0]).status != 200:
            raise RuntimeError(bytes(reply.body)) from None


def percent_saved(url: str, a: Array, engine: str, rate: float, rounds: int) -> float:
    body = encode(SAFETENSORS, {"a": a}, {"b": {"tensor": "b"}, "engine": engine})
    requests = {
        way: posted(f"{url}/v1/gemm", **body | {"headers": body["headers"] | headers})
        for way, headers in ASKING.items()
    }
    with connect(("127.0.0.1", httpx.URL(url).port or 80)) as line:
        timers = {way: timed(partial(call, line, x, rate)) for way, x in requests.items()}
        seconds = take_turns(timers, rounds, settle=0, shuffled=True)
    return 100 * (1 - seconds["early"] / seconds["whole"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    for link, rate in LINKS.items():
        command = command_after(REMOTE_CALLERS if rate < math.inf else "")
        with serve(command=command) as url, Client(url) as client:
            for m, k, n in SHAPES:
                client.put("b", rng.random((k, n), np.float32))
                a = rng.random((m, k), np.float32)
                saved = percent_saved(url, a, options.engine, rate, options.rounds)
                report(f"{m} × {k} × {n}, {link}: percent saved by an early result", saved)


if __name__ == "__main__":
    main()
