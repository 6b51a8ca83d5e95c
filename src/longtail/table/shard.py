"""A share of a table's keys: a run of the hash buckets."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.table.keys import KeyArray

BUCKETS = 1024


def owners(keys: KeyArray, shards: int) -> NDArray[np.uint32]:
    """The shard that each of some flat keys belongs to: bucket * shards // 1024."""
    return _core.exchange.owners(keys, shards)


@dataclass(frozen=True)
class Shard:
    """Number `index` of `count`."""

    index: int
    count: int

    @property
    def buckets(self) -> range:
        first, end = (-(-n * BUCKETS // self.count) for n in (self.index, self.index + 1))
        return range(first, end)

    def owns(self, keys: KeyArray) -> NDArray[np.bool_]:
        owned: NDArray[np.bool_] = owners(keys, self.count) == self.index
        return owned

    def share(self, total: int) -> int:
        """Its part of a limit. The parts add up to `total` exactly."""
        return total * self.buckets.stop // BUCKETS - total * self.buckets.start // BUCKETS


WHOLE = Shard(0, 1)
