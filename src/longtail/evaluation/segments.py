"""A model's figures within each value of a column."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail._core import features as core
from longtail.data.batch import Doubles, Ints
from longtail.data.chunk import DecimalMark
from longtail.data.features import Number
from longtail.data.features.encoder import Encoder
from longtail.evaluation.auc import group_aucs
from longtail.evaluation.scored import Scored
from longtail.evaluation.scorer import Scorer
from longtail.run.results import Evaluation

_MOST_NUMBERS, _RANGES = 20, 10


def evaluate_by(
    scorer: Scorer, data: Sequence[Any], by: str | None, **options: Any
) -> tuple[Evaluation, list[dict[str, Any]]]:
    """Does what `scorer.evaluate` does, and in the same pass measures any segments."""
    if not by:
        return scorer.evaluate(data, **options), []
    scored, kept, evaluation = scorer.row_by_row(data, [by], **options)
    return evaluation, _segments(scorer, scored, by, kept[by])


def _segments(
    scorer: Scorer, scored: dict[str, Scored], by: str, cells: pa.Array
) -> list[dict[str, Any]]:
    """Gives each segment's value, rows and metrics, the largest first. No value is None.

    A column that the model reads as a quantity is cut into ranges, which come in order.
    """
    features = scorer.spec.features.items()
    read = (one for name, one in features if scorer.spec.columns_of(name) == [by])
    is_quantity = any(isinstance(one, Number) and not one.codes for one in read)
    numbers = _numbers(cells, scorer.reading.mark) if is_quantity else None
    if numbers is not None and len(np.unique(numbers[np.isfinite(numbers)])) > _MOST_NUMBERS:
        values, which = _ranges(numbers)
        order = np.arange(len(values))
    else:
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
        distinct = pc.unique(cells).sort()
        values, which = distinct.to_pylist(), pc.index_in(cells, distinct).to_numpy()
        order = np.argsort(-np.bincount(which), kind="stable")
    rows = np.bincount(which).tolist()
    figures = {label: _figures(one, which.astype(np.int64)) for label, one in scored.items()}
    return [
        {
            "value": values[n],
            "rows": rows[n],
            "metrics": {
                label: {name: each[n] if math.isfinite(each[n]) else None for name, each in own}
                for label, own in figures.items()
            },
        }
        for n in order.tolist()
    ]


def _numbers(cells: pa.Array, decimal: DecimalMark | None) -> Doubles:
    encoder = Encoder(lambda position: [core.exact(position("x"), None, "")])
    return np.asarray(encoder({"x": cells}, decimal)[0].view(np.float64))


def _ranges(numbers: Doubles) -> tuple[list[str | None], Ints]:
    known = np.isfinite(numbers)
    edges = np.quantile(numbers[known], np.arange(1, _RANGES) / _RANGES, method="lower")
    cut = np.where(known, edges.searchsorted(numbers), _RANGES)
    parts, which = np.unique(cut, return_inverse=True)
    spans = (numbers[cut == part] for part in parts[parts < _RANGES])
    names = [" to ".join(dict.fromkeys(f"{x:.15g}" for x in (s.min(), s.max()))) for s in spans]
    return [*names, *[None] * (not known.all())], which


@np.errstate(divide="ignore", invalid="ignore")
def _figures(rows: Scored, which: Ints) -> list[tuple[str, list[float]]]:
    def means(terms: Doubles) -> Doubles:
        return np.bincount(which, terms * rows.weights) / np.bincount(which, rows.weights)

    found = {name: means(terms) for name, terms in rows.terms().items()}
    if rows.kind == "binary":
        found = {"auc": group_aucs(rows.values, rows.labels > 0, rows.weights, which)} | found
    if rows.kind == "regression":
        found["rmse"] **= 0.5
    if rows.kind != "ranking":
        found["mean"] = means(rows.labels)
        found["calibration"] = means(rows.values) / found["mean"]
    return [(name, each.tolist()) for name, each in found.items()]
