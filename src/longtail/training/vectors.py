"""Fills a new run's tables with vectors from Parquet files."""

import functools

from longtail.config.run import ResolvedConfig
from longtail.errors import InvalidValueError, LongtailError
from longtail.models.recommender import Recommender
from longtail.table import parquet
from longtail.table.discovery import ranks_for
from longtail.table.table import Table


def fill_tables(config: ResolvedConfig, model: Recommender, source: ResolvedConfig | None) -> None:
    """Read each feature's `vectors`, after any warm start from a run with the config `source`.

    A file replaces the rows of a warm start, unless those began as that same file.
    """
    ranks, every = ranks_for(model), config.table_settings
    for feature, tables in model.embeddings.tables.items():
        settings, section = every[feature], f"tables.features.{feature}"
        inherited = source and settings.has_vectors_of(source.tables.of(feature))
        if settings.vectors and not (inherited and ranks.all_reduce_or(len(tables[0]) > 0)):
            _read(settings.vectors, tables[0], f"{section}.vectors")
        if not settings.trainable and not ranks.all_reduce_or(any(map(len, tables))):
            raise InvalidValueError(
                f"the feature {feature!r} has trainable=false but no rows, so it would always read "
                f"as zeros; set {section}.vectors, use --warm-start, or let it train"
            )


def _read(path: str, table: Table, key: str) -> None:
    table.clear()
    try:
        parquet.read(path, functools.partial(_if_as_wide, table))
    except LongtailError as error:
        raise InvalidValueError(f"{key}: {error}") from None


def _if_as_wide(table: Table, dim: int) -> Table:
    if dim != table.dim:
        raise InvalidValueError(
            f"its vectors have {dim} values, but tables.dim is {table.dim}; set tables.dim={dim}"
        )
    return table
