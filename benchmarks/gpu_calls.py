"""Whole calls to a server with a GPU, beside torch in process. Needs torch with CUDA.

python -m benchmarks.gpu_calls [layer] [chain] [search] [model] [planner]

The engine is `auto`, and calls go over a plain socket. Torch too begins and ends on the host.
"""

import argparse
import re
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, reduce

import numpy as np
import torch
from gemm_client import Client
from transformers import BertConfig, BertModel

from benchmarks.calls import TRANSPOSED, Case, Server, chain, random
from benchmarks.figures import report
from benchmarks.merging import Caller, load, put
from benchmarks.tensor_cores import size, to_numpy, to_torch, torch_stream
from benchmarks.turns import Timer, console, take_turns, timed
from examples.text_search import HEADS, LAYERS, WIDTH, encoder
from tests.support.bodies import described
from tests.support.server import ROOT

W = {"b": {"tensor": "w"}}
SEARCHES = {(1, 10): 1, (64, 10): 2, (1024, 10): 4, (64, 1000): 0.7}  # By queries and k.

rng = np.random.default_rng(0)


def calling(server: Server, case: Case) -> Timer:
    """Once it is compiled, and its weights are where they will stay."""
    timer = partial(server.connection.seconds_of, server.request(case))
    for _ in range(5):
        timer()
    return timer


def race(name: str, ours: Timer, theirs: Timer) -> tuple[float, float]:
    seconds = take_turns({"ours": ours, "torch": theirs}, 5, 0.03, settle=0)
    console.print(f"{name}: {seconds['ours'] * 1e6:,.0f} µs, torch {seconds['torch'] * 1e6:,.0f}")
    return seconds["ours"], seconds["torch"]


def rate(server: Server, case: Case, count: int) -> float:
    callers = [Caller(server.url, server.request(case)) for _ in range(count)]
    for _ in range(2):  # Each number of merged rows is planned once, and some are compiled.
        load(callers, 0.6)
    answers = max(load(callers, 0.4)[0] for _ in range(3))
    for caller in callers:
        caller.socket.close()
    return answers


def from_host(function: Callable[..., object], *arrays: np.ndarray) -> Timer:
    pinned = [to_torch(each).pin_memory() for each in arrays]
    return timed(lambda: function(*(x.cuda(non_blocking=True) for x in pinned)))


def layer(server: Server) -> None:
    a, b = random(1, 5120, dtype="float16"), random(5120, 5120, dtype="float16")
    put(server.http, "w", b)
    case, weights = Case("gemm", {"a": a}, W), to_torch(b).cuda()
    ours, _ = race("One row", calling(server, case), from_host(lambda x: (x @ weights).cpu(), a))
    report("One row by a stored 5120² float16, µs", ours * 1e6, 300, at_most=True)
    report("128 such callers, answers a second", rate(server, case, 128), 9000)


def layers(server: Server) -> None:
    case = chain(48, 8, 1536, tensors=48)
    halves = {name: (x.astype(np.float16),) for name, (x,) in case.stored.items()}
    case = case._replace(arrays={"x": case.arrays["x"].astype(np.float16)}, stored=halves)
    server.store(case)
    x, *weights = (to_torch(each).cuda() for (each,) in ([case.arrays["x"]], *halves.values()))
    graph = torch_stream(partial(reduce, torch.matmul, weights, x))
    ours, theirs = race("48 layers", calling(server, case), graph)
    report("A chain of 48 layers of 8 × 1536², over a CUDA graph", ours / theirs, 2.5, at_most=True)


