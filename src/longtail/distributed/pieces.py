"""Data cut where it can be read apart: between files, and between Parquet's row groups."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from longtail.data.formats.columnar import ParquetFile
from longtail.data.formats.places import Place, opened_data
from longtail.data.prefetch import in_parallel
from longtail.data.source import Reader, Source, open_file


class Piece(NamedTuple):
    """A whole file, or a run of the row groups of a Parquet file."""

    path: str
    row_groups: range | None = None

    def opened(self) -> str | Reader:
        """As a `Source` takes it."""
        if self.row_groups is None:
            return self.path
        reader = ParquetFile(self.path, self.row_groups)
        reader.constants = Place(self.path, self.path).partitions
        return reader


Lot = tuple[Piece, ...]


def lots(source: Source, min_rows: int) -> list[Lot]:
    """Consecutive pieces, each lot with about `min_rows` or more unless there are not so many."""
    found: list[list[Piece]] = []
    held = min_rows
    for piece, rows in _pieces(source):
        if held >= min_rows:
            found.append([])
            held = 0
        found[-1].append(piece)
        held += rows
    if held < min_rows / 2 and len(found) > 1:
        found[-2:] = [found[-2] + found[-1]]
    return list(map(_joined, found))


def _pieces(source: Source) -> Iterator[tuple[Piece, int]]:
    """Each with its rows. Outside Parquet those are guessed from the size of the largest file."""
    shapes = list(in_parallel(functools.partial(_shape, path) for path in source.files))
    files = list(zip(source.files, shapes, strict=True))
    size, path = max(((n, path) for path, n in files if isinstance(n, int)), default=(0, ""))
    rows_per_byte = open_file(path, source.reading).estimate_rows() / size if size else 0
    for path, shape in files:
        if isinstance(shape, int):
            yield Piece(path), max(round(shape * rows_per_byte), 1)
        else:
            yield from ((Piece(path, range(n, n + 1)), rows) for n, rows in enumerate(shape))


def _shape(path: str) -> int | list[int]:
    """The rows of each row group, or else the file's bytes."""
    with opened_data(path) as file:
        if file.read(4) != b"PAR1":
            return file.seek(0, 2)
    return ParquetFile(path).group_rows


def _joined(pieces: list[Piece]) -> Lot:
    """With neighbouring row groups as one piece, so that their file is opened once."""
    joined = pieces[:1]
    for path, groups in pieces[1:]:
        last_path, last = joined[-1]
        if path == last_path and groups and last and last.stop == groups.start:
            joined[-1] = Piece(path, range(last.start, groups.stop))
        else:
            joined.append(Piece(path, groups))
    return tuple(joined)
