"""A simulated click log with a long tail of ids, whose true click probabilities are known."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_USERS, _ITEMS, _CATEGORIES, _TAGS, _FACTORS = 200_000, 100_000, 40, 60, 4
_DEVICES = {"phone": 0.3, "desktop": -0.2, "tablet": 0.0, "tv": -0.6}


class ClickSimulator:
    """A fixed world of users and items, from which any number of impressions can be drawn.

    The log odds of a click are a sum: a bias for the user, the item, its tags and the device, a
    dislike of high prices, and the match between the user's taste and the item's category.
    """

    def __init__(self, seed: int = 0) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._user_id = np.array([f"u{n:012x}" for n in rng.integers(2**48, size=_USERS)])
        self._user_bias = rng.normal(0, 0.6, _USERS)
        self._taste = rng.normal(0, 0.6, (_USERS, _FACTORS))
        self._item_id = rng.integers(2**63, size=_ITEMS)
        self._category = rng.integers(_CATEGORIES, size=_ITEMS)
        self._style = rng.normal(0, 0.6, (_CATEGORIES, _FACTORS))
        self._price = rng.lognormal(3, 0.8, _ITEMS).round(2)
        tags = [rng.integers(_TAGS, size=count) for count in rng.integers(1, 5, size=_ITEMS)]
        self._tags = np.array(["|".join(f"tag{tag}" for tag in each) for each in tags])
        tag_bias = rng.normal(0, 0.8, _TAGS)
        self._item_bias = rng.normal(0, 0.6, _ITEMS) + [tag_bias[each].mean() for each in tags]

    def draw(self, rows: int) -> tuple[pa.Table, NDArray[np.float64]]:
        """Draws new impressions labelled `click`, with the probability behind each label."""
        user, item = self._zipf(_USERS, rows), self._zipf(_ITEMS, rows)
        device = self._rng.integers(len(_DEVICES), size=rows)
        probability = 1 / (1 + np.exp(-self._log_odds(user, item, device)))
        columns = {
            "click": (self._rng.random(rows) < probability).astype(np.int8),
            "user_id": self._user_id[user],
            "item_id": self._item_id[item],
            "category": self._category[item],
            "tags": self._tags[item],
            "price": self._price[item],
            "device": np.array(list(_DEVICES))[device],
        }
        return pa.table(columns), probability

    def _log_odds(
        self, user: NDArray[np.int64], item: NDArray[np.int64], device: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        match = (self._taste[user] * self._style[self._category[item]]).sum(axis=1)
        context = np.array(list(_DEVICES.values()))[device] - 0.6 * np.log(self._price[item])
        return np.asarray(self._user_bias[user] + self._item_bias[item] + match + context)

    def _zipf(self, population: int, rows: int) -> NDArray[np.int64]:
        weights = np.arange(1, population + 1) ** -1.1
        return self._rng.choice(population, size=rows, p=weights / weights.sum())
