"""The loop whose steps are taken by workers on a Ray cluster. It runs in the command's process."""

import contextlib
import dataclasses
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator

from longtail.checkpoint.directory import Directory
from longtail.distributed.queue import WorkItem
from longtail.distributed.servers import cluster
from longtail.distributed.servers.actors import Actor, Cluster, ServerLostError
from longtail.errors import LongtailWarning, StateError
from longtail.run.folder import RunResult
from longtail.run.state import Best
from longtail.signals import Interrupted
from longtail.table.discovery import tables
from longtail.training.loops.base import TrainingJob
from longtail.training.loops.checkpoints import CheckpointManager
from longtail.training.loops.validating import ValidatingLoop, gate_for
from longtail.training.publishing.gate import EpochGate
from longtail.training.publishing.next_item import NextItemEpochGate
from longtail.training.publishing.schedule import PublishSchedule
from longtail.training.ray.actors import Report, RunServer, Worker
from longtail.training.ray.backend import ServerBackend
from longtail.training.ray.pool import WorkerPool
from longtail.training.ray.work import QueuedDataset
from longtail.training.step.local import LocalBackend


class RayLoop(ValidatingLoop[QueuedDataset, ServerBackend]):
    """Records the steps as workers report them. They pause for each save and each validation.

    Publishing and the final model go through a whole copy of the model in this process.
    """

    data_type = QueuedDataset

    @classmethod
    def train(cls, job: TrainingJob[QueuedDataset]) -> RunResult:
        """Trains on a cluster, and restarts the servers from the last checkpoint if one dies."""
        config, folder, gate = job.data.config, job.launch.folder, gate_for(job)
        assert config.ray.address
        with (
            PublishSchedule(config, job.backend.model, gate, job.data.store) as publishing,
            cluster.connected(config.ray.address, config.ray.threads) as actors,
            job.claimed(),
            contextlib.redirect_stdout(sys.stderr),  # Ray prints its news.
        ):
            if job.first:
                CheckpointManager(folder, config, job.backend, job.data.queue).save(job.first)
            for table in tables(job.backend.model).values():
                table.clear()
            job, saved, deaths = dataclasses.replace(job, first=None), None, 0
            while True:
                try:
                    with _started(job, actors) as (backend, workers, spawn):
                        return cls(job, backend, publishing, gate, workers, spawn).run()
                except ServerLostError as error:
                    before, saved = saved, Directory(folder.checkpoints).latest()
                    deaths = deaths + 1 if saved == before else 1
                    if deaths > config.ray.restarts:
                        raise StateError(_giving_up(error, deaths)) from None
                    job.launch.progress.say(f"Going back to the last checkpoint, since {error}")

    def __init__(
        self,
        job: TrainingJob[QueuedDataset],
        backend: ServerBackend,
        publishing: PublishSchedule,
        gate: EpochGate | NextItemEpochGate | None,
        workers: list[Actor],
        spawn: Callable[[int], Actor],
    ) -> None:
        super().__init__(job, backend, publishing, gate, job.data.queue)
        self._pool = WorkerPool(self.config.ray, self.data.queue, workers, spawn, self)
        self._whole, self._warned = job.backend, set[str]()
        self._version: int | None = self.checkpoints.version  # Of the model, until it trains on.

    def run(self) -> RunResult:
        position = self.state.position
        self.progress.epoch(position.epoch, self.data.split.rows, position.rows)
        self._pool.start()
        self.stopwatch.restart(self.state.phases)
        if not self.state.final:
            try:
                self._train_and_validate()
            except ServerLostError:
                if number := self.stop_request.number:  # It reached the servers too.
                    raise Interrupted(number, self.checkpoints.step) from None
                raise
            self._log_counts()
        return self._finish()

    @property
    def step(self) -> int:
        return self.state.step

    def say(self, line: str) -> None:
        self.progress.say(line)

    def record(self, worker: int, item: WorkItem, report: Report) -> None:
        self._share_time(report.phases)
        for rows, loss in report.steps:
            if item.epoch > self.state.position.epoch:  # Epochs overlap, and the latest one counts.
                self.progress.epoch(item.epoch, self.data.split.rows, 0)
            self._count_step(max(item.epoch, self.state.position.epoch), rows, loss)
            self._version = None
        if report.finished:
            batches = item.progress + len(report.steps)
            self.log.add("item", item=[item.epoch, item.number], worker=worker, batches=batches)
        for message in (message for message in report.warnings if message not in self._warned):
            self._warned.add(message)
            warnings.warn(message, LongtailWarning, stacklevel=2)

    def save(self) -> None:
        self._pool.settle()
        super().save()
        self._version = self.checkpoints.version

    def publish(self, *, last: bool) -> None:
        if self.publishing.is_stale:
            self._pool.settle()
            if self._version is None:
                self.save()
        super().publish(last=last)

    def _refresh(self) -> None:
        self._whole.load(self.folder.checkpoints, (), self._version)

    def _train_until(self, step: int) -> None:
        state = self.state
        while state.step < step and len(self.data.queue):
            if self._relearns and self.data.queue._hold_after(state.position.epoch):
                if not self._begin_epoch():
                    break
                self.progress.epoch(state.position.epoch, self.data.split.rows, 0)
                continue
            lines = state.step // self._steps_per_line
            self._pool.work(step)
            if state.step // self._steps_per_line > lines:
                self.log_training()
            self.run_due_hooks()
        self._pool.settle()

    def _go_back(self, best: Best) -> None:
        super()._go_back(best)
        self._version = best.version

    def _make_final_model(self, best: Best) -> None:
        assert best.version
        backend = LocalBackend(self.config, self.folder.path)
        backend.stopwatch = self.stopwatch
        backend.storage.spiller.notice = self.backend.spiller.notice  # It is said once.
        checkpoints = CheckpointManager(self.folder, self.config, backend, self.data.queue)
        checkpoints.go_back(best.version)
        self._complete(best, backend, checkpoints)
        self._version = checkpoints.version

    def _share_time(self, phases: dict[str, float]) -> None:
        """Divides the time since the last lap as a worker divided its own."""
        totals = self.stopwatch.totals
        self.stopwatch.lap("waiting")
        waited, worked = totals.pop("waiting"), math.fsum(phases.values())
        for phase, seconds in phases.items():
            totals[phase] = totals.get(phase, 0.0) + waited * seconds / worked

    def _log_counts(self) -> None:
        counts = self.backend.group.counts()
        if not counts.updates:
            return
        self.log.add("servers", **counts._asdict())
        self.say(
            f"A step missed {counts.missed / counts.updates:.1f} other updates on average, and at "
            f"most {counts.most_missed:,}"
        )
        if counts.lost_inserts or counts.dropped:
            self.say(
                f"{counts.lost_inserts:,} deltas lost the race to create a row, and "
                f"{counts.dropped:,} came after their row was evicted"
            )


