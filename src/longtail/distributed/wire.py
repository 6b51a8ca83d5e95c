"""The messages between a table's shards and its working copies, whatever carries them.

Both ends know a table by its position in a list. A message is a flat array of bytes:
csrc/exchange/message.h has the layout. Where `apart` gives a table's dim, and not 0, its floats are
left out, and travel between devices as a `payload`.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.device import fetch_gradients
from longtail.table.faults import explain
from longtail.table.keys import KeyArray
from longtail.table.runtime import threads
from longtail.table.shard import owners
from longtail.table.strings import Strings
from longtail.table.table import Table

Message: TypeAlias = NDArray[np.uint8]


class Parcel(NamedTuple):
    """Messages end to end, one for each receiver or from each sender."""

    data: Message
    sizes: list[int]

    def messages(self) -> list[Message]:
        ends = itertools.accumulate(self.sizes)
        return [self.data[end - size : end] for size, end in zip(self.sizes, ends, strict=True)]


def working_copy(table: Table) -> Table:
    """An empty table in memory, in which a key with no row reads as it would in `table`."""
    options = table._options
    copy = Table(
        table.dim,
        name=table.name,
        init=options.init,
        seed=table.seed,
        dtype=table.dtype,
        keep_strings=options.keep_strings,
    )
    copy._host.configure(options.init._terms(), int(table.admit is not None), None, [])
    return copy


def ask(
    numbers: Mapping[Table, int], wanted: Iterable[tuple[Table, KeyArray]], shards: int
) -> Parcel:
    """For each shard, its own among each table's distinct keys."""
    keys: dict[Table, list[KeyArray]] = {}
    for table, some in wanted:
        keys.setdefault(table, []).append(some)
    with _explained([]):
        listed = [(numbers[table], table.dim, arrays) for table, arrays in keys.items()]
        return Parcel(*_core.exchange.ask(listed, shards, threads()))


def answer_bytes(asked: Message, apart: Sequence[int] = ()) -> int:
    """How long the answer will be."""
    with _explained([]):
        return _core.exchange.answer_bytes(_aligned(asked), apart)


def answer(shards: Sequence[Table], asked: Sequence[Message], apart: Sequence[int] = ()) -> Parcel:
    """For each message, the row and the count of each key that it names."""
    stale = [one.dim * bool(one._device and not _has(apart, n)) for n, one in enumerate(shards)]
    for number in payload(asked, stale).tables if any(stale) else ():
        shards[number]._device.write_back()
    with _explained(shards):
        cores = [table._host for table in shards]
        return Parcel(*_core.exchange.answer(cores, list(map(_aligned, asked)), apart, threads()))


def fill(
    copies: Sequence[Table],
    asked: Sequence[Message],
    answers: Sequence[Message],
    apart: Sequence[int] = (),
) -> None:
    """Replaces the rows of each copy that was asked about. Its pending gradient stays."""
    with _explained(copies):
        pairs = [list(map(_aligned, messages)) for messages in (asked, answers)]
        _core.exchange.fill([copy._host for copy in copies], pairs[0], pairs[1], apart, threads())


def take(copies: Mapping[int, Table], shards: int, apart: Sequence[int] = ()) -> Parcel:
    """Consumes the copies' pending gradients. Every shard hears of each that backward reached."""
    fetch_gradients(copy for n, copy in copies.items() if not _has(apart, n))
    mirrors = [copy._device.core for n, copy in copies.items() if copy._device and _has(apart, n)]
    with _explained(list(copies.values())):
        cores = [copy._host for copy in copies.values()]
        return Parcel(*_core.exchange.take(cores, list(copies), mirrors, shards, threads()))


def give(
    shards: Sequence[Table], taken: Sequence[Message], scale: float = 1.0, apart: Sequence[int] = ()
) -> None:
    """Adds the gradients, each times `scale`, to the shards' pending ones."""
    with _explained(shards):
        cores = [table._host for table in shards]
        _core.exchange.give(cores, list(map(_aligned, taken)), scale, apart, threads())


def payload(messages: Sequence[Message], apart: Sequence[int]) -> _core.device.Payload:
    """The layout of the sums of these gradients, or of the rows that these messages ask for."""
    with _explained([]):
        return _core.exchange.payload(list(map(_aligned, messages)), apart)


def take_texts(copies: Mapping[int, Table], shards: int) -> list[bytes]:
    """Consumes the texts that the copies have noted, for tables with `keep_strings`."""
    dealt: list[list[tuple[int, list[int], list[str]]]] = [[] for _ in range(shards)]
    for number, copy in copies.items():
        if noted := copy._strings:
            copy._strings, keys = Strings(), noted.keys()
            owner = owners(keys, shards)
            for shard, entries in enumerate(dealt):
                own = keys[owner == shard]
                entries.append((number, own.tolist(), noted.of(own).tolist()))
    return [json.dumps(entries).encode() for entries in dealt]


def give_texts(shards: Sequence[Table], taken: Sequence[bytes]) -> None:
    """Call it between `give` and the step."""
    for number, keys, texts in itertools.chain.from_iterable(map(json.loads, taken)):
        if strings := shards[number]._strings:
            strings.remember(np.array(keys, np.int64), texts)


def _has(apart: Sequence[int], number: int) -> bool:
    return number < len(apart) and apart[number] > 0


def _aligned(message: Message) -> Message:
    return message if message.__array_interface__["data"][0] % 8 == 0 else message.copy()


@contextmanager
def _explained(tables: Sequence[Table]) -> Iterator[None]:
    try:
        yield
    except _core.Fault as fault:
        raise explain(fault, tables) from None
