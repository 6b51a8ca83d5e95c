"""Warns of ids that are spelt differently from how a model learned them."""

import unicodedata
from collections.abc import Callable, Collection, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.data.batch import Batch
from longtail.data.cells import plain
from longtail.data.chunk import Chunk, shown
from longtail.data.features import FeatureSpec, Id, column_of
from longtail.data.features.summaries import STOPPED, Summaries
from longtail.data.kinds import BOOLEANS
from longtail.table.keys import keys

Known = Callable[[str, NDArray[np.int64]], NDArray[np.bool_]]
"""Tells which keys of a feature a model has rows for."""

_MOST_VALUES = 1000  # Among more, or among shorter ones, such as base-62 codes, it may be chance.
_SHORTEST = 4
_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
_FEWEST_IDS, _MOST_IDS = 50, 4096
_ADVICE = "ids are compared exactly, so spell them one way if they are the same"


class Matching:
    """Watches batches for features whose ids a model has stopped knowing.

    Args:
        only: the features that the batches have, if not all.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        known: Known,
        summaries: Summaries,
        only: Collection[str] | None = None,
    ) -> None:
        expected = {name: one.common for name, one in summaries.items() if one.common}
        self.spec, self.known, self._expected = spec, known, expected
        keyed = enumerate(name for name in spec.keyed if only is None or name in only)
        self._positions = {name: position for position, name in keyed if name in expected}
        self._seen = {name: np.empty(0, np.int64) for name in self._positions}
        self._steps = dict.fromkeys(self._positions, 1)

    def add(self, batch: Batch) -> None:
        """Adds a batch's ids to an even sample."""
        for name, position in self._positions.items():
            seen = np.append(self._seen[name], batch.bag(position)[0][:: self._steps[name]])
            while len(seen) > _MOST_IDS:
                seen, self._steps[name] = seen[::2], 2 * self._steps[name]
            self._seen[name] = seen

    def lost(self) -> Iterator[str]:
        """Yields a warning for each feature whose ids the model knows far less than it did."""
        for name, seen in self._seen.items():
            expected = self._expected[name]
            if len(seen) * expected >= _FEWEST_IDS:
                share = self.known(name, seen).mean()
                if share < STOPPED * expected:
                    yield (
                        f"the model knows {share:.0%} of the ids of {name!r}, where about "
                        f"{expected:.0%} is expected; the others are new, or written another way"
                    )


def twins(name: str, distinct: pa.Array) -> Iterator[str]:
    """Yields a warning if two of a column's distinct values look alike."""
    seen: dict[str, str] = {}
    for value in _texts(distinct) if len(distinct) <= _MOST_VALUES else ():
        if (other := seen.setdefault(_tidy(value).casefold(), value)) != value:
            yield f"column {name!r} has both {_spelt(other)} and {_spelt(value)}; {_ADVICE}"
            return


def near_misses(chunk: Chunk, spec: FeatureSpec, known: Known) -> Iterator[str]:
    """Yields a warning for each column with an id that the model knows only in another spelling."""
    for name, feature in spec.features.items():
        if not isinstance(feature, Id) or column_of(name, feature) not in chunk.cells.schema.names:
            continue
        values = _texts(plain(chunk.cells.column(column := column_of(name, feature))).unique())
        if feature.fold_booleans:
            values = [value for value in values if value not in BOOLEANS]
        unknown = [
            v for v, found in zip(values, known(name, keys(values)), strict=True) if not found
        ]
        pairs = [(value, other) for value in unknown for other in _spellings(value)]
        if (found := known(name, keys([other for _, other in pairs]))).any():
            value, other = pairs[found.argmax()]
            yield (
                f"column {column!r} has {_spelt(value)}, which the model does not know, though it "
                f"knows {_spelt(other)}; {_ADVICE}"
            )


def _texts(distinct: pa.Array) -> list[str]:
    values = distinct[:_MOST_VALUES].to_pylist()
    return [value for value in values if isinstance(value, str) and len(value) >= _SHORTEST]


def _tidy(value: str) -> str:
    plain_text = unicodedata.normalize("NFKC", value).translate(_PUNCTUATION)
    return " ".join(plain_text.split()).rstrip(".")


def _spellings(value: str) -> list[str]:
    tidy = _tidy(value)
    cases = tidy, tidy.lower(), tidy.upper(), tidy.title(), tidy.capitalize()
    return [each for each in dict.fromkeys(cases) if each and each != value]


def _spelt(value: str) -> str:
    """Quotes an id, with escapes where the difference would not show."""
    return shown(value) if unicodedata.is_normalized("NFC", value) else ascii(value[:80])
