import pytest

from tests.store.support import storing


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store") / "data"


@pytest.fixture(scope="package")
def http(folder):
    """Its limits on bodies and memory are below the size of some uploads."""
    limits = "--max-body-bytes", "1MB", "--max-memory-bytes", "20MB", "--max-upload-bytes", "1GB"
    with storing(folder, *limits, "--stall-seconds", "2") as client:
        yield client


@pytest.fixture(scope="package")
def replica(folder):
    with storing(folder, "--read-only") as client:
        yield client
