"""Makes the tables of all features, plain and compact, and looks a batch up in them."""

import copy
import hashlib
import json
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import longtail as lt
from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec
from longtail.graph.lazy import Padded
from longtail.graph.repeats import Repeats
from longtail.nn.compact import CompactEmbedding
from longtail.nn.pooling import distinct_bags, pool_distinct
from longtail.table.keys import KeyArray, bucket_of
from longtail.table.remote import Wanted
from longtail.table.state import state_of
from longtail.table.table import Table

_AMBIGUOUS = re.compile(r'\A"|\A\Z|\.(wide|shared|hashed|quotient|remainder|block[0-9]+)\Z')
_FEWEST_FIELDS = 4  # For which it pays to look up only the distinct bags.
Lookup = lt.Table | nn.Module
"""A plain table, or a module that is called as `EmbeddingBag` is."""
Part = Literal["embeddings", "wide", "statistics", "sequences"]


def table_name(feature: str) -> str:
    """Names a feature's table, in quotes if it could be taken for a part of another's tables."""
    return json.dumps(feature, ensure_ascii=False) if _AMBIGUOUS.search(feature) else feature


@dataclass(frozen=True, kw_only=True)
class TableFactory:
    """Makes the tables behind one lookup. `options` are arguments of `Table`."""

    name: str
    dim: int
    run_seed: int
    trainable: bool
    options: Mapping[str, Any]

    def table(self, part: str = "", dim: int | None = None, **changes: Any) -> Table:
        """Makes a table named `NAME`, or `NAME.part`."""
        name = f"{self.name}.{part}" if part else self.name
        options = {**self.options, **changes}
        table = Table(dim or self.dim, name=name, seed=self._seed(name), **options)
        table.trainable = self.trainable
        return table

    def _seed(self, name: str) -> int:
        """Derives a seed from a table's name, so that a new feature leaves others' rows alone."""
        digest = hashlib.sha256(f"{self.run_seed}:{name}".encode()).digest()
        return int.from_bytes(digest[:8], "little") >> 1


class TableMaker(NamedTuple):
    """Makes the lookups of a model's features.

    Attributes:
        vectors: gives a feature's. Features that share a table get the same one.
        weights: gives a feature's part of this name and width, whose rows start at zero.
        layouts: by feature, equal where a key leads to the same rows.
        counted: the features that have statistics.
    """

    dim: int
    vectors: Callable[[str], Lookup]
    weights: Callable[[str, str, int], Lookup]
    layouts: Mapping[str, Hashable]
    counted: Sequence[str] = ()


class Hashed(nn.Module):
    """An `EmbeddingBag` over the buckets that keys hash to."""

    def __init__(self, table: lt.Table, buckets: int, mode: str = "mean") -> None:
        super().__init__()
        self.bag, self.buckets = lt.nn.EmbeddingBag(table, mode=mode), buckets

    @property
    def table(self) -> lt.Table:
        return self.bag.table

    def forward(self, keys: KeyArray, offsets: KeyArray, weights: Any = None) -> Tensor:
        pooled: Tensor = self.bag(bucket_of(keys, self.buckets), offsets, weights)
        return pooled


def wanted(lookup: Lookup, keys: KeyArray) -> Wanted:
    """Lists the rows that `lookup` reads for some flat keys."""
    if isinstance(lookup, lt.Table):
        return [(lookup, keys)]
    if isinstance(lookup, Hashed):
        return [(lookup.table, bucket_of(keys, lookup.buckets))]
    assert isinstance(lookup, CompactEmbedding)
    return lookup._wanted(keys)


def bags(lookup: Lookup, mode: str) -> nn.Module:
    """Makes a module that pools the rows of `lookup` by `mode`. Several may share one lookup."""
    if isinstance(lookup, lt.Table):
        return lt.nn.EmbeddingBag(lookup, mode=mode)
    if isinstance(lookup, Hashed):
        return Hashed(lookup.table, lookup.buckets, mode)
    assert isinstance(lookup, CompactEmbedding)
    twin = copy.copy(lookup)
    twin.mode = mode
    return twin


@dataclass(frozen=True, kw_only=True)
class Read:
    """What `Lookups` does for one feature, so that a server can do it again.

    Attributes:
        input: the part of `Inputs` that it fills, at `position` along the features' axis.
        pooling: the mode of its bags. In a sequence, each id is a bag of its own with no weight.
        lookup: the table, or the compact module. Features that share one have the same object.
    """

    input: Part
    position: int
    feature: str
    dim: int
    pooling: str
    lookup: Lookup


