"""Files, folders, URLs and frames, read as one stream of rows."""

import codecs
import dataclasses
import functools
import itertools
import math
import operator
import os
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from longtail.data.chunk import Chunk, DecimalMark
from longtail.data.formats.columnar import ArrowFile, Frame, ParquetFile
from longtail.data.formats.decode import ByteStream, TextStream
from longtail.data.formats.delimited import TextFile
from longtail.data.formats.foreign import refuse_vowpal_wabbit
from longtail.data.formats.jsonl import JsonFile, is_json
from longtail.data.formats.lakes import Lakes
from longtail.data.formats.lines import MAX_ROW_BYTES, LineReader, Span
from longtail.data.formats.options import Format, Reading
from longtail.data.formats.places import Place, expand, opened_data, partitions_of
from longtail.data.formats.reader import Declared, Job, Part, Reader, folded, merged_kinds
from longtail.data.formats.sparse import SparseFile, sparse_format
from longtail.data.sharing import shared
from longtail.errors import InvalidValueError
from longtail.files import PathLike
from longtail.table.ranks import ALONE, Ranks

__all__ = ["Data", "Format", "Reader", "Source", "open_file"]

T = TypeVar("T")
Data: TypeAlias = Any
"""A path, folder, glob or URL; an Arrow table or a data frame; or a list of these."""

_CHECKED_FILES = 64  # Of more files than this, the rest are first opened when their turn comes.
_HEAD_BYTES = 128 << 10
_MOST_BYTES_A_ROUND = 2 << 30  # Every rank keeps all ranks' turns on disk until they are over.


def open_file(path: PathLike, reading: Reading) -> Reader:
    """Choose the reader by the file's first bytes, not by its name."""
    name = os.fspath(path)
    with opened_data(name) as file:
        magic = file.read(64)
    reader: Reader
    if magic.startswith(b"PAR1"):
        reader = ParquetFile(name)
    elif magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        reader = ArrowFile(name, stream=magic[0] == 0xFF)
    else:
        records = _open_tfrecord(name, magic)
        reader = records or _open_text(TextStream(name, magic, reading.encoding), reading)
    reader.constants = Place(name, name).partitions
    return _with_decimal(reader, reading)


def _with_decimal(reader: Reader, reading: Reading) -> Reader:
    """Gives a typed reader the config's decimal mark."""
    # Such inputs have numbers as text too, but no head to tell their mark from.
    if not isinstance(reader, LineReader):
        reader.decimal = reading.mark
    return reader


def _open_tfrecord(path: str, magic: bytes) -> Reader | None:
    # It starts with a length, whose high bytes are zeros. The low ones may look like compression.
    for stream in (ByteStream(path, b""), ByteStream(path, magic)):
        head = stream.read(len(magic)) if stream.compression else magic
        if head[4:8] == bytes(4):
            from longtail.data.formats import tfrecord  # Late, since protobuf is slow to import.

            if tfrecord.is_tfrecord(head):
                return tfrecord.TFRecordFile(stream)
    return None


def _open_text(stream: TextStream, reading: Reading) -> Reader:
    head = stream.read(size := _HEAD_BYTES)
    if len(head) == size and head.count(b"\n") + head.count(b"\r") < 8:
        head = stream.read(size := MAX_ROW_BYTES)
    if len(head) == size:
        head = head[: max(head.rfind(b"\n"), head.rfind(b"\r", 0, -1)) + 1 or None]
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    head = head[start:]
    if not head.strip():
        raise InvalidValueError(f"{stream.path} is empty; it needs a header line and rows")
    if is_json(head):
        return JsonFile(stream, head, start, reading)
    if b"\0" in head.lstrip().partition(b"\n")[0][:1024]:
        raise InvalidValueError(
            f"{stream.path} is not CSV, TSV, JSON Lines, libsvm, libffm, Parquet, Arrow or "
            "TFRecord; convert it to one, or set data.encoding if it is UTF-16 without a byte "
            "order mark"
        )
    if not (reading.separator or reading.header or reading.default_header):
        if format := sparse_format(head):
            return SparseFile(stream, head, start, format)
        refuse_vowpal_wabbit(stream.path, head, compressed=bool(stream.compression))
    return TextFile(stream, head, start, reading)


