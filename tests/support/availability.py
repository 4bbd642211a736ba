"""Leaves out the tests that this machine cannot run, and says so at the end. CI leaves out none."""

import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
NO_OPENCL = "The OpenCL engine and its kernels: no OpenCL device was found."
NOT_LINUX = "The tests that need Linux."
NO_TRITON = "The tests with Triton's client, which has no wheels for this platform."

left_out = set()


def in_ci():
    return os.environ.get("CI", "").lower() not in ("", "false", "0")


@cache
def lacks_opencl():
    """Asked of another process, since a runtime reads its settings only as it is first loaded."""
    if in_ci():
        return False
    program = (
        "import contextlib, pyopencl, engines.opencl.device.device as device\n"
        "with contextlib.suppress(pyopencl.Error): print(*device.find_devices(), end='')"
    )
    if subprocess.check_output([sys.executable, "-c", program], cwd=TESTS.parent):
        return False
    left_out.add(NO_OPENCL)
    return True


def engines_to_test():
    return ("cpu",) if lacks_opencl() else ("cpu", "opencl")


def hiding_opencl(folder):
    """The variables under which a process finds no OpenCL runtime."""
    # PyOpenCL finds PoCL through a file in its own folder, so the process gets a copy without it.
    package = Path(find_spec("pyopencl").origin).parent
    ignore = shutil.ignore_patterns("*.icd", "__pycache__")
    shutil.copytree(package, folder / "pyopencl", ignore=ignore, copy_function=os.symlink)
    return {"OCL_ICD_VENDORS": str(folder), "OCL_ICD_FILENAMES": "", "PYTHONPATH": str(folder)}


def needs_opencl(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return (
        TESTS / "opencl" in item.path.parents
        or item.get_closest_marker("opencl")
        or any(isinstance(each, str) and "opencl" in each for each in parameters)
    )


def pytest_ignore_collect(collection_path):
    needs_triton = collection_path.name == "test_tritonclient.py"
    if needs_triton and not in_ci() and not find_spec("tritonclient"):
        left_out.add(NO_TRITON)
        return True
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        if needs_opencl(item) and lacks_opencl():
            dropped.append(item)
        elif item.get_closest_marker("linux") and sys.platform != "linux" and not in_ci():
            left_out.add(NOT_LINUX)
            dropped.append(item)
        else:
            kept.append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=dropped)


def pytest_sessionfinish(session):
    """In a parallel run it is the workers that collect the tests."""
    getattr(session.config, "workeroutput", {})["left_out"] = sorted(left_out)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    left_out.update(getattr(node, "workeroutput", {}).get("left_out", ()))


def pytest_terminal_summary(terminalreporter):
    if left_out:
        terminalreporter.section("left out on this machine", yellow=True)
    for what in sorted(left_out):
        terminalreporter.line(what)
