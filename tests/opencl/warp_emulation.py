"""The kernels on warp.cl, on a device without tensor cores."""

import re
from pathlib import Path

from engines.opencl.device import pocl
from engines.opencl.device.programs import Programs, source_of
from engines.opencl.kernels.tensor_core import attention, gemv, weight_only

# Each is given a board, by which lanes exchange registers.
IN_STEPS = {
    "void multiply_step(": "void multiply_step(local uint *board, ",
    " multiply_step(sums": " multiply_step(board, sums",
    "  // Groups that read": "  local uint board[6 * 32 * WARPS];\n  // Groups that read",
}
IN_ATTENTION = {"  local uint4 blocks": "  local uint board[6 * 128];\n  local uint4 blocks"}
KERNELS = {
    "weight_only": (weight_only.WeightOnly, IN_STEPS),
    "tensor_gemv": (gemv.TensorGemv, IN_STEPS),
    "attention": (attention.Attention, IN_ATTENTION),
}


def emulated_source(source, changes):
    for old, new in {
        source_of(["warp"], {}).removeprefix(source_of([], {})): _read_emulation(),
        **changes,
    }.items():
        assert old in source
        source = source.replace(old, new)
    return re.sub("#define (HAS_LOP3|IS_AMPERE_OR_LATER) 1", "", source)


def _read_emulation():
    return "\n" + Path(__file__).with_suffix(".cl").read_text()


def add_kernel(name, engine, monkeypatch):
    """A device that has the instructions uses them."""
    if any(kernel.name == name for kernel in engine.kernels):
        return
    (kind, changes), get = KERNELS[name], Programs.get
    # PoCL would optimize the loops around those barriers for half a minute.
    options = ["-cl-opt-disable"] if engine.hardware.platform == pocl.PLATFORM else []

    def get_emulated(programs, program, source, *more, **named):
        if program != name:
            return get(programs, program, source, *more, **named)
        return get(programs, program, emulated_source(source, changes), options)

    monkeypatch.setattr(Programs, "get", get_emulated)
    engine.kernels = (*engine.kernels, kind(engine))
