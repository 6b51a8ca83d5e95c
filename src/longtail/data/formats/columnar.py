"""Inputs whose columns have types: Parquet, Arrow IPC, Arrow tables and data frames."""

import abc
import contextlib
import copy
import functools
import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from longtail.data.cells import is_list, is_text, plain
from longtail.data.chunk import Chunk
from longtail.data.formats.places import opened_data
from longtail.data.formats.reader import Job, Reader
from longtail.errors import InvalidTypeError, InvalidValueError, LongtailError

CHUNK_ROWS = 8192

_CHUNK_BYTES = 32 << 20
_SHORT_BYTES = 64  # The least at which writers cut a column's bounds short, or leave them out.
_USUAL_COMPRESSION = 8
_PROBED_ROWS = 1024
_FEWEST_ROWS_A_PIECE = 8 * CHUNK_ROWS


def rows_of_batch(batch: pa.RecordBatch) -> int:
    """How many of its rows make a chunk, once their dictionaries are spelt out."""
    return _rows_within(sum(map(_longest_entry, batch.columns)))


def rows_of_group(
    group: pq.RowGroupMetaData,
    roots: Sequence[str],
    read_start: Callable[[list[str]], Iterable[pa.Array]],
) -> int:
    """How many rows of a row group make a chunk.

    Args:
        read_start: reads the first rows of some columns, with their dictionaries.
    """
    wanted, every = set(roots), map(group.column, range(group.num_columns))
    columns = [c for c in every if wanted & {c.path_in_schema, c.path_in_schema.partition(".")[0]}]
    size = sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)
    if doubtful := [*filter(_may_hide_long_text, columns)]:
        longest = sum(map(_longest_entry, read_start([c.path_in_schema for c in doubtful])))
        size += longest * max(column.num_values for column in doubtful)
    return _rows_within(size // max(group.num_rows, 1))


def joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small batches into chunks of the usual size, where their cells turn out to be short."""
    parts: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        parts, rows, size = [*parts, batch], rows + batch.num_rows, size + batch.nbytes
        if rows >= CHUNK_ROWS or size >= _CHUNK_BYTES // 2:
            yield from pa.Table.from_batches(parts).combine_chunks().to_batches()
            parts, rows, size = [], 0, 0
    if parts:
        yield from pa.Table.from_batches(parts).combine_chunks().to_batches()


def _rows_within(row_bytes: int) -> int:
    return min(max(_CHUNK_BYTES // max(row_bytes, 1), 1), CHUNK_ROWS)


def _may_hide_long_text(column: pq.ColumnChunkMetaData) -> bool:
    """Whether a column's statistics suggest long entries in its dictionary.

    Looking into every dictionary would slow the reading of ordinary files by a third.
    """
    if column.physical_type != "BYTE_ARRAY" or not column.has_dictionary_page:
        return False
    bounds = column.statistics
    if not bounds or not bounds.has_min_max:
        return True
    long = max(len(bounds.min_raw), len(bounds.max_raw)) >= _SHORT_BYTES
    return bool(
        long or column.total_uncompressed_size > _USUAL_COMPRESSION * column.total_compressed_size
    )


def _longest_entry(cells: pa.Array) -> int:
    """Find the length of the longest entry in an array's dictionaries of text."""
    kind = cells.type
    if pa.types.is_struct(kind):
        return sum(map(_longest_entry, cells.flatten()))
    if is_list(kind) or pa.types.is_map(kind):
        return _longest_entry(cells.values)
    if pa.types.is_dictionary(kind) and is_text(kind.value_type):
        return pc.max(pc.binary_length(cells.dictionary)).as_py() or 0
    return 0


def flattened(name: str, cells: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Split nested cells into columns: "a.b" for a struct, "a" and "a.value" for a map."""
    kind = cells.type
    if pa.types.is_struct(kind):
        for field, values in zip(kind, cells.flatten(), strict=True):
            yield from flattened(f"{name}.{field.name}", values)
    elif pa.types.is_map(kind):
        pairs = pa.struct([("key", kind.key_type), ("value", kind.item_type)])
        (_, keys), *values = flattened(name, cells.cast(pa.list_(pairs)))
        yield from [(name, keys), *values]
    elif is_list(kind) and pa.types.is_struct(kind.value_type):
        lists = plain(cells)
        for path, items in flattened(name, lists.values):
            yield path, pa.LargeListArray.from_arrays(lists.offsets, items, mask=lists.is_null())
    else:
        yield name, cells


class Columnar(Reader):
    """An input that is read as Arrow's record batches."""

    _first_row = 0

    def _describe(self, schema: pa.Schema) -> None:
        leaves = [
            (leaf, field.name)
            for field in schema
            for leaf, _ in flattened(field.name, pa.nulls(0, field.type))
        ]
        self.columns, self._roots = [leaf for leaf, _ in leaves], dict(leaves)

    @abc.abstractmethod
    def _batches(self, roots: list[str]) -> Iterator[pa.RecordBatch]: ...

    def _jobs(self, own: list[str]) -> Generator[Job]:
        start = self._first_row
        for batch in self._batches(list(dict.fromkeys(self._roots[name] for name in own))):
            rows = rows_of_batch(batch)
            for first in range(0, batch.num_rows, rows):
                part = batch.slice(first, rows)
                yield functools.partial(self._chunk, part, own, start + first, rows < CHUNK_ROWS)
            start += batch.num_rows

    def _chunk(self, batch: pa.RecordBatch, own: list[str], start: int, long: bool) -> Chunk:
        if batch.schema.names != own or any(pa.types.is_map(kind) for kind in batch.schema.types):
            pairs = zip(batch.schema.names, batch.columns, strict=True)
            leaves = dict(leaf for pair in pairs for leaf in flattened(*pair))
            batch = pa.record_batch([leaves[name] for name in own], own)
        if long:  # So that the chunk's size is that of its cells.
            batch = pa.record_batch([*map(plain, batch.columns)], own)
        return Chunk(batch, lambda row: f"{self.name}, row {start + row + 1}", self.decimal)

    @contextlib.contextmanager
    def _file(self, format: str) -> Iterator[Any]:
        with opened_data(self.name) as file:
            try:
                yield file
            except (pa.ArrowException, OSError) as error:
                if getattr(error, "errno", None) or isinstance(error, LongtailError):
                    raise
                raise InvalidValueError(f"{self.name} {_fault(error, format)}") from None


def _fault(error: Exception, format: str) -> str:
    if isinstance(error, MemoryError | pa.ArrowCapacityError):
        return (
            f"has cells too large to hold in memory ({error}); shorten them, or --ignore their "
            "column"
        )
    if isinstance(error, NotImplementedError) or re.search("(?i)crypt|not (yet )?impl", str(error)):
        return (
            f"uses a part of {format} that cannot be read here ({error}); write it without that, "
            "or upgrade pyarrow"
        )
    return f"is a damaged {format} file ({error}); copy or write it again"


class ParquetFile(Columnar):
    """Read a few pages at a time, whatever the size of its row groups: all, or only `groups`.

    Attributes:
        group_rows: how many rows each of the file's row groups has.
    """

    _metadata: pq.FileMetaData | None = None  # A piece has it, and need not parse it again.

    def __init__(self, path: str, groups: range | None = None) -> None:
        self.name = path
        with self._open() as file:
            self._describe(file.schema_arrow)
            every = range(file.num_row_groups)
            self.group_rows: list[int] = [file.metadata.row_group(n).num_rows for n in every]
        self._groups = every if groups is None else groups
        self._first_row = sum(self.group_rows[: self._groups.start])

    def estimate_rows(self) -> int:
        return sum(self.group_rows[self._groups.start : self._groups.stop])

    def pieces(self) -> Iterator[tuple[Reader, float]]:
        with self._open() as file:
            metadata = file.metadata
        start, first_row, rows = self._groups.start, self._first_row, 0
        for group in self._groups:
            rows += self.group_rows[group]
            if rows >= _FEWEST_ROWS_A_PIECE or (rows and group == self._groups[-1]):
                piece = copy.copy(self)
                piece._metadata, piece._groups = metadata, range(start, group + 1)
                piece._first_row = first_row
                yield piece, rows / max(metadata.num_rows, rows)
                start, first_row, rows = group + 1, first_row + rows, 0

    def _batches(self, roots: list[str]) -> Iterator[pa.RecordBatch]:
        with self._open(metadata=self._metadata) as file:
            # Arrow cannot join nested dictionaries across row groups.
            apart = any(t.num_fields and "dictionary<" in str(t) for t in file.schema_arrow.types)
            for (rows, _), run in itertools.groupby(
                self._groups, lambda n: (self._chunk_rows(file.metadata, n, roots), apart and n)
            ):
                batches = file.iter_batches(rows, list(run), roots, use_threads=False)
                yield from batches if rows == CHUNK_ROWS else joined(batches)

    def _chunk_rows(self, metadata: pq.FileMetaData, group: int, roots: list[str]) -> int:
        def read_start(paths: list[str]) -> list[pa.Array]:
            with self._open(metadata=metadata, read_dictionary=paths) as file:
                batches = file.iter_batches(_PROBED_ROWS, [group], paths, use_threads=False)
                return next((batch.columns for batch in batches), [])

        return rows_of_group(metadata.row_group(group), roots, read_start)

    @contextlib.contextmanager
    def _open(self, **options: Any) -> Iterator[pq.ParquetFile]:
        with self._file("Parquet") as file:
            yield pq.ParquetFile(
                file,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # Nanoseconds wrap around after the year 2262.
                **options,
            )


class ArrowFile(Columnar):
    """Arrow IPC, as a file (Feather) or a stream."""

    def __init__(self, path: str, *, stream: bool) -> None:
        self.name, self._open = path, pa.ipc.open_stream if stream else pa.ipc.open_file
        with self._file("Arrow") as file:
            self._describe(self._open(file).schema)

    def estimate_rows(self) -> int:
        return sum(batch.num_rows for batch in self._batches([]))

    def _batches(self, roots: list[str]) -> Iterator[pa.RecordBatch]:
        with self._file("Arrow") as file:
            reader = batches = self._open(file)
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                batches = map(reader.get_batch, range(reader.num_record_batches))
            for batch in batches:
                wanted = batch.select(roots)
                wanted.validate(full=True)  # IPC has no checksums, and its offsets are trusted.
                yield wanted


class Frame(Columnar):
    """An Arrow table, a pandas or Polars frame, or a dict of columns."""

    def __init__(self, data: Any) -> None:
        self.name, self._table = "the data frame", _as_table(data)
        self._describe(self._table.schema)

    def estimate_rows(self) -> int:
        return int(self._table.num_rows)

    def _batches(self, roots: list[str]) -> Iterator[pa.RecordBatch]:
        yield from self._table.select(roots).to_batches()


def _as_table(data: Any) -> pa.Table:
    if isinstance(data, pa.Table):
        return data
    try:
        if isinstance(data, Mapping) or hasattr(data, "iloc"):
            names, columns = zip(*data.items(), strict=True)
            for name, column in data.items():
                if column is None or np.isscalar(column):  # Arrow would take text for its letters.
                    raise ValueError(
                        f"column {name!r} is one value; give each column a list, and turn a list "
                        "of rows into a table with pyarrow.Table.from_pylist"
                    )
            return pa.table([*map(_as_array, columns)], [*map(str, names)])
        if hasattr(data, "__arrow_c_stream__"):
            return pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InvalidValueError(f"the data frame cannot be read: {error}") from None
    raise InvalidTypeError(
        "data must be a path, a URL, an Arrow table or a pandas or Polars frame, not "
        f"{type(data).__name__}" + ("; collect it first" if hasattr(data, "collect") else "")
    )


def _as_array(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if getattr(column, "ndim", 1) == 2:
        return pa.FixedSizeListArray.from_arrays(pa.array(column.ravel()), column.shape[1])
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        # Numbers mixed with text, or past int64. As text they have the same keys and values.
        return pa.array([_as_text(value) for value in column], pa.large_string())


def _as_text(value: Any) -> str | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes):
        return value.decode()
    missing = value is None or type(value).__name__ in ("NAType", "NaTType")
    if missing or (isinstance(value, float) and value != value):
        return None
    return str(value)
