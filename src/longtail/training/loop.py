"""The training loop, the same for every model."""

import itertools
import time
import warnings
from collections.abc import Iterator

from longtail.data.batch import Batch
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.training.dataset import Dataset
from longtail.training.folder import RunResult
from longtail.training.learner import Learner
from longtail.training.metrics import Evaluation
from longtail.training.progress import Progress
from longtail.training.saves import Saves
from longtail.training.scoring import evaluate
from longtail.training.signals import Interrupted, StopRequest
from longtail.training.state import Best, Position, TrainerState
from longtail.training.stopping import Verdict


class Loop:
    """Trains from any saved state to the end.

    What happens next depends on the state alone, and saving changes nothing. So a run can be
    saved and resumed wherever the state is whole: between steps, and before a validation's verdict.
    """

    def __init__(
        self, data: Dataset, learner: Learner, saves: Saves, progress: Progress, state: TrainerState
    ) -> None:
        self._data, self._learner, self._saves, self._progress = data, learner, saves, progress
        self._state, self._options = state, data.config.train
        self._stop = StopRequest()

    def run(self) -> RunResult:
        """Raises `Interrupted` after a signal."""
        state = self._state
        batches = self._remaining_batches()
        # Reading up to the position may take long, and a signal meanwhile has nothing to save.
        batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        with self._stop:
            while self._train_until_check(batches) and self._check() is not Verdict.STOP:
                pass
        if state.best is None:
            raise InvalidValueError("no rows are left to train on; lower data.holdout")
        return RunResult(**dict(state.best), samples=state.samples, seconds=state.seconds)

    def _train_until_check(self, batches: Iterator[tuple[int, Batch]]) -> bool:
        """Train for what is left of a validation interval. False if there is nothing to judge."""
        state = self._state
        assert self._options.validate_every
        while state.step < state.validated_step + self._options.validate_every:
            self._save_if_wanted()
            start = time.perf_counter()
            if (drawn := next(batches, None)) is None:
                break
            epoch, batch = drawn
            loss = self._learner.step(batch)
            state.advance(epoch, len(batch), time.perf_counter() - start)
            self._progress.step(len(batch), loss, state.samples / state.seconds)
        return state.step > state.validated_step

    def _remaining_batches(self) -> Iterator[tuple[int, Batch]]:
        """Each with its epoch. Only a step moves the position, so it is safe to read ahead."""
        start, rows = self._state.position.model_copy(), self._data.estimated_rows
        for epoch in range(start.epoch, self._options.epochs + 1):
            done = start if epoch == start.epoch else Position(epoch=epoch)
            self._progress.epoch(epoch, rows, done.rows)
            yield from ((epoch, batch) for batch in self._data.epoch(epoch, skip=done.batches))
            rows = self._state.position.rows

    def _validation(self) -> Iterator[Batch]:
        for batch in self._data.validation():
            self._save_if_wanted()
            yield batch

    def _save_if_wanted(self) -> None:
        if number := self._stop.number:
            self._progress.close()
            self._progress.say("Saving before stopping; a second signal stops at once")
            self._saves.save(self._state)
            raise Interrupted(number, self._state.step)
        if self._saves.due(self._state):
            self._saves.save(self._state)

    def _check(self) -> Verdict:
        state, labels = self._state, self._data.config.data.labels
        valid = evaluate(self._learner.model, self._validation(), labels)
        if state.best is None:
            _warn_of_undefined_auc(valid)
        verdict, state.validated_step = state.stopping.judge(valid.score), state.step
        if verdict is Verdict.KEEP:
            rows = self._learner.table_rows()
            state.best = Best(version=None, step=state.step, valid=valid, table_rows=rows)
            self._saves.save(state)
        elif verdict is Verdict.CUT:
            assert state.best
            assert state.best.version
            self._saves.go_back(state.best.version)
            self._learner.scale_rates(self._options.lr_cut_factor**state.stopping.cuts)
        self._progress.validated(state.position.epoch, state.step, valid, verdict)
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
