"""What each narrow format does to GPT-2's perplexity: `python -m benchmarks.accuracy`.

The CPU engine does the products with weights, and PyTorch the rest. The text is from Python's
language reference, as the standard library has it.
"""

import argparse
from functools import partial
from pydoc_data.topics import topics

import torch
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from benchmarks.formats import ALL, FORMATS, Weights, narrowed
from benchmarks.turns import console
from engines.cpu.engine import CpuEngine
from engines.operands.tensors import Tensor
from engines.ops.configs import BlockScaledGemm
from engines.runtime import Runtime, default_cache_dir

MODEL, TOPICS, CONTEXT = "openai-community/gpt2", ("objects", "naming", "exceptions", "types"), 512
# The format of the weights, and the dtype that each row of activations is scaled to, if any.
CASES = [
    *((name, None) for name in FORMATS if name not in ("float16", "quantize int8")),
    ("int8 by column", "int8"),
    ("e4m3 by column", "float8_e4m3fn"),
]


def linear(
    runtime: Runtime, weights: Weights, dtype: str | None, bias: torch.Tensor | int, x: torch.Tensor
) -> torch.Tensor:
    rows = x.flatten(0, -2).numpy()
    parts = narrowed(rows, dtype, (1, ALL)) if dtype else {"": rows}
    operands: dict[str, Tensor] = {f"a{suffix}": part for suffix, part in parts.items()}
    out = runtime.run(BlockScaledGemm(b_block=weights.block), **operands, **weights.operands)
    return torch.from_numpy(out).unflatten(0, x.shape[:-1]) + bias


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=4, help=f"of {CONTEXT} tokens each")
    count = parser.parse_args().windows
    torch.set_grad_enabled(False)
    runtime = Runtime([CpuEngine(default_cache_dir())])
    model, text = AutoModelForCausalLM.from_pretrained(MODEL), " ".join(topics[x] for x in TOPICS)
    ids = AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), verbose=False)["input_ids"]
    windows = torch.tensor(ids[: count * CONTEXT]).reshape(count, CONTEXT)

    def perplexity(logits: torch.Tensor) -> str:
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        return f"{loss.exp():.2f}"

    table = Table("weights", "activations", "in its blocks", "and in its head", box=None)
    for name, dtype in CASES:
        for layer in (each for each in model.modules() if isinstance(each, Conv1D)):
            weights = FORMATS[name](layer.weight.numpy())
            layer.forward = partial(linear, runtime, weights, dtype, layer.bias)
        states = model.transformer(windows).last_hidden_state[:, :-1]
        head = FORMATS[name](model.lm_head.weight.numpy().T)
        heads = model.lm_head, partial(linear, runtime, head, dtype, 0)
        table.add_row(name, dtype or "float32", *(perplexity(each(states)) for each in heads))
    console.print(table)


if __name__ == "__main__":
    main()
