"""The `admit` and `evict` settings of a feature's table: which ids get a row, and which lose it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

import longtail as lt
from longtail.data.settings import Settings
from longtail.models.sections import default_tag


class _Policy(Settings):
    def build(self) -> Any:
        """The library's object for these settings."""
        raise NotImplementedError

    @model_validator(mode="after")
    def _within_the_limits_of_the_library(self) -> Self:
        self.build()
        return self


class CounterOptions(_Policy):
    """Exact counts. A `min_count` of 1 admits every id, and needs no filter."""

    kind: Literal["counter"] = "counter"
    min_count: PositiveInt = 1
    max_pending: PositiveInt | None = None

    def build(self) -> lt.admit.Counter | None:
        if self.min_count > 1:
            return lt.admit.Counter(self.min_count, self.max_pending)
        if self.max_pending:
            raise ValueError("max_pending has no effect without a min_count of 2 or more")
        return None


class BloomOptions(_Policy):
    """Estimated counts, in a fixed amount of memory."""

    kind: Literal["bloom"] = "bloom"
    min_count: int = Field(ge=2)
    capacity: PositiveInt
    error_rate: float = Field(default=0.01, gt=0, lt=1)

    def build(self) -> lt.admit.Bloom:
        return lt.admit.Bloom(self.min_count, self.capacity, self.error_rate)


AdmitOptions = Annotated[
    CounterOptions | BloomOptions, Field(discriminator="kind"), default_tag(kind="counter")
]


class IdleOptions(_Policy):
    """Rows that have not been updated for more than `steps`."""

    steps: PositiveInt
    every: PositiveInt = 1

    def build(self) -> lt.evict.Idle:
        return lt.evict.Idle(self.steps, every=self.every)


class SmallNormOptions(_Policy):
    """Rows whose L2 norm is below `threshold`."""

    threshold: PositiveFloat
    every: PositiveInt = 1000

    def build(self) -> lt.evict.SmallNorm:
        return lt.evict.SmallNorm(self.threshold, every=self.every)


class CapacityOptions(_Policy):
    """The least recent or least frequent rows beyond `rows`."""

    rows: PositiveInt
    by: Literal["recency", "frequency"] = "recency"
    every: PositiveInt = 1

    def build(self) -> lt.evict.Capacity:
        return lt.evict.Capacity(self.rows, by=self.by, every=self.every)


class EvictOptions(Settings):
    """Any of the policies, together."""

    idle: IdleOptions | None = None
    small_norm: SmallNormOptions | None = None
    capacity: CapacityOptions | None = None

    def build(self) -> list[Any]:
        """The library's objects for the policies that are set."""
        return [policy.build() for policy in (self.idle, self.small_norm, self.capacity) if policy]
