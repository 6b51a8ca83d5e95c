"""Ranks a shelf's items for users who are known by their events."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from longtail.data.batch import Floats, Ints
from longtail.serving.retrieval.shelf import Shelf, SortedRows
from longtail.table.keys import KeyArray

_POSITIONS_AT_ONCE = 4096
_ONE = np.ones(1, np.float32)


class Query(NamedTuple):
    """The rows to search for one user, the vector to search with, and the places of seen items."""

    rows: SortedRows
    vector: Floats
    seen: Ints


class Ranker(NamedTuple):
    """A model, ready to rank.

    Attributes:
        encode: maps (B, L, D) items' vectors, oldest first, and (B,) lengths to users' vectors.
        length: how many of a user's latest items it reads.
    """

    shelf: Shelf
    encode: Callable[[Floats, Ints], Floats]
    length: int

    def queries(self, items: KeyArray, offsets: Ints) -> Iterator[Query]:
        """Yields a query for each user's items. If none is known, it is for the popular ones."""
        places = self.shelf.items.places(items)
        seen = np.split(places, offsets[1:-1]) if len(offsets) > 1 else []
        recent = [one[-self.length :] for one in seen]
        lengths = np.array([len(one) * (one >= 0).any() for one in recent], np.int64)
        vectors = np.empty((len(seen), self.shelf.items.shape.dim), np.float32)
        waiting = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        while len(waiting):  # Users with about as many items go together.
            longest = lengths[waiting[0]]
            some, waiting = np.split(waiting, [max(_POSITIONS_AT_ONCE // longest, 1)])
            grid = np.full((len(some), longest), -1)
            grid[np.arange(longest) < lengths[some, None]] = np.concatenate(
                [recent[n] for n in some]
            )
            rows = self.shelf.items.vectors(grid.ravel()).reshape(*grid.shape, -1)
            vectors[some] = self.encode(rows, lengths[some])
        for own, length, vector in zip(seen, lengths, vectors, strict=True):
            yield Query(self.shelf.items, vector, own) if length else self.popular(own)

    def popular(self, seen: Ints) -> Query:
        """Makes the query that ranks items by their counts of events."""
        return Query(self.shelf.counts, _ONE, seen)
