import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

from longtail.data.batch import Batch
from longtail.data.features.targets import NO_GROUP
from longtail.errors import InvalidValueError
from longtail.evaluation.evaluator import BinaryMetrics, Evaluator, probabilities
from longtail.evaluation.recall import Recall


def measure(logits, labels, run_length=1000, piece=300, **columns):
    logits, labels = np.asarray(logits, np.float32), np.asarray(labels, np.float32)
    with BinaryMetrics(run_length) as metrics:
        for start in range(0, len(logits), piece):
            rows = slice(start, start + piece)
            metrics.add(logits[rows], labels[rows], **{n: c[rows] for n, c in columns.items()})
        return metrics.result()


def draw(rows, decimals=6):
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 2, rows).round(decimals).astype(np.float32)
    scores = probabilities(logits).astype(np.float64)
    weights = rng.choice([0, 0.5, 1, 7], rows).astype(np.float32)
    return logits, scores, rng.random(rows) < scores, weights


@pytest.mark.parametrize("run_length", [90, 10**6])
@pytest.mark.parametrize("decimals", [0, 6], ids=["ties", "distinct"])
@pytest.mark.parametrize("weighted", [False, True])
def test_metrics_equal_scikit_learn_in_memory_and_spilled(run_length, decimals, weighted):
    logits, scores, labels, weights = draw(3000, decimals)
    result = measure(logits, labels, run_length, **({"weights": weights} if weighted else {}))
    weights = weights if weighted else None
    auc = sk.roc_auc_score(labels, scores, sample_weight=weights)
    assert result.auc == pytest.approx(auc, abs=1e-12)
    assert result.logloss == pytest.approx(sk.log_loss(labels, scores, sample_weight=weights))
    ratio = np.average(scores, weights=weights) / np.average(labels, weights=weights)
    assert result.calibration == pytest.approx(ratio)


@pytest.mark.parametrize("run_length", [60, 10**6])
@pytest.mark.parametrize("decimals", [0, 6], ids=["ties", "distinct"])
def test_auc_by_group_is_the_weighted_mean_over_groups_of_both_classes(run_length, decimals):
    logits, scores, labels, weights = draw(1500, decimals)
    keys = np.array([NO_GROUP, 1 - 2**63, 2**63 - 1, *range(-20, 60)])
    groups = keys[np.random.default_rng(1).zipf(1.4, 1500) % len(keys)]  # One outgrows a run.
    frame = pd.DataFrame({"y": labels, "p": scores, "w": weights, "g": groups})
    frame = frame[(frame.w > 0) & (frame.g != NO_GROUP)]
    mixed = [rows for _, rows in frame.groupby("g") if rows.y.nunique() == 2]
    aucs = [sk.roc_auc_score(rows.y, rows.p, sample_weight=rows.w) for rows in mixed]
    result = measure(logits, labels, run_length, weights=weights, groups=groups)
    assert 1 < result.groups == len(mixed) < frame.g.nunique()
    assert result.group_auc == pytest.approx(np.average(aucs, weights=[m.w.sum() for m in mixed]))


def test_what_is_undefined_is_none_and_what_does_not_apply_is_absent():
    result = measure([1, 2], [0, 0], groups=np.array([1, 2])).figures()
    assert result.pop("logloss") > 0
    assert result == {"auc": None, "group_auc": None, "groups": 0, "calibration": None}


def test_extreme_scores_give_a_finite_loss():
    assert measure([1000, -1000], [0, 1]).logloss == 1000
    with Evaluator(["y"]) as evaluator:
        evaluator.add_rows(np.float32([[1], [0]]), np.float32([[0], [1]]), logits=False)
        assert 10 < evaluator.result().metrics["y"].logloss < 100


def test_the_calibration_curve_is_in_tenths_and_shows_a_bias():
    logits, scores, labels, _ = draw(50_000)
    share, predicted, actual = np.array(measure(logits, labels, 10**6, 5000).curve).T
    np.testing.assert_allclose(share, 0.1, atol=0.002)
    np.testing.assert_allclose(predicted, np.sort(scores).reshape(10, -1).mean(1), rtol=0.02)
    np.testing.assert_allclose(actual, predicted, atol=0.02)
    assert all(each.predicted > each.actual for each in measure(logits + 1, labels).curve)


