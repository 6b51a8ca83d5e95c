"""The items that can be recommended, laid out for a scan."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.bundle.rows import Rows, TableShape, core_shapes, decode, encode
from longtail.data.batch import Floats, Ints
from longtail.table.keys import KeyArray

VECTORS, COUNTS = 0, 1
"""The numbers of a bundle's tables of its items' vectors, and of how many events each has."""


class Found(NamedTuple):
    """The best items' places and scores, the best first, and how many rank before the target."""

    places: Ints
    scores: Floats
    ahead: int


class SortedRows(NamedTuple):
    """One table's rows as a bundle stores them, in the order of their keys. They never change."""

    shape: TableShape
    keys: KeyArray
    data: NDArray[np.uint8]

    @classmethod
    def of(cls, shape: TableShape, keys: KeyArray, vectors: Floats) -> Self:
        return cls(shape, keys, encode(shape, vectors))

    @classmethod
    def empty(cls, shape: TableShape) -> Self:
        return cls(shape, np.empty(0, np.int64), np.empty((0, shape.row_bytes), np.uint8))

    def changed(self, changes: Iterable[Rows]) -> Self:
        """Returns a copy with the changes made, in order."""
        parts = [Rows(0, self.keys, self.data), *changes]
        if len(parts) == 1:
            return self
        keys = np.concatenate([part.keys for part in parts])
        kept = np.concatenate([np.full(len(part.keys), part.data is not None) for part in parts])
        order = np.argsort(keys, kind="stable")
        last = order[np.append(keys[order][1:] != keys[order][:-1], True)[: len(keys)]]
        last = last[kept[last]]
        data = np.concatenate([part.data for part in parts if part.data is not None])
        return type(self)(self.shape, keys[last], data[(kept.cumsum() - 1)[last]])

    def places(self, keys: KeyArray) -> Ints:
        """Finds each key's place, or -1."""
        if not len(self.keys):
            return np.full(len(keys), -1)
        places = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, places, -1)

    def vectors(self, places: Ints) -> Floats:
        """Reads the rows at these places. That of -1 is zeros."""
        vectors = np.zeros((len(places), self.shape.dim), np.float32)
        vectors[places >= 0] = decode(self.shape, self.data[places[places >= 0]])
        return vectors

    def search(
        self, query: Floats, k: int, hidden: Ints, among: Ints | None = None, target: int = -1
    ) -> Found:
        """Finds the `k` rows with the largest inner products, of all or `among` some."""
        if among is not None:
            among = np.setdiff1d(among, hidden)
            found = self._replace(data=self.data[among]).search(query, k, hidden[:0])
            return found._replace(places=among[found.places])
        k = min(k, len(self.data))
        places, scores = np.empty(k, np.int64), np.empty(k, np.float32)
        (shape,), hidden = core_shapes([self.shape]), np.sort(hidden[hidden >= 0])
        count, ahead = _core.serving.search(shape, self.data, query, hidden, target, places, scores)
        return Found(places[:count], scores[:count], ahead)


class Shelf(NamedTuple):
    """The items' vectors and their counts of events, under the same keys."""

    items: SortedRows
    counts: SortedRows

    @classmethod
    def of(cls, keys: KeyArray, vectors: Floats, counts: Floats) -> Self:
        """Makes one in float32 from sorted keys."""
        shapes = (TableShape(name="", dim=dim, encoding="float32") for dim in (vectors.shape[1], 1))
        return cls(*map(SortedRows.of, shapes, (keys, keys), (vectors, counts[:, None])))

    def changed(self, changes: Iterable[Rows]) -> Self:
        """Returns a copy with those of a version's changes that are to its two tables."""
        own = [rows for rows in changes if rows.table in (VECTORS, COUNTS)]
        tables = enumerate(self)
        return type(self)(
            *(one.changed(rows for rows in own if rows.table == n) for n, one in tables)
        )
