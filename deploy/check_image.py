"""Build the image and put it to work, with neither a Docker engine nor a registry.

Run `python -m deploy.check_image` as root, with buildah and debootstrap installed. The base is a
minimal Debian with Python, which is made once and kept in buildah's storage. To build for
another machine, name its architecture, as in `arm64`, and have QEMU registered with binfmt_misc.
"""

import json
import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gemm_client import Client

ROOT = Path(__file__).parents[1]
ARCHITECTURE = (sys.argv[1:] or ["amd64" if platform.machine() == "x86_64" else "arm64"])[0]
BASE, IMAGE = f"localhost/gemm-base-{ARCHITECTURE}", "localhost/gemm-service"
BUILDAH = ["buildah", "--storage-driver", "vfs"]
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
USER_ID = 54321  # Not the image's own, and not in its /etc/passwd.
START_SECONDS = 900  # Emulation is slow.
ENGINES = ("cpu", "opencl") if ARCHITECTURE == "amd64" else ("cpu",)  # Where PoCL installs.


def buildah(*arguments: str) -> str:
    return subprocess.check_output([*BUILDAH, *arguments], text=True).strip()


@contextmanager
def container_of(image: str) -> Iterator[str]:
    container = buildah("from", "--pull-never", image)
    try:
        yield container
    finally:
        buildah("rm", container)


def make_base(folder: Path) -> None:
    options = ["--foreign", "--variant=minbase", "--include=python3,python3-venv,ca-certificates"]
    subprocess.run(
        ["debootstrap", f"--arch={ARCHITECTURE}", *options, "bookworm", folder], check=True
    )
    subprocess.run(["chroot", folder, "/debootstrap/debootstrap", "--second-stage"], check=True)
    subprocess.run(["chroot", folder, "apt-get", "clean"], check=True)
    with container_of("scratch") as container:
        buildah("add", container, str(folder), "/")
        path = "PATH=/usr/sbin:/usr/bin:/sbin:/bin"
        buildah("config", "--arch", ARCHITECTURE, "--env", path, container)
        buildah("commit", "--format", "docker", container, BASE)


def build() -> None:
    # pip trusts what the host trusts, in case it reaches its index through a proxy.
    trust = ["--volume", f"{CERTIFICATES}:{CERTIFICATES}:ro"]
    options = ["--pull-never", "--format", "docker", "--build-arg", f"BASE={BASE}", *trust]
    options += ["--platform", f"linux/{ARCHITECTURE}"]
    subprocess.run([*BUILDAH, "build", *options, "--tag", IMAGE, ROOT], check=True)


def require(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def wait_for(condition: Callable[[], bool], server: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if condition():
            return True
        time.sleep(3)
    return False


def check_answers(url: str) -> None:
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 96, 96))
    with Client(url, api_key="") as client:
        for engine in ENGINES:
            result = client.run("gemm", a.astype(np.float32), b.astype(np.float32), engine=engine)
            right = result.engine == engine and np.array_equal(result.out, a @ b)
            require(right, f"{engine} multiplies, with its kernel {result.kernel}")


def check_server(container: str, config: dict[str, Any], folder: Path) -> None:
    data, empty = folder / "data", folder / "empty"
    data.mkdir()
    empty.mkdir()
    os.chown(data, USER_ID, USER_ID)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    # buildah cannot mount the root read-only, but this user may write only to the folders for
    # temporary files, so covering those comes to the same. The network is the host's.
    run = [*BUILDAH, "run", f"--user={USER_ID}:{USER_ID}", f"--volume={data}:/data"]
    run += [f"--volume={empty}:{path}:ro" for path in ("/tmp", "/var/tmp", "/run/lock")]
    run += ["--env=GEMM_HOST=127.0.0.1", f"--env=GEMM_PORT={port}", container, "--"]
    find = ["find", "/", "-xdev", "-writable", "!", "-type", "l", "!", "-path", "/data*"]
    found = subprocess.run([*run, *find], capture_output=True, text=True).stdout.split()
    writable = sorted(set(found) - {"/dev", "/proc"})
    require(not writable, f"user {USER_ID} can write only to /data {writable or ''}")

    def healthy() -> bool:
        command = [*run, *config["Healthcheck"]["Test"][1:]]
        return subprocess.run(command, capture_output=True).returncode == 0

    require(not healthy(), "the health check fails while no server runs")
    note_pid = ["sh", "-c", 'echo $$ > /data/pid && exec "$@"', "sh"]
    with subprocess.Popen([*run, *note_pid, *config["Entrypoint"], *config["Cmd"]]) as server:
        try:
            require(wait_for(healthy, server), "the health check passes once it has started")
            check_answers(f"http://127.0.0.1:{port}")
        finally:
            if server.poll() is None:
                os.kill(int((data / "pid").read_text()), signal.SIGTERM)
        require(server.wait(timeout=60) == 0, "SIGTERM ends it with status 0")


def main() -> None:
    os.environ["BUILDAH_ISOLATION"] = "chroot"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if BASE not in buildah("images", "--format", "{{.Name}}").split():
            make_base(folder / "base")
        build()
        config = json.loads(buildah("inspect", "--type", "image", IMAGE))["Docker"]["config"]
        require(config["User"].partition(":")[0] not in ("", "0", "root"), "its user is not root")
        with container_of(IMAGE) as container:
            check_server(container, config, folder)


if __name__ == "__main__":
    main()
