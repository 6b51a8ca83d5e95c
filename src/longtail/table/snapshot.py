"""Copies and replaces a table's whole contents: for checkpoints, state dicts and pickles."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from longtail import _core
from longtail.errors import CheckpointError, LongtailWarning, StateError
from longtail.table import checks
from longtail.table.admission import Bloom, BloomShape, Counter
from longtail.table.columns import (
    SECTIONS,
    Columns,
    Section,
    allocate,
    core_arguments,
    read_all,
    scan,
)
from longtail.table.eviction import Capacity, Idle, SmallNorm
from longtail.table.init import Constant, Normal, Uniform
from longtail.table.keys import Strings
from longtail.table.runtime import explaining
from longtail.table.shard import WHOLE, Shard
from longtail.table.state import LARGEST, TableState, exchange_of, write_locked
from longtail.table.storage import KINDS

_FORMAT = 1  # Of a dump.
_PICKLE_FORMAT = 1
_PART_BYTES = 16 << 20
# How each section's columns are prefixed in a flat dump.
_PREFIXES: dict[Section, str] = {"pending": "pending_", "bloom": "bloom_", "rows": ""}
_TOTALS = ("admitted", "evicted", "overflowed")  # The counters that add up over shards.
_BYTES_PER_KEY = 48  # With its count, its last step and its place in the index.
_POLICIES = (Normal, Uniform, Constant, Counter, Bloom, Idle, SmallNorm, Capacity)
_KINDS: dict[str, Any] = {k.__name__: k for k in (*_POLICIES, *KINDS.values())}
_Count = Annotated[int, Field(ge=0, lt=2**62)]


class _HeaderPart(BaseModel):
    model_config = ConfigDict(frozen=True)  # The format says to ignore unknown fields.


class State(_HeaderPart):
    """The optimizer state that each row carries: `vectors` times dim floats, then `scalars`."""

    name: str
    vectors: int = Field(ge=0, le=16)
    scalars: int = Field(ge=0, le=16)
    initial: float


class SavedBloom(_HeaderPart):
    """The filter's settings, and the shape that they were given."""

    min_count: int
    capacity: int
    error_rate: float
    bits: int
    hashes: int
    lines: int
    ids: int

    def shape_for(self, admit: object) -> BloomShape | None:
        """Returns its shape, if `admit` is the same filter."""
        same = isinstance(admit, Bloom) and asdict(admit).items() <= self.model_dump().items()
        return BloomShape(self.bits, self.hashes, self.lines, self.ids) if same else None


class Header(_HeaderPart):
    """All that a saved table holds apart from its columns."""

    dim: int
    dtype: str
    keep_strings: bool
    rows: _Count
    pending: _Count
    seed: int = Field(ge=0, lt=2**64)
    clock: _Count
    updates: _Count
    admitted: _Count
    evicted: _Count
    overflowed: _Count
    state: State
    bloom: SavedBloom | None
    layout: dict[str, Any]

    @property
    def nbytes(self) -> int:
        """About how much plain memory the rows and counters take."""
        vector = self.dim * (4 if self.dtype == "float32" else 2)
        state = 4 * (self.state.vectors * self.dim + self.state.scalars)
        return self.rows * (vector + state) + (self.rows + self.pending) * _BYTES_PER_KEY


def joined(shards: Sequence[Header]) -> Header:
    """Makes the whole table's header from those of its shards."""
    totals = {
        name: sum(getattr(header, name) for header in shards)
        for name in ("rows", "pending", *_TOTALS)
    }
    return shards[0].model_copy(update=totals)


def header_of(table: TableState) -> Header:
    bloom = None
    if table.bloom_shape and table.options.admit:
        bloom = SavedBloom(**asdict(table.options.admit), **table.bloom_shape._asdict())
    with table.writing() as core:
        name, vectors, scalars, initial = core.state()
        return Header(
            dim=table.dim,
            dtype=table.options.dtype,
            keep_strings=table.options.keep_strings,
            rows=core.size(),
            pending=core.size(True),
            state=State(name=name, vectors=vectors, scalars=scalars, initial=initial),
            bloom=bloom,
            layout=table.layout,
            **core.counters(),
        )


