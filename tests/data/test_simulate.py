import numpy as np
import pytest

from longtail.data.simulate import ClickSimulator


def test_the_log_is_repeatable_long_tailed_and_true_to_its_probabilities():
    log, probability = ClickSimulator(seed=1).draw(50_000)
    assert log.equals(ClickSimulator(seed=1).draw(50_000)[0])
    _, counts = np.unique(log["item_id"], return_counts=True)
    assert (counts == 1).mean() > 0.5
    assert counts.max() > 1000
    for rows in (probability > 0.3, probability <= 0.3):
        clicks = log["click"].to_numpy()[rows]
        assert clicks.mean() == pytest.approx(probability[rows].mean(), abs=0.02)
