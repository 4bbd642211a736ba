"""The portable kernels in the dialects of other drivers, by clang: `make test-ptx`.

PoCL's wheel compiles OpenCL C 1.2. NVIDIA's driver and newer PoCLs have generic pointers.
"""

import subprocess

import pytest

from engines.opencl.device.programs import Programs
from engines.opencl.kernels.tensor_core.self_tested import SelfTested
from engines.ops.configs import Gemm, GemmLowp, Mul, Normalize, Search, Softmax, View
from engines.ops.request import Request, TensorSpec
from engines.runtime import Runtime
from tests.opencl.support import UNBUILT
from tests.support.plans import Planned


def floats(dtype="float32", b=None, **stored):
    return {"a": TensorSpec(dtype, (8, 64)), "b": TensorSpec(b or dtype, (64, 64), **stored)}


ONE = TensorSpec("float32", ())
REQUESTS = [
    (Gemm(top_k=3, gemm_info={"activation": "gelu"}), floats()),
    (Gemm(gemm_info={"transpose_b": True}), floats(b="bfloat16", stored=True)),
    *((Gemm(), floats(stored=True, quantize=each)) for each in ("int8", "int4")),
    *(
        (Gemm(), floats(each))
        for each in ("float16", "float64", "complex64", "complex128", "int64")
    ),
    (Gemm(out={"dtype": "float64"}), floats(stored=True)),
    (Gemm(), {"a": TensorSpec("float32", (8, 1 << 16)), "b": TensorSpec("float32", (1 << 16, 64))}),
    (GemmLowp(a_zero_point=1, b_zero_point=2), floats("uint8")),
    (Gemm(), floats(b="float8_e4m3fn") | {"b_scale": ONE, "b_zero_point": ONE}),
    (Gemm(gemm_info={"activation": "gelu"}), floats("int8") | {"a_scale": ONE, "b_scale": ONE}),
    (Search(), floats("float16") | {"only": TensorSpec("bool", (64,))}),
    *(
        (x, {"a": TensorSpec("float16", (8, 9))})
        for x in (Normalize(), Softmax(), View(permute=(1, 0)))
    ),
    (
        Gemm(gemm_info={"convolution": {"groups": 4}}),
        {"a": TensorSpec("float16", (1, 5, 5, 4)), "b": TensorSpec("float16", (3, 3, 1, 4))},
    ),
    (Mul(), dict.fromkeys("ab", TensorSpec("int16", (9,)))),
]


def compiles(source, dialect):
    command = f"clang-19 -x cl -cl-std={dialect} -target spir64 -fsyntax-only -w -".split()
    return subprocess.run(command, input=source, text=True).returncode == 0


@pytest.mark.parametrize("specialize", [False, True])
def test_every_program_compiles_with_generic_pointers(engine, monkeypatch, specialize):
    sources = {}
    monkeypatch.setattr(
        Programs, "get", lambda _, name, x, *__: sources.update({x: name}) or UNBUILT
    )
    engine.tiled.specialize = engine.gemv.specialize = specialize
    for config, specs in REQUESTS:
        for plan in Planned(Runtime([engine]), Request.of(config, specs)).plans:
            if not isinstance(plan.kernel, SelfTested):
                plan.kernel.compile(plan)
    assert {"gemv", "tiled"} < set(sources.values())
    assert [name for source, name in sources.items() if not compiles(source, "CL2.0")] == []


def test_a_pointer_of_another_space_is_caught():
    source = "void f(float x[1]); kernel void g() { float x[1], *p = x; f(p); }"
    assert compiles(source, "CL1.2")
    assert not compiles(source, "CL2.0")
