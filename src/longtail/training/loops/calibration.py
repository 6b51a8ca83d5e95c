"""Makes a trained network's scores no surer than they should be, and right on average."""

from collections.abc import Iterable, Sequence

import numpy as np

from longtail.data.batch import Batch, Doubles
from longtail.data.epochs import Survey
from longtail.evaluation.model import logits_of
from longtail.models.recommender import Recommender

_ROUNDS, _CLOSE_ENOUGH = 3, 0.005
_MOST_ROWS, _FEWEST_OF_A_CLASS = 100_000, 100
_DEVIATIONS = 2  # By which the latest rows must differ, before they are believed at all.


def calibrate(model: Recommender, survey: Survey, latest: Sequence[Batch] = ()) -> None:
    """Shifts the network's biases, so that each label's mean score matches its rate.

    Dropout, batch norm and an early stop leave all scores a little high or low.

    Args:
        survey: of the training rows.
        latest: rows that it has learned too, whose rate counts as far as it really differs.
    """
    tasks, before = model.schema.tasks, None
    units = np.array([task.std if task.regression else 1.0 for task in tasks])
    for _ in range(_ROUNDS):
        shifts = _shifts(model, survey.sample, survey.means)[0]
        for rows in latest:
            recent, noise = _shifts(model, rows, None)
            drift = recent - shifts
            shifts += drift * np.maximum(1 - (_DEVIATIONS * noise) ** 2 / (drift**2 + 1e-30), 0)
        shifts /= units
        if before is not None and np.abs(shifts).max() >= np.abs(before).max():
            model.net._shift(-before)  # No bias of this network adds to its logits.
            return
        model.net._shift(shifts)
        if np.abs(shifts).max() < _CLOSE_ENOUGH:
            return
        before = shifts


def temper(model: Recommender, batches: Iterable[Batch]) -> None:
    """Scales down each binary label's logit, as far as some new rows show that it is too sure.

    Late epochs may still improve the order of the scores, while they push them toward 0 and 1.
    """
    own = (getattr(part, "_sharpness", None) for part in model.net.modules())
    if (sharpness := next((one for one in own if one is not None), None)) is None:
        return
    parts, rows = [], 0
    for batch in batches:
        weights = np.ones(len(batch)) if batch.sample_weights is None else batch.sample_weights
        parts.append((logits_of(model, batch), batch.labels, weights))
        if (rows := rows + len(batch)) >= _MOST_ROWS:
            break
    logits, labels, weights = map(np.concatenate, zip(*parts, strict=True))
    for n, task in enumerate(model.schema.tasks):
        if (
            task.tempered
            and min(labels[:, n].sum(), rows - labels[:, n].sum()) >= _FEWEST_OF_A_CLASS
        ):
            slope, variance = _slope(logits[:, n], labels[:, n], weights)
            excess = max(1 - slope, 1e-9)
            sharpness[n] *= 1 - min(excess * max(1 - _DEVIATIONS**2 * variance / excess**2, 0), 0.5)


def _slope(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Fits a logistic regression of the labels on the logits. Gives its slope and its variance."""
    x, fit = np.c_[logits, np.ones(len(logits))], np.zeros(2)
    for _ in range(12):  # Newton's method.
        scores = _sigmoid(x @ fit)
        inverse = np.linalg.pinv(x.T * (weights * scores * (1 - scores)) @ x)
        pulls = x * (weights * (labels - scores))[:, None]
        fit += inverse @ pulls.sum(axis=0)
    return fit[0], (inverse @ pulls.T @ pulls @ inverse)[0, 0]


def _sigmoid(logits: np.ndarray) -> Doubles:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def _shifts(model: Recommender, rows: Batch, means: Doubles | None) -> tuple[Doubles, Doubles]:
    """Returns what to add to each label's logit or value, and the standard error of that.

    Args:
        means: the labels' over all the rows that these are a sample of.
    """
    regression = np.array([task.regression for task in model.schema.tasks])
    logits = logits_of(model, rows).astype(np.float64)
    weights = np.ones(len(rows)) if rows.sample_weights is None else rows.sample_weights
    weights = weights / (weights.sum(dtype=np.float64) or 1)
    shifts, wanted = np.zeros(len(regression)), weights @ rows.labels
    scores = np.where(regression, logits, _sigmoid(logits))
    errors = rows.labels - scores
    if means is not None:  # Unless the scores follow the labels closely, this has less noise.
        wanted = np.where(scores.var(axis=0) < errors.var(axis=0), means, wanted)
    for _ in range(8):  # Newton's method.
        scores = np.where(regression, logits + shifts, _sigmoid(logits + shifts))
        slopes = np.where(regression, 1, weights @ (scores * (1 - scores))) + 1e-12
        steps = (wanted - weights @ scores) / slopes
        shifts += np.where(regression, steps, steps.clip(-1, 1))
    shifts = np.where(regression | ((wanted > 0) & (wanted < 1)), shifts, 0)
    return shifts, np.sqrt(weights**2 @ errors**2) / slopes
