"""Seeded shuffling in bounded memory. Rows come in windows, and each window is shuffled whole.

The order depends on the seed and the rows alone: not on threads, formats or where a run resumed.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from longtail._core import features as core
from longtail.data.batch import Batch
from longtail.data.packing import Bytes, Packed, Rooms, Shape, unpack

WINDOW_KEYS = 16 << 20  # With long lists, a window has fewer rows than it is allowed.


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
        """All its rows, in order."""
        return unpack(self.data, core.find_rows(self.data, self.rows), self.shape)


def consecutive_windows(pieces: Iterable[Packed], size: int) -> Generator[Window]:
    """Windows of `size` rows, in the order in which the rows come."""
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
    """`drawn` does without the windows that end before this row."""
    return max(skip - 1, 0) * batch_size  # The last batch may share rows with the one before it.


def drawn(
    windows: Iterable[Window], batch_size: int, seed: Sequence[int] | None, skip: int = 0
) -> Iterator[Batch]:
    """Batches of `batch_size` rows, unshuffled if there is no seed.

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
