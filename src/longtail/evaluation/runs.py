"""Scores files with the best model of a run folder."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from longtail.bundle.directory import Origin
from longtail.data.batch import Batch
from longtail.errors import InvalidValueError
from longtail.evaluation.evaluator import Evaluator
from longtail.evaluation.model import as_scores, logits_of, measure
from longtail.evaluation.scorer import Scorer, Scores
from longtail.files import PathLike
from longtail.run.folder import RunFolder
from longtail.run.state import TrainerState
from longtail.run.storage import Storage
from longtail.table.keys import KeyArray
from longtail.table.table import Table
from longtail.wording import suggest


class TrainedRun(Scorer):
    """The best model of a run folder, ready for new data.

    Its tables are stored as they were in training, unless `memory` or `spill` say otherwise.
    """

    def __init__(self, path: PathLike, memory: str | None = None, spill: str | None = None) -> None:
        folder = RunFolder(path)
        self.config = folder.read_config()
        data = self.config.data
        super().__init__(self.config.spec, data.reading, data.targets, data.summaries)
        self.model = self.config.build_model()
        options = self.config.storage.usable_here().with_flags(memory, spill)
        self._storage = Storage(options, self.model, folder.path)
        report = folder.load_best(self.config, self.model)
        self._storage.enforce_budget()
        best = TrainerState.of(report.extra, report.version).best
        metrics = best.valid.metrics if best else {}
        auc = {label: round(each.auc, 4) for label, each in metrics.items() if each.auc is not None}
        self.origin = Origin(step=best.step if best else None, auc=auc)

    def _choose(self, outputs: tuple[str, ...]) -> tuple[tuple[str, ...], None]:
        labels = self.config.data.labels
        for name in outputs:
            if name not in labels and name in (f"{side}_vector" for side in self.model.net._towers):
                raise InvalidValueError(f"only a bundle gives {name!r}; `longtail export` the run")
            if name not in labels:
                raise InvalidValueError(f"the run has no output {name!r}; {suggest(name, labels)}")
        return outputs or labels, None

    def _score(self, batch: Batch, outputs: tuple[str, ...]) -> Scores:
        scores = as_scores(self.model, logits_of(self.model, batch))
        self._storage.enforce_budget()
        return dict(zip(self.config.data.labels, scores.T, strict=True))

    def _measure(self, batches: Iterable[Batch], evaluator: Evaluator) -> None:
        measure(self.model, self._storage.within_budget(batches), evaluator)

    def _known(self, feature: str, keys: KeyArray) -> NDArray[np.bool_]:
        lookup = next((read.lookup for read in self.model.reads() if read.feature == feature), None)
        return lookup.contains(keys) if isinstance(lookup, Table) else np.ones(len(keys), np.bool_)
