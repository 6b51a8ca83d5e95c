"""What runs on the cluster: a run's servers and its workers."""

import time
import warnings
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from longtail.config.run import ResolvedConfig
from longtail.data.batch import Batch
from longtail.distributed.queue import WorkItem
from longtail.distributed.servers.actors import Actor
from longtail.distributed.servers.client import Client
from longtail.distributed.servers.dense import Norms
from longtail.distributed.servers.server import ParameterServer, Push, this_process
from longtail.errors import LongtailWarning
from longtail.table.shard import Shard
from longtail.training.ray.work import BatchRecipe, ItemReader
from longtail.training.step.local import LocalBackend

_SECONDS_PER_TASK = 0.5  # After this long a worker reports, and leaves its other steps to others.


class RunServer(ParameterServer):
    """A run's parameter server. Its tables are in the config's tiers, within its own budget."""

    def __init__(self, config: ResolvedConfig, run: str, index: int) -> None:
        backend = LocalBackend(config, run)
        shard = Shard(index, config.ray.servers)
        super().__init__(backend.model, backend.optimizers, shard, config.ray.update)
        self._storage, self._average = backend.storage, backend.average
        self.settle, self.prepare_repeat = backend.settle, backend.prepare_repeat

    def push(self, push: Push) -> None:
        super().push(push)
        self._average.add()
        self._storage.enforce_budget()

    def load(self, path: str, run: str | None, version: int) -> None:
        super().load(path, run, version)
        self._storage.enforce_budget()

    def spill_notice(self) -> str | None:
        return self._storage.spiller.notice


class Report(NamedTuple):
    """A worker's report of a task, all of whose pushes have been applied.

    Attributes:
        steps: the rows and the mean loss of each.
        finished: whether the item has no batch left.
        phases: the worker's seconds, by what they were spent on.
    """

    steps: list[tuple[int, float]]
    finished: bool
    phases: dict[str, float]
    warnings: list[str]


class Worker:
    """Trains in tasks of a few steps. Within one, it pulls a batch's rows a step ahead."""

    def __init__(self, recipe: BatchRecipe, run: str, servers: Sequence[Actor]) -> None:
        config = self._config = recipe.config
        self._backend, self._reader = LocalBackend(config), ItemReader(recipe, run)
        self._client = Client(self._backend.model, servers, config.ray.timeout, config.ray.update)
        _leave_to_servers(self._backend, config.ray.update == "delta")
        self._norms = Norms(self._backend.model)
        self._place: tuple[int, int, int] | None = None  # Of `_coming`.
        self._coming: Batch | None = None
        self._batches: Generator[Batch] | None = None

    def attach(self) -> str:
        """Attaches to the servers, once they have loaded the model. Returns where the worker is."""
        self._client.attach()
        return this_process()

    def train(self, item: WorkItem, step: int, rates: Sequence[float]) -> Report:
        """Trains on an item from its progress on: at most a step a rate, numbered from `step`."""
        phases: dict[str, float] = {}
        self._backend.stopwatch.restart(phases)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", LongtailWarning)
            self._seek(item)
            buffers = self._norms.other_buffers()
            steps = self._task(item, step, rates)
            self._norms.check_unchanged(buffers)
        self._place = item.epoch, item.number, item.progress + len(steps)
        said = [str(one.message) for one in caught if one.category is LongtailWarning]
        return Report(steps, self._coming is None, phases, said)

    def _seek(self, item: WorkItem) -> None:
        place = item.epoch, item.number, item.progress
        if place != self._place:
            if self._batches:
                self._batches.close()
            self._batches = self._reader.batches(item)
            self._coming = next(self._batches, None)
        self._place = None
        noise = np.random.SeedSequence([self._config.seed, *place]).generate_state(1)
        torch.default_generator.manual_seed(int(noise[0]))

    def _task(self, item: WorkItem, step: int, rates: Sequence[float]) -> list[tuple[int, float]]:
        assert self._batches
        client, backend, lap = self._client, self._backend, self._backend.stopwatch.lap
        steps: list[tuple[int, float]] = []
        end = time.monotonic() + _SECONDS_PER_TASK
        pull = self._coming and client.pull(backend.model.wanted(self._coming))
        while pull and (batch := self._coming):
            self._coming, done = next(self._batches, None), len(steps)
            lap("reading")
            client.receive(pull)
            more = done + 1 < len(rates) and time.monotonic() < end
            pull = (
                client.pull(backend.model.wanted(self._coming)) if more and self._coming else None
            )
            steps.append((len(batch), backend.step(batch, number=step + done, rate=rates[done])))
            client.push(
                (item.epoch, item.number), item.progress + done, rates[done], item.epoch - 1
            )
            lap("optimizers")
        client.flush()
        lap("optimizers")
        return steps


def _leave_to_servers(backend: LocalBackend, deltas: bool) -> None:
    """Takes away the optimizers whose steps are the servers'. The backend keeps them alive."""
    backend.optimizers = backend.optimizers[:-1] if deltas else []
    for optimizer in backend.optimizers:
        for group in optimizer.param_groups:
            group["shrink"] = 0
