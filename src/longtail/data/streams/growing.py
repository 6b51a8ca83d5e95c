"""One file of a followed folder, read from where it was left and never past what is whole."""

import contextlib
import dataclasses
import hashlib
import sys
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

from longtail.data.chunk import BadRows, Chunk
from longtail.data.formats.dialect import JUDGED_RECORDS
from longtail.data.formats.jsonl import JsonFile
from longtail.data.formats.lines import BLOCK_BYTES, MAX_ROW_BYTES, LineReader
from longtail.data.formats.options import Reading
from longtail.data.formats.places import Place, Status, opened_data, partitions_of
from longtail.data.formats.reader import Columns, Reader, picked
from longtail.data.source import open_file
from longtail.data.streams.digests import RowDigest
from longtail.errors import InvalidValueError

_HEAD_BYTES = 4096
_LINES_TO_JUDGE = 4  # With fewer, half a line could spoil the guess at the header and separator.


class UnfinishedError(Exception):
    """What is left of the file cannot be read yet."""


@dataclasses.dataclass
class FileCursor:
    """How far a file has been read. Checkpoints store the fields in this order.

    Attributes:
        seen: its status when it was last read.
        settled: whether all that could be read then has been.
        held_back: whether its end could not be.
        head, head_bytes: a hash of its start, which tells it from another file of the same name.
        offset, line: in plain text, where the block that is being read starts; 0 before the first.
        block: that block's bytes.
        rows: those taken from that block, or from the whole of any other kind of file.
        passed: the bytes that were there before a run that starts at the latest rows.
        digest: hashes of all the rows before this place, once they have been worked out.
    """

    seen: Status | None = None
    settled: bool = False
    held_back: bool = False
    head: str = ""
    head_bytes: int = 0
    offset: int = 0
    line: int = 0
    block: int = 0
    rows: int = 0
    passed: int = 0
    digest: RowDigest | None = None

    def stored(self) -> tuple[Any, ...]:
        return (*dataclasses.astuple(self)[:-1], self.digest and self.digest.stored())

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "FileCursor":
        """Rebuild a cursor from what a checkpoint stores."""
        cursor = cls(*fields)
        cursor.seen = cursor.seen and Status(*cursor.seen)
        cursor.digest = cursor.digest and RowDigest(*fields[-1])
        return cursor


