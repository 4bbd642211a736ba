import pytest

from tests.support.harness import Subject, open_runtime

OPERATION_OF_FIXTURE = {
    "float_kernel": "gemm",
    "lowp_kernel": "gemmlowp",
    "grouped_kernel": "grouped convolution",
    "mul_kernel": "mul",
    "add_kernel": "add",
    "search_kernel": "search",
    "row_kernel": "softmax",
    "gather_kernel": "view",
    "attention_kernel": "attention",
}


def pytest_generate_tests(metafunc):
    """A test that names one of these fixtures runs on every kernel of that operation."""
    for fixture, operation in OPERATION_OF_FIXTURE.items():
        if fixture not in metafunc.fixturenames:
            continue
        runtime = open_runtime(metafunc.config.getoption("engine"))
        for engine in runtime.engines:
            assert engine.available, f"{engine.name} cannot be tested: {engine.reason}"
        subjects = [
            pytest.param(
                Subject(runtime, engine.name, kernel.name), id=f"{engine.name}-{kernel.name}"
            )
            for engine in runtime.engines
            for kernel in engine.kernels
            if operation in kernel.operations
        ]
        assert subjects or fixture == "attention_kernel", "only that one may be left to its steps"
        metafunc.parametrize(fixture, subjects)


@pytest.fixture(scope="session")
def runtime(request):
    return open_runtime(request.config.getoption("engine"))
