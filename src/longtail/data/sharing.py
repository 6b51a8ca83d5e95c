"""Divides the parsing of a source among ranks, which send each other what they have parsed."""

import contextlib
import functools
import itertools
import json
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from longtail.data.batch import Batch
from longtail.data.chunk import BadRows
from longtail.data.packing import Packed, Shape
from longtail.data.prefetch import in_parallel
from longtail.data.shuffle import cache_folder
from longtail.table.ranks import Ranks

J = TypeVar("J")
T = TypeVar("T")
Arrays: TypeAlias = dict[str, np.ndarray]

_TURN_OVER, _NO_TURN = b".", b""
_MOST_BYTES_IN_MEMORY = 128 << 20

# A message names the class of each record in it, and can name only these.
_RECORDS: dict[str, type] = {kind.__name__: kind for kind in (BadRows, Batch, Packed, Shape)}


def sendable(kind: type[T]) -> type[T]:
    """Lets a named tuple or a dataclass be part of a message."""
    _RECORDS[kind.__name__] = kind
    return kind


def shared(turns: Generator[Iterable[J]], work: Callable[[J], T], ranks: Ranks) -> Generator[T]:
    """Yields what `work` makes of every job, in order. Ranks take turns, and hear of the others'.

    All ranks must draw the same turns, on the thread that makes their other calls together.
    """
    if ranks.size == 1:
        yield from in_parallel(functools.partial(work, job) for turn in turns for job in turn)
        return

    def messages() -> Iterator[Callable[[], bytes]]:
        with contextlib.closing(turns):
            for turn in itertools.islice(turns, ranks.rank, None, ranks.size):
                for job in turn:
                    yield functools.partial(lambda one: encode(work(one)), job)
                yield lambda: _TURN_OVER

    with contextlib.closing(in_parallel(messages())) as own:
        while (yield from _exchange_turns(own, ranks)):
            pass


def _exchange_turns(own: Iterator[bytes], ranks: Ranks) -> Generator[Any, None, bool]:
    """Yields the results of one turn of each rank. Returns whether every rank had a turn."""
    places: list[list[tuple[int, int]]] = [[] for _ in range(ranks.size)]
    heard: list[bytes] = []
    ends = _TURN_OVER, _NO_TURN

    def next_message() -> bytes:
        """Keeps what was heard last. Once this rank's turn is over, it only says so again."""
        for kept, message in zip(places, heard, strict=False):
            if message not in ends:
                kept.append((spool.tell(), spool.write(message)))
        return heard[ranks.rank] if heard and heard[ranks.rank] in ends else next(own, _NO_TURN)

    with tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=cache_folder()) as spool:
        while not heard or any(message not in ends for message in heard):
            heard = ranks.all_to_all([ranks.run_on_all(next_message)] * ranks.size)
        for start, size in itertools.chain(*places):
            spool.seek(start)
            yield decode(spool.read(size))
    return _NO_TURN not in heard


def encode(value: object) -> bytes:
    """Serializes arrays, Arrow's cells and JSON's scalars, in any tuples and sendable records."""
    import safetensors.numpy  # A server may lack it.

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
    import safetensors.numpy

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
