"""Replaces a table's contents all at once: for checkpoints, state dicts and copies."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.errors import CheckpointError, LongtailWarning, StateError
from longtail.table import checks
from longtail.table.columns import (
    SECTIONS,
    Columns,
    Section,
    allocate,
    core_arguments,
    read_all,
    scan,
)
from longtail.table.faults import explain
from longtail.table.header import Header, header_of
from longtail.table.locks import holding
from longtail.table.options import LARGEST
from longtail.table.remote import exchange_of
from longtail.table.shard import WHOLE, Shard
from longtail.table.strings import Strings

if TYPE_CHECKING:
    from longtail.table.table import Table

_FORMAT = 1  # Of a dump.
_PART_BYTES = 16 << 20
# How each section's columns are prefixed in a flat dump.
_PREFIXES: dict[Section, str] = {"pending": "pending_", "bloom": "bloom_", "rows": ""}


def check_fits(table: Table, header: Header) -> None:
    if header.dim != table.dim:
        raise CheckpointError(
            f"{table} has dim {table.dim}, but was saved with dim {header.dim}; "
            f"set dim={header.dim}, or give the new table another name"
        )
    if header.layout and table._layout and header.layout != table._layout:
        own, saved = (
            ", ".join(f"{name}={value!r}" for name, value in layout.items())
            for layout in (table._layout, header.layout)
        )
        raise CheckpointError(
            f"{table} is used with {own}, but was saved with {saved}, and its rows would mean "
            "something else; use the saved settings, or give the new table another name"
        )


class StagedContents:
    """New contents for a table, built aside so that a failed load changes nothing.

    The table keeps its own settings: saved rows stay admitted, and saved counts are judged by
    the present filter when their ids next come. A shard passes over what is not its own.
    """

    def __init__(self, table: Table, header: Header) -> None:
        check_fits(table, header)
        self.table, self.header = table, header
        self._saved_shape = header.bloom.shape_for(table.admit) if header.bloom else None
        if header.bloom and not self._saved_shape:
            warnings.warn(
                f"{table} was saved with another Bloom filter, whose counts cannot carry over; "
                "its rows are loaded, and unadmitted ids start again from 0",
                LongtailWarning,
                stacklevel=2,
            )
        self.bloom_shape = self._saved_shape or table._options.bloom_shape
        self.strings = Strings() if table._options.keep_strings else None
        self.core = table._options.new_core(header.seed, self.bloom_shape)
        counters = {name: getattr(header, name) for name in self.core.counters()}
        if table._shard.index:  # The shards' totals add up, so only the first takes the saved ones.
            counters |= {"admitted": 0, "evicted": 0, "overflowed": 0}
        self.core.set_counters(**counters)
        state = header.state
        self.core.set_state(state.name, state.vectors, state.scalars, state.initial)

    @property
    def is_exact(self) -> bool:
        """Whether the table will hold just what was saved, so that a delta can build on that."""
        options, header = self.table._options, self.header
        same_filter = bool(self._saved_shape) or not (header.bloom or self.bloom_shape)
        same_rows = (options.dtype, options.keep_strings) == (header.dtype, header.keep_strings)
        return same_filter and same_rows

    def add(self, section: Section, columns: Columns, *, delta: bool = False) -> None:
        """Only a delta may have keys that are here already."""
        self.check(section, columns)
        columns = self._own_part(columns)
        with self._explained():
            if section == "removed":
                self.core.remove(columns["key"])
            elif section != "bloom":
                self.core.upsert(**core_arguments(columns, section), all_new=not delta)
                if self.strings and "text" in columns:
                    self.strings.remember(columns["key"], columns["text"])
            elif self._saved_shape:
                self.core.write_bloom(columns["line"], columns["words"])

    def _own_part(self, columns: Columns) -> Columns:
        if (shard := self.table._shard) == WHOLE:
            return columns
        if "key" in columns:
            own = shard.owns(columns["key"])
        else:
            buckets = columns["line"] // (
                1 + 2 * (self._saved_shape.lines if self._saved_shape else 0)
            )
            own = (buckets >= shard.buckets.start) & (buckets < shard.buckets.stop)
        return columns if own.all() else {name: column[own] for name, column in columns.items()}

    def make_room(self) -> None:
        """Frees the table's present rows. It refuses use until a commit or a `clear()`."""
        with self._explained():
            self.table._host.empty_for_load()
        self.table._device = None

    def reserve(self) -> None:
        """Makes room for all that the header promises."""
        with self._explained():
            sizes = map(self.table._shard.share, (self.header.rows, self.header.pending))
            self.core.reserve(*(min(size, 2**32 - 1) for size in sizes))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _core.Fault as fault:
            raise explain(fault, [self.table]) from None

    def check(self, section: Section, columns: Columns) -> None:
        """Raises unless the table can hold these."""
        n = len(next(iter(columns.values()), ()))
        expected = allocate(self.core, self.table.dim, section, 0)
        wanted = {name: (c.dtype, (n, *c.shape[1:])) for name, c in expected.items()}
        found = {name: (c.dtype, c.shape) for name, c in columns.items() if name != "text"}
        if found != wanted:
            raise CheckpointError(f"the saved {section} of {self.table} are {found}, not {wanted}")
        if section == "rows" and self.header.dtype != self.table.dtype:
            vectors, largest = columns["vector"], LARGEST[self.table.dtype]
            checks.float_rows(f"the saved rows of {self.table}", vectors, vectors.shape, largest)

    def sizes(self) -> tuple[int, int]:
        """Its rows and counters so far."""
        return self.core.size(), self.core.size(True)

    def check_complete(self, shards: Sequence[Sequence[int]]) -> None:
        """Given the `sizes` of all its shards. With only some, there is nothing to compare."""
        found = tuple(map(sum, zip(*shards, strict=True)))
        saved = self.header.rows, self.header.pending
        if len(shards) == self.table._shard.count and found != saved:
            raise CheckpointError(
                f"{self.table} was saved with {self.header.rows:,} rows and "
                f"{self.header.pending:,} counters, but {found[0]:,} and {found[1]:,} were found"
            )


