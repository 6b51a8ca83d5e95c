"""The two ways that a worker updates a server's tables: by gradients, or by changes to rows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from longtail.distributed import wire
from longtail.nn.embedding import Embedding
from longtail.table.keys import KeyArray
from longtail.table.remote import Wanted
from longtail.table.shard import owners
from longtail.table.state import TableState, state_of
from longtail.table.table import Table

Layout = tuple[str, int, int, float]
"""A table's optimizer state: its name, its vectors and scalars a row, and where they start."""


class TableGradients:
    """The protocol in which workers send gradients, and the server's optimizers apply them.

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


class PulledRows(NamedTuple):
    """Rows, or changes to rows that were `found` when they were read and else whole new ones."""

    keys: KeyArray
    found: NDArray[np.bool_]
    values: NDArray[np.float32]
    states: NDArray[np.float32]
    counts: NDArray[np.int64]
    layout: Layout

    def where(self, chosen: NDArray[np.bool_]) -> "PulledRows":
        return PulledRows(*(column[chosen] for column in self[:-1]), self.layout)  # type: ignore[call-arg, arg-type]


class Deltas(TableGradients):
    """The protocol in which a worker steps its own copies, and the server adds up the changes.

    The step that the server then takes has no gradient, but it moves the clock, sweeps and evicts.
    """

    def __init__(self, tables: Sequence[TableState], shards: int) -> None:
        super().__init__(tables, shards)
        self._read: list[dict[int, PulledRows]] = []

    def ask(self, wanted: Wanted) -> list[dict[int, KeyArray]]:
        listed: dict[int, list[KeyArray]] = {}
        for table, keys in wanted:
            listed.setdefault(self._numbers[state_of(table)], []).append(keys)
        asked: list[dict[int, KeyArray]] = [{} for _ in range(self._shards)]
        for number, arrays in listed.items():
            owner = owners(keys := np.unique(np.concatenate(arrays)), self._shards)
            for shard, own in enumerate(asked):
                own[number] = keys[owner == shard]
        return asked

    def answer(self, asked: dict[int, KeyArray]) -> dict[int, PulledRows]:
        return {number: _read(self._tables[number], keys) for number, keys in asked.items()}

    def fill(self, asked: Sequence[Any], answers: Sequence[dict[int, PulledRows]]) -> None:
        self._read = list(answers)
        for number, first in answers[0].items():
            with self._tables[number].writing() as core:
                core.clear()
                # Until its first push has reached every server, they may differ in their state.
                core.set_state(*first.layout)
                for rows in (answer[number].where(answer[number].found) for answer in answers):
                    states = rows.states if rows.layout == first.layout else None
                    core.upsert(rows.keys, rows.values, _unless_empty(states), rows.counts)

    def take(self) -> list[dict[int, PulledRows]]:
        return [
            {
                number: _change(rows, _read(self._tables[number], rows.keys), self._read[0][number])
                for number, rows in read.items()
                if self._tables[number].trainable
            }
            for read in self._read
        ]

    def give(self, taken: dict[int, PulledRows], repeated: int) -> None:
        for number, change in taken.items():
            self._add(self._tables[number], change._replace(counts=change.counts * (not repeated)))
        wire.give(self._tables, [_no_gradient(n, self._tables[n].dim) for n in taken])

    def _add(self, table: TableState, change: PulledRows) -> None:
        with table.writing() as core:
            if core.state()[:3] != change.layout[:3]:
                core.set_state(*change.layout)
            table.write_in_next_step(lambda: self._accumulate(table, change))

    def _accumulate(self, table: TableState, change: PulledRows) -> int:
        """Adds the changes to the rows, and returns how many rows it made."""
        applied = table.accumulate(change.keys, change.values, change.found)
        self.lost_inserts += int((~applied & ~change.found).sum())
        self.dropped += int((~applied & change.found).sum())
        change = change.where(applied)
        now = _read(table, change.keys)
        states = _unless_empty(now.states + change.states)
        table.synced().upsert(now.keys, now.values, states, now.counts + change.counts)
        return int((~change.found).sum())


def _read(table: TableState, keys: KeyArray) -> PulledRows:
    with table.reading() as core:
        layout, n = core.state(), len(keys)
        values, states = (
            np.empty((n, width), np.float32)
            for width in (table.dim, layout[1] * table.dim + layout[2])
        )
        found, counts = np.empty(n, np.bool_), np.empty(n, np.int64)
        core.read(keys, found, values, _unless_empty(states), counts)
    return PulledRows(keys, found, values, states, counts, layout)


def _change(before: PulledRows, after: PulledRows, filled_as: PulledRows) -> PulledRows:
    """Finds how the step changed its rows. State that was not read began at its initial value."""
    began: Any = np.float32(after.layout[3])
    if before.layout == filled_as.layout == after.layout:
        began = np.where(before.found[:, None], before.states, began)
    counts = after.counts - before.counts
    changes = after.values - before.values, after.states - began, counts
    return PulledRows(after.keys, before.found, *changes, after.layout).where(counts > 0)


def _unless_empty(states: NDArray[np.float32] | None) -> NDArray[np.float32] | None:
    return states if states is not None and states.shape[1] else None


@functools.cache
def _no_gradient(number: int, dim: int) -> wire.Message:
    """Makes a message that says only that backward reached this table."""
    from longtail.optim import SGD

    copy = Table(dim, seed=0)
    _optimizer = SGD([copy])  # Or backward warns that the table has none.
    with torch.enable_grad():
        Embedding(copy)(np.empty(0, np.int64)).sum().backward()
    return wire.take({number: state_of(copy)}, 1).data
