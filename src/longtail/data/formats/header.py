"""Whether a delimited file has a header, and what its columns are called."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from longtail.data.chunk import shown
from longtail.data.formats.dialect import Dialect, Record, count_titles, find_header, is_number
from longtail.data.formats.options import CRITEO_IDS, CRITEO_NUMBERS, Reading
from longtail.data.formats.reader import folded
from longtail.errors import InvalidValueError

_CRITEO = ("label", *CRITEO_NUMBERS, *CRITEO_IDS)
_NUMBERED = re.compile(r"column\d+")
_MISSING = re.compile(r"|na|n/a|nan|null|none|\\?n|[-?.]", re.IGNORECASE)
_DIGITS = re.compile(r"\d+")
_NEARLY_ALL = 0.95
_FEWEST_TO_BE_DISTINCT = 10  # In fewer rows, any column may have no repeats.


class Head(NamedTuple):
    """The start of a table: its columns, the header if the file has one, and its first rows."""

    columns: list[str]
    header: Record | None
    rows: list[Record]


def read_head(path: str, layout: Dialect, reading: Reading) -> Head:
    """Name the columns: by the header line, by the settings, as in training, or by number."""
    labels = {folded(label) for label in reading.labels if not is_number(label)}
    index = _header_index(layout, labels)
    header, rows = layout.records[index], layout.records[index + 1 :]
    given = reading.header if isinstance(reading.header, tuple) else ()
    given = given or (_CRITEO if reading.format == "criteo" else ())
    if not _shares_names(header.fields, given or reading.default_header or ()):
        if given:
            return Head(_fitted(path, given, layout.width, reading), None, layout.records)
        if untitled := _rows_without_header(layout, index, labels, reading):
            width = layout._replace(records=untitled).width
            names = reading.default_header or [f"column_{n + 1}" for n in range(width)]
            return Head(_fitted(path, names, width, reading), None, untitled)
    return Head(_own_names(path, header, rows, reading), header, rows)


def as_bytes(lines: Sequence[str]) -> bytes:
    """Return text as the file has it, even where that is not UTF-8."""
    return "".join(lines).encode(errors="surrogateescape")


def _header_index(layout: Dialect, labels: set[str]) -> int:
    """A header that lacks the index's name has fewer words than a row, so it may look a title."""
    index, records = find_header(layout), layout.records
    if not index or labels & {*map(folded, records[index].fields)}:
        return index
    short = _lacks_index(records[index - 1].fields, records[index:])
    return index - 1 if short and not _evidence(records[index:]).of_names else index


def _shares_names(fields: Sequence[str], names: Sequence[str]) -> bool:
    shared = len({*map(folded, names)} & {*map(folded, fields)})
    return bool(names) and shared * 2 >= min(len(names), len(fields))


def _rows_without_header(
    layout: Dialect, index: int, labels: set[str], reading: Reading
) -> list[Record]:
    """All the records below any title, unless the one at `index` is a header."""
    records, fields = layout.records, layout.records[index].fields
    below, width = records[count_titles(layout) :], layout.width
    rows = [*itertools.dropwhile(lambda row: len(row.fields) == 1 < width, below)] or below
    if isinstance(reading.header, bool):
        return [] if reading.header else rows
    if labels & {*map(folded, fields)}:
        return []
    likeliest = _evidence(records[index:])
    if likeliest.of_names > likeliest.of_cells:
        return []
    first = likeliest if rows[0] is records[index] else _evidence(rows)
    if any(_NUMBERED.fullmatch(folded(n)) for n in (*labels, *(reading.default_header or ()))):
        return rows if first.of_names <= first.of_cells else []
    numbers = [field for field in fields if field]
    by_pandas = index == 0 and numbers == [*map(str, range(len(numbers)))]
    return rows if first.of_cells >= 1 and not first.of_names and not by_pandas else []


class _Evidence(NamedTuple):
    """How many of a record's fields are unlike the cells below them, and how many are like them."""

    of_names: int
    of_cells: float


