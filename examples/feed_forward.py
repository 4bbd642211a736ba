"""A feed-forward block of GPT-2 as one chain, on weights that are uploaded once.

python examples/feed_forward.py [http://localhost:8000]
"""

import sys

import numpy as np
import torch
from gemm_client import Client, Step, Tensor
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoTokenizer

MODEL, PREFIX, LAYER = "openai-community/gpt2", "example.gpt2.", 0
TEXT = "Only these few rows travel, and the hidden layer never leaves the server."


def reference() -> tuple[torch.Tensor, torch.Tensor]:
    """What enters the block and what leaves it, as PyTorch runs the model."""
    model, seen = AutoModel.from_pretrained(MODEL), []
    model.h[LAYER].mlp.register_forward_hook(lambda _, given, out: seen.extend([*given, out]))
    model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    return seen[0], seen[1]


def stored(name: str) -> Tensor:
    return Tensor(f"{PREFIX}h.{LAYER}.mlp.{name}")


def main(url: str = "http://localhost:8000") -> None:
    torch.set_grad_enabled(False)
    x, expected = reference()
    up = Step(
        "up", "gemm", x.numpy(), stored("c_fc.weight"), bias=stored("c_fc.bias"),
        activation="gelu_tanh",
    )  # fmt: skip
    down = Step("down", "gemm", up, stored("c_proj.weight"), bias=stored("c_proj.bias"))

    with Client(url) as client:
        tensors = client.import_checkpoint(hf_hub_download(MODEL, "model.safetensors"), PREFIX)
        client.chain(up, down)  # The first use packs the weights.
        result = client.chain(up, down)
        client.delete_all(PREFIX)

    np.testing.assert_allclose(result.out, expected, rtol=1e-4, atol=1e-4)
    print(f"Stored {len(tensors)} tensors; the block on {list(x.shape)} agrees with PyTorch")
    print(f"{result.seconds['compute'] * 1000:.1f} ms on {result.engine}, kernel {result.kernel}")


if __name__ == "__main__":
    main(*sys.argv[1:])
