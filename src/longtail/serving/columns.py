"""Rows in any of the forms that people have them in, as columns."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from longtail.errors import InvalidTypeError
from longtail.serving.feeding import Columns

_SCALARS = (str, bytes, int, float, np.generic, type(None))


def from_records(records: Sequence[Any], wanted: Collection[str]) -> Columns:
    """A key that some rows lack is missing in those. One that all lack is not a column."""
    for number, record in enumerate(records, 1):
        if type(record) is not dict and not isinstance(record, Mapping):
            raise InvalidTypeError(
                f"row {number} must map columns to values, but is of type {type(record).__name__}"
            )
    if len(records) == 1:
        return {name: [value] for name, value in records[0].items()}
    given = set().union(*records) if records else set(wanted)
    return {name: [record.get(name) for record in records] for name in wanted if name in given}


def from_mapping(columns: Mapping[str, Any]) -> Columns:
    """A lone value stands for a column of length 1."""
    return {
        name: cells if type(cells) is list else _cells(name, cells)
        for name, cells in columns.items()
    }


def as_columns(rows: Any, wanted: Collection[str]) -> Columns:
    if isinstance(rows, list | tuple):
        return from_records(rows, wanted)
    if isinstance(rows, Mapping):
        return from_mapping(rows)
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return {name: _cells(name, rows[name]) for name in rows.schema.names if name in wanted}
    if hasattr(rows, "columns") and hasattr(rows, "__getitem__"):  # pandas or Polars
        return {name: _cells(name, rows[name]) for name in rows.columns if name in wanted}
    raise InvalidTypeError(
        "rows must be a list of dicts, a dict of columns, an Arrow table or a data frame, "
        f"not {type(rows).__name__}"
    )


def _cells(name: str, cells: Any) -> Any:
    if isinstance(cells, np.ndarray):
        return cells if cells.ndim else cells[None]
    if isinstance(cells, _SCALARS):
        return [cells]
    if isinstance(cells, pa.Array):
        return cells
    if isinstance(cells, list | tuple | range):
        return list(cells)
    if hasattr(cells, "__arrow_c_stream__"):
        try:
            return pa.chunked_array(cells).combine_chunks()
        except (pa.ArrowException, OverflowError):
            return list(cells)  # A pandas column of mixed objects.
    if hasattr(cells, "__array__"):
        return _cells(name, np.asarray(cells))
    raise InvalidTypeError(
        f"the column {name!r} must be a list, an array or one value, not {type(cells).__name__}"
    )
