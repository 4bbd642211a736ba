"""Runs a feed-forward layer of a real checkpoint on the service, and checks it against NumPy.

python examples/checkpoint_layer.py [http://localhost:8000]
"""

import json
import math
import sys

import httpx
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import numpy as safetensors

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYER = "encoder.layer.0.intermediate.dense"


def main(url: str = "http://localhost:8000") -> None:
    checkpoint = safetensors.load_file(hf_hub_download(MODEL, "model.safetensors"))
    tokens = checkpoint["embeddings.word_embeddings.weight"][2000:2256]
    weight, bias = checkpoint[f"{LAYER}.weight"], checkpoint[f"{LAYER}.bias"]

    # PyTorch keeps a weight as [out, in], hence transpose_b.
    request = {"gemm_info": {"transpose_b": True, "activation": "gelu"}}
    body = safetensors.save(
        {"a": tokens, "b": weight, "bias": bias}, {"request": json.dumps(request)}
    )
    headers = {"Content-Type": "application/x-safetensors"}
    reply = httpx.post(f"{url}/v1/gemm", content=body, headers=headers, timeout=120)
    out = safetensors.load(reply.raise_for_status().content)["out"]

    x = tokens.astype(np.float64) @ weight.T + bias
    expected = x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    np.testing.assert_allclose(out, expected, rtol=1e-5, atol=1e-6)
    print(f"{LAYER}: {list(tokens.shape)} → {list(out.shape)}, agrees with NumPy")
    print(f"largest error: {np.abs(out - expected).max():.1e}")
    for name in ("Gemm-Engine", "Gemm-Kernel", "Server-Timing"):
        print(f"{name}: {reply.headers[name]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
