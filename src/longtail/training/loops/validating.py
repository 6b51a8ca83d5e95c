"""What the loops over finite data share: validation, early stopping, and the final model."""

import math
import warnings
from collections.abc import Iterator
from typing import TypeVar

from longtail.data.batch import Batch
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.evaluation.model import evaluate
from longtail.run.folder import RunResult
from longtail.run.results import Evaluation
from longtail.run.state import Best, Position, Verdict
from longtail.training.inputs.dataset import Dataset
from longtail.training.logs import findings
from longtail.training.loops.base import B, Loop, TrainingJob, table_rows
from longtail.training.loops.calibration import calibrate, temper
from longtail.training.loops.checkpoints import CheckpointManager
from longtail.training.loops.forgetting import Forgetting
from longtail.training.publishing.gate import EpochGate
from longtail.training.publishing.next_item import NextItemEpochGate
from longtail.training.publishing.schedule import PublishSchedule
from longtail.training.step.local import LocalBackend

_LINES_PER_CHECK, _MOST_STEPS_PER_LINE = 4, 500
_HOPELESS_LOG_LOSS = 10

_HELD_OUT_RATE = 0.5  # Nothing validates these last steps. At the full rate, they gained less.
_RECALL_QUERIES = 5000  # Each is scored against every item, so more would rival the training.

D = TypeVar("D", bound=Dataset)


def gate_for(job: TrainingJob[D]) -> EpochGate | NextItemEpochGate | None:
    """Makes the gate that judges a job's versions on its validation rows, if it needs one."""
    config, backend = job.data.config, job.backend
    if not config.is_gated:
        return None
    if config.data.is_events:
        return NextItemEpochGate(
            config, backend.model, backend.storage.spill, job.data.validation()
        )
    return EpochGate(config, backend.model, backend.storage.spill, job.data)


