"""Runs a job on a cluster, and starts it again from its last checkpoint when a server dies."""

import contextlib
import itertools
import sys
from dataclasses import dataclass

from longtail.checkpoint.directory import Directory
from longtail.distributed import link
from longtail.distributed.servers.actors import Actor, Cluster, ServerLostError
from longtail.distributed.servers.cluster import library
from longtail.errors import InvalidValueError, StateError
from longtail.run.fingerprints import Frames
from longtail.run.folder import RunFolder, RunResult
from longtail.training.logs.progress import Progress
from longtail.training.ray import loop
from longtail.training.ray.actors import RunServer, Worker
from longtail.training.ray.pool import WorkerPool
from longtail.training.ray.work import QueuedDataset


@dataclass(frozen=True)
class Driver:
    """For a claimed folder that has a checkpoint."""

    cluster: Cluster
    folder: RunFolder
    data: QueuedDataset
    publishing: loop.Republishing
    progress: Progress

    def run(self) -> RunResult:
        """Finish the run. Raises `Interrupted` after a signal."""
        saved, deaths = None, 0
        while True:
            try:
                return self._attempt()
            except ServerLostError as error:
                before, saved = saved, Directory(self.folder.checkpoints).latest()
                deaths = deaths + 1 if saved == before else 1
                if deaths > self.data.config.ray.restarts:
                    raise StateError(_giving_up(error, deaths)) from None
                self.progress.say(f"Going back to the last checkpoint, since {error}")

    def _attempt(self) -> RunResult:
        config, folder, options = self.data.config, self.folder, self.data.config.ray
        servers: list[Actor] = []
        workers: list[Actor] = []

        def spawn(number: int) -> Actor:
            return self.cluster.spawn(f"worker {number}", Worker, self.data.recipe, servers)

        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints its news.
            stack.callback(_stop, workers, servers)
            for n in range(options.servers):
                servers.append(self.cluster.spawn(f"server {n}", RunServer, config, folder.path, n))
            workers.extend(map(spawn, range(options.workers)))
            learner = loop.Overseer(config, servers)
            for number, process in enumerate(learner.group.call_all("process")):
                self.progress.say(f"Server {number} is {process}")
            saves = loop.GroupSaves(folder, config, learner, self.data.queue)
            state = saves.resume()
            if state.step:
                where = f"epoch {state.position.epoch}, step {state.step:,}"
                self.progress.say(f"Resuming {folder.path} at {where}")
            given = (config, folder, learner, saves, self.publishing, self.progress, state)
            session = loop.CrewSession(*given, epoch_rows=self.data.split.rows)
            session.pool = WorkerPool(options, self.data.queue, workers, spawn, session)
            self.publishing.checkpoint = session.checkpoint
            session.pool.start()
            session.stopwatch.restart(state.phases)
            return loop.CrewLoop(self.data, session).run()


def check_can_start(frames: Frames) -> None:
    """Before any data is read."""
    if frames.train:
        raise InvalidValueError(
            "with Ray, each worker reads the training data itself; write the frame as Parquet"
        )
    if link.launched_ranks() > 1:
        raise InvalidValueError("--ray starts its own workers; run it without torchrun")
    library()


def _stop(*groups: list[Actor]) -> None:
    for actor in itertools.chain(*groups):
        actor.stop()


def _giving_up(error: ServerLostError, deaths: int) -> str:
    often = f", the last of {deaths} servers lost since the last checkpoint" if deaths > 1 else ""
    return (
        f"{error}{often}. See that the cluster has CPUs and memory to spare, or raise ray.timeout "
        "if it is only slow; the same command then resumes the run"
    )
