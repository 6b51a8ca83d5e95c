"""Exact AUC and log loss over any number of rows, in bounded memory."""

import tempfile
from collections.abc import Iterator
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from longtail.data.settings import Settings

_RUN_LENGTH = 1 << 23


class LabelMetrics(Settings):
    """`auc` is None where the rows have only one class."""

    auc: float | None
    logloss: float


class Evaluation(Settings):
    """The metrics of each label over some rows."""

    rows: int
    metrics: dict[str, LabelMetrics]

    @property
    def score(self) -> float:
        """Higher is better: the mean AUC, or minus the mean log loss if an AUC is undefined."""
        aucs = [each.auc for each in self.metrics.values() if each.auc is not None]
        if len(aucs) == len(self.metrics):
            return float(np.mean(aucs))
        return -float(np.mean([each.logloss for each in self.metrics.values()]))


def probabilities(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """The scores that `predict` writes and that AUC ranks."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64))).astype(np.float32)


class BinaryMetrics:
    """Accumulates one label's metrics. Use it in a `with` block: it may hold temporary files."""

    def __init__(self, run_length: int = _RUN_LENGTH) -> None:
        self._positives, self._negatives = _SortedRuns(run_length), _SortedRuns(run_length)
        self._loss = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._positives.close()
        self._negatives.close()

    def add(self, logits: NDArray[np.float32], labels: NDArray[np.float32]) -> None:
        """Count (B,) logits against (B,) zeros and ones."""
        scores, positive = probabilities(logits), labels > 0
        self._positives.add(scores[positive])
        self._negatives.add(scores[~positive])
        wrong_way = np.where(positive, -logits, logits).astype(np.float64)
        self._loss += float(np.logaddexp(0, wrong_way).sum())

    def result(self) -> LabelMetrics:
        """The metrics so far. At least one row must have been added."""
        rows = self._positives.count + self._negatives.count
        return LabelMetrics(auc=self._auc(), logloss=self._loss / rows)

    def _auc(self) -> float | None:
        """The share of (positive, negative) pairs in the right order, a tie counting half."""
        pairs = self._positives.count * self._negatives.count
        halves = sum(
            int(np.searchsorted(negatives, positives, side).sum())
            for positives in self._positives
            for negatives in self._negatives
            for side in ("left", "right")
        )
        return halves / (2 * pairs) if pairs else None


class _SortedRuns:
    """Scores as sorted runs of bounded length. All runs but the last wait in temporary files."""

    def __init__(self, length: int) -> None:
        self.count = 0
        self._length = length
        self._recent = bytearray()
        self._spilled: list[IO[bytes]] = []

    def add(self, scores: NDArray[np.float32]) -> None:
        self.count += len(scores)
        self._recent += scores.tobytes()
        if len(self._recent) >= self._length * scores.itemsize:
            self._spilled.append(tempfile.TemporaryFile())  # noqa: SIM115
            self._spilled[-1].write(self._sorted_recent().data)
            self._recent = bytearray()

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        for file in self._spilled:
            file.seek(0)
            yield np.frombuffer(file.read(), np.float32)
        yield self._sorted_recent()

    def close(self) -> None:
        for file in self._spilled:
            file.close()

    def _sorted_recent(self) -> NDArray[np.float32]:
        return np.sort(np.frombuffer(self._recent, np.float32))
