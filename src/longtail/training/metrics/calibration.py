"""How predictions compare with what happened, overall and from low predictions to high."""

import numpy as np
from numpy.typing import NDArray

from longtail.training.metrics.results import Bin

_BINS = 10
_CELLS = 1 << 16


class Calibration:
    """Sums rows in cells of 8 significant bits of the prediction, whatever its scale.

    Args:
        centred: measure predictions from the first ones' mean, as for years or temperatures.
    """

    def __init__(self, *, centred: bool = False) -> None:
        self._centre = None if centred else np.float32(0)
        self._sums = np.zeros((3, _CELLS))  # Weight, and weighted prediction and label.

    def add(
        self,
        predicted: NDArray[np.float32],
        actual: NDArray[np.float32],
        weights: NDArray[np.float32],
    ) -> None:
        """Count (B,) rows."""
        if self._centre is None:
            self._centre = np.float32(predicted.mean())
        top = (predicted - self._centre).view(np.int32) >> 16
        cells = np.where(top < 0, ~top, top + _CELLS // 2)  # In the order of the floats.
        weight = weights.astype(np.float64)
        for sums, terms in zip(
            self._sums, (weight, weight * predicted, weight * actual), strict=True
        ):
            np.add.at(sums, cells, terms)

    def ratio(self) -> float | None:
        """The mean prediction over the mean label."""
        _, predicted, actual = self._sums.sum(axis=1)
        return float(predicted / actual) if actual else None

    def curve(self) -> tuple[Bin, ...]:
        """Up to ten bins of about equal weight, lowest predictions first."""
        sums = self._sums[:, self._sums[0] > 0]
        total = sums[0].sum()
        bins = ((np.cumsum(sums[0]) - sums[0] / 2) / total * _BINS).astype(np.int64)
        merged = np.array([np.bincount(bins, each) for each in sums]).T.tolist()
        return tuple(Bin(w / float(total), p / w, a / w) for w, p, a in merged if w)
