"""Arm under QEMU, from the environment that `make test-arm` builds. It says nothing of speed."""

import os
import re
import subprocess
import sys

import httpx
import pytest

from tests.support.server import ROOT, serve

ARM = ROOT / "build" / "arm" / "bin"
INSTRUCTIONS = "tests/arm/instructions_check.py"
CONFORMANCE = sorted((ROOT / "tests" / "engines").glob("test_*_conformance.py"))
NO_PRODUCTS = "test_search or test_add or test_mul or test_rowwise or test_gather or test_attention"
# The matrix multiplications change no other code.
BYTES_AND_BFLOAT16 = "instructions or lowp or integer or scaled or bfloat16 or fast_math"
LEAST_PERCENT = 90


def emulating(core, cache_dir):
    """LLVM would name the core after the host's /proc/cpuinfo. The features are found as usual."""
    name = {"max": "neoverse-v2"}.get(core, core)
    return {
        "QEMU_CPU": core, "NUMBA_CPU_NAME": name, "GEMM_CACHE_DIR": str(cache_dir),
        "HOST_PYTHON": sys.executable, "OPENBLAS_NUM_THREADS": "1",
    }  # fmt: skip


def output_of(*command, env):
    result = subprocess.run(command, env=os.environ | env, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout


def run_suites(core, cache_dir, *arguments):
    options = "-q", "-x", "-p", "tests.arm.emulated", "-p", "no:cacheprovider", "--engine=cpu"
    quiet = "-Wignore::pytest.PytestAssertRewriteWarning"  # The plugin imports the harness early.
    command = ARM / "python", "-m", "pytest", *options, quiet, INSTRUCTIONS, *arguments
    print(output_of(*command, env=emulating(core, cache_dir)))


def test_products_on_a_neoverse_n1(tmp_path):
    """It takes as long as all the rest, so it comes first."""
    run_suites("neoverse-n1", tmp_path, *CONFORMANCE, "-k", f"not ({NO_PRODUCTS})")


@pytest.mark.parametrize(
    ("core", "features"), [("neoverse-n1", "+dotprod"), ("neoverse-v2", "+dotprod,+i8mm,+bf16")]
)
def test_inner_loops_by_the_model(core, features):
    env = {"NUMBA_CPU_NAME": core, "NUMBA_CPU_FEATURES": f"{features},-sve"}
    table = output_of(sys.executable, "-m", "tests.arm.model", ARM / "llvm-mca", env=env)
    print(table)
    rows = [line.split() for line in table.splitlines()[1:]]
    assert {"float32", "uint8", "int8"} <= {row[0] for row in rows}
    for _, instruction, way, percent, spills in rows:
        # Joining rows into pairs takes a vector unit for one instruction in nine.
        limit = 8 / 9 if instruction.endswith("mmla") and way == "along" else 1
        assert float(percent) >= LEAST_PERCENT * limit
        assert spills == "0"


def test_other_operations_on_a_neoverse_n1(tmp_path):
    run_suites("neoverse-n1", tmp_path, *CONFORMANCE, "-k", NO_PRODUCTS)


def test_matrix_multiplications(tmp_path):
    run_suites("max", tmp_path, *CONFORMANCE, "-k", BYTES_AND_BFLOAT16)


@pytest.mark.slow
@pytest.mark.parametrize("core", ["max", "cortex-a72"])
def test_the_whole_suite(core, tmp_path):
    run_suites(core, tmp_path, *CONFORMANCE)


def test_the_readmes_first_request(tmp_path):
    """This server has no help: it compiles for itself."""
    readme = (ROOT / "README.md").read_text()
    path, body = re.search(r"curl localhost:8000(\S+) -d '(.*)'", readme).groups()
    command = ARM / "python", "-m", "service"
    with serve(command=command, env=emulating("neoverse-n1", tmp_path)) as url:
        reply = httpx.post(url + path, content=body, timeout=600, trust_env=False)
    assert reply.json()["out"]["data"] == [[19, 22], [43, 50]]
