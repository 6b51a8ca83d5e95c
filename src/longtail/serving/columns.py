"""Rows in any of the forms that people have them in, as columns."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from operator import contains, itemgetter, methodcaller
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.errors import InvalidTypeError
from longtail.serving.feeding import Columns

_SCALARS = (str, bytes, int, float, np.generic, type(None))
_DICT, _READY = frozenset([dict]), frozenset([list, tuple])


class PartlyGiven(list[Any]):
    """A column that only some rows have. The others are `absent`, and have None."""

    def __init__(self, cells: Iterable[Any], absent: NDArray[np.bool_]) -> None:
        super().__init__(cells)
        self.absent = absent


def from_records(
    records: Sequence[Any], wanted: Collection[str]
) -> tuple[dict[str, Any], set[str]]:
    """The columns, and all the keys. A key that only some rows lack is a missing value there."""
    if not _DICT.issuperset(map(type, records)):
        for number, record in enumerate(records, 1):
            if not isinstance(record, Mapping):
                kind = type(record).__name__
                raise InvalidTypeError(f"row {number} must map columns to values, but is a {kind}")
    elif len(set(map(len, records))) == 1 and len(names := records[0].keys()) > 1:
        with suppress(KeyError):  # Rows that all have the same keys are turned over in one go.
            cells = zip(*map(itemgetter(*names), records), strict=True)
            return dict(zip(names, cells, strict=True)), set(names)
    given = set().union(*records)
    read = given.intersection(wanted) if records else wanted
    return {name: _column(records, name) for name in read}, given


def _column(records: Sequence[Any], name: str) -> list[Any]:
    cells = map(methodcaller("get", name), records)
    given = np.fromiter(map(contains, records, repeat(name)), np.bool_, len(records))
    return list(cells) if given.all() else PartlyGiven(cells, ~given)


def absences(columns: Columns, names: Iterable[str]) -> dict[str, NDArray[np.bool_]]:
    """For each of these columns that only some rows have, marks the rows that lack it."""
    marks = ((name, getattr(columns[name], "absent", None)) for name in names)
    return {name: absent for name, absent in marks if absent is not None}


def as_columns(rows: Any, wanted: Collection[str]) -> Columns:
    """`wanted` are the columns that may be read."""
    if type(rows) is dict and _READY.issuperset(map(type, rows.values())):
        return rows
    if isinstance(rows, list | tuple):
        return from_records(rows, wanted)[0]
    if isinstance(rows, Mapping):
        return {name: _cells(name, cells) for name, cells in rows.items() if name in wanted}
    if isinstance(rows, pa.RecordBatch):
        return cast(Columns, rows)  # The encoder reads it as it is.
    if isinstance(rows, pa.Table):
        return {name: _cells(name, rows[name]) for name in rows.schema.names if name in wanted}
    if hasattr(rows, "columns") and hasattr(rows, "__getitem__"):  # pandas or Polars
        return {name: _cells(name, rows[name]) for name in rows.columns if name in wanted}
    raise InvalidTypeError(
        "rows must be a list of dicts, a dict of columns, an Arrow table or a data frame, "
        f"not {type(rows).__name__}"
    )


def _cells(name: str, cells: Any) -> Any:
    if isinstance(cells, np.ndarray):
        cells = cells if cells.ndim else cells[None]
        # Arrow's durations and NumPy's are the same seconds only if both go the same way.
        return pa.array(cells) if cells.dtype.kind == "m" and cells.ndim == 1 else cells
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
