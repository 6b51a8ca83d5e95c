"""Which of a source's columns are left out, spoken for by a config, or free to be inferred."""

import fnmatch
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from longtail.data.features import Cross, Feature, Id, column_of
from longtail.data.inference.guess import Guess
from longtail.data.options import DataOptions
from longtail.errors import InvalidValueError
from longtail.wording import listed, suggest

MOST_FIELDS = 1024
MOST_COLUMNS = 2500
GIVEN, INHERITED = "set in the config", "inherited"

ROW_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # As pandas writes its index.


class Offered(Protocol):
    """Some columns, as a `Source` has them."""

    @property
    def columns(self) -> list[str]: ...

    def find(self, name: str) -> str | None: ...

    def require(self, columns: Sequence[str]) -> None: ...


def check_width(source: object, columns: Sequence[str]) -> None:
    """Refuse to make a feature of each of too many columns, before any of them is read."""
    objects = Counter(name[: dot.start()] for name in columns for dot in re.finditer(r"\.", name))
    if crowded := [name for name, fields in objects.items() if fields > MOST_FIELDS]:
        name = max(crowded, key=len)
        keys = [each.removeprefix(f"{name}.") for each in columns if each.startswith(f"{name}.")]
        raise InvalidValueError(
            f"{source}: the object {name!r} has over {MOST_FIELDS:,} different keys, such as "
            f"{listed(keys[:3])}, and each would be a feature of its own; write it as a list, like "
            f'["key:0.5", ...], or pass --ignore {name!r}'
        )
    if len(columns) > MOST_COLUMNS:
        raise InvalidValueError(
            f"{source} has over {MOST_COLUMNS:,} columns, such as {listed(columns[-3:])}, and each "
            "would be a feature of its own; name those to use with --only, or join numbers, or "
            "keys that are ids, into one column of lists"
        )


def matching(name: str, columns: Collection[str]) -> list[str]:
    """The columns that a name stands for: itself, the fields of an object, or a pattern's."""
    if name in columns:
        return [name]
    return [c for c in columns if c.startswith(f"{name}.") or fnmatch.fnmatchcase(c, name)]


def by_pattern(given: Mapping[str, Feature], columns: Collection[str]) -> dict[str, Feature]:
    """With a name such as `onehot_*` replaced by the columns that it matches and nothing names."""
    found: dict[str, Feature] = {}
    for name, feature in given.items():
        is_pattern = name not in columns and not _is_view(feature) and re.search(r"[*?[]", name)
        matches = matching(name, columns) if is_pattern else []
        found |= (
            {each: feature for each in matches if each not in given} if matches else {name: feature}
        )
    return found


def left_out(source: Offered, options: DataOptions, optional: Collection[str]) -> dict[str, str]:
    """The columns that are no features, as the source spells them, each with its use.

    Args:
        optional: names that need not be the source's.
    """

    def named(names: Iterable[str], purpose: str) -> list[str]:
        found = []
        for name in names:
            matches = matching(source.find(name) or name, source.columns)
            if not matches and name not in optional:
                hint = suggest(name, source.columns)
                raise InvalidValueError(f"{source} has no column {name!r} {purpose}; {hint}")
            found += matches
        return found

    uses = {
        name: "left out: the row's index" for name in source.columns if ROW_INDEX.fullmatch(name)
    }
    if options.only:
        wanted = set(named(options.only, "for --only"))
        uses |= {name: "left out: not in --only" for name in source.columns if name not in wanted}
    uses |= dict.fromkeys(named(options.ignore, "to ignore"), "left out: ignored")
    if options.weight is not None:
        uses[source.find(options.weight) or ""] = "weight: of each row"
    return uses | {source.find(name) or "": "label: to be predicted" for name in options.labels}


def columns_of(name: str, known: Mapping[str, Guess]) -> list[str]:
    """The raw columns that a feature reads itself."""
    feature = known[name].feature if name in known else Id()
    if isinstance(feature, Cross):
        return [part for part in feature.columns if part not in known]
    weights = getattr(feature, "weights", None)
    return [column_of(name, feature), *([] if weights is None else [weights])]


def spoken_for(
    source: Offered,
    uses: Mapping[str, str],
    given: Mapping[str, Feature],
    inherited: Mapping[str, Feature],
) -> dict[str, Guess]:
    """The features that are given, and the inherited ones whose columns are still in use."""
    taken = {name for name in uses if not ROW_INDEX.fullmatch(name)}
    old = {name: Guess(feature, INHERITED) for name, feature in inherited.items()}
    gone = {None, *taken}
    known = {n: old[n] for n in old if not gone & set(map(source.find, columns_of(n, old)))}
    for name, (feature, *_) in list(known.items()):
        parts = feature.columns if isinstance(feature, Cross) else ()
        if any(part in old and part not in known for part in parts):
            del known[name]
    for name, feature in by_pattern(given, source.columns).items():
        if source.find(name) in taken and not _is_view(feature):
            continue
        if name not in known or known[name].feature.kind != feature.kind:
            known[name] = Guess(feature, GIVEN)
            continue
        changes = {key: getattr(feature, key) for key in feature.model_fields_set}
        if (changed := inherited[name].model_copy(update=changes)) != inherited[name]:
            known[name] = Guess(changed, f"{INHERITED}, and {GIVEN}")
    source.require([column for name in known for column in columns_of(name, known)])
    return known


def free_columns(source: Offered, uses: Collection[str], known: Mapping[str, Guess]) -> list[str]:
    """The columns that are still to become features."""
    own = (name for name, guess in known.items() if not isinstance(guess.feature, Cross))
    used = {*uses, *known, *(source.find(c) for name in own for c in columns_of(name, known))}
    free = [name for name in source.columns if name not in used]
    if free or known:
        return free
    raise InvalidValueError(f"{source} has only labels and ignored columns; a model needs features")


def in_order(
    source: Offered, names: list[str], first: Sequence[str], *, inferring: bool
) -> list[str]:
    """Inherited features keep their order, and so do those of a complete config."""
    if inferring:
        places = {name: place for place, name in enumerate(source.columns)}
        names = sorted(names, key=lambda name: places.get(name, len(places)))
    places = {name: place for place, name in enumerate(first)}
    return sorted(names, key=lambda name: places.get(name, len(places)))


def _is_view(feature: Feature) -> bool:
    """Whether it names its columns itself, so that its own name is not a column's."""
    return isinstance(feature, Cross) or feature.column is not None
