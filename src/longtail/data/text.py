"""Delimited text, plain or gzipped. Cells stay strings, so "007" and huge ids survive."""

import contextlib
import csv
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from longtail.data.chunk import Chunk
from longtail.errors import InvalidValueError

CRITEO_NUMBERS = tuple(f"I{i}" for i in range(1, 14))
CRITEO_IDS = tuple(f"C{i}" for i in range(1, 27))

_BLOCK_BYTES = 2 << 20  # Arrow parses a block at a time, so this is also the longest row.
_PROBE_BYTES = 16 << 20
_DELIMITERS = ",\t;|"
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile)


class TextFile:
    """A CSV or TSV file. Arrow reads it; Python's slow reader serves only to explain errors."""

    def __init__(self, path: Path, *, gzipped: bool, criteo: bool) -> None:
        self.path = path
        self._gzipped = gzipped
        self._quoted = True
        self._delimiter = self._find_delimiter()
        line, first = self._first_record()
        self._has_header = not criteo or CRITEO_IDS[0] in first
        self._quoted = self._has_header
        self._skipped_lines = line if self._has_header else 0
        self.columns = [name.strip() for name in first] if self._has_header else self._criteo(first)

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Stream the named columns, with the padding around each cell removed."""
        start = 0
        for block in self._blocks(columns):
            cells = {name: pc.ascii_trim(block.column(name), " \t") for name in columns}
            yield Chunk(pa.record_batch(cells), partial(self._locate, start))
            start += block.num_rows

    def estimate_rows(self) -> int:
        """Count the lines of a small file; extrapolate from the start of a large one."""
        with self.path.open("rb") as raw, self._naming_damage():
            head = (gzip.GzipFile(fileobj=raw) if self._gzipped else raw).read(_PROBE_BYTES)
            share = raw.tell() / self.path.stat().st_size
        return max(round(len(head.splitlines()) / share) - self._skipped_lines, 0)

    def _blocks(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        last_cell = ""
        try:
            with pa.input_stream(self.path, "gzip" if self._gzipped else None) as stream:
                for block in self._arrow_reader(stream, [*columns, self.columns[-1]]):
                    if block.num_rows:
                        last_cell = block.column(self.columns[-1])[-1].as_py()
                        yield block
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if self._check_records() == 0:
                return
            raise InvalidValueError(f"{self.path} cannot be read: {error}") from None
        if "\n" in last_cell:  # Arrow lets an unclosed quote swallow the rest of the file.
            self._check_records()

    def _arrow_reader(self, stream: pa.NativeFile, columns: list[str]) -> Iterator[pa.RecordBatch]:
        read = pyarrow.csv.ReadOptions(
            column_names=self.columns,
            skip_rows=self._skipped_lines,
            block_size=_BLOCK_BYTES,
            use_threads=False,
        )
        parse = pyarrow.csv.ParseOptions(
            delimiter=self._delimiter,
            quote_char='"' if self._quoted else False,
            newlines_in_values=self._quoted,
        )
        types = dict.fromkeys(columns, pa.string())
        convert = pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types))
        yield from pyarrow.csv.open_csv(stream, read, parse, convert)

    def _find_delimiter(self) -> str:
        with self._lines() as lines:
            header = next((line for line in lines if line.strip()), "")
        if "\0" in header:
            raise InvalidValueError(
                f"{self.path} is neither UTF-8 text nor Parquet; convert it to one of them"
            )
        unquoted = "".join(header.split('"')[::2])
        return "\t" if "\t" in unquoted else max(_DELIMITERS, key=unquoted.count)

    def _first_record(self) -> tuple[int, list[str]]:
        for line, fields in self._records():
            self._check_encoding(line, fields)
            return line + sum(field.count("\n") for field in fields), fields
        raise InvalidValueError(f"{self.path} is empty; it needs a header line and rows")

    def _criteo(self, first: list[str]) -> list[str]:
        features = [*CRITEO_NUMBERS, *CRITEO_IDS]
        if len(first) - len(features) not in (0, 1):
            raise InvalidValueError(
                f"{self.path} starts with a row of {len(first)} fields, but the criteo format has "
                "40 (39 without the label); a file with a header needs no --format"
            )
        return ["label", *features][-len(first) :]

    def _locate(self, start: int, row: int) -> str:
        found = next(itertools.islice(self._records(), start + row + self._has_header, None), None)
        return f"{self.path}, " + (f"line {found[0]}" if found else f"row {start + row + 1}")

    def _check_records(self) -> int:
        """Raise at the first malformed record. Without one, return the number of rows."""
        count = 0
        for line, fields in self._records(strict=True):
            self._check_encoding(line, fields)
            if len(fields) != len(self.columns):
                raise InvalidValueError(
                    f"{self.path}, line {line}: expected {len(self.columns)} fields but found "
                    f"{len(fields)} in {self._delimiter.join(fields)[:80]!r}; fix or remove the row"
                )
            count += 1
        return count - self._has_header

    def _check_encoding(self, line: int, fields: list[str]) -> None:
        for number, field in enumerate(fields, 1):
            try:
                field.encode()
            except UnicodeEncodeError:
                raw = field.encode(errors="surrogateescape")[:80]
                raise InvalidValueError(
                    f"{self.path}, line {line}, column {number}: {raw!r} is not UTF-8; "
                    "convert the file to UTF-8"
                ) from None

    def _records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Yield each record, header included, with the line on which it starts."""
        csv.field_size_limit(max(csv.field_size_limit(), _BLOCK_BYTES))
        with self._lines() as lines:
            reader = csv.reader(
                lines,
                delimiter=self._delimiter,
                quoting=csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE,
                strict=strict,
            )
            line = 1
            try:
                for fields in reader:
                    if fields:
                        yield line, fields
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InvalidValueError(
                    f"{self.path}, line {line}: a quote is not closed or the row is too long "
                    f"({error}); fix or remove the row"
                ) from None

    @contextlib.contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        raw = gzip.GzipFile(self.path) if self._gzipped else self.path.open("rb")
        text = io.TextIOWrapper(raw, "utf-8-sig", errors="surrogateescape", newline="")
        with text, self._naming_damage():
            yield text

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise InvalidValueError(
                f"{self.path} is a damaged gzip file ({error}); copy or compress it again"
            ) from None