def _evidence(records: Sequence[Record]) -> _Evidence:
    first, *others = (record.fields for record in records)
    rows = [row for row in others if len(row) >= len(first) and row != first]
    names, cells = 0, 0.0
    for place, field in enumerate(first):
        if _MISSING.fullmatch(field):
            continue
        column = [row[place] for row in rows if not _MISSING.fullmatch(row[place])]
        if is_number(field):
            cells += not column or _mostly(is_number, column)
        elif field in column:
            cells += 0.5  # A name may be a value too, as `click` is.
        elif _mostly(is_number if _DIGITS.search(field) else _DIGITS.search, column):
            names += 1
        else:  # As `u17` and `u4` are alike, and two dates.
            shapes = [_DIGITS.sub("0", cell) for cell in column]
            cells += _mostly(_DIGITS.sub("0", field).__eq__, shapes)
    return _Evidence(names, cells)


def _mostly(holds: Callable[[str], object], cells: Sequence[str]) -> bool:
    return bool(cells) and sum(bool(holds(cell)) for cell in cells) >= _NEARLY_ALL * len(cells)


def _fitted(path: str, names: Sequence[str], width: int, reading: Reading) -> list[str]:
    """The names of so many fields. A file to be scored may lack the labels."""
    labels = {"label"} if names is _CRITEO else {*map(folded, reading.labels)}
    for fitting in (list(names), [name for name in names if folded(name) not in labels]):
        if len(fitting) == width:
            return fitting
    if names is _CRITEO:
        why = "the criteo format has 40 (39 without the label); one with a header needs no --format"
    elif names is reading.default_header:
        why = f"the training data has {len(names)}; give it the same columns, in the same order"
    else:
        why = f"data.header has {len(names)} names; give one a field, or add a header line"
    raise InvalidValueError(f"{path} has rows of {width} fields, but {why}")


def _own_names(path: str, header: Record, rows: Sequence[Record], reading: Reading) -> list[str]:
    names = header.fields
    for name in names:
        if (raw := as_bytes([name])) != name.encode(errors="replace"):
            raise InvalidValueError(
                f"{path}, line {header.lines.start + 1}: {shown(raw)} is not UTF-8; convert the "
                "file, or set data.encoding, to 'cp1252' for example"
            )
    indexed = _lacks_index(names, rows)
    if indexed and (not names[-1] or (reading.default_header or [None])[0] == ""):
        return ["", *names]
    # Either the header or the rows may end each line with a separator.
    if rows and all(len(row) == len(names) + 1 and not row[-1] for row, _ in rows):
        if indexed and _may_be_row_names(names, rows, reading):
            raise InvalidValueError(
                f"{path} has one field more in its rows than in its header, and the last is empty. "
                f"If the first, as {shown(rows[0].fields[0])}, is a row's name, start the header "
                f"with a separator; if it is the {names[0]}, end the header with one"
            )
        return [*names, ""]
    if rows and not names[-1] and all(len(row) == len(names) - 1 for row, _ in rows):
        return names[:-1]
    return ["", *names] if indexed else names


def _may_be_row_names(names: Sequence[str], rows: Sequence[Record], reading: Reading) -> bool:
    """Whether distinct first fields may be an index, in rows that end with an empty field."""
    if reading.default_header:  # Training had no index.
        return False
    ends_in_label = folded(names[-1]) in map(folded, reading.labels)
    if ends_in_label and len({row[-2] for row, _ in rows}) <= 2:
        return False
    firsts = [row[0] for row, _ in rows]
    counts = firsts in ([*map(str, range(n, n + len(rows)))] for n in (0, 1))
    return len(rows) >= (2 if counts else _FEWEST_TO_BE_DISTINCT)


def _lacks_index(names: Sequence[str], rows: Sequence[Record]) -> bool:
    """Whether each row starts with a name of its own, which the header skips, as R's does."""
    indexes = {row[0] for row, _ in rows if len(row) == len(names) + 1}
    named = len(names) > 1 and all(names[:-1]) and not names[0].startswith("#")
    return named and bool(rows) and len(indexes) >= _NEARLY_ALL * len(rows)
