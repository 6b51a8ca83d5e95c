"""Keeps what one version's network makes of each item alone."""

from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from longtail._core import serving as core
from longtail.table.keys import KeyArray

MOST_BYTES = 64 << 20


class ItemCache:
    """Rows of floats by kind and key, which any threads may share. When full, it starts afresh."""

    def __init__(self) -> None:
        self._layers: dict[Hashable, core.Layer] = {}

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes() for layer in list(self._layers.values()))

    def rows(
        self,
        kind: Hashable,
        keys: KeyArray,
        width: int,
        compute: Callable[[NDArray[np.intp]], NDArray[np.float32]],
    ) -> NDArray[np.float32]:
        """Gives each key's row. `compute` makes those that it lacks, given their positions."""
        found, rows = np.zeros(len(keys), np.bool_), np.empty((len(keys), width), np.float32)
        if layer := self._layers.get(kind):
            core.read_rows([layer], 0, keys, found, rows.view(np.uint8))
            if found.all():
                return rows
        lacking = np.flatnonzero(~found)
        new, first, which = np.unique(keys[lacking], return_index=True, return_inverse=True)
        made = compute(lacking[first])
        rows[lacking] = made[which]
        if self.nbytes + made.nbytes > MOST_BYTES:
            self._layers = {}
        if made.nbytes <= MOST_BYTES:
            layer = self._layers.get(kind) or core.Layer([(width, core.Encoding.float32)], False)
            self._layers.setdefault(kind, layer).put(0, new, made.view(np.uint8))
        return rows
