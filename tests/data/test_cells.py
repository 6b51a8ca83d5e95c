"""What each kind of cell means to each kind of feature, beside a plain reference."""

import copy
import datetime
import decimal
import pickle
import struct
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import longtail as lt
from longtail._core.features import Problem
from longtail.data.chunk import Chunk
from longtail.data.features import (
    Cross,
    FeatureSpec,
    Id,
    IdList,
    Number,
    Targets,
    Timestamp,
    Vector,
)
from longtail.data.features.targets import NO_GROUP
from longtail.errors import InvalidValueError

seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def encode(feature, cells, mark=None, **others):
    rows = {"x": cells, **others}
    return FeatureSpec(features={"x": feature}).encode(
        Chunk(pa.record_batch(rows), decimal=mark) if mark else rows
    )


def bags(batch, feature=0):
    keys, offsets, _ = batch.bag(feature)
    return [bag.tolist() for bag in np.split(keys, offsets[1:-1])]


@seeded
@given(
    st.lists(
        st.integers(-(2**70), 2**70)
        | st.text(min_size=1)
        | st.binary(min_size=1)
        | st.booleans()
        | st.integers(-999, 999).map(float),
        min_size=1,
    )
)
def test_an_id_has_the_key_that_the_library_gives_it(values):
    np.testing.assert_equal(encode(Id(), values).keys, lt.keys(values))


@pytest.mark.parametrize(
    "cells",
    [
        np.array([7, 9], np.uint8),
        np.array([7, 0, 9])[::2],
        np.array([7, 9], ">i4"),
        np.array([7, 9], np.float16),
        np.array(["7", "9"]),
        np.ma.array([7, 8, 9], mask=[0, 1, 0]),
        [np.int32(7), pd.NA, np.float32(9)],
        pd.Series([7, None, 9], dtype="Int64"),
        pa.chunked_array([[7], [9]]),
        pa.array([decimal.Decimal(7), decimal.Decimal(9)], pa.decimal256(40, 2)),
        pa.RunEndEncodedArray.from_arrays([1, 2], [7, 9]),
    ],
    ids=lambda cells: str(getattr(cells, "dtype", getattr(cells, "type", "list"))),
)
def test_columns_come_in_many_forms(cells):
    assert encode(Id(), cells).keys.tolist() == [7, 9]


def test_a_uuid_is_its_text():
    value = uuid.UUID(int=12345)
    assert encode(Id(), pa.array([value.bytes], pa.uuid())).keys == lt.keys([str(value)])


def test_offsets_that_leave_an_array_are_refused():
    offsets = pa.py_buffer(np.array([0, 99, 2], np.int32))
    cells = pa.Array.from_buffers(pa.string(), 2, [None, offsets, pa.py_buffer(b"ab")])
    spec = FeatureSpec(features={"x": Id()})
    bad = spec._plan((), (), None).encoder({"x": cells})[-1]
    assert bad == [(0, 0, Problem.TYPE, -1), (1, 0, Problem.TYPE, -1)]


def test_a_default_stands_in_for_what_is_missing():
    assert bags(encode(Id(default=0), [5, None])) == [[5], [0]]
    batch = encode(IdList(default=0, weight_separator=":"), ["", "5:2"])
    assert (bags(batch), batch.weights.tolist()) == ([[0], [5]], [1, 2])


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2, 3]",
        '["1",null,"\\u0032",3]',
        "['1', None, '2', '3']",
        "[ 1.  2. nan\n 3.]",
        "[np.int64(1), np.str_('2'), 3]",
    ],
)
def test_a_list_that_was_printed_is_still_a_list(text):
    assert bags(encode(IdList(), [text])) == [[1, 2, 3]]


@pytest.mark.parametrize("text", ['{1,"2",NULL,3}', "{1, '2', 3}", "(1, np.int64(2), 3,)"])
def test_an_array_of_postgresql_a_set_and_a_tuple_are_lists_with_commas(text):
    cells = [text, "{4}", "(5,)", "{}", "()"]
    assert bags(encode(IdList(separator=","), cells)) == [[1, 2, 3], [4], [5], [], []]


