"""Keeps what a version's network makes of each item alone."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail._core import serving as core
from longtail.table.keys import KeyArray

MOST_BYTES = 64 << 20


class ItemRows:
    """The memory that versions' caches share. When full, it starts afresh.

    A request that touches new pages can wait milliseconds for them. So each version writes over the
    rows of those before it.
    """

    def __init__(self) -> None:
        self.layers: dict[Hashable, core.Layer] = {}
        self.stamps = itertools.count(1)

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes() for layer in list(self.layers.values()))

    def put(self, kind: Hashable, keys: KeyArray, rows: NDArray[np.float32]) -> None:
        if self.nbytes + rows.nbytes > MOST_BYTES:
            self.layers = {}
        if rows.nbytes <= MOST_BYTES:
            shape = rows.shape[1], core.Encoding.float32
            layer = self.layers.get(kind) or core.Layer([shape], False)
            self.layers.setdefault(kind, layer).put(0, keys, rows.view(np.uint8))


class ItemCache:
    """One version's rows of floats by kind and key, which any threads may share.

    Each row ends with the stamp of the version that made it, and no other version takes it.
    """

    def __init__(self, memory: ItemRows) -> None:
        self._memory, self._stamp = memory, next(memory.stamps)

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def rows(
        self,
        kind: Hashable,
        keys: KeyArray,
        width: int,
        compute: Callable[[NDArray[np.intp]], list[NDArray[Any]]],
    ) -> NDArray[np.float32]:
        """Gives (N, width + 1): each key's row, and the stamp.

        Args:
            compute: Makes the rows that it lacks, given their positions, as blocks of columns.
        """
        found, rows = np.zeros(len(keys), np.bool_), np.empty((len(keys), width + 1), np.float32)
        if layer := self._memory.layers.get((kind, width)):
            core.read_rows([layer], 0, keys, found, rows.view(np.uint8))
            found &= rows.view(np.int32)[:, -1] == self._stamp
        if np.count_nonzero(found) < len(keys):
            lacking = np.flatnonzero(~found)
            new, first, which = np.unique(keys[lacking], return_index=True, return_inverse=True)
            made = self.stamped(compute(lacking[first]))
            rows[lacking] = made[which]
            self._memory.put((kind, width), new, made)
        return rows

    def stamped(self, blocks: list[NDArray[Any]]) -> NDArray[np.float32]:
        stamps = np.full((len(blocks[0]), 1), self._stamp, np.int32).view(np.float32)
        return np.ascontiguousarray(np.concatenate([*blocks, stamps], axis=1, dtype=np.float32))
