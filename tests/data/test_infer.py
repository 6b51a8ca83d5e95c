import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import longtail as lt
from longtail.data.encoding import with_columns
from longtail.data.features import Cross, Id, IdList, Number, Timestamp, Vector
from longtail.data.features.near_duplicate_ids import Matching
from longtail.data.inference.guess import guess_feature
from longtail.data.inference.infer import resolve
from longtail.data.options import DataOptions
from longtail.data.source import Source
from longtail.errors import InvalidValueError, LongtailWarning

RNG = np.random.default_rng(0)
ROWS = 2000
CLICKS = RNG.integers(2, size=ROWS)


def infer(data, given=None, inherited=None, **options):
    options = DataOptions(**{"labels": ["y"], **options})
    return resolve(options, options.open(data), given, inherited)


def kinds(data, **options):
    return {name: each.kind for name, each in infer(data, **options).spec.features.items()}


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", ["a", "b"], Id()),
        ("x", ["007", "12"], Id()),
        ("x", [b"\xff\x00"], Id()),
        ("x", [None, None], Id()),
        ("x", [2**62, 5], Id()),
        ("x", RNG.integers(10**6, size=2000), Id()),
        ("x", RNG.lognormal(9, 2, 900).astype(int)[RNG.zipf(1.2, 30_000) % 900] | 1, Id()),
        ("userId", [1, 2], Id()),
        ("item", [1.0, None], Id()),
        ("x", ["Married, spouse present", "Single"], Id()),
        ("x", ["0.5", "NA", "3"], Number()),
        ("x", ["True", "false"], Number()),
        ("x", RNG.lognormal(5, 2, 30_000).astype(int), Number()),
        ("user_age", [20, 30], Number()),
        ("clicks_per_user", [20, 30], Number()),
        ("duration", RNG.integers(10**6, size=2000), Number()),
        ("x", ["1,234.5", "12"], Number()),
        ("price", ["1,5", "2"], Number()),
        ("x", ["(3383.7)", "12"], Number()),
        ("x", ["3383.7-", "12"], Number()),
        ("x", ["$370.86", "($1,200.50)"], Number()),
        ("x", ["12%", "7 %"], Number()),
        ("x", ["1 234.5", "12"], Number()),
        ("x", ["101 202", "303"], IdList(separator=" ")),
        ("x", ["$", "$$"], Id()),
        ("x", ["a|b", "c"], IdList()),
        ("x", ["a;b", "c"], IdList(separator=";")),
        ("x", ["1,2,3", "4"], IdList(separator=",")),
        ("x", ["101,202,303", "404"], IdList(separator=",")),
        ("item_ids", ["1,5", "2"], IdList(separator=",")),
        ("x", ["i1 i2 i3", "i4"], IdList(separator=" ")),
        ("x", ["3:0.5 7:1", "4:2"], IdList(separator=" ", weight_separator=":")),
        ("x", ["size:3|colour:2"], IdList()),
        ("x", [[1], []], IdList()),
        ("x", ["['a', 'b']", "[]"], IdList()),
        ("x", ["{7}"] * 200 + ["{1,2}"], IdList(separator=",")),
        ("x", ["('a', 'b')", "()"], IdList(separator=",")),
        ("x", ["(48.85, 2.35)"], Vector(size=2, separator=",")),
        ("x", ["(1,200.5)", "(3)"], Number()),
        ("x", ["{8F3A-11D0}"], Id()),
        ("x", [[0.5, 1], None], Vector(size=2)),
        ("x", ["0.5,1,-2e-3"], Vector(size=3, separator=",")),
        ("x", [datetime.date(2020, 1, 1)], Timestamp()),
        ("x", ["2020-01-01 10:00:00", "5 Jan 2020", "NaT"], Timestamp()),
        ("x", ["01/02/2024", "13/02/2024"], Timestamp(format="%d/%m/%Y")),
        ("x", ["1/2/2024 3:04 PM", "2/13/2024 0:00"], Timestamp(format="%m/%d/%Y")),
        ("timestamp", [1362062307], Timestamp()),
        ("created_at", [1362062307000], Timestamp()),
        ("hour", [14102100, 14103023], Timestamp(format="%y%m%d%H")),
        ("day", [20141021], Timestamp(format="%Y%m%d")),
        ("Order Date", [45292, 45300.5], Timestamp(format="excel")),
        ("watch_time", [45292, 45300.5], Number()),
        ("hour", [0, 23], Number()),
        ("watch_time", [12, 7000], Number()),
    ],
)
def test_a_column_is_read_as_a_person_would(name, cells, expected):
    assert guess_feature(name, [pa.array(cells)]).feature == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,5", "2"], "a number or two ids"),
        (["$1.5", "2", "3 €"], "several currencies, such as '.1.5' and '3 €'"),
        (["01/02/2024"], "the day or the month could come first"),
        ([[[1]]], "has the type large_list"),
    ],
)
def test_a_column_that_cannot_be_guessed_is_refused(cells, message):
    with pytest.raises(InvalidValueError, match=message):
        guess_feature("x", [pa.array(cells)])