@pytest.mark.parametrize("text", ["{a},{b}", "(a),(b)", "(a)", '{"a":1,"b":2}'])
def test_braces_and_parentheses_may_also_be_part_of_ids(text):
    assert bags(encode(IdList(separator=","), [text])) == [lt.keys(text.split(",")).tolist()]


def test_brackets_may_also_be_part_of_ids():
    assert bags(encode(IdList(), ["[a]|[b]"])) == [lt.keys(["[a]", "[b]"]).tolist()]


def test_a_list_keeps_its_last_ids_with_their_weights():
    feature = IdList(max_length=2, weights="w")
    batch = encode(feature, [[1, 2, None, 3], [4], "5|6"], w=[[0.1, 2, 9, None], None, "3|4"])
    assert (bags(batch), batch.weights.tolist()) == ([[2, 3], [4], [5, 6]], [2, 1, 1, 3, 4])


def test_the_hash_of_a_cross_is_pinned():
    features = {"tags": IdList(), "c": Cross(columns=("user", "tags"))}
    batch = FeatureSpec(features=features).encode(
        {"user": [1, "a", None], "tags": ["2|-3", "b", "4"]}
    )
    assert bags(batch, 1) == [
        [5411092459628516524, -3544371009578866013],
        [-8961324918606112585],
        [],
    ]

    def plain(*values):
        return xxhash.xxh64_intdigest(struct.pack("<2q", *lt.keys(values)))

    assert batch.bag(1)[0].view(np.uint64).tolist() == [plain(1, 2), plain(1, -3), plain("a", "b")]


@seeded
@given(
    st.floats(width=32, allow_infinity=False, allow_nan=False),
    st.sampled_from(["{!r}", "{:e}", "{:+,.3f}", " {:.0f}"]),
)
def test_a_number_in_text_is_what_python_reads(value, form):
    text = form.format(value)
    with np.errstate(over="ignore"):
        expected = np.float32(float(text.replace(",", "")))
    if np.isfinite(expected) and abs(value) < 3e38:
        assert encode(Vector(size=1), [text], ".").numbers == expected


@seeded
@given(st.lists(st.none() | st.integers(-5, 3000) | st.integers(0, 10**10), min_size=2))
def test_counts_in_text_give_what_they_give_as_numbers(assert_same, counts):
    feature = Number(mean=1, std=2, boundaries=(1, 7, 2047, 2048, 10**6))
    text = pa.array(["" if count is None else str(count) for count in counts])
    batch = encode(feature, text)
    assert_same(batch, encode(feature, counts))
    values = np.array([np.nan if count is None else count for count in counts], np.float32)
    logs = np.nan_to_num((np.sign(values) * np.log1p(np.abs(values)) - 1) / 2)
    np.testing.assert_allclose(batch.numbers[:, 0], logs, atol=1e-5)


@pytest.mark.parametrize("text", ["1:", "/1", "1 1", "1\u00e9", "12345678x"])
def test_what_is_next_to_the_digits_is_no_digit(text):
    with pytest.raises(InvalidValueError, match=r"row 2.*is not a number"):
        encode(Number(mean=0, std=1, boundaries=()), pa.array(["12345678", text]))


@pytest.mark.parametrize(
    ("text", "mark", "value"),
    [
        ("1,5", None, 1.5),
        ("0,125", None, 0.125),
        ("1.234", None, 1.234),
        ("1,234,567", None, 1234567),
        ("-1.234,5", None, -1234.5),
        ("\u22121\u00a0234,5", None, -1234.5),
        ("1,234", ".", 1234),
        ("1,234", ",", 1.234),
        ("1.234", ",", 1234),
        ("1,5e3", ",", 1500),
        ("TRUE", None, 1),
        ("#N/A", None, 0),
        *((text, None, -3383.7) for text in ["(3383.7)", "3383.7-", "-$3,383.70", "$-3383.7"]),
        *((text, None, -5) for text in ["($5)", " $ (5.00) ", "5-€", "-5\u00a0€", "\u20135"]),
        ("$370.86", None, 370.86),
        ("1.234 €", ",", 1234),
        ("12,5 %", None, 0.125),
    ],
)
def test_numbers_as_people_write_them(text, mark, value):
    assert encode(Vector(size=1), [text], mark).numbers == np.float32(value)


