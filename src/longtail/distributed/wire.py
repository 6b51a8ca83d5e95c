"""The messages between a table's shards and its working copies, whatever carries them.

Both ends know a table by its position in a list. A message is a flat array of bytes:
csrc/exchange/message.h has the layout. Where `apart` gives a table's dim, and not 0, its floats are
left out, and travel between devices as a `payload`.
"""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.device import fetch_gradients, mirrors_in
from longtail.table.keys import KeyArray, Strings
from longtail.table.runtime import explaining, threads
from longtail.table.shard import owners
from longtail.table.state import TableState

Message: TypeAlias = NDArray[np.uint8]


class Parcel(NamedTuple):
    """Messages end to end, one for each receiver or from each sender."""

    data: Message
    sizes: list[int]

    def messages(self) -> list[Message]:
        ends = itertools.accumulate(self.sizes)
        return [self.data[end - size : end] for size, end in zip(self.sizes, ends, strict=True)]


def ask(
    numbers: Mapping[TableState, int], wanted: Iterable[tuple[TableState, KeyArray]], shards: int
) -> Parcel:
    """Asks each shard for its own among each table's distinct keys."""
    keys: dict[TableState, list[KeyArray]] = {}
    for table, some in wanted:
        keys.setdefault(table, []).append(some)
    with explaining():
        listed = [(numbers[table], table.dim, arrays) for table, arrays in keys.items()]
        return Parcel(*_core.exchange.ask(listed, shards, threads()))


def answer_bytes(asked: Message, apart: Sequence[int] = ()) -> int:
    """Says how long the answer will be."""
    with explaining():
        return _core.exchange.answer_bytes(_aligned(asked), apart)


def answer(
    shards: Sequence[TableState], asked: Sequence[Message], apart: Sequence[int] = ()
) -> Parcel:
    """Answers each message with the row and the count of each key that it names."""
    stale = [one.dim * bool(one.device and not _has(apart, n)) for n, one in enumerate(shards)]
    for number in payload(asked, stale).tables if any(stale) else ():
        shards[number].synced()
    with explaining(shards):
        cores = [table.host for table in shards]
        return Parcel(*_core.exchange.answer(cores, list(map(_aligned, asked)), apart, threads()))


def fill(
    copies: Sequence[TableState],
    asked: Sequence[Message],
    answers: Sequence[Message],
    apart: Sequence[int] = (),
) -> None:
    """Replaces the rows of each copy that was asked about. Its pending gradient stays."""
    with explaining(copies):
        pairs = [list(map(_aligned, messages)) for messages in (asked, answers)]
        _core.exchange.fill([copy.host for copy in copies], pairs[0], pairs[1], apart, threads())


def take(copies: Mapping[int, TableState], shards: int, apart: Sequence[int] = ()) -> Parcel:
    """Consumes the copies' pending gradients. Every shard hears of each that backward reached."""
    fetch_gradients(copy for n, copy in copies.items() if not _has(apart, n))
    mirrors = [one.core for one in mirrors_in(copies[n] for n in copies if _has(apart, n))]
    with explaining(list(copies.values())):
        cores = [copy.host for copy in copies.values()]
        return Parcel(*_core.exchange.take(cores, list(copies), mirrors, shards, threads()))


def give(
    shards: Sequence[TableState],
    taken: Sequence[Message],
    scale: float = 1.0,
    apart: Sequence[int] = (),
) -> None:
    """Adds the gradients, each times `scale`, to the shards' pending ones."""
    with explaining(shards):
        cores = [table.host for table in shards]
        _core.exchange.give(cores, list(map(_aligned, taken)), scale, apart, threads())


def payload(messages: Sequence[Message], apart: Sequence[int]) -> _core.device.Payload:
    """Lays out the sums of these gradients, or the rows that these messages ask for."""
    with explaining():
        return _core.exchange.payload(list(map(_aligned, messages)), apart)


def take_texts(copies: Mapping[int, TableState], shards: int) -> list[bytes]:
    """Consumes the texts that the copies have noted, for tables with `keep_strings`."""
    dealt: list[list[tuple[int, list[int], list[str]]]] = [[] for _ in range(shards)]
    for number, copy in copies.items():
        if noted := copy.strings:
            copy.strings, keys = Strings(), noted.keys()
            owner = owners(keys, shards)
            for shard, entries in enumerate(dealt):
                own = keys[owner == shard]
                entries.append((number, own.tolist(), noted.of(own).tolist()))
    return [json.dumps(entries).encode() for entries in dealt]


def give_texts(shards: Sequence[TableState], taken: Sequence[bytes]) -> None:
    """Gives the shards the texts of their keys. Call it between `give` and the step."""
    for number, keys, texts in itertools.chain.from_iterable(map(json.loads, taken)):
        shards[number].remember_texts(np.array(keys, np.int64), texts)


def _has(apart: Sequence[int], number: int) -> bool:
    return number < len(apart) and apart[number] > 0


def _aligned(message: Message) -> Message:
    return message if message.__array_interface__["data"][0] % 8 == 0 else message.copy()
