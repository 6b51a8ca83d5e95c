"""Versions share the memory of their item caches, and nothing else."""

import numpy as np

from longtail.serving.items import ItemCache, ItemRows


def test_versions_write_over_each_others_rows_and_never_take_them():
    memory, keys, computed = ItemRows(), np.array([5, 9, 5, -1]), []

    def rows(cache, value, width=3):
        def compute(places):
            computed.append(len(places))
            return [keys[places, None] + np.full(width, value)]

        found = cache.rows("kind", keys, width, compute)[:, :-1]
        assert found.tolist() == [[key + value] * width for key in keys]

    old, new = ItemCache(memory), ItemCache(memory)
    rows(old, 100)
    size = memory.nbytes
    for cache, value in [(old, 100), (new, 200), (new, 200), (old, 100)]:
        rows(cache, value)
    assert computed == [3, 3, 3]
    assert memory.nbytes == size
    rows(ItemCache(memory), 300, width=4)  # A delta may bring another network.
