"""Measures a trained model on files, or scores their rows. Runs and bundles share all of it."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.data.batch import Batch, Floats
from longtail.data.cells import as_text
from longtail.data.chunk import Chunk
from longtail.data.context.catalogue import Described, Events
from longtail.data.context.completion import Completion, KeyCounts, Stores
from longtail.data.context.spec import ContextSpec, features_of
from longtail.data.context.store import events_in
from longtail.data.encoding import targets_in, with_columns
from longtail.data.features import FeatureSpec, Id, IdList, Targets
from longtail.data.features.near_duplicate_ids import Matching
from longtail.data.features.summaries import Summaries
from longtail.data.formats.options import Reading
from longtail.data.prefetch import in_parallel
from longtail.data.source import Source
from longtail.errors import InvalidValueError, LongtailError, LongtailWarning
from longtail.evaluation import ranking
from longtail.evaluation.evaluator import Evaluator
from longtail.evaluation.recall import KS
from longtail.evaluation.scored import Scored, by_label
from longtail.evaluation.values import Texts, as_cells, features_by_column, texts_in
from longtail.run.results import Evaluation
from longtail.serving.retrieval.retriever import NO_RETRIEVER, Retriever
from longtail.table.keys import KeyArray
from longtail.wording import listed

T = TypeVar("T")
Scores = Mapping[str, Floats]
Cells = dict[str, pa.Array]
"""Some raw columns, as text."""

_QUERIES = 2048


class _Kept(NamedTuple):
    """What `row_by_row` collects, batch by batch."""

    columns: Sequence[str]
    cells: list[Cells]
    scores: list[Any]


class Scorer:
    """Reads data as its model's training data was read. A subclass runs the model.

    Attributes:
        trained_rows: about how many different rows the model has learned, if that is known.
    """

    trained_rows: int | None = None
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
        return self._evaluated(data, group_by, ks, skip_bad_rows)

    def row_by_row(
        self,
        data: Sequence[Any],
        keep: Sequence[str] = (),
        *,
        group_by: str | None = None,
        ks: Sequence[int] = (),
        skip_bad_rows: bool = False,
    ) -> tuple[dict[str, Scored], Cells, Evaluation]:
        """Does what `evaluate` does, and keeps every score and the `keep` columns too."""
        kept = _Kept(keep, [], [])
        evaluation = self._evaluated(data, group_by, ks, skip_bad_rows, kept)
        if self.context.catalogue:
            ones = np.ones(len(ranks := np.concatenate(kept.scores)))
            scored = {self._item: Scored("ranking", ranks, ones, ones)}
        else:
            scored = by_label(kept.scores, self.labels, self._targets.regression)
        cells = {name: pa.concat_arrays([one[name] for one in kept.cells]) for name in keep}
        return scored, cells, evaluation

    def _evaluated(
        self,
        data: Sequence[Any],
        group_by: str | None,
        ks: Sequence[int],
        skip_bad_rows: bool,
        kept: _Kept | None = None,
    ) -> Evaluation:
        keep, scores = (kept.columns, kept.scores) if kept else ((), None)

        def rows(pairs: Iterable[tuple[Cells, T]]) -> Iterator[T]:
            for cells, some in pairs:
                if kept:
                    kept.cells.append(cells)
                yield some

        if self.context.catalogue:
            source = Source(data, self.reading, skip_bad_rows=skip_bad_rows)
            if group_by:
                raise InvalidValueError("--group-by gives an AUC, and a next-item model has none")
            events, ranker = rows(self._events(source, keep)), self.retriever.ranker
            return ranking.measure(ranker, self._item, events, ks or ranking.KS, scores)
        pairs = self.labelled(data, group_by=group_by, keep=keep, skip_bad_rows=skip_bad_rows)
        regression = self._targets.regression
        with Evaluator(self.labels, regression, ks=ks or KS, kept=scores) as evaluator:
            self._measure(rows(pairs), evaluator)
            return evaluator.result()

    def scored(self, batch: Batch) -> dict[str, Scored]:
        """Scores one of `labelled`'s batches."""
        part = self.scores(batch), batch.labels, batch.sample_weights
        return by_label([part], self.labels, self._targets.regression)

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
        joined = {name: self.reader_of(name) for name in self._joined(source, keep)}
        keep = [name for name in keep if name not in joined]
        pairs, rows = with_columns(source, plan.spec, keep, None, self._matching(plan), targets), 0
        with contextlib.closing(pairs):
            for cells, batch in pairs:
                rows += len(batch)
                whole, own = plan.fill(batch, stores), {n: as_text(cells[n]) for n in keep}
                yield own | {name: read(whole) for name, read in joined.items()}, whole
        self._warn_of_unknown_keys(stores)
        if not rows:
            raise InvalidValueError(f"{source} has no rows; there is nothing to evaluate")

    def _joined(self, source: Source, columns: Iterable[str]) -> list[str]:
        """Those of some columns that the rows lack, and that a side table supplies."""
        supplied = {name for join in self.context.joins for name in join.columns}
        return [name for name in columns if name in supplied and not source.find(name)]

    def reader_of(
        self, column: str, spec: FeatureSpec | None = None
    ) -> Callable[[Batch], pa.Array]:
        """Makes what tells a joined column's values from the model's batches, or `spec`'s."""
        spec = spec or self.spec
        texts: Texts = {}
        if (name := features_by_column(spec).get(column)) is None:
            raise InvalidValueError(
                f"the model does not keep the values of the joined column {column!r}; add that "
                "column to the data"
            )
        if isinstance(feature := spec.features[name], Id | IdList):
            with contextlib.suppress(LongtailError, OSError):  # The file may have changed.
                texts = texts_in(self._side_chunks(column), name, feature)
        return partial(as_cells, spec, name, texts=texts, mark=self.reading.mark or ".")

    def _side_chunks(self, column: str) -> Iterable[Chunk]:
        """Reads a joined column as it was written, if its file is at hand."""
        return ()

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
        joined = {name: self._reader_of_events(name) for name in self._joined(source, keep)}
        keep = [name for name in keep if name not in joined]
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
                kept = {name: as_text(cells[name]).take(some) for name in keep}
                yield kept | {name: read(events) for name, read in joined.items()}, events
        if not count:
            raise InvalidValueError(f"{source} has no rows; there is nothing to evaluate")

    def _reader_of_events(self, column: str) -> Callable[[Events], pa.Array]:
        """Makes what tells a column that is joined to the events' users or to their items."""
        assert self.context.history
        of_users = features_of(self.context.history.user, self.spec, self.context.joins)
        described = Described(self.spec, self.context, of_users)
        read = self.reader_of(column, described.spec)
        if features_by_column(described.spec)[column] in of_users:
            return lambda some: read(described(some.following[:0], self._stores, some.users))
        return lambda some: read(described(some.following, self._stores))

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
