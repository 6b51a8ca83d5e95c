"""Reads a stored config as one of today that means the same."""

from collections.abc import Mapping
from typing import Any

from longtail.data.formats.dialect import is_number

# What version 2 would otherwise infer or turn on.
_BY_KIND: dict[str, dict[str, Any]] = {
    "id": {"fold_booleans": False, "usual": False},
    "id_list": {
        "other_separators": (),
        "padding": False,
        "aligned": False,
        "fold_booleans": False,
    },
    "vector": {"scales": ()},
}
_DATA = {"time": False, "weight_unit": 1.0, "limits": {}, "per_file": (), "backslashes": False}
_TRAIN = {"calibrate": False, "learn_held_out": False}
# What a run went without, if its config has no `fade`.
_RECIPE: dict[str, dict[str, Any]] = {
    "train": {"average": False, "temper": False, "min_gain": 0.0},
    "tables": {"statistics": ()},
    "optimizer": {"fade": 0.0},
}


def upgraded(config: Any) -> Any:
    """Upgrades a run's config, and returns any other as it is."""
    # A run's config still repeats that run. One that a person wrote gets today's defaults.
    if not isinstance(config, Mapping) or config.get("format_version") not in (1, 2):
        return config
    sections = {key: config.get(key, {}) for key in ("data", "features", *_RECIPE)}
    found = {**config, "format_version": 2}
    if (
        not all(isinstance(s, Mapping) for s in sections.values())
        or "rates" not in sections["data"]
    ):
        return found
    if "fade" not in sections["optimizer"] and "precision" in sections["train"]:  # It is resolved.
        found |= {key: {**without, **sections[key]} for key, without in _RECIPE.items()}
        found["optimizer"] |= _first_sums(sections["optimizer"])
    if isinstance(model := config.get("model"), Mapping) and model.get("negatives") == "in_batch":
        found["model"] = {"correct": False, **model}
    if config["format_version"] == 2:
        return found
    data, train = sections["data"], found.get("train", {})
    features = {
        name: {**_BY_KIND.get(str(each.get("kind")), {}), **each}
        if isinstance(each, Mapping)
        else each
        for name, each in sections["features"].items()
    }
    if any(is_number(str(name)) for name in features):  # Its header could pass for a row.
        data = {"header": True, **data}
    return found | {"data": {**_DATA, **data}, "train": {**_TRAIN, **train}, "features": features}


def _first_sums(optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """A feature's own rule is stored without its defaults, of which one has changed."""
    match optimizer:
        case {"tables": {"name": usual}, "features": dict(features)}:
            own = {"adagrad", "rowwise_adagrad", "adagrad_decay"} - {str(usual)}
            rules = {
                feature: {"initial_accumulator_value": 1e-10, **rule}
                for feature, rule in features.items()
                if isinstance(rule, Mapping) and str(rule.get("name")) in own
            }
            return {"features": features | rules}
    return {}
