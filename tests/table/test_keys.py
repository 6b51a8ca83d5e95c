import random
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from plain.hashes import mix

import longtail as lt
from longtail import _core
from longtail.table.keys import BadKeyError, bucket_of, keys_from_arrow, quotient_and_remainder


def signed(number):
    return (number + 2**63) % 2**64 - 2**63


def plain_key(text):
    match = re.fullmatch(r"(0|-?[1-9][0-9]*)(\.0)?", text)
    if match and -(2**63) <= int(match[1]) < 2**64:
        return signed(int(match[1]))
    return signed(xxhash.xxh64_intdigest(text.encode()))


@pytest.mark.parametrize(
    ("value", "key"),
    [
        (123, 123),
        ("123", 123),
        ("123.0", 123),
        (123.0, 123),
        (-0.0, 0),
        (2**64 - 1, -1),
        ("18446744073709551615", -1),
        ("-9223372036854775808", -(2**63)),
        (2.0**53 - 1, 2**53 - 1),
        (Decimal("7.00"), 7),
        (b"12", 12),
        ("007", -5647975354166609820),
        ("NA", 5699464183995591745),
        ("猫", -8127074358601030843),
        ("-0", -8190104675684289943),
        (" 1", 2046424677041690249),
        (True, -2897580954684740022),
        (False, 7872179778353117818),
        ("18446744073709551616", 487882369763067291),
    ],
)
def test_known_keys_never_change(value, key):
    assert lt.keys([value]).tolist() == [key]


def test_xxh64_equals_the_xxhash_package_at_every_length():
    data = random.Random(0).randbytes(300)
    for size in range(len(data)):
        assert _core.xxh64(np.frombuffer(data[:size], np.uint8)) == xxhash.xxh64_intdigest(
            data[:size]
        )


near_integers = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "", "-", "+", "0", " "]),
    st.one_of(st.integers(0, 99), st.integers(2**63 - 2, 2**63 + 2), st.integers(2**64 - 2, 2**66)),
    st.sampled_from(["", "", ".0", ".00", ".", "e0", "\n"]),
)


@given(st.lists(st.one_of(st.text(min_size=1), near_integers, st.sampled_from([".0", "-", "-.0"]))))
def test_text_follows_the_written_rule(texts):
    assert lt.keys(texts).tolist() == [plain_key(text) for text in texts]


@pytest.mark.parametrize(
    "container",
    [
        list,
        tuple,
        iter,
        np.array,
        lambda x: np.array(x, object),
        lambda x: np.array([text.encode() for text in x]),
        pd.Series,
        lambda x: pd.Series(x, dtype="category"),
        pa.array,
        lambda x: pa.array(x, pa.large_string()),
        lambda x: pa.array(x, pa.binary()),
        lambda x: pa.array(x, pa.string_view()),
        lambda x: pa.array(x).dictionary_encode(),
        lambda x: pa.array(["pad", None, *x, "pad"])[2:-1],
        lambda x: pa.chunked_array([x[:1], [], x[1:]], pa.string()),
    ],
)
def test_every_container_of_text_gives_the_same_keys(container):
    texts = ["007", "NA", "猫", "5", "NA"]
    assert lt.keys(container(texts)).tolist() == [plain_key(text) for text in texts]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "float16", "float64"])
def test_every_numeric_type_gives_the_same_keys(dtype):
    array = np.array([0, 5, 100], dtype)
    for values in (array, pa.array(array), torch.from_numpy(array), array.tolist(), list(array)):
        assert lt.keys(values).dtype == np.int64
        assert lt.keys(values).tolist() == [0, 5, 100]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f8", "longdouble"])
def test_a_float_is_a_key_up_to_where_its_type_stops_being_exact(dtype):
    bits = min(np.finfo(dtype).nmant + 1, 63)
    bound = np.array([2**bits, 0, -(2**bits)]).astype(dtype)[::2]
    assert lt.keys((bound - np.sign(bound)).astype(dtype)).tolist() == [2**bits - 1, 1 - 2**bits]
    for value in bound:
        with pytest.raises(BadKeyError, match=rf"position 1.*below 2\^{bits}"):
            lt.keys(np.array([1, value], dtype))


