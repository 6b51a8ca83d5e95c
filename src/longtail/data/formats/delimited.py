"""CSV, TSV and the like. Cells stay strings, so "007" and huge ids survive."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

from longtail._core import features as core
from longtail.data.chunk import BadRows, Chunk, shown
from longtail.data.formats.decode import TextStream
from longtail.data.formats.dialect import Dialect, find_decimal, find_header, find_layout
from longtail.data.formats.lines import Block, LineReader
from longtail.data.formats.options import CRITEO_IDS, CRITEO_NUMBERS, Reading
from longtail.data.formats.reader import folded
from longtail.errors import InvalidValueError

_CRITEO = ("label", *CRITEO_NUMBERS, *CRITEO_IDS)
_TOTALS = re.compile(rb'"?(grand )?(totals?|sum):?"?', re.IGNORECASE)


class TextFile(LineReader):
    """A file of delimited text.

    Args:
        head: its first lines, after the `start` bytes of any byte order mark.
    """

    _splitter: core.Csv

    def __init__(self, stream: TextStream, head: bytes, start: int, reading: Reading) -> None:
        super().__init__(stream)
        layout = find_layout(head.decode(errors="surrogateescape"), reading)
        if not layout.records:
            raise InvalidValueError(f"{self.name} is empty; it needs a header line and rows")
        index = find_header(layout)
        header = layout.records[index]
        given = reading.header or (_CRITEO if reading.format == "criteo" else ())
        named = len({*map(folded, given)} & {*map(folded, header.fields)})
        if given and named * 2 < min(len(given), len(header.fields)):
            self.columns, rows, own_line = self._given_names(given, layout), layout.records, b""
        else:
            self.columns, rows = self._own_names(layout, index), layout.records[index + 1 :]
            self.first_line = header.lines.stop + 1
            start += len(_as_bytes(layout.lines[: header.lines.stop]))
            own_line = _as_bytes(layout.lines[header.lines]).rstrip(b"\r\n")
        self._start, self._separator = start, layout.separator.encode()
        columns = itertools.zip_longest(*(row.fields for row in rows), fillvalue="")
        own = reading.decimal or find_decimal(columns, layout.separator)
        self.decimal = own or reading.default_decimal
        self._splitter = core.Csv(
            ord(layout.separator), len(self.columns), own_line, reading.backslashes
        )
        self._fields = {name: field for field, name in enumerate(self.columns)}

    def _split(self, block: Block, own: list[str]) -> tuple[Any, ...]:
        return self._splitter.split(block, [self._fields[name] for name in own])

    def _chunk(self, block: Block, own: list[str], first_line: int) -> Chunk:
        chunk = super()._chunk(block, own, first_line)
        if not len(chunk) or not (totals := self._totals(block)):
            return chunk
        last = len(chunk) - 1
        message = f"{chunk.locate(last)}: {shown(totals)} looks like a row of totals; remove it"
        bad, places = chunk.malformed + BadRows(1, (message,)), (*chunk.malformed_at, last)
        return dataclasses.replace(chunk.head(last), malformed=bad, malformed_at=places)

    def _totals(self, block: Block) -> bytes | None:
        """The last line, if a spreadsheet's sums are in it, which could pass for a row of data."""
        line = block[-4096:].tobytes().rstrip(b"\r\n").rpartition(b"\n")[2]
        if not _TOTALS.match(line):
            return None
        first, *others = fields = line.split(self._separator)
        gaps = any(not field.strip(b' "') for field in others)
        once = (b"\n" + block.tobytes()).count(b"\n" + first + self._separator) == 1
        whole = len(fields) == len(self.columns) and _TOTALS.fullmatch(first)
        return line if gaps and once and whole else None

    def _given_names(self, given: Sequence[str], layout: Dialect) -> list[str]:
        if given is _CRITEO and layout.width == len(given) - 1:
            return list(given[1:])
        if layout.width == len(given):
            return list(given)
        expected = (
            "the criteo format has 40 (39 without the label); one with a header needs no --format"
            if given is _CRITEO
            else f"data.header has {len(given)} names; give one a field, or add a header line"
        )
        raise InvalidValueError(f"{self.name} has rows of {layout.width} fields, but {expected}")

    def _own_names(self, layout: Dialect, index: int) -> list[str]:
        names, lines = layout.records[index]
        for name in names:
            if (raw := _as_bytes([name])) != name.encode(errors="replace"):
                raise InvalidValueError(
                    f"{self.name}, line {lines.start + 1}: {shown(raw)} is not UTF-8; convert the "
                    "file, or set data.encoding, to 'cp1252' for example"
                )
        # Either the header or the rows may end each line with a separator.
        rows = [row.fields for row in layout.records[index + 1 :]]
        if rows and all(len(row) == len(names) + 1 and not row[-1] for row in rows):
            return [*names, ""]
        if rows and not names[-1] and all(len(row) == len(names) - 1 for row in rows):
            return names[:-1]
        return names

    def _hint(self) -> str | None:
        if self.columns[0].startswith(('{"', '[{"')):
            return "its rows look like JSON, so remove the text that stands above the first"
        if not any(name.lstrip("-").replace(".", "").isdigit() for name in self.columns[:3]):
            return None
        way = "pass --format criteo" if len(self.columns) in (39, 40) else "set data.header"
        return f"if its first line, {shown(self.columns)}, is not a header, {way}"


def _as_bytes(lines: Sequence[str]) -> bytes:
    return "".join(lines).encode(errors="surrogateescape")
