"""Accumulates the metrics of a model's labels: losses, AUC, calibration and recall."""

import contextlib
import math
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longtail.data.batch import Batch
from longtail.data.features.targets import NO_GROUP
from longtail.errors import InvalidValueError
from longtail.evaluation.auc import RUN_LENGTH, Auc, Floats, GroupAuc
from longtail.evaluation.recall import KS, MOST_QUERIES, Recall
from longtail.evaluation.scored import Part
from longtail.run.results import Bin, Evaluation, LabelMetrics

_BINS = 10
_CELLS = 1 << 16
Groups = NDArray[np.int64]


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


def probabilities(logits: Floats) -> Floats:
    """Turns logits into the scores that `predict` writes and that AUC ranks."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64))).astype(np.float32)


class BinaryMetrics:
    """AUC, log loss and calibration, and AUC by group if the rows come with groups.

    Use it in a `with` block: it may hold temporary files.
    """

    def __init__(self, run_length: int = RUN_LENGTH) -> None:
        self._auc, self._group_auc = Auc(run_length), GroupAuc(run_length)
        self._calibration = Calibration()
        self._loss = self._weight = 0.0
        self._grouped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._auc.close()
        self._group_auc.close()

    def add(
        self,
        logits: Floats,
        labels: Floats,
        weights: Floats | None = None,
        groups: Groups | None = None,
    ) -> None:
        """Count (B,) logits against (B,) zeros and ones."""
        wrong_way = np.where(labels > 0, -logits, logits).astype(np.float64)
        self._add(probabilities(logits), np.logaddexp(0, wrong_way), labels, weights, groups)

    def add_probabilities(
        self,
        scores: Floats,
        labels: Floats,
        weights: Floats | None = None,
        groups: Groups | None = None,
    ) -> None:
        """Count (B,) probabilities. One rounded to 0 or 1 is taken as half a step inside."""
        chance = np.where(labels > 0, scores, 1 - scores.astype(np.float64))
        losses = -np.log(np.maximum(chance, np.where(labels > 0, 2.0**-150, 2.0**-25)))
        self._add(np.ascontiguousarray(scores), losses, labels, weights, groups)

    def _add(
        self,
        scores: Floats,
        losses: NDArray[Any],
        labels: Floats,
        weights: Floats | None,
        groups: Groups | None,
    ) -> None:
        weights = np.ones_like(scores) if weights is None else weights
        self._auc.add(scores, labels > 0, weights)
        if groups is not None:
            self._grouped, rows = True, groups != NO_GROUP
            self._group_auc.add(scores[rows], labels[rows] > 0, weights[rows], groups[rows])
        self._calibration.add(scores, labels, weights)
        self._loss += float((losses * weights).sum())
        self._weight += float(weights.sum(dtype=np.float64))

    def result(self) -> LabelMetrics:
        """The metrics so far. Rows of some weight must have been added."""
        by_group: dict[str, Any] = {}
        if self._grouped:
            by_group["group_auc"], by_group["groups"] = self._group_auc.result()
        return LabelMetrics(
            auc=self._auc.result(),
            logloss=self._loss / self._weight,
            calibration=self._calibration.ratio(),
            curve=self._calibration.curve(),
            **by_group,
        )


class RegressionMetrics:
    """RMSE, MAE, R² and calibration."""

    def __init__(self) -> None:
        self._calibration = Calibration(centred=True)
        self._origin: float | None = None  # Sums are taken from here, so that they do not cancel.
        self._sums = np.zeros(5)

    def add(self, values: Floats, labels: Floats, weights: Floats | None = None) -> None:
        """Count (B,) predictions against (B,) labels."""
        weights = np.ones_like(values) if weights is None else weights
        self._calibration.add(values, labels, weights)
        if self._origin is None:
            self._origin = float(labels[0])
        error, label = values.astype(np.float64) - labels, labels.astype(np.float64) - self._origin
        terms = (np.ones_like(error), error**2, np.abs(error), label, label**2)
        self._sums += (np.stack(terms) * weights).sum(axis=1)

    def result(self) -> LabelMetrics:
        """The metrics so far. Rows of some weight must have been added."""
        squared, absolute, mean, mean_square = (self._sums[1:] / self._sums[0]).tolist()
        variance = mean_square - mean**2
        return LabelMetrics(
            rmse=math.sqrt(squared),
            mae=absolute,
            r2=1 - squared / variance if variance > 0 else None,
            calibration=self._calibration.ratio(),
            curve=self._calibration.curve(),
        )


class Evaluator:
    """Accumulates an `Evaluation`. Use it in a `with` block: it may hold temporary files.

    Args:
        regression: those of the labels that are numbers.
        ks, queries: for recall@k, the ks, and the most positive rows to rank for.
        kept: a list to add every row's scores to.
    """

    def __init__(
        self,
        labels: Sequence[str],
        regression: Collection[str] = (),
        *,
        ks: Sequence[int] = KS,
        queries: int = MOST_QUERIES,
        kept: list[Part] | None = None,
    ) -> None:
        self._open, self._kept = contextlib.ExitStack(), kept
        self._labels: dict[str, BinaryMetrics | RegressionMetrics] = {
            name: RegressionMetrics()
            if name in regression
            else self._open.enter_context(BinaryMetrics())
            for name in labels
        }
        self._has_binary = not set(labels) <= set(regression)
        self._ks, self._queries = sorted(set(ks)), queries
        self._recalls: dict[str, Recall] = {}
        self._rows, self._weightless = 0, True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def add(self, values: Floats, batch: Batch, *, logits: bool = True) -> None:
        """Count (B, T) predictions. Binary labels' are logits, or else probabilities."""
        self.add_rows(values, batch.labels, batch.sample_weights, batch.groups, logits=logits)

    def add_rows(
        self,
        values: Floats,
        labels: Floats,
        weights: Floats | None = None,
        groups: Groups | None = None,
        *,
        logits: bool = True,
    ) -> None:
        """Count (B, T) predictions as `add` does, given a batch's arrays in place of the batch."""
        if groups is not None and not self._has_binary:
            raise InvalidValueError(
                "AUC by group needs a binary label, and these are all numbers; leave out "
                "--group-by or data.group"
            )
        self._rows += len(labels)
        if self._kept is not None:
            binary = [logits and isinstance(one, BinaryMetrics) for one in self._labels.values()]
            self._kept.append((np.where(binary, probabilities(values), values), labels, weights))
        self._weightless &= weights is not None and not weights.any()
        for metrics, value, label in zip(self._labels.values(), values.T, labels.T, strict=True):
            if isinstance(metrics, RegressionMetrics):
                metrics.add(value, label, weights)
            else:
                (metrics.add if logits else metrics.add_probabilities)(
                    value, label, weights, groups
                )

    def add_towers(
        self, users: Floats, items: Floats, ids: NDArray[np.uint64], batch: Batch
    ) -> None:
        """Count two towers' (B, K) vectors for recall@k. `ids` are the items' `Batch.hashes`."""
        weights = 1 if batch.sample_weights is None else batch.sample_weights
        for (name, metrics), label in zip(self._labels.items(), batch.labels.T, strict=True):
            if isinstance(metrics, BinaryMetrics):
                recall = self._recalls.setdefault(name, Recall(self._queries))
                recall.add(users, items, ids, label * weights)

    def result(self) -> Evaluation:
        """The metrics so far; none if there were no rows."""
        if self._rows and self._weightless:
            raise InvalidValueError(
                f"all {self._rows:,} rows to measure have a weight of 0; check the weight column"
            )
        results = {name: each.result() for name, each in self._labels.items() if self._rows}
        for name, recall in self._recalls.items():
            shares, candidates = recall.result(self._ks)
            if shares:
                found = {"recall": shares, "candidates": candidates}
                results[name] = results[name].model_copy(update=found)
        return Evaluation(rows=self._rows, metrics=results)
