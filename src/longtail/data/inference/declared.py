"""Choose the feature of a column whose file says what kind it is."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from longtail.data.cells import as_text
from longtail.data.chunk import DecimalMark
from longtail.data.formats.reader import Declared
from longtail.data.inference.guess import ONE_SIZE, Guess, as_time, guess_feature
from longtail.data.inference.profile import Profile
from longtail.data.kinds import Feature, IdList, Number, Vector


def declared_feature(
    name: str, declared: Declared, sample: Sequence[pa.Array], decimal: DecimalMark | None
) -> Guess:
    """Keep to the declared kind, and take from the cells what that leaves open."""
    feature: Feature = declared.feature
    cells = Profile([as_text(part) for part in sample], decimal)
    if isinstance(feature, Number) and (time := as_time(name, cells)):
        return time._replace(profile=cells)
    if isinstance(feature, IdList | Vector) and "separator" not in feature.model_fields_set:
        found = None if cells.share(" ") else guess_feature("list", sample).feature
        feature = feature.model_copy(update={"separator": getattr(found, "separator", " ")})
    if isinstance(feature, Vector):
        lengths = cells.items(feature.separator)[1]
        sizes = np.bincount(lengths[lengths > 0], minlength=1)
        if sizes.max() < ONE_SIZE * sizes.sum():
            reason = f"{declared.reason}, of any length; the mean counts"
            return Guess(Number(separator=feature.separator), reason, cells)
    return Guess(feature, declared.reason, cells)
