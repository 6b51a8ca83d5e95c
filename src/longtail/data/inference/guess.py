"""Guess what kind of feature a column is from its name and a sample of its cells."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from longtail.data.cells import as_text, is_list, is_scalar, is_time, plain
from longtail.data.chunk import DecimalMark, shown
from longtail.data.formats.dialect import CURRENCY, WITH_UNIT
from longtail.data.inference.profile import Profile, words_of
from longtail.data.kinds import Feature, Id, IdList, Number, Timestamp, Vector
from longtail.errors import InvalidValueError

_ID_WORDS = re.compile(
    r"\w*(user|item|movie|product|session|device|ad|app|site)ids?|[ugipc]id|ids?|uuid|key|code|hash"
    r"|idx|sku|zip|zipcode|postcode|isbn|ip|user|customer|item|product|movie|song|artist|author|ad"
    r"|campaign|app|site|shop|store|seller|brand|category|cat|cate|genre|tag|type|city|country"
    r"|region|state|device|channel|os|browser|gender|sex|occupation|status|segment|weekday"
)
_LIST_WORDS = re.compile(r"history|hist|list|seq|sequence|ids|items|tags|genres|categories")
_QUANTITY_WORDS = re.compile(
    r"age|price|cost|amount|count|cnt|num|total|sum|avg|mean|days|weeks|hours|minutes|seconds|ms"
    r"|duration|length|size|score|rate|year|time|distance|weight|height|width|per|quantity|qty"
    r"|income|salary|wage|revenue|balance|gains|losses|views|clicks|likes|followers"
)
_VECTOR_WORDS = re.compile(r"emb(ed(ding)?)?s?|vec(tor)?s?")
_RANGE = r"^(\([^,]*,[^,]*\]|\[[^,]*,[^,]*\))$"  # As `(10,50]` and `[50, 1k)`.
_TIME_WORDS = re.compile(r"(unix|event|date)?time(stamp)?|ts|date|dt|ds|day|hour|at|epoch|created")
_TIME_UNITS = re.compile(r"[mun]?s|sec(ond)?s?|millis|utc|local|unix")
_DATE_WORDS = re.compile(r"date(time)?|timestamp|dt|at|created")
_NEARLY_ALL = 0.95  # Above this share, the other cells are mistakes to report.
_LIST_SHARE = 0.01
ONE_SIZE = 0.99  # Above this share, a vector of another size is a mistake to report.
_FEW_VALUES = 256
_FEW_CLASSES = 20  # No more than this, such as `8 GB` and `16 GB`, do well as ids.
_LIST_PATTERNS = {
    "|": r"\|",
    "\x02": r"\x02",
    "^": r"^[^\s^]+(\^[^\s^]+)+$",
    ";": r"^[^\s;]+(;[^\s;]+)+$",
    ",": r"^[^\s,]+(,[^\s,]+)+$|^[-\d.]+(, [-\d.]+)+$",
    " ": r"^[\w.:-]*\d[\w.:-]*( [\w.:-]*\d[\w.:-]*)+$",
}
_DIGIT_FORMATS = ("%Y%m%d", "%y%m%d%H", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S")
_EPOCH_SECONDS = (3e8, 4.2e9)  # From 1979 to 2103.
_EXCEL_DAYS = (32_874, 54_789)  # From 1990 to 2050.


class Guess(NamedTuple):
    """A feature, in a few words why it was chosen, and the cells that it was chosen by."""

    feature: Feature
    reason: str
    profile: Profile | None = None
    by_spread: bool = False  # Whether only the spread of its integers made it an id.


def guess_feature(
    name: str, sample: Sequence[pa.Array], decimal: DecimalMark | None = None
) -> Guess:
    """Choose a kind for one column on its own. The parts of the sample may differ in type."""
    parts = [plain(part) for part in sample]
    kinds = [part.type.value_type if is_list(part.type) else part.type for part in parts]
    if any(is_time(part.type) for part in parts):
        return Guess(Timestamp(), "times")
    if odd := [part.type for part, kind in zip(parts, kinds, strict=True) if not is_scalar(kind)]:
        raise InvalidValueError(
            f"column {name!r} has the type {odd[0]}, which cannot be a feature; "
            "convert it to numbers or text, or --ignore it"
        )
    listed = any(is_list(part.type) for part in parts)
    try:
        cells = Profile([as_text(part) for part in parts], decimal)
    except pa.ArrowInvalid:
        return Guess(IdList() if listed else Id(), "bytes")
    if listed or cells.share(r"(?s)^\[.*\]$") >= _NEARLY_ALL:
        guess = _as_list(name, cells, "|", "lists")
    elif not len(cells):
        guess = Guess(Id(), "empty in the sample")
    elif cells.share(_RANGE) >= _LIST_SHARE:
        guess = Guess(Id(), "ranges")
    elif _are_wrapped_lists(cells):
        guess = _as_list(name, cells, ",", "lists")
    else:
        guess = as_time(name, cells) or _as_delimited(name, cells) or _as_scalar(name, cells)
    if isinstance(guess.feature, Number) and not guess.feature.separator:
        _check_currency(name, cells)
    return guess._replace(profile=cells)


def is_named_like_a_quantity(name: str) -> bool:
    return _named(_QUANTITY_WORDS, words_of(name))


def lost_quantity(name: str, guess: Guess) -> Iterator[str]:
    """A warning if a column is taken for ids though a person would read most of it as numbers."""
    cells, words = guess.profile, words_of(name)
    if not cells or not isinstance(guess.feature, Id) or cells.numeric_share >= _NEARLY_ALL:
        return
    if _named(_ID_WORDS, words[-1:]) or len(cells) <= _FEW_CLASSES:
        return
    numeric = cells.matches(WITH_UNIT) & ~cells.matches(r"[.,].*[.,]\d\d?(\D|$)|\..*\..*\.")
    telling = cells.matches(r"\d[.,]\d|\d[ \x{a0}]\pL") | _named(_QUANTITY_WORDS, words)
    if cells.share(numeric) > 0.5 and cells.share(numeric & telling) > 0.25:
        yield (
            f"column {name!r} looks like a quantity, but is read as ids because of cells like "
            f"{cells.example(np.isnan(cells.numbers))}; write them as plain numbers or leave them "
            "empty, or set its kind to 'id' to keep it so"
        )


def rounded_ids(name: str, guess: Guess) -> Iterator[str]:
    """A warning if long ids have been through a float, which makes many of them one."""
    if isinstance(guess.feature, Id) and (cells := guess.profile):
        rounded = cells.matches(r"^-?\d[.,]\d+[eE]\+\d\d$")
        if cells.share(rounded) >= 0.01:
            yield (
                f"column {name!r} has ids like {cells.example(rounded)}, whose last digits a "
                "spreadsheet or a float column has dropped; export it again as text"
            )


def _check_currency(name: str, cells: Profile) -> None:
    amounts = cells.text.filter(cells.matches(CURRENCY)).to_pylist()
    by_sign = {sign: cell for cell in amounts for sign in re.findall(CURRENCY, cell)}
    if len(by_sign) > 1:
        first, second, *_ = map(shown, by_sign.values())
        raise InvalidValueError(
            f"column {name!r} has amounts in several currencies, such as {first} and {second}; "
            "convert them to one, or set its kind to 'number' to disregard the signs"
        )


def _are_wrapped_lists(cells: Profile) -> bool:
    """As `{1,2}` and `(1, 2)` are, unlike a GUID, a JSON object or an accountant's `(1,200)`."""
    if cells.share(r"^\{.*\}$") >= _NEARLY_ALL:
        return bool(cells.share(",") and not cells.share(r"""["']:"""))
    return cells.share(r"^\((.*, .*|.*,|)\)$") >= _NEARLY_ALL


