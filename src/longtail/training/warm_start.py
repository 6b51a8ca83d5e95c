"""Warm start: begin a run from another run's best model."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from longtail.checkpoint import LoadReport
from longtail.config.layers import Layer, build_config, merged
from longtail.config.run import ResolvedConfig, RunConfig
from longtail.config.storage import StorageOptions
from longtail.data.formats.options import Reading
from longtail.data.options import DataOptions
from longtail.errors import InvalidValueError
from longtail.files import PathLike
from longtail.models.base import Network
from longtail.models.custom import note_named_model
from longtail.models.numeric import build_network
from longtail.models.recommender import Recommender
from longtail.nn import EmbeddingBagCollection
from longtail.run.folder import RunFolder
from longtail.settings import absolute
from longtail.table.discovery import ranks_for
from longtail.table.info import totals
from longtail.table.table import Table
from longtail.training.remap_weights import WeightRemap
from longtail.training.step.local import LocalBackend

_INHERITED = {"seed", "model", "tables", "optimizer"}
_DATA_KEYS = {
    *Reading.model_fields,
    "labels",
    "weight",
    "group",
    "time",
    "time_format",
    "only",
    "join",
    "user",
    "item",
    "skip_bad_rows",
}
_NOT_SHAPE = {
    "dropout",
    "histories",
    "user",
    "item",
    "parents",
    "auxiliary_weight",
    "gamma",
    "correct",
}


def configure(out: PathLike, file: Layer, *flags: Layer) -> RunConfig:
    """Builds a command's config. A warm start fills in the sections that its config file lacks."""
    note_named_model(flags)
    named = [layer["warm_start"] for layer in (file, *flags) if layer.get("warm_start") is not None]
    if not named or not isinstance(named[-1], str) or not named[-1]:
        return build_config(file, *flags)
    start = RunFolder(out).read_start()  # A run that has saved no longer needs its source.
    source = start.source if start else RunFolder(absolute(named[-1])).read_config()
    if source is None:
        return build_config(file, *flags)
    own = merged(file, *flags)
    data = _with_data_of((start.config if start else source).data, own)
    return build_config(
        _inheritance(source, _INHERITED - file.keys()), file, *flags, {"data": data}
    )


def _with_data_of(earlier: DataOptions, own: Layer) -> Layer:
    """Returns the source's settings for reading, labels and columns, where `own` gives none."""
    said, features = own["data"], own.get("features", {})
    if not isinstance(said, Mapping) or not isinstance(features, Mapping) or "rates" in said:
        return {}  # It is a mistake that is reported later, or the whole config of a run.

    def names(key: str) -> list[Any]:
        return list(value) if isinstance(value := said.get(key, ()), list | tuple) else [value]

    layer = earlier.model_dump(mode="json", include=_DATA_KEYS - said.keys())
    if "time" in said or not earlier.time:
        layer |= dict.fromkeys({"time", "time_format"} - said.keys())
    labels = names("labels") or earlier.labels
    binary = [n for n in labels if n not in (*names("regression"), *said.get("positive", ()))]
    layer["positive"] = {name: value for name, value in earlier.positive.items() if name in binary}
    if said.get("ignore") != []:
        wanted = [*labels, *features, *names("only")]
        kept = [name for name in earlier.ignore if name not in wanted]
        layer["ignore"] = [*kept, *(name for name in names("ignore") if name not in kept)]
    return layer


def _inheritance(source: ResolvedConfig, sections: set[str]) -> Layer:
    layer = source.model_dump(mode="json", include=sections)
    for fitted in ("auto_shrink", "schedule"):  # They were fitted to the source's run.
        layer.get("optimizer", {}).pop(fitted, None)
    layer.get("tables", {}).pop("statistics", None)  # `with_statistics` keeps those that remain.
    if "model" in sections:
        model = source.model if source.data.is_events else source.model.unresolved(source.spec)
        layer["model"] = model.model_dump(
            mode="json", exclude={"item"} if source.data.is_events else None
        )
    for part in sections & {"tables", "optimizer"}:
        own = layer[part]["features"]
        layer[part]["features"] = {name: own[name] for name in own if name in source.features}
    return layer


