"""The feature spec: the one path from a raw value to a key, stored with the model."""

# Pickled models name `FeatureSpec` and `_Plans` here, so neither may move.

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from longtail._core import features as core
from longtail.data.batch import Batch
from longtail.data.chunk import BadRows, Chunk, DecimalMark
from longtail.data.features.encoder import WRONG_TYPE, BadCell, Encoder, Rows, as_texts, sort_out
from longtail.data.features.targets import Targets
from longtail.data.kinds import (
    GAP,
    MISSING_BUCKET,
    Cross,
    Feature,
    Id,
    IdList,
    Number,
    Position,
    Timestamp,
    Vector,
)
from longtail.errors import InvalidValueError
from longtail.settings import Settings
from longtail.wording import suggest

__all__ = [
    "MISSING_BUCKET",
    "Cross",
    "Feature",
    "FeatureSpec",
    "Id",
    "IdList",
    "Labels",
    "Number",
    "Targets",
    "Timestamp",
    "Vector",
]

Labels = Targets | Sequence[str]
"""A list of names stands for binary labels."""

_MOST_PLANS = 256
_ALL_GOOD = BadRows()


def as_targets(labels: Labels) -> Targets:
    return labels if isinstance(labels, Targets) else Targets(labels=tuple(labels))


class Checked(NamedTuple):
    """Encoded rows: the good ones, their positions in the input (None if all), and the bad ones."""

    batch: Batch
    kept: NDArray[np.int64] | None
    bad: BadRows


class _Plan(NamedTuple):
    features: dict[str, Feature]
    names: list[str]
    encoder: Encoder
    targets: Targets
    target_encoder: Encoder | None


