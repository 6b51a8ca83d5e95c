"""The kinds of feature: what each reads, and what it gives the model."""

# Pickled models name this module, so its classes must not move.

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    StrictInt,
    field_validator,
    model_validator,
)

from longtail import _core
from longtail._core import features as core
from longtail.settings import Settings
from longtail.table.keys import keys

Position: TypeAlias = Callable[[str], int]
"""Gives a raw column the number by which the core knows it."""
MAX_LIST = _core.features.MAX_LIST
Mode = Literal["sum", "mean", "sqrtn", "max"]
TimePart = Literal["hour", "weekday", "day", "month", "hour_of_week"]
_Text = Annotated[str, Field(min_length=1)]
_Length = Annotated[int, Field(ge=1, le=MAX_LIST)]

MISSING_BUCKET = -1
BOOLEANS = ("true", "True", "TRUE", "false", "False", "FALSE")
NO_LIMITS = (-math.inf, math.inf)
GAP = int(keys(["<gap>"])[0])


class _Kind(Settings):
    """The base of all kinds. A feature gives a bag of keys if `keyed`, and `width` numbers."""

    @property
    def keyed(self) -> bool:
        return True

    @property
    def width(self) -> int:
        return 0

    @property
    def mode(self) -> Mode:
        """How the rows of its bag become one vector."""
        return "mean"

    @property
    def fitted(self) -> bool:
        """Whether it has everything that can be learned from a sample."""
        return True

    @property
    def key_meaning(self) -> Hashable:
        """A value that is equal for two features whose keys stand for the same things."""
        return "ids"


class Id(_Kind):
    """One id a row. A missing id reads as zeros, or else as the id `default`.

    In every kind, `column` defaults to the feature's name, and so does `table`. With
    `fold_booleans`, `True` and `TRUE` are the id `true`, and likewise `false`. The key `usual`
    reads as a missing id does.
    """

    kind: Literal["id"] = "id"
    column: str | None = None
    table: _Text | None = None
    default: int | _Text | None = None
    fold_booleans: bool = False
    usual: StrictInt | Literal[False] = False

    def compile(self, column: int, position: Position) -> core.Feature:
        usual = None if self.usual is False else self.usual
        return core.id(column, _key(self.default), self.fold_booleans, usual)


class IdList(_Kind):
    """Any number of ids a row: a list, or text split at `separator`. Missing ids drop out.

    `max_length` keeps the last ids. Weights are a parallel list in the column `weights`, or follow
    each id after `weight_separator`; a missing weight is 1. An empty list reads as zeros, or else
    as the id `default`.

    Attributes:
        other_separators: for a cell that lacks `separator`.
        padding: the filler that is no id.
        aligned: lists with the same name here run side by side. Where one has no id and another
            has, it gets the id `<gap>`, so that places hold.
    """

    kind: Literal["id_list"] = "id_list"
    column: str | None = None
    table: _Text | None = None
    separator: _Text = "|"
    pooling: Mode | Literal["sequence"] = "mean"
    max_length: _Length | None = None
    weights: str | None = None
    weight_separator: _Text | None = None
    default: int | _Text | None = None
    other_separators: tuple[_Text, ...] = ()
    padding: StrictInt | _Text | Literal[False] = False
    aligned: _Text | Literal[False] = False
    fold_booleans: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.weights is not None and self.weight_separator:
            raise ValueError("weights and weight_separator both give weights; set only one")
        if self.weight_separator == self.separator:
            raise ValueError("weight_separator must differ from separator")
        if self.weighted and self.pooling == "max":
            raise ValueError("pooling 'max' takes no weights; drop them or pool another way")
        return self

    @property
    def weighted(self) -> bool:
        return self.weights is not None or self.weight_separator is not None

    @property
    def mode(self) -> Mode:
        return "mean" if self.pooling == "sequence" else self.pooling

    @property
    def fitted(self) -> bool:
        return self.pooling != "sequence" or self.max_length is not None

    def compile(self, column: int, position: Position) -> core.Feature:
        return core.id_list(
            column,
            self.separator,
            self.other_separators,
            self.max_length or 0,
            None if self.weights is None else position(self.weights),
            self.weight_separator or "",
            _key(self.default),
            None if self.padding is False else _key(self.padding),
            self.fold_booleans,
        )


