"""All the servers together, for the process that leads them: totals and checkpoints."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from longtail.checkpoint import dense as saved_dense
from longtail.checkpoint import tree
from longtail.checkpoint.chain import Base
from longtail.checkpoint.directory import Directory
from longtail.checkpoint.manifest import BadVersionError
from longtail.checkpoint.report import LoadReport
from longtail.checkpoint.saving import finish_version
from longtail.distributed.servers import dense
from longtail.distributed.servers.actors import Actor, answers
from longtail.distributed.servers.server import Counts
from longtail.errors import CheckpointError, LongtailError, LongtailWarning
from longtail.table.info import Stats, total


class Group:
    """Saves and loads ordinary checkpoints. No worker may push meanwhile.

    Args:
        model, optimizers: built as the servers' are. Only their dense state is used.
    """

    def __init__(
        self,
        servers: Sequence[Actor],
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        timeout: float,
    ) -> None:
        self.servers, self._timeout = servers, timeout
        self._model, self._optimizers = model, list(optimizers)

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        """Makes the same call to every server, and returns their results."""
        calls = [server.call(method, *arguments) for server in self.servers]
        return answers(self.servers, calls, self._timeout)

    def counts(self) -> Counts:
        """Combines the servers' counts: totals for rows, and the highest of any for pushes."""
        *pushes, lost_inserts, dropped = zip(*self.call_all("counts"), strict=True)
        return Counts._make([*map(max, pushes), sum(lost_inserts), sum(dropped)])

    def stats(self) -> dict[str, Stats]:
        shards: list[dict[str, Stats]] = self.call_all("stats")
        return {name: total(own, [one[name] for one in shards]) for name, own in shards[0].items()}

    def gather(self) -> None:
        """Gives the model and the optimizers here the servers' dense state."""
        whole, *others = map(tree.decode, self.call_all("dense_state"))
        hands = dense.dealt(self._model, len(self.servers))[1:]
        names = list(self._model.named_parameters(remove_duplicate=False))
        for theirs, parameters in zip(others, hands, strict=True):
            own = set(map(id, parameters))
            whole["model"].update({n: theirs["model"][n] for n, one in names if id(one) in own})
            for number, optimizer in enumerate(self._optimizers):
                into, of = (one["optimizers"][number]["state"]["state"] for one in (whole, theirs))
                _take_states(into, of, optimizer, own)
        self._restore(tree.encode(whole), [])

    def save(self, path: str, others: Sequence[Any], extra: Any) -> int:
        """Saves a version as `lt.save` does with `delta=True`. Each server writes its own rows."""
        self.gather()
        directory, state = Directory(path), [*self._optimizers, *others]
        with directory.writing():
            run, version = directory.begin()
            try:
                bases = _agreed(self.call_all("base", path, run))
                calls = [
                    server.call("write", path, version, base.consumers)
                    for server, base in zip(self.servers, bases, strict=True)
                ]
                shards = answers(self.servers, calls, self._timeout)
                captured = saved_dense.capture(self._model, state)
                manifest = finish_version(
                    directory, run, version, bases[0], captured, shards, extra
                )
            except BaseException:
                with suppress(OSError, LongtailError):  # The next save clears what is left.
                    directory.remove(version)
                raise
        self.call_all("saved", (manifest, *bases[0].chain))
        return version

    def load(self, path: str, others: Sequence[Any], version: int | None = None) -> LoadReport:
        """Loads exactly `version`, or else the newest that is whole for every server."""
        directory, refusals = Directory(path), []
        for candidate in [version] if version else reversed(directory.folders()):
            try:
                report = self._load(directory, candidate, others)
            except BadVersionError as error:
                refusals.append(f"version {candidate}: {error}")
                continue
            if refusals:
                lines = [f"loading version {candidate}, the newest whole one:", *refusals]
                warnings.warn("\n  ".join(lines), LongtailWarning, stacklevel=2)
            return report
        raise CheckpointError("\n  ".join([f"no version in {directory} is whole:", *refusals]))

    def _load(self, directory: Directory, version: int, others: Sequence[Any]) -> LoadReport:
        manifest = directory.manifest(version)
        self.call_all("load", str(directory), directory.run(), version)
        for name, stats in self.stats().items():
            if stats.rows != (saved := manifest.tables[name].header.rows):
                raise CheckpointError(
                    f"table {name!r} was saved with {saved:,} rows, but {stats.rows:,} were found"
                )
        self._restore(directory.read(version, manifest.dense).tobytes(), others)
        return LoadReport(version, manifest.extra)

    def _restore(self, data: bytes, others: Sequence[Any]) -> None:
        stateful, report = [*self._optimizers, *others], LoadReport(0, None)
        with saved_dense.Restoration(data, self._model, stateful, report).applied():
            if differences := report.differences():
                raise CheckpointError(f"the saved dense state does not fit: {differences[0]}")


def _take_states(
    whole: dict[int, Any], theirs: dict[int, Any], optimizer: torch.optim.Optimizer, own: set[int]
) -> None:
    members = (one for group in optimizer.param_groups for one in group["params"])
    whole.update({n: theirs[n] for n, one in enumerate(members) if id(one) in own and n in theirs})


def _agreed(bases: list[Base]) -> list[Base]:
    """Keeps a table's delta only if every server has one, and on the same version."""
    if len({base.chain[0].id if base.chain else None for base in bases}) > 1:
        return [Base()] * len(bases)
    names = set.intersection(*(set(base.consumers) for base in bases))
    return [Base(base.chain, {name: base.consumers[name] for name in names}) for base in bases]
