import datetime

import numpy as np
import pyarrow as pa
import pytest

from longtail.data.features import Id, IdList, Number
from longtail.data.guess import guess_feature
from longtail.data.infer import infer_features
from longtail.data.source import Source
from longtail.errors import InvalidValueError

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", ["a", "b"], Id()),
        ("x", ["007", "12"], Id()),
        ("x", [True, False], Id()),
        ("x", [b"\xff\x00"], Id()),
        ("x", [None, None], Id()),
        ("x", [2**62, 5], Id()),
        ("x", RNG.integers(10**6, size=2000), Id()),
        ("userId", [1, 2], Id()),
        ("item", [1.0, None], Id()),
        ("x", ["Married, spouse present", "Single"], Id()),
        ("x", ["0.5", "NA", "3"], Number()),
        ("x", RNG.lognormal(5, 2, 2000).astype(int), Number()),
        ("user_age", [20, 30], Number()),
        ("clicks_per_user", [20, 30], Number()),
        ("duration", RNG.integers(10**6, size=2000), Number()),
        ("x", ["a|b", "c"], IdList()),
        ("x", ["a;b", "c"], IdList(separator=";")),
        ("x", ["1,2,3", "4"], IdList(separator=",")),
        ("x", ["1 2 3", "4"], IdList(separator=" ")),
        ("x", [[1], []], IdList()),
    ],
)
def test_a_column_is_read_as_a_person_would(name, cells, expected):
    assert guess_feature(name, [pa.array(cells)]).feature == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["1,5", "2"], "a number or two ids"), ([datetime.date(2020, 1, 1)], "has the type date32")],
)
def test_a_column_that_cannot_be_guessed_is_refused(cells, message):
    with pytest.raises(InvalidValueError, match=message):
        guess_feature("x", [pa.array(cells)])


def test_labels_ignored_columns_and_a_pandas_index_are_not_features(write):
    spec, _ = infer_features(Source([write(",y,a,b,c\n0,1,x,2.5,z\n")]), ["y"], ignore=["c"])
    assert (spec.columns, spec.numbers) == (["a", "b"], ["b"])


def test_a_given_kind_overrides_the_guess(write):
    source = Source([write("y,age,user\n1,20,3\n0,30,4\n")])
    spec, _ = infer_features(source, ["y"], given={"age": Id(), "user": Number()})
    assert spec.numbers == ["user"]


def test_a_stray_word_among_numbers_is_an_error_and_not_a_reason_to_make_ids(write):
    source = Source([write("y,x\n" + "1,2.5\n" * 99 + "0,oops\n")])
    with pytest.raises(InvalidValueError, match="line 101, column 'x': 'oops' is not a number"):
        infer_features(source, ["y"])


@pytest.mark.parametrize(
    ("content", "ignore", "message"),
    [
        ("y,item\n", [], "has no rows"),
        ("y,item\n1,2\n", ["item"], "needs features"),
        ("y,item\n1,2\n", ["itm"], "no column 'itm' to ignore; did you mean 'item'"),
    ],
)
def test_unusable_data_is_refused(write, content, ignore, message):
    with pytest.raises(InvalidValueError, match=message):
        infer_features(Source([write(content)]), ["y"], ignore)
