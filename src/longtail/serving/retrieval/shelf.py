"""The items that can be recommended, laid out so that a delta costs about its own size."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from longtail.bundle.rows import Rows, TableShape
from longtail.data.batch import Floats, Ints
from longtail.serving.retrieval.index import Index
from longtail.serving.retrieval.rows import SortedRows
from longtail.table.keys import KeyArray

VECTORS, COUNTS = 0, 1
"""The numbers of a bundle's tables of its items' vectors, and of how many events each has."""

_GROWTH, _FEWEST_APART = 4, 4096  # A layer is merged once a quarter as many rows have changed.
_NONE = np.empty(0, np.int64)


class _Part:
    """Rows that many versions share, with what is made from them on demand."""

    def __init__(self, rows: SortedRows) -> None:
        self.rows, self.index = rows, Index(rows)

    @functools.cached_property
    def units(self) -> "_Part":
        rows, data = self.rows, np.empty_like(self.rows.data)
        for places in rows.in_blocks():
            vectors = rows.vectors(places)
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30)
            data[places] = rows.of(rows.shape, places, vectors).data
        return _Part(rows._replace(data=data))


class _Layer(NamedTuple):
    """A part as one version sees it: without the rows at the sorted places in `gone`."""

    part: _Part
    gone: Ints = _NONE

    def places(self, keys: KeyArray) -> Ints:
        places = self.part.rows.places(keys)
        if len(self.gone):
            places[self.gone.take(self.gone.searchsorted(places), mode="clip") == places] = -1
        return places

    def without(self, keys: KeyArray) -> Self:
        places = self.places(keys)
        return self._replace(gone=np.sort(np.append(self.gone, places[places >= 0]), kind="stable"))

    def search(
        self, query: Floats, k: int, hidden: KeyArray, among: KeyArray | None, exact: bool
    ) -> tuple[KeyArray, Floats]:
        rows = self.part.rows
        passed = np.concatenate([self.gone, rows.places(hidden)])
        some = None if among is None else rows.places(among)
        if among is None and not exact:
            some = self.part.index.candidates(query, k, passed)
        places, scores, _ = rows.search(query, k, passed, some)
        return rows.keys[places], scores

    def left(self) -> Rows:
        _, *arrays = self.part.rows
        return Rows(0, *(np.delete(one, self.gone, axis=0) for one in arrays))  # type: ignore[call-overload]


class Layers:
    """One version of a table, as layers of rows, the largest first. No two show the same key."""

    def __init__(self, shape: TableShape, layers: Sequence[_Layer] = ()) -> None:
        self.shape, self._layers = shape, layers

    @classmethod
    def of(cls, rows: SortedRows) -> Self:
        return cls(rows.shape, [_Layer(_Part(rows))])

    @functools.cached_property
    def whole(self) -> SortedRows:
        """All the rows, in one piece."""
        if len(self._layers) == 1 and not len(self._layers[0].gone):
            return self._layers[0].part.rows
        return SortedRows.empty(self.shape).changed(map(_Layer.left, self._layers))

    @property
    def units(self) -> Self:
        """The same rows at a length of 1."""
        return type(self)(self.shape, [one._replace(part=one.part.units) for one in self._layers])

    def changed(self, changes: Sequence[Rows]) -> Self:
        """Returns the version with these changes made, in order."""
        if not changes:
            return self
        keys = np.unique(np.concatenate([rows.keys for rows in changes])) if self._layers else _NONE
        layers = [one.without(keys) for one in self._layers]
        layers.append(_Layer(_Part(SortedRows.empty(self.shape).changed(changes))))
        sizes = [len(one.part.rows.keys) for one in layers]
        for n, one in enumerate(layers[:-1]):
            if sizes[n] < max(_GROWTH * (len(one.gone) + sum(sizes[n + 1 :])), _FEWEST_APART):
                layers[n:] = [_Layer(_Part(Layers(self.shape, layers[n:]).whole))]
                break
        return type(self)(self.shape, layers)

    def vectors(self, keys: KeyArray) -> tuple[Floats, NDArray[np.bool_]]:
        """Reads the keys' rows, or zeros, and marks those that have one."""
        vectors, found = (
            np.zeros((len(keys), self.shape.dim), np.float32),
            np.zeros(len(keys), bool),
        )
        for layer in self._layers:
            here = (places := layer.places(keys)) >= 0
            vectors[here], found[here] = layer.part.rows.vectors(places[here]), True
        return vectors, found

    def search(
        self, query: Floats, k: int, hidden: KeyArray, among: KeyArray | None, exact: bool
    ) -> tuple[KeyArray, Floats]:
        """Finds the `k` largest inner products. Of equal ones, the lower key comes first."""
        found = [one.search(query, k, hidden, among, exact) for one in self._layers]
        if len(found) == 1:
            return found[0]
        keys, scores = map(np.concatenate, zip((_NONE, query[:0]), *found, strict=True))
        best = np.lexsort((keys, -scores))[:k]
        return keys[best], scores[best]


class Shelf(NamedTuple):
    """The items' vectors and their counts of events, under the same keys."""

    items: Layers
    counts: Layers

    @classmethod
    def of(cls, keys: KeyArray, vectors: Floats, counts: Floats) -> Self:
        """Makes one in float32 from sorted keys."""
        shapes = (TableShape(name="", dim=dim, encoding="float32") for dim in (vectors.shape[1], 1))
        tables = map(SortedRows.of, shapes, (keys, keys), (vectors, counts[:, None]))
        return cls(*map(Layers.of, tables))

    def changed(self, changes: Iterable[Rows]) -> Self:
        """Returns the version with those of some changes that are to its two tables."""
        own = [rows for rows in changes if rows.table in (VECTORS, COUNTS)]
        tables = enumerate(self)
        return type(self)(*(one.changed([r for r in own if r.table == n]) for n, one in tables))