class GrowingFile:
    """Reads a file that may grow, and advances its cursor by just the rows that it returns.

    Args:
        optional: the columns that are empty in a file that lacks them.
    """

    def __init__(
        self,
        path: str,
        root: str,
        cursor: FileCursor,
        reading: Reading,
        optional: Collection[str] = (),
    ) -> None:
        self.path, self.cursor = path, cursor
        self._root, self._reading, self._optional = root, reading, optional
        self._reader: Reader | None = None
        self._chunks: Generator[tuple[Chunk, int]] | None = None
        self._chunk: Chunk | None = None
        self._taken = 0  # Of that chunk's rows.
        self._skipped = False  # Whether the rows before the next were passed over.

    @staticmethod
    def cursor_at_the_end(path: str, status: Status) -> FileCursor:
        """Return the cursor after all of a file's present rows."""
        head = _read(path, 0, _HEAD_BYTES)
        return FileCursor(status, True, head=_hash(head), head_bytes=len(head), passed=status.size)

    @property
    def begun(self) -> bool:
        """Whether it has rows from its latest status still to hand out, or its end to find."""
        return self._chunks is not None

    def take(self, status: Status, rows: int, columns: Columns) -> Chunk | None:
        """Return at most `rows` rows, or None at the end. A ragged end is an `UnfinishedError`."""
        if (chunk := self._load(status, columns)) is None:
            return None
        piece = _slice(chunk, self._taken, rows)
        if self._skipped and self._taken:  # Its malformed lines went with rows that nobody got.
            piece = dataclasses.replace(piece, malformed=chunk.malformed)
        self._skipped = False
        self.cursor.rows, self._taken = self.cursor.rows + len(piece), self._taken + len(piece)
        if self._taken == len(chunk):
            self._chunk = None
        return piece

    def peek(self, status: Status, columns: Columns) -> Chunk | None:
        """The next row, as `take` will give it."""
        chunk = self._load(status, columns)
        return None if chunk is None else _slice(chunk, self._taken, 1)

    def earlier_rows(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """The rows before the cursor, whether they were taken or passed over."""
        cursor = self.cursor
        moved = cursor.offset or cursor.rows or cursor.passed
        if not cursor.seen or not moved or self._is_replaced():
            return
        again = GrowingFile(self.path, self._root, FileCursor(), self._reading, self._optional)
        reader, left = self._open(cursor.seen), cursor.rows
        if isinstance(reader, LineReader) and reader.start is not None:
            whole = cursor.seen._replace(size=max(cursor.offset, cursor.passed))
            for chunk, _ in again._remaining(whole, columns) if whole.size > reader.start else ():
                yield chunk
        elif cursor.seen.size == cursor.passed:
            left = sys.maxsize
        for chunk, _ in again._remaining(cursor.seen, columns) if left else ():
            yield chunk.head(left)
            if (left := left - len(chunk)) <= 0:
                return

    def take_over(self, other: "GrowingFile") -> None:
        """Continue from where another reader of the same file has got to."""
        self.close()
        vars(self).update(vars(other))
        self._skipped = True

    def close(self) -> None:
        if self._chunks:
            self._chunks.close()
        self._chunks = self._chunk = None

    def _load(self, status: Status, columns: Columns) -> Chunk | None:
        if self._chunks is None:
            self._chunks = self._remaining(status, columns)
        while self._chunk is None:
            try:
                self._chunk, self._taken = next(self._chunks)
            except (StopIteration, UnfinishedError) as end:
                self._chunks = None
                self.cursor.settled, self.cursor.held_back = True, bool(end.args)
                if self.cursor.held_back:
                    raise
                return None
            except OSError:
                self._chunks = None
                raise
        return self._chunk

    def _is_replaced(self) -> bool:
        cursor = self.cursor
        return bool(cursor.head) and _hash(_read(self.path, 0, cursor.head_bytes)) != cursor.head

    def _remaining(self, status: Status, columns: Columns) -> Generator[tuple[Chunk, int]]:
        """Each chunk that has rows still to take, and how many of its rows were taken before."""
        cursor, head = self.cursor, _read(self.path, 0, min(status.size, _HEAD_BYTES))
        if cursor.head and _hash(head[: cursor.head_bytes]) != cursor.head:
            vars(cursor).update(vars(FileCursor()))
            self._reader = None
        cursor.seen, cursor.settled = status, False
        cursor.head, cursor.head_bytes = _hash(head), len(head)
        if self._reader and not self._reader.decimal and cursor.line <= JUDGED_RECORDS:
            self._reader = None  # The new lines may tell the decimal mark.
        reader = self._reader or self._open(status)
        if not isinstance(columns, Sequence):
            with contextlib.suppress(InvalidValueError):  # It may be half-written.
                reader.find_all_columns()
        outer = partitions_of(self._root)
        below = (name for name in Place(self.path, self._root).partitions if name not in outer)
        offered = list(dict.fromkeys([*reader.columns, *below]))
        names, own = picked(columns, offered), set(offered)
        lacking = [name for name in names if name not in own and not reader.spellings(name)]
        if isinstance(reader, JsonFile):
            reader.lists_keys = True
        if reader.omits_missing:  # A key that no row has yet is only a missing value.
            reader.columns = reader.columns + lacking
        else:
            reader.constants = {**reader.constants} | {
                n: "" for n in lacking if n in self._optional
            }
        reader.resolve(names)
        if isinstance(reader, LineReader) and reader.start is not None:
            chunks = self._new_lines(reader, status.size, names)
        else:
            chunks = self._new_rows(reader, names) if status.size != cursor.passed else iter(())
        for chunk, taken in chunks:
            chunk = dataclasses.replace(chunk, declared=reader.declared, found=reader.found)
            yield dataclasses.replace(chunk, offered=chunk.offered or offered), taken

    def _open(self, status: Status) -> Reader:
        end = _read(self.path, status.size - 1, 1)  # Before the reader looks: the file only grows.
        lines = _read(self.path, 0, min(status.size, BLOCK_BYTES)).count(b"\n")
        try:
            reader = open_file(self.path, self._reading)
        except InvalidValueError as error:
            raise UnfinishedError(f"{self.path} cannot be read yet ({error})") from None
        if not isinstance(reader, LineReader):
            return reader
        if reader.start is None and not reader.stream.compression:
            raise InvalidValueError(
                f"{self.path} is not UTF-8, so --follow cannot tell its whole lines; convert or "
                "compress it"
            )
        needed = 1 if end == b"\n" or isinstance(reader, JsonFile) else _LINES_TO_JUDGE
        if reader.start is not None and lines < needed and status.size < BLOCK_BYTES:
            raise UnfinishedError(f"{self.path} does not end in a line break")
        return reader

    def _new_lines(
        self, reader: LineReader, size: int, columns: Sequence[str]
    ) -> Iterator[tuple[Chunk, int]]:
        cursor = self.cursor
        if size < cursor.offset + cursor.block:
            raise UnfinishedError(f"{self.path} is shorter than what has been read of it")
        offset, line = cursor.offset or reader.start or 0, cursor.line or reader.first_line
        first = offset
        while offset < size:
            end = cursor.passed if offset < cursor.passed else size
            data, lines = self._whole_records(reader, offset, cursor.block or end - offset)
            if offset != first and self._is_replaced():  # Emptied in place, as by logrotate.
                return
            if not data and offset >= cursor.passed:
                raise UnfinishedError(
                    f"{self.path}, line {line} has no end yet, or has an open quote"
                )
            if offset >= cursor.passed:
                self._reader, begun = reader, bool(cursor.block)
                cursor.offset, cursor.line, cursor.block = offset, line, len(data)
                chunk = reader.parse(data, columns, line)
                if not begun or cursor.rows < len(chunk):
                    yield chunk, cursor.rows
            offset, line = offset + len(data), line + lines
            cursor.offset, cursor.line, cursor.block, cursor.rows = offset, line, 0, 0
            cursor.passed = cursor.passed if data else 0

    def _whole_records(self, reader: LineReader, start: int, within: int) -> tuple[bytes, int]:
        """Read about a block of whole records, and count their lines."""
        for most in (self.cursor.block or BLOCK_BYTES, MAX_ROW_BYTES):
            data = _read(self.path, start, min(most, within))
            size, lines = reader.cut(data)
            if size or (len(data) == within < MAX_ROW_BYTES and not self.cursor.block):
                return data[:size], lines
        # A record that never ends has a stray quote. Its first line is then a bad row.
        return data[: data.find(b"\n") + 1], 1

    def _new_rows(self, reader: Reader, columns: Sequence[str]) -> Iterator[tuple[Chunk, int]]:
        first, digest = 0, self.cursor.digest
        self.cursor.rows = max(self.cursor.rows, digest.rows if digest else 0)  # Passed over, too.
        try:
            for chunk in reader.chunks(columns):
                if first + max(len(chunk), 1) > self.cursor.rows:
                    yield chunk, self.cursor.rows - first
                first += len(chunk)
        except InvalidValueError as error:
            raise UnfinishedError(f"{self.path} cannot be read to its end yet ({error})") from None


def _slice(chunk: Chunk, start: int, rows: int) -> Chunk:
    """Its malformed lines all go with the first slice."""
    lists = {name: found[found >= start] - start for name, found in chunk.lists.items()}
    rest = dataclasses.replace(
        chunk,
        cells=chunk.cells.slice(start),
        locate=lambda row: chunk.locate(start + row),
        lists=lists,
    )
    if start:
        rest = dataclasses.replace(rest, malformed=BadRows(), malformed_at=())
    return rest.head(rows)


def _read(path: str, start: int, size: int) -> bytes:
    with opened_data(path) as file:
        file.seek(start)
        return file.read(size)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