class Lookups(nn.Module):
    """Looks up the `pooled` features, with all plain tables in one call, and the `sequences`.

    Args:
        make: gives a feature's lookup. Features that share a table get the same one.

    Attributes:
        tables: by feature, the tables behind its lookup. A shared one is listed once.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        make: Callable[[str], Lookup],
        dim: int,
        pooled: Sequence[str],
        sequences: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self._spec, self._keyed, self._dim = spec, spec.keyed, dim
        self._pooled, self._sequences = list(pooled), list(sequences)
        wanted = {*pooled, *sequences}
        lookups = {name: make(name) for name in self._keyed if name in wanted}
        self._lookups = lookups
        self._behind = {name: tables_behind(one) for name, one in lookups.items()}
        self.tables = self._listed_once()
        modes = {name: spec.features[name].mode for name in pooled}
        plain = {name: one for name in pooled if isinstance(one := lookups[name], lt.Table)}
        self._compact = [name for name in pooled if name not in plain]
        plain_modes = {name: modes[name] for name in plain}
        self.plain = lt.nn.EmbeddingBagCollection(plain, mode=plain_modes) if plain else None
        self.compact = nn.ModuleList(bags(lookups[name], modes[name]) for name in self._compact)
        self.sequences = nn.ModuleList(bags(lookups[name], "sum") for name in sequences)
        self._order = torch.tensor(list(map([*plain, *self._compact].index, pooled)))
        self._fields = tuple(map(self._keyed.index, plain)), tuple(plain_modes.values())
        self._field_tables = list(plain.values())
        self._keeping_text = [
            (self._keyed.index(name), table)
            for name, tables in self._behind.items()
            for table in tables
            if state_of(table).options.keep_strings and table.trainable
        ]

    def forward(self, batch: Batch, found: dict[Hashable, Any] | None = None) -> Tensor:
        """Pools a batch's features as (B, F, dim), in their given order.

        Args:
            found: if given, the result may be `Repeats`. It keeps their bags, for other lookups.
        """
        if self.training and batch.texts is not None:
            self._note_texts(batch)
        if found is not None and not self._compact and len(self._field_tables) >= _FEWEST_FIELDS:
            if self._fields not in found:
                found[self._fields] = distinct_bags(batch, *self._fields)
            bags = found[self._fields]
            return Repeats.of(bags, pool_distinct(self._field_tables, bags, self.training))
        parts = []
        if self.plain is not None:
            parts.append(self.plain(lt.Jagged.from_batch(self._keyed, batch)))
        for name, module in zip(self._compact, self.compact, strict=True):
            keys, offsets, weights = batch.bag(self._keyed.index(name))
            weighted = getattr(self._spec.features[name], "weighted", False)
            parts.append(module(keys, offsets[:-1], weights if weighted else None))
        if not parts:
            return torch.empty(len(batch), 0, self._dim)
        if len(parts) == 1:
            return torch.unflatten(parts[0], 1, (-1, self._dim))
        joined = torch.cat([part.to(parts[0].device) for part in parts], 1)
        order = self._order.to(joined.device)
        return torch.unflatten(joined, 1, (-1, self._dim)).index_select(1, order)

    def in_order(
        self, batch: Batch, lazy: bool = False
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Looks up the (B, L, dim) sequences, padded to the longest, and their (B,) lengths."""
        places = [self._keyed.index(name) for name in self._sequences]
        longest = max((int(np.diff(batch.bounds(i)).max(initial=1)) for i in places), default=1)
        sequences, lengths = [], []
        for place, module in zip(places, self.sequences, strict=True):
            keys, offsets, _ = batch.bag(place)
            lengths.append(torch.from_numpy(np.diff(offsets)))
            if lazy and len(keys):
                events = module(keys, np.arange(len(keys)))
                sequences.append(Padded.of(events, lengths[-1], longest))
            else:
                keys, offsets, *_ = batch.positions(place, longest)
                sequences.append(module(keys, offsets[:-1]).view(len(batch), longest, self._dim))
        return tuple(sequences), tuple(lengths)

    def wanted(self, batch: Batch) -> Wanted:
        """Yields the rows that it reads for a batch."""
        for position, name in enumerate(self._keyed):
            if name in self._lookups:
                bounds = batch.bounds(position)
                yield from wanted(self._lookups[name], batch.keys[bounds[0] : bounds[-1]])

    def reads(self, part: Part) -> list[Read]:
        """Describes each of its lookups. `part` is what its pooled features fill."""
        parts: dict[Part, list[str]] = {part: self._pooled, "sequences": self._sequences}
        return [
            Read(
                input=filled,
                position=position,
                feature=name,
                dim=self._dim,
                pooling="sum" if filled == "sequences" else self._spec.features[name].mode,
                lookup=self._lookups[name],
            )
            for filled, names in parts.items()
            for position, name in enumerate(names)
        ]

    def _listed_once(self) -> dict[str, list[lt.Table]]:
        """Lists each lookup's tables once, under the feature whose settings made them."""
        owners = self._spec.owners
        first: dict[lt.Table, str] = {}
        for name in sorted(self._behind, key=lambda name: owners[name] != name):
            first.setdefault(self._behind[name][0], name)
        return {name: tables for name, tables in self._behind.items() if first[tables[0]] == name}

    def _note_texts(self, batch: Batch) -> None:
        assert batch.texts is not None
        for position, table in self._keeping_text:
            start, end = batch.bounds(position)[[0, -1]]
            keys, first = np.unique(batch.keys[start:end], return_index=True)
            texts = batch.texts.take(start + first).to_pylist()
            state_of(table).readable.remember_texts(keys, texts)


def tables_behind(lookup: Lookup) -> list[lt.Table]:
    return [lookup] if isinstance(lookup, lt.Table) else list(lt.tables(lookup).values())
