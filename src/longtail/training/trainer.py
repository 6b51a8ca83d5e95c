"""The training loop, the same for every model."""

import itertools
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from longtail.data.batch import Batch
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.training.config import RunConfig
from longtail.training.dataset import Dataset
from longtail.training.folder import RunFolder, RunResult
from longtail.training.learner import Learner
from longtail.training.metrics import Evaluation
from longtail.training.progress import Progress
from longtail.training.scoring import evaluate
from longtail.training.stopping import EarlyStopping, Verdict


def train(config: RunConfig, out: Path) -> RunResult:
    """Train the run that `config` describes, and leave its best model in the folder `out`."""
    folder = RunFolder(out)
    folder.check_usable()
    with Progress() as progress, torch.random.fork_rng(devices=[]):
        data = Dataset(config)
        progress.features(data.config.spec, data.reasons)
        torch.manual_seed(config.seed)
        learner = Learner(data.config, folder.checkpoints)
        with folder.claim(data.config):
            result = _Trainer(data, learner, progress).run()
            folder.finish(result)
    return result


class _Best(NamedTuple):
    version: int
    step: int
    valid: Evaluation
    table_rows: dict[str, int]


class _Trainer:
    def __init__(self, data: Dataset, learner: Learner, progress: Progress) -> None:
        self._data, self._learner, self._progress = data, learner, progress
        self._options = options = data.config.train
        self._stopping = EarlyStopping(patience=options.patience, max_cuts=options.lr_cuts)
        self._best: _Best | None = None
        self._epoch = self._step = self._samples = 0
        self._seconds = 0.0
        self._batches = self._all_epochs()

    def run(self) -> RunResult:
        while self._train_until_check() and self._check() is not Verdict.STOP:
            pass
        if self._best is None:
            raise InvalidValueError("no rows are left to train on; lower data.holdout")
        return RunResult(**self._best._asdict(), samples=self._samples, seconds=self._seconds)

    def _train_until_check(self) -> bool:
        """Train for one validation interval, or what is left of it. False if nothing is."""
        first_step, start = self._step, time.perf_counter() - self._seconds
        for batch in itertools.islice(self._batches, self._options.validate_every):
            loss = self._learner.step(batch)
            self._step, self._samples = self._step + 1, self._samples + len(batch)
            self._seconds = time.perf_counter() - start
            self._progress.step(len(batch), loss, self._samples / self._seconds)
        return self._step > first_step

    def _all_epochs(self) -> Iterator[Batch]:
        rows = self._data.estimated_rows
        for epoch in range(1, self._options.epochs + 1):
            self._progress.epoch(epoch, rows)
            self._epoch, before = epoch, self._samples
            yield from self._data.epoch(epoch)
            rows = self._samples - before

    def _check(self) -> Verdict:
        valid = evaluate(
            self._learner.model, self._data.validation(), self._data.config.data.labels
        )
        if self._best is None:
            _warn_of_undefined_auc(valid)
        verdict = self._stopping.judge(valid.score)
        if verdict is Verdict.KEEP:
            self._best = _Best(self._learner.keep(), self._step, valid, self._learner.table_rows())
        elif verdict is Verdict.CUT:
            assert self._best is not None
            scale = self._options.lr_cut_factor**self._stopping.cuts
            self._learner.go_back(self._best.version, scale)
        self._progress.validated(self._epoch, self._step, valid, verdict)
        return verdict


def _warn_of_undefined_auc(valid: Evaluation) -> None:
    for label, metrics in valid.metrics.items():
        if metrics.auc is None:
            warnings.warn(
                f"all {valid.rows:,} validation rows have the same {label!r}, so AUC is undefined; "
                "choosing the best model by log loss",
                LongtailWarning,
                stacklevel=2,
            )