def search(server: Server) -> None:
    table = torch.nn.functional.normalize(torch.randn(2_500_000, WIDTH, device="cuda")).half()
    put(server.http, "w", to_numpy(table))
    for (count, k), target in SEARCHES.items():
        queries = rng.standard_normal((count, WIDTH)).astype(np.float16)
        theirs = from_host(lambda x, k=k: [y.cpu() for y in (x @ table.T).topk(k)], queries)
        case, name = Case("search", {"a": queries}, W | {"k": k}), f"top {k:,} for {count:,}"
        ours, peer = race(name, calling(server, case), theirs)
        report(f"Search of 2,500,000 × 384 float16, {name}, over torch", peer / ours, target)
    exact = (table.float() @ to_torch(queries[0]).cuda().float()).topk(k).values.cpu()
    with Client(server.url) as client:
        np.testing.assert_allclose(client.search(queries, client.tensor("w"), k)[0][0], exact, 1e-4)
    single = Case("search", {"a": queries[:1]}, W)
    report("128 callers with single queries, answers a second", rate(server, single, 128), 8000)


def model(server: Server) -> None:
    """MiniLM's shapes, with random weights."""
    sizes = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "hidden_size": WIDTH}
    bert = BertModel(BertConfig(**sizes, intermediate_size=4 * WIDTH)).eval().half().cuda()
    with Client(server.url) as client:
        for name, weight in bert.state_dict().items():
            client.put(f"minilm.{name}", weight.cpu().numpy())
        client.save_chain("embed", encoder(client))

    def embed(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = bert(ids, mask).last_hidden_state
        return torch.nn.functional.normalize((mask[:, None].half() @ states)[:, 0]).cpu()

    for shape, target in {(256, 128): 1.0, (1, 16): 2.0}.items():
        ids, name = rng.integers(1000, 30_000, shape), "MiniLM in float16, {} × {}".format(*shape)
        inputs = {"ids": ids, "positions": np.indices(shape)[1], "mask": np.ones_like(ids)}
        case = Case("chain", inputs, {"chain": "embed"})
        ours, theirs = race(name, calling(server, case), from_host(embed, ids, inputs["mask"]))
        report(f"{name} tokens, over torch", theirs / ours, target)
    report("The rate of 64 callers, over one's", rate(server, case, 64) * ours, 8)


def planner(server: Server) -> None:
    regrets, errors = [], []
    for place in range(50):
        m, n, k = size(rng, 1, 1024, 1), size(rng, 64, 16384, 8), size(rng, 64, 4096, 8)
        put(server.http, "w", random(n, k))
        document = W | {"gemm_info": TRANSPOSED} | ({"top_k": 10} if place % 2 else {})
        cases = {
            engine: Case("gemm", {"a": random(m, k)}, document | {"engine": engine})
            for engine in ("auto", "cpu", "opencl")
        }
        seconds = take_turns({x: calling(server, y) for x, y in cases.items()}, 3, 0.003, 0.002)
        regrets.append(seconds["auto"] / min(seconds["cpu"], seconds["opencl"]))
        computed = statistics.median(_computing(server, cases["auto"]) for _ in range(7))
        asked = document | {"a": described("float32", m, k)}
        chosen = server.http.post("/v1/gemm/estimate", json=asked).json()["chosen"]
        errors.append(abs(chosen["seconds"] / computed - 1))
        console.print(
            f"{m}×{n}×{k}{' top 10' * (place % 2)}: {chosen['engine']} {chosen['kernel']}, "
            f"estimate {chosen['seconds'] * 1e6:.0f} µs, compute {computed * 1e6:.0f}; calls "
            + ", ".join(f"{engine} {each * 1e6:.0f}" for engine, each in seconds.items())
        )
    mean = statistics.geometric_mean(regrets)
    report("`auto` over the better engine, in the mean", mean, 1.03, at_most=True)
    report("`auto` over the better engine, at worst", max(regrets), 1.3, at_most=True)
    report("Median error of `estimate`", statistics.median(errors), 0.15, at_most=True)


def _computing(server: Server, case: Case) -> float:
    server.connection.send(server.request(case))
    return float(re.findall(r"compute;dur=([\d.]+)", server.connection.receive())[0]) / 1000


def main() -> None:
    parts = {"layer": layer, "chain": layers, "search": search, "model": model, "planner": planner}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    torch.set_grad_enabled(False)
    with ExitStack() as stack:
        server = Server(stack, ROOT, "auto")
        for name in parser.parse_args().parts:
            parts[name](server)


if __name__ == "__main__":
    main()
