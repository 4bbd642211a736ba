"""Scaled operands, from the client and from an imported checkpoint."""

import json
import re

import httpx
import numpy as np
import safetensors.numpy
from gemm_client import Scaled, Spec, Step, Tensor

from tests.support import oracle
from tests.support.bodies import result
from tests.support.harness import tensors
from tests.support.scaled import E4M3, scaled

X = tensors(x=(3, 200))["x"]


def assert_product(out, a, b):
    oracle.assert_close(np.asarray(out), *oracle.gemm({}, a, b), "float32")


def test_arrays_tensors_and_numbers(client):
    x, w = scaled("uint8", (3, 200), (3, 1)), scaled(E4M3, (200, 19), [128, 4])
    client.put("scaled.w", w.values)
    a = Scaled(x.values, x.parts["scale"], 7)
    b = Scaled(Tensor("scaled.w"), w.parts["scale"], block=w.block)
    reals = oracle.scaled(x.values, x.parts["scale"], 7)
    assert_product(client.gemm(a, b), reals, w.reals)
    assert_product(client.matmul(X, b), X, w.reals)
    assert_product(client.gemm(X, w.values), X, w.values)
    view = Step("x", "view", x.values)
    out = client.chain(view, Step("out", "gemm", Scaled(view, a.scale, 7), b)).out
    assert_product(out, reals, w.reals)


def test_a_scale_of_the_wrong_shape_is_told_the_right_one(client):
    b = Scaled(Spec(E4M3, (200, 19)), np.ones((19, 2)), block=(128, 4))
    (violation,) = client.validate("gemm", X, b)["violations"]
    assert violation["message"].endswith("it must be [2, 5]")


def test_import_says_how_to_use_the_scales(command, url):
    layers = {
        "blocks": scaled(E4M3, (130, 200), [128, 128]),
        "groups": scaled("int8", (19, 200), [1, 40], "int8"),
        "rows": scaled("int8", (19, 200), (19, 1)),
        "tensor": scaled(E4M3, (19, 200), (1,)),
    }
    arrays = {
        "plain.weight": X,
        "flat.weight": np.ones((19, 4), "i1"),
        "flat.weight_scale": X[0, :19],
    }
    for name, layer in layers.items():
        arrays |= layer.operands(f"{name}.weight")
    arrays["blocks.weight_scale_inv"] = arrays.pop("blocks.weight_scale")
    safetensors.numpy.save_file(arrays, "model.safetensors")
    said = command("import model.safetensors --prefix q.", url).stderr
    assert '"reshape": [-1, 1]' in said
    documents = dict(re.findall(r"by q\.(\w+)\.weight .* give gemm (.*)", said))
    assert documents.keys() == {*layers, "flat"}
    for name, layer in layers.items():
        document = json.loads(documents[name]) | {"a": X.tolist()}
        reply = httpx.post(f"{url}/v1/gemm", json=document, timeout=120, trust_env=False)
        assert_product(result(reply), X, layer.reals.T)


def test_lazy_arrays_and_saved_chains(client):
    w = scaled(E4M3, (200, 19), (19,))
    client.put("lazy.w", w.values)
    client.put("lazy.x", X)
    b = Scaled(Tensor("lazy.w"), w.parts["scale"])
    assert_product(client.gemm(client.tensor("lazy.x") * 2, b), 2 * X, w.reals)
    assert_product(X @ client.tensor("lazy.w"), X, w.values)
    client.save_chain("lazy.layer", [Step("out", "gemm", {"attached": "x"}, b)])
    assert_product(client.run_chain("lazy.layer", {"x": X}).out, X, w.reals)
