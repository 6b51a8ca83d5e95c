"""Rows of any tables in Arrow IPC files of bounded size, so that a small delta is one file."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.bundle.rows import Rows, TableShape
from longtail.checkpoint.manifest import BadVersionError
from longtail.checkpoint.parts import PART_BYTES

_SCHEMA = pa.schema(
    {"table": pa.int32(), "keys": pa.large_list(pa.int64()), "rows": pa.large_list(pa.uint8())}
)


def encode(rows: Iterable[Rows]) -> Iterator[pa.Buffer]:
    """Packs rows into files, in order. Each is closed once it has passed `PART_BYTES`."""
    held: list[Rows] = []
    size = 0
    for some in rows:
        if len(some.keys):
            held.append(some)
            size += some.keys.nbytes + (0 if some.data is None else some.data.nbytes)
        if size >= PART_BYTES:
            yield _file(held)
            held, size = [], 0
    if held:
        yield _file(held)


def _file(held: Sequence[Rows]) -> pa.Buffer:
    data = [np.empty(0, np.uint8) if some.data is None else some.data.ravel() for some in held]
    columns = [[some.table for some in held], _lists([some.keys for some in held]), _lists(data)]
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, _SCHEMA) as writer:
        writer.write_batch(pa.record_batch(columns, schema=_SCHEMA))
    return sink.getvalue()


def _lists(arrays: Sequence[NDArray[Any]]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int64)
    return pa.LargeListArray.from_arrays(offsets, np.concatenate(arrays))


def decode(file: NDArray[np.uint8], shapes: Sequence[TableShape], where: str) -> list[Rows]:
    """Reads the rows in one of `encode`'s files. They share its memory."""
    try:
        batch = pa.ipc.open_file(pa.py_buffer(file)).get_batch(0)
        batch.validate(full=True)
        if batch.schema != _SCHEMA:
            raise ValueError("its columns are not a bundle's")
        entries = zip(batch["table"].to_pylist(), _split(batch[1]), _split(batch[2]), strict=True)
        return [_rows(shapes, *entry) for entry in entries]
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BadVersionError(f"{where} is damaged: {error}") from None


def _split(lists: pa.Array) -> list[NDArray[Any]]:
    flat, bounds = lists.values.to_numpy(), lists.offsets.to_numpy().tolist()
    return [flat[bounds[i] : bounds[i + 1]] for i in range(len(lists))]


def _rows(
    shapes: Sequence[TableShape], table: int, keys: NDArray[np.int64], data: NDArray[np.uint8]
) -> Rows:
    if table not in range(len(shapes)):
        raise ValueError(f"there is no table {table}")
    return Rows(
        table, keys, data.reshape(len(keys), shapes[table].row_bytes) if len(data) else None
    )
