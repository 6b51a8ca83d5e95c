"""Evaluate and predict with a model that is in training, or that is loaded from a run folder."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
import torch
from numpy.typing import NDArray

from longtail.bundle.directory import Origin
from longtail.data.batch import Batch
from longtail.data.encoding import encoded, targets_in, with_columns
from longtail.data.features.near_duplicate_ids import Matching
from longtail.data.features.targets import Targets
from longtail.data.source import Source
from longtail.errors import InvalidValueError
from longtail.evaluation.evaluator import Evaluator
from longtail.evaluation.labels import probabilities
from longtail.evaluation.recall import KS, MOST_QUERIES
from longtail.evaluation.scorer import with_scores
from longtail.files import PathLike
from longtail.models.recommender import Recommender
from longtail.run.folder import RunFolder
from longtail.run.results import Evaluation
from longtail.run.state import TrainerState
from longtail.run.storage import Storage
from longtail.table.discovery import ranks_for
from longtail.table.table import Table
from longtail.wording import suggest

_BATCH_SIZE = 2048


def logits_of(model: Recommender, rows: Batch) -> NDArray[np.float32]:
    """(B, T) logits, or values for regression labels. An id with no row reads as zeros."""
    return np.concatenate([_run(model, batch)["logits"] for batch in rows.split(_BATCH_SIZE)])


def as_scores(model: Recommender, logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """(B, T): the probability of a binary label, or the value of a regression label."""
    regression = [task.regression for task in model.schema.tasks]
    return np.where(regression, logits, probabilities(logits))


def evaluate(
    model: Recommender,
    batches: Iterable[Batch],
    *,
    ks: Sequence[int] = KS,
    queries: int = MOST_QUERIES,
) -> Evaluation:
    """The metrics of each label. `ks` and `queries` are for two towers' recall."""
    with evaluator_for(model, ks=ks, queries=queries) as evaluator:
        for batch in (batch for rows in batches for batch in rows.split(_BATCH_SIZE)):
            outputs = _run(model, batch)
            evaluator.add(outputs["logits"], batch)
            if tower := model.net._towers.get("item"):
                keyed = [i for i, name in enumerate(model.features) if name in tower.features]
                users, items = outputs["user"], outputs["item"]
                ids = batch.hashes(keyed, batch.numbers[:, list(tower.numbers)])
                evaluator.add_towers(users, items, ids, batch)
        return evaluator.result()


def evaluator_for(model: Recommender, **options: Any) -> Evaluator:
    """An empty one for this model's labels."""
    tasks = model.schema.tasks
    regression = [task.name for task in tasks if task.regression]
    return Evaluator([task.name for task in tasks], regression, **options)


def _run(model: Recommender, batch: Batch) -> dict[str, NDArray[np.float32]]:
    """The logits, and any towers' vectors. Ranks each work out a slice, and all get the whole."""
    if (ranks := ranks_for(model)).size == 1:
        outputs = _outputs(model, batch)
    else:
        part = batch[slice(*(len(batch) * (ranks.rank + n) // ranks.size for n in (0, 1)))]
        own = safetensors.numpy.save(_outputs(model, part) if len(part) else {})
        parts = list(
            filter(None, map(safetensors.numpy.load, ranks.all_to_all([own] * ranks.size)))
        )
        outputs = {name: np.concatenate([one[name] for one in parts]) for name in parts[0]}
    if not np.isfinite(outputs["logits"]).all():
        raise InvalidValueError("the model's scores are not finite; train with a lower lr")
    return outputs


@torch.no_grad()
def _outputs(model: Recommender, batch: Batch) -> dict[str, NDArray[np.float32]]:
    if model.training:
        model.eval()
    outputs = model.net(model.look_up(batch).to(model.net._device))
    tensors = {side: getattr(outputs, side) for side in model.net._towers}
    tensors["logits"] = model.net._logits(outputs)
    return {name: tensor.contiguous().cpu().numpy() for name, tensor in tensors.items()}


class TrainedRun:
    """The best model of a run folder, ready for new data.

    Its tables are stored as they were in training, unless `memory` or `spill` say otherwise.
    """

    def __init__(self, path: PathLike, memory: str | None = None, spill: str | None = None) -> None:
        folder = RunFolder(path)
        self.config = folder.read_config()
        self.model = self.config.build_model()
        options = self.config.storage.usable_here().with_flags(memory, spill)
        self._storage = Storage(options, self.model, folder.path)
        report = folder.load_best(self.config, self.model)
        self._storage.enforce_budget()
        best = TrainerState.of(report.extra, report.version).best
        metrics = best.valid.metrics if best else {}
        auc = {label: round(each.auc, 4) for label, each in metrics.items() if each.auc is not None}
        self.origin = Origin(step=best.step if best else None, auc=auc)

    def evaluate(
        self,
        data: Sequence[Any],
        *,
        group_by: str | None = None,
        ks: Sequence[int] = KS,
        skip_bad_rows: bool = False,
    ) -> Evaluation:
        """The metrics on labelled data, by the run's weights and groups if the data has them."""
        source = self._open(data, skip_bad_rows)
        targets = targets_in(source, self.config.data.targets, group_by).as_they_come()
        result = evaluate(self.model, self._batches(source, targets), ks=ks)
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
        """In input order, the `keep` columns and a score for each output (by default all).

        The data needs no labels. See `with_scores` for the names of the columns.
        """
        source, spec = self._open(data, skip_bad_rows), self.config.spec
        labels = self.config.data.labels
        for name in outputs:
            if name not in labels and name in (f"{side}_vector" for side in self.model.net._towers):
                raise InvalidValueError(f"only a bundle gives {name!r}; `longtail export` the run")
            if name not in labels:
                raise InvalidValueError(f"the run has no output {name!r}; {suggest(name, labels)}")
        scored = (
            (kept, dict(zip(labels, self.scores(batch).T, strict=True)))
            for kept, batch in with_columns(source, spec, keep, matching=self._matching())
        )
        return with_scores(scored, keep, outputs or labels)

    def scores(self, batch: Batch) -> NDArray[np.float32]:
        """As `as_scores` gives them."""
        logits = logits_of(self.model, batch)
        self._storage.enforce_budget()
        return as_scores(self.model, logits)

    def _matching(self) -> Matching:
        return Matching(self.config.spec, self._known, self.config.data.summaries)

    def _known(self, feature: str, keys: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of a feature's keys have a row. In a compact table, all may."""
        lookup = next((read.lookup for read in self.model.reads() if read.feature == feature), None)
        return lookup.contains(keys) if isinstance(lookup, Table) else np.ones(len(keys), np.bool_)

    def _batches(self, source: Source, targets: Targets) -> Iterator[Batch]:
        batches = encoded(source, self.config.spec, targets, matching=self._matching())
        for batch in self._storage.prefetching(batches):
            yield batch
            self._storage.enforce_budget()

    def _open(self, data: Sequence[Any], skip_bad_rows: bool) -> Source:
        return self.config.data.model_copy(update={"skip_bad_rows": skip_bad_rows}).open(data)
