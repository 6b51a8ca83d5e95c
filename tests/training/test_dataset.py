"""Validation data need not have every column of the training data."""

import pytest

from longtail.errors import InvalidValueError
from longtail.training.dataset import Dataset
from longtail.training.overrides import build_config

VALID = {"click": [0, 1], "item": ["a", "b"]}
TRAIN = VALID | {"extra": [2.0, 3.0]}


def dataset(**options):
    config = build_config({"data": {"labels": "click", **options}})
    return Dataset(config, train=TRAIN, valid=VALID)


@pytest.mark.parametrize("resident_rows", [1, 100])
@pytest.mark.parametrize(
    "options", [{"ignore": ["extra"]}, {"weight": "extra"}, {"group": "extra", "ignore": ["extra"]}]
)
def test_it_may_lack_a_column_that_is_no_feature(monkeypatch, options, resident_rows):
    monkeypatch.setattr("longtail.training.dataset._RESIDENT_ROWS", resident_rows)
    (rows,) = dataset(**options).validation()
    assert rows.labels.ravel().tolist() == [0, 1]


def test_a_feature_that_it_lacks_is_refused_with_the_way_out():
    with pytest.raises(InvalidValueError, match=r"(?s)no column 'extra'.*--ignore 'extra'"):
        dataset()
