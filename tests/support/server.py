"""Starts a real `gemm-service serve` process, for tests and benchmarks."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
START_SECONDS = 600  # A first start compiles and calibrates, perhaps on a busy machine.


def command_after(script):
    """A `command` for `launch` that runs `script` in the server's process first."""
    main = "from service.cli.main import main; main()"
    return sys.executable, "-c", f"{textwrap.dedent(script)}\n{main}"


# The server decides as it would on 0.0.0.0, while its socket stays on loopback.
AS_IF_BEYOND_LOOPBACK = command_after(
    "from service.access import api_key; api_key.is_loopback = lambda _: False"
)
# It takes its callers for those of other machines, whose results may leave early.
REMOTE_CALLERS = "from service.routes import early; early.is_loopback = lambda _: False"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serve(*flags, **options):
    """Yield the URL of a server that `launch` starts."""
    with launch(*flags, **options) as (url, _):
        yield url


@contextmanager
def launch(*flags, env=None, until="/readyz", command=(sys.executable, "-m", "service"), cwd=ROOT):
    """Yield the URL and process of a server on a free loopback port, once `until` answers 200.

    `env` is added to this process's environment, and a value of None takes a variable out. The data
    folder is a temporary one, unless `flags` or `env` name another. Leaving the block stops the
    server, and fails if it logged a traceback.
    """
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    arguments = [*command, "serve", "--host", "127.0.0.1", "--port", port, *flags]
    with tempfile.NamedTemporaryFile(suffix=".log") as log, tempfile.TemporaryDirectory() as data:
        chosen = os.environ | {"GEMM_DATA_DIR": data} | (env or {})
        variables = {name: str(value) for name, value in chosen.items() if value is not None}
        process = subprocess.Popen(
            list(map(str, arguments)), env=variables, cwd=cwd, stdout=log, stderr=log
        )
        try:
            _wait_for(url + until, process)
            yield url, process
        finally:
            _stop(process)
            output = Path(log.name).read_text(errors="replace")
            if "Traceback" in output or sys.exception():
                print(output, file=sys.stderr)
    assert "Traceback" not in output, "the server logged a traceback"


def _wait_for(url, process):
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(timeout=START_SECONDS, trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(url).status_code == 200:
                    return
            time.sleep(0.05)
    raise RuntimeError(f"{url} never answered 200; the server's exit status is {process.poll()}")


def _stop(process):
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def samples(http):
    """A server's metrics, by their name and the values of their labels."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {(x.name, *x.labels.values()): x.value for each in families for x in each.samples}


def peak_bytes(pid):
    """The most that a process has had resident."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10
