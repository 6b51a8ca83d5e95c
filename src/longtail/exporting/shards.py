"""Publishing sharded tables. The leader writes the bundle, and has the others send their rows."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import nn

from longtail.bundle import parts
from longtail.bundle.rows import Rows, TableShape
from longtail.exporting.tables import Tables
from longtail.table.discovery import ranks_for
from longtail.table.ranks import Ranks

_T = TypeVar("_T")


class ShardedTables(Tables):
    """The leader's `Tables` for a sharded model, used within `led`.

    It holds one part from each rank at a time.
    """

    sharded = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._ranks = ranks_for(model)
        self._files: Iterator[Any] = iter(())

    def rows(self, shapes: Sequence[TableShape]) -> Iterator[Rows]:
        return self._gathered("rows", shapes)

    def changes(self, shapes: Sequence[TableShape]) -> Callable[[], Iterator[Rows]] | None:
        known = all(self._order("known", shapes))
        return (lambda: self._gathered("changes", shapes)) if known else None

    def follow(self) -> None:
        self._order("follow")

    def obey(self) -> None:
        """Carries out the leader's orders until it is done. Only the leader raises any error."""
        while order := self._ranks.gather(None)[0]:
            with contextlib.suppress(Exception):
                self._do(order[0], list(map(TableShape.model_validate, order[1])))
        self._files = iter(())

    def _gathered(self, what: str, shapes: Sequence[TableShape]) -> Iterator[Rows]:
        self._order(what, shapes)
        while files := list(filter(None, self._order("more"))):
            for file in files:
                yield from parts.decode(np.frombuffer(file, np.uint8), shapes, "a rank's rows")

    def _order(self, what: str, shapes: Sequence[TableShape] = ()) -> list[Any]:
        self._ranks.gather([what, [shape.model_dump() for shape in shapes]])
        return self._do(what, shapes)

    def _do(self, what: str, shapes: Sequence[TableShape]) -> list[Any]:
        """Carries out one order. Every rank calls it at once."""
        ranks = self._ranks
        if what == "known":
            return ranks.gather_results(lambda: Tables.changes(self, shapes) is not None)
        if what == "follow":
            return ranks.gather_results(super().follow)
        if what == "more":
            file = ranks.run_on_all(lambda: bytes(next(self._files, b"")))
            return ranks.all_to_all([file, *itertools.repeat(b"", ranks.size - 1)])
        changes = super().changes(shapes) if what == "changes" else None
        self._files = parts.encode(changes() if changes else super().rows(shapes))
        return []


def tables_for(model: nn.Module) -> Tables:
    return Tables(model) if ranks_for(model).size == 1 else ShardedTables(model)


def led(ranks: Ranks, tables: Tables | None, work: Callable[[], _T]) -> _T:
    """Runs `work` on the leader while the others' `tables` obey. All get its result or error."""

    def part() -> Any:
        if not ranks.leads:
            assert isinstance(tables, ShardedTables)
            return tables.obey()
        try:
            return work()
        finally:
            ranks.gather(None)

    result: _T = ranks.gather_results(part)[0]
    return result
