"""Test AUC against table bytes on public data, for each way to make a table smaller.

`python -m benchmarks.compact [SET...]`. docs/table-size.md gives the method and the results.
"""

import math
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks import public
from benchmarks.harness import print_table
from longtail.evaluation.runs import TrainedRun

SETS = ("criteo", "movietweetings", "amazon_beauty")
SEEDS = (0, 1, 2)

_LARGE = 1000  # Features with fewer ids than this stay plain in every variant.
_ONE_PASS = {"epochs": 1, "batch_size": 256, "validate_every": 10**9}
_BUCKET_BYTES = 2 * 4 * (16 + 1)  # A vector and a first-order weight, each with Adagrad's sums.
_MIN_COUNT = 5


class Size(NamedTuple):
    """Of one feature: the rows of its largest table, and the bytes of all its tables."""

    rows: int
    bytes: int


class Outcome(NamedTuple):
    auc: float
    sizes: dict[str, Size]


def _hashed(share: float) -> Callable[[Size], dict[str, Any]]:
    def settings(plain: Size) -> dict[str, Any]:
        return {"compact": {"kind": "hashed", "buckets": int(share * plain.bytes / _BUCKET_BYTES)}}

    return settings


def _multi_hash(combine: str) -> Callable[[Size], dict[str, Any]]:
    def settings(plain: Size) -> dict[str, Any]:
        buckets = math.ceil(plain.rows / 8)
        return {"compact": {"kind": "multi_hash", "buckets": buckets, "combine": combine}}

    return settings


def _bloom(plain: Size) -> dict[str, Any]:
    return {"admit": {"kind": "bloom", "min_count": _MIN_COUNT, "capacity": plain.rows}}


def _adaptive(plain: Size) -> dict[str, Any]:
    return _bloom(plain) | {"compact": {"kind": "adaptive", "buckets": math.ceil(plain.rows / 16)}}


# Each gives a large feature's settings, from the size of its plain tables.
VARIANTS: dict[str, Callable[[Size], dict[str, Any]]] = {
    "hashed, equal size": _hashed(1),
    "hashed, 1/4": _hashed(1 / 4),
    "hashed, 1/16": _hashed(1 / 16),
    "counter filter": lambda _: {"admit": {"min_count": _MIN_COUNT}},
    "Bloom filter": _bloom,
    "bfloat16": lambda _: {"dtype": "bfloat16"},
    "float16": lambda _: {"dtype": "float16"},
    "dynamic dimension": lambda _: {"compact": {"kind": "dynamic_dim", "threshold": _MIN_COUNT}},
    "adaptive": _adaptive,
    "multi-hash, add": _multi_hash("add"),
    "multi-hash, mul": _multi_hash("mul"),
    "multi-hash, concat": _multi_hash("concat"),
}


def measure(name: str, seed: int, features: dict[str, Any]) -> Outcome:
    """Train once on the set `name` with these `tables.features`, and test."""
    settings = {"seed": seed, "train": _ONE_PASS, "tables": {"features": features}}
    run, _ = public.trained(public.data_section(name), settings)
    [metrics] = run.evaluate([public.files(name)["test"]]).metrics.values()
    owners = run.model.embeddings.tables
    return Outcome(metrics.auc, {feature: _size(run, feature) for feature in owners})


def _size(run: TrainedRun, feature: str) -> Size:
    """A hashed table counts as the bare array that it stands for: all buckets, and no index."""
    compact = run.config.tables.of(feature).compact
    if compact.kind == "hashed":
        return Size(compact.buckets, compact.buckets * _BUCKET_BYTES)
    readers = [n for n, owner in run.config.spec.owners.items() if owner == feature]
    tables = [table for name in readers for table in run.model.tables_of(name)]
    return Size(max(map(len, tables)), sum(table.stats().bytes for table in tables))


def compare(name: str) -> None:
    """Print one set's table."""
    plain = [measure(name, seed, {}) for seed in SEEDS]
    large = {feature: size for feature, size in plain[0].sizes.items() if size.rows >= _LARGE}
    rows = [_row("plain", plain, large)]
    for variant, settings in VARIANTS.items():
        features = {feature: settings(size) for feature, size in large.items()}
        rows.append(_row(variant, [measure(name, seed, features) for seed in SEEDS], large))
    ids = sum(size.rows for size in large.values())
    title = f"{name}: {len(large)} large features with {ids:,} ids"
    print_table(title, ["tables", "MB", "of plain", "test AUC", "lowest", "highest"], rows)


def _row(variant: str, outcomes: list[Outcome], large: dict[str, Size]) -> list[str]:
    size = statistics.mean(sum(one.sizes[name].bytes for name in large) for one in outcomes)
    share = size / sum(plain.bytes for plain in large.values())
    aucs = [one.auc for one in outcomes]
    scores = [f"{score(aucs):.4f}" for score in (statistics.mean, min, max)]
    return [variant, f"{size / 1e6:.2f}", f"{share:.0%}", *scores]


def main() -> None:
    names = sys.argv[1:] or list(SETS)
    if unknown := set(names) - set(SETS):
        sys.exit(f"no data set is named {unknown.pop()!r}; choose from {', '.join(SETS)}")
    torch.set_num_threads(1)
    for name in names:
        if public.at_hand(name):
            compare(name)


if __name__ == "__main__":
    main()
