"""The backend whose model is on parameter servers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from longtail.checkpoint import LoadReport
from longtail.config.run import ResolvedConfig
from longtail.data.batch import Batch
from longtail.distributed.servers.actors import Actor
from longtail.distributed.servers.client import Client
from longtail.distributed.servers.group import Group
from longtail.table.info import Stats
from longtail.training.step.local import LocalBackend


class ServerBackend:
    """The command's view of the servers. Its own tables hold only the rows that it is scoring."""

    def __init__(self, config: ResolvedConfig, servers: Sequence[Actor]) -> None:
        own, options = LocalBackend(config), config.ray
        self.model, self.ranks, self.stopwatch = own.model, own.ranks, own.stopwatch
        self.spiller, self._random = own.storage.spiller, own.random
        self.group = Group(servers, own.model, own.optimizers, options.timeout)
        self._client = Client(own.model, servers, options.timeout, options.update)

    def settle(self) -> None:
        self.group.call_all("settle")

    def prepare_repeat(self, steps: int, rate: float) -> None:
        self.group.call_all("prepare_repeat", steps, rate)

    def save(self, path: str, others: Sequence[Any], extra: Any) -> int:
        return self.group.save(path, [self._random, *others], extra)

    def load(self, path: str, others: Sequence[Any], version: int | None) -> LoadReport:
        return self.group.load(path, [] if version else [self._random, *others], version)

    def ready_to_score(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        self.group.gather()
        for batch in batches:
            self._client.receive(self._client.pull(self.model.wanted(batch), parameters=False))
            yield batch

    def table_stats(self) -> dict[str, Stats]:
        return self.group.stats()

    def announce_spilling(self) -> None:
        for notice in filter(None, self.group.call_all("spill_notice")):
            self.spiller.announce(notice)
