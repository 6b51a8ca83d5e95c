"""The `compact` setting of a feature: the ways to take less memory than a row for each id."""

from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

import longtail as lt
from longtail.models.lookups import Hashed, Lookup, TableFactory
from longtail.settings import Settings
from longtail.table.keys import bucket_of, quotient_and_remainder

_Count = Annotated[int, Field(ge=1, lt=2**63)]
_Counts = Annotated[
    tuple[_Count, ...], BeforeValidator(lambda given: [given] if type(given) is int else given)
]


class _Layout(Settings):
    shares_all_rows: ClassVar[bool] = False

    def vectors(self, factory: TableFactory) -> Lookup:
        """Builds the lookup of a feature's vectors."""
        raise NotImplementedError

    def of_weights(self) -> "_Layout":
        """Returns the layout for first-order weights, which must not undo the saving."""
        return self

    def conflict(self, dim: int) -> str | None:
        """Says why the layout cannot make vectors of this width, or returns None if it can."""
        return None

    def shared_row(self, table: str, key: int) -> int | None:
        """The row that `key` shares with other ids in the table of that name, if it shares one."""
        return None


class PlainOptions(_Layout):
    """The plain layout, with a row for each id."""

    kind: Literal["none"] = "none"

    def vectors(self, factory: TableFactory) -> Lookup:
        return factory.table()


class HashedOptions(_Layout):
    """The hashing trick: all ids share `buckets` rows."""

    shares_all_rows = True

    kind: Literal["hashed"] = "hashed"
    buckets: _Count

    def vectors(self, factory: TableFactory) -> Lookup:
        return Hashed(factory.table("hashed"), self.buckets)

    def shared_row(self, table: str, key: int) -> int:
        return _bucket(key, self.buckets)


class AdaptiveOptions(_Layout):
    """A layout in which ids share `buckets` rows until they are admitted to their own."""

    kind: Literal["adaptive"] = "adaptive"
    buckets: _Count

    def vectors(self, factory: TableFactory) -> Lookup:
        module = lt.nn.AdaptiveEmbedding(factory.table(), self.buckets)
        module.shared.trainable = factory.trainable
        return module

    def shared_row(self, table: str, key: int) -> int | None:
        return _bucket(key, self.buckets) if table.endswith(".shared") else None


class MultiHashOptions(_Layout):
    """A layout that combines a row of a quotient table with one of a remainder table."""

    shares_all_rows = True

    kind: Literal["multi_hash"] = "multi_hash"
    buckets: _Counts = Field(min_length=1, max_length=2)
    combine: Literal["add", "mul", "concat"] = "add"

    def vectors(self, factory: TableFactory) -> Lookup:
        first = second = factory.dim
        if self.combine == "concat":
            first, second = factory.dim // 2, factory.dim - factory.dim // 2
        # A product of two small rows would start with no gradient to speak of.
        near_one = self.combine == "mul" and factory.trainable
        start: dict[str, Any] = {"init": lt.init.Uniform(0.9, 1.1)} if near_one else {}
        tables = factory.table("quotient", first, **start), factory.table("remainder", second)
        return lt.nn.MultiHashEmbedding(*tables, (self.buckets[0], self.buckets[-1]), self.combine)

    def of_weights(self) -> _Layout:
        return self.model_copy(update={"combine": "add"})

    def conflict(self, dim: int) -> str | None:
        halves = self.combine == "concat"
        return "combine='concat' needs a tables.dim of 2 or more" if halves and dim < 2 else None

    def shared_row(self, table: str, key: int) -> int:
        buckets = self.buckets[0], self.buckets[-1]
        quotient, remainder = quotient_and_remainder(np.array([key], np.int64), buckets)
        return int((quotient if table.endswith(".quotient") else remainder)[0])


class DynamicDimOptions(_Layout):
    """A layout in blocks of `widths`. An id gains each further block at a count of `threshold`."""

    kind: Literal["dynamic_dim"] = "dynamic_dim"
    threshold: _Counts = Field(min_length=1)
    widths: tuple[PositiveInt, ...] | None = Field(default=None, min_length=2)

    @model_validator(mode="after")
    def _one_threshold_a_block(self) -> Self:
        further, given = len(self.widths) - 1 if self.widths else 1, list(self.threshold)
        if len(given) not in (1, further) or given != sorted(given):
            raise ValueError(
                f"threshold must be one count, or a rising count for each of the {further} "
                f"blocks after the first, not {given}"
            )
        return self

    def vectors(self, factory: TableFactory) -> Lookup:
        first, *further = self._widths(factory.dim)
        blocks = [factory.table("block0", first)] + [
            factory.table(f"block{number}", width, admit=None, keep_strings=False)
            for number, width in enumerate(further, 1)
        ]
        threshold = self.threshold if len(self.threshold) > 1 else self.threshold[0]
        return lt.nn.DynamicDimEmbedding(blocks, threshold)

    def of_weights(self) -> _Layout:
        return PlainOptions()

    def conflict(self, dim: int) -> str | None:
        widths = self._widths(dim)
        if min(widths) < 1:
            return "dynamic_dim needs a tables.dim of 2 or more"
        if sum(widths) != dim:
            return f"the widths {list(widths)} must add up to tables.dim, which is {dim}"
        return None

    def _widths(self, dim: int) -> tuple[int, ...]:
        return self.widths or (max(dim // 4, 1), dim - max(dim // 4, 1))


CompactOptions = Annotated[
    PlainOptions | HashedOptions | AdaptiveOptions | MultiHashOptions | DynamicDimOptions,
    Field(discriminator="kind"),
]


def _bucket(key: int, buckets: int) -> int:
    return int(bucket_of(np.array([key], np.int64), buckets)[0])
