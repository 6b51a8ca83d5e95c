import tracemalloc

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from longtail.training.metrics import BinaryMetrics, probabilities


def measure(logits, labels, run_length=1000):
    logits, labels = np.asarray(logits, np.float32), np.asarray(labels, np.float32)
    with BinaryMetrics(run_length) as metrics:
        for start in range(0, len(logits), 300):
            metrics.add(logits[start : start + 300], labels[start : start + 300])
        return metrics.result()


@pytest.mark.parametrize("run_length", [1, 700, 10**6])
@pytest.mark.parametrize("decimals", [0, 6], ids=["ties", "distinct"])
def test_metrics_equal_scikit_learn_in_memory_and_spilled(run_length, decimals):
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 2, 5000).round(decimals).astype(np.float32)
    scores = probabilities(logits).astype(np.float64)
    labels = rng.random(5000) < scores
    result = measure(logits, labels, run_length)
    assert result.auc == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
    assert result.logloss == pytest.approx(log_loss(labels, scores), rel=1e-6)


def test_one_class_has_no_auc():
    assert measure([1, 2], [1, 1]).auc is None


def test_extreme_logits_give_a_finite_loss():
    assert measure([1000, -1000], [0, 1]).logloss == 1000


def test_memory_does_not_grow_with_the_rows():
    logits = np.linspace(-3, 3, 1_000_000, dtype=np.float32)
    labels = (np.arange(len(logits)) % 2).astype(np.float32)
    tracemalloc.start()
    measure(logits, labels, run_length=30_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < logits.nbytes / 3
