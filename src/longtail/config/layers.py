"""Build a run config from layers: a TOML file, flags and `key=value` assignments."""

import difflib
import functools
import json
import os
import re
import tomllib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from longtail.config.run import RunConfig
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.files import PathLike, opened
from longtail.settings import Settings
from longtail.wording import closest, suggest

Layer = Mapping[str, Any]
_Config = TypeVar("_Config", bound=RunConfig)

_TAGS = ("name", "kind")  # Keys whose value decides which other keys their table may have.
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")  # In a section, and in a dataclass.
_RATES = ("lr", "learning_rate")
_SEVERAL_RATES = (
    "each part has its own learning rate: 'optimizer.dense.lr' for the network, "
    "'optimizer.tables.lr' for the vectors and 'optimizer.wide.lr' for first-order weights"
)
_FOR_EVENTS = {
    "model": {"name": "sasrec"},
    "tables": {"dim": 64},
    "optimizer": {"fade": 0.0},
}
_DSSM_FOR_EVENTS = {"model": {"hidden": [], "negatives": "in_batch", "gamma": 8.0}}
_FLAGS = {
    "data": "data.train",
    "label": "data.labels",
    "model": "model.name",
    "seed": "seed",
    "warm_start": "warm_start",
    "memory": "storage.memory",
    "follow": "online.follow",
    "publish": "publish.bundle",
    "publish_every": "publish.every",
    "publish_anyway": "publish.anyway",
    "from_last_good": "publish.from_last_good",
    "quantize": "publish.quantize",
    "ray": "ray.address",
    **{name: f"ray.{name}" for name in ("workers", "servers")},
    **{name: f"data.{name}" for name in ("valid", "ignore", "format", "skip_bad_rows")},
    **{name: f"data.{name}" for name in ("regression", "positive", "weight", "time", "only")},
    **{name: f"data.{name}" for name in ("join", "user", "item")},
    **{name: f"train.{name}" for name in ("epochs", "batch_size", "checkpoint_every", "device")},
}


def merged(*layers: Layer) -> dict[str, Any]:
    """Merges layers, with later ones overriding earlier ones. A value of None sets nothing."""
    return functools.reduce(_merge, layers, {"data": {}})


def build_config(*layers: Layer) -> RunConfig:
    """Merges the layers, and checks the result."""
    return validated(RunConfig, *layers)


def validated(kind: type[_Config], *layers: Layer) -> _Config:
    """Merges the layers into a checked config of type `kind`. A mistake is reported by its key."""
    settings = merged(*layers)
    if isinstance(data := settings["data"], dict) and data.get("user") and not data.get("labels"):
        settings = _under(settings, _FOR_EVENTS if kind is RunConfig else {})
        if isinstance(model := settings.get("model"), dict) and model.get("name") == "dssm":
            settings = _under(settings, _DSSM_FOR_EVENTS)
    if isinstance(model := settings.get("model"), dict):
        # Only now, or a later name would drop the keys of a section that had named no model.
        model.setdefault("name", RunConfig.model_fields["model"].default.name)
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        # A mistyped key comes first, since it may be why another is missing.
        first = min(error.errors(), key=lambda one: one["type"] not in _UNKNOWN)
        raise InvalidValueError(_explain(first)) from None


def _under(settings: Any, defaults: Layer) -> Any:
    """Fills in the keys that the settings lack."""
    if not isinstance(settings, dict) or not isinstance(defaults, dict):
        return settings
    return defaults | {key: _under(value, defaults.get(key, ())) for key, value in settings.items()}


