"""Makes one batch from some features of each of several, which have the same rows."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.data.batch import Batch
from longtail.data.features import Feature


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


def stitched(batches: Sequence[Batch], wanted: Sequence[Place], weighted: bool) -> Batch:
    """Makes one batch of features from several, with the first one's labels and the like."""
    own, rows = batches[0], len(batches[0])
    keys, offsets, count = [own.keys[:0]], [own.offsets[:1]], 0
    weights, texts = [np.empty(0, np.float32)], [pa.nulls(0, pa.large_binary())]
    for number, first, end in _runs((n, bag, bag + 1) for n, bag, _ in wanted if bag is not None):
        batch = batches[number]
        bounds = batch.offsets[first * rows : end * rows + 1]
        run, size = slice(bounds[0], bounds[-1]), int(bounds[-1] - bounds[0])
        keys.append(batch.keys[run])
        offsets.append(bounds[1:] + (count - bounds[0]))
        count += size
        if weighted:
            weights.append(
                np.ones(size, np.float32) if batch.weights is None else batch.weights[run]
            )
        if own.texts is not None:
            texts.append(pa.nulls(size, texts[0].type) if batch.texts is None else batch.texts[run])
    spans = _runs((n, span.start, span.stop) for n, _, span in wanted if span.stop > span.start)
    numbers = [batches[number].numbers[:, start:stop] for number, start, stop in spans]
    return dataclasses.replace(
        own,
        keys=np.concatenate(keys),
        offsets=np.concatenate(offsets),
        numbers=np.concatenate([own.numbers[:, :0], *numbers], axis=1),
        weights=np.concatenate(weights) if weighted else None,
        texts=None if own.texts is None else pa.concat_arrays(texts),
    )


def either(batches: Sequence[Batch], first: Place, second: Place, rows: NDArray[np.bool_]) -> Batch:
    """Makes a batch of one feature, from its `first` place, or in the marked rows its `second`."""
    weighted = any(batches[place.batch].weights is not None for place in (first, second))
    both = Batch.concatenate([stitched(batches, [place], weighted) for place in (first, second)])
    return both.take(np.arange(len(rows)) + len(rows) * rows)
