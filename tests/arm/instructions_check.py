"""Run under emulation: each product is right, and its tile holds the instructions meant for it."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from engines import cache
from engines.cpu.machine import ISA
from engines.ops.configs import Gemm, GemmLowp, Search
from tests.support import oracle
from tests.support.harness import Subject, bytes_pair, open_runtime, stored, tensors

FEATURES = {
    "cortex-a72": set(),
    "neoverse-n1": {"dotprod"},
    "max": {"dotprod", "i8mm", "bf16"},
}[os.environ["QEMU_CPU"]]
BY_LANE = r"\S+, \S+, v\d+\.\w+\[[1-3]\]"


@pytest.fixture
def run(tmp_path):
    runtime = open_runtime("cpu")
    compiler = runtime.engines[0].compiler

    def result_and_assembly(kernel, kind, document, arrays):
        job = next(Subject(runtime, "cpu", kernel).jobs(kind, document, arrays))
        address = job.plan.compiled.program.tile
        (routine,) = (each for each, at in compiler._addresses.items() if at == address)
        (path,) = compiler._folder.glob(f"*_{cache.digest(routine)}.bin")
        _, _, (machine_code, _) = pickle.loads(cache.read(path))[0]
        (tmp_path / "tile.o").write_bytes(machine_code)
        objdump = Path(sys.executable).with_name("llvm-objdump")
        return job, subprocess.check_output([objdump, "-d", tmp_path / "tile.o"], text=True)

    return result_and_assembly


def best(**by_feature):
    """The instruction of the first feature that the core has, or else `neon`'s."""
    return next(x for feature, x in by_feature.items() if feature in FEATURES | {"neon"})


def test_the_features_are_found():
    assert ISA.name == "neon"
    assert ISA.features & {"dotprod", "i8mm", "bf16", "sve"} == FEATURES


@pytest.mark.parametrize("kernel", ["hybrid", "interleaved"])
@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        ("float32", r"fmla\s+v\d+\.4s, \S+, v\d+\.s\[3\]"),
        ("float64", r"fmla\s+v\d+\.2d, \S+, v\d+\.d\[1\]"),
        ("bfloat16", best(bf16="bfmmla", neon="fmla")),
    ],
)
def test_floats(run, kernel, dtype, instruction):
    arrays = tensors(dtype, a=(37, 150), b=(150, 35))
    job, assembly = run(kernel, Gemm, {}, arrays)
    oracle.assert_close(job.result, *oracle.gemm({}, **arrays), max(dtype, "float32"))
    assert re.search(instruction, assembly)


@pytest.mark.parametrize("kernel", ["hybrid", "interleaved"])
@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        ("int8", best(i8mm="smmla", dotprod=rf"sdot\s+{BY_LANE}", neon="smull")),
        ("uint8", best(i8mm="usmmla", dotprod=rf"udot\s+{BY_LANE}", neon="smull")),
    ],
)
def test_bytes(run, kernel, dtype, instruction):
    arrays = bytes_pair((37, 300), (300, 35), dtype)
    job, assembly = run(kernel, GemmLowp, {}, arrays)
    np.testing.assert_array_equal(job.result, oracle.gemmlowp({}, **arrays))
    assert re.search(rf"\s{instruction}", assembly)


def test_streamed_halves(run):
    arrays = tensors("float16", a=(2, 70), b=(70, 35))
    job, assembly = run("gemv", Gemm, {}, arrays)
    oracle.assert_close(job.result, *oracle.gemm({}, **arrays), "float32")
    assert "fcvtl" in assembly


def test_streamed_bytes(run):
    arrays = bytes_pair((2, 70), (70, 35))
    job, assembly = run("gemv", GemmLowp, {}, arrays)
    np.testing.assert_array_equal(job.result, oracle.gemmlowp({}, **arrays))
    assert "smlal" in assembly


def test_int4_weights(run):
    a, b = tensors(a=(2, 96), b=(96, 70)).values()
    job, assembly = run("gemv", Gemm, {}, {"a": a, "b": stored(b, quantize="int4")})
    oracle.assert_close(job.result, *oracle.gemm({}, a, oracle.dequantized(b, "int4")), "float32")
    assert best(dotprod="sdot", neon="fmla") in assembly


def test_the_screen(run):
    a, b = tensors(a=(7, 40), b=(300, 40)).values()
    job, assembly = run("screened", Search, {"k": 3}, {"a": a, "b": stored(b)})
    np.testing.assert_array_equal(job.results["indices"], oracle.top_k(a @ b.T, 3)[1])
    assert best(dotprod="sdot", neon="smull") in assembly
