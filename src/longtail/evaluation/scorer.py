"""Scores for whole files, as batches of a table."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.bundle.layout import Vectors
from longtail.cpus import cores
from longtail.data.batch import Batch
from longtail.data.encoding import with_columns
from longtail.data.features.near_duplicate_ids import Matching
from longtail.data.source import Source
from longtail.errors import InvalidValueError
from longtail.files import PathLike
from longtail.serving.feeding import Feeder, Tensors
from longtail.serving.follower import Follower
from longtail.serving.stores.tiers import Storage
from longtail.serving.version import Version
from longtail.table.keys import KeyArray


def predict_files(
    path: PathLike,
    data: Sequence[Any],
    *,
    keep: Sequence[str] = (),
    outputs: Sequence[str] = (),
    skip_bad_rows: bool = False,
    storage: Storage = None,
) -> Iterator[pa.RecordBatch]:
    """A bundle's outputs, as `with_scores` gives them. The data needs only their columns."""
    with closing(Follower(path, storage=storage, threads=cores())) as follower:
        version = follower.current
        layout, outputs = version.layout, tuple(outputs) or version.routes.defaults
        route = version.routes.to(outputs)
        source = Source(data, layout.reading, skip_bad_rows=skip_bad_rows)
        matching = matching_of(version, route.features)
        pairs = with_columns(source, layout.spec, keep, route.features, matching)
        scored = ((kept, version.score_encoded(batch, route)) for kept, batch in pairs)
        yield from with_scores(scored, keep, outputs)


def matching_of(version: Version, only: Collection[str] | None = None) -> Matching:
    """Watches for ids that a version has stopped knowing."""
    return Matching(version.layout.spec, partial(_known, version), version.layout.summaries, only)


def _known(version: Version, feature: str, keys: KeyArray) -> NDArray[np.bool_]:
    """Which of an id feature's keys read as anything but zeros. In a compact table, all may."""
    layout = version.layout
    tensors = (tensor for network in layout.networks for tensor in network.tensors.values())
    every = (each for tensor in tensors if isinstance(tensor, Vectors) for each in tensor.lookups)
    lookups = tuple(lookup for lookup in every if lookup.feature == feature)
    if not lookups or not len(keys):
        return np.ones(len(keys), np.bool_)
    rows = np.empty((len(keys), sum(map(layout.dim_of, lookups))), np.float32)
    feeder = Feeder(layout, {"rows": Vectors(lookups=lookups, shape=rows.shape[1:])}, (feature,))
    nothing = np.empty((len(keys), 0), np.float32)
    batch = Batch(keys, np.arange(len(keys) + 1), nothing, nothing)
    feeder.fill(batch, version.view, {"rows": rows}, None)
    return np.asarray(rows.any(axis=1))


def with_scores(
    scored: Iterable[tuple[pa.RecordBatch, Tensors]], keep: Sequence[str], outputs: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    """The `keep` columns of each batch of rows, and then its outputs.

    A kept column that is named like an output gets `_actual` added to its name. No rows give one
    empty batch.
    """
    names = [*(f"{name}_actual" if name in outputs else name for name in keep), *outputs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InvalidValueError(f"the output would have two columns {twice[0]!r}; ask for it once")
    empty = True
    for kept, scores in scored:
        yield pa.record_batch(
            [*map(kept.column, keep), *(_column(scores[n]) for n in outputs)], names
        )
        empty = False
    if empty:
        types = [pa.string()] * len(keep) + [pa.float32()] * len(outputs)
        yield pa.record_batch([pa.array([], kind) for kind in types], names)


def _column(values: NDArray[np.float32]) -> pa.Array:
    flat = pa.array(values.ravel())
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
