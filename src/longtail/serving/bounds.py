"""How many keys a request would make, where that can be far more than it holds."""

import numpy as np

from longtail.data.features import Cross, FeatureSpec, IdList, column_of
from longtail.data.features.encoder import Encoder
from longtail.errors import InvalidValueError
from longtail.serving.feeding import Columns

Multiplying = dict[str, list[Encoder]]
"""By feature, the lists whose lengths multiply in it."""


def multiplying(spec: FeatureSpec, features: tuple[str, ...]) -> Multiplying:
    """Crosses of lists, and lists that a column of weights can repeat for every row."""
    found: Multiplying = {}
    for name in features:
        feature = spec.features[name]
        parts = feature.columns if isinstance(feature, Cross) else ()
        for part in [name] if isinstance(feature, IdList) and feature.weights else parts:
            if isinstance(one := spec.features.get(part), IdList):
                found.setdefault(name, []).append(_alone(column_of(part, one), one))
    return found


def _alone(column: str, feature: IdList) -> Encoder:
    """Without its column of weights, so that a shared list is read once."""
    unweighted = feature.model_copy(update={"weights": None})
    return Encoder(lambda position: [unweighted.compile(position(column), position)])


def check_keys(features: Multiplying, columns: Columns, rows: int, most: int) -> None:
    for name, lists in features.items():
        keys = np.ones(rows)
        for encoder in lists:
            keys *= np.diff(encoder(columns)[1])
        if keys.sum() > most:
            raise InvalidValueError(
                f"the feature {name!r} would have {keys.sum():,.0f} ids, but a request may make "
                f"{most:,}; send fewer rows or shorter lists"
            )
