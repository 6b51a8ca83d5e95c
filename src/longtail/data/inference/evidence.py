"""What the labels of a sample say about the values of a column."""

from typing import NamedTuple

import numpy as np

from longtail.data.batch import Doubles, Ints

_DEVIATIONS = 4
_BANDS = 16
_TREND = 0.01


class _Likeness(NamedTuple):
    deviations: float
    correlation: float


def values_differ(values: np.ndarray, groups: np.ndarray, labels: Doubles) -> bool:
    """Whether the labels tell apart, beyond chance, values that are in the same group."""
    return any(each.deviations > _DEVIATIONS for each in _likenesses(values, groups, labels))


def has_trend(values: Doubles, labels: Doubles) -> bool:
    """Whether the labels follow the size of a value, as with a quantity, and not its identity."""
    present = ~np.isnan(values)
    values, labels = values[present], labels[present]
    coarse, fine = (_bands(values, count) for count in (_BANDS, _BANDS**2))
    found = _likenesses(coarse, np.zeros(len(values)), labels)
    follows = any(each.deviations > _DEVIATIONS and each.correlation > _TREND for each in found)
    return follows and not values_differ(values, fine, labels)


def _bands(values: Doubles, count: int) -> Ints:
    return np.searchsorted(np.quantile(values, np.linspace(0, 1, count + 1)[1:-1]), values)


def _likenesses(values: np.ndarray, groups: np.ndarray, labels: Doubles) -> list[_Likeness]:
    """For each label, how much more alike two rows are with one value than with only one group."""
    known = ~np.isnan(labels).any(axis=1)
    # A group with one value tells nothing, but its rows would add to the noise.
    mixed, counts = np.unique(groups[np.unique(values, return_index=True)[1]], return_counts=True)
    if not (known := known & np.isin(groups, mixed[counts > 1])).any():
        return []
    values, groups = (np.unique(each[known], return_inverse=True)[1] for each in (values, groups))
    counts, found = np.bincount(values), []
    for label in labels[known].T:
        errors = label - (np.bincount(groups, label) / np.bincount(groups))[groups]
        # Sums over the pairs of rows with one value. The second is half the first's variance.
        agreement, noise = (
            (np.bincount(values, terms) ** 2).sum() - (terms**2).sum()
            for terms in (errors, errors**2)
        )
        if noise > 0:
            pairs = (counts * (counts - 1.0)).sum()
            found.append(
                _Likeness(agreement / np.sqrt(2 * noise), agreement / pairs / errors.var())
            )
    return found
