"""Classifies Arrow's types, and converts cells to the layouts that features read."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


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


def is_time(kind: pa.DataType) -> bool:
    """Whether cells of this type are timestamps or dates."""
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def is_scalar(kind: pa.DataType) -> bool:
    """Whether a cell of this type can be an id, a number or a label."""
    return is_text(kind) or is_numeric(kind) or kind in (pa.bool_(), pa.null())


def taken(cells: pa.RecordBatch, rows: Any) -> pa.RecordBatch:
    """Selects some rows, in plain layouts, since Arrow cannot take from all others."""
    return pa.record_batch([plain(each).take(rows) for each in cells.columns], cells.schema.names)


def plain(cells: Any) -> pa.Array:
    """Converts cells to one Arrow array, in the commonest layout that holds them."""
    if not isinstance(cells, pa.Array | pa.ChunkedArray):
        streams = hasattr(cells, "__arrow_c_stream__")
        cells = pa.chunked_array(cells) if streams else pa.array(cells, from_pandas=True)
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    kind, types = cells.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":  # Its text, as any other format would hold it.
            return pa.array([value and str(value) for value in cells.to_pylist()], pa.string())
        return plain(cells.storage)
    if types.is_dictionary(kind):
        return plain(cells.dictionary).take(cells.indices)
    if types.is_run_end_encoded(kind):
        return plain(pa.array(cells.to_pylist(), kind.value_type))
    if is_list(kind) or types.is_list_view(kind) or types.is_large_list_view(kind):
        return _plain_list(cells)
    if types.is_duration(kind):
        seconds = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[kind.unit]
        return pa.array(cells.view(pa.int64()).to_numpy(False) / seconds, from_pandas=True)
    try:
        return cells.cast(_plain_type(kind))
    except pa.ArrowInvalid:  # A decimal with more digits than the core reads.
        return cells.cast(pa.float64())


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if kind in (pa.string_view(), pa.null()):
        return pa.large_string()
    if kind == pa.binary_view():
        return pa.large_binary()
    if kind == pa.float16():
        return pa.float32()
    if pa.types.is_decimal(kind) and (kind.bit_width != 128 or kind.scale < 0):
        return pa.decimal128(38, min(max(kind.scale, 0), 18))
    return kind


def _plain_list(cells: pa.Array) -> pa.Array:
    lengths = cells.value_lengths().fill_null(0).to_numpy()
    offsets = pa.concat_arrays([pa.array([0]), pa.array(lengths.cumsum(), pa.int64())])
    return pa.LargeListArray.from_arrays(offsets, plain(cells.flatten()), mask=cells.is_null())


def as_text(cells: pa.Array) -> pa.Array:
    """Converts cells to text. A list gets a bar between its items."""
    cells = plain(cells)
    if is_list(cells.type):
        lists = pa.LargeListArray.from_arrays(cells.offsets, as_text(cells.values).fill_null(""))
        return pc.binary_join(lists, pa.scalar("|", pa.large_string()))
    if is_text(cells.type):
        cells = cells.cast(pa.large_binary())
    return cells.cast(pa.large_string())