def test_the_weights_of_a_list_may_have_decimal_commas(write, assert_same):
    text = "y;tags\n1;sport:0.7|news:0.3\n0;news:1|art:0.25\n"
    points, commas = infer(write(text)), infer(write(text.replace(".", ",")))
    assert commas.spec.weighted
    assert_same(commas.sample, points.sample)


def test_decimal_commas_give_the_numbers_that_points_do(write, assert_same):
    points = infer(write("y,a,b\n1,1.5,1234.5\n0,2.125,1000\n"))
    commas = infer(write("y;a;b\n1;1,5;1.234,5\n0;2,125;1.000\n"))
    assert commas.spec == points.spec
    assert_same(commas.sample, points.sample)


AMOUNTS = RNG.normal(0, 3000, 150).round(1)


def accounting(x):
    return f"({-x:,.2f})" if x < 0 else f"{x:,.2f}"


def german(x):
    return f"{x:,.2f}".translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    "spell",
    [
        accounting,
        lambda x: f"${accounting(x)}",
        lambda x: f"{abs(x)}{'-' * int(x < 0)}",
        lambda x: f"{german(x)} €",
        lambda x: f"{german(abs(x))}{'-' * int(x < 0)}",
        lambda x: f"{x:,.1f}".replace(",", " "),
        lambda x: f"{100 * x:.0f}%",
    ],
)
def test_amounts_as_accountants_write_them_are_the_same_numbers(write, assert_same, spell):
    plain, spelt = (
        infer(write("y,x\n" + "".join(f'1,"{form(x)}"\n' for x in AMOUNTS)))
        for form in (str, spell)
    )
    assert spelt.spec == plain.spec
    assert_same(spelt.sample, plain.sample)


@pytest.mark.parametrize(
    "spell",
    [
        "{} kg".format,
        "USD {}".format,
        "R$ {}".format,
        lambda x: f"{german(abs(x) % 1000)}km",
        lambda x: "unknown" if x > 2000 else str(x),
    ],
)
def test_a_quantity_that_cannot_be_read_gets_a_warning_until_its_kind_is_set(spell):
    data = {"y": CLICKS[: len(AMOUNTS)], "x": list(map(spell, AMOUNTS))}
    with pytest.warns(LongtailWarning, match="'x' looks like a quantity.*cells like '.*[a-zR-U]"):
        assert kinds(data) == {"x": "id"}
    infer(data, {"x": Id()})


@pytest.mark.parametrize(
    "form", ["v{0}.{0}", "10.0.{0}.1", "1.{0}.3", "{0}a", "iOS {0}.1", "{0:x}"]
)
def test_versions_addresses_and_codes_are_ids_without_a_warning(form):
    assert kinds({"y": CLICKS[:99], "x": list(map(form.format, range(99)))}) == {"x": "id"}


def test_ids_that_went_through_a_float_get_a_warning_until_their_kind_is_set(write):
    path = write("y,user_id\n1,1.23457E+15\n0,7\n")
    with pytest.warns(LongtailWarning, match=r"ids like '1.23457E\+15', whose last digits"):
        infer(path)
    infer(path, {"user_id": Id()})


def test_a_decimal_mark_that_is_set_holds_for_text_in_every_format(write, tmp_path):
    data = {"y": [0, 1], "price": ["1,234", "2.000"]}
    pq.write_table(pa.table(data), tmp_path / "log.parquet")
    expected = infer({"y": [0, 1], "price": [1.234, 2000]})
    for each in (data, tmp_path / "log.parquet"):
        assert infer(each, decimal=",").spec == expected.spec
    rows = write('{"y": 0, "price": 1.234}\n{"y": 1, "price": "2.000"}\n', "log.jsonl")
    assert infer(rows, decimal=",").spec == expected.spec


def test_labels_weights_ignored_columns_and_a_pandas_index_are_not_features(write):
    path = write(",Y,a,b,c,w,Unnamed: 0\n0,1,x,2.5,z,3,0\n")
    assert kinds(path, ignore=["C"], weight="w", group="a") == {"a": "id", "b": "number"}


def test_columns_in_one_vocabulary_are_ids():
    columns = {
        name: 10 * n + RNG.integers(10, size=ROWS) for n, name in enumerate(["a", "b", "c", "cost"])
    }
    assert set(kinds({"y": CLICKS, **columns}).values()) == {"id"}
    assert set(kinds({"y": CLICKS, **columns, "a": columns["b"]}).values()) == {"number"}


def test_a_history_shares_the_table_of_its_target():
    def ids(most, size):
        return (RNG.zipf(1.3, size) % most).tolist()

    def lists(most):
        return [ids(most, RNG.integers(60)) for _ in range(ROWS)]

    columns = {"user_id": ids(300, ROWS), "item_id": ids(300, ROWS), "category": ids(20, ROWS)}
    columns |= {"item_history": lists(300), "hist_cates": lists(20), "tags": lists(20)}
    found = infer({"y": CLICKS, **columns})
    spec, reasons, history = found.spec, found.reasons, found.spec.features["item_history"]
    assert (history.table, history.pooling, history.max_length) == ("item_id", "sequence", 59)
    assert [spec.target_of(name) for name in ("hist_cates", "tags")] == ["category", None]
    assert "ids of item_id" in reasons["item_history"]