@contextlib.contextmanager
def _started(
    job: TrainingJob[QueuedDataset], actors: Cluster
) -> Iterator[tuple[ServerBackend, list[Actor], Callable[[int], Actor]]]:
    """Starts the servers and the workers, and gives a way to replace a worker. All end with it."""
    config, path = job.data.config, job.launch.folder.path
    servers: list[Actor] = []
    workers: list[Actor] = []

    def spawn(number: int) -> Actor:
        return actors.spawn(f"worker {number}", Worker, job.data.recipe, path, servers)

    try:
        for number in range(config.ray.servers):
            servers.append(actors.spawn(f"server {number}", RunServer, config, path, number))
        workers.extend(map(spawn, range(config.ray.workers)))
        backend = ServerBackend(config, servers)
        for number, process in enumerate(backend.group.call_all("process")):
            job.launch.progress.say(f"Server {number} is {process}")
        yield backend, workers, spawn
    finally:
        for actor in itertools.chain(workers, servers):
            actor.stop()


def _giving_up(error: ServerLostError, deaths: int) -> str:
    often = f", the last of {deaths} servers lost since the last checkpoint" if deaths > 1 else ""
    return (
        f"{error}{often}. See that the cluster has CPUs and memory to spare, or raise ray.timeout "
        "if it is only slow; the same command then resumes the run"
    )
