"""The metrics of all of a model's labels."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from longtail.data.batch import Batch
from longtail.errors import InvalidValueError
from longtail.evaluation.auc import Floats
from longtail.evaluation.labels import BinaryMetrics, Groups, RegressionMetrics
from longtail.evaluation.recall import KS, MOST_QUERIES, Recall
from longtail.run.results import Evaluation


class Evaluator:
    """Accumulates an `Evaluation`. Use it in a `with` block: it may hold temporary files.

    Args:
        regression: those of the labels that are numbers.
        ks, queries: for recall@k, the ks, and the most positive rows to rank for.
    """

    def __init__(
        self,
        labels: Sequence[str],
        regression: Collection[str] = (),
        *,
        ks: Sequence[int] = KS,
        queries: int = MOST_QUERIES,
    ) -> None:
        self._open = contextlib.ExitStack()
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
        """As `add`, with the parts of a batch."""
        if groups is not None and not self._has_binary:
            raise InvalidValueError(
                "AUC by group needs a binary label, and these are all numbers; leave out "
                "--group-by or data.group"
            )
        self._rows += len(labels)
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
