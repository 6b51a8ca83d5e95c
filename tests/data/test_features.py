import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import longtail as lt
from longtail.data.chunk import Chunk
from longtail.data.encoding import encoded
from longtail.data.features import FeatureSpec, Id, IdList, Number
from longtail.data.inference.fitting import fit_number
from longtail.data.source import Source
from longtail.errors import InvalidValueError

PRICE = Number(mean=1.0, std=2.0, boundaries=(0.1, 10.0))


def encode(feature, cells):
    return FeatureSpec(features={"x": feature}).encode(Chunk(pa.record_batch({"x": cells})))


def bags(batch):
    return [bag.tolist() for bag in np.split(batch.keys, batch.offsets[1:-1])]


@pytest.mark.parametrize(
    "cells",
    [
        pa.array([123, None, -5]),
        pa.array([123.0, float("nan"), -5.0]),
        pa.array(["123", "", "-5"]),
        pa.array(["123.0", None, "-5.0"], pa.large_string()),
        pa.array(["123", None, "-5"], pa.string_view()),
        pa.array([b"123", None, b"-5"]),
        pa.array(["123", None, "-5"]).dictionary_encode(),
        pa.array([9, 123, None, -5]).slice(1),
        pa.array([123, None, -5], pa.decimal128(20, 0)),
    ],
    ids=lambda cells: str(cells.type),
)
def test_an_id_is_one_key_whatever_its_type(cells):
    assert bags(encode(Id(), cells)) == [[123], [], [-5]]


def test_leading_zeros_and_huge_ids_survive():
    batch = encode(Id(), ["007", "7", str(2**53 + 1), str(2**64 - 1)])
    assert batch.keys.tolist() == [lt.keys(["007"])[0], 7, 2**53 + 1, -1]
    assert batch.keys[0] != 7


@pytest.mark.parametrize(
    "cells",
    [
        pa.array(["1|2", "", None, " 3 ||3"]),
        pa.array([[1, 2], [], None, [3, None, 3]]),
        pa.array([["9"], ["1", "2"], [""], None, ["3", "3"]], pa.large_list(pa.string())).slice(1),
    ],
    ids=lambda cells: str(cells.type),
)
def test_delimited_text_and_lists_give_the_same_bags(cells):
    assert bags(encode(IdList(), cells)) == [[1, 2], [], [], [3, 3]]


@pytest.mark.parametrize(
    "cells", [["-3", "0.1", "1e1", "", "NA"], pa.array([-3, 0.1, 10, None, np.nan], pa.float32())]
)
def test_a_number_is_a_bucket_and_a_standardised_log(cells):
    batch = encode(PRICE, cells)
    assert batch.keys.tolist() == [0, 1, 2, -1, -1]
    expected = [(-np.log(4) - 1) / 2, (np.log(1.1) - 1) / 2, (np.log(11) - 1) / 2, 0, 0]
    np.testing.assert_allclose(batch.numbers[:, 0], expected, rtol=1e-6)


def test_a_majority_value_does_not_use_up_the_buckets():
    values = np.concatenate([np.zeros(99_000), np.arange(1, 1001)]).astype(np.float32)
    buckets = encode(fit_number(Number(), values), values).keys
    assert 250 <= len(set(buckets)) <= 256
    assert set(buckets[values == 0]).isdisjoint(buckets[values > 0])


@pytest.mark.parametrize("sample", [[], [np.nan], [4, 4]])
def test_a_constant_or_empty_sample_still_fits(sample):
    feature = fit_number(Number(), np.array(sample, np.float32))
    assert np.isfinite(encode(feature, [4.0, 5.0]).numbers).all()


def test_fitting_keeps_what_was_given():
    fitted = fit_number(Number(boundaries=(5.0,)), np.arange(100, dtype=np.float32))
    assert fitted.boundaries == (5.0,)
    assert fitted.fitted


def test_the_spec_survives_json():
    price = fit_number(Number(), np.random.default_rng(0).normal(size=999).astype(np.float32))
    spec = FeatureSpec(features={"猫": Id(), "tags": IdList(separator=";"), "price": price})
    assert FeatureSpec.model_validate_json(spec.model_dump_json()) == spec


@pytest.mark.parametrize(
    "cells", [["1", "0"], ["TRUE", "false"], ["1.0", "0.0"], [1, 0], [1.0, 0.0], [True, False]]
)
def test_labels_are_ones_and_zeros_or_booleans(cells):
    chunk = Chunk(pa.record_batch({"x": [1, 2], "y": cells}))
    assert FeatureSpec(features={"x": Id()}).encode(chunk, ["y"]).labels.tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,cheap", "column 'price': 'cheap' is not a number"),
        ("1,inf", "column 'price': 'inf' is infinite"),
        ("2,1", "column 'y': '2' is not a label"),
        (",1", "column 'y': the value is missing"),
    ],
)
def test_a_bad_cell_is_named_with_its_file_line_and_column(write, row, message):
    source = Source([write("y,price\n" + "1,2\n" * 10 + f"\n{row}\n0,3\n")])
    with pytest.raises(InvalidValueError, match=rf"log\.csv, line 13, {message}"):
        list(encoded(source, FeatureSpec(features={"price": PRICE}), ["y"]))


@pytest.mark.parametrize(
    ("feature", "cells", "message"),
    [
        (Id(), [1.0, 2.5], "2.5 cannot be an id"),
        (IdList(), [[1.0, 2.0, 3.0], [2.5]], "2.5 cannot be an id"),
        (Id(), [None, [1]], r"\[1\] has a type"),
    ],
)
def test_a_bad_parquet_cell_is_named_with_its_row(tmp_path, feature, cells, message):
    pq.write_table(pa.table({"x": cells}), tmp_path / "log.parquet")
    with pytest.raises(InvalidValueError, match=rf"log\.parquet, row 2, column 'x': {message}"):
        list(encoded(Source([tmp_path / "log.parquet"]), FeatureSpec(features={"x": feature})))
