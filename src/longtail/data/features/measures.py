"""Measures raw rows, so that distributions tell whether a feature is sent as in training."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail._core import features as core
from longtail.data.batch import Floats
from longtail.data.chunk import DecimalMark
from longtail.data.features import Cross, FeatureSpec, Number, Timestamp, Vector, column_of
from longtail.data.features.encoder import Encoder, Rows
from longtail.data.kinds import Position

_MOST_ELEMENTS = 8
_MULTIPLIER, _SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(59)  # Stored summaries rely on them.
_AS_SENT = {"default": None, "aligned": False, "scales": ()}


class Measure(NamedTuple):
    """One number for each row, or NaN where the row has none.

    `present` is 0, unless the feature is missing. `id` is the bin that one of the row's ids hashes
    to. `quantity` is a number, that id's weight or an element of a vector, unless it is 0: so a
    column of mostly zeros shows a change in the rest.

    Attributes:
        number: its place among its feature's measures, of which `present` is the first.
    """

    feature: str
    number: int
    kind: Literal["present", "id", "quantity"]


class Measures:
    """Reads some features before any default, scale or limit can hide a fault.

    A time is only present or not, since honest traffic always comes from one hour.
    """

    def __init__(self, spec: FeatureSpec, features: Sequence[str]) -> None:
        kinds = {
            name: one.model_copy(update={k: v for k, v in _AS_SENT.items() if hasattr(one, k)})
            for name, one in spec.features.items()
        }
        self._spec, self._random = FeatureSpec(features=kinds), np.random.default_rng(0)
        self._numeric = {n: f for n in features if isinstance(f := kinds[n], Number | Vector)}
        self._keyed = [name for name in features if name not in self._numeric]
        self._vectors = [name for name in self._numeric if isinstance(kinds[name], Vector)]
        self._encoder = Encoder(self._compile)
        self.columns = list(self._encoder.columns)
        places = dict(self._places())
        self.each, self._order = list(places), list(places.values())

    def __call__(self, rows: Rows, decimal: DecimalMark | None = None) -> Floats:
        """Measures rows as (len(each), B). It draws random numbers, so it is not thread-safe."""
        keys, offsets, elements, weights, _, _ = self._encoder(rows, decimal)
        count, keyed = len(elements), len(self._keyed)
        lengths = (offsets[1:] - offsets[:-1]).reshape(-1, count)
        drawn = (self._random.random(count) * lengths).astype(np.int64)
        chosen = offsets[:-1].reshape(-1, count) + drawn
        keys = np.append(keys, 0)[chosen]  # An empty bag at the end points past the keys.
        present = np.where(lengths[:keyed], np.float32(0), np.float32(np.nan))
        bins = present + (keys[:keyed].view(np.uint64) * _MULTIPLIER >> _SHIFT).astype(np.float32)
        weighed = present if weights is None else present + np.append(weights, 0)[chosen[:keyed]]
        numbers = keys[keyed:].view(np.float64)
        with np.errstate(all="ignore"):
            quantities = np.concatenate([weighed, numbers, elements.T], dtype=np.float32)
        quantities[quantities == 0] = np.nan
        given = np.where(np.isnan(numbers), np.float32(np.nan), np.float32(0))
        measured: Floats = np.concatenate([present, given, bins, quantities])[self._order]
        return measured

    def _compile(self, position: Position) -> Iterator[core.Feature]:
        for name in self._keyed:
            yield self._spec._compile(name, position)
        for name, feature in self._numeric.items():
            yield core.exact(position(column_of(name, feature)), None, feature.separator or "")
        for name in self._vectors:
            yield self._spec._compile(name, position)

    def _places(self) -> Iterator[tuple[Measure, int]]:
        """Yields each measure, with its row among all those that `__call__` works out."""
        names = [*self._keyed, *self._numeric]
        bins, quantities = len(names), len(names) + len(self._keyed)
        elements = quantities + len(names)
        for place, name in enumerate(names):
            feature = self._spec.features[name]
            yield Measure(name, 0, "present"), place
            if isinstance(feature, Vector):
                some = range(0, feature.width, -(-feature.width // _MOST_ELEMENTS))
                for number, element in enumerate(some, 1):
                    yield Measure(name, number, "quantity"), elements + element
                elements += feature.width
            elif isinstance(feature, Number):
                yield Measure(name, 1, "quantity"), quantities + place
            elif not self._tells_the_time(name):
                yield Measure(name, 1, "id"), bins + place
                if getattr(feature, "weighted", False):
                    yield Measure(name, 2, "quantity"), quantities + place

    def _tells_the_time(self, name: str) -> bool:
        feature = self._spec.features[name]
        parts = feature.columns if isinstance(feature, Cross) else [name]
        return any(isinstance(self._spec.features.get(part), Timestamp) for part in parts)


def is_constant(values: Floats) -> NDArray[np.bool_]:
    """Marks the measures that are the same in every row, or absent from all."""
    return np.asarray((values == values[:, :1]).all(axis=1) | np.isnan(values).all(axis=1))
