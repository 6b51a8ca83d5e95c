"""Chooses the ids whose statistics a model reads."""

import numpy as np

from longtail.config.run import RunConfig
from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec, Id
from longtail.errors import InvalidValueError
from longtail.wording import suggest

_FEWEST_VALUES = 100  # Where there are fewer, each is common enough for its vector to learn it all.
_MOST_FEATURES = 4
_DEVIATIONS = 4


def with_statistics(config: RunConfig, sample: Batch, earlier: RunConfig | None) -> RunConfig:
    """Fills in `tables.statistics`, from a warm start's source or else from a sample of rows."""
    chosen = config.tables.statistics
    for name in chosen or ():
        if reason := _objection(config, name):
            raise InvalidValueError(f"tables.statistics names {name!r}, {reason}")
    if chosen is None:
        fit = [n for n in config.features if config.model.wants_statistics and _suits(config, n)]
        if earlier and earlier.model.wants_statistics:
            chosen = tuple(name for name in earlier.tables.statistics or () if name in fit)
            if chosen:  # The inputs are measured from these, so they must not move.
                rates = {n: earlier.data.rates.get(n, r) for n, r in config.data.rates.items()}
                data = config.data.model_copy(update={"rates": rates})
                config = config.model_copy(update={"data": data})
        else:
            chosen = _best(fit, FeatureSpec(features=config.features), sample)
    tables = config.tables.model_copy(update={"statistics": tuple(dict.fromkeys(chosen))})
    return config.model_copy(update={"tables": tables})


def _objection(config: RunConfig, name: str) -> str | None:
    if name not in config.features:
        return f"which is not a feature; {suggest(name, config.features)}"
    if not isinstance(config.features[name], Id):
        return "which is not an id; only a feature of the kind 'id' has statistics"
    if config.model.name == "dssm":
        return "but the towers of dssm read no statistics; remove it"
    table = config.tables.of(FeatureSpec(features=config.features).owners[name])
    if table.compact.kind != "none" or table.evict.small_norm:
        return "whose `compact` or `evict.small_norm` could not bound its statistics; remove either"
    return None


def _suits(config: RunConfig, name: str) -> bool:
    return not _objection(config, name) and f"{name}.statistics" not in config.features


def _best(names: list[str], spec: FeatureSpec, sample: Batch) -> tuple[str, ...]:
    """Picks the features with the most values, leaving out any that negatives were drawn for."""
    values = {}
    for name in names:
        keys, offsets, _ = sample.bag(spec.keyed.index(name))
        distinct, ids = np.unique(keys, return_inverse=True)
        labels = sample.labels[np.diff(offsets) > 0].T
        if len(distinct) >= _FEWEST_VALUES and not any(_is_even(ids, one) for one in labels):
            values[name] = len(distinct)
    best = sorted(values, key=lambda name: (-values[name], name))[:_MOST_FEATURES]
    return tuple(name for name in names if name in best)


def _is_even(ids: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the label's rate differs less between ids than chance would have it.

    So it is where each of a user's positives was given so many negatives. The user's earlier rows
    then give away the later ones' labels, which they will not once the model is served.
    """
    errors = labels - labels.mean(dtype=np.float64)
    squares = np.bincount(ids, errors**2)
    pairs = np.bincount(ids, errors) ** 2 - squares
    noise = np.sqrt(2 * np.sum(squares**2 - np.bincount(ids, errors**4)).clip(min=0))
    return bool(pairs.sum() < -_DEVIATIONS * noise)
