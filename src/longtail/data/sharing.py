"""Divides the parsing of a source among ranks, which send each other what they have parsed."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import safetensors.numpy

from longtail.data.batch import Batch
from longtail.data.chunk import BadRows
from longtail.data.packing import Packed, Shape
from longtail.data.prefetch import in_parallel
from longtail.table.ranks import Ranks

T = TypeVar("T")
Arrays: TypeAlias = dict[str, np.ndarray]

# A message names the class of each record in it, and can name only these.
_RECORDS: dict[str, type] = {kind.__name__: kind for kind in (BadRows, Batch, Packed, Shape)}


def sendable(kind: type[T]) -> type[T]:
    """Lets a named tuple or a dataclass be part of a message."""
    _RECORDS[kind.__name__] = kind
    return kind


def shared(jobs: Generator[Callable[[], T]], ranks: Ranks) -> Generator[T]:
    """Yields every job's result, in order. Each rank runs its turns, and hears of the others'.

    All ranks must draw the same jobs, on the thread that makes their other calls together.
    """
    if ranks.size == 1:
        yield from in_parallel(jobs)
        return

    def turns() -> Iterator[Callable[[], bytes]]:
        with contextlib.closing(jobs):
            for job in itertools.islice(jobs, ranks.rank, None, ranks.size):
                yield functools.partial(lambda work: encode(work()), job)

    with contextlib.closing(in_parallel(turns())) as own:
        while True:
            message = ranks.run_on_all(lambda: next(own, b""))
            for heard in ranks.all_to_all([message] * ranks.size):
                if not heard:
                    return
                yield decode(heard)


def encode(value: object) -> bytes:
    """Serializes arrays, Arrow's cells and JSON's scalars, in any tuples and sendable records."""
    arrays: Arrays = {}

    def stored(array: np.ndarray) -> str:
        arrays[name := str(len(arrays))] = np.ascontiguousarray(array)
        return name

    def described(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            return {"array": stored(part)}
        if isinstance(part, pa.Array):
            return {"column": described(pa.record_batch([part], ["cells"]))}
        if isinstance(part, pa.RecordBatch):
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), part.schema) as writer:
                writer.write_batch(part)
            return {"cells": stored(np.frombuffer(sink.getvalue(), np.uint8))}
        if type(part).__name__ in _RECORDS:
            fields = part if isinstance(part, tuple) else vars(part).values()
            return {"record": [type(part).__name__, *map(described, fields)]}
        return {"tuple": list(map(described, part))} if isinstance(part, tuple) else part

    outline = np.frombuffer(json.dumps(described(value)).encode(), np.uint8)
    return safetensors.numpy.save(arrays | {"outline": outline})


def decode(message: bytes) -> Any:
    """Rebuilds what `encode` was given."""
    arrays = safetensors.numpy.load(message)

    def rebuilt(part: Any) -> Any:
        match part:
            case {"array": name}:
                return arrays[name]
            case {"column": cells}:
                return rebuilt(cells).column(0)
            case {"cells": name}:
                return pa.ipc.open_stream(pa.py_buffer(arrays[name])).read_next_batch()
            case {"record": [kind, *fields]}:
                return _RECORDS[kind](*map(rebuilt, fields))
            case {"tuple": items}:
                return tuple(map(rebuilt, items))
        return part

    return rebuilt(json.loads(arrays["outline"].tobytes()))
