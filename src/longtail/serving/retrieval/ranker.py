"""Ranks a shelf's items for users who are known by their events."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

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
    encode: Callable[[Floats, Ints, KeyArray], Floats]
    length: int

    def queries(self, items: KeyArray, offsets: Ints, users: KeyArray) -> Iterator[Query]:
        """Yields a query for each user. If nothing is known of one, it is for the popular items."""
        seen = [items[start:end] for start, end in itertools.pairwise(offsets.tolist())]
        recent, vectors = [one[-self.length :] for one in seen], dict[int, Floats]()
        waiting = sorted(
            (n for n, one in enumerate(seen) if len(one)), key=lambda n: -len(recent[n])
        )
        while waiting:  # Users with about as many items go together.
            count = max(_POSITIONS_AT_ONCE // len(recent[waiting[0]]), 1)
            some, waiting = waiting[:count], waiting[count:]
            vectors.update(
                zip(some, self._encoded([recent[n] for n in some], users[some]), strict=True)
            )
        for number, own in enumerate(seen):
            is_known = number in vectors and vectors[number].any()
            yield Query(self.shelf.items, vectors[number], own) if is_known else self.popular(own)

    def popular(self, seen: KeyArray) -> Query:
        """Makes the query that ranks items by their counts of events."""
        return Query(self.shelf.counts, _ONE, seen)

    def _encoded(self, histories: list[KeyArray], users: KeyArray) -> Floats:
        """Gives the users' vectors, or zeros where none of the items is known."""
        lengths = np.array([len(one) for one in histories])
        rows, known = self.shelf.items.vectors(np.concatenate(histories))
        real = np.arange(lengths[0]) < lengths[:, None]
        grid = np.zeros((*real.shape, rows.shape[1]), np.float32)
        grid[real] = rows
        vectors = self.encode(grid, lengths, users)
        if not known.all():
            vectors[~np.logical_or.reduceat(known, lengths.cumsum() - lengths)] = 0
        return vectors