@pytest.mark.parametrize("high", [1, 2, 7, 2**32, 2**40 + 1, 2**63 - 1])
@pytest.mark.parametrize("low", [1, 2, 3, 1000, 2**32 + 1, 2**62, 2**63 - 1])
def test_shared_rows_follow_the_written_rules(high, low):
    edges = [0, 2**63, low, high * low, 2**64 // low * low, 2**64 // high * high]
    unsigned = [(edge + step) % 2**64 for edge in edges for step in (-1, 0, 1)]
    unsigned += np.random.default_rng(0).integers(0, 2**64, 100, np.uint64).tolist()
    keys = np.array(unsigned, np.uint64).view(np.int64).repeat(2)[::2]
    quotients, remainders = quotient_and_remainder(keys, (high, low))
    assert quotients.tolist() == [key // low % high for key in unsigned]
    assert remainders.tolist() == [key % low for key in unsigned]
    assert bucket_of(keys, high).tolist() == [mix(key) % high for key in unsigned]


def test_a_mixed_list_is_not_rounded_or_turned_into_text():
    values = [2**63 + 1, -1, 2.0, "a", True, 2**70, torch.tensor(9)]
    texts = [str(2**63 + 1), "-1", "2", "a", "true", str(2**70), "9"]
    assert lt.keys(values).tolist() == [plain_key(text) for text in texts]


def test_booleans_are_their_text():
    for values in ([True, False], np.array([True, False]), pa.array([True, False])):
        assert lt.keys(values).tolist() == [plain_key("true"), plain_key("false")]


def test_shapes_and_strides_are_kept():
    grid = torch.arange(12).view(3, 4).T
    assert lt.keys(grid).tolist() == grid.tolist()
    assert lt.keys([["1", "2"], ["3", "4"]]).tolist() == [[1, 2], [3, 4]]
    assert lt.keys("7").shape == ()
    assert lt.keys([]).shape == (0,)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([1, 1.5], "1.5 at position 1.*whole"),
        (np.array([2.0**53]), r"below 2\^53"),
        (np.array([2**24 + 1], np.float32), r"below 2\^24"),
        (torch.tensor([257.0]).bfloat16(), r"below 2\^8"),
        ([float("inf")], "inf at position 0"),
        (pa.chunked_array([[1.0], [2.0, 0.5]]), "0.5 at position 2"),
        ([1, None], "position 1 is null"),
        (["a", ""], "position 1 is null"),
        (np.array([np.nan]), "position 0 is null"),
        (pa.array([2**60, None]), "position 1 is null"),
        (pd.Series([2**60 + 1, None], dtype="Int64"), "position 1 is null"),
        (np.ma.array([1, 2], mask=[0, 1]), "position 1 is null"),
        (["\ud800"], "Unicode"),
        ([[1], [2, 3]], "ragged"),
        ([{}], "dict"),
        (np.array([1j]), "complex"),
        (pa.array([[1]]), "list"),
    ],
)
def test_what_cannot_be_an_id_is_refused(values, words):
    with pytest.raises(lt.LongtailError, match=words) as caught:
        lt.keys(values)
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize(
    "array",
    [
        pa.array([2**60 + 1, None, None]),
        pa.array([str(2**60 + 1), None, ""]),
        pa.array([str(2**60 + 1), None, ""]).dictionary_encode(),
    ],
)
def test_a_column_marks_its_missing_cells(array):
    keys, present = keys_from_arrow(array)
    assert keys[0] == 2**60 + 1
    assert present.tolist() == [True, False, False]


def test_a_bad_cell_says_where_it_is():
    with pytest.raises(BadKeyError) as caught:
        keys_from_arrow(pa.array([1.0, None, 2.5]))
    assert (caught.value.index, caught.value.value) == (2, 2.5)


def test_corrupt_arrow_offsets_are_refused():
    offsets = pa.py_buffer(np.array([0, 900, 2], np.int32))
    with pytest.raises(lt.LongtailError, match="corrupt"):
        lt.keys(pa.Array.from_buffers(pa.string(), 2, [None, offsets, pa.py_buffer(b"ab")]))


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pa.table, pa.record_batch])
def test_a_frame_is_refused_rather_than_read_as_its_column_names(frame):
    with pytest.raises(lt.LongtailError, match="pass one column"):
        lt.keys(frame({"user": [1, 2, 3]}))
