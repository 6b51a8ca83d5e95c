"""An even sample of the rows that a feed has, to guess the features from."""

import dataclasses
import functools
from collections.abc import Collection, Generator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.data.baseline import Baseline
from longtail.data.cells import taken
from longtail.data.chunk import Chunk
from longtail.data.columns import matching
from longtail.data.features import FeatureSpec
from longtail.data.reader import Job, Reader, enclosing, folded
from longtail.data.width import check_width

MOST_ROWS = 100_000

_MOST_BYTES = 256 << 20


class Sampled(Reader):
    """Each row that is added has the same chance to stay. A column that a chunk lacks is null.

    Args:
        left_out: columns, or objects, that are not even read unless they are `needed`.
        only: if there are any, all other columns are left out.
    """

    def __init__(
        self,
        name: str,
        left_out: Collection[str] = (),
        needed: Collection[str] = (),
        only: Collection[str] = (),
    ) -> None:
        self.name, self.columns, self.rows = name, [], 0
        self._left_out, self._needed = set(map(folded, left_out)), set(map(folded, needed))
        self._only = only
        self._spellings: set[str] = set()
        self._read: dict[str, None] = {}
        self._common: set[str] | None = None
        self._parts: list[tuple[Chunk, NDArray[np.float64]]] = []  # With each row's lot.
        self._random, self._chance, self._total, self._bytes = np.random.default_rng(0), 1.0, 0.0, 0

    def pick(self, offered: Sequence[str]) -> list[str]:
        """The columns to read, of those that a file or some messages offer."""
        names = []
        for name in offered:
            needed = folded(name) in self._needed
            outer = None if needed else enclosing(name, self._left_out)
            if self._only and not (needed or outer or self._is_listed(name)):
                outer = name
            names += [] if outer else [name]
            if folded(outer or name) not in self._spellings:
                self._spellings.add(folded(outer or name))
                self.columns.append(outer or name)
        self._read |= dict.fromkeys(name for name in names if folded(name) not in self._needed)
        check_width(self.name, list(self._read))
        return names

    def add(self, chunk: Chunk, share: float = 1) -> None:
        """Rows with the columns that were picked, and the share of all rows that gets here."""
        if not len(chunk):
            return
        names = set(map(folded, chunk.cells.schema.names))
        self._common = names if self._common is None else self._common & names
        self._total += len(chunk) / share
        self._keep(chunk, self._random.random(len(chunk)))
        if self.rows > 2 * MOST_ROWS or self._bytes > 2 * _MOST_BYTES:
            self.trim()

    def trim(self) -> None:
        """Keep no more than `MOST_ROWS`, or fewer if they are large."""
        most = min(MOST_ROWS, self.rows * _MOST_BYTES // max(self._bytes, 1) + 1)
        if self.rows > most:
            parts, self._parts, self.rows, self._bytes = self._parts, [], 0, 0
            self._chance = np.partition(np.concatenate([lots for _, lots in parts]), most)[most]
            for part in parts:
                self._keep(*part)

    def baseline(self, spec: FeatureSpec) -> Baseline:
        """What later rows are checked against."""
        optional = [name for name in spec.columns if folded(name) not in (self._common or ())]
        chunks = [self._select(chunk, spec.columns) for chunk, _ in self._parts]
        return Baseline.of(spec, chunks, self.columns, optional, self.rows / self._total)

    def estimate_rows(self) -> int:
        return self.rows

    def _is_listed(self, name: str) -> bool:
        return any(matching(folded(each), [folded(name)]) for each in self._only)

    def _keep(self, chunk: Chunk, lots: NDArray[np.float64]) -> None:
        if len(rows := np.flatnonzero(lots < self._chance)):
            self._parts.append((kept := _taken(chunk, rows), lots[rows]))
            self.rows, self._bytes = self.rows + len(rows), self._bytes + kept.cells.nbytes

    def _jobs(self, own: list[str]) -> Generator[Job]:
        return (functools.partial(self._select, chunk, own) for chunk, _ in self._parts)

    def _select(self, chunk: Chunk, own: list[str]) -> Chunk:
        spelt = {folded(name): name for name in chunk.cells.schema.names}
        found = {name: spelt[folded(name)] for name in own if folded(name) in spelt}
        nulls = pa.nulls(len(chunk), pa.string())
        cells = pa.record_batch([chunk.cells[found[n]] if n in found else nulls for n in own], own)
        lists = {name: chunk.lists[each] for name, each in found.items() if each in chunk.lists}
        return dataclasses.replace(chunk, cells=cells, lists=lists)


def _taken(chunk: Chunk, rows: NDArray[np.intp]) -> Chunk:
    """Some of its rows, which hold on to none of the others."""
    places = [chunk.locate(row) for row in rows.tolist()]
    lists = {name: np.flatnonzero(np.isin(rows, found)) for name, found in chunk.lists.items()}
    return Chunk(taken(chunk.cells, rows), places.__getitem__, chunk.decimal, lists=lists)
