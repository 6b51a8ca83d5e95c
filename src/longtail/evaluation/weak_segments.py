"""Finds the segments in which a model does clearly worse than elsewhere."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from longtail.data.batch import Batch, Doubles, Ints
from longtail.data.features import FeatureSpec, Id, Number
from longtail.data.features.targets import NO_GROUP
from longtail.evaluation.auc import group_aucs
from longtail.evaluation.scored import Scored, deviations_for
from longtail.evaluation.values import features_by_column, first_keys, number_text, quantities

_FEWEST_ROWS, _LEAST_SHARE, _FEWEST_OF_A_CLASS = 100, 0.02, 20
_RANGES = 5
_RARE = "rare ids"  # Those that occur once in the rows.

Value = int | str | None
"""An id's key, some words, or None for the rows that have no value."""


class Weak(NamedTuple):
    """A segment, its AUC or RMSE, and that of all the rows."""

    column: str
    value: Value
    rows: int
    figure: float
    overall: float


class _Cut(NamedTuple):
    """A column's segments. Each row has the number of its own; one past the last is the rest."""

    values: list[Value]
    which: Ints


def weakest(spec: FeatureSpec, rows: Batch, scored: Mapping[str, Scored]) -> dict[str, list[Weak]]:
    """Gives, by label, each column's weakest segment if that is no noise, the worst first.

    A segment must do worse than all the rows, and than its column's other segments: a column that
    tells the label well leaves every one of its segments a lower AUC.
    """
    fewest, cuts = max(_FEWEST_ROWS, _LEAST_SHARE * len(rows)), {}
    for column, name in features_by_column(spec).items():
        if isinstance(spec.features[name], Number):
            cuts[column] = _by_range(quantities(spec, name, rows))
        elif isinstance(spec.features[name], Id):
            cuts[column] = _by_id(first_keys(spec, name, rows, NO_GROUP), fewest)
    return {
        label: sorted(_weak(one, cuts, fewest), key=lambda weak: -abs(weak.figure - weak.overall))
        for label, one in scored.items()
    }


def _by_id(keys: Ints, fewest: float) -> _Cut:
    distinct, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    common = distinct[is_common := counts >= fewest].tolist()
    places = np.where(is_common, is_common.cumsum() - 1, len(common) + (counts > 1))
    return _Cut([*(None if k == NO_GROUP else k for k in common), _RARE], places[which])


def _by_range(numbers: Doubles) -> _Cut:
    known = np.sort(numbers[~np.isnan(numbers)])
    if not len(known):
        return _Cut([], np.zeros(len(numbers), np.int64))
    tops = np.unique(known[np.arange(1, _RANGES + 1) * (len(known) - 1) // _RANGES])
    bottoms = [known[0], *known[known.searchsorted(tops[:-1], "right")]]
    spans = (dict.fromkeys(map(number_text, ends)) for ends in zip(bottoms, tops, strict=True))
    return _Cut([*map(" to ".join, spans), None], tops.searchsorted(numbers))


def _weak(rows: Scored, cuts: Mapping[str, _Cut], fewest: float) -> Iterator[Weak]:
    name, worse = ("auc", -1) if rows.kind == "binary" else ("rmse", 1)
    if (overall := dict(rows.estimates()).get(name)) is None:
        return
    rows = rows.take(order := np.argsort(rows.values))  # Which makes each column's sort quick.
    deviations = deviations_for(sum(len(cut.values) for cut in cuts.values()) or 1)
    for column, (values, which) in cuts.items():
        sizes, figures = _figures(rows, which := which[order], len(values) + 1)
        weights = sizes * np.isfinite(figures)
        singles = weights * [*(value != _RARE for value in values), False]  # Not mixtures of ids.
        references = overall.value, _others(figures, weights), _others(figures, singles)
        gaps = np.fmin.reduce([worse * (figures - one) for one in references])
        fit = (weights >= fewest) & (weights < weights.sum()) & (gaps > 0)
        if not fit[:-1].any():
            continue
        n = int(np.where(fit, gaps * np.sqrt(sizes), 0)[:-1].argmax())
        own = dict(rows.take(np.flatnonzero(which == n)).estimates())[name]
        error = own.error / np.sqrt(1 - weights[n] / weights.sum())  # The others have noise too.
        if gaps[n] > deviations * error:
            yield Weak(column, values[n], int(sizes[n]), own.value, overall.value)


@np.errstate(divide="ignore", invalid="ignore")
def _others(figures: Doubles, weights: Ints) -> Doubles:
    """Gives each segment that has a weight the mean figure of the others, or NaN."""
    terms = weights * np.nan_to_num(figures)
    return np.where(weights, (terms.sum() - terms) / (weights.sum() - weights), np.nan)


@np.errstate(divide="ignore", invalid="ignore")
def _figures(rows: Scored, which: Ints, count: int) -> tuple[Ints, Doubles]:
    """Gives each segment's rows, and its figure or NaN."""
    sizes, figures = np.bincount(which, minlength=count), np.full(count, np.nan)
    if rows.kind == "regression":
        squares = np.bincount(which, rows.losses() * rows.weights, count)
        return sizes, np.sqrt(squares / np.bincount(which, rows.weights, count))
    figures[sizes > 0] = group_aucs(rows.values, rows.labels > 0, rows.weights, which)
    ones = np.bincount(which, rows.labels > 0, count)
    return sizes, np.where(np.minimum(ones, sizes - ones) >= _FEWEST_OF_A_CLASS, figures, np.nan)
