"""Measures a trained model on files, or scores their rows. Runs and bundles share all of it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.data.batch import Batch, Floats
from longtail.data.encoding import encoded, targets_in, with_columns
from longtail.data.features import FeatureSpec, Targets
from longtail.data.features.near_duplicate_ids import Matching
from longtail.data.features.summaries import Summaries
from longtail.data.formats.options import Reading
from longtail.data.source import Source
from longtail.errors import InvalidValueError
from longtail.evaluation.evaluator import Evaluator
from longtail.evaluation.recall import KS
from longtail.run.results import Evaluation
from longtail.table.keys import KeyArray

Scores = Mapping[str, Floats]


class Scorer:
    """Reads data as its model's training data was read. A subclass runs the model."""

    def __init__(
        self, spec: FeatureSpec, reading: Reading, targets: Targets, summaries: Summaries
    ) -> None:
        self._spec, self._reading, self._targets, self._summaries = (
            spec,
            reading,
            targets,
            summaries,
        )

    def evaluate(
        self,
        data: Sequence[Any],
        *,
        group_by: str | None = None,
        ks: Sequence[int] = KS,
        skip_bad_rows: bool = False,
    ) -> Evaluation:
        """Measures the model on labelled data, with the run's weights and groups if it has them."""
        if not self._targets.labels:
            raise InvalidValueError(
                f"{self} came from lt.export and has no labels; measure what `predict` gives"
            )
        source = Source(data, self._reading, skip_bad_rows=skip_bad_rows)
        targets = targets_in(source, self._targets, group_by).as_they_come()
        with Evaluator(targets.labels, targets.regression, ks=ks) as evaluator:
            self._measure(
                encoded(source, self._spec, targets, matching=self._matching()), evaluator
            )
            result = evaluator.result()
        if not result.rows:
            raise InvalidValueError(f"{source} has no rows; there is nothing to evaluate")
        return result

    def predict(
        self,
        data: Sequence[Any],
        *,
        keep: Sequence[str] = (),
        outputs: Sequence[str] = (),
        skip_bad_rows: bool = False,
    ) -> Iterator[pa.RecordBatch]:
        """Scores rows in order: the `keep` columns, then each output (by default the labels').

        A kept column that is named like an output gets `_actual` added to its name. No rows give
        one empty batch.
        """
        source = Source(data, self._reading, skip_bad_rows=skip_bad_rows)
        names, features = self._choose(tuple(outputs))
        pairs = with_columns(source, self._spec, keep, features, self._matching(features))
        return _with_scores(((kept, self._score(rows, names)) for kept, rows in pairs), keep, names)

    def close(self) -> None:
        """Frees the model's rows now."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _matching(self, features: Collection[str] | None = None) -> Matching:
        return Matching(self._spec, self._known, self._summaries, features)

    def _choose(self, outputs: tuple[str, ...]) -> tuple[tuple[str, ...], Collection[str] | None]:
        """Checks some outputs, or picks the default ones. Also gives their features, if not all."""
        raise NotImplementedError

    def _score(self, batch: Batch, outputs: tuple[str, ...]) -> Scores:
        raise NotImplementedError

    def _measure(self, batches: Iterable[Batch], evaluator: Evaluator) -> None:
        raise NotImplementedError

    def _known(self, feature: str, keys: KeyArray) -> NDArray[np.bool_]:
        """Marks the keys of an id feature that have rows. In a compact table, all may."""
        raise NotImplementedError


def _with_scores(
    scored: Iterable[tuple[pa.RecordBatch, Scores]], keep: Sequence[str], outputs: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    names = [*(f"{name}_actual" if name in outputs else name for name in keep), *outputs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InvalidValueError(f"the output would have two columns {twice[0]!r}; ask for it once")
    empty = True
    for kept, scores in scored:
        yield pa.record_batch(
            [*map(kept.column, keep), *(_column(scores[n]) for n in outputs)], names
        )
        empty = False
    if empty:
        types = [pa.string()] * len(keep) + [pa.float32()] * len(outputs)
        yield pa.record_batch([pa.array([], kind) for kind in types], names)


def _column(values: NDArray[np.float32]) -> pa.Array:
    flat = pa.array(values.ravel())
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
