"""How modules and optimizers reach a table whose rows are spread over ranks.

Such a table holds one shard, and has a working copy. Lookups first fetch their rows into the copy
and then read that; backward leaves its gradient there; a step sends that to the shards.
`longtail.distributed` does the sending.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from longtail.table.keys import KeyArray
from longtail.table.ranks import Ranks

if TYPE_CHECKING:
    from longtail.table.table import Table

Wanted: TypeAlias = Iterable[tuple["Table", KeyArray]]
"""Flat keys that are about to be looked up. Tables and keys may repeat."""


class Exchange(Ranks):
    """Ranks that share tables. Each call passes over the tables that are not sharded."""

    held: frozenset[Table] = frozenset()
    """The tables whose copies have all that is wanted for now."""

    def pull(self, wanted: Wanted) -> frozenset[Table]:
        """Fills the copies, and says whose. Ranks that wait in any other call serve this one."""
        raise NotImplementedError

    def before_step(self, groups: Sequence[tuple[Any, ...]]) -> None:
        """Gives the shards their gradients. Each group is tables, and then its step's settings."""
        raise NotImplementedError

    def clip(self, tables: Sequence[Table], dense: float, limit: float) -> float:
        """Clips the tables' gradients along with a dense squared norm. Returns the joint norm."""
        raise NotImplementedError

    def discarded(self, tables: Iterable[Table]) -> None:
        """Hears that this rank has dropped their gradients."""
        raise NotImplementedError


def exchange_of(tables: Iterable[Table]) -> Exchange | None:
    for table in tables:
        if table._exchange:
            return table._exchange
    return None


def readable(table: Table) -> Table:
    """What lookups read: its working copy if it has one."""
    return table._copy or table


@contextmanager
def fetched(tables: Sequence[Table], wanted: Callable[[], Wanted]) -> Iterator[None]:
    """Fetches rows in one exchange. Lookups of those tables within the block then fetch nothing."""
    exchange = exchange_of(tables)
    if exchange is None or exchange.held.issuperset(t for t in tables if t._exchange):
        yield
        return
    before = exchange.held
    exchange.held |= exchange.pull(pair for pair in wanted() if pair[0] not in before)
    try:
        yield
    finally:
        exchange.held = before
