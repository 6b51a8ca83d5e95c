"""Raw rows that remember where they came from, so that an error can point at its cell."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from longtail.errors import InvalidValueError

T = TypeVar("T")

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


class BadCellError(InvalidValueError):
    """Raised by a converter, which knows the row but not the file or the column."""

    def __init__(self, row: int, value: object, problem: str) -> None:
        super().__init__(f"{_SHORT.repr(value)} {problem}")
        self.row = row


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one input.

    Attributes:
        cells: the raw columns.
        locate: a row of this chunk -> its place in words, such as "log.csv, line 7". May be slow.
    """

    cells: pa.RecordBatch
    locate: Callable[[int], str] = lambda row: f"row {row + 1}"

    def __len__(self) -> int:
        return int(self.cells.num_rows)

    def convert(self, column: str, converter: Callable[[pa.Array], T]) -> T:
        """Apply `converter` to a column, adding the place to any complaint about a cell."""
        try:
            return converter(self.cells.column(column))
        except BadCellError as error:
            place = self.locate(error.row)
            raise InvalidValueError(f"{place}, column {column!r}: {error}") from None
