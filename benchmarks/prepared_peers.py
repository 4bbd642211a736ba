"""The CPU's peers with constant weights, which each prepares in its own best way.

A contender multiplies one A by every matrix of `weights` in turn, and is charged the mean.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper

from benchmarks.peers import is_held_to_avx2
from benchmarks.turns import Timer, timed
from engines.ops.dtypes import Array

Weights = Sequence[Array]


def in_rotation(products: Sequence[Callable[[], object]]) -> Timer:
    timers = [timed(product) for product in products]
    return lambda: sum(timer() for timer in timers) / len(timers)


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def numpy_products(a: Array, weights: Weights) -> Timer:
    out = a @ weights[0]
    return in_rotation([lambda b=b: np.matmul(a, b, out=out) for b in weights])


def onednn_products(a: Array, weights: Weights, bias: Array | None = None) -> Timer:
    """With a bias, GELU is fused too."""
    x, rows = to_torch(a), [to_torch(b).T.contiguous() for b in weights]
    if a.dtype == np.uint8:
        packed = [torch.ops.onednn.qlinear_prepack(w, list(a.shape)) for w in rows]
        scales, zeros = torch.ones(1), torch.zeros(1, dtype=torch.int64)
        rest = scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        linear = torch.ops.onednn.qlinear_pointwise
        return in_rotation([lambda w=w: linear(x, 1.0, 0, w, *rest) for w in packed])
    packed = [torch.ops.mkldnn._reorder_linear_weight(w, len(a)) for w in rows]
    rest = (None, "none", [], "") if bias is None else (to_torch(bias), "gelu", [], "none")
    linear = torch.ops.mkldnn._linear_pointwise
    return in_rotation([lambda w=w: linear(x, w, *rest) for w in packed])


def onnxruntime_products(a: Array, weights: Weights, bias: Array | None = None) -> Timer:
    """All products are one graph, so this peer pays for one call where the others pay for each."""
    nodes, constants = [], [numpy_helper.from_array(b, f"b{i}") for i, b in enumerate(weights)]
    for i in range(len(weights)):
        operation = "MatMulInteger" if a.dtype == np.uint8 else "MatMul"
        product = f"out{i}" if bias is None else f"sums{i}"
        nodes.append(helper.make_node(operation, ["a", f"b{i}"], [product]))
        if bias is not None:
            inputs = [product, "bias"]
            nodes.append(helper.make_node("BiasGelu", inputs, [f"out{i}"], domain="com.microsoft"))
    if bias is not None:
        constants.append(numpy_helper.from_array(bias, "bias"))

    def declared(name: str, dtype: Any, shape: Sequence[int] | None) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, kind, shape)

    result = np.int32 if a.dtype == np.uint8 else a.dtype
    outputs = [declared(f"out{i}", result, None) for i in range(len(weights))]
    graph = helper.make_graph(nodes, "g", [declared("a", a.dtype, a.shape)], outputs, constants)
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=versions)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    timer = timed(lambda: session.run(None, {"a": a}))
    return lambda: timer() / len(weights)


def onednn_convolution(images: Array, filters: Array) -> Timer:
    """NHWC, with a margin of one pixel."""
    x = to_torch(images).permute(0, 3, 1, 2)
    weights = to_torch(filters).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    geometry = [1, 1], [1, 1], [1, 1], images.shape[3] // filters.shape[2]
    packed = torch.ops.mkldnn._reorder_convolution_weight(weights, *geometry, list(x.shape))
    convolve = torch.ops.mkldnn._convolution_pointwise
    return timed(lambda: convolve(x, packed, None, *geometry, "none", [], ""))


def torch_batch(a: Array, b: Array) -> Timer:
    x, y = to_torch(a), to_torch(b)
    out = torch.bmm(x, y)
    return timed(lambda: torch.bmm(x, y, out=out))


def peers_for(dtype: str) -> dict[str, Callable[[Array, Weights], Timer]]:
    """NumPy has a BLAS for float32 only, and onnxruntime no bfloat16 product on x86."""
    peers: dict[str, Callable[[Array, Weights], Timer]] = {}
    if dtype != "bfloat16" or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        peers["oneDNN"] = onednn_products
    if dtype != "bfloat16" and not is_held_to_avx2():
        peers["onnxruntime"] = onnxruntime_products
    if dtype == "float32":
        peers["NumPy"] = numpy_products
    return peers
