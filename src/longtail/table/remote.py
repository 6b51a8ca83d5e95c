"""Fetches the rows of sharded tables ahead of their lookups. `longtail.distributed` sends them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from longtail.table.keys import KeyArray
from longtail.table.state import exchange_of, state_of
from longtail.table.table import Table

Wanted: TypeAlias = Iterable[tuple[Table, KeyArray]]
"""Flat keys that are about to be looked up. Tables and keys may repeat."""


@contextmanager
def fetched(tables: Sequence[Table], wanted: Callable[[], Wanted]) -> Iterator[None]:
    """Fetches rows in one exchange. Lookups of those tables within the block then fetch nothing."""
    exchange = exchange_of(map(state_of, tables))
    if not exchange or exchange.held.issuperset(t for t in map(state_of, tables) if t.exchange):
        yield
        return
    before, pairs = exchange.held, ((state_of(table), keys) for table, keys in wanted())
    exchange.held |= exchange.pull(pair for pair in pairs if pair[0] not in before)
    try:
        yield
    finally:
        exchange.held = before
