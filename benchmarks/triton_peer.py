"""Triton's side of `triton_round_trip`: its server, and its clients. Runs in PyTriton's venv."""

import signal
import sys
from functools import partial
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig
from threadpoolctl import threadpool_info

from benchmarks.triton_task import checked_round_trip

HOST = "127.0.0.1"


def serve(http_port: int, grpc_port: int) -> None:
    config = TritonConfig(
        http_address=HOST,
        http_port=http_port,
        grpc_address=HOST,
        grpc_port=grpc_port,
        allow_metrics=False,
        allow_sagemaker=False,
        allow_vertex_ai=False,
    )
    a, b, out = (Tensor(name=name, dtype=np.float32, shape=(-1, -1)) for name in ("a", "b", "out"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with Triton(config=config) as triton:
        triton.bind(
            model_name="gemm",
            infer_func=lambda requests: [{"out": each["a"] @ each["b"]} for each in requests],
            inputs=[a, b],
            outputs=[out],
            config=ModelConfig(batching=False),
        )
        triton.run()
        [blas] = (each for each in threadpool_info() if each["user_api"] == "blas")
        kernel = f"{blas['internal_api']} {blas['version']} {blas.get('architecture')}"
        print(f"ready: NumPy {np.__version__}, {kernel}, {blas['num_threads']} threads", flush=True)
        while True:
            signal.pause()


def multiply(protocol: Any, client: Any, a: Any, b: Any) -> Any:
    inputs = [protocol.InferInput(name, a.shape, "FP32") for name in "ab"]
    for each, array in zip(inputs, (a, b), strict=True):
        each.set_data_from_numpy(array)
    return client.infer("gemm", inputs).as_numpy("out")


def call(http_port: int, grpc_port: int, our_port: int) -> None:
    """For each line `PROTOCOL SIZE` read, make one round trip and print its seconds."""
    protocols = {"HTTP": (tritonclient.http, http_port), "gRPC": (tritonclient.grpc, grpc_port)}
    protocols["ours"] = tritonclient.http, our_port
    clients = {
        name: (module, module.InferenceServerClient(f"{HOST}:{port}"))
        for name, (module, port) in protocols.items()
    }
    for name, size in map(str.split, sys.stdin):
        protocol, client = clients[name]
        print(checked_round_trip(partial(multiply, protocol, client), int(size)), flush=True)


if __name__ == "__main__":
    {"serve": serve, "call": call}[sys.argv[1]](*map(int, sys.argv[2:]))
