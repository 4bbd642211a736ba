"""What `gemm import` says of the scales that a quantized checkpoint has beside its weights."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gemm_client._replies import TensorInfo

SCALE_SUFFIXES = "_scale", "_scale_inv"  # DeepSeek's is a factor too, despite its name.
SCALED_DTYPES = "int8", "uint8", "float8_e4m3fn", "float8_e5m2"


def advice(stored: Sequence[TensorInfo]) -> Iterator[str]:
    """A line for each kind of scaled weights, with the first of them as its example."""
    tensors = {each["name"]: each for each in stored}
    kinds: dict[object, list[tuple[TensorInfo, dict[str, Any]]]] = {}
    for weights in stored:
        if operand := _operand(weights, tensors):
            kind = weights["dtype"], *operand, str(operand.get("block")), *operand["scale"]
            kinds.setdefault(kind, []).append((weights, operand))
    for (weights, operand), *others in kinds.values():
        which = weights["name"] + (f" and {len(others)} more" if others else "")
        how = json.dumps({"b": operand, "gemm_info": {"transpose_b": True}})
        yield f"To multiply by {which} with the checkpoint's scales, give gemm {how}"
        if "block" in operand:
            yield "That block is inferred from the shapes; the model's config.json has its own"
        if "step" in operand["scale"]:
            yield 'Each step there is a "view" of the tensor of that name, with "reshape": [-1, 1]'


def _operand(weights: TensorInfo, tensors: Mapping[str, TensorInfo]) -> dict[str, Any] | None:
    name, shape = weights["name"], weights["shape"]
    scale = next((tensors[name + x] for x in SCALE_SUFFIXES if name + x in tensors), None)
    if not scale or weights["dtype"] not in SCALED_DTYPES or len(shape) != 2:
        return None
    operand: dict[str, Any] = {"tensor": name}
    for field, part in (("scale", scale), ("zero_point", tensors.get(f"{name}_zero_point"))):
        if part and part["shape"] == shape[:1] != [1]:  # As it is, it would run along K.
            operand[field] = {"step": part["name"].rpartition(".")[2]}
        elif part:
            operand[field] = {"tensor": part["name"]}
    if len(grid := scale["shape"]) == 2 and any(
        x not in (1, y) for x, y in zip(grid, shape, strict=True)
    ):
        operand["block"] = [*map(_side, shape, grid)]
    return operand


def _side(length: int, blocks: int) -> int:
    """Checkpoints do not say. Where the last block is short, the others are a power of two."""
    least = -(-length // max(blocks, 1))
    power = 1 << (least - 1).bit_length()
    return power if -(-length // power) == blocks else least
