"""What a stream's columns were like when its features were guessed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.data.cells import is_list, plain
from longtail.data.chunk import Chunk
from longtail.data.features import FeatureSpec, Id, IdList, Number, column_of
from longtail.data.profile import Profile, as_text, words_of
from longtail.data.settings import Settings

WHOLE, TEXT = "whole numbers", "text"
FORMS = {
    "lists": r"^\[.*\]$",
    **{
        f"lists separated by {mark!r}": rf"^[^\s{code}\[{{(]+({code} ?[^\s{code}]+)+$"
        for mark in "|,;^\x02"
        for code in [rf"\x{ord(mark):02x}"]
    },
    "lists separated by ' '": r"^[\w.:-]*\d[\w.:-]*( [\w.:-]*\d[\w.:-]*)+$",
    "numbers with fractions": r"^[-+]?\d*\.\d*[1-9]\d*([eE]-\d+)?$",
    WHOLE: r"^[-+]?\d+(\.0*)?$",
    TEXT: r"\pL.*\pL|^\pL",
}
"""How a cell of ids may be written. Where two fit, the first says more."""

_EMPTY = pa.array(
    ["", "[]", "NA", "N/A", "NaN", "nan", "null", "NULL", "None", r"\N"], "large_utf8"
)
_USUAL_SHARE = 0.005
_SPANS = 3  # How far beyond the usual numbers is far.


class Column(NamedTuple):
    """Some rows of one column, as text."""

    parts: list[pa.Array]
    chunks: Sequence[Chunk]
    typed_lists: bool

    @classmethod
    def of(cls, name: str, chunks: Sequence[Chunk]) -> "Column | None":
        """None if its cells cannot be written as text."""
        cells = [plain(chunk.cells.column(name)) for chunk in chunks]
        try:
            return cls([*map(as_text, cells)], chunks, any(is_list(c.type) for c in cells))
        except pa.ArrowException:
            return None

    def filled(self) -> NDArray[np.intp]:
        """The rows that have a value."""
        empty = pc.is_in(pa.concat_arrays(self.parts).fill_null(""), _EMPTY)
        return np.flatnonzero(~empty.to_numpy(False))

    def profile(self) -> Profile:
        return Profile(self.parts, self.chunks[-1].decimal)


class Usual(Settings):
    """What one column held.

    Attributes:
        gap: the most rows on end without a value; None if it had no value at all.
        new_forms: those of `FORMS` that it did not have, and that its feature would misread.
        span: the least and the greatest number, if it is a quantity.
        far: the numbers beyond which its feature was fitted to nothing like them.
    """

    gap: int | None
    new_forms: tuple[str, ...] = ()
    span: tuple[float, float] | None = None
    far: tuple[float, float] | None = None


class Baseline(Settings):
    """It is stored in a run's checkpoints.

    Attributes:
        offered: every column that there was, used or not.
        optional: those that only some of the files had.
    """

    offered: tuple[str, ...]
    optional: tuple[str, ...]
    usual: dict[str, Usual]

    @classmethod
    def of(
        cls,
        spec: FeatureSpec,
        chunks: Sequence[Chunk],
        offered: Iterable[str],
        optional: Iterable[str] = (),
        share: float = 1,
    ) -> "Baseline":
        """From chunks that have the spec's columns, and that are a `share` of the rows."""
        kinds = features_by_column(spec)
        columns = {name: Column.of(name, chunks) for name in spec.columns}
        usual = {n: _usual(n, c, kinds.get(n), share) for n, c in columns.items() if c}
        return cls(offered=tuple(offered), optional=tuple(optional), usual=usual)


def features_by_column(spec: FeatureSpec) -> dict[str, Id | IdList | Number]:
    """Those that read any cell without complaint, however unlike the earlier ones it is."""
    features = spec.features.items()
    return {column_of(n, f): f for n, f in features if isinstance(f, Id | IdList | Number)}


def _usual(name: str, column: Column, feature: Id | IdList | Number | None, share: float) -> Usual:
    filled, rows = column.filled(), sum(map(len, column.parts))
    longest = np.diff(filled, prepend=-1, append=rows).max() - 1
    gap = round(longest / share) if len(filled) else None
    if feature is None:
        return Usual(gap=gap)
    cells = column.profile()
    if isinstance(feature, Number):
        return _usual_numbers(cells, feature, gap)
    new = [form for form, pattern in FORMS.items() if _is_rare(cells, pattern)]
    if isinstance(feature, IdList):
        new = [f for f in new if "separated" in f and repr(feature.separator) not in f]
    elif not len(cells):  # Ids are what it was taken for.
        expected = (TEXT, WHOLE) if words_of(name)[-1:] == ["id"] else (TEXT,)
        new = [form for form in new if form not in expected]
    return Usual(gap=gap, new_forms=tuple(new))


def _is_rare(cells: Profile, pattern: str) -> bool:
    return bool(cells.matches(pattern).sum() <= _USUAL_SHARE * len(cells))


def _usual_numbers(cells: Profile, feature: Number, gap: int | None) -> Usual:
    finite = np.isfinite(cells.numbers)
    values = np.repeat(cells.numbers[finite], cells.counts[finite])
    if not len(values):
        return Usual(gap=gap)
    if feature.boundaries == ():  # It was fitted to a constant, perhaps by an earlier run.
        values = np.quantile(values, [0.5], method="lower")
    span = float(values.min()), float(values.max())
    low, high = np.quantile(np.unique(values), [0.01, 0.99]).tolist()
    reach = _SPANS * (high - low)
    lowest = max(low - reach, low / 10) if low > 0 else low - reach
    return Usual(gap=gap, span=span, far=(min(lowest, span[0]), max(high + reach, span[1])))
