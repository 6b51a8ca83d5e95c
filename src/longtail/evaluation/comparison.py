"""Tells whether models really differ on the same rows, or only by noise."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from longtail.errors import InvalidValueError
from longtail.evaluation.scored import Estimate, Scored, deviations_for
from longtail.wording import listed

_DECIDING = ("auc", "r2", "ndcg@10")  # Those by which training chooses its best model.
_ENOUGH_ROWS = 80_000  # With more training rows than this, seeds' figures come no closer.


def compare(
    names: Sequence[str],
    models: Sequence[Mapping[str, Scored]],
    trained_rows: Sequence[int | None] = (),
) -> dict[str, Any]:
    """Gives each model's figures, and for all but the first, their difference from the first's.

    Args:
        trained_rows: how many rows each model has learned. An unknown number counts as many.
    """
    sizes = [min(rows or _ENOUGH_ROWS, _ENOUGH_ROWS) for rows in trained_rows or [0] * len(models)]
    labels = [label for label in models[0] if all(label in model for model in models)]
    if not labels:
        each = (f"{name} has {listed(list(one))}" for name, one in zip(names, models, strict=True))
        raise InvalidValueError(f"the models have no label in common: {'; '.join(each)}")
    found: list[dict[str, Any]] = [{"model": name, "metrics": {}} for name in names]
    for label in labels:
        first = models[0][label]
        firsts = dict(first.estimates())
        found[0]["metrics"][label] = {name: {"value": one.value} for name, one in firsts.items()}
        for entry, model, size in zip(found[1:], models[1:], sizes[1:], strict=True):
            other, rows = model[label], statistics.harmonic_mean([sizes[0], size])
            if other.kind != first.kind or not np.array_equal(other.labels, first.labels):
                raise InvalidValueError(
                    f"{names[0]} and {entry['model']} read other rows, or other values of "
                    f"{label!r}, from this data; compare models of one task, on rows that all read"
                )
            other = dataclasses.replace(other, weights=first.weights)
            entry["metrics"][label] = {
                name: _beside(name, firsts[name], own, rows) for name, own in other.estimates()
            }
    return {"rows": len(models[0][labels[0]].labels), "models": found}


def _beside(name: str, first: Estimate, own: Estimate, trained_rows: float) -> dict[str, Any]:
    """Training settles a figure only as closely as its own rows could measure it."""
    difference, decides = own.minus(first), name in _DECIDING
    level = min(max((first.value + own.value) / 2, 0), 1)
    luck = math.sqrt(level * (1 - level) / trained_rows) * decides
    reach = deviations_for(1) * math.hypot(difference.error, luck)
    low, high = difference.value - reach, difference.value + reach
    found = {"value": own.value, "difference": difference.value, "low": low, "high": high}
    verdict = "better" if low > 0 else "worse" if high < 0 else "tie"
    return found | ({"verdict": verdict} if decides else {})
