"""Cuts data where it can be read apart, and hands the pieces out on demand."""

import dataclasses
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from longtail.data.formats.columnar import ParquetFile
from longtail.data.formats.places import Place, opened_data
from longtail.data.prefetch import in_parallel
from longtail.data.source import Data, Reader, Source, open_file
from longtail.errors import CheckpointError, InvalidTypeError, StateError
from longtail.table import checks
from longtail.urls import redacted


class Piece(NamedTuple):
    """A whole file, or a run of the row groups of a Parquet file."""

    path: str
    row_groups: range | None = None

    def opened(self) -> str | Reader:
        """Returns the piece as a `Source` takes it: a path, or a reader of its row groups."""
        if self.row_groups is None:
            return self.path
        reader = ParquetFile(self.path, self.row_groups)
        reader.constants = Place(self.path, self.path).partitions
        return reader


Lot = tuple[Piece, ...]


def lots(source: Source, min_rows: int) -> list[Lot]:
    """Groups consecutive pieces into lots of about `min_rows` or more, if there are so many."""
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
    """Yields each piece with its rows. Outside Parquet, those are guessed from the largest file."""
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
    """Returns the rows of each Parquet row group, or for another file its size in bytes."""
    with opened_data(path) as file:
        if file.read(4) != b"PAR1":
            return file.seek(0, 2)
    return ParquetFile(path).group_rows


def _joined(pieces: list[Piece]) -> Lot:
    """Joins neighbouring row groups into one piece, so that their file is opened once."""
    joined = pieces[:1]
    for path, groups in pieces[1:]:
        last_path, last = joined[-1]
        if path == last_path and groups and last and last.stop == groups.start:
            joined[-1] = Piece(path, range(last.start, groups.stop))
        else:
            joined.append(Piece(path, groups))
    return tuple(joined)


@dataclasses.dataclass(frozen=True)
class WorkItem:
    """Some of one epoch's data.

    Attributes:
        epoch: from 1.
        number: its place in the data, the same in each epoch.
        pieces: each a `path` and, in Parquet, a range of `row_groups`.
        slice: (k, n): it stands for the kth of n shares of those pieces.
        progress: how much of it earlier workers got through, in the units given to `advance`.
    """

    epoch: int
    number: int
    pieces: Lot
    slice: tuple[int, int]
    progress: int = 0

    @property
    def data(self) -> list[str | Reader]:
        """Its pieces, as `lt.Batches` takes them."""
        return [piece.opened() for piece in self.pieces]


class WorkQueue:
    """Hands out files and Parquet row groups one item at a time, so that fast workers take more.

    Each worker holds at most one item. Threads may share a queue; processes share one through a
    Ray actor or a `multiprocessing` manager. Pass it to `lt.save` among the optimizers to save it.

    Args:
        data: paths, folders, globs or URLs.
        shuffle: whether each epoch has an order of its own, which `seed` decides.
        min_rows: neighbouring files and row groups are joined until an item has about so many.
        slices: how many items are made of each, for data with too few pieces.

    Attributes:
        lots: the pieces of the items, before slicing.
        slices: loading replaces it with the saved one.
    """

    def __init__(
        self,
        data: Data,
        *,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        min_rows: int = 1,
        slices: int = 1,
    ) -> None:
        self._epochs = checks.integer("epochs", epochs, 1)
        self._seed = checks.integer("seed", seed, 0) if shuffle else None
        self.slices = checks.integer("slices", slices, 1)
        self.lots = lots(_source(data), checks.integer("min_rows", min_rows, 1))
        self._lock, self._open = threading.RLock(), self._epochs
        # Items are known by their turn: the epochs' shuffled items, end to end.
        self._next = 0
        self._progress: dict[int, int] = {}  # Of those that were handed out and are not done.
        self._held: dict[Hashable, int] = {}
        self._order: tuple[int, Any] = (0, None)

    def __len__(self) -> int:
        """How many items are not done, those in hand included."""
        with self._lock:
            return self._epochs * self.items_per_epoch - self._next + len(self._progress)

    @property
    def items_per_epoch(self) -> int:
        return len(self.lots) * self.slices

    def take(self, worker: Hashable) -> WorkItem | None:
        """Returns the item that `worker` holds, or else hands it one that came back, or the next.

        None means that there is none now. Until `len(queue)` is 0, one may still come back.
        """
        with self._lock:
            if worker not in self._held:
                turn = min(self._progress.keys() - self._held.values(), default=self._next)
                if turn >= self._open * self.items_per_epoch:
                    return None
                self._progress.setdefault(turn, 0)
                self._held[worker], self._next = turn, max(self._next, turn + 1)
            return self._item(self._held[worker])

    def _hold_after(self, epoch: int) -> bool:
        """Hands out nothing of later epochs. Returns whether only those are left."""
        with self._lock:
            self._open = min(epoch, self._epochs)
            return not self._progress and self._next >= self._open * self.items_per_epoch

    def advance(self, worker: Hashable, amount: int) -> None:
        """Notes progress in the worker's item, such as batches, for any other to go on from."""
        with self._lock:
            self._progress[self._turn_of(worker)] += checks.integer("amount", amount, 0)

    def done(self, worker: Hashable) -> None:
        """Marks the worker's item as finished."""
        with self._lock:
            del self._progress[self._turn_of(worker)], self._held[worker]

    def release(self, worker: Hashable) -> None:
        """Puts back any item of a worker that has died. It is the first to be handed out again."""
        with self._lock:
            self._held.pop(worker, None)

    def state_dict(self) -> dict[str, Any]:
        """Returns the queue's state. Items in hand are saved as if they had been released."""
        with self._lock:
            begun = [list(pair) for pair in sorted(self._progress.items())]
            return {
                "work": self._work(redacted),
                "slices": self.slices,
                "next": self._next,
                "begun": begun,
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores a saved state. Afterwards no worker holds an item."""
        if state["work"] not in (self._work(redacted), self._work(str)):  # It may be of whole URLs.
            raise CheckpointError(
                "the work queue was saved with other files, row groups, epochs or seed; make it "
                "as it was, or leave it out of the load to go through the data anew"
            )
        with self._lock:
            self.slices, self._next = state["slices"], state["next"]
            self._progress, self._held, self._order = dict(state["begun"]), {}, (0, None)

    def _turn_of(self, worker: Hashable) -> int:
        if worker not in self._held:
            raise StateError(f"the worker {worker!r} holds no item; call take() first")
        return self._held[worker]

    def _item(self, turn: int) -> WorkItem:
        passed, number = divmod(turn, self.items_per_epoch)
        if self._seed is not None:
            if self._order[0] != passed + 1:
                rng = np.random.default_rng([self._seed, passed])
                self._order = passed + 1, rng.permutation(self.items_per_epoch)
            number = int(self._order[1][number])
        lot, share = divmod(number, self.slices)
        progress = self._progress[turn]
        return WorkItem(passed + 1, number, self.lots[lot], (share, self.slices), progress)

    def _work(self, name_of: Callable[[str], str]) -> str:
        pieces = [[(name_of(path), groups) for path, groups in lot] for lot in self.lots]
        described = ascii((self._epochs, self._seed, pieces))
        return hashlib.sha256(described.encode()).hexdigest()


def _source(data: Data) -> Source:
    if isinstance(data, Source):
        return data
    for each in data if isinstance(data, list | tuple) else [data]:
        if not isinstance(each, str | os.PathLike):
            raise InvalidTypeError(
                f"a work queue hands out files, not a {type(each).__name__}; write it as Parquet"
            )
    return Source(data)