@seeded
@given(
    st.datetimes(datetime.datetime(1975, 1, 1), datetime.datetime(2200, 1, 1)), st.integers(-23, 23)
)
def test_a_moment_has_the_same_keys_however_it_is_written(moment, half_hours):
    utc = moment.replace(tzinfo=datetime.UTC)
    local = utc.astimezone(datetime.timezone(datetime.timedelta(minutes=30 * half_hours)))
    seconds = int(utc.replace(microsecond=0).timestamp())
    forms = [
        moment,
        local,
        str(moment),
        seconds,
        str(seconds * 1000),
        seconds * 10**9,
        np.datetime64(moment),
    ]
    forms += [
        f"{local:%d %b %Y %I:%M:%S %p %z}",
        f"{utc:%Y/%m/%dT%H:%M}Z",
        f"{utc:%d.%m.%Y %H:%M} UTC",
    ]
    feature = Timestamp(parts=("hour", "weekday", "day", "month", "hour_of_week"))
    hour, weekday = moment.hour, moment.weekday()
    expected = [
        hour,
        1000 + weekday,
        2000 + moment.day,
        3000 + moment.month,
        4000 + 24 * weekday + hour,
    ]
    assert bags(encode(feature, [*forms, None, "NaT"])) == [expected] * len(forms) + [[], []]
    assert bags(encode(feature, pa.array([local]))) == [expected]


def test_a_format_reads_text_and_integers():
    assert bags(encode(Timestamp(format="%y%m%d%H"), [14102123, "14102123.0"])) == [[23, 1001]] * 2
    assert bags(encode(Timestamp(format="%s"), [7200, "7200"])) == [[2, 1003]] * 2


def test_a_spreadsheets_count_of_days_is_a_time():
    feature = Timestamp(format="excel", parts=("hour", "weekday", "day", "month"))
    cells = [45351.08333, "45351.08333", "45351,08333", "2024-02-29 02:00", 45351]
    assert bags(encode(feature, cells)) == [[2, 1003, 2029, 3002]] * 4 + [[0, 1003, 2029, 3002]]
    with pytest.raises(InvalidValueError, match="1709172000 is not a time"):
        encode(feature, [1709172000])


def test_a_decimal_with_many_digits_is_a_number():
    cells = pa.array([decimal.Decimal(1) / 3, 2], pa.decimal256(76, 38))
    assert encode(Vector(size=1), cells).numbers[:, 0] == pytest.approx([1 / 3, 2])


def test_vectors_and_numbers_fill_their_columns_in_order():
    features = {"v": Vector(size=2), "id": Id(), "n": Number(mean=0, std=1, bucketize=False)}
    spec = FeatureSpec(features=features)
    batch = spec.encode({"v": np.array([[1, np.nan], [3, 4]]), "id": [1, 2], "n": [np.e - 1, None]})
    np.testing.assert_allclose(batch.numbers, [[1, 0, 1], [3, 4, 0]], rtol=1e-6)
    assert (spec.keyed, spec.number_slices) == (["id"], {"v": slice(0, 2), "n": slice(2, 3)})


