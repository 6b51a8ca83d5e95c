"""Rows in the order of their keys, and the exact scan over them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.bundle.rows import Rows, TableShape, core_shapes, decode, encode
from longtail.data.batch import Floats, Ints
from longtail.table.keys import KeyArray

_ROWS_AT_ONCE = 1 << 17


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

    def in_blocks(self) -> Iterator[Ints]:
        """Yields all the places, as few at a time as can be read in float32."""
        for start in range(0, len(self.keys), _ROWS_AT_ONCE):
            yield np.arange(start, min(start + _ROWS_AT_ONCE, len(self.keys)))

    def places(self, keys: KeyArray) -> Ints:
        """Finds each key's place, or -1."""
        if not len(self.keys):
            return np.full(len(keys), -1)
        places = self.keys.searchsorted(keys)
        places[self.keys.take(places, mode="clip") != keys] = -1
        return places

    def vectors(self, places: Ints) -> Floats:
        return decode(self.shape, self.data[places])

    def search(
        self, query: Floats, k: int, hidden: Ints, among: Ints | None = None, target: int = -1
    ) -> Found:
        """Finds the `k` rows with the largest inner products, of all or `among` some."""
        if among is not None:
            among = np.unique(among[(among >= 0) & ~np.isin(among, hidden)])
            found = self._replace(data=self.data[among]).search(query, k, hidden[:0])
            return found._replace(places=among[found.places])
        k = min(k, len(self.data))
        places, scores = np.empty(k, np.int64), np.empty(k, np.float32)
        (shape,), hidden = core_shapes([self.shape]), np.sort(hidden[hidden >= 0], kind="stable")
        count, ahead = _core.serving.search(shape, self.data, query, hidden, target, places, scores)
        return Found(places[:count], scores[:count], ahead)
