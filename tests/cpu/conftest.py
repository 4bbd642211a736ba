import pytest

from tests.engines.harness import open_runtime


@pytest.fixture(scope="session")
def cpu():
    """A runtime with the CPU engine alone."""
    return open_runtime("cpu")
