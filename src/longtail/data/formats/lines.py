"""What CSV and JSON Lines share: reading in blocks of whole records, which know their lines."""

import abc
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail._core import features as core
from longtail.data.chunk import BadRows, Chunk, DecimalMark, shown
from longtail.data.formats.decode import TextStream
from longtail.data.formats.places import opened_data
from longtail.data.formats.reader import Job, Part, Reader
from longtail.data.sharing import sendable
from longtail.errors import InvalidValueError, StorageError

Block = NDArray[np.uint8]

MAX_ROW_BYTES = 32 << 20
BLOCK_BYTES = 1 << 20

PROBE_BYTES = 16 << 20
_LOOK_BACK = 32  # A line end is sought in this fraction of a block.
_FLAWS = {
    core.Flaw.FIELD_COUNT: (
        ": expected {expected} fields but found {detail} in {text}; fix or remove the row"
    ),
    core.Flaw.OPEN_QUOTE: (
        ": a quote is not closed in {text}, or the row is longer than {limit}; fix or remove "
        "the row"
    ),
    core.Flaw.NOT_UTF8: (
        ", column {column!r}: {text} is not UTF-8; convert the file, or set data.encoding, to "
        "'cp1252' for example"
    ),
    core.Flaw.NOT_JSON: ": this is not a JSON object, from {text} on; fix or remove the row",
}


@sendable
class Span(NamedTuple):
    """The bytes of a file that are one block, and how many lines they have."""

    start: int
    stop: int
    lines: int


