"""Sets a label's figures beside those that need no model."""

import math
from typing import NamedTuple

from longtail.run.results import LabelMetrics, shown, title

_COUNTS = ("groups", "candidates")
_LOSSES = ("logloss", "rmse")
_DEVIATIONS = 2
_MEANINGS = {
    "auc": "How often a 1 scores above a 0. Higher is better.",
    "logloss": "How far off the probabilities are. Lower is better.",
    "rmse": "The typical error, in the label's units. Lower is better.",
    "r2": "The share of the variance that it explains. Higher is better.",
    "recall@10": "How often a row's item is in the top 10. Higher is better.",
    "hit_rate@10": "How often the next item is in the top 10. Higher is better.",
    "ndcg@10": "The same, with more credit near the top. Higher is better.",
}


class Figure(NamedTuple):
    title: str
    meaning: str
    value: float
    baseline: float


class Result(NamedTuple):
    """One label's main figures beside a baseline's, and its other figures by their titles.

    Attributes:
        baseline, how: the baseline in a word or two, and in words that can follow "beats".
        behind: the titles of the figures in which the model is not clearly better.
    """

    baseline: str
    how: str
    figures: list[Figure]
    behind: list[str]
    others: dict[str, float | None]


def beside_baseline(metrics: LabelMetrics, rows: int, *, retrieval: bool) -> Result:
    """The baseline is popularity, or else the label's mean in the measured rows."""
    own, mean = metrics.figures(), sum(each.share * each.actual for each in metrics.curve)
    name, trivial = "with no model", dict[str, float]()
    if metrics.popularity:
        name, how = "by popularity", "recommending the most popular items to everyone"
        trivial = metrics.popularity
    elif metrics.rmse is not None:
        how = f"always predicting the mean, {shown(float(mean))}"
        if metrics.r2 is not None and metrics.r2 < 1:
            trivial = {"rmse": metrics.rmse / math.sqrt(1 - metrics.r2), "r2": 0.0}
    elif retrieval:  # Its scores only rank.
        how = "ranking at random"
        trivial = {"recall@10": min(10 / (metrics.candidates or 1), 1), "auc": 0.5}
    else:
        how = f"always predicting the label's rate, {100 * mean:.3g}%"
        entropy = sum(-share * math.log(share) for share in (mean, 1 - mean) if share > 0)
        trivial = {"auc": 0.5, "logloss": max(entropy, 0.0)}
    figures, behind = [], []
    for key, meaning in _MEANINGS.items():
        if key in trivial and (value := own.get(key)) is not None:
            del own[key]
            figures.append(Figure(title(key), meaning, value, trivial[key]))
            gain = (value - trivial[key]) * (-1 if key in _LOSSES else 1)
            if gain <= _DEVIATIONS * _noise(key, trivial[key], mean, rows):
                behind.append(title(key))
    others = {title(key): value for key, value in own.items() if key not in _COUNTS}
    return Result(name, how, figures, behind, others)


def _noise(key: str, baseline: float, mean: float, rows: int) -> float:
    """About how far chance lifts a useless model above the baseline. In a loss, it falls behind."""
    if key == "auc":
        return 1 / math.sqrt(max(12 * rows * mean * (1 - mean), 1))
    return math.sqrt(2 * baseline * (1 - baseline) / rows) if "@" in key else 0.0
