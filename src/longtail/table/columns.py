"""Reads a table's contents as NumPy columns, whole or in parts. Callers hold its write lock.

The contents have four sections: `rows`; `pending`, the exact counters of unadmitted ids; `bloom`,
the lines of a Bloom filter; and, in a delta, the `removed` keys.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail import _core
from longtail.errors import StorageError
from longtail.table.keys import KeyArray
from longtail.table.runtime import threads
from longtail.table.shard import BUCKETS
from longtail.table.state import TableState

Columns: TypeAlias = dict[str, NDArray[Any]]
Section: TypeAlias = Literal["removed", "rows", "pending", "bloom"]
SECTIONS: tuple[Section, ...] = ("removed", "rows", "pending", "bloom")  # As they are applied.

_REWRITTEN_BYTES = 2**22
_CORE_NAMES = {
    "key": "keys",
    "vector": "values",
    "state": "states",
    "count": "counts",
    "last_step": "last_steps",
}


def allocate(
    core: _core.Table, dim: int, section: Section, n: int, with_state: bool = True
) -> Columns:
    """Makes uninitialised columns for n entries of a section, `text` aside."""
    if section == "bloom":
        return {"line": np.empty(n, np.int64), "words": np.empty((n, 8), np.uint64)}
    columns: Columns = {"key": np.empty(n, np.int64)}
    if section == "rows":
        _, vectors, scalars, _ = core.state()
        columns["vector"] = np.empty((n, dim), np.float32)
        if with_state and vectors + scalars:
            columns["state"] = np.empty((n, vectors * dim + scalars), np.float32)
    if section != "removed":
        columns |= {"count": np.empty(n, np.int64), "last_step": np.empty(n, np.int64)}
    return columns


def core_arguments(columns: Columns, section: Section) -> dict[str, Any]:
    arrays = {_CORE_NAMES[name]: column for name, column in columns.items() if name != "text"}
    return arrays | {"pending": section == "pending", "threads": threads()}


def scan(
    table: TableState, section: Section, part_bytes: int, consumer: int = 0
) -> Iterator[Columns]:
    """Reads a section in no set order, in parts that reuse one buffer.

    With a consumer that has a record, only what has changed since that began.
    """
    with table.reading() as core:
        core.pin(True)  # Other threads' lookups must not move rows between tiers meanwhile.
        try:
            yield from _scan(table, section, part_bytes, consumer)
        finally:
            core.pin(False)


def _scan(table: TableState, section: Section, part_bytes: int, consumer: int) -> Iterator[Columns]:
    core, left = table.synced(), _length(table, section, consumer)
    one = allocate(core, table.dim, section, 1)
    entry_bytes = sum(column.nbytes for column in one.values()) + (256 if table.strings else 0)
    buffer = allocate(core, table.dim, section, min(left, max(1, part_bytes // entry_bytes)))
    cursor = 0
    while left > 0:
        if section == "removed":
            filled = min(left, len(buffer["key"]))
            core.removed(consumer, cursor, buffer["key"][:filled])
            cursor += filled
        elif section == "bloom":
            filled, cursor = core.scan_bloom(cursor, buffer["line"], buffer["words"], consumer)
        else:
            arguments = core_arguments(buffer, section)
            filled, cursor = core.scan(cursor, **arguments, consumer=consumer)
        if not filled and section == "bloom":
            return
        if not filled:
            raise StorageError(f"{left:,} rows of {table} are gone from its storage tiers")
        left -= filled
        yield _with_text(table, section, {name: part[:filled] for name, part in buffer.items()})


def _length(table: TableState, section: Section, consumer: int) -> int:
    """Says at most how many entries a scan will give."""
    core = table.synced()
    if counts := core.changed(consumer):
        return counts[section]
    if section == "bloom":
        return BUCKETS * (1 + 2 * table.bloom_shape.lines) if table.bloom_shape else 0
    return 0 if section == "removed" else core.size(section == "pending")


def sorted_keys(table: TableState, section: Section) -> KeyArray:
    core = table.synced()
    keys = np.empty(core.size(section == "pending"), np.int64)
    core.scan(0, keys, pending=section == "pending")
    keys.sort()
    return keys


def read(table: TableState, section: Section, keys: KeyArray, with_state: bool) -> Columns:
    columns = allocate(table.synced(), table.dim, section, len(keys), with_state) | {"key": keys}
    table.synced().read(**core_arguments(columns, section))
    return _with_text(table, section, columns)


def read_all(table: TableState, section: Section, *, with_state: bool = True) -> Columns:
    """Reads a whole section, sorted."""
    if section == "bloom":
        return next(scan(table, section, 2**62), allocate(table.synced(), table.dim, section, 0))
    return read(table, section, sorted_keys(table, section), with_state)


def rewrite(
    table: TableState, choose: Callable[[Columns], NDArray[Any]], change: Callable[[Columns], None]
) -> None:
    """Lets `change` edit the vectors of the rows that `choose` marks, a part at a time."""
    with table.writing() as core:
        chosen = [part["key"][choose(part)] for part in scan(table, "rows", _REWRITTEN_BYTES)]
        for keys in filter(len, chosen):
            change(rows := read(table, "rows", keys, with_state=True))
            core.upsert(keys, rows["vector"], last_steps=rows["last_step"], threads=threads())


def _with_text(table: TableState, section: Section, columns: Columns) -> Columns:
    if table.strings and section in ("rows", "pending"):
        columns["text"] = table.strings.of(columns["key"])
    return columns


def to_arrow(columns: Columns) -> pa.Table:
    """Converts columns to Arrow, sharing their memory. A matrix becomes fixed-size lists."""

    def convert(column: NDArray[Any]) -> pa.Array:
        flat = pa.array(column.ravel(), pa.large_string() if column.dtype == object else None)
        if column.ndim == 1:
            return flat
        return pa.FixedSizeListArray.from_arrays(flat, column.shape[1])

    return pa.table({name: convert(column) for name, column in columns.items()})


def from_arrow(batch: pa.RecordBatch) -> Columns:
    def convert(column: pa.Array) -> NDArray[Any]:
        if not pa.types.is_fixed_size_list(column.type):
            return np.asarray(column.to_numpy(zero_copy_only=False))
        return np.asarray(column.flatten().to_numpy()).reshape(-1, column.type.list_size)

    return {name: convert(batch[name]) for name in batch.schema.names}
