"""The loop over a source that has no end."""

import time

from longtail.run.folder import RunResult
from longtail.run.state import Best
from longtail.training.inputs.broadcast import BroadcastStream
from longtail.training.inputs.feed import FeedData
from longtail.training.loops.base import Job, Loop, table_rows
from longtail.training.loops.progressive import ProgressiveMetrics
from longtail.training.publishing.gate import StreamGate
from longtail.training.publishing.schedule import PublishSchedule
from longtail.training.step.local import LocalBackend

_FEWEST_STEPS_PER_LINE, _MOST_SECONDS_PER_LINE = 16, 10


class OnlineLoop(Loop[FeedData, LocalBackend]):
    """Scores each batch, then trains on it. The run never ends.

    Its best model is the latest one that the gate finds unharmed.
    """

    data_type = FeedData

    @classmethod
    def train(cls, job: Job[FeedData]) -> RunResult:
        config, model, spill = job.data.config, job.backend.model, job.backend.storage.spill
        gate = StreamGate(config, model, spill) if config.is_gated else None
        with PublishSchedule(config, model, gate) as publishing:
            if gate:  # It compares the rows as they are read.
                gate.meet(None, waits=True)
            with job.claimed():
                loop = cls(job, publishing, gate)
                if job.first:
                    loop.save()  # From here on, the feed's start is fixed.
                return loop.run()

    def __init__(
        self, job: Job[FeedData], publishing: PublishSchedule, gate: StreamGate | None
    ) -> None:
        stream, self._gate = job.data.stream(gate), gate
        self.recent = ProgressiveMetrics(job.backend.model, gate)
        super().__init__(job, job.backend, publishing, *filter(None, [stream, self.recent]))
        self.stream, self._first_step = BroadcastStream(stream, self.ranks), self.state.step

    def run(self) -> RunResult:
        """Trains. It returns only for `online.stop_when_idle`."""
        patience = self.config.online.stop_when_idle
        if self.config.publish.from_last_good:
            self._go_back()
        self.publishing.begin()
        self.progress.endless()
        self._logged = time.monotonic()
        with self.stop_request:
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
        state, rows, gate = self.state, table_rows(self.backend), self._gate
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
        """Loads the last good model. The rows that were read since then stay read."""
        best, gate = self.state.best, self._gate
        if gate and best and best.version and gate.harm():
            self.progress.say(f"Going on from the last good model, of step {best.step:,}")
            self.checkpoints.go_back(best.version)
            gate.older.trust()
            self.save()

    def _train_on_next(self) -> bool:
        batch = self.stream.next_batch()
        full = batch is not None and len(batch) == self.config.train.batch_size
        self.stopwatch.lap("reading" if full else "waiting for data")
        if batch is not None:
            self.recent.add(batch)
            self.stopwatch.lap("scoring")
            self._step(self.backend, 1, batch)
        return batch is not None

    def _line_is_due(self) -> bool:
        """Whether to log: often while the run is young, and later seldom, to keep the log small."""
        step, seconds = self.state.step, time.monotonic() - self._logged
        every = self.config.train.validate_every or max(step // 20, _FEWEST_STEPS_PER_LINE)
        return step - self.state.validated_step >= every or seconds > _MOST_SECONDS_PER_LINE

    def _log(self) -> None:
        self._logged = time.monotonic()
        if not self.recent.fresh:
            return
        self.log_training()
        evaluation, self.state.validated_step = self.recent.measure_fresh(), self.state.step
        self.log.add("online", **evaluation.summary(), skipped=self.stream.skipped)
        self.progress.scored(self.state.step, evaluation, self.stream.skipped)
        self.stopwatch.lap("logging")
