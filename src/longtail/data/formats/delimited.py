"""CSV, TSV and the like. Cells stay strings, so "007" and huge ids survive."""

import dataclasses
import itertools
import re
from typing import Any

from longtail._core import features as core
from longtail.data.chunk import BadRows, Chunk, shown
from longtail.data.formats.decode import TextStream
from longtail.data.formats.dialect import find_decimal, find_layout, is_number
from longtail.data.formats.header import as_bytes, read_head
from longtail.data.formats.lines import Block, LineReader
from longtail.data.formats.options import Reading
from longtail.data.formats.reader import TYPED_NAME, Declared
from longtail.data.kinds import Feature, Id, IdList, Number, Vector
from longtail.errors import InvalidValueError
from longtail.wording import listed

_RECBOLE_KINDS: dict[str, Feature] = {
    "token": Id(),
    "token_seq": IdList(),
    "float": Number(),
    "float_seq": Vector(),
}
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
        self.columns, header, rows = read_head(self.name, layout, reading)
        skipped = header.lines.stop if header else rows[0].lines.start
        own_line = as_bytes(layout.lines[header.lines]).rstrip(b"\r\n") if header else b""
        self.first_line, self._start = skipped + 1, start + len(as_bytes(layout.lines[:skipped]))
        self._separator = layout.separator.encode()
        self._first_row = None if header else rows[0].fields
        given = isinstance(reading.header, tuple) or reading.format == "criteo"
        plain = header and header.fields[: len(self.columns)] == self.columns
        if not given and (not plain or any(map(is_number, self.columns))):
            self.found = {"default_header": (*self.columns,), "default_separator": layout.separator}
        self._drop_types()
        columns = itertools.zip_longest(*(row.fields for row in rows), fillvalue="")
        own = reading.decimal or find_decimal(columns, layout.separator)
        self.decimal = own or reading.default_decimal
        self._splitter = core.Csv(
            layout.separator, len(self.columns), own_line, reading.backslashes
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

    def _drop_types(self) -> None:
        """Take `user:token` for a column `user` of ids, unless two would then share a name."""
        typed = {name: found for name in self.columns if (found := TYPED_NAME.fullmatch(name))}
        names = [typed[name][1] if name in typed else name for name in self.columns]
        if len(set(names)) == len(set(self.columns)):
            kinds = {found[1]: found[2].lower() for found in typed.values()}
            self.columns = names
            self.declared = {
                name: Declared(_RECBOLE_KINDS[kind], f"the header says {kind}")
                for name, kind in kinds.items()
            }

    def _hint(self) -> str | None:
        if (self._first_row or self.columns)[0].startswith(('{"', '[{"')):
            return "its rows look like JSON, so remove the text that stands above the first"
        if self._first_row is None:
            return None
        way = "name them all in data.header"
        if len(self.columns) in (39, 40):
            way = "pass --format criteo"
        found = (
            f"its first line, {shown(self._first_row)}, is not a header, so its columns are "
            f"{listed(self.columns, 5)}"
        )
        return f"{found}; use those names, or {way}" if self.found else found
