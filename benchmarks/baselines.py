"""Logistic regression and LightGBM, on the keys and numbers that Longtail's own models get.

Each tries a few settings, keeps the best on the validation file, and reports its test AUC and
log loss.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from longtail.config.layers import build_config
from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec, IdList, Number
from longtail.training.inputs.dataset import Dataset

_INVERSE_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1, 3)
_LEAVES_AND_RATES = ((31, 0.05), (255, 0.1))
_PRIOR_ROWS = 4
_FEW_IDS = 300  # A list of no more ids than this gets a column for each in the trees.


class Split(NamedTuple):
    x: Any
    y: np.ndarray


class Encoded:
    """A set's three files. Each feature's keys are numbered by those of the training file."""

    def __init__(self, data: dict[str, Any], test: str) -> None:
        own = Dataset(build_config({"data": data}))
        # With both files, the test rows' histories have the validation's events, as a run's do.
        both = Dataset(build_config({"data": data | {"valid": [data["valid"], test]}}))
        self.spec: FeatureSpec = own.config.spec
        self.labels = own.config.data.labels
        parts = (own.epoch(1), own.validation(), both.validation())
        train, valid, later = (Batch.concatenate(list(part)) for part in parts)
        self.batches = [train, valid, later[len(valid) :]]
        self.order = np.arange(len(train)) if train.times is None else train.times.argsort()
        places = enumerate(self.spec.keyed)
        self._known = {name: np.unique(self.batches[0].bag(i)[0]) for i, name in places}

    def bags(self, batch: Batch, name: str) -> sparse.csr_array:
        """(B, known keys): each key's share of its bag."""
        keys, offsets, _ = batch.bag(self.spec.keyed.index(name))
        known, lengths = self._known[name], np.diff(offsets)
        columns = np.searchsorted(known, keys).clip(max=len(known) - 1)
        shares = (known[columns] == keys) / np.repeat(lengths, lengths)
        matrix = sparse.csr_array((shares, columns, offsets), (len(batch), len(known)), copy=True)
        matrix.eliminate_zeros()
        return matrix

    def one_hot(self, batch: Batch) -> sparse.csr_array:
        parts = [self.bags(batch, name) for name in self.spec.keyed]
        return sparse.hstack([*parts, sparse.csr_array(batch.numbers)], format="csr")

    def columns(self, batch: Batch) -> tuple[np.ndarray, list[int]]:
        """A matrix for trees, and which of its columns are categories."""
        categories, numbers = [], [batch.numbers]
        for name in self.spec.keyed:
            if isinstance(self.spec.features[name], IdList):
                numbers += self._about_list(batch, name)
            elif not isinstance(self.spec.features[name], Number):
                bags = self.bags(batch, name)
                categories.append(np.where(bags.sum(1), bags @ np.arange(bags.shape[1]), np.nan))
        return np.column_stack(categories + numbers), list(range(len(categories)))

    def _about_list(self, batch: Batch, name: str) -> list[np.ndarray]:
        """Its length, its ids if they are few, and how much of it, and its end, is the target."""
        keys, offsets, _ = batch.bag(self.spec.keyed.index(name))
        lengths, bags = np.diff(offsets), self.bags(batch, name)
        about = [lengths, *([bags.toarray()] if bags.shape[1] <= _FEW_IDS else [])]
        if target := self.spec.target_of(name):
            same = keys == np.repeat(batch.bag(self.spec.keyed.index(target))[0], lengths)
            matches = np.diff(np.append(0, same.cumsum())[offsets])
            about += [matches / lengths.clip(min=1), same[offsets[1:] - 1] * (lengths > 0)]
        return about

    def splits(self, matrices: list[Any], label: str) -> list[Split]:
        column = self.labels.index(label)
        pairs = zip(matrices, self.batches, strict=True)
        return [Split(x, batch.labels[:, column].copy()) for x, batch in pairs]


def _figures(test: Split, scores: np.ndarray) -> list[float]:
    return [roc_auc_score(test.y, scores), log_loss(test.y, scores)]


def logistic_regression(data: Encoded, label: str) -> list[float]:
    """scikit-learn's, with an L2 penalty."""
    train, *others = data.splits([data.one_hot(batch) for batch in data.batches], label)
    model, tried = LogisticRegression(max_iter=1000, warm_start=True, tol=1e-5), []
    for inverse in _INVERSE_PENALTIES:
        model.set_params(C=inverse).fit(*train)
        tried.append([_figures(part, model.predict_proba(part.x)[:, 1]) for part in others])
        if tried[-1][0][0] < max(valid[0] for valid, _ in tried):
            break
    return max(tried, key=lambda pair: pair[0][0])[1]


def boosted_trees(data: Encoded, label: str) -> list[float]:
    """LightGBM, with ids as categories, with their past rates, or with both."""
    columns = [data.columns(batch) for batch in data.batches]
    plain, categories = [matrix for matrix, _ in columns], columns[0][1]
    many = [i for i in categories if np.nanmax(plain[0][:, i]) >= _FEW_IDS]
    labels = data.splits(plain, label)[0].y
    rates = [_past_rates([x[:, i] for x in plain], labels, data.order) for i in many]
    both = [np.column_stack(parts) for parts in zip(plain, *rates, strict=True)]
    only_rates = [np.where(np.isin(np.arange(x.shape[1]), many), 0, x) for x in both]
    tried = [
        each
        for matrices in ([plain, both, only_rates] if many else [plain])
        for each in _trees(*data.splits(matrices, label), categories)
    ]
    return max(tried, key=lambda pair: pair[0])[1]


def _trees(
    train: Split, valid: Split, test: Split, categories: list[int]
) -> Iterator[tuple[float, list[float]]]:
    """Yields the validation AUC and the test's figures for each size of tree, stopped early."""
    settings = {"objective": "binary", "metric": "auc", "verbose": -1, "num_threads": 1}
    rows = lightgbm.Dataset(*train, categorical_feature=categories, free_raw_data=False)
    for leaves, rate in _LEAVES_AND_RATES:
        model = lightgbm.train(
            settings | {"num_leaves": leaves, "learning_rate": rate},
            rows,
            num_boost_round=2000,
            valid_sets=[rows.create_valid(*valid)],
            callbacks=[lightgbm.early_stopping(30, verbose=False)],
        )
        scores = model.predict(test.x, num_threads=1)
        yield model.best_score["valid_0"]["auc"], _figures(test, scores)


def _past_rates(ids: list[np.ndarray], labels: np.ndarray, order: np.ndarray) -> list[np.ndarray]:
    """Each id's count and smoothed rate: in the earlier training rows, or for others in all."""
    train, labels = ids[0][order], labels[order]
    groups = pd.Series(labels).groupby(train, dropna=False)
    past = np.empty((len(order), 2))
    past[order] = np.column_stack([groups.cumcount(), groups.cumsum() - labels])
    totals = groups.agg(["count", "sum"])
    counts = [past, *(totals.reindex(part).fillna(0).to_numpy() for part in ids[1:])]
    prior = _PRIOR_ROWS * labels.mean()
    return [
        np.column_stack([n, (ones + prior) / (n + _PRIOR_ROWS)])
        for n, ones in map(np.transpose, counts)
    ]
