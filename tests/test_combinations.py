"""Runs drawn from a seed: a model, some features, and a setting of every kind for each.

Whatever is drawn, a run that spills its rows, publishes, stops and resumes learns the same bits as
a plain one, and its bundle gives its scores.
"""

import contextlib
import itertools
import random
import warnings
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from plain.ranks import on_ranks
from plain.runs import signal_in_step
from plain.zoo import FEATURES, MULTI_TASK, ON_HISTORIES, VARIANTS
from serving import logs

import longtail as lt
from longtail.evaluation.runs import TrainedRun
from longtail.graph import Compiled
from longtail.training.publishing import schedule

RULES = [
    "sgd",
    "adagrad",
    "rowwise_adagrad",
    "adagrad_decay",
    "adam",
    "adamw",
    "adam_async",
    "ftrl",
]
FILTERS = [{"min_count": 3}, {"kind": "bloom", "min_count": 2, "capacity": 1000}]
EVICTIONS = [
    {},
    {"idle": {"steps": 2}},
    {"capacity": {"rows": 20}},
    {"capacity": {"rows": 20, "by": "frequency", "every": 3}, "idle": {"steps": 5}},
    {"small_norm": {"threshold": 0.4, "every": 4}},
]
COMPACT = [
    *[{"kind": "none"}] * 3,
    {"kind": "hashed", "buckets": 11},
    {"kind": "adaptive", "buckets": 7},
    {"kind": "multi_hash", "buckets": [3, 4], "combine": "concat"},
    {"kind": "dynamic_dim", "threshold": 4},
]
STACKS = [
    [{"kind": "memory", "limit": 2000}, {"kind": "disk"}],
    [{"kind": "memory", "limit": 2000, "policy": "lru"}, {"kind": "mapped"}],
    [{"kind": "mapped", "limit": 8192}, {"kind": "disk"}],
]
TOLERANCES = {None: 1e-5, "float16": 5e-3, "int8": 5e-2}
QUICK = (0, 1)
STUMBLES = 5  # This seed's early steps make its model clearly worse, so the gate holds them back.


class Way(NamedTuple):
    compile: bool
    precision: str
    ranks: int


# Any way but the first costs many seconds, so each of those gets one seed, after the others.
CHEAP, *_OTHERS = map(Way._make, itertools.product([False, True], ["float32", "bfloat16"], [1, 2]))
DEAR = dict(enumerate(_OTHERS, start=30))


def draw_features(rng, model):
    wanted = {"user_id", "item_id", *rng.sample(list(FEATURES), rng.randint(2, len(FEATURES)))}
    if model in ON_HISTORIES:
        wanted.add("item_history")
    if "category_history" in wanted:
        wanted.add("category")
    return {name: feature for name, feature in FEATURES.items() if name in wanted}


def draw_table(rng):
    compact = rng.choice(COMPACT)
    filters = FILTERS if compact["kind"] == "adaptive" else [*FILTERS, {"min_count": 1}]
    return {
        "compact": compact,
        "admit": rng.choice(filters),
        "evict": rng.choice(EVICTIONS),
        "dtype": rng.choice(["float32", "bfloat16", "float16"]),
        "keep_strings": compact["kind"] == "none" and rng.random() < 0.5,
    }


def draw_run(rng, columns, way):
    """Arguments for `lt.train`."""
    model = dict(rng.choice(list(VARIANTS.values())))
    features = draw_features(rng, model["name"])
    labels = ["click", "buy"] if model["name"] in MULTI_TASK else ["click"]
    read = {*features, *labels, *(["tag_weights"] if "tags" in features else [])}
    owners = [n for n, each in features.items() if each["kind"] != "vector" and "table" not in each]
    if "age" in features and rng.random() < 0.5:
        model["numbers"] = {"kind": rng.choice(["mlp", "periodic", "autodis"])}
    # Micro-batches are not compiled around batch norm or dropout, which most of the models have.
    micro_batches = rng.choice([1] if way.compile else [1, 1, 2])
    settings = {
        "model": model,
        "features": features,
        "tables": {"dim": 4, "init_std": 0.3, "features": {n: draw_table(rng) for n in owners}},
        "optimizer": {
            "features": {name: {"name": rng.choice(RULES)} for name in owners},
            "max_grad_norm": rng.choice([None, 0.5]),
            "schedule": {"kind": rng.choice(["constant", "cosine"])},
            "auto_shrink": False,
        },
        "train": {"micro_batches": micro_batches, "tensorboard": False},
        "train.compile": way.compile,
        "train.precision": way.precision,
    }
    ignore = [name for name in columns if name not in read]
    return {"label": labels, "ignore": ignore, "epochs": 2, "batch_size": 64, "settings": settings}


def train(rank, size, data, arguments, stop=None):
    """Returns whether any step was compiled."""
    compiled, forward = [], Compiled.forward

    def watched_forward(module, inputs):
        compiled.append(outputs := forward(module, inputs))
        return outputs

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(), signal_in_step(stop):
        patch.setattr(Compiled, "forward", watched_forward)
        # Or else the machine's speed would pick the steps that the gate compares.
        patch.setattr(schedule, "time", SimpleNamespace(monotonic=itertools.count().__next__))
        warnings.filterwarnings("ignore", "no bfloat16 instructions")
        with pytest.raises(KeyboardInterrupt) if stop else contextlib.nullcontext():
            lt.train(data, **arguments)
    return bool(compiled)


def marks(seed):
    compiles = [pytest.mark.compiles] if DEAR.get(seed, CHEAP).compile else []
    held = [pytest.mark.filterwarnings("ignore:the model of step .* is held back")]
    return [] if seed in QUICK else [pytest.mark.slow, *compiles, *held * (seed == STUMBLES)]


@pytest.mark.parametrize("seed", [pytest.param(n, marks=marks(n)) for n in [*range(30), *DEAR]])
def test_features_compose(seed, tmp_path):
    rng, data = random.Random(seed), logs.write(tmp_path) / "train.parquet"
    test, way = pq.read_table(tmp_path / "test.parquet"), DEAR.get(seed, CHEAP)
    plain = draw_run(rng, test.column_names, way) | {"out": tmp_path / "plain"}
    print(way, plain)

    def run(arguments, stop=None):
        if way.ranks == 1:
            return train(0, 1, data, arguments, stop)
        return all(on_ranks(way.ranks, train, data, arguments, stop))

    assert run(plain) == way.compile
    quantize = rng.choice([None, *TOLERANCES])
    busy = plain | {
        "out": tmp_path / "busy",
        "checkpoint_every": rng.randint(1, 4),
        "publish": tmp_path / "bundle",
        "publish_every": 0,
        "quantize": quantize,
    }
    stop = rng.randint(2, 15)
    run(busy | {"settings": plain["settings"] | {"storage.tiers": rng.choice(STACKS)}}, stop)
    run(busy)
    expected, found = (
        pa.Table.from_batches(TrainedRun(each["out"]).predict([test])) for each in (plain, busy)
    )
    assert found == expected

    served = lt.Predictor(busy["publish"]).predict(test)
    for label in plain["label"]:
        assert np.std(expected[label]) > 0
        np.testing.assert_allclose(
            served[label], expected[label], atol=TOLERANCES[quantize], rtol=0
        )
