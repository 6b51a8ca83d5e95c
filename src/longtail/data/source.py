"""Several input files read as one stream of rows."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Protocol

from longtail.data.chunk import Chunk
from longtail.data.parquet import ParquetFile
from longtail.data.settings import suggest
from longtail.data.text import TextFile
from longtail.errors import InvalidValueError

Format = Literal["auto", "criteo"]

_SAMPLED_FILES = 16
_SAMPLE_BYTES = 256 << 20


class Reader(Protocol):
    """What a file format provides."""

    path: Path
    columns: list[str]

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]: ...
    def estimate_rows(self) -> int: ...


class Source:
    """Files that can be streamed any number of times. They may differ in format and order."""

    def __init__(self, paths: Sequence[str | Path], format: Format = "auto") -> None:
        if not paths:
            raise InvalidValueError("no data was given; name at least one file")
        self.format = format
        self._readers = [_open(Path(path), format) for path in paths]

    def __str__(self) -> str:
        others = len(self._readers) - 1
        return str(self._readers[0].path) + (f" (and {others} more)" if others else "")

    @property
    def columns(self) -> list[str]:
        """Every column of any file, in the order first met."""
        return list(dict.fromkeys(name for reader in self._readers for name in reader.columns))

    def require(self, columns: Sequence[str]) -> None:
        """Raise unless every file has each of the columns exactly once."""
        for reader in self._readers:
            counts = collections.Counter(reader.columns)
            for name in columns:
                if counts[name] == 0:
                    hint = suggest(name, [each for each in counts if each not in columns] or counts)
                    raise InvalidValueError(f"{reader.path} has no column {name!r}; {hint}")
                if counts[name] > 1:
                    raise InvalidValueError(
                        f"{reader.path} has {counts[name]} columns named {name!r}; rename them"
                    )

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Stream the named columns of all files, in order."""
        self.require(columns)
        unique = list(dict.fromkeys(columns))
        return (chunk for reader in self._readers for chunk in reader.chunks(unique))

    def sample(self, columns: Sequence[str], rows: int = 100_000) -> list[Chunk]:
        """About `rows` rows, from the start of files spread over the whole list."""
        self.require(columns)
        readers = self._readers[:: -(-len(self._readers) // _SAMPLED_FILES)]
        share = max(rows // len(readers), 1), _SAMPLE_BYTES // len(readers)
        unique = list(dict.fromkeys(columns))
        return [chunk for reader in readers for chunk in _head(reader.chunks(unique), *share)]

    def estimate_rows(self) -> int:
        """Roughly how many rows there are. The same files always give the same number."""
        return sum(reader.estimate_rows() for reader in self._readers)


def _open(path: Path, format: Format) -> Reader:
    """Choose the reader by the file's first bytes, not by its name."""
    if not path.exists():
        raise InvalidValueError(f"{path} does not exist; check the path")
    if not path.is_file():
        raise InvalidValueError(f"{path} is a folder or a pipe; name the data files themselves")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return ParquetFile(path)
    return TextFile(path, gzipped=magic.startswith(b"\x1f\x8b"), criteo=format == "criteo")


def _head(chunks: Iterator[Chunk], rows: int, size: int) -> Iterator[Chunk]:
    for chunk in chunks:
        yield Chunk(chunk.cells.slice(0, rows), chunk.locate)
        rows, size = rows - len(chunk), size - chunk.cells.nbytes
        if rows <= 0 or size <= 0:
            return
