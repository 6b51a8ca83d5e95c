"""Every row's score, kept in memory, and the figures that follow with their uncertainty."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from longtail.data.batch import Doubles, Floats, Ints
from longtail.errors import InvalidValueError

_TINY = 2.0**-25  # A float32 probability that was rounded to 1 is taken as this much less.


def deviations_for(count: int) -> float:
    """How far to each side so many intervals must reach, to hold with 95% all together."""
    return NormalDist().inv_cdf(1 - 0.025 / count)


class Estimate(NamedTuple):
    """A figure, and how far each row pulls it. The pulls sum to zero."""

    value: float
    pulls: Doubles

    @classmethod
    def mean(cls, terms: Doubles, weights: Doubles) -> "Estimate":
        shares = weights / weights.sum()
        value = float((shares * terms).sum())
        return cls(value, shares * (terms - value))

    @property
    def error(self) -> float:
        """The standard error, if the rows are independent."""
        return float(np.sqrt(np.square(self.pulls).sum()))

    def minus(self, other: "Estimate") -> "Estimate":
        """The difference from a figure of the same rows, in which their common noise cancels."""
        return Estimate(self.value - other.value, self.pulls - other.pulls)


@dataclasses.dataclass(frozen=True)
class Scored:
    """One label's rows.

    Attributes:
        values: probabilities, predicted numbers, or the ranks from 1 of the next items.
    """

    kind: Literal["binary", "regression", "ranking"]
    values: Doubles
    labels: Doubles
    weights: Doubles

    def take(self, rows: Ints | slice) -> "Scored":
        return Scored(self.kind, self.values[rows], self.labels[rows], self.weights[rows])

    def losses(self) -> Doubles:
        """Each row's log loss, or its squared error."""
        if self.kind == "regression":
            return np.square(self.values - self.labels)
        chances: Doubles = np.where(self.labels > 0, self.values, 1 - self.values)
        return -np.log(np.maximum(chances, _TINY))

    def terms(self) -> dict[str, Doubles]:
        """The figures that are means, row by row. Those of `rmse` are the squares."""
        if self.kind == "ranking":
            hits = (self.values <= 10).astype(np.float64)
            gains = hits / np.log2(self.values + 1)
            return {"ndcg@10": gains, "hit_rate@10": hits, "mrr": 1 / self.values}
        return {"logloss" if self.kind == "binary" else "rmse": self.losses()}

    def estimates(self) -> Iterator[tuple[str, Estimate]]:
        """Yields each figure that is defined."""
        if self.kind == "binary" and len(np.unique(self.labels[self.weights > 0])) > 1:
            yield "auc", self._auc()
        for name, terms in self.terms().items():
            mean = Estimate.mean(terms, self.weights)
            if name == "rmse":
                if variance := float(np.cov(self.labels, aweights=self.weights, ddof=0)):
                    yield "r2", Estimate(1 - mean.value / variance, -mean.pulls / variance)
                mean = Estimate(root := mean.value**0.5, mean.pulls / (2 * root or 1))
            yield name, mean

    def _auc(self) -> Estimate:
        """DeLong's: the mean share of the other class that a row is on the right side of."""
        places = np.unique(self.values, return_inverse=True)[1]
        ones, zeros = self.weights * (self.labels > 0), self.weights * (self.labels <= 0)

        def share_below(weights: Doubles) -> Doubles:
            tied = np.bincount(places, weights)
            return np.asarray((tied.cumsum() - tied / 2)[places] / weights.sum())

        auc = Estimate.mean(share_below(zeros), ones)
        return Estimate(auc.value, auc.pulls + Estimate.mean(1 - share_below(ones), zeros).pulls)


Part = tuple[Floats, Floats, Floats | None]
"""Some rows' (B, T) scores and labels, and their weights."""


def by_label(
    parts: Iterable[Part], names: Sequence[str], regression: Collection[str]
) -> dict[str, Scored]:
    """Joins the parts, and gives each label its own column of them."""
    whole = [(x, y, np.ones(len(y)) if weights is None else weights) for x, y, weights in parts]
    values, labels, weights = (
        np.concatenate(x, dtype=np.float64) for x in zip(*whole, strict=True)
    )
    if not weights.any():
        raise InvalidValueError("all the rows have a weight of 0; check the weight column")
    return {
        name: Scored("regression" if name in regression else "binary", own, truth, weights)
        for name, own, truth in zip(names, values.T, labels.T, strict=True)
    }