def check_fits(table: TableState, header: Header) -> None:
    if header.dim != table.dim:
        raise CheckpointError(
            f"{table} has dim {table.dim}, but was saved with dim {header.dim}; "
            f"set dim={header.dim}, or give the new table another name"
        )
    if header.layout and table.layout and header.layout != table.layout:
        own, saved = (
            ", ".join(f"{name}={value!r}" for name, value in layout.items())
            for layout in (table.layout, header.layout)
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

    def __init__(self, table: TableState, header: Header) -> None:
        check_fits(table, header)
        self.table, self.header = table, header
        self._saved_shape = header.bloom.shape_for(table.options.admit) if header.bloom else None
        if header.bloom and not self._saved_shape:
            warnings.warn(
                f"{table} was saved with another Bloom filter, whose counts cannot carry over; "
                "its rows are loaded, and unadmitted ids start again from 0",
                LongtailWarning,
                stacklevel=2,
            )
        self.bloom_shape = self._saved_shape or table.options.bloom_shape
        self.strings = Strings() if table.options.keep_strings else None
        self.core = table.options.new_core(header.seed, self.bloom_shape)
        counters = {name: getattr(header, name) for name in self.core.counters()}
        if table.shard.index:  # The shards' totals add up, so only the first takes the saved ones.
            counters |= dict.fromkeys(_TOTALS, 0)
        self.core.set_counters(**counters)
        state = header.state
        self.core.set_state(state.name, state.vectors, state.scalars, state.initial)

    @property
    def is_exact(self) -> bool:
        """Whether the table will hold just what was saved, so that a delta can build on that."""
        options, header = self.table.options, self.header
        same_filter = bool(self._saved_shape) or not (header.bloom or self.bloom_shape)
        same_rows = (options.dtype, options.keep_strings) == (header.dtype, header.keep_strings)
        return same_filter and same_rows

    def add(self, section: Section, columns: Columns, *, delta: bool = False) -> None:
        """Adds a part of a section. Only a delta may have keys that are here already."""
        self.check(section, columns)
        columns = self._own_part(columns)
        with explaining([self.table]):
            if section == "removed":
                self.core.remove(columns["key"])
            elif section != "bloom":
                self.core.upsert(**core_arguments(columns, section), all_new=not delta)
                if self.strings and "text" in columns:
                    self.strings.remember(columns["key"], columns["text"])
            elif self._saved_shape:
                self.core.write_bloom(columns["line"], columns["words"])

    def _own_part(self, columns: Columns) -> Columns:
        if (shard := self.table.shard) == WHOLE:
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
        with explaining([self.table]):
            self.table.host.empty_for_load()
        self.table.device = None

    def reserve(self) -> None:
        """Makes room for all that the header promises."""
        with explaining([self.table]):
            sizes = map(self.table.shard.share, (self.header.rows, self.header.pending))
            self.core.reserve(*(min(size, 2**32 - 1) for size in sizes))

    def check(self, section: Section, columns: Columns) -> None:
        """Raises unless the table can hold these."""
        n = len(next(iter(columns.values()), ()))
        expected = allocate(self.core, self.table.dim, section, 0)
        wanted = {name: (c.dtype, (n, *c.shape[1:])) for name, c in expected.items()}
        found = {name: (c.dtype, c.shape) for name, c in columns.items() if name != "text"}
        if found != wanted:
            raise CheckpointError(f"the saved {section} of {self.table} are {found}, not {wanted}")
        if section == "rows" and self.header.dtype != self.table.options.dtype:
            vectors, largest = columns["vector"], LARGEST[self.table.options.dtype]
            checks.float_rows(f"the saved rows of {self.table}", vectors, vectors.shape, largest)

    def sizes(self) -> tuple[int, int]:
        """Counts its rows and counters so far."""
        return self.core.size(), self.core.size(True)

    def check_complete(self, shards: Sequence[Sequence[int]]) -> None:
        """Raises unless its shards' `sizes` add up to the saved ones. It needs those of all."""
        found = tuple(map(sum, zip(*shards, strict=True)))
        saved = self.header.rows, self.header.pending
        if len(shards) == self.table.shard.count and found != saved:
            raise CheckpointError(
                f"{self.table} was saved with {self.header.rows:,} rows and "
                f"{self.header.pending:,} counters, but {found[0]:,} and {found[1]:,} were found"
            )


def commit(staged: Sequence[StagedContents]) -> None:
    """Swaps the new contents into all the tables at once, dropping any pending gradient."""
    tables = [one.table for one in staged]
    with write_locked(tables):
        with explaining(tables):
            _core.swap_contents([table.host for table in tables], [one.core for one in staged])
        for one in staged:
            one.table.strings, one.table.bloom_shape = one.strings, one.bloom_shape
            one.table.device = None
            one.core.close()
            if copy := one.table.copy:
                copy.reseed(one.header.seed)
        if exchange := exchange_of(tables):
            exchange.discarded(tables)


def narrow(table: TableState, shard: Shard, seed: int) -> None:
    """Makes a whole table one shard, which takes `seed` and keeps its own rows and counts."""
    with table.writing():
        header = header_of(table).model_copy(update={"seed": seed})
        table.shard = shard
        try:
            staged = StagedContents(table, header)
            for section in SECTIONS:
                for part in scan(table, section, _PART_BYTES):
                    staged.add(section, part)
            commit([staged])
        except BaseException:
            table.shard = WHOLE
            raise
        table.options.configure(table.host, shard)


def dump(table: TableState) -> Columns:
    """Copies the whole table to arrays of numbers. The header and any texts are bytes of JSON."""
    if table.shard != WHOLE:
        raise StateError(
            f"{table} is sharded, so a state dict or a copy made here would lack the other ranks' "
            "rows; call lt.save on every rank, which any number of processes can load"
        )
    with table.writing():
        header = header_of(table)
        arrays = {"header": _json_bytes({"format": _FORMAT} | header.model_dump())}
        wanted = {
            "rows": True,
            "pending": table.options.admit or header.pending,
            "bloom": header.bloom,
        }
        for section, prefix in _PREFIXES.items():
            for name, column in read_all(table, section).items() if wanted[section] else ():
                arrays[prefix + name] = _portable(column)
    return arrays


def restore(table: TableState, arrays: Mapping[str, NDArray[Any]]) -> StagedContents:
    """Stages the contents that `dump` gave."""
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


def _dumped_header(table: TableState, data: NDArray[Any]) -> Header:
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
    """Converts a column to a type that every version of torch can save."""
    if column.dtype == object:
        return _json_bytes(column.tolist())
    return column.view(np.int64) if column.dtype == np.uint64 else column


def _json_bytes(value: object) -> NDArray[np.uint8]:
    return np.frombuffer(bytearray(json.dumps(value), "ascii"), np.uint8)


def to_pickle(table: TableState) -> dict[str, Any]:
    """Converts a table to a versioned dict of plain values and arrays, with no class of ours."""
    settings = {name: _plain(value) for name, value in vars(table.options).items()}
    return {
        "format": _PICKLE_FORMAT,
        "settings": settings | {"name": table.given_name},
        "path": table.path,
        "trainable": table.trainable,
        "local": table.local,
        "layout": dict(table.layout),
        "arrays": dump(table),
    }


def arguments_of(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the constructor's arguments for a pickled table. `refill` comes next."""
    if state["format"] > _PICKLE_FORMAT:
        raise CheckpointError(
            f"a table was pickled in format {state['format']}, but this release reads up to "
            f"{_PICKLE_FORMAT}; upgrade Longtail"
        )
    return {name: _rebuilt(value) for name, value in state["settings"].items()}


def refill(table: TableState, state: dict[str, Any]) -> None:
    table.path, table.layout = state["path"], state["layout"]
    table.trainable, table.local = state["trainable"], state["local"]
    commit([restore(table, state["arrays"])])


def _plain(setting: Any) -> Any:
    if isinstance(setting, tuple):
        return [_plain(one) for one in setting]
    for name, kind in _KINDS.items():
        if isinstance(setting, kind):
            return {"kind": name} | asdict(setting)
    return setting


def _rebuilt(plain: Any) -> Any:
    if isinstance(plain, list):
        return [_rebuilt(one) for one in plain]
    if isinstance(plain, dict):
        return _KINDS[plain["kind"]](**{key: plain[key] for key in plain if key != "kind"})
    return plain
