"""A model's tables and lookup modules, as a bundle's tables and lookups."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

import longtail as lt
from longtail.bundle.layout import LookupSpec, TensorSource
from longtail.bundle.rows import Layer, Rows, TableShape, encode, layer_of, shape_for
from longtail.checkpoint.chain import new_consumer
from longtail.checkpoint.manifest import Stamp
from longtail.checkpoint.parts import PART_BYTES
from longtail.errors import InvalidValueError, LongtailError, StateError
from longtail.models.lookups import Hashed
from longtail.nn.embedding import OneTable
from longtail.serving.stores.base import View, Wanted
from longtail.table import columns
from longtail.table.keys import KeyArray
from longtail.table.remote import fetched
from longtail.table.state import TableState, state_of
from longtail.table.table import Table

Convert = Callable[[NDArray[np.float32]], NDArray[np.float32]]


class _Feed(NamedTuple):
    """A table's rows. With a `gate`, only those whose count there has reached `threshold`."""

    table: Table
    gate: Table | None = None
    threshold: int = 0
    from_copies: bool = False  # Whether to read the working copies of sharded tables.
    is_raw: bool = False  # Whether its rows are bytes, which are never quantized.
    convert: Convert | None = None  # Makes the served rows of the stored ones.

    def served(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return self.convert(rows) if self.convert else rows

    @property
    def dim(self) -> int:
        return int(self.served(np.zeros((1, self.table.dim), np.float32)).shape[1])

    @property
    def tables(self) -> list[Table]:
        return [self.table, *([self.gate] if self.gate else [])]

    def passing(self, keys: KeyArray) -> NDArray[np.bool_]:
        if self.gate is None:
            return np.ones(len(keys), np.bool_)
        return self._state(self.gate).counts(keys) >= self.threshold

    def read(self, number: int, shape: TableShape, keys: KeyArray) -> Iterator[Rows]:
        """Gives the keys that have no row, as removed, and then the others' rows."""
        table = self._state(self.table)
        held = table.contains(keys) & self.passing(keys)
        yield Rows(number, keys[~held], None)
        yield Rows(number, keys[held], encode(shape, self.served(table.lookup(keys[held]))))

    def _state(self, table: Table) -> TableState:
        return state_of(table).readable if self.from_copies else state_of(table)


class Tables:
    """Numbers the tables as lookups are described, and then reads them under their write locks."""

    sharded = False

    def __init__(self, model: nn.Module) -> None:
        for table in lt.tables(model).values():  # That names them too.
            if state_of(table).exchange and not self.sharded:
                raise StateError(
                    f"{table} is sharded, so this rank cannot export it; call lt.save on every "
                    "rank, then load and export in one process"
                )
        self._feeds: dict[_Feed, int] = {}
        self._consumer = new_consumer()

    @property
    def sources(self) -> list[TableState]:
        """All the tables that are read."""
        every = (state_of(table) for feed in self._feeds for table in feed.tables)
        return list(dict.fromkeys(every))

    def lookup(self, feature: str, module: Table | nn.Module, **settings: Any) -> LookupSpec:
        """Describes what `module` does to each key, and numbers the tables that it reads."""
        combine, sources = self._describe(module)
        return LookupSpec(feature=feature, sources=tuple(sources), combine=combine, **settings)

    def converted(self, feature: str, table: Table, convert: Convert) -> LookupSpec:
        """Describes the lookup of one id in a table whose rows are served converted."""
        number = self._feeds.setdefault(_Feed(table, convert=convert), len(self._feeds))
        return LookupSpec(feature=feature, sources=(TensorSource(table=number),), weighted=False)

    def add_records(self, tables: Iterable[Table]) -> None:
        """Numbers the tables of side tables and histories, once all lookups are described."""
        for table in tables:
            self._feeds[_Feed(table, is_raw=True)] = len(self._feeds)

    def shapes(self, quantize: str | None) -> tuple[TableShape, ...]:
        return tuple(
            shape_for("records", f.dim, None)
            if f.is_raw
            else shape_for(str(f.table.name), f.dim, None if f.convert else quantize)
            for f in self._feeds
        )

    def some_keys(self, number: int, count: int) -> KeyArray:
        table = state_of(list(self._feeds)[number].table)
        with table.writing():
            first = next(columns.scan(table, "rows", count * (8 * table.dim + 32)), None)
        return np.empty(0, np.int64) if first is None else first["key"][:count]

    def rows(self, shapes: Sequence[TableShape]) -> Iterator[Rows]:
        for feed, number in self._feeds.items():
            yield from _scan(feed, number, shapes[number])

    def follow(self) -> None:
        """Starts the record of changes anew."""
        for table in self.sources:
            table.follow_changes(self._consumer)

    def forget(self) -> None:
        for table in self.sources:
            with suppress(LongtailError):  # It may be closed.
                table.forget_changes(self._consumer)

    def changes(self, shapes: Sequence[TableShape]) -> Callable[[], Iterator[Rows]] | None:
        """Returns a reader of the changes since `follow`, or None if unknown, as after a load."""
        if not all(table.knows_changes(self._consumer) for table in self.sources):
            return None
        each = list(zip(self._feeds, itertools.count(), shapes))
        return lambda: (rows for feed in each for rows in self._changed(*feed))

    def view(self) -> View:
        """Returns a live float32 view, which reads the rows as they are at each moment."""
        return _LiveView(
            [feed._replace(from_copies=True) for feed in self._feeds], self.shapes(None)
        )

    def _changed(self, feed: _Feed, number: int, shape: TableShape) -> Iterator[Rows]:
        if feed.gate is None:
            for part in columns.scan(state_of(feed.table), "removed", PART_BYTES, self._consumer):
                yield Rows(number, np.unique(part["key"]), None)
            yield from _scan(feed, number, shape, self._consumer)
            return
        for table, section in itertools.product((feed.gate, feed.table), columns.SECTIONS[:2]):
            part_bytes = PART_BYTES // feed.table.dim
            for part in columns.scan(state_of(table), section, part_bytes, self._consumer):
                yield from feed.read(number, shape, np.unique(part["key"]))

    def _describe(self, module: Table | nn.Module) -> tuple[Any, list[TensorSource]]:
        def source(*feed: Any, **mapping: Any) -> TensorSource:
            return TensorSource(
                table=self._feeds.setdefault(_Feed(*feed), len(self._feeds)), **mapping
            )

        match module:
            case Table():
                return "concat", [source(module)]
            case OneTable():
                return "concat", [source(module.table)]
            case Hashed():
                return "concat", [source(module.table, mixed=True, modulus=module.buckets)]
            case lt.nn.AdaptiveEmbedding():
                own = source(module.table)
                return "first", [own, source(module.shared, mixed=True, modulus=module.buckets)]
            case lt.nn.MultiHashEmbedding():
                quotients, remainders = module.buckets
                high = source(module.quotient, divisor=remainders, modulus=quotients)
                return module.combine, [high, source(module.remainder, modulus=remainders)]
            case lt.nn.DynamicDimEmbedding() if module._thresholds:
                first, *further = module.blocks
                gated = zip(further, itertools.repeat(first), module._thresholds, strict=False)
                return "concat", [source(first), *itertools.starmap(source, gated)]
        raise InvalidValueError(f"a bundle cannot hold the lookups of {type(module).__name__}")


def _scan(feed: _Feed, number: int, shape: TableShape, consumer: int = 0) -> Iterator[Rows]:
    for part in columns.scan(state_of(feed.table), "rows", PART_BYTES, consumer):
        kept = feed.passing(part["key"]) if feed.gate else slice(None)
        yield Rows(
            number, part["key"][kept].copy(), encode(shape, feed.served(part["vector"][kept]))
        )


class _LiveView(View):
    def __init__(self, feeds: Sequence[_Feed], shapes: Sequence[TableShape]) -> None:
        self._feeds, self._shapes = feeds, shapes

    def layers(self, wanted: Wanted) -> Sequence[Layer]:
        asked = {n: (self._feeds[n], keys) for n, keys in wanted().items()}
        rows = [(table, keys) for feed, keys in asked.values() for table in feed.tables]
        with fetched([table for table, _ in rows], lambda: rows):
            reads = (feed.read(n, self._shapes[n], keys) for n, (feed, keys) in asked.items())
            return [layer_of(self._shapes, itertools.chain.from_iterable(reads))]

    def apply(self, version: Stamp, changes: Iterable[Rows]) -> View:
        raise NotImplementedError("only training changes these rows")

    def release(self) -> None:
        """Does nothing, since the tables belong to the model."""
