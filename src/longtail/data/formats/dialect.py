"""Works out a delimited file's separator, header and decimal mark from its start."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from longtail._core.features import CURRENCIES
from longtail.data.chunk import DecimalMark
from longtail.data.formats.options import Reading

CURRENCY = f"[{''.join(CURRENCIES)}]"
_MARK = f"(?:{CURRENCY}|[-+()% \u00a0\u202f\u2212\u2013])"
SIGN_AND_UNIT = f"^{_MARK}+|{_MARK}+$"
"""What the core takes off a number before it reads the digits. For `re`, and for Arrow too."""

_CODE = r"(?:[A-Z]{3} ?|[A-Z]{1,2}\$ ?|(?:kr|Rs|Fr)\.? ?|[<>~≈≤≥]=? ?)"
_UNIT = r"(?:[ \x{a0}]?[\pL°/²³.]{1,8}|\+)"
_DIGITS = r"\d(?:[\d.,' \x{a0}\x{202f}]*\d)?"
WITH_UNIT = f"^{_MARK}*{_CODE}?{_MARK}*{_DIGITS}{_UNIT}?{_MARK}*$"
"""For Arrow: a number, perhaps with what the core does not read, as in `USD 5`, `5 kg` or `<5`."""

_SIGN_AND_UNIT = re.compile(SIGN_AND_UNIT)
_LONG_SEPARATOR = re.compile(r"(?<![:|~^#@$*])[:|~^#@$*]{2,4}(?![:|~^#@$*])")
JUDGED_RECORDS = 200
_PREAMBLE = 30  # The most records that may stand above the header.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_NO_NAME = re.compile(r"[-+]?[\d.,]*([eE][-+]?\d+)?")
_WITH_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}([. \u00a0\u202f']\d{3})+)(,\d+([eE][-+]?\d+)?)?")
_WITH_POINT = re.compile(r"[-+]?(\d*|\d{1,3}(,\d{3})+)\.\d+([eE][-+]?\d+)?")
_MAYBE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_ZERO_LED = re.compile(r"-|0,|.*,0\d")


def strip_sign_and_unit(cell: str) -> str:
    """Remove all around a number's digits but a leading minus: `-$1,5` gives `-1,5`."""
    return "-" * cell.startswith("-") + _SIGN_AND_UNIT.sub("", cell)


def is_number(cell: str) -> bool:
    """Whether a cell is digits, with at most a sign, marks and an exponent."""
    return bool(_NO_NAME.fullmatch(cell) and cell.strip("-+.,"))


class Record(NamedTuple):
    """Some fields, and the lines that they came from, as a slice of all lines."""

    fields: list[str]
    lines: slice


class Dialect(NamedTuple):
    """The start of a file, split at one separator. Blank records are left out."""

    separator: str
    lines: list[str]
    records: list[Record]

    @property
    def width(self) -> int:
        """The commonest number of fields."""
        widths = collections.Counter(len(record.fields) for record in self.records)
        return max(widths, key=lambda width: (widths[width], width > 1), default=0)

    @property
    def agreement(self) -> float:
        """The share of the records that have that many."""
        width = self.width
        return sum(len(record.fields) == width for record in self.records) / len(self.records)


def find_layout(head: str, reading: Reading) -> Dialect:
    """Choose the separator on which the most records agree. `head` ends with a whole line."""
    lines = [found[0] for found in itertools.islice(_LINE.finditer(head), 4 * JUDGED_RECORDS)]
    escapes = (None, "\\") if reading.backslashes and '\\"' in head else (None,)

    def split(separator: str) -> Dialect:
        layouts = (_split(lines, separator, escape) for escape in escapes)
        return max(layouts, key=lambda each: each.agreement if each.records else 0)

    if told := re.match(r'"?sep=(.)"?\s*$', lines[0], re.IGNORECASE):  # As Excel allows.
        layout = split(told[1] if told[1].isascii() else ",")
        return layout._replace(records=layout.records[1:])
    if reading.separator and reading.separator in head:
        return split(reading.separator)
    separators = [*_separators("".join(lines)), reading.default_separator]
    layouts = [split(each) for each in dict.fromkeys(separators) if each and each in head]
    layouts = [each for each in layouts if each.records]
    if tables := [each for each in layouts if _is_table(each)]:
        return max(tables, key=lambda layout: _merit(layout, reading))
    spaced = split(" ")
    if spaced.records and _is_even(spaced):
        return spaced
    first = [each for each in layouts if len(each.records[0].fields) > 1]
    # With one column, a comma or a bar belongs to a cell.
    return max(first, key=lambda each: len(each.records[0].fields), default=split("\x1f"))


