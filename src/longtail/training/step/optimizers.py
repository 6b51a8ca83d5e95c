"""Makes a model's optimizers from the `[optimizer]` section of its config."""

import functools
from collections.abc import Callable, Iterator

import torch

import longtail as lt
from longtail.config.rules import Rule
from longtail.config.run import ResolvedConfig
from longtail.models.recommender import Recommender
from longtail.models.statistics import Tally
from longtail.torch_internals import without_dynamo

_VECTOR_SHRINK, _WEIGHT_SHRINK = 0.01, 1e-5
_DENSE: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": functools.partial(without_dynamo(torch.optim.Adam), fused=True),
    "adamw": functools.partial(without_dynamo(torch.optim.AdamW), fused=True),
    "adagrad": without_dynamo(torch.optim.Adagrad),
    "sgd": without_dynamo(torch.optim.SGD),
}


def build_optimizers(config: ResolvedConfig, model: Recommender) -> list[torch.optim.Optimizer]:
    """Builds an optimizer for each kind of rule that the tables use, and then the network's."""
    tables: dict[Rule, list[lt.Table]] = {}
    for rule, own in _assignments(config, model):
        tables.setdefault(rule, []).extend(own)
    optimizers: list[torch.optim.Optimizer] = [
        kind([rule.group(own) for rule, own in tables.items() if rule.optimizer is kind])
        for kind in dict.fromkeys(rule.optimizer for rule in tables)
    ]
    optimizers += [Tally(model.statistics.own)] if model.statistics else []
    dense, group = config.optimizer.dense, {"params": list(model.parameters())}  # It may be empty.
    return [*optimizers, _DENSE[dense.name]([group], **dense.keywords())]


def _assignments(
    config: ResolvedConfig, model: Recommender
) -> Iterator[tuple[Rule, list[lt.Table]]]:
    options, settings = config.optimizer, config.table_settings
    for feature, tables in model.embeddings.tables.items():
        sweeps = options.auto_shrink and settings[feature].starts_near_zero
        yield options.rule_of(feature).shrinking(_VECTOR_SHRINK if sweeps else 0.0), tables
    for tables in model.wide.tables.values() if model.wide else ():
        yield options.wide.shrinking(_WEIGHT_SHRINK if options.auto_shrink else 0.0), tables
