"""Ranks a shelf's items for users who are known by their events."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from longtail.data.batch import Floats, Ints
from longtail.serving.retrieval.shelf import Layers, Shelf
from longtail.table.keys import KeyArray

_POSITIONS_AT_ONCE = 4096
_ONE = np.ones(1, np.float32)


class Query(NamedTuple):
    """The rows to search for one user, the vector to search with, and the items to leave out."""

    rows: Layers
    vector: Floats
    seen: KeyArray


class Ranker(NamedTuple):
    """A model, ready to rank.

    Attributes:
        encode: maps (B, L, D) items' vectors, oldest first, (B,) lengths and the users' keys to
            the users' vectors.
        length: how many of a user's latest items it reads.
    """

    shelf: Shelf
    encode: Callable[[Floats, Ints, pa.Array], Floats]
    length: int

    def queries(self, items: KeyArray, offsets: Ints, users: pa.Array) -> Iterator[Query]:
        """Yields a query for each user. If nothing is known of one, it is for the popular items."""
        seen = np.split(items, offsets[1:-1]) if len(users) else []
        lengths = np.minimum(np.diff(offsets), self.length)
        vectors = np.zeros((len(seen), self.shelf.items.shape.dim), np.float32)
        waiting = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        while len(waiting):  # Users with about as many items go together.
            longest = lengths[waiting[0]]
            some, waiting = np.split(waiting, [max(_POSITIONS_AT_ONCE // longest, 1)])
            real = np.arange(longest) < lengths[some, None]
            grid, known = np.zeros((*real.shape, vectors.shape[1]), np.float32), real.copy()
            recent = np.concatenate([seen[n][-self.length :] for n in some])
            grid[real], known[real] = self.shelf.items.vectors(recent)
            found = self.encode(grid, lengths[some], users.take(some) if len(users) > 1 else users)
            vectors[some] = found * known.any(axis=1, keepdims=True)
        for own, vector in zip(seen, vectors, strict=True):
            yield Query(self.shelf.items, vector, own) if vector.any() else self.popular(own)

    def popular(self, seen: KeyArray) -> Query:
        """Makes the query that ranks items by their counts of events."""
        return Query(self.shelf.counts, _ONE, seen)
