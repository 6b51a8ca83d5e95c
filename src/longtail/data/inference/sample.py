"""An even sample of all the rows, from which features and labels are worked out."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail._core import features as core
from longtail.data.batch import Batch, Doubles, Ints
from longtail.data.cells import as_text, taken
from longtail.data.chunk import BadRows, Chunk, DecimalMark
from longtail.data.context.sides import Side
from longtail.data.features import FeatureSpec, IdList, Labels, Targets, as_targets
from longtail.data.features.encoder import Encoder
from longtail.data.formats.reader import Job, Part
from longtail.data.sharing import shared
from longtail.data.source import Source
from longtail.errors import InvalidValueError

ROWS = 100_000

_MOST_BYTES = 64 << 20
_PARSED_BYTES = 48 << 20  # So many blocks, at the least, that their parts leave no wide gap.
_MOST_LOOSE_CHUNKS = 256
_FEWEST_ROWS_AN_INPUT = 10


_Parsed = tuple[pa.RecordBatch, DecimalMark | None, BadRows, int]


def _parsed(job: Job) -> _Parsed:
    chunk = job()
    return chunk.cells, chunk.decimal, chunk.malformed, chunk.origin


class _Drawn(NamedTuple):
    """Rows, each with a random ticket. The lowest tickets are the sample."""

    cells: pa.RecordBatch
    decimal: DecimalMark | None
    tickets: Doubles
    origins: Ints

    def below(self, bound: float) -> "_Drawn":
        kept = np.flatnonzero(self.tickets < bound)
        if len(kept) == len(self.tickets):
            return self
        return _Drawn(taken(self.cells, kept), self.decimal, self.tickets[kept], self.origins[kept])


def part_to_parse(source: Source) -> Part | None:
    """Chooses enough of each block of a large source for a sample. A small one is parsed whole."""
    parts = int(min(source.estimate_rows() / (1.5 * ROWS), source.estimate_bytes() / _PARSED_BYTES))
    return Part(parts, np.random.default_rng(0)) if parts > 1 else None


class Sample:
    """A uniform sample of up to `ROWS` rows of some columns, in the source's order.

    Attributes:
        is_whole: whether these are all the rows.
        added: the columns that are not the source's, each with its side table, or None if empty.
    """

    def __init__(self, source: Source, columns: Sequence[str], part: Part | None = None) -> None:
        self.source, self._malformed = source, BadRows()
        self.added: dict[str, Side | None] = {}
        source.find_blocks()
        turns = source.turns(columns, part)
        with contextlib.closing(shared(turns, _parsed, source.ranks)) as chunks:
            drawn, bound = self._draw(chunks)
        self.chunks = [Chunk(each.cells, decimal=each.decimal) for each in drawn]
        self.rows, self.is_whole = sum(map(len, self.chunks)), bound == 1 and not part
        if not self.rows:
            self._malformed.refuse()
            raise InvalidValueError(f"{source} has no rows; there is nothing to train on")
        self.columns: list[str] = self.chunks[0].cells.schema.names
        self._origins = np.concatenate([each.origins for each in drawn])

    def _draw(self, chunks: Iterable[_Parsed]) -> tuple[list[_Drawn], float]:
        rng, bound = np.random.default_rng(int.from_bytes(b"sample")), 1.0
        joined: list[_Drawn] = []
        loose: list[_Drawn] = []
        size = rows = 0
        for cells, decimal, malformed, origin in chunks:
            self._malformed += malformed
            if not self.source.skip_bad_rows:
                self._malformed.refuse()
            tickets, origins = rng.random(len(cells)), np.full(len(cells), origin)
            loose.append(_Drawn(cells, decimal, tickets, origins))
            size, rows = size + loose[-1].cells.nbytes, rows + len(loose[-1].tickets)
            if len(loose) >= _MOST_LOOSE_CHUNKS or rows > 2 * ROWS or size > 2 * _MOST_BYTES:
                joined, bound = _thinned(joined + _joined(loose), bound)
                loose, size, rows = [], 0, 0
        joined, bound = _thinned(joined + _joined(loose), bound)
        return _joined(joined), bound

    def add_columns(self, columns: Mapping[str, pa.Array], side: Side | None) -> None:
        """Add columns that have a cell for each row."""
        names, start = [*self.columns, *columns], 0
        for number, chunk in enumerate(self.chunks):
            more = [cells[start : start + len(chunk)] for cells in columns.values()]
            cells = pa.record_batch([*chunk.cells.columns, *more], names)
            self.chunks[number], start = Chunk(cells, decimal=chunk.decimal), start + len(chunk)
        self.columns, self.added = names, self.added | dict.fromkeys(columns, side)

    def origin(self, column: str) -> Source | Side:
        return self.added.get(column) or self.source

    def assume(self, decimal: DecimalMark | None) -> None:
        """Read with this mark the rows whose input shows none."""
        self.chunks = [Chunk(one.cells, decimal=one.decimal or decimal) for one in self.chunks]

    @property
    def decimal(self) -> DecimalMark | None:
        """The mark that the inputs show, with the comma first."""
        marks = {chunk.decimal for chunk in self.chunks}
        return "," if "," in marks else "." if "." in marks else None

    def cells(self, column: str) -> list[pa.Array]:
        return [chunk.cells.column(column) for chunk in self.chunks]

    def text(self, column: str) -> pa.Array | None:
        """Return a column as text, empty where it is missing. None for bytes that are not text."""
        with contextlib.suppress(pa.ArrowInvalid):
            return pa.concat_arrays([*map(as_text, self.cells(column))]).fill_null("")
        return None

    def is_per_input(self, column: str) -> bool:
        """Whether it tells only which input a row is from, as an export's name does."""
        starts = np.diff(self._origins) != 0
        if not 0 < starts.sum() < self.rows / _FEWEST_ROWS_AN_INPUT:
            return False
        if any(pa.types.is_nested(part.type) for part in self.cells(column)):
            return False
        if (cells := self.text(column)) is None:
            return False
        changes = pc.not_equal(cells[1:], cells[:-1]).to_numpy(zero_copy_only=False)
        return bool(changes.any() and starts[changes].all())

    def numbers(self, column: str, separator: str | None = None) -> Doubles:
        """Each cell's number, or its list's mean. NaN where there is none."""
        return self._exact(column, None, separator or "")

    def seconds(self, column: str, format: str | None) -> Doubles:
        """Each cell's time in whole seconds, or NaN."""
        return np.floor(self._exact(column, format or "", ""))

    def times(self, targets: Targets) -> Doubles | None:
        """What orders the rows, if anything does."""
        if targets.time is None:
            return None
        if targets.time_format == "number":
            return self.numbers(targets.time)
        return self.seconds(targets.time, targets.time_format)

    def lengths(self, column: str, separator: str) -> Ints:
        """How many items each cell has, as a list."""
        spec = FeatureSpec(features={"x": IdList(separator=separator)})
        parts = (spec.encode_good({"x": as_text(part)}) for part in self.cells(column))
        return np.concatenate([np.diff(part.batch.offsets) for part in parts])

    def labels(self, targets: Targets) -> Doubles:
        """(rows, labels), with NaN in the rows where one is bad."""
        if not targets.labels:
            return np.empty((self.rows, 0))
        encoder, parts = Encoder(targets.compile), []
        for chunk in self.chunks:
            _, _, numbers, _, _, bad = encoder(chunk)
            parts.append(numbers[:, : len(targets.labels)].astype(np.float64))
            parts[-1][[cell[0] for cell in bad]] = np.nan
        return np.concatenate(parts)

    def encode(self, spec: FeatureSpec, labels: Labels) -> Batch:
        """Encode the rows. A bad one is an error, unless those are skipped and some are good."""
        parts = [spec.encode_good(chunk, labels) for chunk in self.chunks]
        batch = Batch.concatenate([part.batch for part in parts])
        bad = sum((part.bad for part in parts), BadRows())
        if bad.count and not (self.source.skip_bad_rows and len(batch)):
            # The first may not be in the sample, whose rows have forgotten their places anyway.
            self._find_bad_cell(self.source, spec, labels)
            for side in {id(each): each for each in self.added.values() if each}.values():
                self._find_bad_cell(side, spec, ())
            bad.refuse()
        return batch

    def _find_bad_cell(self, origin: Source | Side, spec: FeatureSpec, labels: Labels) -> None:
        reads = {name: spec.columns_of(name) for name in spec.features}
        own = [n for n in reads if all(self.added.get(c, self.source) is origin for c in reads[n])]
        columns = [*(column for name in own for column in reads[name]), *as_targets(labels).columns]
        for chunk in origin.chunks(columns) if columns else ():
            chunk = dataclasses.replace(chunk, decimal=chunk.decimal or self.decimal)
            spec.encode(chunk, labels, only=own)

    def _exact(self, column: str, format: str | None, separator: str) -> Doubles:
        encoder = Encoder(lambda position: [core.exact(position(column), format, separator)])
        alone = (Chunk(one.cells.select([column]), decimal=one.decimal) for one in self.chunks)
        return np.concatenate([encoder(chunk)[0] for chunk in alone]).view(np.float64)


def _joined(parts: list[_Drawn]) -> list[_Drawn]:
    """Concatenate neighbouring parts of one type, since most work is done once for each part."""
    joined = []
    filled = (part for part in parts if len(part.tickets))
    for (_, decimal), run in itertools.groupby(filled, lambda p: (p.cells.schema, p.decimal)):
        batches, _, *by_row = zip(*run, strict=True)
        joined.append(_Drawn(pa.concat_batches(batches), decimal, *map(np.concatenate, by_row)))
    return joined


def _thinned(parts: list[_Drawn], bound: float) -> tuple[list[_Drawn], float]:
    """Drop rows down to the limits on rows and bytes, and return the new bound on tickets."""
    tickets = np.concatenate([np.empty(0), *(part.tickets for part in parts)])
    size = sum(part.cells.nbytes for part in parts)
    most = min(ROWS, max(len(tickets) * _MOST_BYTES // max(size, 1), 1))
    if len(tickets) > most:
        bound = min(bound, float(np.partition(tickets, most)[most]))
    return [part.below(bound) for part in parts], bound
