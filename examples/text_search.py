"""From token ids to neighbours in one call: MiniLM, its pooling and `search` as a saved chain.

python examples/text_search.py [http://localhost:8000]
"""

import json
import sys

import numpy as np
from gemm_client import Client, Lazy
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

MODEL, LAYERS, HEADS, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 6, 12, 384
TEXTS = "Delete a folder and all in it.", "The median of some numbers.", "Sleep for a second."


def encoder(client: Client) -> Lazy:
    """Unit vectors, from the inputs `ids`, `positions` and `mask`."""
    ids, positions, mask = (
        client.input(x, "int64", (None, None)) for x in ("ids", "positions", "mask")
    )

    def weight(name: str) -> Lazy:
        return client.tensor(f"minilm.{name}.weight")

    def linear(name: str, x: Lazy) -> Lazy:
        return x @ weight(name).T + client.tensor(f"minilm.{name}.bias")

    def norm(name: str, x: Lazy) -> Lazy:
        return x.normalize(weight(name), client.tensor(f"minilm.{name}.bias"), epsilon=1e-12)

    x = weight("embeddings.word_embeddings")[ids] + weight("embeddings.token_type_embeddings")[0]
    x = norm("embeddings.LayerNorm", x + weight("embeddings.position_embeddings")[positions])
    keys = mask[:, None, None]
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        q, k, v = (
            linear(f"{layer}.attention.self.{name}", x)
            .reshape(None, None, HEADS, -1)
            .swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        heads = (q @ k.mT).softmax((WIDTH / HEADS) ** -0.5, mask=keys) @ v
        mixed = linear(
            f"{layer}.attention.output.dense", heads.swapaxes(1, 2).reshape(None, None, -1)
        )
        x = norm(f"{layer}.attention.output.LayerNorm", x + mixed)
        hidden = linear(f"{layer}.intermediate.dense", x).activation("gelu")
        x = norm(f"{layer}.output.LayerNorm", x + linear(f"{layer}.output.dense", hidden))
    return (mask[:, None].astype(x.dtype) @ x)[:, 0].normalize(kind="l2")


def tokens_of(*texts: str) -> dict[str, np.ndarray]:
    tokens = AutoTokenizer.from_pretrained(MODEL)(texts, padding=True, return_tensors="np")
    ids = tokens["input_ids"]
    return {"ids": ids, "positions": np.indices(ids.shape)[1], "mask": tokens["attention_mask"]}


def main(url: str = "http://localhost:8000") -> None:
    with Client(url) as client:
        client.import_checkpoint(hf_hub_download(MODEL, "model.safetensors"), "minilm.")
        client.save_chain("embed", embeddings := encoder(client))
        client.run_chain("embed", tokens_of(*TEXTS), store_as="texts")
        scores, rows = embeddings.search(client.tensor("texts"), k=2)
        client.save_chain("find", {"scores": scores, "rows": rows})

    inputs = {name: x.tolist() for name, x in tokens_of("wait a moment").items()}
    print(f"curl {url}/v1/chain -d '{json.dumps({'chain': 'find', 'inputs': inputs})}'")


if __name__ == "__main__":
    main(*sys.argv[1:])
