"""Warm start: begin a run from another run's best model."""

from collections.abc import Mapping
from typing import Any

import torch

from longtail.checkpoint import LoadReport
from longtail.errors import InvalidValueError
from longtail.files import PathLike
from longtail.models.recommender import Recommender
from longtail.nn import EmbeddingBagCollection
from longtail.table.table import Table
from longtail.training.config import RunConfig, absolute
from longtail.training.folder import RunFolder
from longtail.training.learner import Learner
from longtail.training.overrides import Layer, build_config
from longtail.training.wiring import Rewiring, key_meaning

_INHERITED = {"seed", "model", "tables", "optimizer"}


def configure(out: PathLike, file: Layer, *flags: Layer) -> RunConfig:
    """The config of a command. A warm start fills in the sections that its config file lacks."""
    named = [layer["warm_start"] for layer in (file, *flags) if layer.get("warm_start") is not None]
    if not named or not isinstance(named[-1], str) or not named[-1]:
        return build_config(file, *flags)
    start = RunFolder(out).read_start()  # A run that has saved no longer needs its source.
    source = start.source if start else RunFolder(absolute(named[-1])).read_config()
    sections = _INHERITED - file.keys()
    return build_config(_inheritance(source, sections) if source else {}, file, *flags)


def _inheritance(source: RunConfig, sections: set[str]) -> Layer:
    layer = source.model_dump(mode="json", include=sections)
    layer.get("optimizer", {}).pop("auto_shrink", None)  # It was fitted to the source's run.
    for part in sections & {"tables", "optimizer"}:
        own = layer[part]["features"]
        layer[part]["features"] = {name: own[name] for name in own if name in source.features}
    return layer


def take_over(source: RunConfig, config: RunConfig, learner: Learner) -> LoadReport:
    """Load into a new learner all that still means the same, and report what that was."""
    _check_label_order(source, config)
    old = Learner(source)
    report = _load(source, config, old, _tables(learner.model))
    report.new += _changed_rules(source, config)
    if _shape(source) == _shape(config):
        _take_network(old, learner, Rewiring(source, config), report)
    else:
        report.new.append("network")
        report.skipped["network"] = "the model or the widths of its layers changed"
    return report


def _load(source: RunConfig, config: RunConfig, old: Learner, new: dict[str, Table]) -> LoadReport:
    """Rows that can be used go straight into the `new` tables, and all the rest into `old`."""
    assert config.warm_start
    reasons = _unfit_tables(source, config, old.model)
    kept = {name: new[name] for name in _tables(old.model) if name not in reasons}
    _check_widths(kept, old.model, config.warm_start)
    targets = EmbeddingBagCollection(_tables(old.model) | kept)
    parts = torch.nn.ModuleDict({"net": old.model.net, "tables": targets})
    return LoadReport(
        RunFolder(config.warm_start).load_best(source, parts, old.optimizers[-1:]).version,
        loaded=[f"table {name} ({len(table):,} rows)" for name, table in kept.items()],
        new=[f"table {name}" for name in new if name not in kept],
        skipped={f"table {name}": reason for name, reason in reasons.items()},
    )


def _tables(model: Recommender) -> dict[str, Table]:
    return {str(table.name): table for _, table in _tables_by_feature(model)}


def _tables_by_feature(model: Recommender) -> list[tuple[str, Table]]:
    wide = model.wide.tables.items() if model.wide else ()
    return [(name, one) for name, own in [*model.embeddings.tables.items(), *wide] for one in own]


def _unfit_tables(source: RunConfig, config: RunConfig, old: Recommender) -> dict[str, str]:
    """The source's tables that cannot be used, each with the reason."""
    reasons = {}
    for feature, table in _tables_by_feature(old):
        name, is_wide = str(table.name), table not in old.embeddings.tables[feature]
        vectors = config.tables.of(feature).vectors
        if feature not in config.features:
            reasons[name] = "its feature is gone"
        elif key_meaning(source.features[feature]) != key_meaning(config.features[feature]):
            reasons[name] = "its feature has another kind or other boundaries"
        elif source.tables.of(feature).compact != config.tables.of(feature).compact:
            reasons[name] = "its feature has other `compact` settings"
        elif not is_wide and vectors not in (None, source.tables.of(feature).vectors):
            reasons[name] = f"its rows now come from {vectors}"
        elif is_wide and not config.model.uses_wide:
            reasons[name] = f"{config.model.name} has no first-order weights"
        elif is_wide and source.data.labels != config.data.labels:
            reasons[name] = "it holds weights for other labels"
    return reasons


def _changed_rules(source: RunConfig, config: RunConfig) -> list[str]:
    was, now = source.optimizer, config.optimizer
    pairs = [(n, was.rule_of(n), now.rule_of(n)) for n in config.features if n in source.features]
    if source.model.uses_wide and config.model.uses_wide:
        pairs.append(("the first-order weights", was.wide, now.wide))
    return [
        f"optimizer {new.name} for {name}, in place of {old.name}"
        for name, old, new in pairs
        if old.name != new.name
    ]


def _check_label_order(source: RunConfig, config: RunConfig) -> None:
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


def _shape(config: RunConfig) -> tuple[dict[str, Any], int]:
    return config.model.model_dump(exclude={"dropout"}), config.tables.dim


def _take_network(old: Learner, new: Learner, wiring: Rewiring, report: LoadReport) -> None:
    was, now = old.model.net.state_dict(), new.model.net.state_dict()
    carried = {name: wiring.carry(name, was[name], now[name]) for name in now if name in was}
    new.model.net.load_state_dict(now | carried)
    report.loaded.append("network, with its optimizer's state")
    report.new += [f"network, {what}" for name in carried if (what := wiring.additions(name))]
    report.new += [f"network, {part}" for part in _parts(now) if part not in _parts(was)]
    gone = [f"network, {part}" for part in _parts(was) if part not in _parts(now)]
    report.skipped |= dict.fromkeys(gone, "no longer needed")
    _take_moments(old, new, wiring)


def _parts(state: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(name.partition(".")[0] for name in state))


def _take_moments(old: Learner, new: Learner, wiring: Rewiring) -> None:
    """The state only: the rates and all other settings are the new run's own.

    A tensor with new positions starts afresh, since a moment of zero would make for a huge step.
    """
    before = dict(old.model.net.named_parameters())
    for name, parameter in new.model.net.named_parameters():
        if name in before and not wiring.additions(name):
            new.optimizers[-1].state[parameter] = {
                key: wiring.carry(name, value, torch.zeros_like(parameter)) if value.ndim else value
                for key, value in old.optimizers[-1].state[before[name]].items()
            }
