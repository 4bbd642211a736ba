"""Starts servers that are calibrated. Any other would calibrate while idle: in its peer's turn."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engines.runtime import default_cache_dir
from tests.support import server
from tests.support.server import ROOT


@contextmanager
def launch(
    *flags: object,
    threads: int | None = None,
    cwd: Path = ROOT,
    env: Mapping[str, object] | None = None,
    **options: Any,
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """As the tests' does. Rates are kept for each count of `threads`."""
    chosen = {"GEMM_CACHE_DIR": default_cache_dir(), **(env or {})}
    variables = os.environ | {name: str(value) for name, value in chosen.items()}
    program = f"from engines.runtime import Runtime; Runtime.open(threads={threads}).close()"
    subprocess.run([sys.executable, "-c", program], cwd=cwd, env=variables, check=True)
    flags += ("--threads", threads) if threads else ()
    with server.launch(*flags, env=chosen, cwd=cwd, **options) as launched:
        yield launched


@contextmanager
def serve(*flags: object, **options: Any) -> Iterator[str]:
    with launch(*flags, **options) as (url, _):
        yield url
