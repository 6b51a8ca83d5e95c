"""A table's contents as a header and columns: what checkpoints, state dicts and copies hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from longtail import _core
from longtail.errors import CheckpointError
from longtail.table.faults import explain
from longtail.table.locks import holding
from longtail.table.runtime import threads

if TYPE_CHECKING:
    from longtail.table.table import Table

Columns: TypeAlias = dict[str, NDArray[Any]]

# A row's columns, by the core's name for each.
_ARGUMENTS = {
    "key": "keys",
    "vector": "values",
    "state": "states",
    "count": "counts",
    "last_step": "last_steps",
}


class State(BaseModel):
    """The optimizer state that each row carries: `vectors` times dim floats, then `scalars`."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    name: str
    vectors: int = Field(ge=0, le=16)
    scalars: int = Field(ge=0, le=16)
    initial: float


class Header(BaseModel):
    """All that a table holds apart from its columns."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    dim: int
    rows: int
    seed: int = Field(ge=0, lt=2**64)
    clock: int = Field(ge=0, lt=2**62)
    updates: int = Field(ge=0, lt=2**62)
    state: State


def header_of(table: Table) -> Header:
    with table._writing() as core:
        name, vectors, scalars, initial = core.state()
        clock, updates = core.clocks()
        state = State(name=name, vectors=vectors, scalars=scalars, initial=initial)
        return Header(
            dim=table.dim,
            rows=core.size(),
            seed=table.seed,
            clock=clock,
            updates=updates,
            state=state,
        )


def _empty_rows(core: _core.Table, dim: int, n: int, with_state: bool = True) -> Columns:
    _, vectors, scalars, _ = core.state()
    columns: Columns = {"key": np.empty(n, np.int64), "vector": np.empty((n, dim), np.float32)}
    if with_state and vectors + scalars:
        columns["state"] = np.empty((n, vectors * dim + scalars), np.float32)
    return columns | {"count": np.empty(n, np.int64), "last_step": np.empty(n, np.int64)}


def _arguments(columns: Columns) -> dict[str, Any]:
    return {_ARGUMENTS[name]: column for name, column in columns.items()}


def scan_rows(core: _core.Table, dim: int, part_bytes: int) -> Iterator[Columns]:
    """All rows in no set order, in parts that reuse one buffer. Hold the write lock."""
    row_bytes = sum(column.nbytes for column in _empty_rows(core, dim, 1).values())
    left = core.size()
    columns = _empty_rows(core, dim, min(left, max(1, part_bytes // row_bytes)))
    cursor = 0
    while left > 0:
        filled, cursor = core.scan(cursor, **_arguments(columns), threads=threads())
        left -= filled
        yield {name: column[:filled] for name, column in columns.items()}


def all_rows(core: _core.Table, dim: int, *, with_state: bool = True) -> Columns:
    """All rows, sorted by key. Hold the write lock."""
    columns = _empty_rows(core, dim, core.size(), with_state)
    core.scan(0, columns["key"])
    columns["key"].sort()
    core.read(**_arguments(columns), threads=threads())
    return columns


def to_arrow(columns: Columns) -> pa.Table:
    """Shares the columns' memory. A matrix becomes a column of fixed-size lists."""

    def convert(column: NDArray[Any]) -> pa.Array:
        flat = pa.array(column.ravel())
        return (
            flat if column.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, column.shape[1])
        )

    return pa.table({name: convert(column) for name, column in columns.items()})


def from_arrow(batch: pa.RecordBatch) -> Columns:
    def convert(column: pa.Array) -> NDArray[Any]:
        if not pa.types.is_fixed_size_list(column.type):
            return np.asarray(column.to_numpy())
        return np.asarray(column.flatten().to_numpy()).reshape(-1, column.type.list_size)

    return {name: convert(batch[name]) for name in batch.schema.names}


def check_fits(table: Table, header: Header) -> None:
    if header.dim != table.dim:
        raise CheckpointError(
            f"{table} has dim {table.dim}, but was saved with dim {header.dim}; "
            f"set dim={header.dim}, or give the new table another name"
        )


class Staged:
    """New contents for a table, built aside so that a failed load changes nothing."""

    def __init__(self, table: Table, header: Header) -> None:
        check_fits(table, header)
        self.table, self.header = table, header
        self.core = table._new_core(header.seed)
        self.core.set_clocks(header.clock, header.updates)
        state = header.state
        self.core.set_state(state.name, state.vectors, state.scalars, state.initial)

    def add_rows(self, columns: Columns) -> None:
        n = len(columns.get("key", ()))
        expected = _empty_rows(self.core, self.table.dim, 0)
        wanted = {name: (c.dtype, (n, *c.shape[1:])) for name, c in expected.items()}
        found = {name: (c.dtype, c.shape) for name, c in columns.items()}
        if found != wanted:
            raise CheckpointError(f"the saved rows of {self.table} are {found}, not {wanted}")
        self.core.upsert(**_arguments(columns), threads=threads())

    def check_complete(self) -> None:
        if self.core.size() != self.header.rows:
            raise CheckpointError(
                f"{self.table} was saved with {self.header.rows:,} rows, "
                f"but {self.core.size():,} were found"
            )


def commit(staged: Sequence[Staged]) -> None:
    """Swaps the new contents into all the tables at once, dropping any pending gradient."""
    tables = [one.table for one in staged]
    with holding(table._write_lock for table in tables):
        try:
            _core.swap_contents([table._core for table in tables], [one.core for one in staged])
        except _core.Fault as fault:
            raise explain(fault, tables) from None
        for one in staged:
            one.table._seed = one.header.seed
            one.core.close()


def dump(table: Table) -> Columns:
    """The whole table as plain arrays, with its header as the bytes of its JSON."""
    with table._writing() as core:
        header = np.frombuffer(bytearray(header_of(table).model_dump_json(), "utf-8"), np.uint8)
        return {"header": header} | all_rows(core, table.dim)


def restore(table: Table, arrays: Mapping[str, NDArray[Any]]) -> Staged:
    """The inverse of `dump`."""
    columns = dict(arrays)
    try:
        header = Header.model_validate_json(columns.pop("header").tobytes())
    except (KeyError, ValidationError) as error:
        raise CheckpointError(f"the saved header of {table} is unreadable: {error}") from None
    staged = Staged(table, header)
    staged.add_rows(columns)
    staged.check_complete()
    return staged
