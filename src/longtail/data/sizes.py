"""How many rows of Parquet or Arrow to decode at a time. A long text may be stored just once."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from longtail.data.cells import is_list, is_text

CHUNK_ROWS = 8192

_CHUNK_BYTES = 32 << 20
_SHORT_BYTES = 64  # The least at which writers cut a column's bounds short, or leave them out.
_USUAL_COMPRESSION = 8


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
    """Small batches as chunks of the usual size, where their cells turn out to be short."""
    parts: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        parts, rows, size = [*parts, batch], rows + batch.num_rows, size + batch.nbytes
        if rows >= CHUNK_ROWS or size >= _CHUNK_BYTES // 2:
            yield from pa.Table.from_batches(parts).combine_chunks().to_batches()
            parts, rows, size = [], 0, 0
    yield from pa.Table.from_batches(parts).combine_chunks().to_batches() if parts else ()


def _rows_within(row_bytes: int) -> int:
    return min(max(_CHUNK_BYTES // max(row_bytes, 1), 1), CHUNK_ROWS)


def _may_hide_long_text(column: pq.ColumnChunkMetaData) -> bool:
    """Looking into every dictionary would slow the reading of ordinary files by a third."""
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
    """Of the dictionaries of text within it."""
    kind = cells.type
    if pa.types.is_struct(kind):
        return sum(map(_longest_entry, cells.flatten()))
    if is_list(kind) or pa.types.is_map(kind):
        return _longest_entry(cells.values)
    if pa.types.is_dictionary(kind) and is_text(kind.value_type):
        return pc.max(pc.binary_length(cells.dictionary)).as_py() or 0
    return 0
