"""Small and large calls beside their floors, what the clients add, and the time to start.

python -m benchmarks.wire [--rounds 9] [--only small|large|starts]
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
from gemm_client import AsyncClient, Client

from benchmarks.figures import report
from benchmarks.floors import PlainCaller, empty_route, plain_server
from benchmarks.server import serve
from benchmarks.sockets import Connection, posted
from benchmarks.turns import Timer, awaited, take_turns, timed
from tests.support.bodies import JSON, MULTIPART, SAFETENSORS, encode
from tests.support.server import serve as serve_uncalibrated

SMALL = 16
LARGE_BYTES = 10_000_000
CALLERS = 8  # With one, a rate would be that of waking sleeping cores.


class Caller(Connection):
    """Posts one request again and again."""

    def __init__(
        self, url: str, form: str, arrays: dict[str, np.ndarray], op: str = "gemm"
    ) -> None:
        super().__init__(url)
        self.request = posted(f"{url}/v1/{op}", **encode(form, arrays))

    def call(self) -> str:
        self.send(self.request)
        return self.receive()


def squares(size: int) -> dict[str, np.ndarray]:
    pair = np.random.default_rng(0).uniform(-1, 1, (2, size, size)).astype(np.float32)
    return dict(zip("ab", pair, strict=True))


def in_a_crowd(callers: Sequence[Caller], calls: int = 100) -> Timer:
    """The seconds for each call, while all of them have one under way."""

    def timer() -> float:
        started = time.perf_counter()
        for caller in callers:
            caller.send(caller.request)
        for turn in range(calls, 0, -1):
            for caller in callers:
                caller.receive()
                caller.send(caller.request * (turn > 1))
        return (time.perf_counter() - started) / calls / len(callers)

    return timer


def small(url: str, rounds: int) -> None:
    arrays = squares(SMALL)
    with empty_route() as empty, Client(url) as client, asyncio.Runner() as runner:
        waiting, places = AsyncClient(url), {"ours": url, "empty": empty}
        timers = {x: timed(Caller(y, SAFETENSORS, arrays).call) for x, y in places.items()}
        timers |= {form: timed(Caller(url, form, arrays).call) for form in (JSON, MULTIPART)}
        timers["Client"] = timed(partial(client.gemm, *arrays.values()))
        timers["AsyncClient"] = awaited(runner, partial(waiting.gemm, *arrays.values()))
        seconds = take_turns(timers, rounds, turn=0.05, settle=0)
        crowds = {
            name: in_a_crowd([Caller(place, SAFETENSORS, arrays) for _ in range(CALLERS)])
            for name, place in places.items()
        }
        crowded = take_turns(crowds, rounds, turn=0, settle=0)
    ours = seconds["ours"]
    report(f"{SMALL}³, µs", ours * 1e6)
    report("Over an empty route's time", ours / seconds["empty"], 2, at_most=True)
    report("In JSON, over that route's", seconds[JSON] / seconds["empty"])
    report("In multipart .npy, over that route's", seconds[MULTIPART] / seconds["empty"])
    for name in ("Client", "AsyncClient"):
        report(f"Percent that `{name}` adds", 100 * (seconds[name] / ours - 1), 40, at_most=True)
    report(f"Requests a second, on {CALLERS} connections", 1 / crowded["ours"])
    report("Over an empty route's rate", crowded["empty"] / crowded["ours"], 0.5)


def large(url: str, rounds: int) -> None:
    """`add` of one operand copies it, so the reply is as large as the request."""
    a = np.random.default_rng(0).random(LARGE_BYTES // 4, np.float32)

    def together(calls: Sequence[Callable[[], object]]) -> Timer:
        return timed(lambda: [*threads.map(lambda call: [call() for _ in range(4)], calls)])

    with plain_server() as address, ThreadPoolExecutor(CALLERS) as threads, Client(url) as client:
        for count, target in ((1, 0.85), (CALLERS, 0.6)):
            callers = {
                "ours": [Caller(url, SAFETENSORS, {"a": a}, "add").call for _ in range(count)],
                "plain": [PlainCaller(address, a.nbytes, a.nbytes).call for _ in range(count)],
                "Client": [partial(client.add, a)] * count,
            }
            seconds = take_turns({x: together(y) for x, y in callers.items()}, rounds, 0.1, 0)
            name = f"10 MB each way, {count} at once"
            report(f"{name}, GB/s", 8 * count * a.nbytes / seconds["ours"] / 1e9)
            report(f"{name}, over plain sockets' rate", seconds["plain"] / seconds["ours"], target)
            report(f"{name}, likewise by `Client`", seconds["plain"] / seconds["Client"])


def starts() -> None:
    with tempfile.TemporaryDirectory() as cache:
        # PoCL, PyOpenCL and NVIDIA's driver keep caches of their own.
        env = dict.fromkeys(("GEMM_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH"), cache)
        for start, target in (("first", 15), ("next", 5)):
            started, request = time.perf_counter(), {"a": [[1, 2], [3, 4]], "b": [[5, 6], [7, 8]]}
            starting = serve_uncalibrated(env=env, until="/healthz")
            with starting as url, httpx.Client(timeout=600) as http:
                http.post(f"{url}/v1/gemm", json=request).raise_for_status()
                answered = time.perf_counter() - started
                http.get(f"{url}/v1/engines")  # It waits for them all.
                ready = time.perf_counter() - started
            what = f"The {start} start, seconds until"
            report(f"{what} the README's request is answered", answered, target, at_most=True)
            report(f"{what} all engines are open", ready)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender takes")
    parser.add_argument("--only", choices=["small", "large", "starts"])
    options = parser.parse_args()
    for part in (small, large):
        if options.only in (None, part.__name__):
            with serve() as url:
                part(url, options.rounds)
    if options.only in (None, "starts"):
        starts()


if __name__ == "__main__":
    main()