class LineReader(Reader):
    """A text file whose records the core splits into columns of strings.

    Attributes:
        first_line: the number of the line after the header.
        spans: where the blocks lie, if that is known. Each job then reads its own.
    """

    _start = 0
    first_line = 1
    spans: Sequence[Span] = ()
    _splitter: core.Csv | core.Json

    def __init__(self, stream: TextStream) -> None:
        self.name, self.stream = stream.path, stream

    @abc.abstractmethod
    def _split(self, block: Block, own: list[str]) -> tuple[Any, ...]: ...

    @property
    def start(self) -> int | None:
        """How many bytes come before the first row; None unless the file is plain UTF-8."""
        plain = self.stream.compression is None and self.stream.encoding == "utf-8"
        return self._start if plain else None

    def cut(self, data: bytes) -> tuple[int, int]:
        """How many bytes of `data` are whole records, and how many lines those have."""
        return self._splitter.cut(np.frombuffer(data, np.uint8))

    def parse(self, data: bytes, columns: Sequence[str], first_line: int) -> Chunk:
        """Whole records of this file that the caller has read."""
        own = self.resolve(columns)
        block = np.frombuffer(data, np.uint8)
        return self._finish(lambda: self._chunk(block, self._stored(own), first_line), own)

    def estimate_rows(self) -> int:
        """Count the rows of a small file; extrapolate from the start of a large one."""
        with self.stream.open() as (stream, raw):
            rows = size = 0
            for block, _ in self._blocks_of(stream):
                rows, size = rows + len(self._split(block, [])[2]), size + len(block)
                if size >= PROBE_BYTES:
                    read = size if stream is raw else raw.tell()
                    return round(rows * raw.seek(0, 2) / read)
        return rows

    def limits(self) -> list[int]:
        """The offsets by which the blocks end. There are none unless the file is plain UTF-8."""
        if self.start is None:
            return []
        with opened_data(self.name) as file:
            size = file.seek(0, 2)
        return [*range(self._start + BLOCK_BYTES, size, BLOCK_BYTES), size]

    def guess_span(self, limit: int) -> Span:
        """The block that ends by `limit`, supposing that the one before took all its lines."""
        first = max(limit - BLOCK_BYTES - BLOCK_BYTES // _LOOK_BACK, self._start)
        data = self._read(first, limit)
        skipped = data[:-BLOCK_BYTES].tobytes().rfind(b"\n") + 1
        size, lines = self._splitter.cut(data[skipped:])
        return Span(first + skipped, first + skipped + size, lines)

    def checked_spans(self, limits: Sequence[int], guesses: Iterable[Span]) -> list[Span]:
        """Reads a block again where a quoted line end, or a long line, has misled its guess."""
        spans, start, line = [], self._start, self.first_line
        for limit, guess in zip(limits[:-1], guesses, strict=True):
            size, lines = guess.stop - guess.start, guess.lines
            if guess.start != start:
                size, lines = self._cut(self._read(start, limit), line)
            spans.append(Span(start, start + size, lines))
            start, line = start + size, line + lines
        return [span for span in (*spans, Span(start, limits[-1], 0)) if span.start < span.stop]

    def _read(self, start: int, stop: int) -> Block:
        block = core.borrow(stop - start)
        with opened_data(self.name) as file:
            file.seek(start)
            if file.readinto(block.data) < len(block):  # type: ignore[attr-defined]
                raise StorageError(f"{self.name} has shrunk while it was read; run this again")
        return block

    def _blocks(self) -> Generator[tuple[Callable[[], Block], int, int]]:
        """For each block: a call that gives it, its size, and the number of its first line."""
        line = self.first_line
        for start, stop, lines in self.spans:
            yield functools.partial(self._read, start, stop), stop - start, line
            line += lines
        if not self.spans:
            with self.stream.open() as (stream, _):
                for block, line in self._blocks_of(stream):
                    yield block.view, len(block), line

    def _jobs(self, own: list[str]) -> Generator[Job]:
        def job(read: Callable[[], Block], line: int) -> Chunk:
            return self._chunk(read(), own, line)

        for read, _, line in self._blocks():
            yield functools.partial(job, read, line)

    def _partial_jobs(self, own: list[str], part: Part) -> Generator[Job]:
        def job(read: Callable[[], Block], line: int, span: slice) -> Chunk:
            records, lines = self._within(read(), span)
            return self._chunk(records, own, line + lines)

        for read, size, line in self._blocks():
            yield functools.partial(job, read, line, part(size))

    def _within(self, block: Block, span: slice) -> tuple[Block, int]:
        """The records that end within some bytes of a block, and how many lines come before."""
        start, lines = self._splitter.cut(block[: span.start])
        return block[start : start + self._splitter.cut(block[start : span.stop])[0]], lines

    def _blocks_of(self, stream: Any) -> Iterator[tuple[Block, int]]:
        """Each with the number of its first line."""
        stream.read(self._start)
        rest, line, ended = np.empty(0, np.uint8), self.first_line, False
        while len(rest) or not ended:
            block = rest
            if not ended:
                block = core.borrow(len(rest) + max(BLOCK_BYTES, len(rest)))  # Resident pages.
                block[: len(rest)] = rest
                filled = len(rest) + stream.readinto(block[len(rest) :].data)
                block, ended = block[:filled], filled < len(block)
            size, lines = (len(block), 0) if ended else self._cut(block, line)
            if size:
                yield block[:size], line
            rest, line = block[size:], line + lines

    def _cut(self, block: Block, line: int) -> tuple[int, int]:
        size, lines = self._splitter.cut(block)
        if size or len(block) <= MAX_ROW_BYTES:
            return size, lines
        # A record that never ends has a stray quote or brace. Its first line is then a bad row.
        if (end := block[:MAX_ROW_BYTES].tobytes().find(b"\n")) >= 0:
            return end + 1, 1
        raise InvalidValueError(
            f"{self.name}, line {line}: the line is too long, over {MAX_ROW_BYTES >> 20} MiB; "
            "check that the file has line ends"
        )

    def _chunk(self, block: Block, own: list[str], first_line: int) -> Chunk:
        def place(line: int) -> str:
            return f"{self.name}, line {first_line + line}"

        return as_chunk(self._split(block, own), own, place, len(self.columns), self.decimal)


def as_chunk(
    records: tuple[Any, ...],
    names: list[str],
    place: Callable[[int], str],
    fields: int,
    decimal: DecimalMark | None,
) -> Chunk:
    """Wrap what the core split. `place` words a line of the block, from 0."""
    offsets, text, lines, nested, flawed = records
    rows, buffers = len(lines), [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    cells = pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)
    columns = [cells.slice(i * (rows + 1), rows) for i in range(len(names))]
    flags = nested.reshape(-1, len(names))

    def describe(line: int, flaw: core.Flaw, detail: int, found: bytes) -> str:
        return place(line) + _FLAWS[flaw].format(
            expected=fields,
            detail=detail,
            column=names[min(detail, len(names) - 1)],
            text=shown(found) if found else "its end",
            limit=f"{MAX_ROW_BYTES >> 20} MiB",
        )

    malformed = BadRows.of(len(flawed), itertools.starmap(describe, flawed))
    return Chunk(
        pa.RecordBatch.from_arrays(columns, schema=_text_schema(tuple(names))),
        lambda row: place(int(lines[row])),
        decimal,
        malformed,
        tuple(int(lines.searchsorted(line)) for line, *_ in flawed[: len(malformed.examples)]),
        {names[i]: np.flatnonzero(flags[:, i]) for i in np.flatnonzero(flags.any(0))},
    )


@functools.lru_cache(16)
def _text_schema(names: tuple[str, ...]) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in names])