def take_over(source: ResolvedConfig, config: ResolvedConfig, backend: LocalBackend) -> LoadReport:
    """Load into a new backend all that still means the same, and report what that was."""
    _check_label_order(source, config)
    old = LocalBackend(source.model_copy(update={"storage": StorageOptions()}), config.warm_start)
    report = _load(source, config, old, backend.model)
    report.new += _changed_rules(source, config, wide=bool(old.model.wide and backend.model.wide))
    if _shape(source) == _shape(config):
        options = config.model.resolved(config.spec, backend.model.schema.tasks)
        build = functools.partial(build_network, options)
        remap = WeightRemap(old.model.net, backend.model.net, build)
        carried = _take_network(old.model.net, backend.model.net, remap, report)
        if type(old.optimizers[-1]) is type(backend.optimizers[-1]):
            _take_moments(old, backend, remap, carried)
            report.loaded.append("network, with its optimizer's state")
        else:
            report.loaded.append("network")
    else:
        report.new.append("network")
        report.skipped["network"] = "the model or the widths of its layers changed"
    return report


def _load(
    source: ResolvedConfig, config: ResolvedConfig, old: LocalBackend, model: Recommender
) -> LoadReport:
    """Loads the source's usable rows into the tables of `model`, and all the rest into `old`."""
    assert config.warm_start
    reasons, new = _unfit_tables(source, config, old.model, model), _tables(model)
    kept = {name: new[name] for name in _tables(old.model) if name not in reasons}
    _check_widths(kept, old.model, config.warm_start)
    parts = torch.nn.ModuleDict({"net": old.model.net})
    if targets := _tables(old.model) | kept:
        parts["tables"] = EmbeddingBagCollection(targets)
    version = RunFolder(config.warm_start).load_best(source, parts, old.optimizers[-1:]).version
    stats = totals({name: table.stats() for name, table in kept.items()}, ranks_for(model))
    return LoadReport(
        version,
        loaded=[f"table {name} ({each.rows:,} rows)" for name, each in stats.items()],
        new=[f"table {name}" for name in new if name not in kept],
        skipped={f"table {name}": reason for name, reason in reasons.items()},
    )


def _tables(model: Recommender) -> dict[str, Table]:
    return {str(table.name): table for _, table in _tables_by_feature(model)}


def _tables_by_feature(model: Recommender) -> list[tuple[str, Table]]:
    return [(name, table) for name in model.features for table in model.tables_of(name)]


def _unfit_tables(
    source: ResolvedConfig, config: ResolvedConfig, old: Recommender, new: Recommender
) -> dict[str, str]:
    """Finds the source's tables that cannot be used, each with the reason."""
    reasons, owners = {}, {str(table.name): name for name, table in _tables_by_feature(new)}
    before, after = source.table_settings, config.table_settings
    for feature, table in _tables_by_feature(old):
        name, is_wide = str(table.name), table not in old.embeddings.tables.get(feature, ())
        today = owners.get(name, feature)  # A shared table outlives any one of its features.
        was, now = before[feature], after.get(today, before[feature])
        if today not in new.features:
            reasons[name] = "its feature is gone"
        elif source.features[feature].key_meaning != config.features[today].key_meaning:
            reasons[name] = "its feature has another kind or other boundaries"
        elif was.compact != now.compact:
            reasons[name] = "its feature has other `compact` settings"
        elif name not in owners:
            reasons[name] = f"{config.model.name} does not read it"
        elif not is_wide and now.vectors and not now.has_vectors_of(was):
            reasons[name] = f"its rows now come from {now.vectors}"
        elif is_wide and source.data.labels != config.data.labels:
            reasons[name] = "it holds weights for other labels"
    return reasons


