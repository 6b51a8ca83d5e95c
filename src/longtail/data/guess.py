"""Guess what kind of feature a column is from its name and a sample of its cells."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.cells import is_list, is_numeric, is_scalar, plain
from longtail.data.features import Feature, Id, IdList, Number
from longtail.errors import InvalidValueError

_ID_WORDS = re.compile(
    r"\w*(user|item|movie|product|session|device|ad|app|site)id|[ugipc]id|ids?|uuid|key|code|hash"
    r"|idx|sku|zip|zipcode|user|customer|item|product|movie|song|artist|author|ad|campaign|app|site"
    r"|shop|store|seller|brand|category|cat|cate|genre|tag|type|city|country|region|device|channel"
)
_QUANTITY_WORDS = re.compile(
    r"age|price|amount|count|cnt|num|total|sum|avg|mean|days|hours|minutes|seconds|ms|duration"
    r"|length|size|score|rate|year|time|timestamp|ts|distance|weight|height|width|per"
)
MISSING_NUMBERS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "\\n")
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_NUMERIC_SHARE = 0.95  # Above this, the other cells are mistakes to report, not ids.
_LIST_SHARE = 0.01
_FEW_VALUES = 256
_LIST_PATTERNS = {
    "|": r"\|",
    ";": r"^[^\s;]+(;[^\s;]+)+$",
    ",": r"^[^\s,]+(,[^\s,]+)+$",
    " ": r"^\d+( \d+)+$",
}


class Guess(NamedTuple):
    """A feature, and in a few words why it was chosen."""

    feature: Feature
    reason: str


def guess_feature(name: str, sample: Sequence[pa.Array]) -> Guess:
    """Choose between an id, a list of ids and a number. The parts may differ in type."""
    parts = [plain(part) for part in sample]
    if any(is_list(part.type) for part in parts):
        return Guess(IdList(), "a list column")
    if odd := [part.type for part in parts if not is_scalar(part.type)]:
        raise InvalidValueError(
            f"column {name!r} has the type {odd[0]}, which cannot be a feature; "
            "convert it to numbers or text, or --ignore it"
        )
    try:
        text = _present_text(parts)
    except pa.ArrowInvalid:
        return Guess(Id(), "bytes")
    return _guess_from_text(name, text) if len(text) else Guess(Id(), "empty in the sample")


def _present_text(parts: list[pa.Array]) -> pa.Array:
    """All types as text, so that a CSV and a Parquet file of the same rows get the same guess."""
    wide = [
        part.cast(pa.float64(), safe=False) if is_numeric(part.type) else part for part in parts
    ]
    text = pa.concat_arrays([part.cast(pa.large_string()) for part in wide]).drop_null()
    return text.filter(pc.invert(pc.is_in(pc.ascii_lower(text), pa.array(MISSING_NUMBERS))))


def _guess_from_text(name: str, text: pa.Array) -> Guess:
    for separator, pattern in _LIST_PATTERNS.items():
        if _share(text, pattern) >= _LIST_SHARE:
            _refuse_decimal_commas(name, text)
            return Guess(IdList(separator=separator), f"text separated by {separator!r}")
    numeric = text.filter(pc.match_substring_regex(text, _NUMBER))
    if len(numeric) < _NUMERIC_SHARE * len(text):
        return Guess(Id(), "text")
    return _guess_from_numbers(name, numeric)


def _guess_from_numbers(name: str, text: pa.Array) -> Guess:
    values = np.unique(text.cast(pa.float64()).to_numpy())
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if _share(text, r"^0\d+$") > 0:
        return Guess(Id(), "leading zeros")
    if (values != np.floor(values)).any():
        return Guess(Number(), "fractions")
    if words and _ID_WORDS.fullmatch(words[-1]) and not {"per", "num", "n"} & set(words):
        return Guess(Id(), "integers named like an id")
    if any(_QUANTITY_WORDS.fullmatch(word) for word in words):
        return Guess(Number(), "integers named like a quantity")
    if np.abs(values).max() > 2**53:
        return Guess(Id(), "integers too large for a quantity")
    if len(values) > _FEW_VALUES and _evenly_spread(values):
        return Guess(Id(), "many integers, spread evenly")
    return Guess(Number(), "integers")


def _evenly_spread(distinct: np.ndarray) -> bool:
    """Serial numbers and hashes fill their range; a quantity thins out towards its extremes."""
    position = (distinct - distinct[0]) / (distinct[-1] - distinct[0])
    return bool(np.abs(position - np.linspace(0, 1, len(distinct))).max() < 0.15)


def _refuse_decimal_commas(name: str, text: pa.Array) -> None:
    if _share(text, r"^-?\d+(,\d+)?$") == 1:
        example = text.filter(pc.match_substring(text, ","))[0].as_py()
        raise InvalidValueError(
            f"column {name!r} has cells like {example!r}, which could be a number or two ids; "
            "write numbers with a decimal point, or set the feature's kind to 'id_list' and its "
            "separator to ','"
        )


def _share(text: pa.Array, pattern: str) -> float:
    return float(pc.match_substring_regex(text, pattern).true_count / len(text))
