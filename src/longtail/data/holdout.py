"""Which rows are held out for validation, and which are not read at all."""

import dataclasses
import datetime
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail.data.batch import Batch, Doubles
from longtail.data.census import Hashes, Sketch, among, row_hashes
from longtail.data.chunk import Chunk
from longtail.data.features import Checked, FeatureSpec, Targets

Mask = NDArray[np.bool_]

MOST_ROWS = 100_000

_MOST_SHARE, _LEAST_OF_WANTED = 0.5, 0.25


class Learned(NamedTuple):
    """The rows that an earlier model has learned from, as its features and targets read them."""

    sketch: Sketch
    spec: FeatureSpec
    targets: Targets

    @property
    def columns(self) -> list[str]:
        return [*self.spec.columns, *self.targets.columns]

    def reads_as(self, spec: FeatureSpec, targets: Targets) -> bool:
        """Whether a run with these features and targets hashes its rows in the same way."""
        columns = [*targets.labels, *filter(None, [targets.time])]
        own = self.spec, self.targets.columns, self.targets.subsecond
        return own == (spec, columns, targets.subsecond)

    def hashes(self, chunk: Chunk) -> Hashes:
        """Hashes each row as the earlier model read it. A row that it could not read gets 0."""
        batch, kept, _ = self.spec.encode_good(chunk, self.targets)
        hashes = np.zeros(len(chunk), np.uint64)
        hashes[slice(None) if kept is None else kept] = row_hashes(batch, self.spec, self.targets)
        return hashes


@dataclasses.dataclass(frozen=True)
class Holdout:
    """Holds out a random `share` of the rows that are eligible.

    Attributes:
        since: only rows of this time or later are eligible.
        learned: only rows that it lacks are.
        repeats: by input's name, the sorted hashes of the rows that are dropped from it.
        by_features: rows with the same features share their lot, which is otherwise by position.
    """

    share: float = 0
    seed: int = 0
    since: float | None = None
    learned: Learned | None = None
    repeats: Mapping[str, Hashes] = dataclasses.field(default_factory=dict)
    by_features: bool = False

    def lots(self, batch: Batch) -> Doubles | None:
        """Gives each row a number from 0 to 1, or None if those are to be drawn by position."""
        return feature_hashes(batch, self.seed) / 2.0**64 if self.by_features else None

    def eligible(self, chunk: Chunk, checked: Checked) -> Mask:
        """Marks those of a chunk's good rows that may be held out."""
        batch, kept, _ = checked
        found = np.ones(len(batch), np.bool_)
        if self.since is not None:
            assert batch.times is not None
            found &= batch.times >= self.since
        if self.learned:
            found &= self.learned.sketch.lacks(self.learned.hashes(chunk))[
                slice(None) if kept is None else kept
            ]
        return found

    def dropped(self, name: str, hashes: Hashes) -> Mask:
        return among(hashes, self.repeats.get(name, hashes[:0]))


def feature_hashes(batch: Batch, seed: int = 0) -> Hashes:
    """Hashes each row by its features alone."""
    bags = range((len(batch.offsets) - 1) // max(len(batch), 1))
    return batch.hashes(bags, batch.numbers, np.full(len(batch), seed % 2**63, np.int64))


def choose(times: Doubles | None, eligible: Mask, wanted: float) -> tuple[float, float | None]:
    """Chooses `share` and `since` to hold out about the `wanted` share of rows like a sample's.

    Rows of one time stay together, unless that would hold out most rows, or very few.
    """
    count = wanted * len(eligible)
    most = max(_MOST_SHARE, wanted) * eligible.sum()
    known = np.empty(0) if times is None else times[eligible & np.isfinite(times)]
    moments, counts = np.unique(known, return_counts=True)
    if len(moments) < 2:
        return (wanted if eligible.all() else min(count, most) / eligible.sum()), None
    later = counts[::-1].cumsum()[::-1]
    misses = np.where(later <= most, np.abs(np.log(later / count)), np.inf)
    if later[first := int(misses.argmin())] <= most and later[first] >= _LEAST_OF_WANTED * count:
        return 1.0, float(moments[first])
    first = max(int(np.count_nonzero(later >= min(count, most))) - 1, 0)
    return min(min(count, most) / later[first], 1.0), float(moments[first])


def times_of(rows: Batch, format: str | None) -> str:
    """Formats the first and last time of some rows for display."""
    assert rows.times is not None
    ends = [float(np.nanmin(rows.times)), float(np.nanmax(rows.times))]
    start = datetime.datetime(1970, 1, 1)
    texts = [
        f"{end:.15g}" if format == "number" else str(start + datetime.timedelta(seconds=end))
        for end in ends
    ]
    return " to ".join(dict.fromkeys(texts))
