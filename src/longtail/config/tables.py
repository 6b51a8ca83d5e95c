"""The `[tables]` section of a run config: how each feature's tables are made."""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

import longtail as lt
from longtail.config.compact import CompactOptions, PlainOptions
from longtail.data.features import FeatureSpec
from longtail.models.lookups import Lookup, TableFactory, TableMaker, table_name
from longtail.settings import ONLY_WHAT_WAS_SET, Kept, Location, Settings, default_tag, overridden
from longtail.urls import redacted


class _Filter(Settings):
    """The arguments of one filter of `lt.admit`, which checks them."""

    def build(self) -> Any:
        raise NotImplementedError

    @model_validator(mode="after")
    def _checked(self) -> Self:
        self.build()
        return self


class CounterOptions(_Filter):
    """A filter with exact counts. A `min_count` of 1 admits every id, and builds no filter."""

    kind: Literal["counter"] = "counter"
    min_count: PositiveInt = 1
    max_pending: PositiveInt | None = None

    def build(self) -> lt.admit.Counter | None:
        if self.min_count > 1:
            return lt.admit.Counter(self.min_count, self.max_pending)
        if self.max_pending:
            raise ValueError("max_pending has no effect without a min_count of 2 or more")
        return None


class BloomOptions(_Filter):
    """A filter with estimated counts, in a fixed amount of memory."""

    kind: Literal["bloom"] = "bloom"
    min_count: int = Field(ge=2)
    capacity: PositiveInt
    error_rate: float = Field(default=0.01, gt=0, lt=1)

    def build(self) -> lt.admit.Bloom:
        return lt.admit.Bloom(self.min_count, self.capacity, self.error_rate)


AdmitOptions = Annotated[
    CounterOptions | BloomOptions, Field(discriminator="kind"), default_tag(kind="counter")
]


class EvictOptions(Settings):
    """A table's eviction policies. Any of them may be set together."""

    idle: lt.evict.Idle | None = None
    small_norm: lt.evict.SmallNorm | None = None
    capacity: lt.evict.Capacity | None = None

    @model_validator(mode="after")
    def _keeps_something(self) -> Self:
        if self.idle and not self.idle.steps:
            raise ValueError("idle.steps cannot be 0; to keep idle rows, leave `idle` out")
        return self

    def build(self) -> list[Any]:
        """Lists the policies that are set."""
        return [policy for _, policy in self if policy]


class _Shared(Settings):
    """The table settings that can be given for all features, or for one."""

    init_std: PositiveFloat = 0.01
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    keep_strings: bool = False
    trainable: bool = True
    admit: AdmitOptions = CounterOptions()
    evict: EvictOptions = EvictOptions()
    compact: CompactOptions = PlainOptions()


class FeatureTable(_Shared):
    """One feature's settings. `vectors` is a Parquet file of rows to start from."""

    vectors: Location | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_dim(cls, given: object) -> object:
        if isinstance(given, dict) and "dim" in given:
            raise ValueError("the models need one width for all features; set tables.dim")
        return given

    @property
    def starts_near_zero(self) -> bool:
        """Whether its rows start near 0, so that an L2 penalty draws them back to their start."""
        multiplies = self.compact.kind == "multi_hash" and self.compact.combine == "mul"
        return not (self.vectors or multiplies)

    @property
    def keeps_common_ids(self) -> bool:
        """Whether each id that training meets twice is sure to have a row."""
        return self.trainable and self.admit.min_count <= 2 and not self.evict.build()

    def has_vectors_of(self, other: "FeatureTable") -> bool:
        """Whether both name the same file, however each is signed."""
        return redacted(self.vectors or "") == redacted(other.vectors or "")

    def conflicts(self, dim: int) -> Iterator[str]:
        """Yields each reason why these settings cannot work together."""
        kind = f"compact.kind={self.compact.kind!r}"
        if reason := self.compact.conflict(dim):
            yield f"compact does not fit: {reason}"
        if self.compact.kind == "adaptive" and self.admit.min_count == 1:
            yield f"{kind} needs the count from which an id gets its own row; set admit.min_count"
        if self.keep_strings and self.compact.shares_all_rows:
            yield f"{kind} has no row for any one id to keep its text in; set keep_strings=false"
        if self.vectors and self.compact.kind not in ("none", "adaptive"):
            yield f"{kind} cannot hold a whole vector for each id; remove `vectors` or `compact`"


class TableOptions(_Shared):
    """The settings of all features. A key in a section of `features` replaces the one here.

    Attributes:
        statistics: the ids whose counts and label rates are inputs too. None until it is chosen.
    """

    dim: int = Field(default=16, ge=1, le=4096)
    statistics: Kept[tuple[str, ...] | None] = None
    features: Annotated[dict[str, FeatureTable], ONLY_WHAT_WAS_SET] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _workable(self) -> Self:
        sections = {f"tables.features.{name}": self.of(name) for name in self.features}
        for section, settings in ({"tables": self._defaults()} | sections).items():
            if reason := next(settings.conflicts(self.dim), None):
                raise ValueError(f"{section}: {reason}")
        return self

    def of(self, feature: str) -> FeatureTable:
        """Returns all the settings of one feature, with the defaults filled in."""
        own = self.features.get(feature)
        return overridden(self._defaults(), own) if own else self._defaults()

    def maker(self, spec: FeatureSpec, seed: int) -> TableMaker:
        """Builds the `TableMaker` for a model with these features."""
        owners, names = spec.owners, spec.tables
        owned = functools.cache(lambda owner: self._vectors(owner, names[owner], seed))
        return TableMaker(
            self.dim,
            lambda name: owned(owners[name]),
            lambda name, part, dim: self._weights(name, part, self.of(owners[name]), seed, dim),
            {name: self.of(owner).compact for name, owner in owners.items()},
            self.statistics or (),
        )

    def _vectors(self, feature: str, table: str, seed: int) -> Lookup:
        """Builds the lookup of a feature's vectors, whose tables are named after `table`."""
        own = self.of(feature)
        # A frozen table never gains a row, so an id without one must read in training as it will
        # afterwards.
        init = lt.init.Normal(std=own.init_std) if own.trainable else lt.init.Constant(0.0)
        options = {"init": init, "dtype": own.dtype, "keep_strings": own.keep_strings}
        factory = TableFactory(
            name=table_name(table),
            dim=self.dim,
            run_seed=seed,
            trainable=own.trainable,
            options=options | _policies(own),
        )
        return own.compact.vectors(factory)

    def _weights(self, feature: str, part: str, own: FeatureTable, seed: int, dim: int) -> Lookup:
        """Builds the lookup of a feature's first-order weights, or of its statistics."""
        factory = TableFactory(
            name=f"{table_name(feature)}.{part}",
            dim=dim,
            run_seed=seed,
            trainable=True,
            options={"init": lt.init.Constant(0.0)} | _policies(own),
        )
        return own.compact.of_weights().vectors(factory)

    def _defaults(self) -> FeatureTable:
        return FeatureTable(**{name: getattr(self, name) for name in _Shared.model_fields})


def _policies(settings: FeatureTable) -> dict[str, object]:
    return {"admit": settings.admit.build(), "evict": settings.evict.build()}
