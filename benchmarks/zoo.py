"""The zoo's models at their default sizes, on batches of the standard size and ids."""

import numpy as np
import pyarrow as pa
import torch

from benchmarks.networks import DIM, NUMBERS
from benchmarks.workloads import BATCH, ONE_HOT, Workload, as_keys
from longtail.config.tables import TableOptions
from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec, Targets
from longtail.models.recommender import Recommender
from longtail.models.schema import Task
from longtail.models.zoo import ZOO

LONGEST = 50
_SHOP = Workload("shop", (1_000_000, 1_000_000, 1_000), DIM, bag=1 + LONGEST)
_LABELS = {"din": ["click"], "mmoe": ["click", "buy"], "ple": ["click", "buy"]}


def model_and_batches(name: str, count: int) -> tuple[Recommender, list[Batch]]:
    """DIN gets a user, an item, its category and histories of 1 to 50 of both; others, one-hot."""
    rng = np.random.default_rng(0)
    features, tables = (_with_histories if name == "din" else _one_hot)(count, rng)
    spec, labels = FeatureSpec(features=features), _LABELS[name]
    batches = [
        spec.encode(
            pa.table(columns | {label: rng.integers(2, size=BATCH) for label in labels}),
            Targets(labels=labels),
        )
        for columns in tables
    ]
    torch.manual_seed(0)
    tasks = [Task(label) for label in labels]
    return Recommender(spec, ZOO[name](), TableOptions(dim=DIM).maker(spec, seed=0), tasks), batches


def _one_hot(count: int, rng: np.random.Generator) -> tuple[dict, list[dict]]:
    numbers = [f"n{i}" for i in range(NUMBERS)]
    features = {name: {"kind": "id"} for name in ONE_HOT.features}
    features |= {
        name: {"kind": "number", "mean": 0, "std": 1, "boundaries": []} for name in numbers
    }
    return features, [
        dict(zip(features, [*as_keys(ids), *rng.normal(size=(NUMBERS, BATCH))], strict=True))
        for ids in ONE_HOT.indices(count)
    ]


def _with_histories(count: int, rng: np.random.Generator) -> tuple[dict, list[dict]]:
    features = {name: {"kind": "id"} for name in ("user", "item", "category")}
    history = {"kind": "id_list", "pooling": "sequence", "max_length": LONGEST}
    features |= {f"{name}_history": history | {"table": name} for name in ("item", "category")}
    tables = []
    for ids in map(as_keys, _SHOP.indices(count)):
        ends = np.cumsum([0, *rng.integers(1, LONGEST + 1, size=BATCH)])
        lists = [pa.LargeListArray.from_arrays(ends, one[BATCH:][: ends[-1]]) for one in ids[1:]]
        tables.append(dict(zip(features, [*ids[:, :BATCH], *lists], strict=True)))
    return features, tables