def find_header(layout: Dialect) -> int:
    """Which record is the header: the first with nearly as many names as any, so not a title."""
    if _names_every_column(layout.records[0].fields, layout.width):
        return 0
    widest = max(layout.width + 1, len(layout.records[0].fields))
    scores = [
        len({field for field in fields if not _NO_NAME.fullmatch(field)}) * (len(fields) <= widest)
        for fields, _ in layout.records[:_PREAMBLE]
    ]
    first = min(count_titles(layout), len(scores) - 1)  # Numbers have fewer names than a title.
    return next(n for n in range(first, len(scores)) if scores[n] >= 0.75 * max(scores[first:]))


def count_titles(layout: Dialect) -> int:
    """How many records at the start are plainly no table's: comments, or words above a gap."""
    width, count = layout.width, 0
    for number, ((fields, lines), below) in enumerate(itertools.pairwise(layout.records), 1):
        comment = len(fields) < width and fields[0].startswith("#")
        if not comment and (width == 1 or any(fields[1:]) or is_number(fields[0])):
            break
        count = number if comment or below.lines.start > lines.stop else count
    return count


def find_decimal(columns: Iterable[Sequence[str]], separator: str | None) -> DecimalMark | None:
    """The mark that the columns of numbers agree on. "1,234" and "1.234" prove nothing."""
    commas: list[str] = []
    points = False
    for column in columns:
        cells = [cell for cell in map(strip_sign_and_unit, column) if cell[-1:].isdigit()]
        telling = [c for c in cells if ("," in c or "." in c) and not _MAYBE_GROUPED.fullmatch(c)]
        points = points or any(map(_WITH_POINT.fullmatch, telling))
        if telling and all(map(_WITH_COMMA.fullmatch, cells)):
            commas += [cell for cell in telling if "," in cell]
    # A few cells like 1,5 could be pairs of ids, unless the file has the semicolons to match.
    proven = len(commas) >= (1 if separator == ";" else 5) or any(map(_ZERO_LED.match, commas))
    return None if points == proven else "." if points else ","


def _separators(text: str) -> list[str]:
    """Those to try, the likeliest first. Among single bars, `||` is rather an empty cell."""
    for long, _ in collections.Counter(_LONG_SEPARATOR.findall(text)).most_common(1):
        bars_first = "|" in long and "|" in text.replace(long, "")
        return ["\t", ",", ";", *(("|", long) if bars_first else (long, "|")), "\x01"]
    return ["\t", ",", ";", "|", "\x01"]


def _split(lines: list[str], separator: str, escape: str | None) -> Dialect:
    escape = None if escape == separator else escape
    mark = separator if len(separator) == 1 else "\x1f"  # The csv module takes one character.
    marked = (line.replace(separator, mark) for line in lines)
    reader = csv.reader(marked, delimiter=mark, escapechar=escape, skipinitialspace=mark != " ")
    records, start = [], 0
    with contextlib.suppress(csv.Error):  # A huge field. What came before it is enough.
        for fields in itertools.islice(reader, JUDGED_RECORDS):
            if any(stripped := [field.replace(mark, separator).strip() for field in fields]):
                records.append(Record(stripped, slice(start, reader.line_num)))
            start = reader.line_num
    return Dialect(separator, lines, records)


def _names_every_column(fields: list[str], width: int) -> bool:
    """Whether the fields could name every column, even mostly by numbers, as `,0,1,label` does."""
    distinct = len(fields) == len(set(fields)) == width > 2
    return distinct and all(fields[1:]) and not all(map(_NO_NAME.fullmatch, fields))


def _merit(layout: Dialect, reading: Reading) -> tuple[float, ...]:
    """With no header, two separators may split `17;4,5;1` evenly. The wrong one spoils numbers."""
    fits = abs(len(layout.records[find_header(layout)].fields) - layout.width) <= 1
    numbers = [*map(is_number, layout.records[-1].fields)]
    as_trained = layout.separator == reading.default_separator
    return fits, layout.agreement, as_trained, all(numbers), numbers[0]


def _is_even(layout: Dialect) -> bool:
    """Whether all records are as wide, but for a header that lacks the index's name."""
    first, *others = (len(record.fields) for record in layout.records)
    return first > 1 and {*others} in (set(), {first}, {first + 1})


def _is_table(layout: Dialect) -> bool:
    header = layout.records[find_header(layout)].fields
    return layout.width > 1 and len(header) > 1 and layout.agreement >= 0.5
