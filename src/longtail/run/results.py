"""What an evaluation reports."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from pydantic import model_serializer

from longtail.settings import Settings
from longtail.wording import printable

_TITLES = {
    "auc": "AUC",
    "group_auc": "AUC by group",
    "logloss": "log loss",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "hit_rate": "hit rate",
    "ndcg": "NDCG",
    "mrr": "MRR",
}
_DETAILS = ("groups", "mae", "calibration", "candidates", "recall@1", "recall@100")


class Bin(NamedTuple):
    """One bin of a calibration curve: its share of all rows, its mean prediction and mean label."""

    share: float
    predicted: float
    actual: float


class LabelMetrics(Settings):
    """One label's metrics. Those that do not apply to it are left unset, and are not written.

    Attributes:
        auc: None where the rows have only one class.
        group_auc: the mean AUC within the `groups` that have both classes, each by its size.
        calibration: the mean prediction over the mean label; None if the latter is 0.
        r2: the share of the label's variance that is explained; None if it has none.
        recall: by k, the share of positive rows whose item ranks in the top k of `candidates`.
        curve: the calibration curve.
        ranking: a next-item model's figures, and `popularity` those of ranking by count.
    """

    auc: float | None = None
    group_auc: float | None = None
    groups: int | None = None
    logloss: float | None = None
    rmse: float | None = None
    mae: float | None = None
    r2: float | None = None
    calibration: float | None = None
    recall: dict[int, float] | None = None
    candidates: int | None = None
    curve: tuple[Bin, ...] = ()
    ranking: dict[str, float] | None = None
    popularity: dict[str, float] | None = None

    @model_serializer(mode="wrap")
    def _only_what_applies(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}

    def figures(self) -> dict[str, float | None]:
        """Returns the metrics that are single numbers, by names such as "auc" and "recall@10"."""
        recalls = {f"recall@{k}": share for k, share in (self.recall or {}).items()}
        return (
            self.model_dump(exclude={"curve", "recall", "ranking", "popularity"})
            | recalls
            | (self.ranking or {})
        )

    def score(self, *, retrieval: bool = False) -> float:
        """Returns AUC or R², or where that is undefined, minus the loss. Higher is better."""
        if self.ranking:
            return self.ranking["ndcg@10"]
        if retrieval and self.recall:
            return float(np.mean(list(self.recall.values())))
        if (main := self.auc if self.rmse is None else self.r2) is not None:
            return main
        return -(self.logloss or self.rmse or 0.0)


class Evaluation(Settings):
    """The metrics of each label over some rows."""

    rows: int
    metrics: dict[str, LabelMetrics]

    def score(self, *, retrieval: bool = False) -> float:
        """Returns the labels' mean score. Higher is better. With `retrieval`, recall decides."""
        return float(np.mean([each.score(retrieval=retrieval) for each in self.metrics.values()]))

    def summary(self) -> dict[str, Any]:
        """Returns the metrics as `evaluate --json` prints them and `metrics.jsonl` holds them."""
        found = {"rows": self.rows, "metrics": {n: m.figures() for n, m in self.metrics.items()}}
        baseline = next((each.popularity for each in self.metrics.values()), None)
        return found | ({"popularity": baseline} if baseline else {})


def title(figure: str) -> str:
    """Returns a figure's name for display."""
    name, at, k = figure.partition("@")
    return _TITLES.get(name, name) + at + k


def shown(value: float | None) -> str:
    """Formats a figure's value for display."""
    if value is None:
        return "undefined"
    if isinstance(value, int) or abs(value) >= 10_000:
        return f"{value:,.0f}"
    return f"{value:.4f}" if abs(value) >= 0.001 or not value else f"{value:.2e}"


def describe(evaluation: Evaluation, *, brief: bool = False) -> list[str]:
    """Formats the metrics as one line for each label, and unless `brief` one for a baseline."""
    lines = [(printable(label), each.figures()) for label, each in evaluation.metrics.items()]
    baselines = (each.popularity for each in evaluation.metrics.values() if not brief)
    lines += [("by popularity alone", dict(figures)) for figures in baselines if figures]
    return [
        f"{heading}: "
        + ", ".join(
            f"{title(name)} {shown(value)}"
            for name, value in figures.items()
            if not (brief and name in _DETAILS)
        )
        for heading, figures in lines
    ]
