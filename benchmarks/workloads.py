"""The standard workloads: batch 2048, Zipf(1.05) ids, 2 threads, float32, Adagrad."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BATCH = 2048
THREADS = 2
LR = 0.01

# fmt: off
CRITEO_SIZES = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992,
    5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)
# fmt: on


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: tuple[int, ...]
    dim: int
    bag: int

    @property
    def features(self) -> list[str]:
        return [f"f{number}" for number in range(len(self.sizes))]

    def indices(self, batches: int, seed: int = 0) -> NDArray[np.int64]:
        """(batches, tables, BATCH * bag) Zipf ranks, cut at each table's size and scattered."""
        rng = np.random.default_rng(seed)
        result = np.empty((batches, len(self.sizes), BATCH * self.bag), np.int64)
        for table, size in enumerate(self.sizes):
            cumulative = np.cumsum(np.arange(1, size + 1, dtype=np.float64) ** -1.05)
            draws = rng.random((batches, BATCH * self.bag)) * cumulative[-1]
            result[:, table] = rng.permutation(size)[np.searchsorted(cumulative, draws)]
        return result

    def offsets(self) -> NDArray[np.int64]:
        return np.arange(len(self.sizes) * BATCH + 1, dtype=np.int64) * self.bag


ONE_HOT = Workload("one-hot", CRITEO_SIZES, dim=16, bag=1)
MULTI_HOT = Workload("multi-hot", (1_000_000,) * 8, dim=64, bag=20)


def as_keys(indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """Spreads dense indices one to one over all 64 bits, as hashed ids are."""
    x = (indices.astype(np.uint64) + np.uint64(1)) * np.uint64(0xD1342543DE82EF95)
    x = (x ^ (x >> np.uint64(29))) * np.uint64(0xAF251AF3B0F025B5)
    return (x ^ (x >> np.uint64(32))).view(np.int64)
