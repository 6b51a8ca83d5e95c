"""Runs features over raw columns in one call into the core, and words what it finds wrong."""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail import _core
from longtail._core.features import Cells, Decimal, Problem
from longtail.data.cells import is_list, is_scalar, is_time, plain
from longtail.data.chunk import BadRows, Chunk, DecimalMark, numbered, shown
from longtail.data.kinds import MAX_LIST, Position
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.wording import suggest

Rows: TypeAlias = Any
"""A Chunk, an Arrow record batch, or a dict of lists, NumPy arrays or Arrow arrays."""

WRONG_TYPE = Problem.TYPE

_INDEXED = (list, tuple, np.ndarray, Cells)  # The core reads these as they are.
_DECIMALS = {None: Decimal.UNKNOWN, ".": Decimal.POINT, ",": Decimal.COMMA}
_PROBLEMS = {
    Problem.TYPE: (
        "has a type that this column cannot take; fix it, change the feature's kind, or --ignore it"
    ),
    Problem.FRACTION: (
        "cannot be an id: it is not a whole number; pass it as text, or change the feature's kind"
    ),
    Problem.INEXACT: (
        "cannot be an id: this float type cannot hold so large an integer exactly; pass integers "
        "or text"
    ),
    Problem.NOT_NUMBER: "is not a number; fix it, or make the feature an id",
    Problem.AMBIGUOUS_NUMBER: (
        "could have a decimal comma or a thousands separator; write it with neither, or set "
        "data.decimal to ',' or '.'"
    ),
    Problem.TOO_LARGE: "is infinite or too large; fix or empty it",
    Problem.NOT_TIME: (
        "is not a time; write it as 2024-12-31 23:59:00 or as seconds since 1970, or set the "
        "feature's format"
    ),
    Problem.NOT_LABEL: (
        "is not a label; use 0 and 1, -1 and 1, true and false or yes and no, or else pass "
        "--positive VALUE, or --regression COLUMN for a number"
    ),
    Problem.MIXED_LABELS: (
        "is among labels of 0 and 1; fix it, or pass --positive 1 to count it as a 0"
    ),
    Problem.MISSING: "is missing; every row needs a value here",
    Problem.NEGATIVE: "is a negative weight; weights must be 0 or more",
    Problem.LONG_LIST: f"gives more than {MAX_LIST:,} ids; set the feature's max_length",
    Problem.CUT_LIST: (
        "is a list that was cut short with '...' when it was written; write the file as Parquet"
    ),
    Problem.WEIGHT_COUNT: "does not have one weight for each id of its list; fix or empty it",
    Problem.VECTOR_SIZE: "does not have as many numbers as the feature's size; fix or empty it",
    Problem.OUTLIER: (
        "is so far beyond all the others that it alone would decide the model; fix it, or widen "
        "the column's data.limits"
    ),
}


class BadCell(NamedTuple):
    """A cell that gives no key or number. `item` is a position in its list, or -1."""

    row: int
    column: int
    problem: Problem
    item: int