def commit(staged: Sequence[StagedContents]) -> None:
    """Swaps the new contents into all the tables at once, dropping any pending gradient."""
    tables = [one.table for one in staged]
    with holding(table._write_lock for table in tables):
        try:
            _core.swap_contents([table._host for table in tables], [one.core for one in staged])
        except _core.Fault as fault:
            raise explain(fault, tables) from None
        for one in staged:
            one.table._strings, one.table._bloom_shape = one.strings, one.bloom_shape
            one.table._device = None
            one.table._followers.clear()
            one.core.close()
            if copy := one.table._copy:
                copy._host.set_counters(seed=one.header.seed)
        if exchange := exchange_of(tables):
            exchange.discarded(tables)


def narrow(table: Table, shard: Shard, seed: int) -> None:
    """Makes a whole table one shard, which takes `seed` and keeps its own rows and counts."""
    with table._writing():
        header = header_of(table).model_copy(update={"seed": seed})
        table._shard = shard
        try:
            staged = StagedContents(table, header)
            for section in SECTIONS:
                for part in scan(table, section, _PART_BYTES):
                    staged.add(section, part)
            commit([staged])
        except BaseException:
            table._shard = WHOLE
            raise
        table._options.configure(table._host, shard)


def dump(table: Table) -> Columns:
    """The whole table as arrays of numbers. The header and any texts are the bytes of JSON."""
    if table._shard != WHOLE:
        raise StateError(
            f"{table} is sharded, so a state dict or a copy made here would lack the other ranks' "
            "rows; call lt.save on every rank, which any number of processes can load"
        )
    with table._writing():
        header = header_of(table)
        arrays = {"header": _json_bytes({"format": _FORMAT} | header.model_dump())}
        wanted = {"rows": True, "pending": table.admit or header.pending, "bloom": header.bloom}
        for section, prefix in _PREFIXES.items():
            for name, column in read_all(table, section).items() if wanted[section] else ():
                arrays[prefix + name] = _portable(column)
    return arrays


def restore(table: Table, arrays: Mapping[str, NDArray[Any]]) -> StagedContents:
    """The inverse of `dump`."""
    left = dict(arrays)
    staged = StagedContents(table, _dumped_header(table, left.pop("header", np.empty(0))))
    for section, prefix in _PREFIXES.items():
        names = [name for name in left if name.startswith(prefix)]
        columns = {name.removeprefix(prefix): left.pop(name) for name in names}
        if "text" in columns:
            columns["text"] = np.array(json.loads(columns["text"].tobytes()), dtype=object)
        if "words" in columns:
            columns["words"] = columns["words"].view(np.uint64)
        if columns:
            staged.add(section, columns)
    staged.check_complete([staged.sizes()])
    return staged


def _dumped_header(table: Table, data: NDArray[Any]) -> Header:
    try:
        fields = json.loads(data.tobytes())
        if fields["format"] <= _FORMAT:
            return Header.model_validate(fields)
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"the saved header of {table} is unreadable: {error}") from None
    raise CheckpointError(
        f"{table} was saved in format {fields['format']}, but this release reads up to {_FORMAT}; "
        "upgrade Longtail"
    )


def _portable(column: NDArray[Any]) -> NDArray[Any]:
    """In a type that every version of torch can save."""
    if column.dtype == object:
        return _json_bytes(column.tolist())
    return column.view(np.int64) if column.dtype == np.uint64 else column


def _json_bytes(value: object) -> NDArray[np.uint8]:
    return np.frombuffer(bytearray(json.dumps(value), "ascii"), np.uint8)
