"""Evaluate and predict with a model that is in training, or that is loaded from a run folder."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from longtail.data.batch import Batch
from longtail.data.settings import suggest
from longtail.data.source import Source
from longtail.data.stream import encoded
from longtail.errors import InvalidValueError
from longtail.files import PathLike
from longtail.models.recommender import Recommender
from longtail.training.folder import RunFolder
from longtail.training.metrics import BinaryMetrics, Evaluation, probabilities

_BATCH_SIZE = 2048


def logits_of(model: Recommender, rows: Batch) -> NDArray[np.float32]:
    """(B, T) logits in evaluation mode, in which an id with no row reads as zeros."""
    model.eval()
    with torch.no_grad():
        logits = torch.cat([model(batch) for batch in rows.split(_BATCH_SIZE)])
    if not logits.isfinite().all():
        raise InvalidValueError("the model's scores are not finite; train with a lower lr")
    return logits.numpy()


def evaluate(model: Recommender, batches: Iterable[Batch], labels: Sequence[str]) -> Evaluation:
    """The metrics of each label."""
    rows = 0
    with contextlib.ExitStack() as stack:
        metrics = {label: stack.enter_context(BinaryMetrics()) for label in labels}
        for batch in batches:
            rows += len(batch)
            columns = zip(metrics.values(), logits_of(model, batch).T, batch.labels.T, strict=True)
            for metric, logits, truth in columns:
                metric.add(logits, truth)
        results = {label: metric.result() for label, metric in metrics.items() if rows}
    return Evaluation(rows=rows, metrics=results)


class TrainedRun:
    """The best model of a run folder, ready for new data."""

    def __init__(self, path: PathLike) -> None:
        folder = RunFolder(path)
        self.config = folder.read_config()
        self.model = self.config.build_model()
        folder.load_best(self.config, self.model)

    def evaluate(self, paths: Sequence[Path]) -> Evaluation:
        """The metrics on labelled files."""
        source, labels = Source(paths, self.config.data.format), self.config.data.labels
        result = evaluate(self.model, encoded(source, self.config.spec, labels), labels)
        if not result.rows:
            raise InvalidValueError(f"{source} has no rows; there is nothing to evaluate")
        return result

    def predict(
        self, paths: Sequence[Path], *, keep: Sequence[str] = (), outputs: Sequence[str] = ()
    ) -> Iterator[pa.RecordBatch]:
        """In input order, the `keep` columns and a probability for each output (by default all).

        The files need no labels. A kept column that is named like an output gets `_actual` added
        to its name. Files with no rows give one empty batch.
        """
        source, spec = Source(paths, self.config.data.format), self.config.spec
        picked = self._pick(outputs)
        names = _column_names(keep, [self.config.data.labels[index] for index in picked])
        empty = True
        for chunk in source.chunks([*spec.columns, *keep]):
            scores = probabilities(logits_of(self.model, spec.encode(chunk)))
            yield pa.record_batch([*map(chunk.cells.column, keep), *scores.T[picked]], names)
            empty = False
        if empty:
            types = [pa.string()] * len(keep) + [pa.float32()] * len(picked)
            yield pa.record_batch([pa.array([], kind) for kind in types], names)

    def _pick(self, outputs: Sequence[str]) -> list[int]:
        labels = self.config.data.labels
        for name in outputs:
            if name not in labels:
                raise InvalidValueError(f"the run has no output {name!r}; {suggest(name, labels)}")
        return [labels.index(name) for name in outputs or labels]


def _column_names(keep: Sequence[str], outputs: Sequence[str]) -> list[str]:
    names = [*(f"{name}_actual" if name in outputs else name for name in keep), *outputs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InvalidValueError(f"the output would have two columns {twice[0]!r}; ask for it once")
    return names
