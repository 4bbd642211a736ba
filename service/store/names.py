"""Tensors' names, and the names of their files."""

import re
import zlib

from service.errors import HttpError, show

PATTERN = "[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}"

_is_name = re.compile(PATTERN).fullmatch


def check(name: str, field: str) -> None:
    if not _is_name(name):
        message = (
            f"{show(name)} cannot name a tensor; use 1 to 200 ASCII letters, digits, "
            "'_', '.' and '-', and begin with neither of the last two"
        )
        raise HttpError("tensor.name", message, field)


def stem(name: str) -> str:
    """The checksum keeps `w` and `W` apart on a file system that ignores case."""
    return f"{name}.{zlib.crc32(name.encode()):08x}"


def from_stem(text: str) -> str | None:
    name = text.rpartition(".")[0]
    return name if _is_name(name) and stem(name) == text else None
