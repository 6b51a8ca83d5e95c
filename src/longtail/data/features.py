"""The feature spec: the one path from a raw value to a key, stored with the model."""

import itertools
from collections.abc import Collection, Sequence
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, field_validator

from longtail.data.batch import Batch, offsets_of
from longtail.data.cells import Bags, to_id_lists, to_ids, to_labels, to_numbers
from longtail.data.chunk import Chunk
from longtail.data.settings import Settings

MISSING_BUCKET = -1
_BUCKETS = 256


class Id(Settings):
    """One id a row. A missing id reads as zeros."""

    kind: Literal["id"] = "id"

    def encode(self, cells: pa.Array) -> tuple[Bags, None]:
        """The keys, and no number."""
        return to_ids(cells), None


class IdList(Settings):
    """Any number of ids a row: an Arrow list, or text split at `separator`."""

    kind: Literal["id_list"] = "id_list"
    separator: str = Field(default="|", min_length=1)

    def encode(self, cells: pa.Array) -> tuple[Bags, None]:
        """The keys, and no number."""
        return to_id_lists(cells, self.separator), None


class Number(Settings):
    """A quantity x, which goes in twice.

    As a number it is `(sign(x) * log1p(|x|) - mean) / std`, or 0 when missing. As an id it is the
    count of boundaries at or below x, or -1 when missing. `fit` learns what is left as None.
    """

    kind: Literal["number"] = "number"
    mean: float | None = None
    std: PositiveFloat | None = None
    boundaries: tuple[float, ...] | None = None

    @field_validator("boundaries")
    @classmethod
    def _ascending(cls, boundaries: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if any(low >= high for low, high in itertools.pairwise(boundaries or ())):
            raise ValueError("boundaries must be in increasing order")
        return boundaries

    @property
    def fitted(self) -> bool:
        """Whether it is ready to encode."""
        return None not in (self.mean, self.std, self.boundaries)

    def fit(self, sample: NDArray[np.float32]) -> Self:
        """Fill in the settings that were not given, from a sample that has NaN for missing."""
        present = sample[~np.isnan(sample)]
        logs = _signed_log(present).astype(np.float64) if len(present) else np.zeros(1)
        learned = {
            "mean": float(logs.mean()),
            "std": float(logs.std()) if logs.std() > 1e-6 else 1.0,
            "boundaries": tuple(float(str(edge)) for edge in _boundaries(present)),
        }
        return self.model_copy(update=learned | self.model_dump(exclude_none=True))

    def encode(self, cells: pa.Array) -> tuple[Bags, NDArray[np.float32]]:
        """The bucket of each row as its key, and the standardised number."""
        assert self.mean is not None
        assert self.std is not None
        values = to_numbers(cells)
        missing = np.isnan(values)
        buckets = np.searchsorted(np.array(self.boundaries, np.float32), values, side="right")
        scaled = (_signed_log(values) - self.mean) / self.std
        buckets[missing], scaled[missing] = MISSING_BUCKET, 0
        return Bags(buckets, np.ones(len(values), np.int64)), scaled


Feature = Annotated[Id | IdList | Number, Field(discriminator="kind")]


class FeatureSpec(Settings):
    """Features by column name, in the order in which the model sees them."""

    features: dict[str, Feature] = Field(min_length=1)

    @field_validator("features")
    @classmethod
    def _all_fitted(cls, features: dict[str, Feature]) -> dict[str, Feature]:
        for name, feature in features.items():
            if isinstance(feature, Number) and not feature.fitted:
                raise ValueError(f"the number {name!r} lacks its mean, std or boundaries")
        return features

    @property
    def columns(self) -> list[str]:
        """The raw columns that `encode` reads."""
        return list(self.features)

    @property
    def numbers(self) -> list[str]:
        """The features that also fill a column of `Batch.numbers`."""
        return [name for name, feature in self.features.items() if isinstance(feature, Number)]

    def encode(
        self, chunk: Chunk, labels: Sequence[str] = (), texts: Collection[str] = ()
    ) -> Batch:
        """Turn raw rows into a batch, or raise with the place and value of a bad cell.

        The batch also carries the text of the ids of the features named in `texts`.
        """
        encoded: list[tuple[Bags, NDArray[np.float32] | None]] = [
            chunk.convert(name, feature.encode) for name, feature in self.features.items()
        ]
        return Batch(
            keys=np.concatenate([bags.keys for bags, _ in encoded]),
            offsets=offsets_of(np.concatenate([bags.lengths for bags, _ in encoded])),
            numbers=_matrix([number for _, number in encoded if number is not None], len(chunk)),
            labels=_matrix([chunk.convert(label, to_labels) for label in labels], len(chunk)),
            texts=self._texts([bags for bags, _ in encoded], texts) if texts else None,
        )

    def _texts(self, encoded: list[Bags], wanted: Collection[str]) -> pa.Array:
        named = zip(self.features, encoded, strict=True)
        kept = [bags if name in wanted else bags._replace(cells=None) for name, bags in named]
        return pa.concat_arrays([bags.texts() for bags in kept])


def _matrix(columns: list[NDArray[np.float32]], rows: int) -> NDArray[np.float32]:
    return np.stack(columns, axis=1) if columns else np.empty((rows, 0), np.float32)


def _signed_log(values: NDArray[np.float32]) -> NDArray[np.float32]:
    logs: NDArray[np.float32] = np.copysign(np.log1p(np.abs(values)), values)
    return logs


def _boundaries(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Quantile edges. A majority value gets its own bucket, so it does not use up the others."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return distinct[:0]
    edges = distinct[:0]
    if counts[top := int(counts.argmax())] * 2 > len(values):
        values, edges = values[values != distinct[top]], distinct[top : top + 2]
    levels = np.linspace(0, 1, _BUCKETS - len(edges) + 1)[1:-1]
    edges = np.union1d(edges, np.quantile(values, levels, method="lower"))
    return np.asarray(edges[edges > distinct[0]])