class ValidatingLoop(Loop[D, B]):
    """Trains and validates in turn, from any saved state to the end.

    What happens next depends on the state alone, and saving changes nothing. So a run can be
    saved and resumed wherever the state is whole: between steps, and before a validation's verdict.
    """

    def __init__(
        self,
        job: TrainingJob[D],
        backend: B,
        publishing: PublishSchedule,
        gate: EpochGate | NextItemEpochGate | None,
        *others: object,
    ) -> None:
        super().__init__(job, backend, publishing, *others)
        assert self.config.train.validate_every
        self._every, self._gate = self.config.train.validate_every, gate
        self._steps_per_line = min(math.ceil(self._every / _LINES_PER_CHECK), _MOST_STEPS_PER_LINE)
        self._epoch = math.ceil(self.data.split.rows / self.config.train.batch_size)
        self._relearns, self._at_end = self.config.relearns, False
        if self._relearns and self._every == self._epoch:  # Its true end may come a few steps on.
            self._every *= 2
        if gate:
            gate.follows_itself = self.state.published

    def _train_until(self, step: int) -> None:
        """Trains up to this step, or until the data ends, or `_begin_epoch` says to stop."""
        raise NotImplementedError

    def _begin_epoch(self) -> bool:
        """Goes on to the next epoch of a run that relearns, unless the last awaits validation."""
        state = self.state
        self._at_end = state.step > state.validated_step
        if self._at_end:
            return False
        self.backend.prepare_repeat(state.position.batches, self.rate_factor(state.step))
        state.position = Position(epoch=state.position.epoch + 1)
        self.stopwatch.lap("optimizers")
        return True

    def _is_presentable(self) -> bool:
        """It is not while it relearns what the epoch's start took away."""
        relearning = self._relearns and self.state.position.epoch > 1
        return not relearning or self._at_end or self.state.final

    def _train_and_validate(self) -> None:
        state = self.state
        with self.stop_request:
            while not state.stopping.is_over:
                self._train_until(state.validated_step + self._every)
                if state.step == state.validated_step:
                    return
                self._validate()

    def _validation_batches(self) -> Iterator[Batch]:
        for batch in self.backend.ready_to_score(self.data.validation()):
            self.stopwatch.lap("validation")
            self.run_due_hooks()
            yield batch

    def _validate(self) -> None:
        state, retrieval = self.state, self.config.is_retrieval
        self.log_training()
        self.backend.settle()
        valid = evaluate(self.backend.model, self._validation_batches(), queries=_RECALL_QUERIES)
        self.stopwatch.lap("validation")
        if state.best is None:
            _warn_of_undefined_auc(valid, retrieval)
        if state.best and state.best.step < self._epoch <= state.step:
            state.stopping.best = None  # A model that has seen every row replaces one that has not.
        score = self.ranks.run_on_leader(lambda: valid.score(retrieval=retrieval))
        is_best = state.stopping.is_best(score)
        verdict, state.validated_step = state.stopping.judge(score), state.step
        self.log.add("valid", **valid.summary(), verdict=verdict.name.lower())
        if is_best:
            rows = table_rows(self.backend)
            state.best = Best(version=None, step=state.step, valid=valid, table_rows=rows)
            self.save()
        elif verdict is Verdict.CUT and state.best:
            self._go_back(state.best)
            if not self._is_presentable():  # It may have counted rows that are still to come.
                self.backend.prepare_repeat(0, 0)
        self.progress.validated(state.position.epoch, state.step, valid, verdict)

    def _go_back(self, best: Best) -> None:
        assert best.version
        self.checkpoints.go_back(best.version)
        self.publishing.note_change(best.step)
        self.stopwatch.lap("checkpoints")

    def _finish(self) -> RunResult:
        """Makes the final model and ends the run. After a crash in here, all is done again."""
        state = self.state
        if (best := state.best) is None:
            raise InvalidValueError("no rows are left to train on; lower data.holdout")
        if not self.config.is_retrieval:  # Whose scores only rank.
            _warn_of_divergence(best.valid)
        if not state.final:
            with self.stop_request:  # It is brief, so after a first signal the run still ends.
                self._make_final_model(best)
        self.publishing.note_change(best.step)
        self.publish(last=True)
        self.log.sync()
        self.report("Finished")
        self.folder.finish(result := RunResult.of(state))
        return result

    def _make_final_model(self, best: Best) -> None:
        """Loads the best model into a local backend, and calls `_complete` with it."""
        raise NotImplementedError

    def _complete(self, best: Best, backend: LocalBackend, checkpoints: CheckpointManager) -> None:
        """Calibrates and measures the best model, and only then teaches it the held-out rows."""
        state, data, options, model = self.state, self.data, self.config.train, backend.model
        valid, calibrates = best.valid, options.calibrate and not self.config.is_retrieval
        if calibrates:
            temper(model, backend.ready_to_score(data.validation()))
            calibrate(model, data.survey())
            batches = backend.ready_to_score(data.validation())
            valid = evaluate(model, batches, queries=_RECALL_QUERIES)
            self.stopwatch.lap("validation")
        with self.sparing_the_run():
            state.findings = findings.measure(data, backend, state.samples, self.frames.join)
        self.stopwatch.lap("logging")
        if self._gate:
            self._gate.before_learning(model)
        rate = _HELD_OUT_RATE * self.config.optimizer.schedule.factor(best.step)
        held_out = backend.ready_to_score(data.held_out() if options.learn_held_out else ())
        for number, batch in enumerate(held_out, state.step + 1):
            if len(batch) > 1 or self.config.data.is_events:
                backend.step(batch, number=number, rate=rate)
                state.held_out_learned += len(batch)
        if self.config.data.is_events and state.held_out_learned:  # Those were sequences.
            state.held_out_learned = data.survey().held.rows
        backend.settle()
        if calibrates and state.held_out_learned:
            latest = list(data.validation()) if data.split.since is not None else []
            calibrate(model, data.survey(), latest)
        if Forgetting(self.config, model, data.store.histories)():
            self.ranks.run_on_leader(lambda: data.save_context(self.folder))
        state.samples += state.held_out_learned
        state.best = Best(version=None, step=best.step, valid=valid, table_rows=table_rows(backend))
        state.final = True
        self.log.sync()
        checkpoints.save(state)
        self.stopwatch.lap("checkpoints")


def _warn_of_divergence(valid: Evaluation) -> None:
    """Warns of a loss that is finite, so that no step failed, but hopeless."""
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
        if (
            metrics.auc is None
            and metrics.rmse is None
            and not (retrieval and (metrics.recall or metrics.ranking))
        ):
            warnings.warn(
                f"all {valid.rows:,} validation rows have the same {label!r}, so AUC is undefined; "
                "choosing the best model by log loss",
                LongtailWarning,
                stacklevel=2,
            )
