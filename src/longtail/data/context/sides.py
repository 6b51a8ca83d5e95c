"""Reads a side table, and encodes it into a record for each key."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from longtail.data.batch import Batch, Ints
from longtail.data.chunk import Chunk, DecimalMark, shown
from longtail.data.context import records
from longtail.data.context.records import Mask, Pages, RecordTable
from longtail.data.context.spec import Join
from longtail.data.encoding import Tally, processed
from longtail.data.features import Checked, FeatureSpec, Targets
from longtail.data.features.targets import NO_GROUP
from longtail.data.formats.reader import Declared
from longtail.data.holdout import feature_hashes
from longtail.data.packing import Packed, pack, unpack
from longtail.data.source import Source
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.table.keys import KeyArray


class SideRows:
    """Packs one join's rows as records of the features in `spec`, and unpacks them."""

    def __init__(self, spec: FeatureSpec, join: Join) -> None:
        self.spec, self.texts = spec, spec.keyed if join.keeps_text else ()

    def read(self, pages: Pages, keys: KeyArray, offsets: Ints | None = None) -> tuple[Batch, Mask]:
        """Gives a row for each key, or for each bag of at most one, and marks the known ones.

        The others read as if all their cells were empty.
        """
        data, starts, sizes = records.read(pages, keys, offsets, self._missing.data)
        return unpack(data, starts, self._missing.shape), sizes > 0

    def write(self, table: RecordTable, keys: KeyArray, batch: Batch, rows: Ints) -> None:
        """Makes some rows, whose keys are distinct, those keys' records."""
        if len(rows):
            packed = pack(batch if len(rows) == len(batch) else batch.take(rows))
            table.put(keys[rows], packed.slice(0, packed.rows), np.diff(packed.starts))

    @functools.cached_property
    def _missing(self) -> Packed:
        return pack(self.spec.encode(dict.fromkeys(self.spec.columns, (None,)), (), self.texts))


@dataclasses.dataclass(frozen=True)
class Side:
    """A side table that is open. Its columns go by the model's names for them.

    Attributes:
        key, own_key: the log's name for the key, and the table's.
        columns: the others, each by the model's name and then the table's.
    """

    source: Source
    key: str
    own_key: str
    columns: Mapping[str, str]

    def __str__(self) -> str:
        return str(self.source)

    def declared(self, column: str) -> Declared | None:
        return self.source.declared(self.columns[column])

    def as_found(self, decimal: DecimalMark | None) -> "Side":
        """Reads all its files as the first ones show, and with this mark unless they show one."""
        source = self.source
        mark = source.decimal or decimal
        reading = source.reading.model_copy(
            update={**source.found, "default_decimal": mark, "labels": ()}
        )
        (source := source.without((), reading)).find_all_columns()
        return dataclasses.replace(self, source=source)

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Streams the named columns, of which the key may be one."""
        names = self._names(columns)
        return (_renamed(chunk, names) for chunk in self.source.chunks(list(names)))

    def encode(self, rows: SideRows, table: RecordTable, *, later_wins: bool) -> None:
        """Fills an empty table. A key with two different rows is an error, unless `later_wins`."""
        names, tally = self._names([self.key, *rows.spec.columns]), Tally()
        repeats, example = 0, ""

        def encoded(chunk: Chunk) -> tuple[Checked, tuple[Chunk, Checked]]:
            chunk = _renamed(chunk, names)
            checked = rows.spec.encode_good(chunk, Targets(group=self.key), rows.texts)
            return checked, (chunk, checked)

        with contextlib.closing(processed(self.source, list(names), encoded, tally)) as parts:
            for chunk, (batch, kept, _) in parts:
                keys = batch.groups
                assert keys is not None
                batch, new = dataclasses.replace(batch, groups=None), _firsts(keys)
                new &= (keys != NO_GROUP) & (table.sizes(keys) == 0)
                rows.write(table, keys, batch, np.flatnonzero(new))
                if not len(again := np.flatnonzero((keys != NO_GROUP) & ~new)):
                    continue
                before = rows.read(table, keys[again])[0]
                differs = feature_hashes(before) != feature_hashes(batch.take(again))
                row = int(
                    again[differs.argmax()] if kept is None else kept[again[differs.argmax()]]
                )
                value = shown(chunk.cells[self.key][row].as_py())
                where = f"{chunk.locate(row)} repeats the {self.own_key} {value}"
                if differs.any() and not later_wins:
                    raise InvalidValueError(
                        f"{where}, with other values; a side table has one row for each key, so "
                        "keep one of them, or join on another column with KEY=FILE"
                    )
                rows.write(table, keys, batch, again[_firsts(keys[again][::-1])[::-1]])
                repeats, example = repeats + len(again), example or where
        if not len(table.table):
            raise InvalidValueError(f"{self} has no row with a {self.own_key}; it cannot be joined")
        tally.report(self.source)
        if repeats:
            others = f", as do {repeats - 1:,} more rows" * (repeats > 1)
            outcome = "the last row of each key counts" if later_wins else "the values are the same"
            warnings.warn(f"{example}{others}; {outcome}", LongtailWarning, stacklevel=2)

    def _names(self, columns: Sequence[str]) -> dict[str, str]:
        return {self.own_key if n == self.key else self.columns[n]: n for n in columns}


def _renamed(chunk: Chunk, names: Mapping[str, str]) -> Chunk:
    cells = chunk.cells.rename_columns([names[name] for name in chunk.cells.schema.names])
    lists = {names[name]: rows for name, rows in chunk.lists.items()}
    return dataclasses.replace(chunk, cells=cells, lists=lists)


def _firsts(keys: KeyArray) -> Mask:
    """Marks the first of each key."""
    marks = np.zeros(len(keys), np.bool_)
    marks[np.unique(keys, return_index=True)[1]] = True
    return marks
