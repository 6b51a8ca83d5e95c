"""What all loops share: resuming, checkpoints, publishing, signals, the log and the report."""

import math
import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from longtail.bundle.directory import Origin
from longtail.data.batch import Batch
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.run.folder import RunResult
from longtail.run.start import RunStart
from longtail.run.state import Stretch, TrainerState
from longtail.signals import Interrupted, StopRequest
from longtail.table.ranks import Ranks
from longtail.training.inputs import TrainingData
from longtail.training.launcher import Launch
from longtail.training.logs import findings, report
from longtail.training.logs.metrics_log import MetricsLog, NoMetricsLog
from longtail.training.loops.checkpoints import CheckpointManager
from longtail.training.publishing.ranking import Objection
from longtail.training.publishing.schedule import PublishSchedule
from longtail.training.step import Backend
from longtail.training.step.local import LocalBackend

_SECONDS_PER_REPORT, _SECONDS_PER_OBJECTION = 30, 60
_SIGNALS = (signal.SIGINT, signal.SIGTERM)

D = TypeVar("D", bound=TrainingData)
B = TypeVar("B", bound=Backend)


@dataclass(frozen=True)
class TrainingJob(Generic[D]):
    """A run that is ready to train.

    Attributes:
        backend: holds the model that a new run starts with.
        first: a new run's state. Without one, a loop takes it from the newest checkpoint.
    """

    launch: Launch
    data: D
    start: RunStart
    backend: LocalBackend
    first: TrainerState | None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Claims the folder, and begins any new run in it. Do it last, so a mistake leaves none."""
        folder, earlier = self.launch.folder, self.launch.earlier
        with folder.claim():
            if folder.finished or folder.read_start() != earlier:
                raise InvalidValueError(
                    f"another process has trained in {folder.path} meanwhile; run the command again"
                )
            if not earlier:
                folder.begin(self.start, self.data.sketches())
                self.launch.ranks.run_on_leader(lambda: self.data.save_context(folder))
            yield


class Loop(Generic[D, B]):
    """Trains a job in a folder that has been claimed.

    Nothing here but `_step` changes what is learned, so it may all happen at any step.

    Args:
        others: have state dicts that belong in the checkpoints too.
    """

    data_type: type[D]

    @classmethod
    def train(cls, job: TrainingJob[D]) -> RunResult:
        """Makes a loop and runs it. Raises `Interrupted` after a signal."""
        raise NotImplementedError

    def __init__(
        self, job: TrainingJob[D], backend: B, publishing: PublishSchedule, *others: object
    ) -> None:
        self.data, self.config, self.backend = job.data, job.data.config, backend
        self.folder, self.progress = job.launch.folder, job.launch.progress
        self.frames, self._digest = job.launch.frames, job.start.digest()
        self.ranks, self.stopwatch, self.publishing = backend.ranks, backend.stopwatch, publishing
        self.checkpoints = CheckpointManager(self.folder, self.config, backend, *others)
        self.state = state = job.first or self.checkpoints.resume()
        if not job.first and (job.launch.earlier or state.step):
            self.folder.write_config(self.config)
            epoch = "" if self.config.is_online else f"epoch {state.position.epoch}, "
            self.progress.say(f"Resuming {self.folder.path} at {epoch}step {state.step:,}")
        board = self.config.train.tensorboard
        self.log = (
            MetricsLog(self.folder, state, tensorboard=board)
            if self.ranks.leads
            else NoMetricsLog()
        )
        self.stop_request = StopRequest()  # While it is entered, a signal waits for the hooks.
        self._reported, self._objected = time.monotonic(), -math.inf
        self.stopwatch.restart(state.phases)
        if state.step or self.config.warm_start:
            publishing.note_change(state.step)

    def _step(self, backend: LocalBackend, epoch: int, batch: Batch) -> None:
        """Takes a step. The time since the last lap went on reading the batch."""
        self.stopwatch.lap("reading")
        number = self.state.step + 1
        loss = backend.step(batch, number=number, rate=self.rate_factor(number), repeated=epoch - 1)
        self._count_step(epoch, len(batch), loss)

    def _count_step(self, epoch: int, rows: int, loss: float) -> None:
        self.state.advance(epoch, rows, loss)
        self.publishing.note_change(self.state.step)
        self.progress.step(rows, loss, self.state.samples / self.state.seconds)

    def run_due_hooks(self) -> None:
        """Stops, publishes or saves, if that is due. Call it often, wherever the state is whole."""
        # Clocks and signals differ from rank to rank, so all do what any of them would.
        publish, save, *signalled = _on_any_rank(
            self.ranks,
            self.publishing.due() and self._is_presentable(),
            self.checkpoints.due(self.state),
            *(number == self.stop_request.number for number in _SIGNALS),
        )
        if any(signalled):
            self.progress.close()
            self.progress.say("Saving before stopping; a second signal stops at once")
            self.stop()
            raise Interrupted(_SIGNALS[signalled.index(True)], self.state.step)
        if publish:
            self.publish(last=False)
            self.stopwatch.lap("publishing")
        if save:
            self.save()

    def publish(self, *, last: bool) -> None:
        """Publishes the model if it has changed."""
        if self._is_presentable():
            interim = not (self.state.final or self.config.is_online)
            origin = Origin(by="train", run=self._digest, interim=interim)
            self.publishing.publish(origin, self._note_verdict, self._refresh, last=last)

    def _is_presentable(self) -> bool:
        """Whether the model as it is now may be published."""
        return True

    def _refresh(self) -> None:
        """Brings the model that is published up to date, if it is not the one in training."""

    def save(self) -> None:
        """Adds a checkpoint."""
        self.log.sync()
        self.checkpoints.save(self.state)
        self.stopwatch.lap("checkpoints")
        if self.ranks.all_reduce_or(time.monotonic() - self._reported > _SECONDS_PER_REPORT):
            self.report("Training")

    def stop(self) -> None:
        """Saves and publishes, so that the run can go on later."""
        self.save()
        self.report("Stopped")
        before = self.state.model_copy()
        self.publish(last=True)
        if before != self.state:
            self.save()

    def log_training(self) -> None:
        """Logs a line for the steps since the last one, if there were any."""
        state = self.state
        if not (rows := state.samples - state.logged.samples):
            return
        self.backend.announce_spilling()
        counts = ("rows", "pending", "admitted", "evicted")
        stats = self.backend.table_stats()
        self.log.add(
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
        stats = self.backend.table_stats()
        if (curves := self.log.curves) is not None:
            samples = []
            if status == "Finished" or (status == "Stopped" and self.config.is_online):
                with self.sparing_the_run():
                    samples = findings.recommendations(self.data, self.backend.model)
            with self.sparing_the_run():
                page = report.render(self.config, self.state, curves, stats, status, samples)
                self.folder.write_report(page)
        self.ranks.all_reduce_or(0)  # The other ranks stay, to answer the leader's lookups.
        self.stopwatch.lap("logging")
        self._reported = time.monotonic()

    @contextmanager
    def sparing_the_run(self) -> Iterator[None]:
        """Lets work for the report fail. It gives no warning, which might be raised as an error."""
        try:
            yield
        except Exception as error:
            self.progress.say(f"report.html is incomplete: {type(error).__name__}: {error}")

    def _note_verdict(self, objection: Objection | None) -> None:
        state, now = self.state, time.monotonic()
        if objection:
            state.held_back += 1
            self.log.add(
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
        """Returns the factor on all the learning rates, in the step with this number."""
        cut = self.config.train.lr_cut_factor**self.state.stopping.cuts
        return cut * self.config.optimizer.schedule.factor(step)


def table_rows(backend: Backend) -> dict[str, int]:
    """Counts the rows of each table."""
    return {name: stats.rows for name, stats in backend.table_stats().items()}


def _on_any_rank(ranks: Ranks, *flags: bool) -> list[bool]:
    """Whether each flag is set on any rank, in one call."""
    bits = ranks.all_reduce_or(sum(flag << place for place, flag in enumerate(flags)))
    return [bool(bits >> place & 1) for place in range(len(flags))]
