"""Works out what each argument of a user's model carries, and completes its features."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from longtail.data.features import Feature, FeatureSpec, Id, IdList, Vector, column_of
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.exporting.calls import Call
from longtail.exporting.signature import Argument, Role, is_jagged
from longtail.nn.collection import EmbeddingBagCollection
from longtail.nn.jagged import as_jagged
from longtail.wording import suggest

_FEATURE: TypeAdapter[Feature] = TypeAdapter(Feature)


def raw_columns(spec: FeatureSpec, arguments: Sequence[Argument]) -> dict[str, Any] | None:
    """Recovers the example's raw columns, or None if it cannot, as from a normalised number."""
    by_role = {(one.feature, one.role): one for one in arguments}
    columns: dict[str, Any] = {}
    for argument in (one for one in arguments if one.role not in ("offsets", "weights", "lengths")):
        if argument.role == "jagged":
            cells = _bags_of(argument.example)
        else:
            cells = {argument.name: _cells(argument, by_role)}
        for name in cells.keys() & spec.features.keys():
            feature = spec.features[name]
            if cells[name] is None or not isinstance(feature, Id | IdList | Vector):
                return None
            if isinstance(feature, IdList) and argument.role != "text":
                longest = max(
                    (len(cell) for cell in cells[name] if isinstance(cell, list)), default=0
                )
                if feature.weighted or longest > (feature.max_length or longest):
                    return None
            bagged = argument.role == "jagged" and isinstance(feature, Id)
            if bagged and any(len(bag) > 1 for bag in cells[name]):
                return None
            lone = [bag[0] if bag else None for bag in cells[name]] if bagged else cells[name]
            columns[column_of(name, feature)] = lone
    return columns if columns.keys() >= set(spec.columns) else None


def _cells(argument: Argument, by_role: dict[Any, Argument]) -> list[Any] | None:
    if isinstance(argument.example, list):
        values: list[Any] = argument.example
    else:
        values = argument.array.tolist()
    if offsets := by_role.get((argument.name, "offsets")):
        bounds = offsets.array.tolist() + ([] if offsets.closed else [len(values)])
        return [values[start:end] for start, end in pairwise(bounds)]
    if argument.role == "text" or not argument.shape:
        return values
    if argument.shape != argument.array.shape[1:]:
        return None
    if argument.shape == (1,) or argument.role == "numbers":
        flat = argument.array.reshape(len(values), -1)
        return list(flat[:, 0].tolist() if flat.shape[1] == 1 else flat.tolist())
    if lengths := by_role.get((argument.name, "lengths")):
        counts = lengths.array.ravel().tolist()
        padded = all(
            set(row[n:]) <= {argument.padding or 0} for row, n in zip(values, counts, strict=True)
        )
        return [row[:n] for row, n in zip(values, counts, strict=True)] if padded else None
    return values


def _bags_of(batch: Any) -> dict[str, Any]:
    jagged = as_jagged(batch)
    bags = [jagged.values[start:end].tolist() for start, end in pairwise(jagged.offsets.tolist())]
    size = jagged.batch_size
    return {name: bags[i * size : (i + 1) * size] for i, name in enumerate(jagged.features)}


def assign(
    arguments: Sequence[Argument], calls: Sequence[Call], features: Any
) -> tuple[FeatureSpec, list[str]]:
    """Gives every argument its role. Returns the completed features, and that of each call."""
    given = _settings(features)
    if isinstance(features, list | tuple):
        _refuse_encoded(arguments)
    for call in calls:
        _note_call(call, given)
    for argument in arguments:
        if argument.name in given and not is_jagged(argument.example):
            looked_up = any(call.keys is argument for call in calls)
            _note_feature(argument, given[argument.name], looked_up)
            _note_digits(argument, given)
    used: set[str] = set()
    for argument in (one for one in arguments if one.role is None):
        if isinstance(features, FeatureSpec) and _is_all_numbers(argument, features):
            _set(argument, "all numbers", "", (features.width,))
            used.update(features.numbers)
        else:
            _note_lengths(argument, arguments, given)
    used.update(name for argument in arguments for name in (argument.feature, argument.digits))
    used.update(name for call in calls for name in getattr(call.module, "tables", ()))
    for name in given.keys() - used:
        hint = suggest(name, [argument.name for argument in arguments])
        raise InvalidValueError(f"no argument of forward carries the feature {name!r}; {hint}")
    names = [_feature_of(call, number, given) for number, call in enumerate(calls)]
    return _spec(given), names


