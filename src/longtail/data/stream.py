"""Steps between files and a model: encode, hold out, shuffle. Each takes bounded memory."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec
from longtail.data.source import Source

_PIECE_ROWS = 8192  # Taking rows in pieces keeps the temporary indices small.
_Draw = tuple[Batch, NDArray[np.int64]]  # A pool, and the rows of it that make one batch.


def encoded(
    source: Source, spec: FeatureSpec, labels: Sequence[str] = (), texts: Collection[str] = ()
) -> Iterator[Batch]:
    """Every row in order, in batches of whatever size the readers deliver."""
    return (spec.encode(chunk, labels, texts) for chunk in source.chunks([*spec.columns, *labels]))


def split_off(batches: Iterable[Batch], share: float, seed: int, *, held: bool) -> Iterator[Batch]:
    """The held-out `share` of the rows, or with `held=False` all the others.

    A row's side depends on the seed and its position alone, not on how the rows are batched.
    """
    rng = np.random.default_rng(seed)
    for batch in batches:
        rows = np.flatnonzero((rng.random(len(batch)) < share) == held)
        if len(rows):
            yield batch.take(rows)


def shuffled(
    batches: Iterable[Batch],
    *,
    batch_size: int,
    buffer_rows: int,
    seed: Sequence[int],
    skip: int = 0,
) -> Iterator[Batch]:
    """Every row once, in batches drawn at random from a buffer.

    Whenever the buffer is full, a random half of it leaves. What remains at the end is divided
    evenly, so that no step rests on a handful of rows. Data that fits is shuffled uniformly.
    The first `skip` batches are drawn but never built, and the rest are as they would have been.
    """
    draws = _draws(batches, np.random.default_rng(seed), batch_size, buffer_rows)
    return itertools.starmap(Batch.take, itertools.islice(draws, skip, None))


def _draws(
    batches: Iterable[Batch], rng: np.random.Generator, batch_size: int, buffer_rows: int
) -> Iterator[_Draw]:
    buffer: list[Batch] = []
    for batch in batches:
        buffer.append(batch)
        if sum(map(len, buffer)) >= max(buffer_rows, 2 * batch_size):
            yield from _drain(buffer, rng, batch_size, max(buffer_rows // 2, batch_size))
    if buffer:
        pool = _merge(buffer)
        count = max(min(math.ceil(len(pool) / batch_size), len(pool) // 2), 1)
        yield from ((pool, rows) for rows in np.array_split(rng.permutation(len(pool)), count))


def _drain(buffer: list[Batch], rng: np.random.Generator, size: int, keep: int) -> Iterator[_Draw]:
    """Yield whole batches of random rows, and leave at least `keep` rows in the buffer."""
    pool = _merge(buffer)
    order = rng.permutation(len(pool))
    leaving = (len(pool) - keep) // size * size
    yield from ((pool, rows) for rows in order[:leaving].reshape(-1, size))
    staying = np.sort(order[leaving:])
    pieces = math.ceil(len(staying) / _PIECE_ROWS)
    buffer.extend(map(pool.take, np.array_split(staying, pieces)))


def _merge(buffer: list[Batch]) -> Batch:
    pool = Batch.concatenate(buffer)
    buffer.clear()
    return pool
