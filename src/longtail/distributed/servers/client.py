"""A worker's end of the parameter servers."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from longtail.checkpoint import dense as saved_dense
from longtail.checkpoint.report import LoadReport
from longtail.distributed import wire
from longtail.distributed.servers import dense
from longtail.distributed.servers.actors import Actor, answers
from longtail.distributed.servers.server import PROTOCOLS, Pulled, Push, Update
from longtail.table.discovery import table_states
from longtail.table.remote import Wanted


class Pull(NamedTuple):
    """A request for rows that is under way."""

    asked: list[Any]
    calls: list[Future[Pulled]]


class Client:
    """Makes a model's tables working copies, which hold only the rows that were last received.

    A step is `pull`, `receive`, forward and backward, then `push`. With deltas, the table
    optimizers step before the push. The next step's `pull` may come at any time.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        servers: Sequence[Actor],
        timeout: float,
        update: Update = "gradient",
    ) -> None:
        self._model, self._servers, self._timeout = model, servers, timeout
        self._tables = list(table_states(model).values())
        for table in self._tables:
            table.become_working_copy()
        self._protocol = PROTOCOLS[update](self._tables, len(servers))
        self._parameters = dense.dealt(model, len(servers))
        self._norms = dense.Norms(model)
        self._seen = [0] * len(servers)
        self._pushes: list[Future[None]] = []

    def attach(self) -> None:
        """Takes over what training never changes: seeds, buffers and frozen parameters."""
        first = self._servers[0]
        calls = [first.call("seeds", repeatable=True), first.call("dense_state", repeatable=True)]
        seeds, state = answers([first] * 2, calls, self._timeout)
        for table, seed in zip(self._tables, seeds, strict=True):
            table.reseed(seed)
        with saved_dense.Restoration(state, self._model, [], LoadReport(0, None)).applied():
            pass

    def pull(self, wanted: Wanted, *, parameters: bool = True) -> Pull:
        """Asks each server for its rows, and its dense `parameters`. It does not wait."""
        asked = self._protocol.ask(wanted)
        calls = [
            server.call("pull", own, parameters, repeatable=True)
            for server, own in zip(self._servers, asked, strict=True)
        ]
        return Pull(asked, calls)

    def receive(self, pull: Pull) -> None:
        """Waits for the answers, and puts them in the model."""
        pulled: list[Pulled] = answers(self._servers, pull.calls, self._timeout)
        self._protocol.fill(pull.asked, [one.rows for one in pulled])
        self._seen = [one.updates for one in pulled]
        for parameters, one in zip(self._parameters, pulled, strict=True):
            if one.parameters is not None:
                dense.assign(parameters, one.parameters)
                self._norms.clear()

    def push(self, stream: Hashable, number: int, rate: float = 1.0, repeated: int = 0) -> None:
        """Sends a step's updates. It waits only for the push before, so that none overtakes."""
        noted = {n: table for n, table in enumerate(self._tables) if table.strings}
        texts = wire.take_texts(noted, len(self._servers)) if noted else None
        pushes = [
            Push(
                stream,
                number,
                self._seen[shard],
                rate,
                rows,
                texts[shard] if texts else None,
                dense.take_gradients(self._parameters[shard]),
                None if shard else self._norms.take(),
                repeated,
            )
            for shard, rows in enumerate(self._protocol.take())
        ]
        self.flush()
        self._pushes = [
            server.call("push", push, repeatable=True)
            for server, push in zip(self._servers, pushes, strict=True)
        ]

    def flush(self) -> None:
        """Waits until the last push has been applied."""
        if pushes := self._pushes:
            self._pushes = []
            answers(self._servers, pushes, self._timeout)
