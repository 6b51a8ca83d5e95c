"""Compares whole tables: keys, rows, optimizer state, counters and clocks."""

import numpy as np

import longtail as lt
from longtail.table import snapshot
from longtail.table.state import state_of

DIMS = [1, 3, 15, 16, 17, 127, 128, 129, 1024, 1025]


def state(table):
    """Equal only for tables that are the same bit for bit."""
    return {name: array.tobytes() for name, array in snapshot.dump(state_of(table)).items()}


def model_state(model):
    return {name: value.numpy().tobytes() for name, value in model.state_dict().items()}


def column(table, name):
    """One column of the rows, by key."""
    rows = table.to_arrow()
    return dict(zip(rows["key"].to_pylist(), rows[name].to_pylist(), strict=True))


def random_keys(n, seed=0):
    return np.random.default_rng(seed).integers(-(2**63), 2**63, n)


def see(table, optimizer, keys):
    """One step in which each occurrence has a gradient of ones."""
    lt.nn.Embedding(table)(keys).sum().backward()
    optimizer.step()
