"""The loop over epochs, with validation and early stopping. It is the same for every model."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Generator, Iterator

from longtail.data.batch import Batch
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.evaluation.model import evaluate
from longtail.run.folder import RunResult
from longtail.run.results import Evaluation
from longtail.run.state import Best, Position, Verdict
from longtail.training.inputs.dataset import Dataset
from longtail.training.loops.base import Session
from longtail.training.loops.calibration import calibrate
from longtail.training.loops.checkpoints import CheckpointManager
from longtail.training.publishing.gate import EpochGate
from longtail.training.step.local import Learner

_LINES_PER_CHECK, _MOST_STEPS_PER_LINE = 4, 500
_HOPELESS_LOG_LOSS = 10

_HELD_OUT_RATE = 0.5  # Nothing validates these last steps. At the full rate, they gained less.
_RECALL_QUERIES = 5000  # Each is scored against every item, so more would rival the training.


class Loop:
    """Trains from any saved state to the end.

    What happens next depends on the state alone, and saving changes nothing. So a run can be
    saved and resumed wherever the state is whole: between steps, and before a validation's verdict.
    """

    def __init__(self, data: Dataset, session: Session) -> None:
        self._data, self._session, self._state = data, session, session.state
        self._config, self._ahead = session.config, session.learner.storage.ahead
        self._retrieval = self._config.is_retrieval

    def run(self) -> RunResult:
        """Finish the run. Raises `Interrupted` after a signal."""
        if self._state.final:
            return self._finish()
        with contextlib.closing(self._remaining_batches()) as remaining:
            # Reading up to the position may take long, and a signal meanwhile has nothing to save.
            batches = itertools.chain(list(itertools.islice(remaining, 1)), remaining)
            with self._session.stoppable():
                while self._train_until_check(batches) and self._check() is not Verdict.STOP:
                    pass
        return self._finish()

    def _train_until_check(self, batches: Iterator[tuple[int, Batch]]) -> bool:
        """Train for what is left of a validation interval. False if there is nothing to judge."""
        state, every = self._state, self._config.train.validate_every
        assert every
        steps_per_line = self._steps_per_line(every)
        while state.step < state.validated_step + every:
            self._session.run_due_hooks()
            if (drawn := next(batches, None)) is None:
                break
            self._session.train(*drawn)
            if state.step % steps_per_line == 0:
                self._session.log_training()
        return state.step > state.validated_step

    @staticmethod
    def _steps_per_line(every: int) -> int:
        return min(math.ceil(every / _LINES_PER_CHECK), _MOST_STEPS_PER_LINE)

    def _remaining_batches(self) -> Generator[tuple[int, Batch], None, None]:
        """Each with its epoch. Only a step moves the position, so it is safe to read ahead."""
        start, rows = self._state.position.model_copy(), self._data.split.rows
        assert self._config.train.epochs
        for epoch in range(start.epoch, self._config.train.epochs + 1):
            done = start if epoch == start.epoch else Position(epoch=epoch)
            self._session.progress.epoch(epoch, rows, done.rows)
            with contextlib.closing(self._data.epoch(epoch, skip=done.batches)) as batches:
                yield from ((epoch, batch) for batch in self._ahead(batches))
            rows = self._state.position.rows

    def _validation(self) -> Iterator[Batch]:
        for batch in self._session.learner.storage.kept(self._data.validation()):
            self._session.stopwatch.lap("validation")
            self._session.run_due_hooks()
            yield batch

    def _check(self) -> Verdict:
        session, state = self._session, self._state
        session.log_training()
        valid = evaluate(session.learner.model, self._validation(), queries=_RECALL_QUERIES)
        session.stopwatch.lap("validation")
        retrieval = self._retrieval
        if state.best is None:
            _warn_of_undefined_auc(valid, retrieval)
        assert self._config.train.batch_size
        epoch = math.ceil(self._data.split.rows / self._config.train.batch_size)
        if state.best and state.best.step < epoch <= state.step:
            state.stopping.best = None  # A model that has seen every row replaces one that has not.
        verdict = state.stopping.judge(
            session.ranks.run_on_leader(lambda: valid.score(retrieval=retrieval))
        )
        state.validated_step = state.step
        session.history.add("valid", **valid.summary(), verdict=verdict.name.lower())
        if verdict is Verdict.KEEP:
            rows = session.learner.table_rows()
            state.best = Best(version=None, step=state.step, valid=valid, table_rows=rows)
            session.save()
        elif verdict is Verdict.CUT:
            self._go_back()
        session.progress.validated(state.position.epoch, state.step, valid, verdict)
        return verdict

    def _go_back(self) -> None:
        assert self._state.best
        assert self._state.best.version
        self._session.saves.go_back(self._state.best.version)
        self._session.publishing.note_change(self._state.best.step)
        self._session.stopwatch.lap("checkpoints")

    def _finish(self) -> RunResult:
        """A crash in here leaves the run unfinished, so that all of it is done again."""
        session, state = self._session, self._state
        if state.best is None:
            raise InvalidValueError("no rows are left to train on; lower data.holdout")
        if not self._retrieval:  # Whose scores only rank.
            _warn_of_divergence(state.best.valid)
        if not state.final:
            with session.stoppable():  # It is brief, so after a first signal the run still ends.
                self._complete(*self._with_the_best())
        session.publishing.note_change(state.best.step)
        session.publishing.finish()
        session.history.sync()
        session.report("Finished")
        session.folder.finish(result := RunResult.of(state))
        return result

    def _with_the_best(self) -> tuple[Learner, CheckpointManager]:
        """A learner that holds the best model, and what saves it."""
        assert self._state.best
        if self._state.best.step != self._state.step:
            self._go_back()
        return self._session.learner, self._session.saves

    def _complete(self, learner: Learner, saves: CheckpointManager) -> None:
        """Calibrate and measure the best model, and only then teach it the held-out rows."""
        session, state, data, options = self._session, self._state, self._data, self._config.train
        assert state.best
        valid, calibrates = state.best.valid, options.calibrate and not self._retrieval
        if calibrates:
            calibrate(learner.model, data.survey())
            batches = learner.storage.kept(data.validation())
            valid = evaluate(learner.model, batches, queries=_RECALL_QUERIES)
            session.stopwatch.lap("validation")
        if isinstance(gate := session.publishing.gate, EpochGate):
            gate.before_learning(learner.model)
        learner.stopwatch = session.stopwatch
        learner.rates.scale(
            _HELD_OUT_RATE * self._config.optimizer.schedule.factor(state.best.step)
        )
        held_out = learner.storage.kept(data.held_out() if options.learn_held_out else ())
        for step, batch in enumerate(held_out, state.step + 1):
            if len(batch) > 1:
                learner.network.step = step
                learner.step(batch)
                state.held_out_learned += len(batch)
        if calibrates and state.held_out_learned:
            latest = list(data.validation()) if data.split.since is not None else []
            calibrate(learner.model, data.survey(), latest)
        state.samples += state.held_out_learned
        state.best = Best(
            version=None, step=state.best.step, valid=valid, table_rows=learner.table_rows()
        )
        state.final = True
        session.history.sync()
        saves.save(state)
        session.stopwatch.lap("checkpoints")


def _warn_of_divergence(valid: Evaluation) -> None:
    """A loss may stay finite, so that no step fails, and still mean nothing."""
    for label, metrics in valid.metrics.items():
        if (metrics.logloss or 0) > _HOPELESS_LOG_LOSS:
            warnings.warn(
                f"the best model's log loss for {label!r} is {metrics.logloss:,.0f}, where a "
                "coin's is 0.69, so training has probably diverged; lower optimizer.dense.lr or "
                "optimizer.tables.lr",
                LongtailWarning,
                stacklevel=2,
            )


def _warn_of_undefined_auc(valid: Evaluation, retrieval: bool) -> None:
    for label, metrics in valid.metrics.items():
        if metrics.auc is None and metrics.rmse is None and not (retrieval and metrics.recall):
            warnings.warn(
                f"all {valid.rows:,} validation rows have the same {label!r}, so AUC is undefined; "
                "choosing the best model by log loss",
                LongtailWarning,
                stacklevel=2,
            )
