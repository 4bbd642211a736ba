"""One engine for each OpenCL device."""

from pathlib import Path

from engines.kernel import Engine


def open_engines(cache_dir: Path) -> list[Engine]:
    return [Engine("opencl", reason="this build has no OpenCL kernels")]
