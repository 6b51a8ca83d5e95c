"""What `longtail inspect` tells of a trained model's tables, and of one id in them."""

from typing import NamedTuple

import longtail as lt
from longtail.config.compact import DynamicDimOptions
from longtail.config.run import ResolvedConfig
from longtail.config.tables import FeatureTable
from longtail.data.features import FeatureSpec
from longtail.errors import InvalidValueError
from longtail.models.recommender import Recommender
from longtail.table.info import KeyInfo
from longtail.table.state import state_of
from longtail.wording import suggest

HEADINGS = ("table", "dim", "dtype", "rows", "pending", "admitted", "evicted", "bytes")
_NOT_IDS = {
    "number": "a number's keys are its buckets, not its values",
    "timestamp": "a timestamp's keys stand for its parts, such as the hour, not for times",
    "cross": "a cross's keys are hashes of its columns' keys",
}


class Entry(NamedTuple):
    """A table, with the feature that it serves and that feature's settings."""

    name: str
    table: lt.Table
    feature: str
    settings: FeatureTable


def find(config: ResolvedConfig, model: Recommender, name: str | None = None) -> list[Entry]:
    """Finds all tables, or the one of that name, or else those of the feature of that name."""
    entries = [
        Entry(str(table.name), table, feature, settings)
        for feature, settings in config.table_settings.items()
        for table in model.tables_of(feature)
    ]
    if name is None:
        return entries
    found = [e for e in entries if e.name == name] or [e for e in entries if e.feature == name]
    if not found:
        if name in model.features:
            raise InvalidValueError(
                f"the feature {name!r} has no table of its own; `longtail inspect RUN` lists them"
            )
        known = dict.fromkeys([*model.features, *(entry.name for entry in entries)])
        raise InvalidValueError(f"the run has no table {name!r}; {suggest(name, known)}")
    return found


def summary(entry: Entry) -> list[str]:
    """Formats a table's counts, as a cell for each of `HEADINGS`."""
    stats = entry.table.stats()
    counts = [f"{stats[heading]:,}" for heading in HEADINGS[3:]]
    return [entry.name, str(entry.table.dim), entry.table.dtype, *counts]


def about_key(entry: Entry, raw: str, spec: FeatureSpec) -> dict[str, str]:
    """Describes the standing of the id `raw` in one table, as labelled facts."""
    key = int(lt.keys([raw])[0])
    row = entry.settings.compact.shared_row(entry.name, key)
    info, clock = entry.table.describe(key if row is None else row), entry.table.stats().clock
    facts = {
        "table": entry.name,
        "key": str(key) if raw == str(key) else f"{key} (from {raw!r})",
        "note": _NOT_IDS.get(spec.features[entry.feature].kind),
        "text": info.text,
        "row": None if row is None else f"{row}, shared by all the ids that map to it",
        "admitted": "yes" if info.admitted else f"no: {_why_not(entry, info)}",
        "count": f"{info.count:,}" + " (a Bloom filter's estimate)" * info.estimated,
        "last update": _last_update(info, clock),
        "vector": "none" if info.vector is None else " ".join(map(str, info.vector)),
    }
    return {label: fact for label, fact in facts.items() if fact is not None}


def _last_update(info: KeyInfo, clock: int) -> str:
    if info.last_step is None:
        return "none"
    if not info.admitted:
        return f"none; last counted in step {info.last_step:,} of {clock:,}"
    return f"step {info.last_step:,} of {clock:,}" if info.last_step else "none since it was loaded"


def _why_not(entry: Entry, info: KeyInfo) -> str:
    table, compact = entry.table, entry.settings.compact
    if not table.trainable:
        return "the table is frozen, and was given no vector for it"
    if isinstance(compact, DynamicDimOptions) and not entry.name.endswith((".block0", ".wide")):
        return f"it has not been trained on with a count that earns this block{_or_gone(table)}"
    if table.admit is None or not info.count:
        reason = f"training had not seen it by step {table.stats().clock:,}{_or_gone(table)}"
    elif info.count < table.admit.min_count:
        reason = f"its count is below the min_count of {table.admit.min_count:,}"
    else:
        reason = "it was counted under a higher min_count, and gets its row when it is next seen"
    shares = compact.kind == "adaptive" and not entry.name.endswith(".shared")
    return f"{reason}; it reads a row of {entry.name}.shared" if shares else reason


def _or_gone(table: lt.Table) -> str:
    """Words the ways in which a table may have lost an id, since it keeps no record of that."""
    admit, evict, others = table.admit, state_of(table).options.evict, []
    if table.stats().evicted:
        others.append(", or its row was evicted")
    if admit and (isinstance(admit, lt.admit.Bloom) or admit.max_pending or evict):
        others.append(", or the filter has forgotten its count")
    return "".join(others)
