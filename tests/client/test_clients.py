"""Both clients against a real server."""

import asyncio
import inspect
import json
from concurrent.futures import ThreadPoolExecutor

import gemm_client
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from gemm_client import (
    AsyncClient,
    Client,
    InvalidRequestError,
    Spec,
    Step,
    _documents,
    _options,
    _safetensors,
)
from gemm_client._replies import Plan

from engines.ops import configs
from engines.ops.table import OPERATIONS
from tests.support import oracle


def whole(rng, shape, dtype="float32"):
    """Numbers whose products are exact in every dtype."""
    return rng.integers(-3, 4, shape).astype(dtype)


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


class Wrapped:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "complex64"])
def test_every_dtype_comes_back_as_it_went(client, rng, dtype):
    a, b = whole(rng, (5, 7), dtype), whole(rng, (7, 3), dtype)
    out = client.gemm(a, b)
    same(out, (oracle.widen(a) @ oracle.widen(b)).astype(dtype))
    assert out.flags.writeable
    assert out.flags.aligned


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        lambda x: x.repeat(2, axis=1)[:, ::2],
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(b"-" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        Wrapped,
        np.ndarray.tolist,
        list,
    ],
    ids=["fortran", "reversed", "strided", "big", "unaligned", "__array__", "lists", "rows"],
)
def test_any_form_of_operand(client, rng, form):
    a, b = whole(rng, (5, 7)), whole(rng, (7, 3))
    same(client.gemm(form(a), b), a @ b)
    same(client.gemm(a, form(b)), a @ b)


@pytest.mark.parametrize(
    "shapes",
    [((4,), (4,)), ((0, 4), (4, 2)), ((3, 0), (0, 2)), ((2, 3, 4), (4,)), ((700, 500), (500, 900))],
    ids=str,
)
def test_shapes_follow_matmul(client, rng, shapes):
    a, b = (whole(rng, shape) for shape in shapes)
    same(client.gemm(a, b), np.asarray(a @ b))


def test_lists_of_integers_multiply_as_floats(client):
    same(client.gemm([[1, 2]], [[3], [4]]), np.array([[11.0]]))


def test_gemm_options(client, rng):
    a, b, c, bias = (whole(rng, shape) for shape in ((5, 7), (3, 7), (5, 3), 3))
    options = {"alpha": np.float32(2), "beta": -1, "activation": "relu", "kernel": None}
    out = client.gemm(a, b, c=c, bias=bias, transpose_b=True, out_dtype=np.float16, **options)
    same(out, np.maximum(2 * a @ b.T - c + bias, 0).astype(np.float16))


def test_a_complex_alpha(client, rng):
    a = whole(rng, (2, 2), "complex64")
    same(client.gemm(a, a, alpha=2j), 2j * a @ a)


def test_gemmlowp(client, rng):
    a, b = oracle.random(rng, (5, 7), "uint8"), oracle.random(rng, (7, 3), "int8")
    bias, zeros = whole(rng, 3, "int32"), whole(rng, 3, "int32")
    stage = {"type": "fixed_point", "dtype": "int8", "real_multiplier": 0.002}
    out = client.gemmlowp(a, b, bias=bias, a_zero_point=9, b_zero_point=zeros, output_stage=stage)
    config = {"a_zero_point": 9, "b_zero_point": zeros, "gemm_info": {"output_stage": stage}}
    same(out, oracle.gemmlowp(config, a, b, bias))


def test_mul(client, rng):
    a, b = whole(rng, (4, 3)), whole(rng, 3)
    same(client.mul(a, b, scale=0.5), a * b / 2)
    same(client.mul(a, 3), a * 3)
    same(client.add(a, b, beta=-1, activation="relu"), np.maximum(a - b, 0))
    same(client.add(a, alpha=2, out_dtype="float16"), (2 * a).astype("float16"))
    same(client.add(np.uint8([0, 255]), -0.5, alpha=2), np.array([-0.5, 509.5]))
    same(client.chain(Step("y", "add", a, activation="abs")).out, abs(a))
    same(client.mul(a, np.float32(3)), a * 3)


@pytest.mark.parametrize("engine", ["cpu", "opencl"])
def test_run_says_how(client, rng, engine):
    a = whole(rng, (8, 8))
    result = client.run("gemm", a, a, engine=engine)
    same(result.out, a @ a)
    assert result.engine == engine
    assert result.kernel == client.estimate("gemm", a, a, engine=engine)["chosen"]["kernel"]
    assert set(result.seconds) == {"decode", "queue", "compute", "estimate"}


def test_a_refusal_carries_what_validate_lists(client):
    a, b = np.ones((2, 3), np.float32), np.ones((4, 2))
    with pytest.raises(InvalidRequestError, match="K = 3") as caught:
        client.gemm(a, b, bias=[1, 2, 3])
    assert caught.value.status == 422
    assert len(caught.value.violations) == 2
    assert caught.value.violations == client.validate("gemm", a, b, bias=[1, 2, 3])["violations"]


