"""The table and optimizer settings that can be settled only once the data is known."""

import warnings

from longtail.data.settings import suggest
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.training.config import RunConfig

# The default shrink is known to help up to a few 100,000 rows. The sweep reads every row of every
# table, and its penalty does not fade as the data grows, so it is not for data far beyond that.
_MOST_ROWS_TO_SWEEP = 1_000_000


def resolved(config: RunConfig, rows: int) -> RunConfig:
    """`config`, whose features are known, completed for an epoch of about `rows` rows."""
    _check_sections(config)
    if config.optimizer.auto_shrink is not None:
        return config
    # After a warm start, the sweep would wipe out the ids that the new data never mentions.
    sweeps = config.train.epochs > 1 and rows <= _MOST_ROWS_TO_SWEEP and not config.warm_start
    optimizer = config.optimizer.model_copy(update={"auto_shrink": sweeps})
    return config.model_copy(update={"optimizer": optimizer})


def _check_sections(config: RunConfig) -> None:
    """A warm start only warns, since it inherits the sections of features that may have gone."""
    parts = {"tables": list(config.tables.features), "optimizer": list(config.optimizer.features)}
    for part, sections in parts.items():
        for name in sections:
            if name in config.features or name in config.data.ignore:
                continue
            message = f"{part}.features names {name!r}, which is not a feature"
            if not config.warm_start:
                raise InvalidValueError(f"{message}; {suggest(name, config.features)}")
            warnings.warn(f"{message}; that section has no effect", LongtailWarning, stacklevel=2)
