"""From a request's raw columns to the tensors that its networks are fed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.bundle.layout import (
    Integers,
    Keys,
    Layout,
    Lengths,
    LookupSpec,
    Numbers,
    Tensor,
    Vectors,
)
from longtail.bundle.rows import core_shapes
from longtail.data.batch import Batch
from longtail.data.features import Cross, Id, IdList
from longtail.errors import InvalidValueError
from longtail.serving.stores.base import View

_EXACT = 2**24  # Below it, float32 holds every integer.
Columns: TypeAlias = Mapping[str, Any]
"""By raw column, a list or an array with one cell for each row, or one for all."""
Tensors: TypeAlias = dict[str, NDArray[Any]]
Allocator: TypeAlias = Callable[[int, int], NDArray[Any]]
"""Makes a tensor for some rows, given their longest sequence."""


def exact_integers(
    tensor: Integers,
    numbers: NDArray[np.float32],
    keys: NDArray[np.int64],
    offsets: NDArray[np.int64],
) -> NDArray[np.int64]:
    """(B, K) integers, from one column read both as numbers and as ids.

    An integer's key is itself, so large ones are taken from the keys. The numbers say which cells
    are missing, and show up a key that is the hash of text such as `1e9`.
    """
    large = np.abs(numbers) >= _EXACT
    values = np.where(large, 0, numbers).astype(np.int64)
    if large.any():
        full = np.diff(offsets) == numbers.shape[1]
        places = offsets[:-1, None] + np.arange(numbers.shape[1])
        taken = large & full[:, None]
        values[taken] = keys[places[taken]]
    misread = ~np.isclose(values, numbers, rtol=large * 1e-6, atol=0)
    if (wrong := misread | (values < tensor.low) | (values > tensor.high)).any():
        raise InvalidValueError(
            f"{tensor.feature!r} has {numbers[wrong][0]:g}, but the model takes whole numbers from "
            f"{tensor.low:,} to {tensor.high:,}, written out in digits"
        )
    return values


class _Copy(NamedTuple):
    tensor: str
    target: slice | list[int]
    source: slice | list[int]


def digit_features(layout: Layout) -> set[str]:
    """The features that only read another's whole numbers a second time, exactly."""
    tensors = (tensor for network in layout.networks for tensor in network.tensors.values())
    return {tensor.digits for tensor in tensors if isinstance(tensor, Integers)}


def id_features(layout: Layout) -> list[str]:
    """The features whose keys are ids, and not buckets of numbers or times."""
    digits = digit_features(layout)
    features = ((name, one) for name, one in layout.spec.features.items() if name not in digits)
    return [name for name, feature in features if isinstance(feature, Id | IdList | Cross)]


def allocator(tensor: Tensor) -> Allocator:
    if isinstance(tensor, Lengths):
        return lambda rows, _: np.empty(rows, np.int64)
    shape = tensor.shape
    if isinstance(tensor, Integers):
        return lambda rows, _: np.empty((rows, *shape), np.int64)
    if isinstance(tensor, Keys):
        return lambda rows, _: np.full((rows, *shape), tensor.padding, np.int64)
    if isinstance(tensor, Vectors) and tensor.length == "longest":
        return lambda rows, longest: np.empty((rows, longest, *shape), np.float32)
    if isinstance(tensor, Vectors) and isinstance(tensor.length, int):
        shape = (tensor.length, *shape)
    return lambda rows, _: np.empty((rows, *shape), np.float32)


