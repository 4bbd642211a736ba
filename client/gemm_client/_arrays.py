"""From what callers hold to arrays, refusing where `numpy.asarray` would drop part of the meaning.

An object of pandas, PyTorch and the like exists only if the caller has imported that library, so
each is looked up in `sys.modules`, and never imported.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Set
from typing import Any, TypeGuard

import numpy as np

from gemm_client._errors import refusal
from gemm_client._operands import Scaled
from gemm_client._safetensors import CODES, DTYPES, Array

LISTS = (list, tuple, deque, range)
NUMBERS = frozenset({bool, int, float, complex})
MAX_AXES = 64  # NumPy's limit. It also ends the descent into a list that holds itself.


def is_instance(value: object, module: str, *classes: str) -> TypeGuard[Any]:
    library = sys.modules.get(module)
    return isinstance(value, tuple(getattr(library, name, ()) for name in classes))


def dtype_name(dtype: Any) -> str:
    if isinstance(dtype, str) or is_instance(dtype, "torch", "dtype"):
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype).name)


def to_array(name: str, value: Any, depth: int = 0) -> Array:
    """`name` is what a refusal calls the value."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, LISTS):
        return _from_list(name, value, depth)
    if isinstance(value, str | os.PathLike) and not depth:
        message = (
            f"{name} is a path or a name; pass numpy.load(path) or client.read_table(path) "
            "for a file, and Tensor(name) for a stored tensor"
        )
        raise refusal("operand.unreadable", name, message)
    is_torch = is_instance(value, "torch", "Tensor")
    if is_instance(value, "scipy.sparse", "sparray", "spmatrix") or (
        is_torch and value.layout != sys.modules["torch"].strided
    ):
        dense = ".to_dense()" if is_torch else ".toarray()"
        message = f"{name} is sparse, and the service takes dense arrays; pass its {dense}"
        raise refusal("operand.sparse", name, message)
    if is_instance(value, "pandas", "DataFrame", "Series", "Index") or is_instance(
        value, "pandas.api.extensions", "ExtensionArray"
    ):
        return _from_pandas(name, value)
    if _has_nulls(value):
        message = (
            f"{name} has missing values (null), which the service cannot mark; "
            "choose their values with .fill_null(value), or leave them out"
        )
        raise refusal("operand.missing", name, message)
    try:
        if is_torch:
            return _from_torch(value)
        array = np.asanyarray(value)
        is_masked = type(array) is not np.ndarray and np.ma.is_masked(array)
    except (RuntimeError, TypeError, ValueError) as error:
        raise refusal("operand.unreadable", name, f"{name} gives no array: {error}") from error
    if is_masked:
        message = (
            f"{name} has masked entries, and the service has no masks; "
            "choose their values with .filled(value), or leave them out"
        )
        raise refusal("operand.masked", name, message)
    return np.asarray(array)


def to_rows(name: str, value: Any) -> Array:
    """Row numbers or a mask. NumPy would take a set for an object, and `[]` for floats."""
    array = to_array(name, sorted(value) if isinstance(value, Set) else value)
    return array if array.size or array.dtype.kind == "b" else array.astype(np.int64)


def _from_list(name: str, values: Any, depth: int) -> Array:
    if depth > MAX_AXES:
        raise refusal("operand.unreadable", name, f"{name} has more than {MAX_AXES} axes")
    if not NUMBERS.issuperset(map(type, values)):
        values = [to_array(f"{name}[{at}]", x, depth + 1) for at, x in enumerate(values)]
    try:
        array = np.array(values)
    except ValueError as error:
        message = f"{name} is ragged; lists along an axis must be equally long"
        raise refusal("operand.ragged", name, message) from error
    if array.dtype.kind == "O" and all(np.asarray(each).dtype in CODES for each in values):
        return array.astype(np.float64)  # NumPy cannot promote bfloat16 with float16 or int64.
    return array


def _from_pandas(name: str, value: Any) -> Array:
    is_frame = is_instance(value, "pandas", "DataFrame")
    dtypes = value.dtypes if is_frame else [value.dtype]
    is_numpy = all(isinstance(each, np.dtype) and each.kind != "O" for each in dtypes)
    if not is_numpy and np.asarray(value.isna()).any():  # In NumPy's own dtypes, NaN is a number.
        message = (
            f"{name} has missing values (NA), which the service cannot mark; "
            "choose their values with .fillna(value), or leave them out with .dropna()"
        )
        raise refusal("operand.missing", name, message)
    array = np.asarray(value)
    if is_frame and array.dtype.kind == "O" and array.size:  # Its dtypes are nullable, or mixed.
        return np.stack([np.asarray(column) for _, column in value.items()], axis=1)
    return array


def _has_nulls(value: Any) -> bool:
    """NumPy would get NaN in their place, and floats in place of the integers beside them."""
    if is_instance(value, "polars", "DataFrame"):
        return any(map(_has_nulls, value.get_columns()))
    if is_instance(value, "pyarrow", "Table", "RecordBatch"):
        return any(map(_has_nulls, value.columns))
    if is_instance(value, "polars", "Series"):
        is_nested = isinstance(value.dtype, sys.modules["polars"].Array)  # A column of embeddings.
        return bool(value.null_count()) or (is_nested and _has_nulls(value.reshape((-1,))))
    return is_instance(value, "pyarrow", "Array", "ChunkedArray") and value.null_count > 0


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    tensor = (
        tensor.detach().cpu().resolve_conj().resolve_neg()
    )  # Such views only flag their values.
    if "float8" in (name := dtype_name(tensor.dtype)) or name == "bfloat16":
        bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
        return np.asarray(bits).view(name)
    return np.asarray(tensor)


def like_operands(*operands: object) -> Callable[[Array], Any] | None:
    """If one is a tensor of PyTorch, what makes a result one too, on the same device."""
    arrays = (x.values if isinstance(x, Scaled) else x for x in operands)
    device = next((x.device for x in arrays if is_instance(x, "torch", "Tensor")), None)

    def to_torch(array: Array) -> Any:
        torch, array = sys.modules["torch"], np.require(array, requirements=["W", "A"])
        if array.dtype == DTYPES["BF16"]:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
        return torch.from_numpy(array).to(device)

    return None if device is None else to_torch
