"""Makes one batch from some features of each of several, which have the same rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.data.batch import Batch
from longtail.data.features import Feature

_NO_WEIGHTS, _NO_TEXTS = np.empty(0, np.float32), pa.nulls(0, pa.large_binary())


class Place(NamedTuple):
    """Where a feature is: in which batch, at which bag, and at which of the numbers."""

    batch: int
    bag: int | None
    numbers: slice


def places_in(batch: int, features: Mapping[str, Feature]) -> dict[str, Place]:
    """Says where each feature is, in the batch of this number that has just these."""
    found, bag, number = {}, 0, 0
    for name, one in features.items():
        found[name] = Place(batch, bag if one.keyed else None, slice(number, number + one.width))
        bag, number = bag + one.keyed, number + one.width
    return found


def _runs(spans: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Joins each (batch, start, stop) to the one before it, if it goes on from there."""
    runs: list[tuple[int, int, int]] = []
    for batch, start, stop in spans:
        if runs and (runs[-1][0], runs[-1][2]) == (batch, start):
            start = runs.pop()[1]
        runs.append((batch, start, stop))
    return runs


class Stitcher:
    """Makes one batch of the wanted features of several, with the first's labels and the like."""

    def __init__(self, wanted: Sequence[Place], weighted: bool) -> None:
        self._weighted = weighted
        self._bags = _runs((n, bag, bag + 1) for n, bag, _ in wanted if bag is not None)
        self._numbers = _runs((n, s.start, s.stop) for n, _, s in wanted if s.stop > s.start)

    def __call__(self, batches: Sequence[Batch]) -> Batch:
        own, rows = batches[0], len(batches[0])
        keys, offsets, count = [own.keys[:0]], [own.offsets[:1]], 0
        weights, texts = [_NO_WEIGHTS], [_NO_TEXTS]
        for number, first, end in self._bags:
            batch = batches[number]
            bounds = batch.offsets[first * rows : end * rows + 1]
            start, stop = bounds.item(0), bounds.item(-1)
            run, size = slice(start, stop), stop - start
            keys.append(batch.keys[run])
            offsets.append(bounds[1:] + (count - start))
            count += size
            if self._weighted:
                weights.append(
                    np.ones(size, np.float32) if batch.weights is None else batch.weights[run]
                )
            if own.texts is not None:
                texts.append(
                    pa.nulls(size, _NO_TEXTS.type) if batch.texts is None else batch.texts[run]
                )
        numbers = [batches[number].numbers[:, start:stop] for number, start, stop in self._numbers]
        return Batch(
            np.concatenate(keys),
            np.concatenate(offsets),
            np.concatenate(numbers or [own.numbers[:, :0]], axis=1),
            own.labels,
            None if own.texts is None else pa.concat_arrays(texts),
            np.concatenate(weights) if self._weighted else None,
            own.sample_weights,
            own.groups,
            own.times,
        )


def either(batches: Sequence[Batch], first: Place, second: Place, rows: NDArray[np.bool_]) -> Batch:
    """Makes a batch of one feature, from its `first` place, or in the marked rows its `second`."""
    weighted = any(batches[place.batch].weights is not None for place in (first, second))
    both = Batch.concatenate([Stitcher([place], weighted)(batches) for place in (first, second)])
    return both.take(np.arange(len(rows)) + len(rows) * rows)