@pytest.mark.parametrize(
    ("name", "second", "weights"),
    [("a_weights", 1.0, True), ("a_weights", -1.0, False), ("a_prices", 1.0, False)],
)
def test_numbers_beside_a_list_are_its_weights_only_if_they_plainly_are(name, second, weights):
    found = infer({"y": [0, 1], "a": [[7], [8, 9]], name: [[0.5], [second, 2.0]]})
    assert (found.spec.features["a"].weights == name) == weights
    if weights:
        assert found.sample.weights.tolist() == [0.5, 1, 2]
        assert found.uses[name] == "read: by a"
    else:
        assert found.spec.features[name].kind == "number"


def test_what_is_given_is_kept_and_the_rest_is_learned(write):
    path = write("y,age,user,tags,v,w\n1,20,3,a;b,1 2,9\n0,30,4,c,3 4,8\n")
    given = {
        "pair": Cross(columns=("age", "w")),
        "age": Id(),
        "user": Number(normalize=False),
        "recent": IdList(column="tags", pooling="sequence"),
        "v": Vector(),
    }
    spec = infer(path, given, ignore=["w"]).spec
    assert list(spec.features) == list(given)
    assert (spec.features["recent"].separator, spec.sequences) == (";", {"recent": 50})
    assert (spec.features["user"].boundaries, spec.number_slices) == ((4,), {"v": slice(0, 2)})
    assert infer(path, spec.features, ignore=["w"]).spec.model_dump_json() == spec.model_dump_json()


def test_inherited_features_come_first_in_their_own_order_unless_their_columns_are_gone(write):
    old = {"gone": Id(), "b": Id(), "a": Id(), "ab": Cross(columns=("a", "b"))}
    old["lost"] = Cross(columns=("a", "gone"))
    assert list(infer(write("y,new,a,b\n1,x,2,3\n"), inherited=old).spec.features) == [
        "b",
        "a",
        "ab",
        "new",
    ]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"r{n}" for n in range(ROWS)], "'x' differs in each of 2,000 rows"),
        (np.arange(ROWS), "'x' differs in each of 2,000 rows"),
        (np.where(CLICKS, "bought", "left"), "'x' alone predicts the label 'y'"),
        (CLICKS * 5 + RNG.random(ROWS), "'x' alone predicts the label 'y'"),
        (
            [f"2024-01-01 {n % 24}:00" if y else None for n, y in enumerate(CLICKS)],
            "alone predicts",
        ),
    ],
)
def test_a_leak_or_a_row_id_gets_a_warning_until_its_kind_is_set(cells, message):
    data = {"y": CLICKS, "x": cells, "useful": CLICKS + RNG.normal(size=ROWS)}
    with pytest.warns(LongtailWarning, match=message) as caught:
        spec = infer(data).spec
    assert len(caught) == 1
    infer(data, {"x": spec.features["x"]})


def test_a_label_that_is_a_quantity_is_regressed_on():
    options = infer(
        {"y": [1, 2, 3, 4, 5], "click": [0, 1, 1, 0, 1], "x": [*"abcde"]}, labels=["y", "click"]
    ).options
    assert (options.regression, options.scales) == (("y",), {"y": (3, pytest.approx(2**0.5))})


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("y,item\n", {}, "has no rows"),
        ("y,item\n1,2\n", {"ignore": ["item"]}, "needs features"),
        ("y,item\n1,2\n", {"ignore": ["itm"]}, "no column 'itm' to ignore; did you mean 'item'"),
        ("y,item\n0,1\n1,2\n2,3\n", {}, "line 4, column 'y': '2' is not a label"),
        ("y,item\nclick,1\nview,2\n", {}, "'click' is not a label.*--positive"),
        ("y,item\nclick,1\n", {"positive": {"y": "clik"}}, "not 'clik'.*did you mean 'click'"),
        ("y,x\n" + "1,2.5\n" * 99 + "0,oops\n", {}, "line 101, column 'x': 'oops' is not a number"),
        ("y,item\nx,1\n", {"skip_bad_rows": True}, "line 2, column 'y'"),
    ],
)
def test_unusable_data_is_refused(write, content, options, message):
    with pytest.raises(InvalidValueError, match=message):
        infer(write(content), **options)


@pytest.mark.parametrize("other", ["NEW YORK", "New York.", "New\u00a0York", "\uff2eew York"])
def test_ids_that_differ_only_in_typing_get_a_warning(other):
    with pytest.warns(LongtailWarning, match="column 'city' has both 'New York' and"):
        spec = infer({"y": [0, 1], "city": ["New York", other]}).spec

    matching = Matching(spec, lambda _, keys: keys == lt.keys(["New York"]), {})
    with pytest.warns(LongtailWarning, match="does not know, though it knows 'New York'"):
        list(with_columns(Source({"city": ["Paris", other, None]}), spec, [], None, matching))
    list(with_columns(Source({"city": ["Paris", "New York"]}), spec, [], None, matching))
