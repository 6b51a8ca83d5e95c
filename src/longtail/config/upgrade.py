"""Read a config of format version 1 as one of version 2 that means the same."""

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
_TRAIN = {"average": False, "calibrate": False, "learn_held_out": False}


def upgraded(config: Any) -> Any:
    """Upgrades a config of version 1, and returns any other as it is."""
    # A run's config still repeats that run. One that a person wrote gets today's defaults.
    if not isinstance(config, Mapping) or config.get("format_version") != 1:
        return config
    sections = [config.get(key, {}) for key in ("data", "train", "tables", "optimizer", "features")]
    data, train, tables, optimizer, features = sections
    found = {**config, "format_version": 2}
    if not all(isinstance(each, Mapping) for each in sections) or "rates" not in data:
        return found
    features = {
        name: {**_BY_KIND.get(str(each.get("kind")), {}), **each}
        if isinstance(each, Mapping)
        else each
        for name, each in features.items()
    }
    if any(is_number(str(name)) for name in features):  # Its header could pass for a row.
        data = {"header": True, **data}
    return found | {
        "data": {**_DATA, **data},
        "train": {**_TRAIN, **train},
        "tables": {"statistics": (), **tables},
        "optimizer": {"fade": 0.0, **optimizer},
        "features": features,
    }