def _as_list(name: str, cells: Profile, separator: str, reason: str) -> Guess:
    items, lengths = cells.items(separator)
    sizes = np.bincount(lengths[lengths > 0], minlength=1)
    size, even = int(sizes.argmax()), sizes.max() >= ONE_SIZE * sizes.sum()
    if items.numeric_share >= _NEARLY_ALL:
        # An id may be negative too, but then it is -1 or a hash.
        signed = (
            np.count_nonzero((items.numbers < 0) & (items.numbers > -1e9)) > len(items) / 10 + 2
        )
        named = _named(_VECTOR_WORDS, words_of(name))
        if even and (items.has_fractions or named or (signed and size > 1)):
            return Guess(Vector(size=size, separator=separator), f"{reason}, of {size} numbers")
        if items.has_fractions:
            return Guess(Number(separator=separator), f"{reason}, of any length; the mean counts")
    weighted = items.share(r".:-?[\d.,]+([eE][-+]?\d+)?$") >= _NEARLY_ALL
    if weighted and items.share(r":-?\d*[.,]\d+$"):
        return Guess(IdList(separator=separator, weight_separator=":"), f"{reason}, as id:weight")
    return Guess(IdList(separator=separator), reason)


def as_time(name: str, cells: Profile) -> Guess | None:
    """A timestamp, if the cells are times."""
    if cells.numeric_share >= _NEARLY_ALL:
        words = words_of(name)
        days = (cells.numbers >= _EXCEL_DAYS[0]) & (cells.numbers < _EXCEL_DAYS[1])
        if _named(_DATE_WORDS, words[-1:]) and cells.share(days) >= _NEARLY_ALL:
            return Guess(Timestamp(format="excel"), "a spreadsheet's dates")
        words = [word for word in words if not _TIME_UNITS.fullmatch(word)]
        return _as_numeric_time(cells) if _named(_TIME_WORDS, words[-2:]) else None
    if cells.share(r"\d\d") < _NEARLY_ALL:
        return None
    if cells.share(cells.are_times(None)) >= _NEARLY_ALL:
        return Guess(Timestamp(), "times")
    for mark, year in (("/", "%Y"), ("-", "%Y"), ("/", "%y")):
        formats = [mark.join([*order, year]) for order in (("%d", "%m"), ("%m", "%d"))]
        day_first, month_first = (cells.share(cells.are_times(each)) for each in formats)
        if day_first == month_first >= _NEARLY_ALL:
            raise InvalidValueError(
                f"column {name!r} has dates like {cells.text[0].as_py()!r}, in which the day or "
                "the month could come first; set its kind to 'timestamp' and its format to "
                f"{formats[0]!r} or {formats[1]!r}"
            )
        if max(day_first, month_first) >= _NEARLY_ALL:
            format = formats[day_first < month_first]
            return Guess(Timestamp(format=format), f"dates as {format}")
    return None