@pytest.mark.parametrize("dtype", ["float8_e5m2fnuz", "object", "U3"])
def test_a_dtype_that_the_service_lacks_is_named(client, dtype):
    with pytest.raises(InvalidRequestError, match=np.dtype(dtype).name):
        client.gemm(np.ones((2, 2), dtype), np.ones((2, 2)))


def test_a_misspelt_option_is_refused(client):
    with pytest.raises(InvalidRequestError, match="alpah"):
        client.gemm(np.eye(2), np.eye(2), alpah=2)


def test_an_option_with_two_values_is_refused(client):
    a = np.triu(np.ones((2, 2)))
    same(client.gemm(a, -a, gemm_info={"transpose_b": True}, activation="abs"), a @ a.T)
    with pytest.raises(InvalidRequestError, match="transpose_b is given twice"):
        client.gemm(a, a, transpose_b=True, gemm_info={"transpose_b": False})


def test_replies_have_the_fields_that_their_types_promise(client):
    a, b = Spec(ml_dtypes.bfloat16, (9, 16)), Spec("bfloat16", np.array([16, 4]))
    out = {"dtype": "bfloat16", "shape": [9, 4]}
    verdict = {"valid": True, "violations": [], "out": out, "outputs": {"out": out}}
    assert client.validate("gemm", a, b) == verdict
    for reply, kind in [
        (client.estimate("gemm", a, b), gemm_client.Estimate),
        (client.estimate("gemm", a, b)["chosen"], Plan),
        (client.benchmark("gemm", a, b, repeat=2), gemm_client.Benchmark),
        (client.engines()[0], gemm_client.Engine),
    ]:
        assert set(reply) == kind.__required_keys__


@pytest.mark.parametrize(
    ("options", "config"),
    [
        (_options.GemmOptions, configs.Gemm),
        (_options.GemmLowpOptions, configs.GemmLowp),
        (_options.MulOptions, configs.Mul),
        (_options.AddOptions, configs.Add),
        (_options.NormalizeOptions, configs.Normalize),
        (_options.SoftmaxOptions, configs.Softmax),
        (_options.ViewOptions, configs.View),
    ],
)
def test_options_cover_the_servers_fields(options, config):
    fields = {*OPERATIONS[config.op].optional, *config.model_fields}
    fields -= {"top_k", "b"}  # One has a method, and the other is an argument.
    for parent in fields & {"gemm_info", "out"}:
        fields.remove(parent)
        fields |= {(parent, each) for each in config.model_fields[parent].annotation.model_fields}
    sent = _documents.document(dict.fromkeys(options.__optional_keys__, "int8"), config.op)
    nested = {(name, each) for name, inner in sent.items() if inner != "int8" for each in inner}
    assert {name for name in sent if sent[name] == "int8"} | nested == fields


def test_threads_share_a_client(client, rng):
    many = whole(rng, (32, 9, 9))
    with ThreadPoolExecutor(8) as threads:
        same(np.stack(list(threads.map(client.gemm, many, many))), many @ many)


def test_the_async_client(url, rng):
    many, small = whole(rng, (6, 400, 400)), rng.integers(0, 9, (4, 4), np.uint8)

    async def use():
        async with AsyncClient(url) as client:
            same(np.stack(await asyncio.gather(*map(client.gemm, many, many))), many @ many)
            same(await client.gemmlowp(small, small), small.astype(np.int32) @ small)
            same(await client.mul(small, small), small * small)
            same(await client.add(small, 1, out_dtype="float64"), small + 1.0)
            assert (await client.validate("gemmlowp", small, small))["valid"]
            assert (await client.estimate("mul", small, small))["chosen"]["seconds"] > 0
            assert (await client.benchmark("mul", small, small, repeat=2))["repeat"] == 2
            assert (await client.engines())[0]["name"] == "cpu"
            with pytest.raises(InvalidRequestError):
                await client.gemm(many, small)

    asyncio.run(use())


def test_the_clients_have_the_same_methods():
    def methods(kind):
        public = (name for name in vars(kind) if name[0] != "_" and "close" not in name)
        return {name: inspect.signature(getattr(kind, name)) for name in public}

    assert methods(Client) == methods(AsyncClient)


def test_a_large_result_begins_on_a_cache_line(url):
    with Client(url) as client:
        assert client.add(np.ones(100_000)).ctypes.data % 64 == 0


def test_bodies_are_aligned_safetensors_that_view_the_arrays(rng):
    tensors = {"a": whole(rng, (133, 133), "int8"), "bias": whole(rng, 5, "int32")}
    header, *data = _safetensors.encode(tensors, "{}")
    np.testing.assert_equal(safetensors.numpy.load(b"".join([header, *data])), tensors)
    assert len(header) % 64 == 0
    assert json.loads(bytes(header[8:]))["bias"]["data_offsets"][0] == 0
    assert np.shares_memory(data[1], tensors["a"])
