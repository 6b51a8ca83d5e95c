"""Writes and reads tables as Parquet, a part at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from longtail import files
from longtail.errors import InvalidValueError, LongtailError
from longtail.outputs import check_output
from longtail.table import columns
from longtail.table.keys import KeyArray
from longtail.table.keys import keys as to_keys
from longtail.table.runtime import threads
from longtail.table.state import HasState, TableState, state_of

PART_BYTES = 16 << 20
_COLUMNS = ("key", "vector", "count", "last_step", "text")
_Table = TypeVar("_Table", bound=HasState)


def write(table: TableState, path: files.PathLike) -> None:
    check_output(path)
    size = _part_rows(table.dim)
    with files.reporting("write", path), table.writing(), files.publishing(path) as file:
        keys = columns.sorted_keys(table, "rows")

        def part(start: int) -> pa.Table:
            return columns.to_arrow(columns.read(table, "rows", keys[start : start + size], False))

        options = {"use_dictionary": False, "write_page_checksum": True}
        with pq.ParquetWriter(file, part(len(keys)).schema, **options) as writer:
            for start in range(0, len(keys), size):
                writer.write_table(part(start))


def read(path: files.PathLike, make: Callable[[int], _Table]) -> _Table:
    """Fills the table that `make` gives for the file's dim."""
    with files.reporting("read", path), files.opened(path) as file:
        try:
            source = pq.ParquetFile(file, buffer_size=1 << 20, page_checksum_verification=True)
            names = [name for name in _COLUMNS if name in source.schema_arrow.names]
            table = state_of(made := make(_dim(source)))
            if "last_step" in names:
                _start_clock(table, source)
            first = 0
            for batch in source.iter_batches(_part_rows(table.dim), columns=names):
                _add(table, batch, first)
                first += len(batch)
                if spiller := table.spiller():
                    spiller.enforce_budget()
        except (pa.ArrowException, LongtailError) as error:
            raise InvalidValueError(f"cannot make a table from {path}: {error}") from None
    return made


def _part_rows(dim: int) -> int:
    return max(1, PART_BYTES // (4 * dim + 24))


def _dim(source: pq.ParquetFile) -> int:
    schema = source.schema_arrow
    if not {"key", "vector"} <= set(schema.names):
        raise InvalidValueError(f"it needs columns 'key' and 'vector', but has {schema.names}")
    kind = schema.field("vector").type
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size)
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind)):
        raise InvalidValueError(f"its column 'vector' must hold lists of numbers, not {kind}")
    for batch in source.iter_batches(1, columns=["vector"]):
        return len(batch[0][0].as_py() or ())
    raise InvalidValueError("it has no rows, so the width of its vectors is unknown")


def _start_clock(table: TableState, source: pq.ParquetFile) -> None:
    """Starts the clock at the last step in the file, so that its rows age from there."""
    parts = source.iter_batches(columns=["last_step"])
    clock = max((int(_counts(part, "last_step").max(initial=0)) for part in parts), default=0)
    table.synced().set_counters(seed=table.seed, clock=clock)


def _counts(batch: pa.RecordBatch, name: str) -> NDArray[np.int64]:
    values: NDArray[np.int64] = batch[name].cast(pa.int64()).fill_null(-1).to_numpy()
    if ((values < 0) | (values >= 2**62)).any():
        raise InvalidValueError(f"its column {name!r} must hold counts, with no nulls")
    return values


def _add(table: TableState, batch: pa.RecordBatch, first: int) -> None:
    try:
        keys = to_keys(batch["key"])
        vectors = table.checked_rows("vectors", _vectors(batch, table.dim), keys.shape)
    except LongtailError as error:
        raise InvalidValueError(f"counting from row {first}, {error}") from None
    _refuse_repeats(table, batch, keys, first)
    own = table.own(keys)
    usage: dict[str, Any] = {
        f"{name}s": _counts(batch, name)[own]
        for name in ("count", "last_step")
        if name in batch.schema.names
    }
    table.synced().upsert(keys[own], vectors[own], **usage, threads=threads())
    table.remember_ids(keys, batch["text" if "text" in batch.schema.names else "key"])


def _vectors(batch: pa.RecordBatch, dim: int) -> NDArray[Any]:
    lengths = pc.list_value_length(batch["vector"]).fill_null(0).to_numpy()
    if (lengths != dim).any():
        row = int((lengths != dim).argmax())
        raise InvalidValueError(
            f"the vector at position {row} has {lengths[row]} values, not {dim}"
        )
    return np.asarray(batch["vector"].flatten().to_numpy(zero_copy_only=False)).reshape(-1, dim)


def _refuse_repeats(table: TableState, batch: pa.RecordBatch, keys: KeyArray, first: int) -> None:
    order = keys.argsort(kind="stable")
    repeats = table.contains(keys)
    repeats[order[1:]] |= keys[order[1:]] == keys[order[:-1]]
    if repeats.any():
        row = int(repeats.argmax())
        key = batch["key"][row].as_py()
        raise InvalidValueError(f"row {first + row} repeats the key {key!r}; keep one of them")
