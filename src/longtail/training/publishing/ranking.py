"""Measures how well scores order the labels, and whether two models differ beyond chance."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from longtail.data.batch import Doubles, Floats
from longtail.data.rank_statistics import auc_terms, rank_correlation
from longtail.models.schema import Task

TOLERANCE = 0.01  # Of AUC.

_FEWEST_OF_A_CLASS = 10
_ALIKE = 0.98  # A rank correlation at which two models' AUCs are within about that.
_FAR = math.log(2)  # In log odds, or for regression in the label's standard deviations.


class Objection(NamedTuple):
    """Why a version is held back, for people and for the log."""

    reason: str
    figures: dict[str, Any]


class Ranking:
    """One label's AUC, as a mean with a term for each row, so that differences have an error.

    For a regression label it is the like figure: a half, plus half the rank correlation.

    Attributes:
        lift: the AUC less a half; 0 if the labels hardly vary.
    """

    def __init__(self, scores: Floats, labels: Floats) -> None:
        self._terms: Doubles | None = None
        self.lift = 0.0
        if np.count_nonzero(labels != np.median(labels)) >= _FEWEST_OF_A_CLASS:
            self._terms = auc_terms(scores, labels)
            self.lift = float(self._terms.mean())

    @property
    def auc(self) -> float:
        return round(0.5 + self.lift, 4)

    def error(self, other: "Ranking | None" = None) -> float:
        """The standard error of the lift, or of its difference from another on the same rows."""
        if self._terms is None:
            return math.inf
        terms = self._terms if other is None or other._terms is None else self._terms - other._terms
        return float(terms.std() / math.sqrt(len(terms)))

    @property
    def is_telling(self) -> bool:
        """Whether the scores are surely better than chance."""
        return self.lift > 4 * self.error()


def rankings(scores: Floats, labels: Floats) -> list[Ranking]:
    """Makes a `Ranking` for each column of (rows, labels) arrays."""
    return [Ranking(*pair) for pair in zip(scores.T, labels.T, strict=True)]


def _distance(task: Task, one: float, other: float) -> float:
    """Between two means of a label, or of its scores, in the unit of `_FAR`."""
    if task.regression:
        return abs(one - other) / task.std
    odds = [max(mean, 1e-9) / max(1 - mean, 1e-9) for mean in (one, other)]
    return abs(math.log(odds[0] / odds[1]))


def moved(
    tasks: Sequence[Task], now: Floats, served: Floats, rows: str, labels: Floats | None = None
) -> Objection | None:
    """Objects if a label's mean score is far from what it was.

    Given `labels` that can be trusted, it must be far from their mean too, and further than it was.
    """
    for place, task in enumerate(tasks):
        ours, theirs = float(now[:, place].mean()), float(served[:, place].mean())
        if labels is not None:
            rate = float(labels[:, place].mean())
            if _distance(task, ours, rate) <= max(_FAR, _distance(task, theirs, rate)):
                continue
        if _distance(task, ours, theirs) > _FAR:
            return Objection(
                f"its mean score for {task.name!r} on {len(now):,} {rows} is {ours:.3g}, where "
                f"the served model's is {theirs:.3g}",
                {"label": task.name, "mean": ours, "served_mean": theirs},
            )
    return None


def reordered(tasks: Sequence[Task], now: Floats, served: Floats, rows: str) -> Objection | None:
    """Objects unless the scores move so little that no label is needed to judge them."""
    for task, ours, theirs in zip(tasks, now.T, served.T, strict=True):
        if (alike := rank_correlation(ours, theirs)) < _ALIKE:
            return Objection(
                f"its scores for {task.name!r} on {len(now):,} {rows} have a rank correlation of "
                f"only {alike:.3f} with the served model's",
                {"label": task.name, "correlation": float(alike)},
            )
    return moved(tasks, now, served, rows)


def fell(
    tasks: Sequence[Task], labels: Floats, now: Floats, before: Floats, rows: str
) -> Objection | None:
    """Objects if a label's AUC is clearly lower than with the scores from `before`."""
    for task, ours, theirs in zip(
        tasks, rankings(now, labels), rankings(before, labels), strict=True
    ):
        if theirs.lift - ours.lift > max(TOLERANCE, 3 * ours.error(theirs)):
            return worse(task, ours, theirs, f"{len(now):,} {rows}")
    return None


def worse(task: Task, ours: Ranking, theirs: Ranking, rows: str, why: str = "") -> Objection:
    """Makes an objection that gives both AUCs."""
    return Objection(
        f"its AUC for {task.name!r} on {rows} is {ours.auc:.3f}, where the served model's is "
        f"{theirs.auc:.3f}{why}",
        {"label": task.name, "auc": ours.auc, "served_auc": theirs.auc},
    )
