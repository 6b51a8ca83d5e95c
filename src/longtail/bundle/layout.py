"""How a bundle's parts fit together, from raw columns to outputs. See docs/bundle-format.md."""

from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from longtail.bundle.rows import TableShape
from longtail.data.context.spec import ContextSpec
from longtail.data.features import FeatureSpec
from longtail.data.features.summaries import Summaries
from longtail.data.features.targets import Targets
from longtail.data.formats.options import Reading
from longtail.settings import Settings

Combine = Literal["concat", "add", "mul", "first"]
Pooling = Literal["sum", "mean", "sqrtn", "max"]
Precision = Literal["float32", "bfloat16", "int8"]
_Key = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class TensorSource(Settings):
    """A table, and which of its rows stands for a key: the key's own, unless `modulus` is set."""

    table: NonNegativeInt
    mixed: bool = False
    divisor: int = Field(default=1, ge=1, lt=2**64)
    modulus: int = Field(default=0, ge=0, lt=2**64)


class LookupSpec(Settings):
    """How the keys of one feature become vectors."""

    feature: str
    sources: tuple[TensorSource, ...] = Field(min_length=1)
    combine: Combine = "concat"
    pooling: Pooling = "sum"
    weighted: bool = True
    max_norm: PositiveFloat | None = None
    padding: _Key | None = None


class Vectors(Settings):
    """A tensor of lookups side by side: pooled, or with a `length`, at each place of a sequence.

    `shape` is that of a row, or of a position. All sequences of length "longest" are padded to the
    longest of them, which is at least 1.
    """

    kind: Literal["vectors"] = "vectors"
    lookups: tuple[LookupSpec, ...] = Field(min_length=1)
    shape: tuple[PositiveInt, ...] = Field(min_length=1)
    length: PositiveInt | Literal["longest"] | None = None

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(lookup.feature for lookup in self.lookups)


class Lengths(Settings):
    """A tensor of how many keys the feature has in each row."""

    kind: Literal["lengths"] = "lengths"
    feature: str

    @property
    def features(self) -> tuple[str, ...]:
        return (self.feature,)


class Keys(Settings):
    """A tensor of the feature's keys, in rows of this `shape` that are filled up with `padding`."""

    kind: Literal["keys"] = "keys"
    feature: str
    shape: tuple[PositiveInt, ...]
    padding: _Key = 0

    @property
    def features(self) -> tuple[str, ...]:
        return (self.feature,)


class Numbers(Settings):
    """A tensor of the features' numbers, side by side."""

    kind: Literal["numbers"] = "numbers"
    features: tuple[str, ...] = Field(min_length=1)
    shape: tuple[PositiveInt, ...]


class Integers(Settings):
    """A tensor of `feature`'s exact integers. The feature `digits` reads its column as ids."""

    kind: Literal["integers"] = "integers"
    feature: str
    digits: str
    shape: tuple[PositiveInt, ...]
    low: _Key
    high: _Key

    @property
    def features(self) -> tuple[str, ...]:
        return self.feature, self.digits


Tensor = Annotated[Vectors | Lengths | Keys | Numbers | Integers, Field(discriminator="kind")]


class NetworkSpec(Settings):
    """A file that is fed `tensors`, and the outputs of earlier networks named in `takes`."""

    kind: Literal["onnx", "polynomials"] = "onnx"
    tensors: dict[str, Tensor] = Field(default_factory=dict)
    takes: tuple[str, ...] = ()
    gives: tuple[str, ...] = Field(min_length=1)


class Output(Settings):
    """One `column` of a network's output, or else all of it, which is then `size` wide."""

    tensor: str
    column: NonNegativeInt | None = None
    size: PositiveInt | None = None
    default: bool = True


class Layout(Settings):
    """All that stays the same from a full version through its deltas.

    Attributes:
        ignored: Columns that a request may carry although nothing reads them.
        reading: How the run read its files.
        targets: How it read its labels.
        summaries: What each feature was like in training.
        context: What is looked up by a row's keys. Its records are in the last of the `tables`.
        dense: What the factors of large linear layers may be rounded to.
    """

    spec: FeatureSpec
    tables: tuple[TableShape, ...]
    networks: tuple[NetworkSpec, ...] = Field(min_length=1)
    outputs: dict[str, Output] = Field(min_length=1)
    ignored: tuple[str, ...] = ()
    reading: Reading = Reading()
    targets: Targets = Targets()
    summaries: Summaries = Field(default_factory=dict)
    context: ContextSpec = ContextSpec()
    dense: Precision = "float32"

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that the networks are fed."""
        return {name: one for network in self.networks for name, one in network.tensors.items()}

    def tensors_for(self, given: Collection[str]) -> dict[str, Tensor]:
        """Those that are fed to compute some of what the networks give."""
        wanted, tensors = set(given), dict[str, Tensor]()
        for network in reversed(self.networks):
            if wanted.intersection(network.gives):
                wanted.update(network.takes)
                tensors = network.tensors | tensors
        return tensors

    @property
    def record_tables(self) -> range:
        """The numbers of the tables of each join, then the histories, then the catalogue."""
        return range(len(self.tables) - self.context.tables, len(self.tables))

    @field_validator("reading", mode="before")
    @classmethod
    def _as_it_was_trained(cls, stored: object) -> object:
        """A bundle that omits `backslashes` was trained without them, and expects a header."""
        if not isinstance(stored, dict) or "backslashes" in stored:
            return stored
        return {**stored, "backslashes": False, "header": stored.get("header") or True}

    def dim_of(self, lookup: LookupSpec) -> int:
        dims = [self.tables[source.table].dim for source in lookup.sources]
        return sum(dims) if lookup.combine == "concat" else dims[0]
