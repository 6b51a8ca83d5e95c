"""How many keys a request would make, where that can be far more than it holds."""

from typing import Any

import numpy as np

from longtail.data.features import Cross, FeatureSpec, IdList, column_of
from longtail.errors import InvalidValueError
from longtail.serving.feeding import Columns

Multiplying = dict[str, list[tuple[str, IdList]]]
"""By feature, the columns of the lists whose lengths multiply in it."""


def multiplying(spec: FeatureSpec, features: tuple[str, ...]) -> Multiplying:
    """Crosses of lists, and lists that a column of weights can repeat for every row."""
    found: Multiplying = {}
    for name in features:
        feature = spec.features[name]
        parts = feature.columns if isinstance(feature, Cross) else ()
        for part in [name] if isinstance(feature, IdList) and feature.weights else parts:
            if isinstance(one := spec.features.get(part), IdList):
                found.setdefault(name, []).append((column_of(part, one), one))
    return found


def check_keys(features: Multiplying, columns: Columns, rows: int, most: int) -> None:
    for name, lists in features.items():
        keys = np.ones(rows)
        for column, feature in lists:
            lengths = np.array([_length(cell, feature.separator) for cell in columns[column]])
            keys *= np.minimum(lengths, feature.max_length or np.inf)
        if keys.sum() > most:
            raise InvalidValueError(
                f"the feature {name!r} would have {keys.sum():,.0f} ids, but a request may make "
                f"{most:,}; send fewer rows or shorter lists"
            )


def _length(cell: Any, separator: str) -> int:
    if isinstance(cell, bytes):
        return cell.count(separator.encode()) + 1
    if isinstance(cell, str):
        return cell.count(separator) + 1
    return max(len(cell), 1) if isinstance(cell, list | np.ndarray) else 1
