"""Tables of lakes, and the files that Spark and Hive write."""

import csv
import datetime
import io
import json
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtail.data.features import FeatureSpec, Id, Timestamp
from longtail.data.formats.options import Reading
from longtail.data.source import Source
from longtail.data.streams.folder import FolderFeed
from longtail.errors import InvalidValueError

LOGS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-5e1c0c1e-8f0b-4a57-9d0e-3a4b5c6d7e8f.metadata.json",
}


@pytest.fixture(params=["{}", "memory://{}"])
def lake(request, tmp_path):
    return request.param.format(tmp_path)


def put(url, data=b"a\n1\n"):
    with fsspec.open(url, "wb", auto_mkdir=True) as file:
        file.write(data)


@pytest.mark.parametrize("kind", LOGS)
def test_a_tables_files_are_refused_however_they_are_named(lake, kind):
    for name in (LOGS[kind], "data/day=a/part.csv", "part.csv"):
        put(f"{lake}/t/{name}")
    refusal = f"/t is an? {kind} table, whose files include deleted rows"
    for place in ("", "t", "t/*.csv", "t/part.csv", "t/data", "t/data/day=a/", "*/d*/*/*", "**"):
        with pytest.raises(InvalidValueError, match=refusal):
            Source(f"{lake}/{place}")
    for place in ("", "t", "t/data/day=a"):
        with pytest.raises(InvalidValueError, match=refusal):
            FolderFeed(f"{lake}/{place}", Reading()).take(1, None)


def test_a_link_or_a_relative_path_does_not_hide_a_table(tmp_path, monkeypatch):
    for name in (LOGS["Delta"], "day=a/part.csv"):
        put(f"{tmp_path}/t/{name}")
    (tmp_path / "link").symlink_to(tmp_path / "t/day=a")
    monkeypatch.chdir(tmp_path / "t/day=a")
    for place in (".", "*.csv", "part.csv", tmp_path / "link"):
        with pytest.raises(InvalidValueError, match="Delta table"):
            Source(place)


def test_files_beside_a_table_or_a_folder_named_metadata_are_read(lake):
    for name in (f"t/{LOGS['Delta']}", "metadata/users.metadata.json", "logs/a.csv"):
        put(f"{lake}/{name}")
    for place in ("logs", "*/a.csv", "logs/a.csv"):
        assert len(Source(f"{lake}/{place}").files) == 1


def test_int96_times_outside_the_range_of_nanoseconds_are_read(read, tmp_path):
    times = [datetime.datetime(*each) for each in [(9999, 12, 31, 23), (1, 1, 1), (2024, 5, 6, 7)]]
    path = tmp_path / "spark.parquet"
    pq.write_table(pa.table({"t": times}), path, use_deprecated_int96_timestamps=True)
    assert [row["t"] for row in read(path)] == times
    spec = FeatureSpec(features={"t": Timestamp(parts=["hour", "weekday", "day", "month"])})
    [chunk] = Source(path).chunks(["t"])
    as_text = spec.encode({"t": [time.isoformat() for time in times]})
    assert spec.encode(chunk).keys.tolist() == as_text.keys.tolist()


def test_a_uuid_in_parquet_has_the_key_of_its_text(tmp_path):
    ids, spec = [uuid.UUID(int=n << 70) for n in range(3)], FeatureSpec(features={"id": Id()})
    table = pa.table({"id": pa.array([each.bytes for each in ids], pa.uuid())})
    pq.write_table(table, tmp_path / "log.parquet", store_schema=False)  # As other writers do.
    [chunk] = Source(tmp_path / "log.parquet").chunks(["id"])
    assert spec.encode(chunk).keys.tolist() == spec.encode({"id": [*map(str, ids)]}).keys.tolist()


def as_spark_writes(cell):
    escaped = cell.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"' if not cell or {*'",\n'} & {*cell} else cell


@pytest.mark.parametrize(
    "cell",
    ['12" pizza', 'size 12"', '12", thin', '"', '""', 'a\\"b\\', '"two"\nlines', '{"a":"b","c":1}'],
)
@pytest.mark.parametrize("every", [1, 50])
def test_sparks_escaped_quotes_are_read(write, read, small_blocks, cell, every):
    rows = [{"n": str(n), "item": "" if (n + 1) % every else cell, "x": "y"} for n in range(250)]
    text = "".join(",".join(map(as_spark_writes, row.values())) + "\n" for row in rows)
    assert read(write(f"n,item,x\n{text}")) == rows


def test_a_followed_file_may_end_in_an_escaped_quote(write, tmp_path):
    write('n,item\n1,"size 12\\""\n')
    feed = FolderFeed(str(tmp_path), Reading())
    assert feed.take(9, None).cells.to_pylist() == [{"n": "1", "item": 'size 12"'}]


@given(st.lists(st.lists(st.text('a\\",', min_size=1), min_size=2, max_size=2), min_size=1))
def test_backslashes_in_standard_quotes_stay(tmp_path_factory, read, rows):
    rows = [["C:\\dir\\", json.dumps({"a": 'x"y'})], *rows]
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows([["one", "two"], *rows])
    (path := tmp_path_factory.getbasetemp() / "standard.csv").write_text(text.getvalue())
    assert [list(row.values()) for row in read(path)] == rows


@pytest.mark.parametrize("separator", ["\x01", "\t", ","])
def test_hives_null_is_missing(write, read, separator):
    path = write('a,b\n\\N,x\n\\N,\\N\n"\\N",\\No\n'.replace(",", separator))
    assert [list(row.values()) for row in read(path)] == [["", "x"], ["", ""], ["\\N", "\\No"]]
    assert read(path, reading=Reading(backslashes=False))[0]["a"] == "\\N"
