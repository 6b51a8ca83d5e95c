"""The Open Inference Protocol's tensors, as the cells of raw columns."""

from types import NoneType
from typing import Any

import numpy as np

from longtail import _core
from longtail.errors import InvalidValueError
from longtail.serving.refusals import shown

_NUMERIC: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DATATYPES = frozenset([*_NUMERIC, "BYTES"])
_PYTHON_TYPES: dict[str, set[type]] = {
    "BO": {bool},
    "IN": {int},
    "UI": {int},
    "FP": {int, float},
    "BY": {str, bytes},
}


def cells_of(name: str, datatype: Any, shape: Any, contents: Any, max_rows: int) -> Any:
    """A list or an array with one cell for each row. With shape [B, L], a cell is a list.

    Args:
        contents: Raw little-endian bytes, or a list of values, flat or nested by row.
    """
    try:
        rows, width = _checked(datatype, shape, max_rows)
        if type(contents) is bytes:
            flat = _from_bytes(datatype, rows * width, contents)
        else:
            flat = _from_values(datatype, rows, width, contents)
    except ValueError as error:
        raise InvalidValueError(f"the input {shown(name)} {error}") from None
    if width == 1:
        return flat
    if type(flat) is list:
        return [flat[row * width : (row + 1) * width] for row in range(rows)]
    return flat.reshape(rows, width)


def _checked(datatype: Any, shape: Any, max_rows: int) -> tuple[int, int]:
    if type(datatype) is not str or datatype not in _DATATYPES:
        choices = ", ".join([*_NUMERIC, "BYTES"])
        raise ValueError(f"has the datatype {shown(datatype)}; choose from {choices}")
    if type(shape) is list and 0 < len(shape) <= 2:
        rows, width = shape[0], shape[1] if len(shape) == 2 else 1
        if type(rows) is int and type(width) is int and rows >= 0 and 0 <= width < 2**31:
            if rows > max_rows:
                raise ValueError(f"has {shown(rows)} rows, but a request may have {max_rows:,}")
            return rows, width
    raise ValueError(f"has the shape {shown(shape)}; it must be [rows] or [rows, length]")


def _from_bytes(datatype: str, count: int, raw: bytes) -> Any:
    if datatype == "BYTES":
        if (texts := _core.serving.split_bytes(raw, count)) is None:
            raise ValueError(
                f"must hold the {count:,} elements of its shape, each after its 4-byte length"
            )
        return texts
    dtype = _NUMERIC[datatype]
    if len(raw) != count * dtype.itemsize:
        needed = count * dtype.itemsize
        raise ValueError(f"has {len(raw):,} bytes, but its shape and datatype need {needed:,}")
    if datatype == "FP16":  # The encoder would make a Python object of each.
        return np.frombuffer(raw, dtype).astype(np.float32)
    return np.frombuffer(raw, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(raw, dtype)


def _from_values(datatype: str, rows: int, width: int, values: Any) -> list[Any]:
    """Python's own values, so that an integer never passes through a float."""
    if type(values) is not list:
        raise ValueError("needs a list as its `data`, or else a `binary_data_size`")
    kinds = set(map(type, values))
    if kinds == {list}:
        if len(values) != rows or set(map(len, values)) != {width}:
            raise ValueError(f"has rows that do not make its shape, {[rows, width]}")
        values = [value for row in values for value in row]
        kinds = set(map(type, values))
    if len(values) != rows * width:
        raise ValueError(f"has {len(values):,} values, but its shape needs {rows * width:,}")
    if wrong := kinds - _PYTHON_TYPES[datatype[:2]] - {NoneType}:
        value = next(value for value in values if type(value) in wrong)
        raise ValueError(f"is {datatype}, but holds {shown(value)}")
    if "INT" in datatype:
        _check_range(
            datatype, [v for v in values if v is not None] if NoneType in kinds else values
        )
    flat: list[Any] = values
    return flat


def _check_range(datatype: str, values: list[int]) -> None:
    span = 1 << 8 * _NUMERIC[datatype].itemsize
    low = 0 if datatype[0] == "U" else -span // 2
    for value in (min(values), max(values)) if values else ():
        if not low <= value < low + span:
            raise ValueError(f"is {datatype}, which cannot hold {shown(value)}")
