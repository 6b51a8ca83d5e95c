"""Measures a trained model on files, or scores their rows. Runs and bundles share all of it."""

import contextlib
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.data.batch import Batch, Floats
from longtail.data.cells import as_text
from longtail.data.context.catalogue import Events
from longtail.data.context.completion import Completion, KeyCounts, Stores
from longtail.data.context.spec import ContextSpec
from longtail.data.context.store import events_in
from longtail.data.encoding import targets_in, with_columns
from longtail.data.features import FeatureSpec, Id, Targets
from longtail.data.features.near_duplicate_ids import Matching
from longtail.data.features.summaries import Summaries
from longtail.data.formats.options import Reading
from longtail.data.prefetch import in_parallel
from longtail.data.source import Source
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.evaluation import ranking
from longtail.evaluation.evaluator import Evaluator
from longtail.evaluation.recall import KS
from longtail.evaluation.scored import Scored
from longtail.run.results import Evaluation
from longtail.serving.retrieval.retriever import NO_RETRIEVER, Retriever
from longtail.table.keys import KeyArray
from longtail.wording import listed

T = TypeVar("T")
Scores = Mapping[str, Floats]
Cells = dict[str, pa.Array]
"""Some raw columns, as text."""

_QUERIES = 2048


class Scorer:
    """Reads data as its model's training data was read. A subclass runs the model."""

    _at_once = 1  # How many threads `predict` calls `_score` from.

    def __init__(
        self,
        spec: FeatureSpec,
        reading: Reading,
        targets: Targets,
        summaries: Summaries,
        context: ContextSpec,
        stores: Stores,
    ) -> None:
        self.spec, self.reading, self._targets = spec, reading, targets
        self._summaries, self.context, self._stores = summaries, context, stores

    def evaluate(
        self,
        data: Sequence[Any],
        *,
        group_by: str | None = None,
        ks: Sequence[int] = (),
        skip_bad_rows: bool = False,
    ) -> Evaluation:
        """Measures the model on labelled data, with the run's weights and groups if it has them.

        A row's history has the stored events and the data's own, from before the row's time.
        """
        if self.context.catalogue:
            source = Source(data, self.reading, skip_bad_rows=skip_bad_rows)
            return self._rank(source, ks or ranking.KS, group_by)
        pairs = self.labelled(data, group_by=group_by, skip_bad_rows=skip_bad_rows)
        with Evaluator(self.labels, self._targets.regression, ks=ks or KS) as evaluator:
            self._measure((batch for _, batch in pairs), evaluator)
            return evaluator.result()

    def row_by_row(
        self, data: Sequence[Any], keep: Sequence[str] = (), *, skip_bad_rows: bool = False
    ) -> tuple[dict[str, Scored], Cells]:
        """Scores the rows as `evaluate` does, and keeps every score and the `keep` columns."""
        kept: list[Cells] = []

        def rows(pairs: Iterable[tuple[Cells, T]]) -> Iterator[T]:
            for cells, some in pairs:
                kept.append(cells)
                yield some

        if self.context.catalogue:
            pairs = self._events(Source(data, self.reading, skip_bad_rows=skip_bad_rows), keep)
            ranker = self.retriever.ranker
            ranks = np.concatenate(
                [ranking.ranks_of(ranker, one, k=1)[:, 0] for one in rows(pairs)]
            )
            scored = {
                self._item: Scored("ranking", ranks, np.ones(len(ranks)), np.ones(len(ranks)))
            }
        else:
            scored = self.scored(rows(self.labelled(data, keep=keep, skip_bad_rows=skip_bad_rows)))
        return scored, {name: pa.concat_arrays([one[name] for one in kept]) for name in keep}

    def scored(self, batches: Iterable[Batch]) -> dict[str, Scored]:
        """Scores some of `labelled`'s batches."""
        parts = [
            (
                self.scores(b),
                b.labels,
                np.ones(len(b)) if b.sample_weights is None else b.sample_weights,
            )
            for b in batches
        ]
        values, labels, weights = (
            np.concatenate(x, dtype=np.float64) for x in zip(*parts, strict=True)
        )
        if not weights.any():
            raise InvalidValueError("all the rows have a weight of 0; check the weight column")
        regression = self._targets.regression
        return {
            name: Scored("regression" if name in regression else "binary", own, truth, weights)
            for name, own, truth in zip(self.labels, values.T, labels.T, strict=True)
        }

    @property
    def labels(self) -> tuple[str, ...]:
        if not self._targets.labels:
            raise InvalidValueError(
                f"{self} came from lt.export and has no labels; measure what `predict` gives"
            )
        return self._targets.labels

    def labelled(
        self,
        data: Sequence[Any],
        *,
        group_by: str | None = None,
        keep: Sequence[str] = (),
        skip_bad_rows: bool = False,
    ) -> Iterator[tuple[Cells, Batch]]:
        """Yields whole rows with their labels, whose histories have the data's earlier events."""
        source = Source(data, self.reading, skip_bad_rows=skip_bad_rows)
        targets = targets_in(source, self._targets, group_by).as_they_come()
        plan, stores, clock = self._plan(source, None)
        if clock.time:
            targets = targets.timed_by(clock)
            source.require([*plan.columns, *targets.columns])
            own = events_in(source, self.context, targets)
            stores = stores._replace(pasts=[*stores.pasts, own])
        elif plan.clock:
            message = (
                f"{source} has no column {plan.clock.time!r}, so each row's history has all the "
                "stored events; if those include its own or later ones, the figures are too good"
            )
            warnings.warn(message, LongtailWarning, stacklevel=2)
        return self._completed(source, plan, stores, targets, keep)

    def unlabelled(
        self, data: Sequence[Any], keep: Iterable[str], *, skip_bad_rows: bool = False
    ) -> Iterator[tuple[Cells, Batch]]:
        """Yields whole rows as `predict` reads them, with those of `keep` that the data has."""
        source = Source(data, self.reading, skip_bad_rows=skip_bad_rows)
        return self._completed(source, *self._plan(source, None), [*filter(source.find, keep)])

    def _completed(
        self,
        source: Source,
        plan: Completion,
        stores: Stores,
        targets: Targets,
        keep: Sequence[str],
    ) -> Iterator[tuple[Cells, Batch]]:
        pairs, rows = with_columns(source, plan.spec, keep, None, self._matching(plan), targets), 0
        with contextlib.closing(pairs):
            for cells, batch in pairs:
                rows += len(batch)
                yield {name: as_text(cells[name]) for name in keep}, plan.fill(batch, stores)
        self._warn_of_unknown_keys(stores)
        if not rows:
            raise InvalidValueError(f"{source} has no rows; there is nothing to evaluate")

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
        source = Source(data, self.reading, skip_bad_rows=skip_bad_rows)
        if self.context.catalogue and not outputs:
            raise InvalidValueError("a next-item model has no label to predict; use `recommend`")
        names, features = self._choose(tuple(outputs))
        plan, stores, clock = self._plan(source, features)
        pairs = with_columns(source, plan.spec, keep, plan.only, self._matching(plan), clock)

        def score(kept: pa.RecordBatch, rows: Batch) -> tuple[pa.RecordBatch, Scores]:
            return kept, self._score(plan.fill(rows, stores), names)

        def scored() -> Iterator[tuple[pa.RecordBatch, Scores]]:
            if self._at_once > 1:
                yield from in_parallel((partial(score, *pair) for pair in pairs), self._at_once)
            else:
                yield from starmap(score, pairs)
            self._warn_of_unknown_keys(stores)

        return _with_scores(scored(), keep, names)

    @property
    def retriever(self) -> Retriever:
        """What finds items, if the model can."""
        raise InvalidValueError(NO_RETRIEVER)

    def users_in(self, data: Sequence[Any]) -> Iterator[tuple[pa.Array, Batch]]:
        """Yields the data's users as it writes them, beside their keys."""
        user = self.retriever.user
        spec = FeatureSpec(features={user: Id()})
        for kept, batch in with_columns(Source(data, self.reading), spec, [user]):
            yield kept.column(0), batch

    def _rank(self, source: Source, ks: Sequence[int], group_by: str | None) -> Evaluation:
        """Measures how high each row's item ranks, after all that its user had seen before."""
        if group_by:
            raise InvalidValueError("--group-by gives an AUC, and a next-item model has none")
        events = (some for _, some in self._events(source))
        return ranking.measure(self.retriever.ranker, self._item, events, ks)

    @property
    def _item(self) -> str:
        assert self.context.history
        return self.context.history.item

    def _events(self, source: Source, keep: Sequence[str] = ()) -> Iterator[tuple[Cells, Events]]:
        """Yields the rows that have an item, each with all that its user had seen before."""
        retriever, history, count = self.retriever, self.context.history, 0
        assert history
        source.require([history.user, history.item, history.time])
        own = events_in(source, self.context, Targets())
        spec = FeatureSpec(features={history.user: Id(), history.item: Id()})
        for cells, batch in with_columns(source, spec, keep, labels=history.clock):
            assert batch.times is not None
            if np.isnan(batch.times).any():
                raise InvalidValueError(
                    f"a row of {source} has no {history.time}, so its history is unknown"
                )
            having = np.flatnonzero(np.diff(batch.bounds(1)))
            for start in range(0, len(having), _QUERIES):
                rows = batch.take(some := having[start : start + _QUERIES])
                users, count = rows.bag(0)[:2], count + len(rows)
                events = Events.of(*retriever.seen(*users, rows.times, own), rows.bag(1)[0], users)
                yield {name: as_text(cells[name]).take(some) for name in keep}, events
        if not count:
            raise InvalidValueError(f"{source} has no rows; there is nothing to evaluate")

    def close(self) -> None:
        """Frees the model's rows now."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _plan(
        self, source: Source, features: Collection[str] | None
    ) -> tuple[Completion, Stores, Targets]:
        """Gives the way to complete a source's rows, and what reads their times if those count."""
        context = self.context
        plan = Completion(self.spec, context, context.carried(source.find), features)
        clock = targets_in(source, plan.clock or Targets())
        return plan, self._stores._replace(counts=KeyCounts(len(context.joins))), clock

    def _warn_of_unknown_keys(self, stores: Stores) -> None:
        assert stores.counts
        for join, (rows, unknown) in zip(self.context.joins, stores.counts.each, strict=True):
            if unknown:
                message = (
                    f"the side table lacks the {join.key} of {unknown:,} of the {rows:,} rows, so "
                    f"{listed(list(join.columns), 3)} are missing there; export --join refreshes it"
                )
                warnings.warn(message, LongtailWarning, stacklevel=2)

    def _matching(self, plan: Completion) -> Matching:
        return Matching(plan.spec, self._known, self._summaries, plan.only)

    def _choose(self, outputs: tuple[str, ...]) -> tuple[tuple[str, ...], Collection[str] | None]:
        """Checks some outputs, or picks the default ones. Also gives their features, if not all."""
        raise NotImplementedError

    def scores(self, batch: Batch) -> Floats:
        """Gives (B, T): each label's probability or value, for rows that have every feature."""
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
