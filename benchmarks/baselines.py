"""Logistic regression and LightGBM, on the keys and numbers that Longtail's own models get.

Each tries a few settings, keeps the best on the validation file, and reports its test AUC.
"""

from typing import Any, NamedTuple

import lightgbm
import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks.public import data_section, files
from longtail.config.layers import build_config
from longtail.data.batch import Batch
from longtail.data.encoding import encoded
from longtail.data.features import FeatureSpec, IdList, Number
from longtail.training.inputs.dataset import Dataset

_PARTS = ("train", "valid", "test")
_INVERSE_PENALTIES = (0.03, 0.1, 0.3, 1, 3)
_LEAVES = (31, 255)
_FEW_IDS = 300  # A list of no more ids than this gets a column for each in the trees.


class Split(NamedTuple):
    x: Any
    y: np.ndarray


class Encoded:
    """A set's three files. Each feature's keys are numbered by those of the training file."""

    def __init__(self, name: str) -> None:
        config = Dataset(build_config(data_section(name))).config
        self.spec: FeatureSpec = config.spec
        self.labels = config.data.labels
        sources = (config.data.open([files(name)[part]]) for part in _PARTS)
        self.batches = [
            Batch.concatenate(list(encoded(source, self.spec, self.labels))) for source in sources
        ]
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


def logistic_regression(data: Encoded) -> dict[str, float]:
    """scikit-learn's, with an L2 penalty."""
    matrices, aucs = [data.one_hot(batch) for batch in data.batches], {}
    for label in data.labels:
        train, valid, test = data.splits(matrices, label)
        model, tried = LogisticRegression(max_iter=1000, warm_start=True, tol=1e-5), []
        for inverse in _INVERSE_PENALTIES:
            model.set_params(C=inverse).fit(*train)
            tried.append([roc_auc_score(y, model.decision_function(x)) for x, y in (valid, test)])
        aucs[label] = max(tried, key=lambda pair: pair[0])[1]
    return aucs


def boosted_trees(data: Encoded) -> dict[str, float]:
    """LightGBM, with ids as categories, stopped early."""
    columns, aucs = [data.columns(batch) for batch in data.batches], {}
    settings = {"objective": "binary", "metric": "auc", "verbose": -1, "num_threads": 1}
    for label in data.labels:
        train, valid, test = data.splits([matrix for matrix, _ in columns], label)
        rows = lightgbm.Dataset(*train, categorical_feature=columns[0][1], free_raw_data=False)
        models = [
            lightgbm.train(
                settings | {"num_leaves": leaves, "learning_rate": 0.1},
                rows,
                num_boost_round=2000,
                valid_sets=[rows.create_valid(*valid)],
                callbacks=[lightgbm.early_stopping(30, verbose=False)],
            )
            for leaves in _LEAVES
        ]
        best = max(models, key=lambda model: model.best_score["valid_0"]["auc"])
        aucs[label] = roc_auc_score(test.y, best.predict(test.x, num_threads=1))
    return aucs
