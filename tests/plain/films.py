"""Viewers who watch films in order, each within one genre, and the plain way to rank."""

import numpy as np
import pandas as pd

GENRES = ("drama", "comedy", "horror")
SMALL = {"tables.dim": 16, "model.blocks": 1, "model.dropout": 0.1, "train.tensorboard": False}
ROLES = {"user": "viewer", "item": "film", "time": "at"}


def film(number):
    """Ids of three sorts: digits, digits with a leading zero, and text."""
    return (str(number), f"0{number}", f"é {number}")[number % 3]


def films(count=60):
    numbers = np.arange(count)
    tags = [f"t{n % 4}|u{n % 5}" for n in numbers]
    genres = [GENRES[n // 20 % 3] for n in numbers]
    return pd.DataFrame(
        {"film": list(map(film, numbers)), "genre": genres, "tags": tags, "length": numbers % 7 / 2}
    )


def viewings(viewers=300, seed=0, start=0):
    """Each viewer goes on to the next film of a genre's 20, or now and then skips one."""
    rng, rows = np.random.default_rng(seed), []
    for viewer in range(viewers):
        genre, steps = rng.integers(3), 1 + (rng.random(rng.integers(4, 10)) < 0.15)
        numbers = 20 * genre + (rng.integers(20) + steps.cumsum()) % 20
        rows += [(f"v{viewer}", film(n), start + at) for at, n in enumerate(numbers)]
    return pd.DataFrame(rows, columns=["viewer", "film", "at"])


def split(log):
    """All but each viewer's last two, the one before the last, and the last."""
    left = log.groupby("viewer").cumcount(ascending=False)
    return log[left > 1], log[left == 1], log[left == 0]


def figures(lists, following, catalogue):
    """Counts from whole ranked lists what `evaluate` reports."""
    ranks = np.array(
        [one.index(f) + 1 if f in one else np.inf for one, f in zip(lists, following, strict=True)]
    )
    return {
        "hit_rate@10": (ranks <= 10).mean(),
        "ndcg@10": ((ranks <= 10) / np.log2(ranks + 1)).mean(),
        "mrr": (1 / ranks).mean(),
        "coverage": len({f for one in lists for f in one[:10]}) / catalogue,
    }
