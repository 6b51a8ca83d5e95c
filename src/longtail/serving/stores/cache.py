"""A bounded cache of rows of one size, read and written a batch at a time."""

import threading

import numpy as np
from numpy.typing import NDArray

from longtail.table.keys import KeyArray

_WAYS = 8
_OVERHEAD = 25  # Bytes an entry: key, label, usage, and whether there is a row.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class SetAssociativeCache:
    """An eight-way cache, in which a new entry replaces the least used of its set.

    An entry is known by a key and a positive label, and may say that there is no row.
    """

    def __init__(self, limit: int, row_bytes: int, by_recency: bool) -> None:
        self._sets = limit // (_WAYS * (row_bytes + _OVERHEAD))
        self._keys, self._labels, self._usage = np.zeros((3, self._sets, _WAYS), np.int64)
        self._exists = np.zeros((self._sets, _WAYS), np.bool_)
        self._rows = np.zeros((self._sets, _WAYS, row_bytes), np.uint8)
        self._by_recency, self._lock = by_recency, threading.Lock()
        self._tick = self._puts = 0

    def get(
        self, keys: KeyArray, labels: KeyArray, rows: NDArray[np.uint8], exists: NDArray[np.bool_]
    ) -> NDArray[np.intp]:
        """Fills `rows` and `exists` where it can, and returns the positions where it cannot."""
        if not self._sets:
            return np.arange(len(keys))
        sets = self._set_of(keys, labels)
        with self._lock:
            self._tick += 1
            same = (self._keys[sets] == keys[:, None]) & (self._labels[sets] == labels[:, None])
            hits, ways = np.nonzero(same)
            places = sets[hits], ways
            rows[hits], exists[hits] = self._rows[places], self._exists[places]
            self._usage[places] = self._tick if self._by_recency else self._usage[places] + 1
        return np.flatnonzero(~same.any(axis=1))

    def put(
        self, keys: KeyArray, labels: KeyArray, rows: NDArray[np.uint8], exists: NDArray[np.bool_]
    ) -> None:
        if not self._sets:
            return
        sets, taken = np.unique(self._set_of(keys, labels), return_index=True)  # One for each set.
        with self._lock:
            places = sets, self._usage[sets].argmin(axis=1)
            self._keys[places], self._labels[places] = keys[taken], labels[taken]
            self._rows[places], self._exists[places] = rows[taken], exists[taken]
            self._usage[places] = self._tick if self._by_recency else 1
            self._puts += len(sets)
            if not self._by_recency and self._puts > 4 * self._usage.size:  # Old uses fade.
                self._usage >>= 1
                self._puts = 0

    def _set_of(self, keys: KeyArray, labels: KeyArray) -> NDArray[np.uint64]:
        mixed = keys.view(np.uint64) + labels.view(np.uint64) * _SPREAD
        for _ in range(2):
            mixed = (mixed ^ mixed >> np.uint64(32)) * _SPREAD
        return (mixed >> np.uint64(16)) % np.uint64(self._sets)
