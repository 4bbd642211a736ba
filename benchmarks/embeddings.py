"""Real embeddings by the million. A sentence each would take ten times as long as a token each."""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from engines.ops.dtypes import Array

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = "numpy", "scipy", "torch"
BATCH, TOKENS = 128, 24  # Of a paragraph, so many are taken.
DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef


def _paragraphs() -> Iterator[str]:
    for package in PACKAGES:
        for path in sorted(Path(sysconfig.get_path("purelib"), package).rglob("*.py")):
            try:
                nodes = ast.walk(ast.parse(path.read_bytes()))
            except SyntaxError:  # It is for a later Python.
                continue
            for node in (x for x in nodes if isinstance(x, DOCUMENTED)):
                yield from (ast.get_docstring(node) or "").split("\n\n")


def token_embeddings(count: int) -> Array:
    """Paragraphs are shuffled and never repeat, so later rows are of other texts."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    texts = sorted({" ".join(x.split()) for x in _paragraphs() if len(x.split()) > 5})
    np.random.default_rng(0).shuffle(texts)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    options = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
    found: list[Array] = []
    for first in range(0, len(texts), BATCH):
        with torch.no_grad():
            states = model(**(tokens := tokenizer(texts[first : first + BATCH], **options)))[0]
        found.append(torch.nn.functional.normalize(states[tokens["attention_mask"] > 0]).numpy())
        if sum(map(len, found)) >= count:
            return np.concatenate(found)[:count]
    raise ValueError(f"the docstrings have fewer than {count} tokens")
