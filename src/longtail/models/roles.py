"""Which features are a history and its target, and which belong to the user or to the item."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from longtail.data.features import Cross, FeatureSpec, IdList
from longtail.errors import InvalidValueError
from longtail.wording import suggest

History = dict[str, str]
"""Lists that describe the same events, such as items and their categories, each to its target."""

_USER_WORDS = re.compile(
    r"(user|customer|member|visitor|viewer|buyer|session|query|device)(s|id)?|uid"
    r"|hist|history|last|recent|previous|prev"
)
_ITEM_WORDS = re.compile(
    r"(item|product|movie|song|track|video|article|doc|document|ad|sku|listing|campaign|creative"
    r"|advertiser|category|cat|cate|brand|genre|tag|title|price|shop|seller|artist|author)(s|id)?"
    r"|categories|iid"
)


def infer_histories(spec: FeatureSpec, model: str) -> tuple[History, ...]:
    """Pairs each list with the id that shares its table. Lists named alike form one history."""
    groups: dict[tuple[str, ...], list[History]] = {}
    for name in _lists(spec):
        if target := spec.target_of(name):
            stems = [word[:3] for word in _words(target)]
            rest = tuple(word for word in _words(name) if word[:3] not in stems)
            alike = groups.setdefault(rest, [{}])
            if target in alike[-1].values():
                alike.append({})
            alike[-1][name] = target
    if groups:
        return tuple(history for alike in groups.values() for history in alike)
    if not (lists := _lists(spec)):
        raise InvalidValueError(
            f"{model} needs a history, which is a list of ids, and no feature is one; set "
            "features.COL.kind='id_list' and its separator, or choose a model such as deepfm"
        )
    raise InvalidValueError(
        f"{model} needs a history and its target, and no list shares its table with an id; "
        f"if {lists[0]!r} holds earlier values of the column ITEM, set features.{lists[0]}="
        "{kind='id_list', pooling='sequence', table='ITEM'}, "
        f"or to keep their tables apart, model.histories={{{lists[0]}='ITEM'}}"
    )


def check_histories(histories: Sequence[History], spec: FeatureSpec) -> None:
    """Raises unless each is a list, named once, with a target that has ids and is no history."""
    names = [name for history in histories for name in history]
    _require("model.histories", names, _lists(spec), "a list of ids")
    if twice := [name for name in names if names.count(name) > 1]:
        raise InvalidValueError(f"model.histories names {twice[0]!r} twice; give it one target")
    targets = [target for history in histories for target in history.values()]
    others = [name for name in spec.keyed if name not in names]
    _require("model.histories", targets, others, "a feature that can be a target")


def infer_sides(
    spec: FeatureSpec, user: Collection[str] | None, item: Collection[str] | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Splits the features between user and item. Given only one side, the other has the rest."""
    _require("model.user", user or (), spec.features, "a feature")
    _require("model.item", item or (), spec.features, "a feature")
    if both := [name for name in user or () if name in (item or ())]:
        raise InvalidValueError(f"{both[0]!r} is in model.user and model.item; choose one side")
    if (user is None) == (item is None):
        of_item = _guess_sides(spec)
    else:
        of_item = dict.fromkeys(spec.features, item is None)
    of_item |= dict.fromkeys(user or (), False) | dict.fromkeys(item or (), True)
    _place_crosses(spec, of_item, given=[*(user or ()), *(item or ())])
    users = tuple(name for name in spec.features if not of_item[name])
    items = tuple(name for name in spec.features if of_item[name])
    if not users or not items:
        raise InvalidValueError(
            f"dssm needs features of both a user and an item, and has none of the "
            f"{'item' if users else 'user'}; set model.item to a list of the item's features, "
            f"some but not all of {', '.join(map(repr, list(spec.features)[:20]))}"
        )
    return users, items


def _guess_sides(spec: FeatureSpec) -> dict[str, bool]:
    """Guesses whether each feature is the item's. Context, such as the hour, goes with the user."""
    histories = {name: spec.target_of(name) for name in _lists(spec) if spec.target_of(name)}

    def is_of_item(name: str) -> bool:
        if name in histories or name in spec.sequences:
            return False
        words = _words(name)
        if any(map(_USER_WORDS.fullmatch, words)):
            return False
        return name in histories.values() or any(map(_ITEM_WORDS.fullmatch, words))

    return {name: is_of_item(name) for name in spec.features}


def _place_crosses(spec: FeatureSpec, of_item: dict[str, bool], given: Collection[str]) -> None:
    crosses = [name for name, feature in spec.features.items() if isinstance(feature, Cross)]
    columns: Mapping[str, bool] = {
        column: of_item[name]
        for name in spec.features
        if name not in crosses
        for column in spec.columns_of(name)
    }
    for name in crosses:
        sides = {columns[column] for column in spec.columns_of(name) if column in columns}
        if len(sides | ({of_item[name]} if name in given else set())) > 1:
            raise InvalidValueError(
                f"the cross {name!r} would bring columns of the user and of the item into one "
                "tower; remove it, or choose a model such as dcnv2"
            )
        of_item[name] = sides.pop() if sides else of_item[name]


def _require(key: str, names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            hint = suggest(name, known) if known else "the data has none"
            raise InvalidValueError(f"{key} names {name!r}, which is not {what}; {hint}")


def _lists(spec: FeatureSpec) -> list[str]:
    return [name for name, feature in spec.features.items() if isinstance(feature, IdList)]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
