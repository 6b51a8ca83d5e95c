"""The loop over a source that has no end."""

import time
from dataclasses import dataclass

from longtail.run.folder import RunResult
from longtail.run.state import Best
from longtail.training.inputs.broadcast import BroadcastStream
from longtail.training.loops.base import Session
from longtail.training.loops.progressive import ProgressiveMetrics
from longtail.training.publishing.gate import StreamGate

_FEWEST_STEPS_PER_LINE, _MOST_SECONDS_PER_LINE = 16, 10


@dataclass(kw_only=True)
class OnlineSession(Session):
    """Scores each batch, then trains on it. The run never ends.

    Its best model is the latest one that the gate finds unharmed.

    The leader's stream and `recent` must be among what `saves` saves.
    """

    stream: BroadcastStream
    recent: ProgressiveMetrics

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first_step = self.state.step

    def run(self) -> RunResult:
        """Returns only for `online.stop_when_idle`. Raises `Interrupted` after a signal."""
        patience = self.config.online.stop_when_idle
        if self.config.publish.from_last_good:
            self._go_back()
        self.publishing.begin()
        self.progress.endless()
        self._logged = time.monotonic()
        with self.stoppable():
            while True:
                self.run_due_hooks()
                trained = self._train_on_next()
                if not trained and patience is not None and self.stream.idle_for(patience):
                    break
                if self.ranks.all_reduce_or(self._line_is_due()):
                    self._log()
            self.stop()
        return RunResult.of(self.state)

    def save(self) -> None:
        state, rows, gate = self.state, self.learner.table_rows(), self.publishing.gate
        harmed = gate.harm() if gate else state.objection and state.step == self._first_step
        if self.config.publish.anyway or not harmed:
            state.best = Best(
                version=None, step=state.step, valid=self.recent.measure(), table_rows=rows
            )
        super().save()
        self.stream.saved()

    def stop(self) -> None:
        self._log()
        super().stop()

    def _go_back(self) -> None:
        """The rows that were read since the last good model stay read."""
        best, gate = self.state.best, self.publishing.gate
        if isinstance(gate, StreamGate) and best and best.version and gate.harm():
            self.progress.say(f"Going on from the last good model, of step {best.step:,}")
            self.saves.go_back(best.version)
            gate.older.trust()
            self.save()

    def _train_on_next(self) -> bool:
        batch = self.stream.next_batch()
        full = batch is not None and len(batch) == self.config.train.batch_size
        self.stopwatch.lap("reading" if full else "waiting for data")
        if batch is not None:
            self.recent.add(batch)
            self.stopwatch.lap("scoring")
            self.train(1, batch)
        return batch is not None

    def _line_is_due(self) -> bool:
        """Often while the run is young, and seldom enough later that the log stays small."""
        step, seconds = self.state.step, time.monotonic() - self._logged
        every = self.config.train.validate_every or max(step // 20, _FEWEST_STEPS_PER_LINE)
        return step - self.state.validated_step >= every or seconds > _MOST_SECONDS_PER_LINE

    def _log(self) -> None:
        self._logged = time.monotonic()
        if not self.recent.fresh:
            return
        self.log_training()
        evaluation, self.state.validated_step = self.recent.measure_fresh(), self.state.step
        self.history.add("online", **evaluation.summary(), skipped=self.stream.skipped)
        self.progress.scored(self.state.step, evaluation, self.stream.skipped)
        self.stopwatch.lap("logging")
