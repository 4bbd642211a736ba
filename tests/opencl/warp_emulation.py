"""`weight_only` on a device without tensor cores."""

from pathlib import Path

from engines.opencl.programs import source_of
from engines.opencl.tensor_core import weight_only

BOARD = {
    "void multiply_octet(": "void multiply_octet(local uint *board, ",
    "multiply_octet(sums": "multiply_octet(board, sums",
    "  float4 sums[OCTETS][4];": "  local uint board[6 * 32 * WARPS];\n  float4 sums[OCTETS][4];",
}


def emulated_source(defines):
    head = source_of(["weights"], defines)
    body = source_of(["weights", "weight_only"], defines).removeprefix(head)
    for old, new in BOARD.items():
        assert body.count(old) == 1
        body = body.replace(old, new)
    return head + Path(__file__).with_suffix(".cl").read_text() + body


def add_weight_only(engine, monkeypatch):
    """A device that has the instructions uses them."""
    if not any(kernel.name == "weight_only" for kernel in engine.kernels):
        monkeypatch.setattr(weight_only, "source_for", emulated_source)
        monkeypatch.setattr(weight_only, "options_for", lambda _: [])
        engine.kernels = (*engine.kernels, weight_only.WeightOnly(engine))