def _as_numeric_time(cells: Profile) -> Guess | None:
    for format in _DIGIT_FORMATS:
        digits, century = len(format) + 2 * ("Y" in format), "(19|20)" if "Y" in format else ".."
        whole = cells.matches(rf"^{century}\d{{{digits - 2}}}(\.0)?$")
        if whole.all() and cells.are_times(format).all():
            return Guess(Timestamp(format=format), f"digits as {format}")
    for unit in (1, 1e3, 1e6, 1e9):
        low, high = (bound * unit for bound in _EPOCH_SECONDS)
        if cells.share((cells.numbers >= low) & (cells.numbers < high)) >= _NEARLY_ALL:
            return Guess(Timestamp(), "times since 1970")
    return None


def _as_delimited(name: str, cells: Profile) -> Guess | None:
    if cells.decimal == "," and cells.numeric_share >= _NEARLY_ALL and not cells.has_fractions:
        return None  # Integers written as 260,0.
    for separator, pattern in _LIST_PATTERNS.items():
        if cells.share(pattern) >= _LIST_SHARE:
            if separator == "," and _commas_are_in_numbers(name, cells):
                return Guess(Number(), "numbers with commas")
            if separator == " " and _spaces_are_in_numbers(name, cells):
                return Guess(Number(), "numbers with spaces")
            if separator == "," and _commas_are_before_units(name, cells):
                return Guess(Id(), "text")
            return _as_list(name, cells, separator, f"text separated by {separator!r}")
    return None


