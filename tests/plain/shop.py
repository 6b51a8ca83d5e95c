"""Small logs with a known truth, and a quick way to train on them."""

import itertools

import numpy as np
import pandas as pd

import longtail as lt

DAY = 86_400
START = 1_700_006_400  # 2023-11-15, at midnight.


def coin(rng, logits):
    return (rng.logistic(size=len(logits)) < logits).astype(int)


def visits(rows, seed=0, *, users=150, items=80, bias=0.0):
    """Each user and item adds a fixed amount to the logit of `click`, in every log."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(7).normal(size=users + items)
    user, item = rng.integers(users, size=rows), rng.integers(items, size=rows)
    click = coin(rng, effects[user] + effects[users + item] + bias)
    return pd.DataFrame({"user_id": user, "item_id": item, "click": click})


def timed(log, first_day=0, days=10):
    """With a `timestamp` that is spread evenly over some days, in the rows' order."""
    seconds = np.linspace(first_day, first_day + days, len(log), endpoint=False) * DAY
    return log.assign(timestamp=START + seconds.astype(int))


def browsing(rows, seed=0):
    """An item is clicked, nine times in ten, if it is from the shelf of those in `hist_items`."""
    rng = np.random.default_rng(seed)
    item, shelf = rng.integers(1, 61, size=rows), rng.integers(2, size=rows)
    past = [(rng.integers(1, 31, size=rng.integers(1, 12)) + 30 * one).tolist() for one in shelf]
    click = ((item > 30) == shelf) ^ (rng.random(rows) < 0.1)
    return pd.DataFrame({"item_id": item, "hist_items": past, "click": click.astype(int)})


def join(lists, separator="|"):
    return [separator.join(map(str, each)) for each in lists]


class Shop:
    """Saves logs and trains on them, in one folder."""

    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count()

    def save(self, log, name=None, **options):
        path = self.folder / (name or f"log{next(self._numbers)}.csv")
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".jsonl":
            log.to_json(path, orient="records", lines=True)
        elif path.suffix == ".parquet":
            log.to_parquet(path, index=False)
        else:
            log.to_csv(path, index=False, **options)
        return path

    def train(self, data, settings=None, **flags):
        """With the default settings but for a smaller network. A frame is saved as CSV first."""
        quick = {"train.tensorboard": False, "model.hidden": [64, 32]}
        flags = {"label": "click", "out": self.folder / f"run{next(self._numbers)}"} | flags
        return lt.train(self._path(data), settings=quick | (settings or {}), **flags)

    def test(self, run, data, metric="auc"):
        return run.evaluate(self._path(data))["metrics"]["click"][metric]

    def scores(self, run, data):
        return run.predict(self._path(data))["click"].to_numpy()

    def _path(self, data):
        return self.save(data) if isinstance(data, pd.DataFrame) else data
