"""Admission filters. An id gets its row in the step in which its count reaches `min_count`."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail.errors import InvalidValueError
from longtail.table import checks
from longtail.table.shard import BUCKETS

_MAX_HASHES = 16
_MAX_LINES = 2**20 - 1


@dataclass(frozen=True)
class Counter:
    """Counts each unadmitted id exactly, in about 48 bytes.

    Args:
        max_pending: The most unadmitted ids to count; the least recently seen go first. By
            default 4 times the table's `Capacity`, or unbounded if it has none.
    """

    min_count: int
    max_pending: int | None = None

    def __post_init__(self) -> None:
        checks.settle(self, "min_count", checks.integer, 1)
        if self.max_pending is not None:
            checks.settle(self, "max_pending", checks.integer, 1)


@dataclass(frozen=True)
class Bloom:
    """Counts in a fixed amount of memory, a few bytes for each id of `capacity`.

    It has two generations and wipes the older when the newer is full, so it never saturates. It
    cannot list its ids, and `remove` does not lower it.

    Args:
        capacity: An id's count is kept until at least about this many other unadmitted ids have
            been seen since it last was.
        error_rate: The chance that an id is counted too high, and so admitted early.
    """

    min_count: int
    capacity: int
    error_rate: float = 0.01

    def __post_init__(self) -> None:
        checks.settle(self, "min_count", checks.integer, 1, 2**16)
        checks.settle(self, "capacity", checks.integer, 1)
        checks.settle(self, "error_rate", checks.number, above=0, below=1)
        bloom_shape(self)


def waiting_counts(stored: NDArray[np.int64]) -> NDArray[np.int64]:
    """The higher of the two counts that each exact counter holds. See csrc/table/waiting.h."""
    counts: NDArray[np.int64] = np.maximum(stored & (2**32 - 1), stored >> 32 & (2**20 - 1))
    return counts


class BloomShape(NamedTuple):
    """The size of a Bloom filter. csrc/table/bloom.h says what each field means."""

    bits: int
    hashes: int
    lines: int
    ids: int


@functools.lru_cache(maxsize=64)
def bloom_shape(bloom: Bloom) -> BloomShape:
    """The smallest filter whose two full generations together stay within the error rate."""
    bits = next(bits for bits in (1, 2, 4, 8, 16) if bloom.min_count <= 2**bits)
    share = bloom.capacity / BUCKETS
    ids = math.ceil(share + 4 * math.sqrt(share) + 4)  # Buckets do not fill evenly.
    low, high = 1, _MAX_LINES + 1
    while low < high:
        middle = (low + high) // 2
        if _error_rates(512 // bits, ids / middle).min() <= bloom.error_rate / 2:
            high = middle
        else:
            low = middle + 1
    if low > _MAX_LINES:
        raise InvalidValueError(
            f"{bloom} needs over 128 GiB; lower its capacity, or raise its error_rate"
        )
    return BloomShape(bits, int(_error_rates(512 // bits, ids / low).argmin()) + 1, low, ids)


def _error_rates(counters: int, ids_per_line: float) -> NDArray[np.float64]:
    """For 1 to 16 hashes: the chance that a new id finds all its counters in use."""
    covered = _chance_covered(counters)
    ids = np.arange(len(covered))
    log_factorials = np.cumsum(np.log(np.maximum(ids, 1)))
    poisson = np.exp(ids * math.log(ids_per_line) - ids_per_line - log_factorials)
    hashes = np.arange(1, _MAX_HASHES + 1)
    draws = np.minimum(ids[:, None] * hashes, len(covered) - 1)
    rates: NDArray[np.float64] = poisson @ covered[draws, hashes - 1]
    return rates + max(0.0, 1 - poisson.sum())


@functools.cache
def _chance_covered(counters: int) -> NDArray[np.float64]:
    """[t, k - 1]: the chance that k draws all hit counters that t earlier draws have hit."""
    used = np.arange(counters + 1) / counters
    powers = used[:, None] ** np.arange(1, _MAX_HASHES + 1)
    spread, chances = np.eye(1, counters + 1)[0], []
    for _ in range(4 * counters):
        chances.append(spread @ powers)
        spread = spread * used + np.roll(spread * (1 - used), 1)
    return np.array([*chances, np.ones(_MAX_HASHES)])
