"""Converters from one raw Arrow column to keys, numbers or labels."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.data.chunk import BadCellError
from longtail.table.keys import BadKeyError, keys_from_arrow

MISSING_NUMBERS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "\\n")

_TRUE, _FALSE = ("1", "1.0", "true"), ("0", "0.0", "false")
_LARGEST_NUMBER = float(np.finfo(np.float32).max)
_CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


class Bags(NamedTuple):
    """One bag of keys a row: `keys` (N,) end to end, and `lengths` (B,), which sum to N.

    For ids, `cells` holds the raw values, and `present` tells which of them gave a key, unless
    all did.
    """

    keys: NDArray[np.int64]
    lengths: NDArray[np.int64]
    cells: pa.Array | None = None
    present: NDArray[np.bool_] | None = None

    def texts(self) -> pa.Array:
        """(N,) bytes: the text that each key came from, or null if it came from a number."""
        if self.cells is None or is_numeric(self.cells.type):
            return pa.nulls(len(self.keys), pa.large_binary())
        cells = self.cells if self.present is None else self.cells.filter(self.present)
        return (cells if is_text(cells.type) else _text(cells)).cast(pa.large_binary())


def is_text(kind: pa.DataType) -> bool:
    """Whether cells of this type are strings or bytes."""
    variable = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    return kind in variable or pa.types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    """Whether cells of this type are lists."""
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_numeric(kind: pa.DataType) -> bool:
    """Whether cells of this type are integers, floats or decimals."""
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(check(kind) for check in checks)


def is_scalar(kind: pa.DataType) -> bool:
    """Whether a cell of this type can be an id, a number or a label."""
    return is_text(kind) or is_numeric(kind) or kind in (pa.bool_(), pa.null())


def plain(cells: pa.Array) -> pa.Array:
    """The same cells without dictionary or view encoding."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if cells.type in (pa.string_view(), pa.null()):
        return cells.cast(pa.large_string())
    return cells.cast(pa.large_binary()) if cells.type == pa.binary_view() else cells


def to_ids(cells: pa.Array) -> Bags:
    """One key a row, or an empty bag for a missing cell."""
    cells = _scalars(cells, "an id")
    try:
        keys, present = keys_from_arrow(cells)
    except BadKeyError as error:
        problem = f"cannot be an id: {error.reason}, or change the feature's kind"
        raise BadCellError(error.index, error.value, problem) from None
    if present is None:
        return Bags(keys, np.ones(len(keys), np.int64), cells)
    return Bags(keys[present], present.astype(np.int64), cells, present)


def to_id_lists(cells: pa.Array, separator: str) -> Bags:
    """The keys of a list cell, or of a text cell split at `separator`. Missing ids drop out."""
    cells = plain(cells)
    delimited = is_text(cells.type)
    if delimited:
        cells = pc.split_pattern(_text(cells), separator)
    if not is_list(cells.type):
        return to_ids(cells)
    items = pc.ascii_trim(cells.flatten(), " \t") if delimited else cells.flatten()
    rows = np.repeat(np.arange(len(cells)), pc.list_value_length(cells).fill_null(0).to_numpy())
    try:
        ids = to_ids(items)
    except BadCellError as error:
        error.row = int(rows[error.row])
        raise
    return ids._replace(lengths=np.bincount(rows[ids.lengths > 0], minlength=len(cells)))


def to_numbers(cells: pa.Array) -> NDArray[np.float32]:
    """(B,) numbers, NaN where missing. Rounding to float32 makes text and Parquet agree."""
    cells = _scalars(cells, "a number")
    if is_text(cells.type):
        cells = _text(cells)
        cells = pc.if_else(_among(cells, MISSING_NUMBERS), None, cells)
    problem = "is not a number; fix it, or make the feature an id"
    numbers: NDArray[np.float64] = _cast(cells, pa.float64(), problem).to_numpy(False)
    _refuse(cells, np.abs(numbers) > _LARGEST_NUMBER, "is infinite or too large; fix or empty it")
    return numbers.astype(np.float32)


def to_labels(cells: pa.Array) -> NDArray[np.float32]:
    """(B,) zeros and ones. A missing label is an error."""
    cells = _scalars(cells, "a label")
    text = _text(cells.cast(pa.float64(), safe=False) if is_numeric(cells.type) else cells)
    positive, negative = _among(text, _TRUE), _among(text, _FALSE)
    _refuse(cells, ~(positive | negative), "is not a label; use 0 and 1, or true and false")
    return positive.astype(np.float32)


def _scalars(cells: pa.Array, role: str) -> pa.Array:
    cells = plain(cells)
    if not is_scalar(cells.type):
        problem = f"has the type {cells.type}, which cannot be {role}; convert or --ignore it"
        _refuse(cells, cells.is_valid().to_numpy(False), problem)
        return pa.nulls(len(cells), pa.string())
    return cells


def _text(cells: pa.Array) -> pa.Array:
    if pa.types.is_string(cells.type):
        return cells
    return _cast(cells, pa.large_string(), "is not UTF-8 text; convert the column", safe=True)


def _among(text: pa.Array, words: tuple[str, ...]) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = pc.is_in(pc.ascii_lower(text), pa.array(words)).to_numpy(False)
    return found


def _refuse(cells: pa.Array, bad: NDArray[np.bool_], problem: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise BadCellError(row, cells[row].as_py(), problem)


def _cast(cells: pa.Array, kind: pa.DataType, problem: str, safe: bool = False) -> pa.Array:
    """Cast, or name the first cell that will not. Arrow gives no position, so bisect for it."""
    try:
        return cells.cast(kind, safe=safe)
    except _CAST_ERRORS:
        low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            cells[low:middle].cast(kind, safe=safe)
            low = middle
        except _CAST_ERRORS:
            high = middle
    raise BadCellError(low, cells[low].as_py(), problem)
