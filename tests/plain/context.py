"""A shop's log and side tables, and their join and histories done plainly with pandas."""

import numpy as np
import pandas as pd

import longtail as lt

SMALL = {"model.hidden": [8], "tables.dim": 4, "train.tensorboard": False}
ROLES = {"label": "click", "user": "user_id", "item": "item_id", "time": "at"}


def shop(rows=3000, users=60, items=80, moments=400, seed=0):
    """A log in no order and with tied times, whose clicks follow the tables; users; and items."""
    rng = np.random.default_rng(seed)
    people = pd.DataFrame(
        {
            "user_id": [f"u{n}" for n in range(users)],
            "city": rng.choice(["Oslo", "Lima", "Pune", None], users),
            "age": rng.integers(18, 80, users),
        }
    )
    things = pd.DataFrame(
        {
            "item_id": np.arange(items) * 7,
            "category": rng.choice(["toys", "books", "food", None], items),
            "price": rng.lognormal(2, 1, items).round(2),
            "tags": ["|".join(rng.choice(list("abcdef"), rng.integers(4))) for _ in range(items)],
        }
    )
    who, what = rng.integers(users, size=rows), rng.integers(items, size=rows)
    chance = 0.15 + 0.6 * (things.category[what] == "toys").to_numpy()
    log = pd.DataFrame(
        {
            "click": (rng.random(rows) < chance).astype(int),
            "user_id": people.user_id[who].to_numpy(),
            "item_id": things.item_id[what].to_numpy(),
            "at": rng.integers(moments, size=rows),
            "slot": rng.choice(["top", "side"], rows),
        }
    )
    return log, people, things


def histories(rows, events, length=50):
    """For each row, its user's last clicked items from before its time, or from ever."""
    clicks = events[events.click == 1].dropna(subset=["user_id", "item_id", "at"])
    clicks = clicks.drop_duplicates(["user_id", "at", "item_id"])
    clicks = clicks.assign(key=lt.keys(clicks.item_id.tolist())).sort_values(["at", "key"])
    by_user = dict(list(clicks.groupby("user_id")))
    times = rows["at"] if "at" in rows else [np.inf] * len(rows)
    own = (by_user.get(user, clicks[:0]) for user in rows.user_id)
    return [e.key[e["at"] < at].tolist()[-length:] for e, at in zip(own, times, strict=True)]


def joined(rows, *tables, events=None, length=50):
    """The rows with the tables' columns, and with a history if there are `events`."""
    for table in tables:
        rows = rows.merge(table, how="left", validate="many_to_one")
    return rows if events is None else rows.assign(history=histories(rows, events, length))


def scores(model, rows):
    """Those of a `Run` or of a `Predictor`."""
    return np.asarray(model.predict(rows)["click"])
