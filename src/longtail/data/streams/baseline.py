"""Samples the rows that a feed already has, and records what their columns were like."""

import dataclasses
import functools
from collections.abc import Collection, Generator, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.data.cells import as_text, is_list, plain, taken
from longtail.data.chunk import Chunk
from longtail.data.features import FeatureSpec, Id, IdList, Number, column_of
from longtail.data.formats.reader import Job, Reader, enclosing, folded, merged_kinds
from longtail.data.inference.columns import check_width, matching
from longtail.data.inference.profile import Profile, words_of
from longtail.settings import Settings

WHOLE, TEXT = "whole numbers", "text"
FORMS = {
    "lists": r"^\[.*\]$",
    **{
        f"lists separated by {mark!r}": rf"^[^\s{code}\[{{(]+({code} ?[^\s{code}]+)+$"
        for mark in "|,;^\x02"
        for code in [rf"\x{ord(mark):02x}"]
    },
    "lists separated by ' '": r"^[\w.:-]*\d[\w.:-]*( [\w.:-]*\d[\w.:-]*)+$",
    "numbers with fractions": r"^[-+]?\d*\.\d*[1-9]\d*([eE]-\d+)?$",
    WHOLE: r"^[-+]?\d+(\.0*)?$",
    TEXT: r"\pL.*\pL|^\pL",
}
"""How a cell of ids may be written. Where two fit, the first says more."""

_EMPTY = pa.array(
    ["", "[]", "NA", "N/A", "NaN", "nan", "null", "NULL", "None", r"\N"], "large_utf8"
)
_USUAL_SHARE = 0.005
_SPANS = 3  # How far beyond the usual numbers is far.
MOST_ROWS = 100_000

_MOST_BYTES = 256 << 20


class Column(NamedTuple):
    """Some rows of one column, as text."""

    parts: list[pa.Array]
    chunks: Sequence[Chunk]
    typed_lists: bool

    @classmethod
    def of(cls, name: str, chunks: Sequence[Chunk]) -> "Column | None":
        """Take a column from chunks. None if its cells cannot be written as text."""
        cells = [plain(chunk.cells.column(name)) for chunk in chunks]
        try:
            return cls([*map(as_text, cells)], chunks, any(is_list(c.type) for c in cells))
        except pa.ArrowException:
            return None

    def filled(self) -> NDArray[np.intp]:
        """The rows that have a value."""
        empty = pc.is_in(pa.concat_arrays(self.parts).fill_null(""), _EMPTY)
        return np.flatnonzero(~empty.to_numpy(False))

    def profile(self) -> Profile:
        return Profile(self.parts, self.chunks[-1].decimal)


class ColumnStats(Settings):
    """What one column held.

    Attributes:
        gap: the most rows on end without a value; None if it had no value at all.
        new_forms: those of `FORMS` that it did not have, and that its feature would misread.
        span: the least and the greatest number, if it is a quantity.
        far: the numbers beyond which its feature was fitted to nothing like them.
    """

    gap: int | None
    new_forms: tuple[str, ...] = ()
    span: tuple[float, float] | None = None
    far: tuple[float, float] | None = None


class Baseline(Settings):
    """What a stream's columns were like when its features were chosen. Checkpoints store it.

    Attributes:
        offered: every column that there was, used or not.
        optional: those that only some of the files had.
    """

    offered: tuple[str, ...]
    optional: tuple[str, ...]
    usual: dict[str, ColumnStats]

    @classmethod
    def of(
        cls,
        spec: FeatureSpec,
        chunks: Sequence[Chunk],
        offered: Iterable[str],
        optional: Iterable[str] = (),
        share: float = 1,
    ) -> "Baseline":
        """Measure chunks that have the spec's columns, and that are a `share` of the rows."""
        kinds = features_by_column(spec)
        columns = {name: Column.of(name, chunks) for name in spec.columns}
        usual = {n: _usual(n, c, kinds.get(n), share) for n, c in columns.items() if c}
        return cls(offered=tuple(offered), optional=tuple(optional), usual=usual)


def features_by_column(spec: FeatureSpec) -> dict[str, Id | IdList | Number]:
    """Return, by column, the features that accept any cell, however unlike the earlier ones."""
    features = spec.features.items()
    return {column_of(n, f): f for n, f in features if isinstance(f, Id | IdList | Number)}


def _usual(
    name: str, column: Column, feature: Id | IdList | Number | None, share: float
) -> ColumnStats:
    filled, rows = column.filled(), sum(map(len, column.parts))
    longest = np.diff(filled, prepend=-1, append=rows).max() - 1
    gap = round(longest / share) if len(filled) else None
    if feature is None:
        return ColumnStats(gap=gap)
    cells = column.profile()
    if isinstance(feature, Number):
        return _usual_numbers(cells, feature, gap)
    new = [form for form, pattern in FORMS.items() if _is_rare(cells, pattern)]
    if isinstance(feature, IdList):
        new = [f for f in new if "separated" in f and repr(feature.separator) not in f]
    elif not len(cells):  # Ids are what it was taken for.
        expected = (TEXT, WHOLE) if words_of(name)[-1:] == ["id"] else (TEXT,)
        new = [form for form in new if form not in expected]
    return ColumnStats(gap=gap, new_forms=tuple(new))


def _is_rare(cells: Profile, pattern: str) -> bool:
    return bool(cells.matches(pattern).sum() <= _USUAL_SHARE * len(cells))


def _usual_numbers(cells: Profile, feature: Number, gap: int | None) -> ColumnStats:
    finite = np.isfinite(cells.numbers)
    values = np.repeat(cells.numbers[finite], cells.counts[finite])
    if not len(values):
        return ColumnStats(gap=gap)
    if feature.boundaries == ():  # It was fitted to a constant, perhaps by an earlier run.
        values = np.quantile(values, [0.5], method="lower")
    span = float(values.min()), float(values.max())
    low, high = np.quantile(np.unique(values), [0.01, 0.99]).tolist()
    reach = _SPANS * (high - low)
    lowest = max(low - reach, low / 10) if low > 0 else low - reach
    return ColumnStats(gap=gap, span=span, far=(min(lowest, span[0]), max(high + reach, span[1])))


class StreamSample(Reader):
    """A uniform sample of the rows that are added. A column that a chunk lacks is null.

    Args:
        left_out: columns, or objects, that are not even read unless they are `needed`.
        only: if there are any, all other columns are left out.

    Attributes:
        total: about how many rows it is a sample of.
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
        self._random, self._chance, self.total, self._bytes = np.random.default_rng(0), 1.0, 0.0, 0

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
        self.total += len(chunk) / share
        self.declared = merged_kinds([self.declared, chunk.declared])
        self.found = self.found or chunk.found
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
        return Baseline.of(spec, chunks, self.columns, optional, self.rows / self.total)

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
    """Copy some of a chunk's rows, so that the others can be freed."""
    places = [chunk.locate(row) for row in rows.tolist()]
    lists = {name: np.flatnonzero(np.isin(rows, found)) for name, found in chunk.lists.items()}
    return Chunk(taken(chunk.cells, rows), places.__getitem__, chunk.decimal, lists=lists)
