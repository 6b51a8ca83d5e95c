"""A sample of one column as distinct texts, so that every format gets the same guess."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail._core import features as core
from longtail.data.cells import as_text
from longtail.data.chunk import Chunk, DecimalMark, shown
from longtail.data.features.encoder import Encoder, as_texts
from longtail.data.formats.dialect import SIGN_AND_UNIT
from longtail.data.kinds import NO_LIMITS, IdList

_MOST_DISTINCT = 20_000
_MOST_LISTS = 2_000
_PLAIN_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def words_of(name: str) -> list[str]:
    """`userId_2` has the words user and id."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = pc.match_substring_regex(text, pattern).to_numpy(False)
    return found


class Profile:
    """Cells of text, without those that say "missing".

    Attributes:
        text: the distinct ones, or a fair choice of them, in the order first met.
        counts: how often each occurs.
        numbers: what each is as a number, or NaN.
    """

    def __init__(self, parts: Sequence[pa.Array], decimal: DecimalMark | None) -> None:
        self.decimal = decimal
        found = pa.chunked_array(parts, pa.large_string()).drop_null().value_counts()
        if len(found) > _MOST_DISTINCT:  # As the first would be, had the rows been shuffled.
            waits = np.random.default_rng(0).exponential(1 / found.field("counts").to_numpy())
            found = found.take(np.sort(waits.argpartition(_MOST_DISTINCT)[:_MOST_DISTINCT]))
        self.text = found.field("values")
        numbers, bad = self._run(lambda column: core.value(column, False, True, NO_LIMITS))
        present = bad | ~np.isnan(numbers[:, 0])
        self.text, self.numbers = self.text.filter(present), numbers[present, 0].astype(np.float64)
        self.counts = found.field("counts").to_numpy()[present]
        exact = self.matches(_PLAIN_NUMBER)
        self.numbers[exact] = self.text.filter(exact).cast(pa.float64()).to_numpy()

    def __len__(self) -> int:
        return len(self.text)

    def matches(self, pattern: str) -> NDArray[np.bool_]:
        return _matches(self.text, pattern)

    def digits_match(self, pattern: str) -> NDArray[np.bool_]:
        """As `matches`, without the signs and units that a number may have around it."""
        return _matches(self._bare_digits, pattern)

    def example(self, chosen: NDArray[np.bool_]) -> str:
        """The first of the chosen cells, for a message."""
        return shown(self.text[int(chosen.argmax())].as_py())

    def share(self, chosen: str | NDArray[np.bool_]) -> float:
        """Of all cells, those that match a pattern or a mask."""
        mask = self.matches(chosen) if isinstance(chosen, str) else chosen
        return float(self.counts[mask].sum() / max(self.counts.sum(), 1))

    @functools.cached_property
    def _bare_digits(self) -> pa.Array:
        return pc.replace_substring_regex(self.text, SIGN_AND_UNIT, "")

    @functools.cached_property
    def numeric_share(self) -> float:
        return self.share(~np.isnan(self.numbers))

    @functools.cached_property
    def has_fractions(self) -> bool:
        values = self.numbers[np.isfinite(self.numbers)]
        return bool((values != np.floor(values)).any())

    def are_times(self, format: str | None) -> NDArray[np.bool_]:
        parts = [core.TimePart.hour]
        return ~self._run(lambda column: core.timestamp(column, parts, format or ""))[1]

    def items(self, separator: str) -> "tuple[Profile, NDArray[np.int64]]":
        """What some of the cells hold as lists, and how long each of those is."""
        encoder = Encoder(lambda at: [IdList(separator=separator).compile(at("x"), at)], [True])
        _, offsets, _, _, texts, _ = encoder({"x": self.text[:: len(self) // _MOST_LISTS + 1]})
        return Profile([as_text(as_texts(*texts))], None), np.diff(offsets)

    def _run(self, make: Callable[[int], core.Feature]) -> tuple[np.ndarray, NDArray[np.bool_]]:
        """The numbers that a feature gives, and which cells it refuses."""
        encoder = Encoder(lambda position: [make(position("x"))])
        encoded = encoder(Chunk(pa.record_batch({"x": self.text}), decimal=self.decimal))
        bad = np.zeros(len(self.text), np.bool_)
        bad[[cell[0] for cell in encoded[-1]]] = True
        return encoded[2], bad
