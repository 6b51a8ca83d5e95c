"""Notices when a stream's labels stop agreeing with the scores that their rows were given."""

from collections.abc import Sequence

import numpy as np

from longtail.data.batch import Batch, Doubles, Floats
from longtail.models.schema import Task

_EVIDENCE = 15  # In nats. Under a calibrated model, chance gets so far once in millions of rows.
_SHIFT = np.log(9)  # In log odds, or in a regression label's standard deviations.
_MOST_DEVIATIONS = 4


class Alarm:
    """Sums how much better three other forecasts fit than the scores do, since they last fit worse.

    That is Page's CUSUM test. The forecasts are far lower scores, far higher ones, and the mean.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._regression = np.array([task.regression for task in tasks])
        self._units = np.array([task.std if task.regression else 1.0 for task in tasks])
        self._sums = np.zeros((3, len(tasks)))

    def rings(self, batch: Batch, scores: Floats, means: Doubles) -> bool:
        """Take in a batch, with each label's usual mean."""
        own = self._linear(scores)
        others = np.stack([own - _SHIFT, own + _SHIFT, 0 * own + self._linear(means)])
        weights = np.ones(len(batch)) if batch.sample_weights is None else batch.sample_weights
        gains = self._losses(own, batch.labels) - self._losses(others, batch.labels)
        self._sums = np.maximum(self._sums + np.einsum("r,frl->fl", weights, gains), 0)
        if ringing := bool(self._sums.max() > _EVIDENCE):
            self._sums[:] = 0
        return ringing

    def _linear(self, scores: Floats | Doubles) -> Doubles:
        chances = scores.astype(np.float64).clip(1e-7, 1 - 1e-7)
        odds = np.log(chances / (1 - chances))
        return np.asarray(np.where(self._regression, scores / self._units, odds))

    def _losses(self, forecasts: Doubles, labels: Floats) -> Doubles:
        errors = (forecasts - labels / self._units).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        binary = np.logaddexp(0, forecasts) - labels * forecasts
        return np.asarray(np.where(self._regression, errors**2 / 2, binary))
