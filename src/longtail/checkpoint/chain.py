"""Finds what a delta can build on. A table tracks its changes for each directory on its own."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from longtail.checkpoint.directory import Directory
from longtail.checkpoint.manifest import Manifest
from longtail.table.ranks import ALONE, Ranks
from longtail.table.state import TableState

MAX_DELTAS = 64
_SMALL_BYTES = 1 << 20  # A chain this small is quick to load, whatever its base.
_MAX_CURSORS = 8  # Each costs every step a little, so the least recently saved to is let go.

new_consumer = itertools.count(1).__next__

Chain = tuple[Manifest, ...]
"""A version and its ancestors, newest first."""


class ChangeCursor(NamedTuple):
    """Where a table was last saved: as `name` in `chain`, less the changes kept for `consumer`."""

    consumer: int
    name: str
    chain: Chain


class Base(NamedTuple):
    """The chain that the next version extends, and the consumer of each table that has a delta."""

    chain: Chain = ()
    consumers: Mapping[str, int] = {}


# For each table, by run, the most recently used last. A load leaves older ones without a record.
_cursors: WeakKeyDictionary[TableState, dict[str, ChangeCursor]] = WeakKeyDictionary()


def follow(tables: Mapping[str, TableState], chain: Chain) -> None:
    """Notes that the tables now equal the chain's version. Hold their write locks."""
    run = chain[0].run
    for name, table in tables.items():
        cursors = _cursors.setdefault(table, {})
        stale = [run] if run in cursors else list(cursors)[: 1 - _MAX_CURSORS]
        for key in stale:
            table.forget_changes(cursors.pop(key).consumer)
        table.follow_changes(consumer := new_consumer())
        cursors[run] = ChangeCursor(consumer, name, chain)


def choose_base(
    directory: Directory, run: str, tables: Mapping[str, TableState], ranks: Ranks = ALONE
) -> Base:
    """Picks the version that the tables were last saved to or loaded from, if a delta pays."""
    chain, consumers = ranks.run_on_all(lambda: _own_base(directory, run, tables))
    proposals = ranks.gather((chain[0].id if chain else "", list(consumers)))
    versions, names = zip(*proposals, strict=True)
    if len(set(versions)) > 1:
        return Base()
    return Base(chain, {n: c for n, c in consumers.items() if all(n in some for some in names)})


def _own_base(directory: Directory, run: str, tables: Mapping[str, TableState]) -> Base:
    ready: dict[str, ChangeCursor] = {}
    for name, table in tables.items():
        cursor = _cursors.get(table, {}).get(run)
        if cursor and cursor.name == name and table.knows_changes(cursor.consumer):
            ready[name] = cursor
    chain = max((one.chain for one in ready.values()), key=lambda c: c[0].version, default=())
    if not chain or _is_long(chain) or not directory.holds(chain):
        return Base()
    return Base(
        chain, {n: one.consumer for n, one in ready.items() if one.chain[0].id == chain[0].id}
    )


def _is_long(chain: Chain) -> bool:
    """Whether loading the deltas would take longer than loading their base."""
    *deltas, base = (
        sum(file.size for table in manifest.tables.values() for file in table.files)
        for manifest in chain
    )
    return len(deltas) >= MAX_DELTAS or sum(deltas) > max(base, _SMALL_BYTES)
