"""Columns that are allowed, but that will spoil a model: leaks of the label, and row numbers."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec, Id, Targets

_FEWEST_ROWS = 200
_MOST_ROWS = 20_000
_FEWEST_OF_A_CLASS = 20
_LEAK = 0.995


def doubts(
    spec: FeatureSpec, targets: Targets, sample: Batch, names: Collection[str]
) -> Iterator[str]:
    """A warning for each of the named features that deserves one."""
    if len(sample) < _FEWEST_ROWS or not names:
        return
    some = sample.take(np.random.default_rng(0).permutation(len(sample))[:_MOST_ROWS])
    positions, slices = {name: i for i, name in enumerate(spec.keyed)}, spec.number_slices
    for name in names:
        way_out = f"pass --ignore {name!r}, or set its kind to keep it"
        if isinstance(spec.features[name], Id) and _is_unique(sample, positions[name]):
            yield (
                f"column {name!r} differs in each of {len(sample):,} rows, as a row's own id does, "
                f"so a model can only memorise it; {way_out}"
            )
            continue
        keys = _first_keys(some, positions[name]) if name in positions else None
        values = some.numbers[:, slices[name].start] if name in slices else None
        for label, truth in zip(targets.labels, some.labels.T, strict=True):
            leaks = (
                _follows(values, truth)
                if label in targets.regression
                else _tells(keys, values, truth)
            )
            if leaks:
                yield (
                    f"column {name!r} alone predicts the label {label!r} almost perfectly, so it "
                    f"probably leaks it and will not be known in time; {way_out}"
                )


def _is_unique(sample: Batch, position: int) -> bool:
    keys = sample.bag(position)[0]
    return len(keys) == len(sample) == pc.count_distinct(pa.array(keys)).as_py()


def _first_keys(batch: Batch, position: int) -> np.ndarray:
    """A missing value can leak too, so it gets a key."""
    keys, offsets, _ = batch.bag(position)
    return np.append(keys, np.iinfo(np.int64).min)[np.where(np.diff(offsets), offsets[:-1], -1)]


def _tells(keys: np.ndarray | None, values: np.ndarray | None, truth: np.ndarray) -> bool:
    """By its order, or by each key's rate in one half of the rows, scored on the other half."""
    half = len(truth) // 2
    if min(truth[half:].sum(), (1 - truth[half:]).sum()) < _FEWEST_OF_A_CLASS:
        return False
    if values is not None and abs(_auc(values, truth) - 0.5) >= _LEAK - 0.5:
        return True
    if keys is None:
        return False
    codes = pa.array(keys).dictionary_encode().indices.to_numpy()
    seen, hits = (np.bincount(codes[:half], w, codes.max() + 1) for w in (None, truth[:half]))
    rates = (hits + truth.mean()) / (seen + 1)
    return _auc(rates[codes[half:]], truth[half:]) >= _LEAK


def _follows(values: np.ndarray | None, truth: np.ndarray) -> bool:
    if values is None or np.ptp(values) == 0 or np.ptp(truth) == 0:
        return False
    return bool(abs(np.corrcoef(_ranks(values), _ranks(truth))[0, 1]) >= _LEAK)


def _ranks(values: np.ndarray) -> np.ndarray:
    """From 1; ties share their mean rank."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[which])


def _auc(scores: np.ndarray, truth: np.ndarray) -> float:
    positives = int(truth.sum())
    wins = _ranks(scores)[truth > 0].sum() - positives * (positives + 1) / 2
    return float(wins / (positives * (len(truth) - positives)))
