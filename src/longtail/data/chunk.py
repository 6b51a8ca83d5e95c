"""Raw rows that remember where they came from, so that an error can point at its cell."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.errors import InvalidValueError

DecimalMark = Literal[".", ","]

_EXAMPLES = 5
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


def shown(value: object) -> str:
    """Formats a user's value, short and printable enough for a message."""
    if isinstance(value, bytes) and value.decode(errors="replace").encode() == value:
        value = value.decode()
    return _SHORT.repr(value)


class BadRowError(InvalidValueError):
    """One row cannot be read. `skip_bad_rows` would leave it out."""


@dataclass(frozen=True)
class BadRows:
    """How many rows cannot be read, and why for the first few."""

    count: int = 0
    examples: tuple[str, ...] = ()

    @classmethod
    def of(cls, count: int, messages: Iterable[str]) -> "BadRows":
        """Makes one from a count and messages, of which it draws only as many as it keeps."""
        return cls(count, tuple(islice(messages, _EXAMPLES)))

    def __add__(self, other: "BadRows") -> "BadRows":
        return BadRows.of(self.count + other.count, self.examples + other.examples)

    def refuse(self) -> None:
        """Raises `BadRowError` for the first bad row, if there is one."""
        if self.count:
            raise BadRowError(self.examples[0])


def numbered(row: int) -> str:
    """Words the place of a row that is in no file."""
    return f"row {row + 1}"


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one input.

    Attributes:
        cells: the raw columns.
        locate: a row of this chunk -> its place in words, such as "log.csv, line 7".
        decimal: the decimal mark of numbers that are written as text, where it is known.
        malformed: the lines among these that could not be split into cells.
        malformed_at: for each of its examples, how many rows come before that line.
        lists: by column, the rows whose text is a JSON array or object and not a string.
        origin: which of a source's inputs it is from.
        offered: in a stream, every column that these rows came with, read or not.
        declared, found: in a stream, those of the reader that these rows came from.
    """

    cells: pa.RecordBatch
    locate: Callable[[int], str] = numbered
    decimal: DecimalMark | None = None
    malformed: BadRows = BadRows()
    malformed_at: tuple[int, ...] = ()
    lists: Mapping[str, NDArray[np.intp]] = field(default_factory=dict)
    origin: int = 0
    offered: Sequence[str] = ()
    declared: Mapping[str, Any] = field(default_factory=dict)
    found: Mapping[str, object] = field(default_factory=dict)

    def __len__(self) -> int:
        return int(self.cells.num_rows)

    def head(self, rows: int) -> "Chunk":
        """Returns a chunk of the first `rows` rows."""
        lists = {name: found[found < rows] for name, found in self.lists.items()}
        return replace(self, cells=self.cells.slice(0, rows), lists=lists)
