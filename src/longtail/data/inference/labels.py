"""What a sample says about the labels and the weights."""

import warnings

import numpy as np

from longtail.data.batch import Batch
from longtail.data.cells import as_text
from longtail.data.inference.fitting import trimmed_range
from longtail.data.inference.sample import Sample
from longtail.data.options import DataOptions
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.wording import suggest

_FEWEST_TO_LIMIT = 20
_FAR_BEYOND = (
    100  # Times the largest of the usual values; more in large data, whose tail is longer.
)


def completed_labels(options: DataOptions, sample: Sample) -> DataOptions:
    """With the labels that are quantities marked for regression, and the units and limits."""
    regression, scales, limits = list(options.regression), dict(options.scales), {}
    reach = max(_FAR_BEYOND, sample.source.estimate_rows() / _FAR_BEYOND)

    def usual(column: str, values: np.ndarray, centre: float) -> np.ndarray:
        """Gives the column limits, and returns the values within them."""
        distances = np.abs(values - centre)[values != centre]
        if len(distances) >= _FEWEST_TO_LIMIT and "limits" not in options.model_fields_set:
            far = reach * float(trimmed_range(distances)[1])
            limits[column] = centre - far, centre + far
        low, high = (limits | options.limits).get(column, (-np.inf, np.inf))
        return np.asarray(values[(values >= low) & (values <= high)])

    for label in options.labels:
        if label in options.positive:
            continue
        values = sample.numbers(label)
        values = values[~np.isnan(values)].astype(np.float32).astype(np.float64)
        if label not in regression and _is_quantity(values):
            regression.append(label)
        if label in regression and len(values):
            values = usual(label, values, float(np.median(values)))
        if label in regression and label not in scales and len(values):
            scales[label] = float(values.mean()), float(values.std()) or 1.0
    changes: dict[str, object] = {"regression": tuple(regression), "scales": scales}
    if options.weight is not None:
        weights = sample.numbers(options.weight)
        weights = usual(options.weight, weights[weights >= 0], 0.0)
        mean = float(np.float32(weights.mean())) if weights.any() else 1.0
        changes["weight_unit"] = options.weight_unit or mean
    return options.model_copy(update=changes | {"limits": limits | options.limits})


def _is_quantity(values: np.ndarray) -> bool:
    """A few stray values among zeros and ones are mistakes, and so is a third class."""
    others = values[~np.isin(values, (-1, 0, 1))]
    distinct = len(np.unique(others))
    return distinct >= 10 or (distinct >= 3 and len(others) >= 0.2 * len(values))


def with_rates(options: DataOptions, rows: Batch) -> DataOptions:
    """With the weighted share of ones of each binary label, in a sample of rows."""
    weights = np.ones(len(rows)) if rows.sample_weights is None else rows.sample_weights
    means = weights.astype(np.float64) @ rows.labels / (weights.sum(dtype=np.float64) or 1)
    rates = {
        label: rate
        for label, mean in zip(options.labels, means, strict=True)
        for rate in [round(float(mean), 6)]
        if label not in options.regression and 0 < rate < 1
    }
    return options.model_copy(update={"rates": rates | options.rates})


def check_positives(options: DataOptions, sample: Sample, rows: Batch) -> None:
    """A mistyped positive value would make every row a negative."""
    for label, value in options.positive.items():
        if rows.labels[:, options.labels.index(label)].any():
            continue
        seen = {cell for part in sample.cells(label) for cell in as_text(part).unique().to_pylist()}
        hint = suggest(value, sorted(filter(None, seen)))
        message = f"the label {label!r} is not {value!r} in any of {sample.rows:,} rows; {hint}"
        if sample.is_whole:
            raise InvalidValueError(message)
        warnings.warn(message, LongtailWarning, stacklevel=2)
