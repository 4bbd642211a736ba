"""Rates are measured once for a machine and a version of the code, then kept in a file."""

import hashlib
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from engines import memory

RatesT = TypeVar("RatesT")

log = logging.getLogger(__name__)


def digest(*facts: object) -> str:
    """A short name that changes with any of `facts`."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def fingerprint(package: Path, *facts: object) -> str:
    """A digest that also changes with any source file of `package`."""
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cl"))
    return digest(*facts, *map(Path.read_bytes, sources))


def calibrated(path: Path, kind: type[RatesT], measure: Callable[[], RatesT]) -> RatesT:
    """Read a dataclass of rates from `path`; if it is missing or damaged, measure and save it."""
    adapter = TypeAdapter(kind)
    try:
        return adapter.validate_json(path.read_bytes())
    except (OSError, ValidationError):
        log.info("Calibrating; the rates will be kept in %s", path)
    rates = measure()
    memory.POOL.clear()  # Of the probes, which are larger than most requests.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(adapter.dump_json(rates, indent=2))
        Path(file.name).replace(path)
    except OSError as error:
        log.warning("The next start will calibrate again: %s", error)
    return rates
