"""TFRecords of `tf.Example`, as another library writes them."""

import gzip
import random
import struct
import zlib

import pytest
from tfrecord import TFRecordWriter

from longtail.data.inference.infer import resolve
from longtail.data.options import DataOptions
from longtail.data.source import Source
from longtail.errors import InvalidValueError

EXAMPLES = [
    {"y": (1, "int"), "user": (b"ann", "byte"), "price": (0.5, "float"), "seen": ([7, 8], "int")},
    {"y": (0, "int"), "user": ([], "byte"), "price": (2.0, "float"), "seen": ([], "int")},
    {"y": (0, "int"), "user": ("猫".encode(), "byte"), "seen": (-(2**63), "int")},
]
ROWS = [
    {"price": 0.5, "seen": [7, 8], "user": "ann", "y": 1},
    {"price": 2.0, "seen": [], "user": None, "y": 0},
    {"price": None, "seen": [-(2**63)], "user": "猫", "y": 0},
]


def framed(*records):
    parts = (part for record in records for part in (struct.pack("<Q", len(record)), record))
    return b"".join(part + TFRecordWriter.masked_crc(part) for part in parts)


def written(examples):
    return framed(*map(TFRecordWriter.serialize_tf_example, examples))


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
def test_each_feature_is_a_column(tmp_path, write, read, compress):
    writer = TFRecordWriter(str(tmp_path / "part-0"))
    for example in EXAMPLES:
        writer.write(example)
    writer.close()
    assert read(write(compress((tmp_path / "part-0").read_bytes()))) == ROWS


def test_an_empty_list_beside_a_list_of_two_is_no_pair_of_single_values(write, read):
    path = write(written({"x": (values, "float")} for values in ([], [1, 2])))
    assert read(path) == [{"x": []}, {"x": [1, 2]}]


def test_bytes_that_are_not_text_stay_bytes(write, read):
    assert read(write(written([{"x": (b"\xff\0", "byte")}]))) == [{"x": b"\xff\0"}]


def test_a_length_that_looks_like_compression_is_still_a_length(write, read):
    content = written([{"x": (b"a" * 40_033, "byte")}])
    assert content.startswith(zlib.compress(b"")[:2])
    assert read(write(content)) == [{"x": "a" * 40_033}]


def test_features_that_start_late_or_in_another_file_are_found(write, monkeypatch):
    monkeypatch.setattr("longtail.data.formats.tfrecord.BLOCK_BYTES", 97)
    early = [{"y": (n % 2, "int"), "item_id": (n, "int")} for n in range(40)]
    late = [each | {"item_id": ([1, 2], "int"), "age": (2.5, "float")} for each in early]
    source = Source([write(written(early + late), "a"), write(written(early), "b")])
    features = resolve(DataOptions(labels=["y"]), source).spec.features
    assert {name: each.kind for name, each in features.items()} == {
        "age": "number",
        "item_id": "id_list",
    }
    assert source.estimate_rows() == 120
    assert list(source.chunks(["age"]))[-1].cells["age"].to_pylist()[-1] is None


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_the_rows_of_a_large_file_are_estimated(write, monkeypatch, compress):
    monkeypatch.setattr("longtail.data.formats.tfrecord.PROBE_BYTES", 2 << 20)
    examples = ({"x": (random.Random(n).randbytes(500), "byte")} for n in range(10_000))
    source = Source(write(compress(written(examples))))
    assert source.estimate_rows() == pytest.approx(10_000, rel=0.1)


def test_a_file_that_is_cut_or_changed_anywhere_is_refused(write, read):
    first, whole = len(written(EXAMPLES[:1])), written(EXAMPLES[:2])
    for at in range(first + 1, len(whole)):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            with pytest.raises(InvalidValueError, match=r"damaged TFRecord file \(record 2 "):
                read(write(content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (framed(b"any other message"), "record 1: this is no tf.Example"),
        (framed(b""), "has no tf.Example with features"),
        (framed(b"\n\x08\n\x06\n\1x\x12\1\xff"), "feature 'x': this is no tf.Example"),
        (
            framed(TFRecordWriter.serialize_tf_sequence_example({}, {"x": ([[1], [2]], "int")})),
            "record 1 is a tf.SequenceExample",
        ),
        (written([{"x": (1, "int")}, {"x": (1.5, "float")}]), "'x' has both floats and integers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_records_of_another_kind_are_refused_by_name(write, read, content, message):
    with pytest.raises(InvalidValueError, match=message):
        read(write(content))
