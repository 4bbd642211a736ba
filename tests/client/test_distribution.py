"""gemm-client as a package of its own."""

import shutil
import subprocess
import venv

import gemm_client
import pytest

from tests.support.server import ROOT


def output(*command):
    return subprocess.check_output(command, text=True)


def test_the_export_list():
    public = {name for name in vars(gemm_client) if not name.startswith("_")}
    public -= {"torch"}  # A module, which only its own import adds.
    assert public == set(gemm_client.__all__)
    assert public == {
        *(
            "Client",
            "AsyncClient",
            "Scaled",
            "Spec",
            "Step",
            "Tensor",
            "TensorInfo",
            "Appended",
            "Job",
        ),
        *(
            "Result",
            "Validation",
            "Violation",
            "Estimate",
            "Benchmark",
            "Engine",
            "Lazy",
            "SavedChain",
        ),
        *("GemmError", "UnreachableError", "UnexpectedReplyError", "ServiceError"),
        *("InvalidRequestError", "AccessError", "BusyError", "DeadlineError"),
        *("NotFoundError", "ConflictError", "StoreFullError", "OperandError"),
    }


@pytest.mark.install
def test_it_installs_alone_from_a_wheel_and_from_git(tmp_path, url):
    repository, binaries = tmp_path / "repository", tmp_path / "venv" / "bin"
    shutil.copytree(ROOT / "client", repository / "client")
    git = "git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"
    for step in ("init --quiet", "add client", "commit --quiet --no-verify --message client"):
        output(*git, *step.split())
    venv.create(binaries.parent, with_pip=True, symlinks=True)
    pip = binaries / "pip"
    output(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository / "client")

    [wheel] = tmp_path.glob("gemm_client-*.whl")
    for source in (wheel, f"git+{repository.as_uri()}#subdirectory=client"):
        output(pip, "install", "--no-compile", source)
        report = tmp_path / "report.html"
        output(binaries / "gemm", "load", "--url", url, "--seconds=0.3", "--warmup=0", "-o", report)
        assert "<svg" in report.read_text()
        assert list(binaries.parent.glob("lib/*/site-packages/gemm_client/py.typed"))
        installed = {line.split("==")[0] for line in output(pip, "list", "--format=freeze").split()}
        assert "gemm-client" in installed
        assert not installed & {"gemm-service", "numba", "fastapi", "uvicorn", "pyopencl"}
        output(pip, "uninstall", "--yes", "gemm-client")