def read_layer(path: PathLike) -> Layer:
    """Reads the settings in a TOML file, which may be at a URL."""
    try:
        with opened(path) as file:
            return tomllib.loads(file.read().decode("utf-8-sig"))
    except OSError as error:
        reason = error.strerror or type(error).__name__
        raise InvalidValueError(f"the config {path} cannot be read: {reason}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InvalidValueError(f"{path} is not valid TOML: {error}") from None


def parse_assignment(text: str) -> Layer:
    """Parses `a.b=value` as a line of TOML. A value that is not TOML is taken as a string."""
    key, equals, value = text.partition("=")
    for literal in (value, json.dumps(value, ensure_ascii=False)) if equals else ():
        try:
            return tomllib.loads(f"{key} = {literal}")
        except tomllib.TOMLDecodeError:
            continue
    raise InvalidValueError(
        f"--set {text!r} is not key=value; write it like tables.dim=32, "
        "or 'features.\"unusual name\".kind=id'"
    )


def flags_layer(flags: Mapping[str, Any]) -> Layer:
    """Turns flags of `longtail train`, given by their names in Python, into a layer."""
    for name in flags.keys() - _FLAGS.keys():
        hint = f"did you mean settings={{{key!r}: ...}}?" if (key := _elsewhere(name)) else None
        hint = f"in settings, {_SEVERAL_RATES}" if name in _RATES else hint
        raise InvalidTypeError(f"train has no argument {name!r}; {hint or suggest(name, _FLAGS)}")
    values = dict(flags)
    if isinstance(model := values.get("model"), type):
        values["model"] = f"{model.__module__}:{model.__qualname__}"
    if not isinstance(positive := values.get("positive"), Mapping | None):
        values["positive"] = _positive_values(positive, values.get("label"))
    return settings_layer({_FLAGS[name]: value for name, value in values.items()})


def settings_layer(settings: Mapping[str, Any]) -> Layer:
    """Makes a layer of settings whose outermost keys may be dotted, as in `{"tables.dim": 32}`."""
    if not isinstance(settings, Mapping):
        raise InvalidTypeError(
            f"settings must be a dict such as {{'tables.dim': 32}}, not {settings!r}"
        )
    layer: dict[str, Any] = {}
    for key, value in settings.items():
        path, nest = [], parse_assignment(f"{key}=0")
        while isinstance(nest, Mapping):
            [(name, nest)] = nest.items()
            path.append(name)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        layer = _merge(
            layer, functools.reduce(lambda inner, name: {name: inner}, path[::-1], value)
        )
    return layer


def _positive_values(given: Any, labels: Any) -> dict[str, Any]:
    """Parses `--positive` by label. `VALUE` stands for every label, and `LABEL=VALUE` for one."""
    labels = [labels] if isinstance(labels, str) else list(labels or ())
    if not labels:
        raise InvalidValueError("--positive needs --label; in a config, set data.positive.LABEL")
    values: dict[str, Any] = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        label, equals, value = str(each).partition("=")
        values |= {label: value} if equals and label in labels else dict.fromkeys(labels, each)
    return values


def _merge(base: Layer, over: Layer) -> dict[str, Any]:
    retagged = any(
        isinstance(over.get(tag), str) and base.get(tag, over[tag]) != over[tag] for tag in _TAGS
    )
    result = {} if retagged else dict(base)
    for key, value in over.items():
        if isinstance(value, Mapping):
            below = result.get(key)
            result[key] = _merge(below if isinstance(below, Mapping) else {}, value)
        elif value is not None:
            result[key] = value
    return result


def _explain(error: ErrorDetails) -> str:
    path, known, node = _follow(error["loc"])
    key, context, given = ".".join(path), error.get("ctx", {}), error["input"]
    match error["type"]:
        case kind if kind in _UNKNOWN:
            return f"there is no setting {key!r}; {_instead(path, known)}"
        case "tuple_type" | "list_type":
            return f"{key} cannot be {given!r}; give a list in brackets, as in {key}=[A, B]"
        case "model_type" | "dataclass_type" | "model_attributes_type" | "dict_type":
            tags = [f"{tag}={given!r}" for tag in _TAGS if tag in _keys(node)]
            example = tags[0] if tags and isinstance(given, str) else "KEY=VALUE"
            return f"{key} cannot be {given!r}, since it is a section; set {key}.{example}"
        case "union_tag_invalid":
            choices = [tag.strip(" '") for tag in context["expected_tags"].split(",")]
            tag = context["discriminator"].strip("'")
            return f"{key}.{tag} cannot be {context['tag']!r}; {suggest(context['tag'], choices)}"
        case "union_tag_not_found":
            return f"the section {key!r} needs the key {context['discriminator']}"
        case "missing" if len(path) > 1 and not path[-1].isdigit():
            return f"the section {'.'.join(path[:-1])!r} needs the key {path[-1]!r}"
        case "value_error":
            return f"{key}: {context['error']}" if len(path) > 1 else str(context["error"])
        case _ if key == "format_version":
            return f"the config has format version {given!r}, not 1 or 2; upgrade Longtail"
        case "literal_error":
            choices = re.findall(r"'([^']*)'", context["expected"])
            return f"{key} cannot be {given!r}; {suggest(str(given), choices)}"
    return f"{key} cannot be {given!r}: {error['msg'][0].lower()}{error['msg'][1:]}"


def _instead(path: list[str], known: list[str]) -> str:
    """Suggests what an unknown key was meant to be. `known` has the keys of its section."""
    section, name = ".".join(path[:-1]), path[-1]
    if name in _RATES:
        return "did you mean 'lr'?" if "lr" in known else _SEVERAL_RATES
    moved = _elsewhere(name, near=not closest(name, known))
    elsewhere = moved and moved.partition(".")[0] != section
    return f"did you mean {moved!r}?" if elsewhere else suggest(name, known)


def _elsewhere(name: str, *, near: bool = False) -> str | None:
    """Finds the dotted key of a setting with this name, or one `near` it, in any plain section."""
    keys = {
        key: f"{section}.{key}"
        for section, field in RunConfig.model_fields.items()
        for kind in [type(field.default) if section == "model" else field.annotation]
        if isinstance(kind, type) and issubclass(kind, Settings)
        for key in kind.model_fields
        if key not in _TAGS
    }
    found = difflib.get_close_matches(name, keys, 1, 0.8 if near else 1)
    return keys[found[0]] if found else None


def _follow(location: tuple[int | str, ...]) -> tuple[list[str], list[str], Layer]:
    """Resolves an error's location to its path without union tags, sibling keys and schema."""
    schema = RunConfig.model_json_schema()
    node, path, known = schema, [], []
    for step in map(str, location):
        if tags := node.get("discriminator", {}).get("mapping"):
            node = {"$ref": tags[step]}
        else:
            path.append(step)
            known = list(node.get("properties", ()))
            node = node.get("properties", {}).get(step) or node.get("additionalProperties") or {}
        node = node.get("anyOf", [node])[0]  # A section that may be left out.
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
    return path, known, node


def _keys(node: Layer) -> list[str]:
    """Lists the keys that a section has whatever its kind."""
    union = node.get("discriminator")
    return [union["propertyName"]] if union else list(node.get("properties", ()))