@pytest.mark.parametrize(
    ("feature", "cell", "message"),
    [
        (Id(), 2.0**53, "cannot hold so large an integer"),
        (Id(), {"a": 1}, "has a type"),
        (IdList(), "[1 2 ... 9]", "cut short"),
        (IdList(), "1|" * 100_001, "more than 100,000 ids"),
        (IdList(weight_separator=":"), "a:1|b:x", r"item 2 of 'a:1\|b:x' is not a number"),
        (IdList(weights="w"), [1, 2], "one weight for each id"),
        (Vector(size=2), [1.0], "as many numbers"),
        *(
            (Vector(size=1), text, "not a number")
            for text in ["1,23,4", "5 kg", "--5", "0x10", "1_0", "(-5)", "-5-", "(5", "()", "5-1"]
        ),
        *((Vector(size=1), text, "not a number") for text in ["$", "$5%", "$5€", "%5", "5+"]),
        (Vector(size=1), "1,234", "a decimal comma or a thousands separator"),
        (Vector(size=1), "1e39", "too large"),
        *(
            (Timestamp(), text, "not a time")
            for text in ["2023-02-29", "01/02/2024", "2024-01-01 24:00", 1e30, 45292.5, "20240131"]
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_cell_is_refused_with_its_row(feature, cell, message):
    with pytest.raises(InvalidValueError, match=f"row 2, column '[xw]': .*{message}"):
        encode(feature, [None, cell], w=[None, [1]])


def test_a_column_of_one_value_is_shared_by_all_rows(assert_same):
    features = {
        "user": Id(),
        "tags": IdList(weight_separator=":"),
        "v": Vector(size=2),
        "item": Id(),
    }
    spec = FeatureSpec(features=features | {"c": Cross(columns=("tags", "item"))})
    shared, items = (
        {"user": ["u"], "tags": ["a:2|b"], "v": [[1, 2]], "y": [1]},
        {"item": [1, None, 3]},
    )
    repeated = {name: cells * 3 for name, cells in shared.items()}
    assert_same(spec.encode(shared | items, ["y"]), spec.encode(repeated | items, ["y"]))
    assert bags(spec.encode(items, only=["item"])) == [[1], [], [3]]
    with pytest.raises(InvalidValueError, match="column 'item' has 3 values, but another has 2"):
        spec.encode(shared | items | {"user": [1, 2]})
    with pytest.raises(InvalidValueError, match="no column 'item'; did you mean 'items'"):
        spec.encode(shared | {"items": [1]})


def test_a_spec_that_has_been_used_can_be_copied_and_changed():
    spec = FeatureSpec(features={"x": Id()})
    spec.encode({"x": [1]})
    assert copy.deepcopy(spec) == pickle.loads(pickle.dumps(spec)) == spec
    changed = spec.model_copy(update={"features": {"x": IdList()}})
    assert changed.encode({"x": ["1|2"]}).keys.tolist() == [1, 2]


def targets_of(cells, **targets):
    rows = {"x": [1, 2], "y": cells, "w": [0.5, "2"], "g": ["7", None]}
    return FeatureSpec(features={"x": Id()}).encode(rows, Targets(labels=("y",), **targets))


@pytest.mark.parametrize(
    ("cells", "positive"),
    [
        ([1, -1], None),
        (["+1", "-1.0"], None),
        (["Yes", "no"], None),
        (["t", "F"], None),
        (["Click", "view"], "click"),
        ([2.0, 1.0], "2"),
        (["False", "True"], "false"),
    ],
)
def test_binary_labels(cells, positive):
    assert targets_of(cells, positive={"y": positive} if positive else {}).labels.tolist() == [
        [1],
        [0],
    ]


def test_regression_labels_weights_and_groups():
    batch = targets_of(["-2.5", 7], regression=("y",), weight="w", group="g")
    assert (batch.labels.tolist(), batch.sample_weights.tolist()) == ([[-2.5], [7]], [0.5, 2])
    assert batch.groups.tolist() == [7, NO_GROUP]


@pytest.mark.parametrize(
    ("cells", "targets", "message"),
    [
        ([0, -1], {}, "-1 is among labels of 0 and 1"),
        (["a", None], {"positive": {"y": "a"}}, "is missing"),
        ([1, "NA"], {"regression": ("y",)}, "'NA' is missing"),
        ([1, -2], {"regression": ("y",), "weight": "y"}, "negative weight"),
    ],
)
def test_bad_targets_are_refused(cells, targets, message):
    with pytest.raises(InvalidValueError, match=f"row 2, column 'y': .*{message}"):
        targets_of(cells, **targets)
