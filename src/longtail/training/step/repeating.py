"""What a model unlearns before it sees its rows again.

A rare id's vector has all but stored the labels of its few rows. A network that met those rows
again would learn to trust it, and then do badly on any others.
"""

import functools

import numpy as np

from longtail.config.run import ResolvedConfig
from longtail.models.recommender import Recommender
from longtail.table import columns
from longtail.table.state import state_of

_ROWS = 200_000  # Whose penalty is paid. It is fixed, so an id fades by its own rows alone.
_MOST_EPOCHS = 5  # Of penalty. A tiny log has too few steps to relearn more.


def prepare_repeat(config: ResolvedConfig, model: Recommender, steps: int, rate: float) -> None:
    """Fades the vectors that an epoch of `steps` has trained, and clears its statistics.

    Args:
        rate: the factor on the learning rates.
    """
    if model.statistics:
        model.statistics.count_anew()
    options, settings = config.optimizer, config.table_settings
    paid = min(_ROWS / config.train.batch_size, _MOST_EPOCHS * steps)
    strength = (options.fade or 0) * rate * paid
    for feature, tables in model.embeddings.tables.items():
        rule = options.rule_of(feature)
        if not (strength and rule.fades and settings[feature].starts_near_zero):
            continue
        for table in (state_of(table) for table in tables if table.trainable):
            trained = functools.partial(_trained_since, table.host.counters()["clock"] - steps)
            columns.rewrite(table, trained, functools.partial(_fade, strength * rule.lr))


def _trained_since(clock: int, rows: columns.Columns) -> np.ndarray:
    return np.asarray(rows["last_step"] > max(clock, 0))


def _fade(strength: float, rows: columns.Columns) -> None:
    """Applies at once an L2 penalty, at each element's own rate of learning."""
    vectors = rows["vector"]
    exponents = strength / np.sqrt(rows["state"][:, : vectors.shape[1]])
    vectors *= np.exp(-exponents) * (exponents < 20)  # Subnormal numbers would be slow.