def _is_named_like_ids(name: str) -> bool:
    words = words_of(name)
    return _named(_LIST_WORDS, words) or _named(_ID_WORDS, words[-1:])


def _says_quantity(name: str, cells: Profile) -> bool:
    return _named(_QUANTITY_WORDS, words_of(name)) or cells.share(f"{CURRENCY}|%") > 0.5


def _are_thousands(name: str, cells: Profile, mark: str) -> bool:
    if cells.share(cells.digits_match(rf"^\d{{1,3}}({mark}\d{{3}})*(\.\d+)?$")) < _NEARLY_ALL:
        return False
    # Otherwise they could be ids of three digits.
    return bool(cells.digits_match(rf"^\d\d?{mark}|\.").any()) or _says_quantity(name, cells)


def _spaces_are_in_numbers(name: str, cells: Profile) -> bool:
    return not _is_named_like_ids(name) and _are_thousands(name, cells, " ")


def _commas_are_in_numbers(name: str, cells: Profile) -> bool:
    if _is_named_like_ids(name):
        return False
    if _are_thousands(name, cells, ","):
        return True
    decimals = cells.digits_match(r"^[\d. \x{a0}\x{202f}]+(,\d+([eE][-+]?\d+)?)?$")
    if cells.share(decimals) < _NEARLY_ALL:
        return False
    if cells.decimal == "," or _says_quantity(name, cells):
        return True
    raise InvalidValueError(
        f"column {name!r} has cells like {cells.example(cells.matches(','))}, which could be a "
        "number or two ids; set data.decimal to ',', or set the feature's kind to 'id_list' and "
        "its separator to ','"
    )


def _commas_are_before_units(name: str, cells: Profile) -> bool:
    """As in `1,5kg`, which is no list."""
    units = cells.matches(WITH_UNIT) & cells.matches(r"\pL")
    return not _is_named_like_ids(name) and cells.share(units) >= _NEARLY_ALL


def _as_scalar(name: str, cells: Profile) -> Guess:
    words = words_of(name)
    if cells.numeric_share < _NEARLY_ALL:
        return Guess(Id(), "text")
    if cells.share("(?i)^(true|false)$") >= _NEARLY_ALL:
        return Guess(Number(), "true or false")
    if cells.share(r"^0\d+$") > 0:
        return Guess(Id(), "leading zeros")
    if cells.has_fractions:
        return Guess(Number(), "fractions")
    if _named(_ID_WORDS, words[-1:]) and not {"per", "num", "n"} & set(words):
        return Guess(Id(), "integers named like an id")
    if _named(_QUANTITY_WORDS, words):
        return Guess(Number(), "integers named like a quantity")
    finite = np.isfinite(cells.numbers)
    values, which = np.unique(cells.numbers[finite], return_inverse=True)
    if np.abs(values).max(initial=0) > 2**53:
        return Guess(Id(), "integers too large for a quantity", by_spread=True)
    if len(values) > _FEW_VALUES and _evenly_spread(values):
        return Guess(Id(), "many integers, spread evenly", by_spread=True)
    if len(values) > _FEW_VALUES and _erratic(values, np.bincount(which, cells.counts[finite])):
        return Guess(Id(), "many integers, some far commoner than their neighbours", by_spread=True)
    return Guess(Number(), "integers")


def _named(pattern: re.Pattern[str], words: Sequence[str]) -> bool:
    return any(map(pattern.fullmatch, words))


def _evenly_spread(distinct: np.ndarray) -> bool:
    """Serial numbers and hashes fill their range; a quantity thins out towards its extremes."""
    position = (distinct - distinct[0]) / (distinct[-1] - distinct[0])
    return bool(np.abs(position - np.linspace(0, 1, len(distinct))).max() < 0.15)


def _erratic(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Near values of a quantity are about as common, unless it is mostly 0 or in round figures."""
    round_share = counts[distinct % 5 == 0].sum() / counts.sum()
    surprises = np.diff(counts) ** 2 / (counts[1:] + counts[:-1]) > 16  # Four deviations.
    return bool(round_share < 0.4 and surprises.mean() > 0.05)