def _spec(given: Mapping[str, Mapping[str, Any]]) -> FeatureSpec:
    try:
        return FeatureSpec(
            features={name: _FEATURE.validate_python(one) for name, one in given.items()}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise InvalidValueError(f"features are wrong at {where}: {problem['msg']}") from None


def _settings(features: Any) -> dict[str, dict[str, Any]]:
    features = features.features if isinstance(features, FeatureSpec) else features
    if isinstance(features, list | tuple):
        features = {name: {} for name in features}
    if not isinstance(features, Mapping) or not features:
        raise InvalidTypeError(f"features must be names, or map names to kinds, not {features!r}")
    settings: dict[str, dict[str, Any]] = {}
    for name, one in features.items():
        one = one.model_dump(exclude_none=True) if hasattr(one, "model_dump") else one
        if not isinstance(one, str | Mapping):
            raise InvalidTypeError(f"the feature {name!r} must be a kind or a dict, not {one!r}")
        settings[name] = {"kind": one} if isinstance(one, str) else dict(one)
    return settings


def _refuse_encoded(arguments: Sequence[Argument]) -> None:
    """Refuses an argument from `lt.Batches`, for features that are given only by name."""
    # A server would take a raw number or time for the key of its bucket.
    for argument in arguments:
        if getattr(argument.example, "_encoded", False):
            raise InvalidValueError(
                f"{argument.name!r} came from lt.Batches, and names do not tell how it made its "
                "keys; pass features=batches.spec"
            )


def _is_all_numbers(argument: Argument, spec: FeatureSpec) -> bool:
    """Whether it is the `numbers` of a batch from `lt.Batches`."""
    return argument.name == "numbers" and argument.array.shape[1:] == (spec.width,)


def _note_call(call: Call, given: dict[str, dict[str, Any]]) -> None:
    if isinstance(call.module, EmbeddingBagCollection):
        call.keys.role = "jagged"
        for name in call.module.tables:
            _feature(name, given).setdefault("kind", "id_list")
        weighted = any(
            given[n].keys() & {"weights", "weight_separator"} for n in call.module.tables
        )
        if as_jagged(call.keys.example).weights is not None and not weighted:
            raise InvalidValueError(
                f"{call.keys.name!r} has weights, but no feature says where they come from; "
                "give one {'kind': 'id_list', 'weights': COLUMN}"
            )
        return
    name = call.keys.name
    settings = _feature(name, given)
    if hasattr(call.module, "feature"):
        if call.keys.array.ndim != 1:
            raise InvalidValueError(f"{name!r} must have one value for each row")
        text = isinstance(call.module.feature, IdList)
        settings["kind"] = "id_list" if text else "number"
        _set(call.keys, "text" if text else "numbers", name)
        return
    padding = call.pooler.padding
    call.keys.padding = call.keys.padding if padding is None else padding
    if call.offsets:
        _set(call.keys, "flat keys", name)
        _set(call.offsets, "offsets", name)
        call.offsets.closed = getattr(call.module, "include_last_offset", False)
    if call.weights:
        _set(call.weights, "weights", name, call.weights.array.shape[1:])
        if "weight_separator" not in settings:
            settings.setdefault("weights", call.weights.name)


def _feature_of(call: Call, number: int, given: dict[str, dict[str, Any]]) -> str:
    """Names a call's feature. A module with its own rule for keys gets a second on the column."""
    name, module = call.keys.name, cast(Any, call.module)
    if hasattr(module, "feature"):
        own = module.feature.model_dump(exclude_none=True)
    elif getattr(module, "_default", None) is not None:
        own = given[name] | {"default": module._default}
    else:
        return name
    given[f"{name}#{number}"] = own | {"column": given[name].get("column", name)}
    return f"{name}#{number}"


def _note_feature(argument: Argument, settings: dict[str, Any], looked_up: bool) -> None:
    if argument.role in ("flat keys", "text"):
        settings.setdefault("kind", "id_list")
        return
    array, kind = argument.array, settings.get("kind")
    shape, floating = array.shape[1:], array.dtype.kind == "f"
    if array.dtype.kind == "b" and kind in ("id", "id_list") and not looked_up:
        raise InvalidValueError(f"{argument.name!r} is true or false; make it a number, not an id")
    plain = kind is None and not looked_up and array.dtype.kind in "biu"
    if kind == "vector" or plain or (floating and kind in (None, "number")):
        _set(argument, "numbers", argument.name, shape)
        if "mean" in settings:
            settings["bucketize"] = False
        else:
            settings |= {"kind": "vector", "size": settings.get("size", math.prod(shape))}
        return
    if kind == "number" and "boundaries" not in settings:
        _set(argument, "numbers", argument.name, shape)
        settings |= {"kind": "vector", "size": math.prod(shape)}
        return
    if len(shape) > 1:
        raise InvalidValueError(
            f"the ids in {argument.name!r} have the shape {array.shape}; a feature is (rows,) or "
            "(rows, length)"
        )
    settings.setdefault("kind", "id_list" if shape and shape != (1,) else "id")
    if settings["kind"] == "number":
        settings["normalize"] = False
    if settings["kind"] == "id_list":
        if not shape:
            raise InvalidValueError(
                f"the list {argument.name!r} must be (rows, length), or go to a bag with offsets"
            )
        shape = (settings.setdefault("max_length", shape[0]),)
    _set(argument, "keys", argument.name, shape)


def _note_digits(argument: Argument, given: dict[str, dict[str, Any]]) -> None:
    """Gives integers that go in as they are a second feature, which keeps them exact."""
    settings = given[argument.name]
    if (
        argument.role == "numbers"
        and settings["kind"] == "vector"
        and argument.array.dtype.kind in "iu"
    ):
        argument.digits = f"{argument.name}#digits"
        given[argument.digits] = {
            "kind": "id_list",
            "column": settings.get("column", argument.name),
            "separator": settings.get("separator", "|"),
        }


def _note_lengths(
    argument: Argument, arguments: Sequence[Argument], given: Mapping[str, Mapping[str, Any]]
) -> None:
    """Finds the list whose lengths an argument holds, or raises."""
    # `history_lengths` belongs to `history`. If there is one list, any name with `len` will do.
    lists = [one.name for one in arguments if given.get(one.name, {}).get("kind") == "id_list"]
    padded = [one.name for one in arguments if one.name in lists and one.role == "keys"]
    named = sorted((name for name in lists if argument.name.startswith(name)), key=len)[-1:]
    owners = named or padded or lists
    if "len" not in argument.name or len(owners) != 1 or is_jagged(argument.example):
        raise InvalidValueError(
            f"a server could not make forward's argument {argument.name!r}; name it in features, "
            "or if it holds the lengths of the list NAME, call it NAME_lengths"
        )
    _set(argument, "lengths", owners[0], argument.array.shape[1:])


def _feature(name: str, given: dict[str, dict[str, Any]]) -> dict[str, Any]:
    if name not in given:
        raise InvalidValueError(f"the model looks up {name!r}; add that name to features")
    return given[name]


def _set(argument: Argument, role: Role, feature: str, shape: tuple[int, ...] = ()) -> None:
    argument.role, argument.feature, argument.shape = role, feature, tuple(shape)
