"""Parquet files, read a few pages at a time whatever the size of their row groups."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from longtail.data.chunk import Chunk
from longtail.errors import InvalidValueError

_CHUNK_ROWS = 16_384


class ParquetFile:
    """A Parquet file. Its columns keep their own types."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self.columns: list[str] = file.schema_arrow.names
            self._rows: int = file.metadata.num_rows

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Stream the named columns."""
        start = 0
        with self._open() as file:
            for cells in file.iter_batches(_CHUNK_ROWS, columns=columns, use_threads=False):
                yield Chunk(cells, partial(self._locate, start))
                start += cells.num_rows

    def estimate_rows(self) -> int:
        """The exact number of rows."""
        return self._rows

    def _locate(self, start: int, row: int) -> str:
        return f"{self.path}, row {start + row + 1}"

    @contextlib.contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(
                self.path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InvalidValueError(
                f"{self.path} is a damaged Parquet file ({error}); copy or write it again"
            ) from None
