"""Recognise the same rows in other files, by a bounded sample of their hashes."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from longtail.data.batch import Batch, Ints
from longtail.data.features import FeatureSpec, Targets

Hashes: TypeAlias = NDArray[np.uint64]

MOST_HASHES = 1 << 19

_FEWEST_ROWS = 32  # Fewer could be equal by chance.
_DEVIATIONS = 5
_ALL = np.uint64(2**64 - 1)


def row_hashes(batch: Batch, spec: FeatureSpec, targets: Targets) -> Hashes:
    """Hashes each row's features, labels and time. Equal rows hash alike in any file."""
    left_out = set(targets.per_file)
    names = {n for n, f in spec.features.items() if (getattr(f, "column", 0) or n) not in left_out}
    bags = [position for position, name in enumerate(spec.keyed) if name in names]
    spans = [span for name, span in spec.number_slices.items() if name in names]
    numbers = [batch.numbers[:, span] for span in spans] if targets.per_file else [batch.numbers]
    times = () if batch.times is None else (batch.times,)
    return batch.hashes(bags, *numbers, batch.labels, *times)


def among(hashes: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    """Marks the hashes that are in a sorted array."""
    if not len(ordered):
        return np.zeros(len(hashes), np.bool_)
    return np.asarray(ordered.take(ordered.searchsorted(hashes), mode="clip") == hashes)


@dataclasses.dataclass(frozen=True)
class Sketch:
    """The sorted hashes of those rows of some data whose hash is at most `bound`.

    A row is sampled in all data or in none, so two sketches tell how much the data has in common.
    """

    hashes: Hashes
    bound: np.uint64 = _ALL

    @property
    def chance(self) -> float:
        """How often a new row would have a twin here, which is as often as its own rows do."""
        unique = np.count_nonzero(np.unique(self.hashes, return_counts=True)[1] == 1)
        return float(1 - unique / max(len(self.hashes), 1))

    @property
    def rows(self) -> float:
        """About how many rows the data has."""
        return len(self.hashes) * 2.0**64 / (float(self.bound) + 1)

    def lacks(self, hashes: Hashes) -> NDArray[np.bool_]:
        """Marks the rows that are sure not to be in the data."""
        return (hashes <= self.bound) & ~among(hashes, self.hashes)

    def overlap(self, hashes: Hashes) -> float:
        """Estimates the share of some rows that are from this data, and not alike by chance."""
        hashes = hashes[hashes <= self.bound]
        if min(len(hashes), len(self.hashes)) < _FEWEST_ROWS:
            return 0.0
        chance = self.chance
        excess = among(hashes, self.hashes).mean() - chance
        noise = math.sqrt((chance + 1 / len(hashes)) * (1 - chance))
        noise *= math.sqrt(1 / len(hashes) + 2 / len(self.hashes))
        return float(excess / (1 - chance)) if chance < 1 and excess > _DEVIATIONS * noise else 0.0

    def joined(self, older: "Sketch", *, overlapping: bool) -> "Sketch":
        """Adds the sketch of older data, unless that would make this much larger or coarser."""
        bound = min(self.bound, older.bound)
        others = older.hashes[~among(older.hashes, self.hashes)] if overlapping else older.hashes
        both = np.append(self.hashes, others)
        both = np.sort(both[both <= bound])
        return (
            Sketch(both, bound)
            if bound >= self.bound // 8 and len(both) <= 4 * MOST_HASHES
            else self
        )


class Census:
    """The rows of each input of a source, counted and sampled as they pass.

    Args:
        most: how many hashes are kept, at least half of the time.
        earlier: the sketch that it goes on from.
    """

    def __init__(self, most: float = MOST_HASHES, earlier: Sketch | None = None) -> None:
        self.rows: collections.Counter[int] = collections.Counter()
        self._sums: collections.Counter[int] = collections.Counter()
        self._most, self._bound, self._kept = most, _ALL, 0
        self._parts: list[tuple[int, Hashes]] = []
        if earlier:
            self._bound = earlier.bound
            self.add(0, earlier.hashes)

    def add(self, origin: int, hashes: Hashes) -> None:
        """Count some rows of one input."""
        self.rows[origin] += len(hashes)
        self._sums[origin] = (self._sums[origin] + int(hashes.sum())) % 2**64
        if len(sampled := hashes[hashes <= self._bound]):
            self._parts.append((origin, sampled))
            self._kept += len(sampled)
        while self._kept > self._most and self._bound:
            self._bound //= np.uint64(2)
            parts = ((origin, each[each <= self._bound]) for origin, each in self._parts)
            self._parts = [part for part in parts if len(part[1])]
            self._kept = sum(len(each) for _, each in self._parts)

    @property
    def sketch(self) -> Sketch:
        """The sketch of all the inputs together."""
        return Sketch(np.sort(self._arrays()[0]), self._bound)

    def copies(self, other: "Census") -> dict[int, int]:
        """Maps each input to the first of `other`'s that has exactly its rows, in any order."""
        firsts = {(other.rows[n], other._sums[n]): n for n in sorted(other.rows, reverse=True)}
        found = ((n, firsts.get((rows, self._sums[n]))) for n, rows in self.rows.items())
        return {
            n: first for n, first in found if first is not None and self.rows[n] >= _FEWEST_ROWS
        }

    def repeated(self, inputs: Sequence[int]) -> dict[int, tuple[float, int, Hashes]]:
        """Finds the inputs that repeat larger ones: the share, one of those, and the rows' hashes.

        By chance, rows have no more twins in other inputs than in as many rows of their own.
        """
        ranked = sorted(inputs, key=lambda n: (-self.rows[n], n))
        hashes, origins = self._arrays()
        ranks = np.full(max(self.rows, default=0) + 1, -1)
        ranks[ranked] = np.arange(len(ranked))
        hashes, ranks = (each[ranks[origins] >= 0] for each in (hashes, ranks[origins]))
        if len(ranked) < 2 or not len(hashes):
            return {}
        hashes, ranks = (each[np.lexsort((ranks, hashes))] for each in (hashes, ranks))
        owners = ranks[hashes.searchsorted(hashes)]
        twins = np.append(False, (hashes[1:] == hashes[:-1]) & (ranks[1:] == ranks[:-1]))
        rows, within, seen = (
            np.bincount(ranks, weights, len(ranked)) for weights in (None, twins, owners < ranks)
        )
        chance = 2 * (within + 1) / np.maximum(rows, 1) * (rows.cumsum() - rows)
        found = {}
        for rank in np.flatnonzero(seen > 1.5 * chance + _FEWEST_ROWS):
            again = (ranks == rank) & (owners < ranks)
            owner = ranked[np.bincount(owners[again]).argmax()]
            found[ranked[rank]] = seen[rank] / rows[rank], owner, hashes[again]
        return found

    def _arrays(self) -> tuple[Hashes, Ints]:
        hashes = np.concatenate([np.empty(0, np.uint64), *(each for _, each in self._parts)])
        sizes = [len(each) for _, each in self._parts]
        return hashes, np.repeat(np.array([origin for origin, _ in self._parts], np.int64), sizes)