class _Plans(dict[object, _Plan]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Plans, ()  # A copy or a pickle of a spec compiles its own.


class FeatureSpec(Settings):
    """Features by name, in the order in which the model sees them."""

    features: dict[str, Feature] = Field(min_length=1)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for name, feature in self.features.items():
            if not feature.fitted:
                lacking = {"number": "mean, std or boundaries", "vector": "size"}
                what = lacking.get(feature.kind, "max_length")
                raise ValueError(f"the {feature.kind} {name!r} lacks its {what}")
            for part in feature.columns if isinstance(feature, Cross) else ():
                other = self.features.get(part, Id())
                if isinstance(other, Cross) or not other.keyed:
                    raise ValueError(
                        f"the cross {name!r} names {part!r}, which is a cross or has no keys; "
                        "cross ids, lists, timestamps and bucketized numbers"
                    )
        return self

    @property
    def columns(self) -> list[str]:
        """The raw columns that `encode` reads."""
        return list(self._plan((), (), None).encoder.columns)

    def columns_of(self, name: str) -> list[str]:
        """The raw columns that one feature reads."""
        return list(Encoder(lambda position: [self._compile(name, position)]).columns)

    @property
    def keyed(self) -> list[str]:
        """The features that have a bag of keys, in the order of `Batch.offsets`."""
        return [name for name, feature in self.features.items() if feature.keyed]

    @property
    def numbers(self) -> list[str]:
        """The features that fill columns of `Batch.numbers`."""
        return [name for name, feature in self.features.items() if feature.width]

    @property
    def number_slices(self) -> dict[str, slice]:
        """Which columns of `Batch.numbers` each of `numbers` fills."""
        ends = itertools.accumulate((self.features[n].width for n in self.numbers), initial=0)
        return dict(
            zip(self.numbers, itertools.starmap(slice, itertools.pairwise(ends)), strict=True)
        )

    @property
    def width(self) -> int:
        """How many columns `Batch.numbers` has."""
        return sum(feature.width for feature in self.features.values())

    @property
    def tables(self) -> dict[str, str]:
        """For each keyed feature, the name of the table that it reads."""
        return {name: getattr(self.features[name], "table", None) or name for name in self.keyed}

    @property
    def owners(self) -> dict[str, str]:
        """The owner of each feature's table, whose settings it has: its namesake or first user."""
        users = self.tables
        first = {table: name for name, table in reversed(users.items())}
        return {name: t if users.get(t) == t else first[t] for name, t in users.items()}

    @property
    def sequences(self) -> dict[str, int]:
        """The lists that are kept in order, each with its greatest length."""
        lists = ((n, f) for n, f in self.features.items() if isinstance(f, IdList))
        return {name: f.max_length or 0 for name, f in lists if f.pooling == "sequence"}

    @property
    def weighted(self) -> bool:
        """Whether batches carry a weight for each key."""
        return any(isinstance(f, IdList) and f.weighted for f in self.features.values())

    def target_of(self, name: str) -> str | None:
        """Finds the id feature that shares a list's table, which the list is a history of."""
        tables = self.tables
        ids = (other for other, feature in self.features.items() if isinstance(feature, Id))
        return next((each for each in ids if each != name and tables[each] == tables[name]), None)

    def hashes_of(self, name: str, batch: Batch) -> NDArray[np.uint64]:
        """Hashes each row of a batch by one feature's keys and numbers."""
        bags = [self.keyed.index(name)] if self.features[name].keyed else []
        return batch.hashes(bags, batch.numbers[:, self.number_slices.get(name, slice(0))])

    def encode(
        self,
        rows: Rows,
        labels: Labels = (),
        texts: Collection[str] = (),
        only: Collection[str] | None = None,
        decimal: DecimalMark | None = None,
    ) -> Batch:
        """Turn raw rows into a batch, or raise with the place and value of the first bad cell.

        Args:
            rows: a column of length 1 is shared by all rows.
            texts: the features whose ids' text the batch should carry.
            only: the features to encode, if not all. They keep the spec's order.
            decimal: the mark of numbers written as text, in rows that are not a chunk.
        """
        batch, _, bad = self.encode_good(rows, labels, texts, only, decimal)
        bad.refuse()
        return batch

    def encode_good(
        self,
        rows: Rows,
        labels: Labels = (),
        texts: Collection[str] = (),
        only: Collection[str] | None = None,
        decimal: DecimalMark | None = None,
    ) -> Checked:
        """Encode the good rows as `encode` does, and report those that have a bad cell."""
        plan = self._plan(labels, texts, only)
        keys, offsets, numbers, weights, text, faults = plan.encoder(rows, decimal)
        if type(rows) is Chunk and rows.lists:
            faults += _lists_as_ids(rows, plan)
        found = [(plan.encoder, faults)]
        if plan.target_encoder:
            encoded = plan.target_encoder(rows, decimal)
            fields = plan.targets.fields(encoded, len(numbers))
            found.insert(0, (plan.target_encoder, encoded[-1]))
        else:
            fields = {"labels": np.empty((len(numbers), 0), np.float32)}
        text = text and as_texts(*text)
        batch = Batch(keys, offsets, numbers, texts=text, weights=weights, **fields)
        if not faults and not found[0][1]:
            return Checked(batch, None, rows.malformed if type(rows) is Chunk else _ALL_GOOD)
        kept, bad = sort_out(rows, len(batch), found)
        return Checked(batch.take(kept), kept, bad)

    @functools.cached_property
    def _plans(self) -> _Plans:
        return _Plans()

    def _plan(self, labels: Labels, texts: Collection[str], only: Collection[str] | None) -> _Plan:
        named = labels if type(labels) is Targets else tuple(labels)
        key = named, tuple(texts), None if only is None else tuple(only)
        plan = self._plans.get(key)
        if plan is None or plan.features is not self.features:  # `model_copy` shares the plans.
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._new_plan(as_targets(labels), texts, only)
        return plan

    def _new_plan(
        self, targets: Targets, texts: Collection[str], only: Collection[str] | None
    ) -> _Plan:
        for name in only or ():
            if name not in self.features:
                hint = suggest(name, self.features)
                raise InvalidValueError(f"there is no feature {name!r}; {hint}")
        names = [name for name in self.features if only is None or name in only]
        encoder = Encoder(
            lambda position: [self._compile(name, position) for name in names],
            [name in texts for name in names] if texts else (),
        )
        target_encoder = Encoder(targets.compile) if targets.columns else None
        return _Plan(self.features, names, encoder, targets, target_encoder)

    def _compile(self, name: str, position: Position, *, crossed: bool = False) -> core.Feature:
        feature = self.features.get(name, Id())
        if isinstance(feature, Cross):
            return core.cross(
                [self._compile(part, position, crossed=True) for part in feature.columns]
            )
        if crossed and isinstance(feature, Id | Number):
            feature = feature.model_copy(update={"usual": False})
        own = feature.compile(position(column_of(name, feature)), position)
        if not isinstance(feature, IdList) or not feature.aligned:
            return own
        others = [
            other.compile(position(column_of(each, other)), position)
            for each, other in self.features.items()
            if each != name and isinstance(other, IdList) and other.aligned == feature.aligned
        ]
        return core.aligned([own, *others], GAP)


def column_of(name: str, feature: Id | IdList | Number | Timestamp | Vector) -> str:
    """The column that holds a feature's values."""
    return name if feature.column is None else feature.column


def _lists_as_ids(chunk: Chunk, plan: _Plan) -> Iterator[BadCell]:
    """Yields a bad cell for each JSON array in a column of ids, whose text the core would hash."""
    for name in plan.names:
        if isinstance(feature := plan.features[name], Id):
            column = column_of(name, feature)
            for row in chunk.lists.get(column, ()):
                yield BadCell(int(row), plan.encoder.columns.index(column), WRONG_TYPE, -1)
