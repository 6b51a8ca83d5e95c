"""Rows of a bundle that is larger than memory: in storage tiers, as a table in training has."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from longtail.bundle.rows import Layer, Rows, TableShape, layer_of
from longtail.checkpoint.manifest import Stamp
from longtail.errors import StorageError
from longtail.serving.stores.base import OverlayView, RowStore, View, Wanted
from longtail.table import columns
from longtail.table.budget import Budget
from longtail.table.keys import KeyArray
from longtail.table.state import state_of
from longtail.table.storage import Disk, Mapped, Memory, Tier
from longtail.table.table import Table

_OVERLAY_BYTES = 1 << 20  # Of memory, for each table of a delta. A larger one spills too.
_MERGED_BYTES = 1 << 20  # At a time, so that requests hardly wait.
_READS_PER_SHARING = 64
_SPARE_ROWS = 4096  # What deltas may add to a table, when tiers are shared out.
_RECORD_BYTES = 32  # Beside the row.
_REMOVED = 1


class TieredStore(RowStore):
    """Holds a bundle's rows in tiers of memory, mapped files and disk.

    Each of the `upper` tiers has a limit for all the tables of a version, and `last` has none.
    Memory at the top is the cache: it covers the indexes too, and is shared out by use. The other
    limits are divided by the tables' sizes, once for each full version.
    """

    def __init__(self, upper: Sequence[Memory | Mapped], last: Memory | Mapped | Disk) -> None:
        self.cache = upper[0] if upper and isinstance(upper[0], Memory) else None
        self._between, self.last = upper[bool(self.cache) :], last

    def load(self, version: Stamp, shapes: Sequence[TableShape], rows: Iterable[Rows]) -> View:
        base = _Base(self, shapes, self._shares(shapes, rows))
        for part in rows:
            base.put(part)
            base.share_memory()
        return _TieredView(base, [base], family=[])

    def _shares(self, shapes: Sequence[TableShape], rows: Iterable[Rows]) -> list[list[Tier]]:
        """Divide the tiers between the cache and the last among the tables, by size."""
        counts = [_SPARE_ROWS] * len(shapes)
        for part in rows if self._between and len(shapes) > 1 else ():
            counts[part.table] += len(part.keys)
        sizes = [n * (one.row_bytes + _RECORD_BYTES) for n, one in zip(counts, shapes, strict=True)]
        return [
            [
                replace(tier, limit=max(1, int(tier.limit or 0) * size // sum(sizes)))
                for tier in self._between
            ]
            for size in sizes
        ]


class _Level:
    """The rows of one overlay or base, in a `Table` for each of the bundle's tables.

    A row's stored bytes stand in for its vector, and a count of 1 marks a removed key.
    """

    def __init__(self, store: TieredStore, shapes: Sequence[TableShape]) -> None:
        self.store, self.shapes = store, shapes
        self.tables: dict[int, Table] = {}

    def table(self, number: int) -> Table:
        if number not in self.tables:
            state_of(self._add(number)).store_in([Memory(_OVERLAY_BYTES), self.store.last])
        return self.tables[number]

    def _add(self, number: int) -> Table:
        shape = self.shapes[number]
        self.tables[number] = Table(-(-shape.row_bytes // 4), name=shape.name or None, seed=0)
        return self.tables[number]

    def put(self, part: Rows) -> None:
        table = self.table(part.table)
        padded = np.zeros((len(part.keys), 4 * table.dim), np.uint8)
        if part.data is not None:
            padded[:, : part.data.shape[1]] = part.data
        marks = np.full(len(part.keys), _REMOVED * (part.data is None), np.int64)
        with state_of(table).writing() as core:
            core.upsert(part.keys, padded.view(np.float32), counts=marks)

    def get(self, number: int, keys: KeyArray) -> tuple[Rows, KeyArray]:
        """Return the rows that are here, and the keys to look for in the levels below."""
        table = self.tables[number]
        known, marks = np.empty(len(keys), np.bool_), np.empty(len(keys), np.int64)
        words = np.empty((len(keys), table.dim), np.float32)
        with state_of(table).reading() as core:
            core.read(keys, known, words, counts=marks, is_lookup=True)
        return self.rows(number, keys, words, known & (marks != _REMOVED)), keys[~known]

    def absorb(self, overlay: "_Level") -> None:
        for number, table in overlay.tables.items():
            for part in columns.scan(state_of(table), "rows", _MERGED_BYTES):
                removed = part["count"] == _REMOVED
                self.put(Rows(number, part["key"][removed], None))
                self.put(self.rows(number, part["key"], part["vector"], ~removed))

    def rows(
        self, number: int, keys: KeyArray, words: NDArray[np.float32], which: NDArray[np.bool_]
    ) -> Rows:
        return Rows(
            number, keys[which], words.view(np.uint8)[which, : self.shapes[number].row_bytes]
        )


class _Base(_Level):
    def __init__(
        self, store: TieredStore, shapes: Sequence[TableShape], between: Sequence[Sequence[Tier]]
    ) -> None:
        super().__init__(store, shapes)
        tables = [self._add(number) for number in range(len(shapes))]
        self._budget = store.cache and Budget(tables, store.cache, store.last, between)
        for table, tiers in () if store.cache else zip(tables, between, strict=True):
            state_of(table).store_in([*tiers, store.last])
        self._sharing, self._reads = threading.Lock(), itertools.count(1)

    def put(self, part: Rows) -> None:
        if part.data is None:
            self.tables[part.table].remove(part.keys)
        else:
            super().put(part)

    def share_memory(self) -> None:
        with self._sharing:
            if self._budget:
                self._budget.enforce_budget()

    def note_read(self) -> None:
        if self._budget and next(self._reads) % _READS_PER_SHARING == 0:
            with self._sharing:
                self._budget.enforce_budget(strict=False)  # Only a load may refuse a version.


class _TieredView(OverlayView[_Level]):
    def __init__(self, base: _Base, stack: list[_Level], family: list[OverlayView[_Level]]) -> None:
        super().__init__(stack, family)
        self._base = base

    def layers(self, wanted: Wanted) -> Sequence[Layer]:
        levels, found = self._stack, []
        for number, keys in wanted().items():
            for level in levels:
                if len(keys) and number in level.tables:
                    rows, keys = level.get(number, keys)
                    found.append(rows)
        self._base.note_read()
        return [layer_of(self._base.shapes, found)]

    @property
    def failed(self) -> bool:
        try:
            for level in self._stack:
                for table in level.tables.values():
                    table.contains([])
        except StorageError:
            return True
        return False

    def apply(self, version: Stamp, changes: Iterable[Rows]) -> View:
        self._base.share_memory()
        overlay = _Level(self._base.store, self._base.shapes)
        for part in changes:
            overlay.put(part)
        return _TieredView(self._base, [overlay, *self._stack], self._family)

    def release(self) -> None:
        super().release()
        for table in () if self._family else self._base.tables.values():
            table.close()
