"""Recall@k: how high two towers rank the item that a user chose, among all the items seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail.evaluation.auc import Floats

KS = (1, 10, 100)
MOST_QUERIES, MOST_ITEMS = 100_000, 250_000

_SCORES_AT_ONCE = 1 << 22
_SPREAD = np.uint64(0x9E3779B97F4A7C15)  # Multiples of it cover the 64-bit range evenly.


class Recall:
    """Accumulates recall@k.

    Each positive row is a query, and each distinct item of any row a candidate. Past `queries` or
    `items`, an even sample of that many stands for all. An item that ties with the chosen one
    counts as half an item ahead of it.
    """

    def __init__(self, queries: int = MOST_QUERIES, items: int = MOST_ITEMS) -> None:
        self._queries, self._items = _Lowest(queries), _Lowest(items)
        self._seen = 0

    def add(self, users: Floats, items: Floats, ids: NDArray[np.uint64], weights: Floats) -> None:
        """Count B rows.

        Args:
            users, items: (B, K) vectors, whose inner product ranks.
            ids: (B,) hashes that are equal for equal items.
            weights: (B,), zero for a row that is not positive.
        """
        self._items.add(ids, items)
        rows = np.flatnonzero(weights > 0)
        order = np.arange(self._seen, self._seen + len(rows), dtype=np.uint64) * _SPREAD
        self._queries.add(order, users[rows], items[rows], ids[rows], weights[rows])
        self._seen += len(rows)

    def result(self, ks: Sequence[int] = KS) -> tuple[dict[int, float], int]:
        """Returns recall by k, empty if no row was positive, and the number of candidates."""
        candidates, vectors = self._items.kept()
        if not self._seen:
            return {}, len(candidates)
        _, users, items, ids, weights = self._queries.kept()
        size = max(_SCORES_AT_ONCE // len(candidates), 1)
        blocks = (slice(start, start + size) for start in range(0, len(ids), size))
        ahead = np.concatenate(
            [_ahead(users[rows], items[rows], ids[rows], candidates, vectors) for rows in blocks]
        )
        shares = {k: float(np.average(ahead < k, weights=weights.astype(np.float64))) for k in ks}
        return shares, len(candidates)


def _ahead(
    users: Floats,
    items: Floats,
    ids: NDArray[np.uint64],
    known: NDArray[np.uint64],
    vectors: Floats,
) -> NDArray[np.float64]:
    """Counts, for each query, the other candidates that beat its item."""
    scores, own = users @ vectors.T, (users * items).sum(axis=1)
    places = np.searchsorted(known, ids).clip(max=len(known) - 1)
    rows = np.flatnonzero(known[places] == ids)
    own[rows] = scores[rows, places[rows]]  # The same rounding as its rivals, so that ties hold.
    scores[rows, places[rows]] = -np.inf
    above = np.count_nonzero(scores > own[:, None], axis=1)
    return np.asarray((above + np.count_nonzero(scores >= own[:, None], axis=1)) / 2)


class _Lowest:
    """The rows with the lowest `limit` distinct keys, in the keys' order."""

    def __init__(self, limit: int) -> None:
        self._limit, self._waiting = limit, 0
        self._parts: list[tuple[NDArray[Any], ...]] = []

    def add(self, keys: NDArray[np.uint64], *columns: NDArray[Any]) -> None:
        self._parts.append((keys, *columns))
        self._waiting += len(keys)
        if self._waiting > self._limit // 2:
            self.kept()

    def kept(self) -> tuple[NDArray[Any], ...]:
        columns = [np.concatenate(parts) for parts in zip(*self._parts, strict=True)]
        rows = np.unique(columns[0], return_index=True)[1][: self._limit]
        self._parts, self._waiting = [tuple(column[rows] for column in columns)], 0
        return self._parts[0]
