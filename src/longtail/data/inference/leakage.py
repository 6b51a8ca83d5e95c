"""Finds columns that would spoil a model: leaks of the label, and row numbers."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec, Id, Targets
from longtail.data.rank_statistics import auc_terms, rank_correlation
from longtail.settings import Settings

_FEWEST_ROWS = 200
_MOST_ROWS = 20_000
_FEWEST_OF_A_CLASS = 20
_ALMOST_PERFECT, _SUSPECT = 0.995, 0.9
_GIVEN_AWAY = 0.25  # Of a class, in values that the other class next to never has.


class Suspect(Settings):
    """A column that tells a label so well that it may not be known in time.

    Attributes:
        figure: its own AUC, or for a regression label its rank correlation.
    """

    column: str
    label: str
    measure: str
    figure: float

    def __str__(self) -> str:
        return f"{self.column!r} alone gives {self.label!r} {self.measure} of {self.figure:.3f}"


def suspects(
    spec: FeatureSpec, targets: Targets, sample: Batch, names: Collection[str]
) -> list[Suspect]:
    """The likely leaks among the named features, the likeliest first."""
    if len(sample) < _FEWEST_ROWS or not names:
        return []
    some = sample.take(np.random.default_rng(0).permutation(len(sample))[:_MOST_ROWS])
    positions, slices = {name: i for i, name in enumerate(spec.keyed)}, spec.number_slices
    found = []
    for name in names:
        keys = _first_keys(some, positions[name]) if name in positions else None
        values = some.numbers[:, slices[name].start] if name in slices else None
        for label, truth in zip(targets.labels, some.labels.T, strict=True):
            if label in targets.regression:
                figure = 0.0 if values is None else abs(rank_correlation(values, truth))
                measure, pure = "a rank correlation", False
            else:
                measure, (figure, pure) = "an AUC", _column_auc(keys, values, truth)
            if figure >= _SUSPECT or pure:
                found.append(Suspect(column=name, label=label, measure=measure, figure=figure))
    return sorted(found, key=lambda each: -each.figure)


def leak_warnings(
    spec: FeatureSpec, sample: Batch, names: Collection[str], leaks: list[Suspect]
) -> Iterator[str]:
    """A warning for each of the named features that is nearly sure to spoil the model."""
    positions = {name: i for i, name in enumerate(spec.keyed)}
    for name in names if len(sample) >= _FEWEST_ROWS else ():
        way_out = f"pass --ignore {name!r}, or set its kind to keep it"
        if isinstance(spec.features[name], Id) and _is_unique(sample, positions[name]):
            yield (
                f"column {name!r} differs in each of {len(sample):,} rows, as a row's own id does, "
                f"so a model can only memorise it; {way_out}"
            )
        for leak in leaks:
            if leak.column == name and leak.figure >= _ALMOST_PERFECT:
                yield (
                    f"column {name!r} alone predicts the label {leak.label!r} almost perfectly, "
                    f"so it probably leaks it and will not be known in time; {way_out}"
                )


def _is_unique(sample: Batch, position: int) -> bool:
    keys = sample.bag(position)[0]
    return len(keys) == len(sample) == pc.count_distinct(pa.array(keys)).as_py()


def _first_keys(batch: Batch, position: int) -> np.ndarray:
    """Return each row's first key. A missing value can leak too, so it gets one."""
    keys, offsets, _ = batch.bag(position)
    return np.append(keys, np.iinfo(np.int64).min)[np.where(np.diff(offsets), offsets[:-1], -1)]


def _column_auc(
    keys: np.ndarray | None, values: np.ndarray | None, truth: np.ndarray
) -> tuple[float, bool]:
    """Measure a column's own AUC, and whether some of its values give a class away.

    Half of the rows are ranked, by their values or by their keys' label rates in the other half.
    """
    half = len(truth) // 2
    if min(truth[half:].sum(), (1 - truth[half:]).sum()) < _FEWEST_OF_A_CLASS:
        return 0.5, False
    rankings = [] if values is None else [values[half:], -values[half:]]
    if keys is not None:
        codes = pa.array(keys).dictionary_encode().indices.to_numpy()
        seen, hits = (np.bincount(codes[:half], w, codes.max() + 1) for w in (None, truth[:half]))
        rankings.append(((hits + truth.mean()) / (seen + 1))[codes[half:]])
    truth = truth[half:]
    pure = any(_is_pure(each, truth) or _is_pure(-each, 1 - truth) for each in rankings)
    lift = max(auc_terms(scores, truth).mean() for scores in rankings)
    return round(0.5 + float(lift), 12), pure  # Rounded, so that equal AUCs tie.


def _is_pure(scores: np.ndarray, truth: np.ndarray) -> bool:
    """Whether the highest scores are of ones alone, though zeros are common."""
    top = truth[scores >= np.quantile(scores[truth > 0], 1 - _GIVEN_AWAY, method="lower")]
    return bool(
        truth.mean() < 0.6 and top.mean() >= _ALMOST_PERFECT and len(top) >= _FEWEST_OF_A_CLASS
    )
