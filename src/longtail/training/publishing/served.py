"""A served version that this run did not publish, and whether a new model may replace it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from longtail.bundle.directory import Bundle
from longtail.data.batch import Floats
from longtail.data.chunk import Chunk
from longtail.data.features import Targets
from longtail.files import PathLike
from longtail.models.schema import Task
from longtail.serving.follower import Follower
from longtail.serving.retrieval.ranker import Ranker
from longtail.storage import Disk
from longtail.training.publishing.ranking import Objection, Ranking, moved, rankings, worse

FEWEST_ROWS = 200

_LOST_LIFT = 0.05  # The share of the served model's that a replacement must be shown to keep.
_FAR_BELOW = 0.04  # More than an AUC varies from day to day.
_MOST_BYTES = 1 << 30


class ServedModel:
    """A bundle's newest version, which scores raw rows by its own features. A large one is on disk.

    Attributes:
        columns: those that it reads.
        auc: by label, its figure when it was published, if that is known.
    """

    def __init__(self, path: PathLike, labels: Sequence[str], spill: str) -> None:
        bundle = Bundle(path)
        size = sum(each.size for each in bundle.chain(bundle.latest())[-1:])
        self._follower = Follower(path, storage=Disk(spill) if size > _MOST_BYTES else None)
        self._version, self._labels = self._follower.current, labels
        self.id, self.auc = self._version.manifest.id, self._version.manifest.origin.auc
        known = tuple(name for name in labels if name in self._version.layout.targets.labels)
        self._route = self._version.routes.to(known) if known else None
        clock = self._route and self._route.completion.clock
        self._clock = clock or Targets()
        self.columns = [*self._route.columns, *self._clock.columns] if self._route else []

    def scores(self, chunk: Chunk) -> Floats:
        """Scores raw rows as (rows, labels). A label that it lacks, or a bad row, gives NaN."""
        found = np.full((len(chunk), len(self._labels)), np.nan, np.float32)
        if not self._route or not len(chunk):
            return found
        cells, layout = chunk.cells, self._version.layout
        carried = layout.context.carried(cells.schema.names.__contains__)
        plan = self._version.routes.to(tuple(self._route.outputs), frozenset(carried)).completion
        for name in {*self.columns, *plan.columns} - set(cells.schema.names):
            cells = cells.append_column(name, pa.nulls(len(cells), pa.string()))
        rows = dataclasses.replace(chunk, cells=cells, decimal=chunk.decimal or layout.reading.mark)
        batch, kept, _ = plan.spec.encode_good(rows, self._clock, only=plan.only)
        batch = plan.fill(batch, self._version.stores)
        for name, scores in self._version.score_encoded(batch, self._route).items():
            found[slice(None) if kept is None else kept, self._labels.index(name)] = scores
        return found

    def ranker(self, item: str) -> Ranker | None:
        """What ranks its catalogue, if it is a next-item model of this column."""
        retriever = self._version.retriever if self._version.shelf else None
        return retriever.ranker if retriever and retriever.item == item else None

    def close(self) -> None:
        self._follower.close()


class Comparison(NamedTuple):
    """The served and the new model's scores of the same rows, and the labels: all (rows, labels).

    Attributes:
        unseen: the new model's, from before it learned these rows.
    """

    served: Floats
    now: Floats
    unseen: Floats
    labels: Floats

    def comparable(self, tasks: Sequence[Task]) -> tuple[list[Task], "Comparison"]:
        """Keeps only the labels and the rows that the served model has scores for."""
        known = ~np.isnan(self.served).all(axis=0)
        rows = ~np.isnan(self.served[:, known]).any(axis=1) & known.any()
        some = Comparison(*(each[rows][:, known] for each in self))
        return [tasks[label] for label in np.flatnonzero(known).tolist()], some


def objection(tasks: Sequence[Task], scores: Comparison, auc: dict[str, float]) -> Objection | None:
    """Objects unless the labels show that a model is about as good as the served one, or better.

    A served model may have learned the rows, and then looks better than it is. So a model that has
    learned them too may match it there, if on unseen rows it matches the served one's own `auc`.
    """
    rows = f"{len(scores.labels):,} rows"
    if len(scores.labels) < FEWEST_ROWS:
        reason = f"its scores are unlike the served model's, and {rows} cannot tell which is better"
        return Objection(reason, {})
    served, now, unseen = (rankings(each, scores.labels) for each in scores[:3])
    clearest = min(range(len(tasks)), key=lambda label: unseen[label].error())
    for label, task in enumerate(tasks):
        ours, theirs = unseen[label], served[label]
        if theirs.lift < -4 * theirs.error():
            return worse(task, ours, theirs, rows, ", so the labels seem to be the wrong way round")
        if label == clearest and not ours.is_telling:
            return worse(task, ours, theirs, rows, ", and may be chance")
        # One label must prove it. Rarer ones need only not refute it.
        doubt = 2 if label == clearest else -2
        claimed = (1 - _LOST_LIFT) * (auc.get(task.name, 1) - 0.5)
        if _keeps_up(ours, theirs, doubt):
            continue
        if ours.lift + ours.error() < claimed or not _keeps_up(now[label], theirs, doubt):
            why = ", though that may have learned these rows" * (ours.lift >= claimed)
            if ours.lift >= (1 - _LOST_LIFT) * theirs.lift:
                why = ", and more rows must show that it is no worse"
            return worse(task, ours, theirs, rows, why)
    ours, theirs = unseen[clearest], served[clearest]
    is_better = ours.lift - theirs.lift > max(_LOST_LIFT * theirs.lift, 4 * ours.error(theirs))
    if is_better:
        return None
    if (had := auc.get(tasks[clearest].name, 0)) - ours.auc > max(_FAR_BELOW, 3 * ours.error()):
        why = f" and was {had:.3f} when it was published, so a column may be broken"
        return worse(tasks[clearest], ours, theirs, rows, why)
    return moved(tasks, scores.now, scores.served, "rows")


def _keeps_up(ours: Ranking, theirs: Ranking, doubt: float) -> bool:
    return ours.lift - doubt * ours.error(theirs) >= (1 - _LOST_LIFT) * theirs.lift