@pytest.mark.parametrize("centre", [0, -5, 2e6])
def test_regression_equals_scikit_learn_at_any_offset(centre):
    noise, _, _, weights = draw(2000)
    values = (centre + np.linspace(-20, 20, 2000)).astype(np.float32)
    labels = values + noise
    with Evaluator(["y"], ["y"]) as evaluator:
        for rows in np.array_split(np.random.default_rng(0).permutation(2000), 3):
            evaluator.add_rows(values[rows, None], labels[rows, None], weights[rows])
        result = evaluator.result().metrics["y"]
    plain = {"rmse": sk.root_mean_squared_error, "mae": sk.mean_absolute_error, "r2": sk.r2_score}
    for name, function in plain.items():
        expected = function(labels.astype(float), values.astype(float), sample_weight=weights)
        assert getattr(result, name) == pytest.approx(expected)
    predicted = [each.predicted for each in result.curve]
    assert (len(predicted), predicted) == (10, sorted(predicted))


def test_rows_without_weight_are_refused():
    with Evaluator(["y"]) as evaluator:
        evaluator.add_rows(np.float32([[1]]), np.float32([[1]]), np.float32([0]))
        with pytest.raises(InvalidValueError, match="weight of 0"):
            evaluator.result()


def test_groups_without_a_binary_label_are_refused():
    with Evaluator(["y"], ["y"]) as evaluator, pytest.raises(InvalidValueError, match="binary"):
        evaluator.add_rows(np.float32([[1]]), np.float32([[1]]), groups=np.array([1]))


def recall_of(users, catalogue, chosen, weights, **limits):
    recall = Recall(**limits)
    ids = np.random.default_rng(0).integers(2**64, size=len(catalogue), dtype=np.uint64)
    for rows in np.array_split(np.arange(len(users)), 7):
        recall.add(users[rows], catalogue[chosen[rows]], ids[chosen[rows]], weights[rows])
    return recall.result([1, 10])


def test_recall_equals_a_plain_ranking_and_a_sample_comes_close():
    rng = np.random.default_rng(0)
    catalogue, chosen = rng.normal(size=(200, 8)).astype(np.float32), rng.integers(200, size=6000)
    users = catalogue[chosen] + rng.normal(size=(6000, 8)).astype(np.float32)
    weights = rng.choice([0, 1, 2], 6000).astype(np.float32)
    places = (np.argsort(-users @ catalogue.T, axis=1) == chosen[:, None]).argmax(1)
    expected = {k: np.average(places < k, weights=weights) for k in (1, 10)}
    assert recall_of(users, catalogue, chosen, weights) == (pytest.approx(expected), 200)
    sampled, _ = recall_of(users, catalogue, chosen, weights, queries=1000)
    assert expected != sampled == pytest.approx(expected, abs=0.05)
    easier, candidates = recall_of(users, catalogue, chosen, weights, items=50)
    assert (candidates, easier[1] > expected[1]) == (50, True)


def test_towers_that_cannot_tell_items_apart_get_no_credit():
    same = np.ones((100, 4), np.float32)
    assert recall_of(same, same, np.arange(100), same[:, 0]) == ({1: 0, 10: 0}, 100)


def test_an_item_is_known_by_its_own_features_alone():
    users, items = [[1], [2], [3], [4], [5]], [[7, 8], [7, 8], [7], [], [7, 8]]
    keys = np.array([key for bag in users + items for key in bag])
    offsets = np.cumsum([0, *map(len, users + items)])
    numbers = np.float32([[0, 1], [9, 1], [0, 1], [0, 1], [0, 2]])
    hashes = Batch(keys, offsets, numbers, np.zeros((5, 1), np.float32)).hashes([1], numbers[:, 1])
    assert hashes[0] == hashes[1]
    assert len(set(hashes.tolist())) == 4


def test_memory_does_not_grow_with_the_rows():
    def peak(rows):
        logits = np.linspace(-3, 3, rows, dtype=np.float32)
        labels, groups = (np.arange(rows) % 2).astype(np.float32), np.arange(rows) // 10
        tracemalloc.start()
        measure(logits, labels, 20_000, 5000, groups=groups)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(1_000_000) < 1.5 * peak(100_000)
