"""`search` over HTTP beside faiss in process; and what filters, edits and appends cost it.

python -m benchmarks.search [--rows 1000000] [--only gaussian|clustered|real|alike|changes]
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import faiss
import numpy as np
import psutil
from gemm_client import Client, Tensor

from benchmarks.embeddings import token_embeddings
from benchmarks.figures import report
from benchmarks.server import launch
from benchmarks.turns import Timer, console, take_turns, timed
from engines.cpu.arithmetic import HAS_VNNI
from engines.ops.dtypes import Array
from tests.support.server import ROOT

WIDTH, K, CHANGED_ROWS = 384, 10, 100
TARGETS = {1: 8, 64: 3.5 if HAS_VNNI else 2, 1024: 3.5 if HAS_VNNI else 2}  # By queries.
PANORAMA_LEVELS = 8
TABLE = Tensor("table")

rng = np.random.default_rng(0)
Draw = Callable[[int], Array]


def gaussian(count: int) -> Array:
    rows = rng.standard_normal((count, WIDTH), np.float32)
    faiss.normalize_L2(rows)
    return rows


def clustered(clusters: int, spread: float) -> Draw:
    """Like embeddings, they have a common direction, and a few dimensions vary most."""
    weights = np.arange(1, WIDTH + 1, dtype=np.float32) ** -0.3
    centres = (gaussian(clusters) + gaussian(1) / 2) * weights

    def draw(count: int) -> Array:
        rows = gaussian(count)
        rows *= spread * weights
        rows += centres[rng.integers(0, clusters, count)]
        faiss.normalize_L2(rows)
        return rows

    return draw


def embedded(count: int) -> Draw:
    """MiniLM's unit vectors for that many tokens of docstrings."""
    if not (path := ROOT / "build" / f"embeddings-{count}.npy").exists():
        np.save(path, token_embeddings(count))
    rows, taken = np.load(path), 0

    def draw(count: int) -> Array:
        nonlocal taken
        return rows[taken : (taken := taken + count)]

    return draw


@contextmanager
def serving(
    rows: Array, engine: str
) -> Iterator[tuple[Client, Callable[..., Timer], Callable[[], int]]]:
    """A client, what makes a timer of a search, and what reads the server's anonymous memory."""
    with launch() as (url, server), Client(url) as client:

        def searching(queries: Array, table: Tensor = TABLE, **options: Any) -> Timer:
            return timed(partial(client.search, queries, table, K, engine=engine, **options))

        def resident() -> int:
            usage = psutil.Process(server.pid).memory_info()
            return usage.rss - usage.shared

        client.put(TABLE.name, rows)
        yield client, searching, resident


def _mean_of(timers: list[Timer]) -> float:
    return statistics.mean(timer() for timer in timers)


def beside_faiss(name: str, draw: Draw, options: argparse.Namespace) -> None:
    rows = draw(options.rows)
    indexes = {
        "flat": faiss.IndexFlatIP(WIDTH),
        "Panorama": faiss.IndexFlatL2Panorama(WIDTH, PANORAMA_LEVELS),
    }
    for index in indexes.values():
        index.add(rows)
    with serving(rows, options.engine) as (client, searching, resident):
        searching(draw(64), draw(5000), kernel="screened" if options.engine == "cpu" else None)()
        before = resident()  # With the code compiled.
        for count, target in TARGETS.items():
            queries = draw(count)
            found = client.search(queries[:64], TABLE, K, engine=options.engine)[0]
            np.testing.assert_allclose(found, indexes["flat"].search(queries[:64], K)[0], atol=1e-6)
            # What a single query costs depends on its neighbours, so several take turns.
            batches = np.split(np.r_[queries, draw(15)], 16) if count == 1 else [queries]
            timers = {"ours": [*map(searching, batches)]} | {
                name: [timed(partial(index.search, each, K)) for each in batches]
                for name, index in indexes.items()
            }
            means = {name: partial(_mean_of, each) for name, each in timers.items()}
            seconds = take_turns(means, 1 if count > 64 else options.rounds)
            console.print(", ".join(f"{x} {each * 1000:.1f} ms" for x, each in seconds.items()))
            best = min(indexes, key=seconds.__getitem__)
            if count == 64:  # The slower one would take minutes over 1,024.
                indexes = {x: y for x, y in indexes.items() if x in (best, "flat")}
            report(
                f"{name}, {count:,} at once, over faiss", seconds[best] / seconds["ours"], target
            )
        added = (resident() - before) / rows.nbytes
        report(f"{name}, memory that it adds, over the table's size", added, 0.35, at_most=True)


def alike(options: argparse.Namespace) -> None:
    """Rows within 0.01% of a few centres. With an alpha, `top_k` is a plain scan."""
    for clusters in (1, 10):
        draw = clustered(clusters, 1e-4)
        with serving(draw(options.rows), options.engine) as (client, searching, _):
            for queries in map(draw, (1, 64)):
                plain = partial(
                    client.top_k,
                    queries,
                    TABLE,
                    K,
                    transpose_b=True,
                    alpha=2,
                    engine=options.engine,
                )
                seconds = take_turns(
                    {"ours": searching(queries), "plain": timed(plain)}, options.rounds
                )
                what = f"Near-duplicates of {clusters}, {len(queries)} at once, over a plain scan"
                report(what, seconds["ours"] / seconds["plain"], 1.3, at_most=True)


def changes(options: argparse.Namespace) -> None:
    count, query = options.rows, gaussian(1)
    with serving(gaussian(count), options.engine) as (client, searching, _):

        def some() -> Array:
            return rng.choice(count, CHANGED_ROWS, replace=False)

        usual, half = searching(query), searching(query, only=rng.random(count) < 0.5)
        timers = {"usual": usual, "half": half, "few": lambda: searching(query, only=some())()}
        seconds = take_turns(timers, 3 * options.rounds, settle=0)
        report(
            "A filter that keeps half, over none",
            seconds["half"] / seconds["usual"],
            1.15,
            at_most=True,
        )
        report(f"A filter of {CHANGED_ROWS} rows, ms", seconds["few"] * 1000, 2, at_most=True)
        for name, change in {
            "Overwriting": lambda: client.update(TABLE.name, some(), gaussian(CHANGED_ROWS)),
            "Deleting": lambda: client.delete_rows(TABLE.name, some()),
            "Appending": lambda: client.append(TABLE.name, gaussian(CHANGED_ROWS)),
        }.items():
            extra = statistics.median(
                timed(change)() + usual() - seconds["usual"] for _ in range(50)
            )
            report(
                f"{name} {CHANGED_ROWS} rows and the next query, ms extra",
                extra * 1000,
                50,
                at_most=True,
            )
        after = take_turns({"usual": usual}, 3 * options.rounds, settle=0)["usual"]
        report("A query after 50 of each, over what it was", after / seconds["usual"])


def main() -> None:
    parts = {
        "gaussian": partial(beside_faiss, "Gaussian", gaussian),
        "clustered": partial(beside_faiss, "Clustered", clustered(2000, 0.8)),
        "real": lambda options: beside_faiss("MiniLM's", embedded(options.rows + 10_000), options),
        "alike": alike,
        "changes": changes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engine", default="cpu")
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name](options)


if __name__ == "__main__":
    main()
