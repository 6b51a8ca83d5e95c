"""What each feature was like in training, with no row and no id, and how far other rows drift."""

from collections.abc import Sequence
from typing import Annotated, Self, TypeAlias

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from longtail.data.batch import Doubles, Floats
from longtail.settings import Settings

BINS = 32
"""Counts are (measures, BINS + 1). The last is of the rows that have no value."""
STOPPED = 0.6
"""Under this much of its expected share, something has stopped. Ordinary turnover leaves more."""

_TINY = 1e-12
_SPARE_BINS, _SPARE_ROWS = 8, 5  # What is allowed for chance, at the least.
_Share = Annotated[float, Field(ge=0, le=1)]


class Histogram(Settings):
    """Counts of rows. A value's bin is the number of `edges` at or below it, as float32.

    Attributes:
        absent: the rows with no value, or None if their share changes with the time.
    """

    edges: tuple[float, ...] = Field(default=(), max_length=BINS - 1)
    counts: tuple[NonNegativeInt, ...] = (0,)
    absent: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _a_count_each(self) -> Self:
        if len(self.counts) != len(self.edges) + 1:
            raise ValueError("a histogram has one more count than it has edges")
        return self

    @classmethod
    def of(cls, values: Floats, edges: Floats) -> Self:
        found = values[~np.isnan(values)]
        counts = np.bincount(np.searchsorted(edges, found, "right"), minlength=len(edges) + 1)
        shortest = tuple(float(str(edge)) for edge in edges)
        return cls(edges=shortest, counts=tuple(counts.tolist()), absent=len(values) - len(found))


class Histograms:
    """The histograms of several measures, worked on all at once."""

    def __init__(self, each: Sequence[Histogram]) -> None:
        self.each = each
        self._edges = np.full((len(each), BINS - 1), np.nan, np.float32)
        self._counts = np.zeros((len(each), BINS + 1))
        for edges, counts, one in zip(self._edges, self._counts, each, strict=True):
            edges[: len(one.edges)], counts[: len(one.counts)] = one.edges, one.counts
            counts[BINS] = one.absent or 0
        self._knows_absent = np.array([one.absent is not None for one in each])

    def count(self, values: Floats, places: Sequence[int] | slice = slice(None)) -> Doubles:
        """Counts some rows' values by bin, for all the measures or for those at `places`."""
        bins = (values[:, None, :] >= self._edges[places][:, :, None]).sum(axis=1, dtype=np.uint8)
        bins[np.isnan(values)] = BINS
        cells = bins + np.arange(len(bins))[:, None] * (BINS + 1)
        counts = np.bincount(cells.ravel(), minlength=len(bins) * (BINS + 1))
        return counts.reshape(-1, BINS + 1).astype(np.float64)

    def drift(self, counts: Doubles, evidence: Doubles | float) -> Doubles:
        """Rates each measure's drift from 0 to 1, for counts worth `evidence` independent rows.

        It is the largest of the divergence of the values, that of whether there is one, and the
        shortfall of rows that have one.
        """
        had, have = _present_and_absent(self._counts), _present_and_absent(counts)
        expected, share = _shares(had)[:, 0], _shares(have)[:, 0]
        values = divergence(self._counts[:, :BINS], counts[:, :BINS], evidence * share)
        gaps = np.maximum(divergence(had, have, evidence), shortfall(expected, share, evidence))
        return np.asarray(np.maximum(values, gaps * self._knows_absent))


def divergence(trained: Doubles, counts: Doubles, evidence: Doubles | float) -> Doubles:
    """Returns the Jensen-Shannon divergence in bits, less what chance may give with so few rows.

    By chance it averages (bins - 1) / (8 ln 2) * (1/n + 1/m), and about twice that is allowed.
    """
    p, q = _shares(trained), _shares(counts)
    bits = _entropy((p + q) / 2) - (_entropy(p) + _entropy(q)) / 2
    scarcity = 1 / (trained.sum(axis=1) + _TINY) + 1 / (evidence + _TINY)
    chance = (np.count_nonzero(trained, axis=1) + _SPARE_BINS) / 3 * scarcity
    return np.asarray(np.maximum(bits - chance, 0))


def shortfall(expected: Doubles, share: Doubles, evidence: Doubles | float) -> Doubles:
    """Rates how far a share falls short of the expected, less what chance may give."""
    # It is 0 down to `STOPPED` of the expected share, and 1 at none.
    enough = STOPPED * expected * evidence
    return np.asarray(np.maximum(1 - (share * evidence + _SPARE_ROWS) / (enough + _TINY), 0))


def moved(counts: Doubles, old: Histogram, new: Histogram) -> Doubles:
    """Moves a measure's counts to `new`'s bins. Within an old bin, rows are spread as in `new`."""
    if old.edges == new.edges:
        return counts
    bounds = np.append(0, np.cumsum(np.add(new.counts, _TINY)))
    inner = np.interp(old.edges, new.edges or [0], bounds[1:-1] if new.edges else bounds[1:])
    below = np.append(0, np.cumsum(counts[: len(old.counts)]))
    spread = np.diff(np.interp(bounds, [0, *inner, bounds[-1]], below))
    return np.concatenate([spread.clip(0), np.zeros(BINS - len(spread)), counts[BINS:]])


def _present_and_absent(counts: Doubles) -> Doubles:
    return np.stack([counts[:, :BINS].sum(axis=1), counts[:, BINS]], axis=1)


def _shares(counts: Doubles) -> Doubles:
    return np.asarray(counts / (counts.sum(axis=1, keepdims=True) + _TINY))


def _entropy(shares: Doubles) -> Doubles:
    return np.asarray(-(shares * np.log2(shares + _TINY)).sum(axis=1))


class Summary(Settings):
    """What one feature was like in the training data.

    Attributes:
        histograms: one for each of its measures.
        common: the share of its ids that are common in the data.
        lasting: the share of later ids that a model of this data should know.
    """

    histograms: tuple[Histogram, ...] = Field(min_length=1)
    common: _Share = 0
    lasting: _Share = 0

    @property
    def missing(self) -> float:
        """The share of rows that lack the feature."""
        absent = self.histograms[0].absent or 0
        return absent / max(absent + sum(self.histograms[0].counts), 1)


Summaries: TypeAlias = dict[str, Summary]
