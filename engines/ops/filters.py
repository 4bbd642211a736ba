"""The filters of a search. Callers give row numbers or masks, and kernels read either."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from engines.errors import InvalidRequestError
from engines.ops.dtypes import DTYPES, Array
from engines.ops.request import TensorSpec
from engines.ops.rules import Violation

FILTERS = "only", "skip"
NO_ROW = -1  # Pads a result, so a filter may hold it too.


def check_filter(
    name: str, spec: TensorSpec, queries: Sequence[int], count: int
) -> Iterator[Violation]:
    is_mask = spec.dtype == "bool"
    if not is_mask and (spec.dtype not in DTYPES or DTYPES[spec.dtype].kind != "integer"):
        message = f"{name} is {spec.dtype}; give row numbers as integers, or a mask as bool"
        yield Violation("search.filter.dtype", name, message)
    elif [*spec.shape[:-1]] not in ([], queries) or (is_mask and not spec.shape):
        each = f", or one for each query as {[*queries, 'any']}".replace("'", "") * bool(queries)
        message = f"{name} has shape {list(spec.shape)}; give one list{each}"
        yield Violation("search.filter.shape", name, message)
    elif is_mask and spec.shape[-1] > count:
        message = f"{name} is a mask of {spec.shape[-1]} rows, but b has only {count}"
        yield Violation("search.filter.shape", name, message)


def mask_of(name: str, count: int, given: Array) -> Array:
    """For a table of `count` rows. Raises InvalidRequestError."""
    lines = _lines(name, count, given)
    mask = np.zeros((len(lines), max(count, 1)), bool)
    if given.dtype == bool:
        mask[:, : lines.shape[1]] = lines
        return mask
    line, place = np.nonzero(lines != NO_ROW)
    mask[line, lines[line, place]] = True
    return mask


def sorted_lists(name: str, count: int, given: Array) -> Array:
    """Likewise, for a `Stack` that is `listed`."""
    lines = _lines(name, count, given)
    return np.sort(lines) if lines.size else np.full((len(lines), 1), NO_ROW)


def _lines(name: str, count: int, given: Array) -> Array:
    lines = given.reshape(math.prod(given.shape[:-1]), math.prod(given.shape[-1:]))
    if given.dtype != bool and (wrong := lines[(lines < NO_ROW) | (lines >= count)][:1].tolist()):
        message = f"{name} holds {wrong[0]}, but b has {count} rows, which are numbered from 0"
        raise InvalidRequestError([Violation("search.filter.range", name, message)])
    return lines