class Encoder:
    """Features that are ready to run, on any thread.

    Args:
        build: makes the core's features, asking for the position of each column that they read.
        keeps_text: empty, or for each feature whether to return the text of its ids.
    """

    def __init__(
        self,
        build: Callable[[Position], Iterable[_core.features.Feature]],
        keeps_text: Sequence[bool] = (),
    ) -> None:
        positions: dict[str, int] = {}
        features = list(build(lambda name: positions.setdefault(name, len(positions))))
        self.columns = tuple(positions)
        self._core = _core.features.Encoder(features, self.columns, keeps_text)

    def __call__(self, rows: Rows, decimal: DecimalMark | None = None) -> tuple[Any, ...]:
        """Encodes rows as keys, offsets, numbers, weights, texts, and bad cells in plain tuples."""
        cells, decimal = (rows.cells, rows.decimal) if type(rows) is Chunk else (rows, decimal)
        if type(cells) is dict or type(cells) is pa.RecordBatch:
            try:
                return self._core(cells, _DECIMALS[decimal])
            except _core.Fault as fault:
                if fault.args[0] != "column_type":
                    raise self._explain(fault, rows) from None
        try:
            return self._core(self._converted(rows), _DECIMALS[decimal])
        except _core.Fault as fault:
            raise self._explain(fault, rows) from None

    def describe(self, rows: Rows, cell: BadCell) -> str:
        """Words a bad cell: its place, its value, what is wrong with it, and the way out."""
        name = self.columns[cell.column]
        column = _columns_of(rows)[name]
        column = column if isinstance(column, _INDEXED) else plain(column)
        value = _python(column[cell.row if len(column) > 1 else 0])
        if cell.item >= 0 and isinstance(value, list | tuple):
            subject = shown(value[cell.item])
        elif cell.item >= 0:
            subject = f"item {cell.item + 1} of {shown(value)}"
        else:
            subject = "the value" if value is None or value == "" else shown(value)
        return f"{_locate(rows)(cell.row)}, column {name!r}: {subject} {_PROBLEMS[cell.problem]}"

    def _converted(self, rows: Rows) -> dict[str, Any]:
        """Converts columns to a form that the core reads. This is the slow path."""
        columns = _columns_of(rows)
        present = [name for name in self.columns if name in columns]
        return {name: _readable(name, columns[name], _locate(rows)) for name in present}

    def _explain(self, fault: _core.Fault, rows: Rows) -> InvalidValueError | InvalidTypeError:
        kind, item, _, value, bound, *_ = fault.args
        name = self.columns[item]
        if kind == "no_column":
            others = [str(each) for each in _columns_of(rows) if each not in self.columns]
            hint = suggest(name, others) if others else "add it, with nulls if it has no values"
            return InvalidValueError(f"the rows have no column {name!r}; {hint}")
        if kind == "column_length":
            return InvalidValueError(
                f"column {name!r} has {value} values, but another has {bound}; give each column "
                "a value for every row, or one value for all"
            )
        return InvalidTypeError(f"column {name!r} is not a list or an array of values")


def sort_out(
    rows: Rows, count: int, found: Sequence[tuple[Encoder, list[Any]]]
) -> tuple[NDArray[np.int64], BadRows]:
    """Returns the good rows' positions, and the bad rows in order, each by its first bad cell."""
    first = {cell[0]: (encoder, cell) for encoder, cells in found[::-1] for cell in cells[::-1]}
    described = (
        (row, first[row][0].describe(rows, BadCell(*first[row][1]))) for row in sorted(first)
    )
    bad, lines = (rows.malformed, rows.malformed_at) if isinstance(rows, Chunk) else (BadRows(), ())
    merged = heapq.merge(
        zip(lines, bad.examples, strict=False), described, key=lambda pair: pair[0]
    )
    kept = np.delete(np.arange(count), [row for row in first if row < count])
    return kept, BadRows.of(bad.count + len(first), (message for _, message in merged))


def as_texts(offsets: NDArray[np.int64], data: NDArray[np.uint8]) -> pa.Array:
    """Wraps the core's texts as an Arrow array of bytes, null where a key came from no text."""
    valid = np.packbits(offsets[1:] > offsets[:-1], bitorder="little")
    buffers = [pa.py_buffer(each) for each in (valid, offsets, data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _locate(rows: Rows) -> Callable[[int], str]:
    return rows.locate if isinstance(rows, Chunk) else numbered


def _columns_of(rows: Rows) -> Mapping[str, Any]:
    cells = rows.cells if isinstance(rows, Chunk) else rows
    if isinstance(cells, pa.RecordBatch | pa.Table):
        return dict(zip(cells.schema.names, cells.columns, strict=True))
    if not isinstance(cells, Mapping):
        raise InvalidTypeError(
            f"rows must be an Arrow table or a dict of columns, not {type(cells).__name__}"
        )
    return cells


def _python(value: Any) -> Any:
    if isinstance(value, pa.Scalar):
        try:
            return value.as_py()
        except UnicodeDecodeError as error:
            return bytes(error.object)
        except (OverflowError, ValueError):  # A time that Python cannot hold.
            return value.value
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _readable(name: str, column: Any, locate: Callable[[int], str]) -> Any:
    if isinstance(column, _INDEXED):
        return column
    try:
        cells = plain([column] if isinstance(column, str | bytes | int | float | None) else column)
    except (pa.ArrowException, TypeError) as error:
        raise InvalidTypeError(f"column {name!r} is not an array of values: {error}") from None
    kind = cells.type.value_type if is_list(cells.type) else cells.type
    if is_scalar(kind) or is_time(kind) or cells.null_count == len(cells):
        return cells
    row = int(cells.is_valid().to_numpy(False).argmax())
    raise InvalidValueError(
        f"{locate(row)}, column {name!r}: {shown(_python(cells[row]))} has the type {cells.type}, "
        "which no feature takes; convert or --ignore it"
    )