class Source:
    """Inputs that can be streamed any number of times. They may differ in format and in order.

    Attributes:
        files: the paths and URLs, with folders and patterns expanded.
        names: of all the inputs, frames included.
        ranks: which all have these files, and divide the parsing of a sample or a survey.
    """

    ranks: Ranks = ALONE

    def __init__(
        self, data: Data, reading: Reading | Format = "auto", *, skip_bad_rows: bool = False
    ) -> None:
        self.reading = Reading(format=reading) if isinstance(reading, str) else reading
        self.format, self.skip_bad_rows = self.reading.format, skip_bad_rows
        self._inputs: list[Place | Reader] = []
        lakes = Lakes()
        for each in data if isinstance(data, list | tuple) else [data]:
            if isinstance(each, str | os.PathLike):
                self._inputs += expand(each, lakes)
            elif isinstance(each, Place | Reader):
                self._inputs.append(each)
            else:
                self._inputs.append(frame := Frame(each))
                frame.name += f" at position {len(self._inputs)}" * (len(self._inputs) > 1)
        if not self._inputs:
            raise InvalidValueError("no data was given; name at least one file")
        self.names = [one.path if isinstance(one, Place) else one.name for one in self._inputs]
        self._places = [each for each in self._inputs if isinstance(each, Place)]
        self.files = [place.path for place in self._places]
        self._opened = {each: self._open(each) for each in _spread(self._inputs, _CHECKED_FILES)}
        self._spans: dict[Place | Reader, list[Span]] | None = None

    def __str__(self) -> str:
        others = len(self._inputs) - 1
        return self._opened[self._inputs[0]].name + (f" (and {others} more)" if others else "")

    @functools.cached_property
    def columns(self) -> list[str]:
        """Every column of any input, in the order and the spelling first met."""
        names: list[str] = []
        for group in [*(reader.columns for reader in self._opened.values()), self._partitions]:
            earlier = set(map(folded, names))
            names += [name for name in dict.fromkeys(group) if folded(name) not in earlier]
        return names

    def find(self, name: str) -> str | None:
        """Returns a name as `columns` spells it, or None if there is no such column."""
        return name if name in self.columns else self._spellings.get(folded(name))

    def declared(self, column: str) -> Declared | None:
        """The kind of a column, where the inputs' formats tell it."""
        return self._declared.get(column)

    @property
    def found(self) -> Mapping[str, object]:
        """The settings of `Reading` with which later files are read as these are."""
        return next((each.found for each in self._opened.values() if each.found), {})

    @property
    def decimal(self) -> DecimalMark | None:
        """The decimal mark of the first input that has one."""
        return next(filter(None, (each.decimal for each in self._opened.values())), None)

    def without(self, numbers: Collection[int], reading: Reading | None = None) -> "Source":
        """Makes a source without the inputs with these numbers, perhaps read another way."""
        kept = [each for number, each in enumerate(self._inputs) if number not in numbers]
        other = Source(kept, reading or self.reading, skip_bad_rows=self.skip_bad_rows)
        other._partitions, other.ranks = self._partitions, self.ranks
        if not numbers:
            other._estimate = self._estimate
        return other

    def find_all_columns(self, part: Part | None = None) -> None:
        """Open every input, and look for keys all through JSON, or through a part of each block."""
        self._opened = {each: self._opened.get(each) or self._open(each) for each in self._inputs}
        for reader in self._opened.values():
            reader.find_all_columns(part)
        for name in ("columns", "_spellings", "_declared"):
            vars(self).pop(name, None)

    def require(self, columns: Sequence[str]) -> None:
        """Raise unless the inputs have each of the columns exactly once."""
        may_hide = any(reader.omits_missing for reader in self._opened.values())
        if may_hide and not all(map(self.find, columns)):
            self.find_all_columns()
        for each in self._opened:
            self._reader(each, columns).resolve(columns)

    def find_blocks(self) -> None:
        """Has the ranks find where the blocks of plain text lie, so that each reads only its own.

        All ranks must call it together. For one alone it does nothing.
        """
        if self.ranks.size == 1 or self._spans is not None:
            return

        def texts() -> Iterator[tuple[Place, LineReader, list[int]]]:
            for place in self._places:
                if isinstance(reader := self._reader(place, ()), LineReader):
                    yield place, reader, reader.limits()

        found = self.ranks.run_on_all(lambda: list(texts()))
        turns = (
            [functools.partial(reader.guess_span, limit)]
            for _, reader, limits in found
            for limit in limits[:-1]
        )
        guesses = iter(list(shared(turns, operator.call, self.ranks)))
        self._spans = {
            place: reader.checked_spans(limits, itertools.islice(guesses, len(limits) - 1))
            for place, reader, limits in found
            if limits
        }

    def turns(self, columns: Sequence[str], part: Part | None = None) -> Generator[Iterable[Job]]:
        """Yields the jobs in order, in runs that are each for one rank.

        A compressed file, or some of Parquet's row groups, is one run, and only the rank that draws
        its jobs reads it. If that would leave other ranks idle, all read it and divide its jobs.
        """

        def numbered(job: Job, origin: int) -> Chunk:
            return dataclasses.replace(job(), origin=origin)

        def jobs_of(piece: Reader, origin: int, own: Part | None) -> Generator[Job]:
            for job in piece.jobs(columns, own):
                yield functools.partial(numbered, job, origin)

        self.require(columns)
        ranks = self.ranks.size
        most = min(2 * self.estimate_bytes(), _MOST_BYTES_A_ROUND) / ranks if ranks > 1 else 0
        for number, each in enumerate(self._inputs):
            reader = self._reader(each, columns)
            size = math.inf
            if most and isinstance(each, Place) and each not in (self._spans or ()):
                size = _size_of(each)
            for piece, share in reader.pieces():
                jobs = jobs_of(piece, number, part and part.spawn())
                if size * share < most:
                    yield jobs
                else:
                    yield from ([job] for job in jobs)

    def jobs(self, columns: Sequence[str]) -> Generator[Job]:
        """Yields calls that each make a chunk of the named columns."""
        for turn in self.turns(columns):
            yield from turn

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Stream the named columns. A malformed line is an error, unless bad rows are skipped."""
        self.require(columns)
        return (self._checked(job()) for job in self.jobs(columns))

    def estimate_bytes(self) -> float:
        """Roughly how large the files are, as they are stored."""
        sizes = [*map(_size_of, _spread(self._places, _CHECKED_FILES))] if self._places else []
        return sum(sizes) * len(self._places) / max(len(sizes), 1)

    def estimate_rows(self) -> int:
        """Roughly how many rows there are. The same files always give the same number."""
        return self._estimate

    @functools.cached_property
    def _declared(self) -> dict[str, Declared]:
        return merged_kinds(reader.declared for reader in self._opened.values())

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        return {folded(name): name for name in reversed(self.columns)}

    @functools.cached_property
    def _estimate(self) -> int:
        rows = sum(reader.estimate_rows() for reader in self._opened.values())
        return round(rows * len(self._inputs) / len(self._opened))

    @functools.cached_property
    def _partitions(self) -> list[str]:
        """The partition keys, less those that only happen to be in every path that was named."""
        values: dict[str, set[str | None]] = {}
        for place in self._places:
            outer = partitions_of(place.root)
            for key, value in place.partitions.items():
                values.setdefault(key, set()).update([value] if key in outer else [value, None])
        return [key for key, found in values.items() if len(found) > 1]

    def _reader(self, each: Place | Reader, columns: Sequence[str]) -> Reader:
        """Returns an input's reader. As in JSON, a key that only others have may be missing."""
        reader = self._opened.get(each) or self._open(each)
        if reader.omits_missing:
            reader.columns += [n for n in columns if self.find(n) and not reader.spellings(n)]
        if self._spans and isinstance(reader, LineReader):
            reader.spans = self._spans.get(each, ())
        return reader

    def _open(self, each: Place | Reader) -> Reader:
        if isinstance(each, Place):
            return open_file(each.path, self.reading)
        return _with_decimal(each, self.reading)

    def _checked(self, chunk: Chunk) -> Chunk:
        if not self.skip_bad_rows:
            chunk.malformed.refuse()
        return chunk


def _size_of(place: Place) -> int:
    with opened_data(place.path) as file:
        return file.seek(0, 2)


def _spread(items: list[T], most: int) -> list[T]:
    return items[:: -(-len(items) // most)]
