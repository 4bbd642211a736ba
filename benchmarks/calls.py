"""Whole calls over HTTP: what a new scalar, shape or chain costs, and each class of product.

python -m benchmarks.calls [--against CHECKOUT] [--only WORD] [--rounds 15] [--engine auto]

Calls go over a plain socket, so no client library is measured. With `--against`, a server from
another checkout takes turns with this one's, and each ratio is the median over pairs of turns.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
from rich.table import Table

from benchmarks.figures import report
from benchmarks.server import serve
from benchmarks.sockets import Connection, posted
from benchmarks.turns import console
from engines.ops.dtypes import DTYPES, Array
from tests.support.bodies import JSON, SAFETENSORS, described, encode, safetensors_file
from tests.support.server import ROOT

TURN_SECONDS = 0.03
TRANSPOSED = {"transpose_b": True}

rng = np.random.default_rng(0)


class Case(NamedTuple):
    op: str
    arrays: Mapping[str, Array]
    document: dict[str, Any] = {}  # noqa: RUF012
    stored: Mapping[str, tuple[Array, ...]] = {}  # Each is put, and then appended to.


def random(*shape: int, dtype: str = "float32") -> Array:
    values = rng.random(shape, np.float32)
    return (values * 100 if "int" in dtype else values - 0.5).astype(DTYPES[dtype].numpy)


def inline(m: int, n: int, k: int, dtype: str = "float32", **document: Any) -> Case:
    return Case("gemm", {"a": random(m, k, dtype=dtype), "b": random(k, n, dtype=dtype)}, document)


def layer(m: int, n: int, k: int, dtype: str = "float32", **b: str) -> Case:
    op, a = ("gemmlowp", "uint8") if dtype == "int8" else ("gemm", dtype)
    document = {"b": {"tensor": "w", **b}, "gemm_info": TRANSPOSED}
    return Case(op, {"a": random(m, k, dtype=a)}, document, {"w": (random(n, k, dtype=dtype),)})


def search(queries: int, *runs: int) -> Case:
    document = {"b": {"tensor": "w"}, "gemm_info": TRANSPOSED, "top_k": 10}
    table = tuple(random(rows, 384) for rows in runs)
    return Case("gemm", {"a": random(queries, 384)}, document, {"w": table})


def chain(length: int, rows: int, width: int, tensors: int = 1) -> Case:
    """Layers of that many different stored matrices."""
    steps = [
        {
            "id": f"s{i}",
            "op": "gemm",
            "a": {"step": f"s{i - 1}"},
            "b": {"tensor": f"w{i % tensors}"},
        }
        for i in range(length)
    ]
    steps[0]["a"] = {"attached": "x"}
    weights = {f"w{i}": (random(width, width) * (12 / width) ** 0.5,) for i in range(tensors)}
    return Case("chain", {"x": random(rows, width)}, {"steps": steps}, weights)


CLASSES = {
    "16³": lambda: inline(16, 16, 16),
    "150×170×130": lambda: inline(150, 170, 130),
    "700×900×1100": lambda: inline(700, 900, 1100),
    "1800³": lambda: inline(1800, 1800, 1800),
    "40×2500×2300": lambda: inline(40, 2500, 2300),
    "600³ float64": lambda: inline(600, 600, 600, "float64"),
    "500×1500×400, GELU": lambda: inline(500, 1500, 400, gemm_info={"activation": "gelu"}),
    "batch of 3000 20³": lambda: Case("gemm", {x: random(3000, 20, 20) for x in "ab"}),
    "convolution": lambda: Case(
        "gemm",
        {"a": random(2, 50, 50, 64), "b": random(3, 3, 64, 96)},
        {"gemm_info": {"convolution": {"padding": [1, 1, 1, 1]}}},
    ),
    "mul of 300,000": lambda: Case("mul", {x: random(300_000) for x in "ab"}),
    "add of 512×768 and a row": lambda: Case("add", {"a": random(512, 768), "b": random(768)}),
    "stored 1×640×640": lambda: layer(1, 640, 640),
    "stored 1×5000×3000": lambda: layer(1, 5000, 3000),
    "stored 14×5000×3000": lambda: layer(14, 5000, 3000),
    "stored 200×3000×1000": lambda: layer(200, 3000, 1000),
    "stored 1×5000×3000 int8": lambda: layer(1, 5000, 3000, "int8"),
    "stored 100×3000×1000 int8": lambda: layer(100, 3000, 1000, "int8"),
    "stored 1×5000×3000 int4": lambda: layer(1, 5000, 3000, quantize="int4"),
    "top 10 of 90,000, 1 query": lambda: search(1, 90_000),
    "top 10 of 90,000, 30 queries": lambda: search(30, 90_000),
    "top 10 after 8 appends": lambda: search(1, *(45_000 >> i for i in range(9))),
    "chain of 12 8×512²": lambda: chain(12, 8, 512, tensors=12),
}


class Server:
    def __init__(self, stack: ExitStack, checkout: Path, engine: str) -> None:
        cache = {} if checkout == ROOT else {"GEMM_CACHE_DIR": checkout / "build" / "test-cache"}
        url = stack.enter_context(serve(cwd=checkout, env=cache))
        self.http = stack.enter_context(httpx.Client(base_url=url, timeout=600, trust_env=False))
        self.url, self.engine, self._stack = url, engine, stack

    @cached_property
    def connection(self) -> Connection:
        """Opened late: a silent one would be closed while another server calibrates."""
        return self._stack.enter_context(Connection(self.url))

    def store(self, case: Case) -> None:
        for name, runs in case.stored.items():
            for place, rows in enumerate(runs):
                method, path = ("POST", f"{name}/rows") if place else ("PUT", name)
                body = {"content": safetensors_file({name: rows})}
                body["headers"] = {"Content-Type": SAFETENSORS}
                self.http.request(method, f"/v1/tensors/{path}", **body).raise_for_status()

    def request(self, case: Case, route: str = "", form: str = SAFETENSORS) -> bytes:
        body = encode(form, case.arrays, {"engine": self.engine} | case.document)
        return posted(f"{self.url}/v1/{case.op}{route}", **body)

    def turn(self, requests: Iterator[bytes], count: int) -> float:
        """The median seconds of the next calls."""
        batch = [*itertools.islice(requests, count)]
        return statistics.median(map(self.connection.seconds_of, batch))


def classes(servers: list[Server], only: str, rounds: int) -> None:
    table = Table("Call", "ms", "Other, ms", "Ratio", title="Whole calls")
    for name, case in ((name, make()) for name, make in CLASSES.items() if only in name):
        if any(x.http.get(f"/v1/{case.op}").status_code == 404 for x in servers):
            continue  # The other checkout lacks the operation.
        for server in servers:
            server.store(case)
        streams = [itertools.repeat(server.request(case)) for server in servers]
        warm = [server.turn(stream, 5) for server, stream in zip(servers, streams, strict=True)]
        count, turns = max(int(TURN_SECONDS / warm[0]), 2), np.empty((rounds, len(servers)))
        for seconds in turns:
            for place in rng.permutation(len(servers)):
                time.sleep(0.005)  # The other server's threads stop spinning.
                seconds[place] = servers[place].turn(streams[place], count)
        ratios = [f"{np.median(turns[:, 0] / turns[:, 1]):.2f}"] if len(servers) > 1 else []
        table.add_row(name, *(f"{x * 1000:.3g}" for x in np.median(turns, axis=0)), *ratios)
        report(f"{name}, ms", np.median(turns[:, 0]) * 1000)
    if servers[1:]:
        console.print(table)


def novelties(server: Server, rounds: int) -> None:
    """Each kind of call takes turns with a repeated 16³ product."""
    plain, rows, count = inline(16, 16, 16), layer(1, 48, 40), 20
    heights = rng.permutation(count * (rounds + 1)) + 1
    chains = {"one matrix": chain(48, 4, 16), "48 matrices": chain(48, 4, 16, tensors=48)}
    streams = {
        "A new `alpha`": (
            1.5,
            (plain._replace(document={"alpha": x}) for x in itertools.count(2.5)),
        ),
        "A new M against a stored B": (
            3,
            (rows._replace(arrays={"a": random(m, 40)}) for m in heights),
        ),
        **{f"A chain of 48 tiny steps on {x}": (3, itertools.repeat(y)) for x, y in chains.items()},
    }
    for case in (rows, *chains.values()):
        server.store(case)
    repeated = itertools.repeat(server.request(plain))
    for name, (target, cases) in streams.items():
        requests = map(server.request, cases)
        turns = [[server.turn(x, count) for x in (requests, repeated)] for _ in range(rounds + 1)]
        own, usual = np.array(turns[1:]).T
        report(f"{name}, over a repeated 16³", np.median(own / usual), target, at_most=True)


def delay_of_probes(server: Server) -> None:
    """The longest wait for /healthz while a chain of 64 shapes that are all new is validated."""
    longest = []
    with Connection(server.url) as other:
        probe = f"GET /healthz HTTP/1.1\r\nHost: {httpx.URL(server.url).host}\r\n\r\n".encode()
        for _ in range(9):
            rows, *sizes = rng.integers(100, 3000, 66).tolist()
            case = chain(64, 1, 1)._replace(arrays={})
            for step, shape in zip(case.document["steps"], itertools.pairwise(sizes), strict=True):
                step["b"] = described("float32", *shape)
            case.document["steps"][0]["a"] = described("float32", rows, sizes[0])
            other.send(server.request(case, "/validate", JSON))
            waits = [server.connection.seconds_of(probe)]
            while not other.has_reply:
                waits.append(server.connection.seconds_of(probe))
            other.receive()
            longest.append(max(waits) * 1000)
    what = "Longest wait for `/healthz` while a new chain of 64 steps is validated, ms"
    report(what, statistics.median(longest), 25, at_most=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="the root of another checkout")
    parser.add_argument("--only", default="", help="a part of the names of classes, or `new`")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--engine", default="auto")
    options = parser.parse_args()
    with ExitStack() as stack:
        checkouts = [ROOT, *([options.against.resolve()] if options.against else [])]
        servers = [Server(stack, each, options.engine) for each in checkouts]
        if options.only != "new":
            classes(servers, options.only, options.rounds)
        if options.only in ("", "new"):
            novelties(servers[0], options.rounds)
            delay_of_probes(servers[0])


if __name__ == "__main__":
    main()
