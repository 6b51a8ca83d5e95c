"""Runs drawn from a seed: a model, some features, and a setting of every kind for each.

Whatever is drawn, a run that spills its rows, publishes, stops and resumes learns the same bits as
a plain one, and its bundle gives its scores.
"""

import contextlib
import itertools
import random
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest
from plain.zoo import FEATURES, MULTI_TASK, ON_HISTORIES, VARIANTS
from serving import logs

import longtail as lt
from longtail.training.learner import Learner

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


def draw_run(rng, columns):
    """Arguments for `lt.train`."""
    model = dict(rng.choice(list(VARIANTS.values())))
    features = draw_features(rng, model["name"])
    labels = ["click", "buy"] if model["name"] in MULTI_TASK else ["click"]
    read = {*features, *labels, *(["tag_weights"] if "tags" in features else [])}
    owners = [n for n, each in features.items() if each["kind"] != "vector" and "table" not in each]
    if "age" in features and rng.random() < 0.5:
        model["numbers"] = {"kind": rng.choice(["mlp", "periodic", "autodis"])}
    micro_batches = rng.choice([1, 1, 2])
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
    }
    ignore = [name for name in columns if name not in read]
    return {"label": labels, "ignore": ignore, "epochs": 2, "batch_size": 64, "settings": settings}


@contextlib.contextmanager
def stopped_after(steps, monkeypatch):
    step, counter = Learner.step, itertools.count(1)

    def step_and_signal(learner, batch):
        if next(counter) == steps:
            signal.raise_signal(signal.SIGTERM)
        return step(learner, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", step_and_signal)
        with pytest.raises(KeyboardInterrupt):
            yield


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in range(30)]
)
def test_features_compose(seed, tmp_path, monkeypatch):
    rng, data = random.Random(seed), logs.write(tmp_path) / "train.parquet"
    test = pq.read_table(tmp_path / "test.parquet")
    plain = draw_run(rng, test.column_names)
    print(plain)
    expected = lt.train(data, out=tmp_path / "plain", **plain).predict(test)

    quantize = rng.choice([None, *TOLERANCES])
    busy = plain | {
        "out": tmp_path / "busy",
        "checkpoint_every": rng.randint(1, 4),
        "publish": tmp_path / "bundle",
        "publish_every": 0,
        "quantize": quantize,
    }
    with stopped_after(rng.randint(2, 15), monkeypatch):
        lt.train(
            data, **busy | {"settings": plain["settings"] | {"storage.tiers": rng.choice(STACKS)}}
        )
    assert lt.train(data, **busy).predict(test) == expected

    served = lt.Predictor(busy["publish"]).predict(test)
    for label in plain["label"]:
        assert np.std(expected[label]) > 0
        np.testing.assert_allclose(
            served[label], expected[label], atol=TOLERANCES[quantize], rtol=0
        )
