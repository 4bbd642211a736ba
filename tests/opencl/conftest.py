import copy

import pytest

from engines.opencl.engine import OpenClEngine
from tests.engines.harness import open_runtime


@pytest.fixture
def engine():
    """The first device, in an engine of its own that a test may alter. Programs are shared."""
    shared = open_runtime("opencl").engines[0]
    assert shared.available, shared.reason
    own = OpenClEngine("opencl", copy.copy(shared.hardware))
    own.rates = shared.rates
    return own
