"""Made-up raw rows, on which a bundle must agree with the model that it came from."""

from collections.abc import Collection
from typing import Any

import numpy as np

from longtail.bundle.layout import Integers, Layout, Vectors
from longtail.data.features import Id, IdList, Number, Timestamp, Vector, column_of
from longtail.exporting.tables import Tables

_KNOWN = 32


def probe(
    layout: Layout,
    tables: Tables,
    rows: int,
    longest: int,
    *,
    missing: bool = True,
    full: Collection[str] = (),
) -> dict[str, list[Any]]:
    """Makes up raw rows: mostly ids that have rows, and lists from empty up to `longest`.

    Args:
        missing: Whether some ids and numbers are missing.
        full: The lists that always have their `max_length`.
    """
    random, spec = np.random.default_rng([rows, longest]), layout.spec
    pools = _pools(layout, tables)

    def ids(name: str, count: int) -> list[int]:
        drawn: list[int] = random.choice(pools.get(name, [1]), count).tolist()
        return drawn

    def lists(name: str, feature: IdList) -> None:
        allowed = feature.max_length or longest
        most = allowed if name in full else min(longest, allowed)
        lengths = [most] * rows if name in full else [most, 0, *random.integers(1, most + 1, rows)]
        columns[column_of(name, feature)] = [ids(name, length) for length in lengths[:rows]]
        if feature.weights:
            columns[feature.weights] = [random.uniform(0.5, 2, n).tolist() for n in lengths[:rows]]

    # What only a cross reads is an id. A column with several uses ends with a form that suits all.
    columns: dict[str, list[Any]] = {column: [1] * rows for column in spec.columns}
    features = sorted(spec.features.items(), key=lambda item: not isinstance(item[1], IdList))
    weights = {one.weights for _, one in features if isinstance(one, IdList)}
    for name, feature in features:
        if isinstance(feature, IdList):
            lists(name, feature)
        elif isinstance(feature, Vector) and column_of(name, feature) not in weights:
            columns[column_of(name, feature)] = random.random(
                (rows, feature.width) if feature.width > 1 else rows
            ).tolist()
        elif isinstance(feature, Id | Number | Timestamp):
            cells: list[Any] = (
                ids(name, rows) if isinstance(feature, Id) else _values(feature, random, rows)
            )
            columns[column_of(name, feature)] = (
                [*cells[:-1], None] if missing and rows > 1 else cells
            )
    for tensor in (one for network in layout.networks for one in network.tensors.values()):
        if isinstance(tensor, Integers):  # Only 0 is sure to suit an index.
            [column], width = spec.columns_of(tensor.feature), spec.features[tensor.feature].width
            columns[column] = [[0] * width if width > 1 else 0] * rows
    return columns


def _pools(layout: Layout, tables: Tables) -> dict[str, list[int]]:
    """Picks ids to draw from, by feature. The last is unlikely to have a row."""
    pools: dict[str, list[int]] = {}
    for network in layout.networks:
        for tensor in network.tensors.values():
            for lookup in tensor.lookups if isinstance(tensor, Vectors) else ():
                if lookup.feature not in pools:
                    known = tables.some_keys(lookup.sources[0].table, _KNOWN).tolist()
                    pools[lookup.feature] = [*known, 2**62 + 12_345]
    return pools


def _values(feature: Number | Timestamp, random: np.random.Generator, rows: int) -> list[Any]:
    if isinstance(feature, Timestamp):
        return [None] * rows if feature.format else random.integers(10**9, 2 * 10**9, rows).tolist()
    logs = random.normal(feature.mean or 0, feature.std or 1, rows).clip(-30, 30)
    return [int(x) for x in np.copysign(np.expm1(np.abs(logs)) * feature.unit, logs).round()]
