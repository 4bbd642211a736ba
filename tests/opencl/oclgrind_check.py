"""Every kernel under oclgrind, which checks each memory access and looks for data races.

The name keeps it out of the default run: `pytest tests/opencl/oclgrind_check.py`.
"""

import subprocess
import sys

import pytest

from tests.opencl.ragged import GROUPS


def watch(tmp_path, *arguments):
    log = tmp_path / "oclgrind.log"
    checks = ["--data-races", "--check-api", "--max-errors", "5", "--log", log]
    limits = ["--local-mem-size", "49152"]
    command = [
        "oclgrind",
        *checks,
        *limits,
        sys.executable,
        "-m",
        "tests.opencl.ragged",
        *arguments,
    ]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    return run, log.read_text()


@pytest.mark.parametrize("group", GROUPS)
def test_no_stray_access_and_no_race(tmp_path, group):
    run, findings = watch(tmp_path, group)
    assert not findings
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(("fault", "finding"), [("overrun", "Invalid read"), ("race", "data race")])
def test_a_planted_fault_is_found(tmp_path, fault, finding):
    assert finding in watch(tmp_path, "integers", fault)[1]
