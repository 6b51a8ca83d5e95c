"""A run's validation rows: those of other files, or those held out."""

import numpy as np
import pytest

from longtail.config.layers import build_config
from longtail.errors import InvalidValueError
from longtail.training.inputs.dataset import Dataset

VALID = {"click": [0, 1], "item": ["a", "b"]}
TRAIN = VALID | {"extra": [2.0, 3.0]}


def dataset(**options):
    config = build_config({"data": {"labels": "click", **options}})
    return Dataset(config, train=TRAIN, valid=VALID)


@pytest.mark.parametrize("resident_rows", [1, 100])
@pytest.mark.parametrize(
    "options", [{"ignore": ["extra"]}, {"weight": "extra"}, {"group": "extra", "ignore": ["extra"]}]
)
def test_validation_data_may_lack_a_column_that_is_no_feature(monkeypatch, options, resident_rows):
    monkeypatch.setattr("longtail.training.inputs.dataset._RESIDENT_ROWS", resident_rows)
    (rows,) = dataset(**options).validation()
    assert rows.labels.ravel().tolist() == [0, 1]


def test_a_feature_that_validation_data_lacks_is_refused_with_the_way_out():
    with pytest.raises(InvalidValueError, match=r"(?s)no column 'extra'.*--ignore 'extra'"):
        dataset()


def test_the_rows_held_out_do_not_follow_a_column_that_was_drawn_with_the_same_seed():
    drawn = np.random.default_rng(0).random(2000)
    config = build_config({"seed": 0, "data": {"labels": "click"}})
    [held] = Dataset(config, train={"click": drawn > 0.5, "item": ["a", "b"] * 1000}).validation()
    assert 0.3 < held.labels.mean() < 0.7
