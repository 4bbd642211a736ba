"""Building kernels on PoCL 5, which `make test-pocl5` puts first among the platforms."""

import numpy as np
import pyopencl as cl
import pytest

from engines.errors import DeviceError
from engines.opencl.programs import Programs
from engines.ops.configs import Gemm
from engines.ops.request import Request
from tests import oracle
from tests.engines.harness import open_runtime


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_top_k_builds_and_breaks_ties(dtype):
    runtime = open_runtime("opencl")
    assert "PoCL 5" in runtime.engines[0].hardware.context.devices[0].platform.version
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(dtype) for shape in [(3, 8), (8, 9000)])
    arrays = {"a": a, "b": b}
    job = runtime.start(runtime.judge(Request.of(Gemm(engine="opencl", top_k=20), arrays)), arrays)
    job.finish()
    np.testing.assert_array_equal(job.results["indices"], oracle.top_k(a @ b, 20)[1])


def stored_by_builds(monkeypatch, folder, values):
    """Run a kernel that stores a value, which the compiler takes from `values` at each build."""
    context, values = open_runtime("opencl").engines[0].hardware.context, iter(values)
    source = "kernel void store(global int *x) { barrier(CLK_LOCAL_MEM_FENCE); *x = VALUE; }"
    build = cl.Program.build
    monkeypatch.setattr(
        cl.Program, "build", lambda self, given: build(self, [*given, f"-DVALUE={next(values)}"])
    )
    queue, cell = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
    Programs(context, folder).get("store", source).launch(queue, 1, 1, [cell], [])
    cl.enqueue_copy(queue, result := np.zeros(1, np.int32), cell)
    return result[0]


@pytest.mark.parametrize("values", [(7, 7), (1, 7, 7), (7, 1, 7)])
def test_a_stray_build_is_outvoted(monkeypatch, tmp_path, values):
    assert stored_by_builds(monkeypatch, tmp_path, values) == 7


def test_builds_that_never_agree_are_not_kept(monkeypatch, tmp_path):
    with pytest.raises(DeviceError, match="different ways"):
        stored_by_builds(monkeypatch, tmp_path, range(100))
    assert not list(tmp_path.iterdir())