class Feeder:
    """Fills some features' share of the tensors.

    If their batch has one row, that row is looked up once, and then repeated.
    """

    def __init__(
        self, layout: Layout, tensors: Mapping[str, Tensor], features: tuple[str, ...]
    ) -> None:
        self._layout, self._features = layout, features
        keyed = [name for name in layout.spec.keyed if name in features]
        self._positions = positions = {name: position for position, name in enumerate(keyed)}
        mine = [(name, one) for name, one in tensors.items() if set(one.features) & set(features)]
        vectors = {name: one for name, one in mine if isinstance(one, Vectors)}
        lookups = list(self._lookups(list(vectors.values())))
        self._plan = _core.serving.Plan(core_shapes(layout.tables), lookups) if lookups else None
        self._vectors = list(vectors)
        stretching = [
            f for one in vectors.values() if one.length == "longest" for f in one.features
        ]
        self._stretching = [positions[name] for name in stretching if name in positions]
        self._lengths = [(n, positions[one.feature]) for n, one in mine if isinstance(one, Lengths)]
        self._keys = [(n, positions[one.feature]) for n, one in mine if isinstance(one, Keys)]
        self._copies = [self._copy(name, one) for name, one in mine if isinstance(one, Numbers)]
        self._integers = [
            (name, one, self._copy(name, Numbers(features=(one.feature,), shape=one.shape)).source)
            for name, one in mine
            if isinstance(one, Integers)
        ]

    def longest(self, batch: Batch) -> int:
        """Of the sequences that are padded to the longest."""
        longest = 1
        for position in self._stretching:
            lengths = _lengths(batch, position)
            longest = max(longest, lengths.item(lengths.argmax()))  # `max` is slow to start.
        return longest

    def fill(
        self, batch: Batch, view: View, out: Tensors, counters: NDArray[np.int64] | None
    ) -> None:
        keys, offsets, rows = batch.keys, batch.offsets, len(batch)
        if plan := self._plan:
            layers = view.layers(partial(plan.wanted, keys, offsets, rows))
            targets = [out[name] for name in self._vectors]
            plan.run(layers, keys, offsets, batch.weights, rows, targets, counters)
        for name, target, source in self._copies:
            out[name].reshape(len(out[name]), -1)[:, target] = batch.numbers[:, source]
        for name, position in self._lengths:
            out[name][:] = _lengths(batch, position)
        for name, position in self._keys:
            lay_out_keys(batch, position, out[name])
        for name, tensor, source in self._integers:
            bounds = batch.bounds(self._positions[tensor.digits])
            values = exact_integers(tensor, batch.numbers[:, source], keys, bounds)
            out[name].reshape(len(out[name]), -1)[:] = values

    def _lookups(self, tensors: Sequence[Vectors]) -> Iterator[_core.serving.Lookup]:
        uncounted = {name: number for number, name in enumerate(id_features(self._layout))}
        for output, tensor in enumerate(tensors):
            starts = np.cumsum([0, *map(self._layout.dim_of, tensor.lookups)]).tolist()
            if starts[-1] != np.prod(tensor.shape):
                raise ValueError(f"the lookups do not fill a tensor of shape {tensor.shape}")
            for lookup, column in zip(tensor.lookups, starts, strict=False):
                if lookup.feature in self._positions:
                    yield _core.serving.Lookup(
                        feature=self._positions[lookup.feature],
                        output=output,
                        column=column,
                        step=starts[-1] if tensor.length else 0,
                        tally=uncounted.pop(lookup.feature, None),
                        **_settings(lookup),
                    )

    def _copy(self, name: str, tensor: Numbers) -> _Copy:
        spec = self._layout.spec

        def cells(features: Sequence[str]) -> list[tuple[str, int]]:
            return [(f, i) for f in features for i in range(spec.features[f].width)]

        encoded = {cell: i for i, cell in enumerate(cells(self._features))}
        moves = {
            i: encoded[cell] for i, cell in enumerate(cells(tensor.features)) if cell in encoded
        }
        return _Copy(name, _sliced(list(moves)), _sliced(list(moves.values())))


def _settings(lookup: LookupSpec) -> dict[str, Any]:
    return {
        "sources": [(one.table, one.mixed, one.divisor, one.modulus) for one in lookup.sources],
        "combine": _core.serving.Combine[lookup.combine],
        "mode": _core.lookup.Mode[lookup.pooling],
        "weighted": lookup.weighted,
        "max_norm": lookup.max_norm or 0.0,
        "padding": lookup.padding,
    }


def _sliced(indices: list[int]) -> slice | list[int]:
    """NumPy copies by a slice several times as fast."""
    run = range(indices[0], indices[-1] + 1)
    return slice(run.start, run.stop) if indices == list(run) else indices


def lay_out_keys(batch: Batch, position: int, out: NDArray[np.int64]) -> None:
    """Writes each row's last keys over the start of its row of `out`. One row fills them all."""
    matrix, bounds = out.reshape(len(out), -1), batch.bounds(position)
    firsts = np.maximum(bounds[:-1], bounds[1:] - matrix.shape[1])
    places = firsts[:, None] + np.arange(matrix.shape[1])
    real = places < bounds[1:, None]
    matrix[: len(batch)][real] = batch.keys[places[real]]
    matrix[len(batch) :] = matrix[0]


def _lengths(batch: Batch, position: int) -> NDArray[np.int64]:
    bounds = batch.bounds(position)
    return bounds[1:] - bounds[:-1]
