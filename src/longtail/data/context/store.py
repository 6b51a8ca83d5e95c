"""A run's side tables and histories, in tables of their own."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from longtail.data.chunk import Chunk
from longtail.data.context import events
from longtail.data.context.catalogue import Catalogue
from longtail.data.context.completion import Stores, happened
from longtail.data.context.events import EventFile, EventIndex, Happened
from longtail.data.context.records import RecordTable
from longtail.data.context.sides import Side, SideRows
from longtail.data.context.spec import HISTORY, MOST_SEEN, ContextSpec, SideTable, key_feature
from longtail.data.encoding import Tally, processed
from longtail.data.features import Checked, FeatureSpec, Id, Targets
from longtail.data.shuffle import cache_folder
from longtail.data.source import Data, Source
from longtail.table.ranks import Ranks
from longtail.table.table import Table

# More than a model reads, so that a history which is cut at an earlier time is still whole.
KEPT_EVENTS = 200
CATALOGUE = "catalogue"
LEAST_KEPT = 0.5  # A newer side table with less of the keys than this may be broken.


class ContextStore:
    """The records of each join, and of each user's latest events. One thread at a time may write.

    Args:
        memory: the bytes for all its tables together, and `history_memory` for that one alone.
            Without a budget, a table spills only when memory runs short.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        context: ContextSpec,
        memory: int | None = None,
        spill: str | None = None,
        history_memory: int | None = None,
    ) -> None:
        self.spec, self.context, spill = spec, context, spill or cache_folder()
        each = memory and max(memory // max(context.tables, 1), 1)
        self.sides = [RecordTable(each, spill) for _ in context.joins]
        least = min(filter(None, (each, history_memory)), default=None)
        self.histories = RecordTable(least, spill) if context.history else None
        self.catalogue = Catalogue(RecordTable(each, spill)) if context.catalogue else None

    @property
    def records(self) -> dict[str, RecordTable]:
        """Its tables by name: the joins in order, then the histories, then the catalogue."""
        named = {f"join{number}": side for number, side in enumerate(self.sides)}
        others = {HISTORY: self.histories, CATALOGUE: self.catalogue and self.catalogue.table}
        return named | {name: table for name, table in others.items() if table}

    @property
    def tables(self) -> list[Table]:
        return [each.table for each in self.records.values()]

    @property
    def stores(self) -> Stores:
        pasts = [events.stored(self.histories)] if self.histories else []
        return Stores(self.sides, pasts, None, self.records.get(CATALOGUE))

    def side(self, number: int, table: SideTable, data: Data, *, skip_bad_rows: bool) -> Side:
        """Opens a newer edition of one join's table, which needs the same columns."""
        join = self.context.joins[number]
        source = table.open(data, join, skip_bad_rows=skip_bad_rows)
        if table.column and not source.find(table.column) and source.find(join.key):
            table = table.model_copy(update={"column": None})
        source.require(list(join.columns.values()))
        return Side(source, join.key, table.key_in(source, join.key), join.columns)

    def encoded(self, number: int, side: Side, *, later_wins: bool = False) -> RecordTable:
        """Encodes a side table into a new table, which may then take the place of a join's."""
        table = self.sides[number].empty_copy()
        side.encode(self._rows[number], table, later_wins=later_wins)
        if self.catalogue and self.context.history and side.key == self.context.history.item:
            ids = FeatureSpec(features={side.key: Id()})
            for chunk in side.chunks([side.key]):
                self.catalogue.add(ids.encode_good(chunk, (), [side.key]).batch, 0, events=0)
        return table

    def kept_share(self, number: int, newer: RecordTable) -> float:
        """The share of a join's keys that a newer table has too."""
        keys = self.sides[number].keys()
        return float(np.count_nonzero(newer.table.contains(keys)) / max(len(keys), 1))

    def share(self, ranks: Ranks) -> None:
        """Gives every rank the leader's catalogue, if it has one, and the side tables with it."""
        if self.catalogue and ranks.size > 1:
            for table in (*self.sides, self.catalogue.table):
                table.share(ranks)
            self.catalogue = Catalogue(self.catalogue.table)

    def add_events(self, index: EventIndex) -> None:
        """Adds events to their users' stored histories."""
        assert self.histories
        length = getattr(self.spec.features[HISTORY], "max_length", 0)
        index.add_to(self.histories, max(length, MOST_SEEN if self.catalogue else KEPT_EVENTS))

    @functools.cached_property
    def _rows(self) -> Sequence[SideRows]:
        return list(map(SideRows, self.context.stored(self.spec), self.context.joins))


def events_in(source: Source, context: ContextSpec, targets: Targets) -> EventFile:
    """Reads a source's events, in one pass over four of its columns."""
    history = context.history
    assert history
    columns = history.user, history.item
    spec = FeatureSpec(features={key_feature(name): Id(column=name) for name in columns})
    first = {"labels": targets.labels[:1], "weight": None, "group": None}
    read = targets.model_copy(update=first).timed_by(history.clock)

    def picked(chunk: Chunk) -> tuple[Checked, Happened]:
        checked = spec.encode_good(chunk, read)
        return checked, happened(checked.batch, spec, context, read)

    def parts() -> Iterator[Happened]:
        return processed(source, [*columns, *read.columns], picked, Tally(), ranks=source.ranks)

    return EventFile(parts())
