"""What surrounds the steps of any run: the log, checkpoints, publishing, the report, signals."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from longtail.config.run import ResolvedConfig
from longtail.data.batch import Batch
from longtail.errors import LongtailWarning
from longtail.run.folder import RunFolder
from longtail.run.state import Stretch, TrainerState
from longtail.signals import Interrupted, StopRequest
from longtail.training.logs import report
from longtail.training.logs.metrics_log import MetricsLog, NoMetricsLog
from longtail.training.logs.progress import Progress
from longtail.training.loops.checkpoints import CheckpointManager
from longtail.training.publishing.gate import EpochGate
from longtail.training.publishing.ranking import Objection
from longtail.training.publishing.schedule import PublishSchedule
from longtail.training.step.local import Learner

_SECONDS_PER_REPORT, _SECONDS_PER_OBJECTION = 30, 60
_PUBLISH, _SAVE, _SIGNAL = 1, 2, 4


@dataclass
class Session:
    """One process's part of a run, in a folder that it has claimed.

    Nothing here but `train` changes what is learned, so it may all happen at any step.
    """

    config: ResolvedConfig
    folder: RunFolder
    learner: Learner
    saves: CheckpointManager
    publishing: PublishSchedule
    progress: Progress
    state: TrainerState

    def __post_init__(self) -> None:
        self.ranks, board = self.learner.ranks, self.config.train.tensorboard
        self.history = (
            MetricsLog(self.folder, self.state, tensorboard=board)
            if self.ranks.leads
            else NoMetricsLog()
        )
        self.stopwatch = self.learner.stopwatch
        self.stopwatch.restart(self.state.phases)
        self._stop, self._reported = StopRequest(), time.monotonic()
        self.publishing.on_verdict, self._objected = self._note_verdict, -math.inf
        if isinstance(gate := self.publishing.gate, EpochGate):
            gate.follows_itself = self.state.published
        if self.state.step or self.config.warm_start:
            self.publishing.note_change(self.state.step)

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """In the block, a signal makes the next `run_due_hooks` save and raise `Interrupted`."""
        with self._stop:
            yield

    def train(self, epoch: int, batch: Batch) -> None:
        """Take a step. The time since the last lap went on reading the batch."""
        state = self.state
        self.stopwatch.lap("reading")
        self.learner.rates.scale(self.rate_factor(state.step + 1))
        self.learner.network.step = state.step + 1
        loss = self.learner.step(batch, repeated=epoch - 1)
        state.advance(epoch, len(batch), loss)
        self.publishing.note_change(state.step)
        self.progress.step(len(batch), loss, state.samples / state.seconds)

    def run_due_hooks(self) -> None:
        """Call it wherever the state is whole, and often."""
        # Clocks and signals differ from rank to rank, so all do what any of them would.
        wishes = _PUBLISH * self.publishing.due() | _SAVE * self.saves.due(self.state)
        wishes = self.ranks.all_reduce_or(wishes | _SIGNAL * (self._stop.number or 0))
        if number := wishes // _SIGNAL:
            self.progress.close()
            self.progress.say("Saving before stopping; a second signal stops at once")
            self.stop()
            raise Interrupted(number, self.state.step)
        if wishes & _PUBLISH:
            self.publishing.attempt()
            self.stopwatch.lap("publishing")
        if wishes & _SAVE:
            self.save()

    def save(self) -> None:
        """Add a checkpoint."""
        self.history.sync()
        self.saves.save(self.state)
        self.stopwatch.lap("checkpoints")
        if self.ranks.all_reduce_or(time.monotonic() - self._reported > _SECONDS_PER_REPORT):
            self.report("Training")

    def stop(self) -> None:
        """Leave the run so that it can go on."""
        self.save()
        self.report("Stopped")
        before = self.state.model_copy()
        self.publishing.finish()
        if before != self.state:
            self.save()

    def log_training(self) -> None:
        """A line for the steps since the last one, if there were any."""
        state = self.state
        if not (rows := state.samples - state.logged.samples):
            return
        self.learner.announce_spilling()
        counts = ("rows", "pending", "admitted", "evicted")
        stats = self.learner.table_stats()
        self.history.add(
            "train",
            loss=state.logged.loss / rows,
            lr_factor=self.rate_factor(state.step),
            samples_per_second=round(rows / (state.seconds - state.logged.seconds)),
            tables={name: {key: each[key] for key in counts} for name, each in stats.items()},
        )
        state.logged = Stretch(samples=state.samples, seconds=state.seconds)
        self.stopwatch.lap("logging")

    def report(self, status: str) -> None:
        """Write `report.html`."""
        stats = self.learner.table_stats()
        if (curves := self.history.curves) is not None:
            self.folder.write_report(report.render(self.config, self.state, curves, stats, status))
        self.stopwatch.lap("logging")
        self._reported = time.monotonic()

    def _note_verdict(self, objection: Objection | None) -> None:
        state, now = self.state, time.monotonic()
        if objection:
            state.held_back += 1
            self.history.add(
                "held", count=state.held_back, reason=objection.reason, **objection.figures
            )
        if objection and now - self._objected >= _SECONDS_PER_OBJECTION:
            self._objected = now
            message = (
                f"the model of step {state.step:,} is held back ({state.held_back:,} so far): "
                f"{objection.reason}. The served one stays; --publish-anyway overrides"
            )
            warnings.warn(message, LongtailWarning, stacklevel=2)
        elif state.objection and not objection:
            self.progress.say(f"The model of step {state.step:,} is published")
        state.objection = objection and objection.reason
        state.published |= not objection

    def rate_factor(self, step: int) -> float:
        """On all the learning rates, in the step with this number."""
        cut = self.config.train.lr_cut_factor**self.state.stopping.cuts
        return cut * self.config.optimizer.schedule.factor(step)
