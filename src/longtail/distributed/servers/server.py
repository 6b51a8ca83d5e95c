"""One parameter server. It takes one call at a time, so a push is applied whole."""

import os
import socket
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from longtail import checkpoint
from longtail.checkpoint import chain
from longtail.checkpoint import dense as saved_dense
from longtail.checkpoint.directory import Directory
from longtail.checkpoint.manifest import SavedTable
from longtail.checkpoint.parts import write_tables
from longtail.distributed import wire
from longtail.distributed.servers import dense
from longtail.distributed.servers.updates import Deltas, TableGradients
from longtail.errors import CheckpointError
from longtail.files import reporting
from longtail.optim.optimizer import step_all
from longtail.optim.rates import Rates
from longtail.table import snapshot
from longtail.table.discovery import table_states
from longtail.table.info import Stats, stats_of
from longtail.table.shard import Shard

Update = Literal["gradient", "delta"]
PROTOCOLS = {"gradient": TableGradients, "delta": Deltas}


class Pulled(NamedTuple):
    """A server's answer to a pull. `updates` is how many pushes it had applied."""

    rows: Any
    parameters: dense.Floats | None
    updates: int


class Push(NamedTuple):
    """One step's updates for one server.

    Attributes:
        stream, number: what identifies it. A stream's pushes come in rising order, from any worker.
        seen: the `updates` of the pull that it was worked out from.
        rate: a factor on the learning rates.
        repeated: how often its rows have been trained on before. If they have, no count rises.
    """

    stream: Hashable
    number: int
    seen: int
    rate: float
    rows: Any
    texts: bytes | None
    gradients: dense.DenseGradients
    statistics: dense.Statistics | None
    repeated: int = 0


class Counts(NamedTuple):
    """A server's counts since it started.

    Attributes:
        updates: pushes applied.
        repeats: pushes passed over, since they had been applied before.
        missed, most_missed: the updates between a pull and its push: in all, and at most.
        lost_inserts, dropped: see `TableGradients`.
    """

    updates: int
    repeats: int
    missed: int
    most_missed: int
    lost_inserts: int
    dropped: int


class ParameterServer:
    """Keeps one shard of each of the model's tables, and its share of the dense parameters."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        shard: Shard,
        update: Update = "gradient",
    ) -> None:
        self._model, self._optimizers, self._named = model, optimizers, table_states(model)
        self._tables = list(self._named.values())
        for table in self._tables:
            snapshot.narrow(table, shard, table.seed)
        self._protocol = PROTOCOLS[update](self._tables, shard.count)
        self._parameters = dense.dealt(model, shard.count)[shard.index]
        self._norms = dense.Norms(model)
        self._rates = Rates(optimizers)
        self._next: dict[Hashable, int] = {}
        self._updates = self._repeats = self._missed = self._most_missed = 0

    def pull(self, asked: Any, with_parameters: bool) -> Pulled:
        parameters = dense.flattened(self._parameters) if with_parameters else None
        return Pulled(self._protocol.answer(asked), parameters, self._updates)

    def push(self, push: Push) -> None:
        """Applies a push, unless it has been applied already."""
        if push.number < self._next.get(push.stream, 0):
            self._repeats += 1
            return
        self._next[push.stream] = push.number + 1
        self._missed += self._updates - push.seen
        self._most_missed = max(self._most_missed, self._updates - push.seen)
        self._updates += 1
        if push.texts:
            wire.give_texts(self._tables, [push.texts])
        self._protocol.give(push.rows, push.repeated)
        dense.give_gradients(self._parameters, push.gradients)
        if push.statistics:
            self._norms.give(push.statistics)
        self._rates.scale(push.rate)
        step_all(self._optimizers, push.repeated)

    def process(self) -> str:
        return this_process()

    def counts(self) -> Counts:
        own = self._updates, self._repeats, self._missed, self._most_missed
        return Counts(*own, self._protocol.lost_inserts, self._protocol.dropped)

    def stats(self) -> dict[str, Stats]:
        return {name: stats_of(table) for name, table in self._named.items()}

    def seeds(self) -> list[int]:
        return [table.seed for table in self._tables]

    def dense_state(self) -> bytes:
        """Returns the dense state in checkpoint form. Other servers' parts are as last loaded."""
        return saved_dense.capture(self._model, self._optimizers)

    def load(self, path: str, run: str | None, version: int) -> None:
        _shared_directory(path, run)
        checkpoint.load(path, self._model, self._optimizers, version=version)

    def base(self, path: str, run: str) -> chain.Base:
        """Finds what this server's part of the next version could be a delta on."""
        return chain.choose_base(_shared_directory(path, run), run, self._named)

    def write(self, path: str, version: int, consumers: dict[str, int]) -> dict[str, SavedTable]:
        with reporting("write to", f"the checkpoint directory {path}"):
            return write_tables(Directory(path), version, self._named, consumers)

    def saved(self, versions: chain.Chain) -> None:
        chain.follow(self._named, versions)


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _shared_directory(path: str, run: str | None) -> Directory:
    if (directory := Directory(path)).run() != run:
        raise CheckpointError(
            f"{directory} is not the same directory for the server in {this_process()}; put the "
            "run on a shared file system or at a URL"
        )
    return directory
