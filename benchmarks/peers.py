"""The CPU's peers. oneDNN (through torch) and onnxruntime take part if they are installed."""

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.turns import Timer, timed
from engines.ops.dtypes import Array

HOBBLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
AVX2 = {  # onnxruntime has no such switch.
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def hold_to_avx2() -> None:
    if not is_held_to_avx2():
        env = {name: value for name, value in os.environ.items() if name not in HOBBLES}
        os.execve(sys.executable, sys.orig_argv, env | AVX2)


def is_held_to_avx2() -> bool:
    return AVX2.items() <= os.environ.items()


def give_numpy_its_best(threads: int) -> str:
    """Start over without the variables that hold OpenBLAS back. Return a line that describes it."""
    if any(name in os.environ for name in HOBBLES) and not is_held_to_avx2():
        env = {name: value for name, value in os.environ.items() if name not in HOBBLES}
        os.execve(sys.executable, sys.orig_argv, env)
    threadpool_limits(threads)
    blas = next(each for each in threadpool_info() if each["user_api"] == "blas")
    return f"NumPy {np.__version__} on {blas['internal_api']} {blas.get('architecture', '')}"


def numpy_product(a: Array, b: Array, threads: int) -> Timer:
    out = a @ b  # Reused, as our results' memory is.
    return timed(lambda: np.matmul(a, b, out=out))


def onednn_product(a: Array, b: Array, threads: int) -> Timer:
    import torch

    torch.set_num_threads(threads)
    x, weights = torch.from_numpy(a), torch.from_numpy(b).T.contiguous()
    return timed(lambda: torch.ops.mkldnn._linear_pointwise(x, weights, None, "none", [], ""))


def onnxruntime_product(a: Array, b: Array, threads: int) -> Timer:
    import onnxruntime
    from onnx import TensorProto, helper

    shapes = {"a": a.shape, "b": b.shape, "out": (len(a), b.shape[1])}
    *inputs, out = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()
    )
    graph = helper.make_graph([helper.make_node("MatMul", ["a", "b"], ["out"])], "g", inputs, [out])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return timed(lambda: session.run(None, {"a": a, "b": b}))


def installed_peers() -> dict[str, Callable[[Array, Array, int], Timer]]:
    """Each multiplies by a B that it has not prepared."""
    peers = {"NumPy": numpy_product}
    if find_spec("torch"):
        peers["oneDNN"] = onednn_product
    if find_spec("onnxruntime") and find_spec("onnx") and not is_held_to_avx2():
        peers["onnxruntime"] = onnxruntime_product
    return peers
