"""Shuffles in bounded memory, a window of rows at a time, from a stream or from a cache on disk."""

import functools
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from longtail._core import features as core
from longtail.data.batch import Batch, Ints
from longtail.data.packing import Bytes, Packed, Rooms, Shape, unpack
from longtail.errors import StorageError
from longtail.files import reporting

WINDOW_KEYS = 16 << 20  # With long lists, a window has fewer rows than it is allowed.
_BLOCK_ROWS = 256


class Window(NamedTuple):
    """The `number`th run of packed rows. `first` rows of the epoch come before it.

    Its data is overwritten when the window after the next is made.
    """

    number: int
    first: int
    rows: int
    data: Bytes
    shape: Shape

    def batch(self) -> Batch:
        """Unpacks all its rows, in order."""
        return unpack(self.data, core.find_rows(self.data, self.rows), self.shape)


def consecutive_windows(pieces: Iterable[Packed], size: int) -> Generator[Window]:
    """Groups rows into windows of `size`, in the order in which they come."""
    rooms = Rooms()
    number = first = rows = keys = used = 0
    for piece in pieces:
        shape, start = piece.shape, 0
        while start < piece.rows:
            stop = min(start + size - rows, piece.rows)
            part = piece.slice(start, stop)
            rows, keys = rows + stop - start, keys + piece.keys * (stop - start) // piece.rows
            expected = len(part) * min(size // rows, WINDOW_KEYS // max(keys, 1))
            room = rooms.room_for(max(used + len(part), 0 if used else expected), used)
            room[used : used + len(part)] = part
            start, used = stop, used + len(part)
            if rows == size or keys >= WINDOW_KEYS:
                yield Window(number, first, rows, rooms.turn(), shape)
                number, first, rows, keys, used = number + 1, first + rows, 0, 0, 0
    if rows:
        yield Window(number, first, rows, rooms.turn(), shape)


def first_row_needed(batch_size: int, skip: int) -> int:
    """Returns the first row that `drawn` reads. It needs no window that ends before that."""
    return max(skip - 1, 0) * batch_size  # The last batch may share rows with the one before it.


def drawn(
    windows: Iterable[Window], batch_size: int, seed: Sequence[int] | None, skip: int = 0
) -> Iterator[Batch]:
    """Cuts windows into batches of `batch_size` rows, shuffled if there is a seed.

    A short last batch is evened out with the one before, so that no step rests on a handful of
    rows. The first `skip` batches are left out, and the rest are as they would have been.
    """
    batches = _cut(windows, batch_size, seed, first_row_needed(batch_size, skip))
    return itertools.islice(_evened(batches, batch_size), min(skip, 1), None)


def _cut(
    windows: Iterable[Window], size: int, seed: Sequence[int] | None, start: int
) -> Iterator[Batch]:
    parts: list[Batch] = []
    for window in windows:
        at = max(start - window.first, 0)
        if at < window.rows:
            starts = core.find_rows(window.data, window.rows)
            if seed is not None:
                np.random.default_rng([*seed, window.number]).shuffle(starts)
        while at < window.rows:
            wanted = size - sum(map(len, parts))
            parts.append(unpack(window.data, starts[at : at + wanted], window.shape))
            at += wanted
            if at <= window.rows:
                yield Batch.concatenate(parts)
                parts = []
    if parts:
        yield Batch.concatenate(parts)


def _evened(batches: Iterator[Batch], size: int) -> Iterator[Batch]:
    previous = next(batches, None)
    for batch in batches:
        assert previous is not None
        if len(batch) < min(max(size / 2, 2), size):
            both = Batch.concatenate([previous, batch])
            yield from both.split((len(both) + 1) // 2) if len(both) >= 4 else [both]
            return
        yield previous
        previous = batch
    if previous is not None:
        yield previous


def cache_folder() -> str:
    """Returns the folder for caches: TMPDIR, or else /var/tmp, since /tmp is often memory."""
    on_disk = not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK)
    return "/var/tmp" if on_disk else tempfile.gettempdir()


def has_room_for(size: float) -> bool:
    """Whether a cache of `size` bytes would leave half of the free space."""
    return 2 * size < shutil.disk_usage(cache_folder()).free


class RowCache:
    """Packed rows in a temporary file, in blocks. It has no name, so it goes with the process.

    Args:
        window_rows: the most rows that are in memory together.
    """

    def __init__(self, window_rows: int) -> None:
        self.rows, self._window_rows = 0, window_rows
        self._block_rows = min(max(window_rows // _BLOCK_ROWS, 1), _BLOCK_ROWS)
        self._shape: Shape | None = None
        self._file: IO[bytes] | None = None
        self._starts: list[Ints] = []
        self._size = self._keys = 0

    def add(self, piece: Packed) -> None:
        """Append rows, before any are read."""
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="longtail-", dir=cache_folder())  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            firsts = piece.starts[-self.rows % self._block_rows : -1 : self._block_rows]
            self._starts.append(self._size + firsts)
            self._size += self._file.write(piece.slice(0, piece.rows).data)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"cannot keep the parsed rows in {cache_folder()}: {error}; point TMPDIR at a "
                "larger disk, or set data.cache to false"
            ) from error
        self.rows, self._shape = self.rows + piece.rows, piece.shape
        self._keys += piece.keys

    def sample(self, seed: int) -> list[Batch]:
        """Reads one window: all the rows, or if they are more, an even sample of them."""
        return [window.batch() for window in itertools.islice(self.windows([seed]), 1)]

    @functools.cached_property
    def _bounds(self) -> Ints:
        return np.concatenate([*self._starts, [self._size]])

    @property
    def _window_blocks(self) -> int:
        rows = min(self._window_rows, WINDOW_KEYS * self.rows // max(self._keys, 1))
        return max(rows // self._block_rows, 1)

    def windows(self, seed: Sequence[int] | None, start: int = 0) -> Generator[Window]:
        """Yields every row once, in windows, but for those that end before row `start`.

        With a seed, each window has one random block from each stretch of the file, so it is a
        fair sample even of a file that is sorted by label. Without one, the rows are in order.
        """
        first, rooms = 0, Rooms()
        for number, blocks in enumerate(self._plan(seed)):
            rows = int(np.minimum(self.rows - blocks * self._block_rows, self._block_rows).sum())
            if first + rows > start:
                assert self._shape
                yield Window(number, first, rows, self._read(blocks, rooms), self._shape)
            first += rows

    def _plan(self, seed: Sequence[int] | None) -> Iterable[Ints]:
        blocks = len(self._bounds) - 1
        count = -(-blocks // self._window_blocks)
        if seed is None or count <= 1:
            return np.array_split(np.arange(blocks), count) if blocks else []
        stretches = np.arange(-(-blocks // count) * count).reshape(-1, count)
        np.random.default_rng([*seed, blocks]).permuted(stretches, axis=1, out=stretches)
        return (column[column < blocks] for column in stretches.T)

    def _read(self, blocks: Ints, rooms: Rooms) -> Bytes:
        starts, sizes = self._bounds[blocks], self._bounds[blocks + 1] - self._bounds[blocks]
        data, at = rooms.room_for(int(sizes.sum())), 0
        assert self._file
        with reporting("read the parsed rows in", cache_folder()):
            for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
                if os.preadv(self._file.fileno(), [data.data[at : at + size]], start) != size:
                    raise OSError("the file is shorter than was written")
                at += size
        return rooms.turn()
