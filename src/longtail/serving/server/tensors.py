"""Reads the Open Inference Protocol's tensors as raw columns, and describes a model's."""

from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np

from longtail._core.features import read_contents, read_tensor
from longtail.bundle.layout import Integers
from longtail.data.features import Number, Vector
from longtail.errors import InvalidValueError
from longtail.serving.refusals import shown
from longtail.serving.version import Version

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
    """Reads a tensor as one cell for each row. With shape [B, L], a cell is a list.

    Args:
        contents: Raw little-endian bytes, or a list of values, flat or nested by row.
    """
    try:
        rows, width = _checked(datatype, shape, max_rows)
        if type(contents) is bytes:
            return _from_bytes(datatype, rows, width, contents)
        flat = _from_values(datatype, rows, width, contents)
    except ValueError as error:
        raise InvalidValueError(f"the input {shown(name)} {error}") from None
    return flat if width == 1 else [flat[row * width : (row + 1) * width] for row in range(rows)]


def typed_cells_of(name: str, datatype: Any, shape: Any, contents: Any, max_rows: int) -> Any:
    """As `cells_of`, for gRPC's `InferTensorContents`. What the core leaves is read plainly."""
    with suppress(ValueError):
        sizes = _checked(datatype, shape, max_rows)
        if (cells := read_contents(datatype, *sizes, contents.SerializeToString())) is not None:
            return cells
    if datatype == "FP32":  # It stays FP32, so that a rounded id is refused.
        raw = np.array(contents.fp32_contents, "<f4").tobytes()
        return cells_of(name, datatype, shape, raw, max_rows)
    values = [value for _, some in contents.ListFields() for value in some]
    return cells_of(name, datatype, shape, values, max_rows)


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


def _from_bytes(datatype: str, rows: int, width: int, raw: bytes) -> Any:
    count = rows * width
    if datatype == "BYTES":
        if (texts := read_tensor(datatype, rows, width, raw)) is None:
            raise ValueError(
                f"must hold the {count:,} elements of its shape, each after its 4-byte length"
            )
        return texts
    dtype = _NUMERIC[datatype]
    if len(raw) != count * dtype.itemsize:
        needed = count * dtype.itemsize
        raise ValueError(f"has {len(raw):,} bytes, but its shape and datatype need {needed:,}")
    flat = np.frombuffer(raw, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(raw, dtype)
    if datatype == "FP16":  # The encoder would make a Python object of each.
        flat = flat.astype(np.float32)
    return flat if width == 1 else flat.reshape(rows, width)


def _from_values(datatype: str, rows: int, width: int, values: Any) -> list[Any]:
    """Checks and flattens values. They stay Python's, so no integer passes through a float."""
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


def describe(name: str, version: Version) -> dict[str, Any]:
    """Returns a model's metadata.

    Each input has the datatype that can carry any of its values. Others are accepted too.
    """
    spec = version.routes.required.spec
    inputs = {column: _tensor(column, "BYTES") for column in spec.columns}
    texts: set[str] = set()
    for feature_name, feature in spec.features.items():
        columns = spec.columns_of(feature_name)
        if isinstance(feature, Vector) or (isinstance(feature, Number) and not feature.separator):
            size = feature.size if isinstance(feature, Vector) else None
            wide = isinstance(feature, Number) and (feature.float64 or feature.codes)
            if columns[0] not in texts:
                inputs[columns[0]] = _tensor(columns[0], "FP64" if wide else "FP32", size)
        else:
            texts.update(columns)
            inputs |= {column: _tensor(column, "BYTES") for column in columns}
    for network in version.layout.networks:
        for one in (one for one in network.tensors.values() if isinstance(one, Integers)):
            [column] = spec.columns_of(one.feature)
            inputs[column] = _tensor(column, "INT64", spec.features[one.feature].width)
    return {
        "name": name,
        "versions": [str(version.number)],
        "platform": "longtail",
        "inputs": list(inputs.values()),
        "outputs": [_tensor(n, "FP32", one.size) for n, one in version.layout.outputs.items()],
    }


def _tensor(name: str, datatype: str, size: int | None = None) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": [-1, size] if size else [-1]}
