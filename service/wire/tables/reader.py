"""From a text table to a matrix, a batch of lines at a time, so that other threads can run."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice

import numpy as np

from engines.ops.dtypes import ALL_DTYPES, Array, DType
from engines.ops.rules import one_of
from service.errors import HttpError, invalid, show
from service.wire import lists
from service.wire.tables import cells
from service.wire.tables.cells import MARKS, NUMBERS, PLAIN, SEPARATORS, refusal
from service.wire.tables.layout import Hints, Layout, layout_of
from service.wire.tables.rows import Row, batches_of, lines_of, rows_of

MEDIA_TYPE = "text/csv"
MEDIA_TYPES = MEDIA_TYPE, "text/tab-separated-values"
SUFFIXES = b".csv", b".tsv", b".txt"
EXPANSION = 5  # Bytes of float64 for a byte of text, at most, and the text itself.
BATCH = 256 << 10  # Characters, which take a few milliseconds.
MOST_WHOLE_DIGITS = 20

_NOT_WHOLE = re.compile(r"[.,]|\d[eE]")  # Older versions of NumPy would truncate these.


def read(body: bytes, hints: Hints, dtype_name: object, field: str = "") -> tuple[Array, Layout]:
    if not isinstance(dtype_name, str) or dtype_name not in ALL_DTYPES:
        message = f"dtype is {show(dtype_name)}; use {one_of(ALL_DTYPES)}"
        raise invalid("field.value", f"{field}.dtype".lstrip("."), message)
    dtype, values = ALL_DTYPES[dtype_name], bytearray()
    try:
        layout = layout_of(body, hints)
        for part in _parts(body, layout, ALL_DTYPES[dtype.real]):
            values += part.astype(dtype.numpy, copy=False).tobytes()
    except HttpError as error:
        message = f"in {field}, {error.message}" if field else error.message
        raise HttpError(error.code, message, field) from None
    return np.frombuffer(values, dtype.numpy).reshape(-1, len(layout.columns)), layout


def _parts(body: bytes, layout: Layout, dtype: DType) -> Iterator[Array]:
    before = layout.skipped
    for lines in batches_of(islice(lines_of(body), before, None), BATCH):
        try:
            yield _plain(lines, layout, dtype)
        except ValueError:
            yield from _tidied(rows_of(lines, layout.separator, before), layout, dtype)
        before += len(lines)


def _plain(lines: list[str], layout: Layout, dtype: DType) -> Array:
    """Raises ValueError unless NumPy's parser can take the lines as they are."""
    text, columns, labelled = "".join(lines), layout.columns, layout.labels != "absent"
    separator = SEPARATORS[layout.separator]
    if dtype.is_whole and _NOT_WHOLE.search(text.replace(separator, " ")):
        raise ValueError("a fraction")
    if text.isspace() or columns.start > labelled or (layout.decimal == "comma" and "." in text):
        raise ValueError("blank lines, a margin or thousands")
    if layout.decimal == "comma" != layout.separator:
        lines = text.replace(",", ".").split("\n")
    wide = np.loadtxt(
        lines, np.int64 if dtype.is_whole else np.float64, None, separator.strip(" ") or None,
        {0: _label if layout.labels == "text" else len} if labelled else None, ndmin=2,
        quotechar='"',
    )  # fmt: skip
    if wide.shape[1] != columns.stop or np.isinf(wide).any():  # It may have overflowed.
        raise ValueError("another width")
    if (values := lists.narrowed(wide[:, columns.start :], dtype)) is None:
        raise ValueError("out of range")
    return values


def _label(cell: str) -> int:
    if cells.is_numeric(cell := cell.strip()) or cells.is_total(cell):
        raise ValueError("no label")
    return 0


def _tidied(rows: Iterator[Row], layout: Layout, dtype: DType) -> Iterator[Array]:
    for row in rows:
        is_labelled = layout.labels != "absent" and any(map(cells.is_numeric, row.cells[1:]))
        if cells.is_comment(row.cells) and not is_labelled:
            continue
        texts = _checked(row, layout)
        numbers = [_number(cell.translate(PLAIN[layout.decimal]), dtype) for cell in texts]
        if (values := lists.converted(numbers, dtype)) is None:
            pairs = zip(texts, numbers, strict=True)
            cell = next(x for x, number in pairs if lists.converted([number], dtype) is None)
            raise refusal(row.line, f"holds {show(cell)}, which {dtype.name} cannot hold")
        yield values


def _checked(row: Row, layout: Layout) -> list[str]:
    columns, is_number = layout.columns, NUMBERS[layout.decimal].fullmatch
    margin = columns.start - (layout.labels != "absent")
    if len(row.cells) < columns.stop or row.stop > columns.stop or row.start < margin:
        count, wanted = len(row.filled), columns.stop - margin
        cause = f"has {count} cell{'s' * (count > 1)}, from {show(row.filled[0])} on"
        raise refusal(row.line, f"{cause}, but the other rows have {wanted}")
    if cells.is_numeric(label := row.cells[margin]) and layout.labels == "text":
        raise refusal(row.line, f"begins with {show(label)}, but the other rows with a label")
    if layout.labels == "text" and cells.is_total(label):
        raise refusal(row.line, f"may be a sum of the others; remove it, or rename {show(label)}")
    texts = row.cells[columns.start : columns.stop]
    for column, cell in enumerate(texts, columns.start + 1):
        if not cell:
            raise refusal(row.line, f"has an empty cell in column {column}; write 0 or NaN there")
        if not is_number(cell):
            cause = f"holds {show(cell)} in column {column}, which is not a number"
            if any(NUMBERS[other].fullmatch(cell) for other in MARKS):
                cause += f" with a decimal {layout.decimal}"
            elif row.line == layout.skipped + 1 and not layout.has_header:
                cause += "; if that line is a header, say header=present"
            raise refusal(row.line, cause)
    return texts


def _number(text: str, dtype: DType) -> float | None:
    """None fits no dtype."""
    number = float(text)
    if not dtype.is_whole:
        return None if abs(number) == np.inf and "inf" not in text.lower() else number
    if not abs(number) < 10**MOST_WHOLE_DIGITS or len(text) > 2 * MOST_WHOLE_DIGITS:
        return None
    exact = Decimal(text if number else text.lower().partition("e")[0])  # It may have underflowed.
    return int(exact) if exact == exact.to_integral_value() and (number or not exact) else None
