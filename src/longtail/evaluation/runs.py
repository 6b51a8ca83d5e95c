"""Scores files with the best model of a run folder."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from longtail.bundle.directory import Origin
from longtail.config.run import ResolvedConfig
from longtail.data.batch import Batch, Floats
from longtail.data.chunk import Chunk
from longtail.data.context.sides import Side
from longtail.data.context.spec import SideTable
from longtail.data.context.store import LEAST_KEPT, ContextStore
from longtail.data.formats.reader import folded
from longtail.data.source import Data
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.evaluation.evaluator import Evaluator
from longtail.evaluation.model import as_scores, logits_of, measure, ranker_of
from longtail.evaluation.scorer import Scorer, Scores
from longtail.files import PathLike
from longtail.models.next_item import NextItemModel
from longtail.run import context as saved
from longtail.run.folder import RunFolder
from longtail.run.state import TrainerState
from longtail.run.storage import Storage
from longtail.serving.retrieval.retriever import Retriever
from longtail.table.keys import KeyArray
from longtail.table.table import Table
from longtail.wording import listed, suggest


class TrainedRun(Scorer):
    """The best model of a run folder, ready for new data.

    Its tables are stored as they were in training, unless `memory` or `spill` say otherwise.
    """

    def __init__(self, path: PathLike, memory: str | None = None, spill: str | None = None) -> None:
        folder = RunFolder(path)
        self.config = folder.read_config()
        data, context = self.config.data, self.config.context
        options = self.config.storage.usable_here().with_flags(memory, spill)
        self.store = saved.new_store(self.config, options)
        read = self.config.spec, data.reading, data.targets, data.summaries
        super().__init__(*read, context, self.store.stores)
        self.model = self.config.build_model()
        self._storage = Storage(options.beside(context)[0], self.model, folder.path)
        report = folder.load_best(self.config, self.model)
        self._storage.enforce_budget()
        saved.load(folder.context, self.store.records)
        if isinstance(self.model, NextItemModel):
            self.model.store = self.store
        best = (state := TrainerState.of(report.extra, report.version)).best
        if self.store.catalogue:  # Its samples are whole sequences.
            self.trained_rows = int(self.store.catalogue.arrays[1].sum())
        elif not self.config.warm_start:  # Whose rows are not counted.
            self.trained_rows = state.samples // state.position.epoch
        metrics = best.valid.metrics if best else {}
        auc = {label: round(each.auc, 4) for label, each in metrics.items() if each.auc is not None}
        ndcg = {item: round(each.score(), 4) for item, each in metrics.items() if each.ranking}
        step = best.step if best else None
        self.origin = Origin(step=step, auc=auc, ndcg=ndcg, rows=self.trained_rows)

    @functools.cached_property
    def retriever(self) -> Retriever:
        if not isinstance(self.model, NextItemModel):
            return super().retriever
        return Retriever(ranker_of(self.model), self.spec, self.context, self._stores)

    def refresh(self, table: SideTable, frame: Data = None) -> list[str]:
        """Replaces a side table with a newer edition, in memory alone, and says what changed."""
        store, lines = self.store, []
        for number, side in self._edition_of(table, frame).items():
            newer = store.encoded(number, side)
            kept, keys = store.kept_share(number, newer), len(newer.keys())
            store.sides[number] = newer
            if kept < LEAST_KEPT:
                message = (
                    f"{side} has only {kept:.0%} of the keys of the table that it replaces; the "
                    "others are now unknown. Is it whole, and are its keys written as before?"
                )
                warnings.warn(message, LongtailWarning, stacklevel=2)
            lines.append(
                f"Joined {side} on {side.key}: {keys:,} keys, and {kept:.1%} of the old ones"
            )
        return lines

    def _edition_of(self, table: SideTable, frame: Data) -> dict[int, Side]:
        """Finds the joins that a table fits, by their numbers. One file may be joined twice."""
        data, path = self.config.data, table.path
        keys = [join.key for join in data.joined]
        numbers = [n for n, key in enumerate(keys) if folded(table.key or key) == folded(key)]
        if not numbers:
            hint = suggest(table.key or "", keys) if keys else "train it with --join"
            raise InvalidValueError(f"the run has no such side table to refresh; {hint}")
        sides, errors, skip = {}, [], data.skip_bad_rows
        for number in numbers:
            old = data.join[number]
            old = old.model_copy(update={"column": table.column or old.column})
            try:
                sides[number] = self.store.side(number, old, path or frame, skip_bad_rows=skip)
            except InvalidValueError as error:
                errors.append(f"as the table on {keys[number]!r}, {error}")
        if not sides:
            raise InvalidValueError("\n".join(errors))
        sides = {
            n: side for n, side in sides.items() if path and data.join[n].path == path
        } or sides
        fitting = list(dict.fromkeys(side.key for side in sides.values()))
        if len(fitting) > 1 and len({data.join[n].path or n for n in sides}) > 1:
            raise InvalidValueError(
                f"{sides[min(sides)]} could be the table on any of {listed(fitting)}; say which, "
                "with --join KEY=FILE"
            )
        return sides

    def _side_chunks(self, column: str) -> Iterable[Chunk]:
        return side_chunks(self.config, self.store, column)

    def _choose(self, outputs: tuple[str, ...]) -> tuple[tuple[str, ...], None]:
        labels = self.config.data.labels
        for name in outputs:
            if name not in labels and name in (f"{side}_vector" for side in self.model.net._towers):
                raise InvalidValueError(f"only a bundle gives {name!r}; `longtail export` the run")
            if name not in labels:
                raise InvalidValueError(f"the run has no output {name!r}; {suggest(name, labels)}")
        return outputs or labels, None

    def scores(self, batch: Batch) -> Floats:
        scores = as_scores(self.model, logits_of(self.model, batch))
        self._storage.enforce_budget()
        return scores

    def _score(self, batch: Batch, outputs: tuple[str, ...]) -> Scores:
        return dict(zip(self.labels, self.scores(batch).T, strict=True))

    def _measure(self, batches: Iterable[Batch], evaluator: Evaluator) -> None:
        measure(self.model, self._storage.within_budget(batches), evaluator)

    def _known(self, feature: str, keys: KeyArray) -> NDArray[np.bool_]:
        lookup = next((read.lookup for read in self.model.reads() if read.feature == feature), None)
        return lookup.contains(keys) if isinstance(lookup, Table) else np.ones(len(keys), np.bool_)


def side_chunks(
    config: ResolvedConfig, store: ContextStore, column: str, frames: Sequence[Data] = ()
) -> Iterator[Chunk]:
    """Reads a joined column from its file or frame, or nothing if that is gone."""
    left = iter(frames)
    for number, (table, join) in enumerate(zip(config.data.join, config.data.joined, strict=True)):
        data = table.path or next(left, None)
        if column in join.columns and data is not None and not table.is_gone:
            yield from store.side(number, table, data, skip_bad_rows=True).chunks([column])
