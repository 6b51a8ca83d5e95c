"""A log with every kind of feature, and small runs on it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from plain.zoo import FEATURES, MULTI_TASK
from torch import nn

from longtail.config.layers import build_config
from longtail.models import Linear, Network

FIRST_USER = 2**53 + 1  # Through a float, two neighbours would be one.


def draw(rows, seed=0, ids=30):
    """About one cell in ten is missing, and one list in twelve is empty."""
    random = np.random.default_rng(seed)

    def holed(values):
        return [None if random.random() < 0.1 else value for value in values]

    users, items = random.integers(0, ids, (2, rows))
    histories = [random.integers(0, ids, n) for n in random.integers(0, 12, rows)]
    tags = [random.integers(0, ids, n) for n in random.integers(0, 3, rows)]
    click = (users % 2 + items % 3 + random.normal(size=rows) > 1.5).astype(int)
    return pa.table({
        "user_id": holed((FIRST_USER + users).tolist()),
        "age": holed(random.integers(10, 70, rows).tolist()),
        "item_id": holed(f"item {item}" for item in items),
        "category": holed((items // 5).tolist()),
        "item_history": [[f"item {item}" for item in history] for history in histories],
        "category_history": [history // 5 for history in histories],
        "tags": [[f"猫{tag}" for tag in some] for some in tags],
        "tag_weights": [random.uniform(0.5, 2, len(some)) for some in tags],
        "time": holed(random.integers(16 * 10**8, 17 * 10**8, rows).tolist()),
        "item_picture": random.normal(size=(rows, 2)).astype(np.float32).tolist(),
        "click": click,
        "buy": click * (random.random(rows) < 0.5),
    })  # fmt: skip


def write(folder):
    """`train.parquet`, and `test.parquet`, in which a third of the ids are new."""
    pq.write_table(draw(600), folder / "train.parquet")
    pq.write_table(draw(257, seed=1, ids=45), folder / "test.parquet")
    return folder


def configure(folder, model, *layers):
    model = {"name": model} if isinstance(model, str) else model
    labels = ["click", "buy"] if model["name"] in MULTI_TASK else ["click"]
    base = {
        "data": {"train": str(folder / "train.parquet"), "labels": labels},
        "model": model,
        "features": FEATURES,
        "tables": {"dim": 4, "init_std": 0.3},
        "train": {"epochs": 1, "batch_size": 64},
    }
    return build_config(base, *layers)


class Looping(Network):
    """A user's network, whose Python loop can be traced at one length only."""

    uses_sequences = True

    def __init__(self, schema):
        super().__init__(schema)
        self.cell, self.last = nn.Linear(schema.dim, schema.dim), Linear(schema.dim, schema.labels)

    def forward(self, inputs):
        state, events = inputs.embeddings.sum(1), inputs.sequences[0]
        for step in range(events.shape[1]):
            going = (inputs.lengths[0] > step).unsqueeze(1)
            state = self.cell(state + events[:, step]).tanh().where(going, state)
        return self.last(state)
