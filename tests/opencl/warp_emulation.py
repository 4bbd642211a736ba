"""`weight_only` and `tensor_gemv` on a device without tensor cores."""

from functools import partial
from pathlib import Path

from engines.opencl.device import pocl
from engines.opencl.device.programs import source_of
from engines.opencl.kernels.tensor_core import gemv, weight_only

KERNELS = {
    "weight_only": (weight_only, weight_only.WeightOnly),
    "tensor_gemv": (gemv, gemv.TensorGemv),
}


def emulated_source(source_for, defines):
    """The function that multiplies is also handed a board, by which lanes exchange registers."""
    source = source_for(defines | {"HAS_LOP3": False})
    for old, new in {
        source_of(["warp"], {}).removeprefix(source_of([], {})): _read_emulation(),
        "void multiply_step(": "void multiply_step(local uint *board, ",
        " multiply_step(sums": " multiply_step(board, sums",
        "  // Groups that read": "  local uint board[6 * 32 * WARPS];\n  // Groups that read",
    }.items():
        assert old in source
        source = source.replace(old, new)
    return source


def _read_emulation():
    return "\n" + Path(__file__).with_suffix(".cl").read_text()


def add_kernel(name, engine, monkeypatch):
    """A device that has the instructions uses them."""
    module, kind = KERNELS[name]
    if not any(kernel.name == name for kernel in engine.kernels):
        emulated = partial(emulated_source, module.source_for)
        monkeypatch.setattr(module, "source_for", emulated)
        # PoCL would optimize the loops around those barriers for half a minute.
        options = ["-cl-opt-disable"] if engine.hardware.platform == pocl.PLATFORM else []
        monkeypatch.setattr(module, "options_for", lambda _: options)
        engine.kernels = (*engine.kernels, kind(engine))
