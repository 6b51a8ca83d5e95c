"""Ranks, rank correlation and the AUC of unweighted rows that are in memory."""

import numpy as np

from longtail.data.batch import Doubles


def rank_correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Return Spearman's correlation, or 0 if either side is constant."""
    if np.ptp(one) == 0 or np.ptp(other) == 0:
        return 0.0
    return float(np.corrcoef(_centred_ranks(one), _centred_ranks(other))[0, 1])


def auc_terms(scores: np.ndarray, labels: np.ndarray) -> Doubles:
    """Return a term for each row, whose mean is the AUC less a half. The labels must vary.

    For labels that are quantities, the mean is about half the rank correlation.
    """
    ours, theirs = _centred_ranks(scores), _centred_ranks(labels)
    return np.asarray(ours * theirs / (2 * np.mean(theirs**2)))


def _centred_ranks(values: np.ndarray) -> Doubles:
    """Rank values around 0. Ties share their mean rank."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts + len(values)) / 2)[which])
