"""The parts of a run whose model is on the servers. They run in the command's own process."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from longtail import checkpoint
from longtail.config.run import ResolvedConfig
from longtail.data.batch import Batch
from longtail.distributed.queue import WorkItem, WorkQueue
from longtail.distributed.servers.actors import Actor, ServerLostError
from longtail.distributed.servers.client import Client
from longtail.distributed.servers.group import Group
from longtail.errors import LongtailWarning
from longtail.run.folder import RunFolder, RunResult
from longtail.run.state import Verdict
from longtail.signals import Interrupted
from longtail.table.discovery import tables
from longtail.table.info import Stats
from longtail.training.loops.base import Session
from longtail.training.loops.checkpoints import CheckpointManager
from longtail.training.loops.epochs import Loop
from longtail.training.publishing.schedule import PublishSchedule
from longtail.training.ray.actors import Report
from longtail.training.ray.pool import WorkerPool
from longtail.training.ray.work import QueuedDataset
from longtail.training.step.local import Learner


class Overseer(Learner):
    """It takes no step. Its tables hold only the rows that it has fetched to validate."""

    def __init__(self, config: ResolvedConfig, servers: Sequence[Actor]) -> None:
        super().__init__(config)
        self.group = Group(servers, self.model, self.optimizers, config.ray.timeout)
        self._client = Client(self.model, servers, config.ray.timeout, config.ray.update)

    def fetch(self, batch: Batch) -> None:
        self._client.receive(self._client.pull(self.model.wanted(batch), parameters=False))

    def table_stats(self) -> dict[str, Stats]:
        return self.group.stats()

    def _spill_notices(self) -> list[str | None]:
        return self.group.call_all("spill_notice")


class GroupSaves(CheckpointManager):
    """The queue is saved too.

    Attributes:
        current: the version whose model the servers hold, until they train on.
    """

    def __init__(
        self, folder: RunFolder, config: ResolvedConfig, learner: Overseer, queue: WorkQueue
    ) -> None:
        super().__init__(folder, config, learner, queue)
        self._group, self._others = learner.group, [learner.random, queue]
        self.current: int | None = None

    def _write(self, extra: Any) -> int:
        self.current = self._group.save(self._folder.checkpoints, self._others, extra)
        return self.current

    def _read(self, version: int | None) -> checkpoint.LoadReport:
        report = self._group.load(
            self._folder.checkpoints, [] if version else self._others, version
        )
        self.current = report.version
        return report


class Republishing(PublishSchedule):
    """Publishes checkpoints, through a whole copy of the model in this process.

    Attributes:
        checkpoint: gives the version of the model as it is now.
    """

    def __init__(
        self, config: ResolvedConfig, learner: Learner, folder: RunFolder, data: QueuedDataset
    ) -> None:
        super().__init__(config, learner, data)
        self._storage, self._folder = learner.storage, folder
        self.checkpoint: Callable[[], int | None] = lambda: None

    def empty_tables(self) -> None:
        """Frees any rows that the run began with, once they are saved."""
        for table in tables(self._model).values():
            table.clear()

    def attempt(self) -> None:
        """A failure to save, unlike one to publish, ends the attempt at the run."""
        self.checkpoint()
        super().attempt()

    def publish(self) -> None:
        if self._stale:
            checkpoint.load(self._folder.checkpoints, self._model, version=self.checkpoint())
            self._storage.enforce_budget()
        super().publish()


@dataclasses.dataclass
class CrewSession(Session):
    """Steps are recorded as the workers report them. The pool settles before each save."""

    learner: Overseer
    saves: GroupSaves
    pool: WorkerPool = dataclasses.field(init=False)
    epoch_rows: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._warned: set[str] = set()
        self.progress.epoch(self.state.position.epoch, self.epoch_rows, self.state.position.rows)

    @property
    def step(self) -> int:
        return self.state.step

    def say(self, line: str) -> None:
        self.progress.say(line)

    def record(self, worker: int, item: WorkItem, report: Report) -> None:
        state = self.state
        self._share_time(report.phases)
        for rows, loss in report.steps:
            if item.epoch > state.position.epoch:  # Epochs overlap, and the latest one counts.
                self.progress.epoch(item.epoch, self.epoch_rows, 0)
            state.advance(max(item.epoch, state.position.epoch), rows, loss)
            self.progress.step(rows, loss, state.samples / state.seconds)
            self.publishing.note_change(state.step)
            self.saves.current = None
        if report.finished:
            batches = item.progress + len(report.steps)
            self.history.add("item", item=[item.epoch, item.number], worker=worker, batches=batches)
        for message in (message for message in report.warnings if message not in self._warned):
            self._warned.add(message)
            warnings.warn(message, LongtailWarning, stacklevel=2)

    def save(self) -> None:
        self.pool.settle()
        super().save()

    def stop_if_asked(self) -> None:
        """Without a save. A signal to a whole job ends its servers too, and they stay ended."""
        if number := self._stop.number:
            raise Interrupted(number, self.saves._step)

    def checkpoint(self) -> int | None:
        """The version of the model as it is now, which is saved if need be."""
        self.pool.settle()
        if self.saves.current is None:
            self.save()
        return self.saves.current

    def _share_time(self, phases: dict[str, float]) -> None:
        """Divides the time since the last lap as a worker divided its own."""
        totals = self.stopwatch.totals
        self.stopwatch.lap("waiting")
        waited, worked = totals.pop("waiting"), math.fsum(phases.values())
        for phase, seconds in phases.items():
            totals[phase] = totals.get(phase, 0.0) + waited * seconds / worked


class CrewLoop(Loop):
    """The workers pause for each validation, so the model that is judged is the one saved."""

    _session: CrewSession

    def __init__(self, data: QueuedDataset, session: CrewSession) -> None:
        super().__init__(data, session)
        self._queue = data.queue

    def run(self) -> RunResult:
        if self._state.final:
            return self._finish()
        try:
            with self._session.stoppable():
                while self._train_a_stretch() and self._check() is not Verdict.STOP:
                    pass
        except ServerLostError:
            self._session.stop_if_asked()
            raise
        self._log_counts()
        return self._finish()

    def _train_a_stretch(self) -> bool:
        """Up to the next validation. False if there is nothing to judge."""
        session, state, every = self._session, self._state, self._config.train.validate_every
        assert every
        goal, line = state.validated_step + every, self._steps_per_line(every)
        while state.step < goal and len(self._queue):
            before = state.step
            session.pool.work(goal)
            if state.step // line > before // line:
                session.log_training()
            session.run_due_hooks()
        session.pool.settle()
        return state.step > state.validated_step

    def _validation(self) -> Iterator[Batch]:
        self._session.learner.group.gather()
        for batch in super()._validation():
            self._session.learner.fetch(batch)
            yield batch

    def _with_the_best(self) -> tuple[Learner, CheckpointManager]:
        """A whole copy in this process, in the config's storage tiers."""
        session, best = self._session, self._state.best
        assert best
        assert best.version
        learner = Learner(session.config, session.folder.path)
        learner.storage.spiller.notice = session.learner.storage.spiller.notice  # It is said once.
        saves = CheckpointManager(session.folder, session.config, learner, self._queue)
        saves.go_back(best.version)
        return learner, saves

    def _complete(self, learner: Learner, saves: CheckpointManager) -> None:
        super()._complete(learner, saves)
        assert self._state.best
        self._session.saves.current = self._state.best.version

    def _log_counts(self) -> None:
        counts = self._session.learner.group.counts()
        if not counts.updates:
            return
        self._session.history.add("servers", **counts._asdict())
        self._session.say(
            f"A step missed {counts.missed / counts.updates:.1f} other updates on average, and at "
            f"most {counts.most_missed:,}"
        )
        if counts.lost_inserts or counts.dropped:
            self._session.say(
                f"{counts.lost_inserts:,} deltas lost the race to create a row, and "
                f"{counts.dropped:,} came after their row was evicted"
            )