class Number(_Kind):
    """A quantity x, which by default goes in twice.

    Normalised, it is `(sign(u) * log1p(|u|) - mean) / std`, where u is x, held within `limits`,
    over `unit`; or 0 when missing. Bucketized, its key is the count of boundaries at or below x,
    or -1 when missing.

    Attributes:
        float64: x is not rounded to float32.
        codes: each value has a key of its own too, as a category's code needs.
        separator: the cell is a list, and x is its mean.
        usual: a bucket that gives no key, so that it reads as one that was never seen does.
    """

    kind: Literal["number"] = "number"
    column: str | None = None
    table: _Text | None = None
    normalize: bool = True
    bucketize: bool = True
    buckets: int = Field(default=256, ge=2, le=65_536)
    unit: PositiveFloat = 1.0
    mean: float | None = None
    std: PositiveFloat | None = None
    limits: tuple[float, float] | None = None
    float64: bool = False
    codes: bool = False
    usual: StrictInt | Literal[False] = False
    separator: _Text | None = None
    boundaries: tuple[float, ...] | None = None

    @field_validator("boundaries")
    @classmethod
    def _ascending(cls, boundaries: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if any(low >= high for low, high in itertools.pairwise(boundaries or ())):
            raise ValueError("boundaries must be in increasing order")
        return boundaries

    @model_validator(mode="after")
    def _goes_in(self) -> Self:
        if not self.normalize and not self.bucketize:
            raise ValueError("normalize and bucketize are both off; ignore the column instead")
        if self.limits and self.limits[0] > self.limits[1]:
            raise ValueError("limits must be the lowest value and then the highest")
        return self

    @property
    def keyed(self) -> bool:
        return self.bucketize

    @property
    def width(self) -> int:
        return int(self.normalize)

    @property
    def fitted(self) -> bool:
        unscaled = self.normalize and None in (self.mean, self.std)
        return not unscaled and not (self.bucketize and self.boundaries is None)

    @property
    def key_meaning(self) -> Hashable:
        return self.boundaries

    def compile(self, column: int, position: Position) -> core.Feature:
        return core.number(
            column,
            self.boundaries if self.bucketize else None,
            (self.unit, self.mean or 0.0, self.std or 1.0) if self.normalize else None,
            self.limits or NO_LIMITS,
            self.float64,
            self.codes,
            self.separator or "",
            None if self.usual is False else self.usual,
        )


class Timestamp(_Kind):
    """A moment, as a bag with one key for each of its `parts` in UTC. A missing one reads as zeros.

    `format` is for text that is not ISO 8601, in the codes of `strptime`; or it is "excel", for a
    spreadsheet's count of days.
    """

    kind: Literal["timestamp"] = "timestamp"
    column: str | None = None
    table: _Text | None = None
    parts: tuple[TimePart, ...] = Field(default=("hour", "weekday"), min_length=1)
    format: _Text | None = None

    @property
    def key_meaning(self) -> Hashable:
        return "times"

    def compile(self, column: int, position: Position) -> core.Feature:
        parts = [core.TimePart[part] for part in self.parts]
        return core.timestamp(column, parts, self.format or "")


class Cross(_Kind):
    """A key for each combination of the keys of `columns`; none if one of them is missing.

    A name that is a feature gives that feature's keys, and any other is a raw column of ids.
    """

    kind: Literal["cross"] = "cross"
    columns: tuple[str, ...] = Field(min_length=2)
    table: _Text | None = None

    @property
    def key_meaning(self) -> Hashable:
        return ("cross", self.columns)


class Vector(_Kind):
    """`size` numbers a row, each standardised by its mean and deviation in `scales`.

    Missing ones are 0, and so is one whose deviation is 0. None goes beyond six deviations. With
    no `scales`, they go in as they are.
    """

    kind: Literal["vector"] = "vector"
    column: str | None = None
    size: _Length | None = None
    separator: _Text = "|"
    scales: tuple[tuple[float, NonNegativeFloat], ...] = ()

    @model_validator(mode="after")
    def _a_scale_each(self) -> Self:
        if self.scales and len(self.scales) != self.size:
            raise ValueError("scales needs a [mean, deviation] for each of the `size` numbers")
        return self

    @property
    def keyed(self) -> bool:
        return False

    @property
    def width(self) -> int:
        return self.size or 0

    @property
    def fitted(self) -> bool:
        return self.size is not None

    def compile(self, column: int, position: Position) -> core.Feature:
        return core.vector(column, self.width, self.separator, self.scales)


Feature = Annotated[Id | IdList | Number | Timestamp | Cross | Vector, Field(discriminator="kind")]


def _key(value: int | str | None) -> int | None:
    return None if value is None else int(keys([value])[0])
