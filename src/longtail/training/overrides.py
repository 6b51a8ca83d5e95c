"""Build a run config from layers: a TOML file, flags and `key=value` assignments."""

import functools
import json
import tomllib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from longtail.data.settings import suggest
from longtail.errors import InvalidValueError
from longtail.files import PathLike, opened
from longtail.training.config import RunConfig

Layer = Mapping[str, Any]

_TAGS = ("name", "kind")  # Keys whose value decides which other keys their table may have.
_DEFAULTS: Layer = {"data": {}, "model": {"name": "deepfm"}}


def build_config(*layers: Layer) -> RunConfig:
    """Merge the layers, later over earlier, and check the result. None sets nothing."""
    merged = functools.reduce(_merge, layers, dict(_DEFAULTS))
    try:
        return RunConfig.model_validate(merged)
    except ValidationError as error:
        raise InvalidValueError(_explain(error.errors()[0])) from None


def read_layer(path: PathLike) -> Layer:
    """The settings in a TOML file, which may be at a URL."""
    try:
        with opened(path) as file:
            return tomllib.loads(file.read().decode("utf-8-sig"))
    except OSError as error:
        reason = error.strerror or type(error).__name__
        raise InvalidValueError(f"the config {path} cannot be read: {reason}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InvalidValueError(f"{path} is not valid TOML: {error}") from None


def parse_assignment(text: str) -> Layer:
    """`a.b=value`, as a line of TOML. A value that is not TOML is taken as a string."""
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


def _merge(base: Layer, over: Layer) -> dict[str, Any]:
    retagged = any(
        isinstance(over.get(tag), str) and base.get(tag, over[tag]) != over[tag] for tag in _TAGS
    )
    merged = {} if retagged else dict(base)
    for key, value in over.items():
        if isinstance(value, Mapping):
            below = merged.get(key)
            merged[key] = _merge(below if isinstance(below, Mapping) else {}, value)
        elif value is not None:
            merged[key] = value
    return merged


def _explain(error: ErrorDetails) -> str:
    path, known = _follow(error["loc"])
    key, context = ".".join(path), error.get("ctx", {})
    match error["type"]:
        case "extra_forbidden":
            return f"there is no setting {key!r}; {suggest(path[-1], known)}"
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
            return f"the config has format version {error['input']!r}, not 1; upgrade Longtail"
    return f"{key} cannot be {error['input']!r}: {error['msg'][0].lower()}{error['msg'][1:]}"


def _follow(location: tuple[int | str, ...]) -> tuple[list[str], list[str]]:
    """The path as a user writes it (pydantic's has union tags), and the keys beside its end."""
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
    return path, known
