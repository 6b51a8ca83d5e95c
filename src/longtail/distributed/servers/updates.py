"""What a worker and a server say to each other about tables, when gradients travel."""

from collections.abc import Sequence
from typing import Any

from longtail.distributed import wire
from longtail.table.remote import Wanted
from longtail.table.state import TableState, state_of


class TableGradients:
    """The worker sends gradients, and the server's optimizers apply them.

    A worker calls `ask`, `fill` and `take` on its working copies, with a message for each server.
    A server calls `answer` and `give` on its shards, and then takes a step.

    Attributes:
        lost_inserts: on a server, the first values of a key that another's had come before.
        dropped: on a server, the changes to rows that had been evicted since they were read.
    """

    def __init__(self, tables: Sequence[TableState], shards: int) -> None:
        self._tables, self._shards = tables, shards
        self._numbers = {table: n for n, table in enumerate(tables)}
        self.lost_inserts = self.dropped = 0

    def ask(self, wanted: Wanted) -> list[Any]:
        pairs = ((state_of(table), keys) for table, keys in wanted)
        return wire.ask(self._numbers, pairs, self._shards).messages()

    def answer(self, asked: Any) -> Any:
        return wire.answer(self._tables, [asked]).data

    def fill(self, asked: Sequence[Any], answers: Sequence[Any]) -> None:
        wire.fill(self._tables, asked, answers)

    def take(self) -> list[Any]:
        return wire.take(dict(enumerate(self._tables)), self._shards).messages()

    def give(self, taken: Any, repeated: int) -> None:
        wire.give(self._tables, [taken])