def _changed_rules(source: ResolvedConfig, config: ResolvedConfig, *, wide: bool) -> list[str]:
    was, now = source.optimizer, config.optimizer
    pairs = [(n, was.rule_of(n), now.rule_of(n)) for n in config.features if n in source.features]
    if wide:
        pairs.append(("the first-order weights", was.wide, now.wide))
    return [
        f"optimizer {new.name} for {name}, in place of {old.name}"
        for name, old, new in pairs
        if old.name != new.name
    ]


def _check_label_order(source: ResolvedConfig, config: ResolvedConfig) -> None:
    was, now = source.data.labels, config.data.labels
    if was != now and set(was) == set(now):
        raise InvalidValueError(
            f"{config.warm_start} has the labels {list(was)}; name them in the same order"
        )


def _check_widths(kept: Mapping[str, Table], old: Recommender, path: str) -> None:
    for name, table in _tables(old).items():
        if name in kept and kept[name].dim != table.dim:
            raise InvalidValueError(
                f"table {name!r} has dim {table.dim} in {path}, and cannot be warm-started at dim "
                f"{kept[name].dim}; leave its dim as it was, or train without --warm-start"
            )


def _shape(config: ResolvedConfig) -> tuple[dict[str, Any], int]:
    return config.model.model_dump(exclude=_NOT_SHAPE), config.tables.dim


def _take_network(old: Network, new: Network, remap: WeightRemap, report: LoadReport) -> list[str]:
    """Carries the network's tensors over, and returns the names of those that it could."""
    was, now = old.state_dict(), new.state_dict()
    carried = [name for name in now if name in was and name not in remap.unplaced]
    new.load_state_dict(now | {name: remap.carry(name, was[name], now[name]) for name in carried})
    report.new += [f"network, {what}" for name in carried for what in remap.additions(name)]
    report.new += [f"network, {part}" for part in _parts_only_in(now, was)]
    report.skipped |= {f"network, {part}": "no longer needed" for part in _parts_only_in(was, now)}
    for name in sorted(remap.unplaced & was.keys()):
        report.skipped[f"network, {name}"] = (
            "it depends on features or labels that changed; make its layer with "
            "longtail.models.Linear to carry it over"
        )
    return carried


def _parts_only_in(state: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Lists the largest modules, or else tensors, that `state` has and `other` lacks."""

    def paths(name: str) -> Iterator[str]:
        return itertools.accumulate(name.split("."), "{}.{}".format)

    known = {path for name in other for path in paths(name)}
    firsts = (next((path for path in paths(name) if path not in known), "") for name in state)
    return list(dict.fromkeys(filter(None, firsts)))


def _take_moments(
    old: LocalBackend, new: LocalBackend, remap: WeightRemap, carried: list[str]
) -> None:
    """Carries the dense optimizer's state over. The rates and other settings stay the new run's.

    A tensor with new positions starts afresh, since a moment of zero would make for a huge step.
    """
    before = dict(old.model.net.named_parameters())
    for name, parameter in new.model.net.named_parameters():
        if name in carried and not remap.additions(name):
            new.optimizers[-1].state[parameter] = {
                key: remap.carry(name, value, torch.zeros_like(parameter)) if value.ndim else value
                for key, value in old.optimizers[-1].state[before[name]].items()
            }


def with_scales_of(source: RunConfig | None, config: RunConfig) -> RunConfig:
    """Gives the config the scales in which the source's network learned its regression labels."""
    data = config.data
    kept = [
        n for n in data.labels if source and n in source.data.regression and n not in data.positive
    ]
    if not source or not kept:
        return config
    changes = {
        "regression": tuple(dict.fromkeys([*data.regression, *kept])),
        "scales": {name: source.data.scales[name] for name in kept} | data.scales,
    }
    return config.model_copy(update={"data": data.model_copy(update=changes)})
