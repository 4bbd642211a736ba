"""MiniLM as a saved chain over HTTP, beside onnxruntime and torch in process.

python -m benchmarks.models [--engine auto] [--rounds 5]
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnxruntime
import torch
from gemm_client import Client
from huggingface_hub import hf_hub_download
from transformers import AutoModel

from benchmarks.figures import report
from benchmarks.server import serve
from benchmarks.turns import console, take_turns, timed
from engines.cpu.machine import usable_threads
from engines.ops.dtypes import Array
from examples.text_search import MODEL, encoder

TARGETS = {(1, 16): 1.0, (32, 128): 1.2}  # By sentences and tokens.
CALLERS = 16

rng = np.random.default_rng(0)


def tokens(sentences: int, length: int) -> dict[str, Array]:
    ids = rng.integers(1000, 30_000, (sentences, length))
    return {"ids": ids, "positions": np.indices(ids.shape)[1], "mask": np.ones_like(ids)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    options, settings = parser.parse_args(), onnxruntime.SessionOptions()
    torch.set_num_threads(threads := usable_threads())
    torch.set_grad_enabled(False)
    settings.intra_op_num_threads, model = threads, AutoModel.from_pretrained(MODEL)
    graph = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(graph, settings)
    with serve() as url, Client(url) as client:
        client.import_checkpoint(hf_hub_download(MODEL, "model.safetensors"), "minilm.")
        client.save_chain("embed", encoder(client), engine=options.engine)
        embed = partial(client.run_chain, "embed")
        for (sentences, length), target in TARGETS.items():
            given = tokens(sentences, length)
            feed = {"input_ids": given["ids"], "attention_mask": given["mask"]}
            feed["token_type_ids"] = np.zeros_like(given["ids"])
            timers = {
                "ours": timed(partial(embed, given)),
                "onnxruntime": timed(partial(session.run, None, feed)),
                "torch": timed(partial(model, **{x: torch.tensor(y) for x, y in feed.items()})),
            }
            seconds = take_turns(timers, options.rounds)
            console.print(", ".join(f"{x} {each * 1000:.2f} ms" for x, each in seconds.items()))
            ratio = min(seconds["onnxruntime"], seconds["torch"]) / seconds["ours"]
            report(f"{sentences} × {length} tokens, over the faster peer", ratio, target)

        calls = [timed(partial(embed, tokens(1, n))) for n in rng.permutation(range(17, 65))[:20]]
        new, _, seen = (statistics.mean(call() for call in calls) for _ in range(3))
        report(
            "A sentence of a new length, over one of a known length", new / seen, 1.1, at_most=True
        )

        calls = [timed(partial(embed, tokens(1, n))) for n in rng.integers(4, 129, 1000)]
        new, seen = (sum(call() for call in calls) for _ in range(2))
        report("1,000 sentences of 4 to 128 tokens, over the same again", new / seen)

        def crowd(callers: int) -> None:
            with ThreadPoolExecutor(callers) as pool:
                [*pool.map(embed, [tokens(1, 16)] * 8 * CALLERS)]

        seconds = take_turns({x: timed(partial(crowd, x)) for x in (1, CALLERS)}, 2)
        report(f"The rate of {CALLERS} callers, over one's", seconds[1] / seconds[CALLERS])


if __name__ == "__main__":
    main()
