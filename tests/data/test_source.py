"""Finding inputs, and reading those whose columns have types."""

import functools
import http.server
import os
import threading

import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longtail.data.inference import sample
from longtail.data.source import Source
from longtail.errors import InvalidTypeError, InvalidValueError, StorageError


def test_files_may_differ_in_format_and_in_the_order_and_case_of_columns(write, read, tmp_path):
    pq.write_table(pa.table({"b": [4], "User ID": [3], "extra": [0]}), tmp_path / "second")
    data = write("user_id,b\n1,2\n"), tmp_path / "second"
    assert Source(data).columns == ["user_id", "b", "extra"]
    assert read(*data, columns=["user_id", "b"]) == [
        {"user_id": "1", "b": "2"},
        {"user_id": 3, "b": 4},
    ]


def test_columns_that_differ_only_in_case_stay_apart(write, read):
    path = write("ab,AB\n1,2\n")
    assert read(path) == [{"ab": "1", "AB": "2"}]
    with pytest.raises(InvalidValueError, match="2 columns named 'Ab'"):
        read(path, columns=["Ab"])
    with pytest.raises(InvalidValueError, match="no column 'AB'"):
        read(write("ab\n1\n"), columns=["ab", "AB"])


def test_a_missing_column_gets_a_suggestion(write, read):
    with pytest.raises(InvalidValueError, match="no column 'clik'; did you mean 'Click'"):
        read(write("Click,b\n1,2\n"), columns=["clik"])


def test_a_folder_is_its_data_files_in_natural_order_with_their_partitions(write, read, tmp_path):
    for day in (10, 2):
        write(f"a\n{day}\n", f"run=1/logs/day={day}/land=a%2Fb/part.csv")
    write("a\n0\n", "run=1/logs/day=__HIVE_DEFAULT_PARTITION__/land=c/part.csv")
    for junk in ("_SUCCESS", ".part.crc", "README.md", "_temporary/part.csv", "part.csv.tmp"):
        write("junk", f"run=1/logs/{junk}")
    write("", "run=1/logs/empty.csv")
    expected = [["2", "2", "a/b"], ["10", "10", "a/b"], ["0", "", "c"]]
    for place in ("run=1/logs", "run=1/logs/day=*", "run=1/logs/d*/**/*.csv"):
        assert [list(row.values()) for row in read(tmp_path / place)] == expected
    assert Source(Source(tmp_path / "run=1").files).columns == ["a", "day", "land"]


def test_a_name_with_the_signs_of_a_pattern_is_still_a_file(write, read):
    assert read(write("a\n1\n", "logs [old]/a*.csv")) == [{"a": "1"}]


def test_more_files_than_are_checked_at_first_are_all_read(write, read, tmp_path):
    for n in range(150):
        write(f"a\n{n}\n", f"{n}.csv")
    assert [int(row["a"]) for row in read(tmp_path)] == list(range(150))
    assert Source(tmp_path).estimate_rows() == 150
    assert Source([tmp_path / "0.csv"] * 2).estimate_rows() == 2


def test_urls_name_files_folders_and_patterns(read, tmp_path):
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(f"{root}/day=1/log.csv", b"a\n1\n")
    with fsspec.open(f"{root}/day=2/log.parquet", "wb") as file:
        pq.write_table(pa.table({"a": ["2"]}), file)
    expected = [{"a": "1", "day": "1"}, {"a": "2", "day": "2"}]
    assert read(root) == read(f"{root}/*/log.*") == expected
    assert read(f"{root}/day=1/log.csv") == [{"a": "1"}]


def test_a_file_is_read_over_http(write, read, tmp_path):
    write("a,b\n1,2\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert read(f"{url}/log.csv") == [{"a": "1", "b": "2"}]
            assert Source(f"{url}/log.csv").estimate_rows() == 1
            with pytest.raises(InvalidValueError, match="does not exist"):
                Source(f"{url}/absent.csv")
        finally:
            server.shutdown()


def test_a_remote_failure_names_the_file(monkeypatch, tmp_path):
    fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}/log.csv", b"a\n1\n")
    source = Source(url)
    monkeypatch.setattr(fsspec.filesystem("memory"), "open", lambda *_, **__: {}["token"])
    with pytest.raises(StorageError, match=r"cannot use memory://.*log\.csv: KeyError"):
        list(source.chunks(["a"]))


def test_a_pattern_passes_over_hidden_folders_unless_it_names_them(write, tmp_path):
    done, unfinished = write("a\n1\n", "day/a.csv"), write("a\n1\n", "_temporary/0/a.csv")
    for pattern, found in {"**/*.csv": done, "**": done, "_temporary/*/*.csv": unfinished}.items():
        assert Source(tmp_path / pattern).files == [str(found)]


def test_what_holds_no_data_is_refused(write, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    write("{}", "delta/_delta_log/0.json")
    write("junk", "bare/_SUCCESS")
    for place, message in {
        "absent.csv": "does not exist",
        "*.parquet": "matches no data files",
        "bare": "has no data files",
        "pipe": "is a pipe",
        "delta": "include deleted rows",
        "delta/*": "include deleted rows",
    }.items():
        with pytest.raises(InvalidValueError, match=message):
            Source(tmp_path / place)
    with pytest.raises(InvalidTypeError, match="collect it first"):
        Source(pl.LazyFrame({"a": [1]}))


@pytest.mark.parametrize(
    ("content", "format"), [(b"PAR1 and no more", "Parquet"), (b"ARROW1\0\0 and no more", "Arrow")]
)
def test_a_damaged_file_is_refused_by_name(write, content, format):
    with pytest.raises(InvalidValueError, match=rf"log\.csv is a damaged {format} file"):
        Source(write(content))


def test_structs_and_maps_are_columns_of_their_own(read, tmp_path):
    table = pa.table(
        {
            "user": [{"id": 1, "home": {"city": "x"}}, None],
            "tags": pa.array([[("a", 0.5)], None], pa.map_(pa.string(), pa.float64())),
            "seen": [[{"item": 7, "stars": 4}, None], []],
        }
    )
    pq.write_table(table, tmp_path / "log.parquet")
    first = {"user.id": 1, "user.home.city": "x", "tags": ["a"], "tags.value": [0.5]}
    seen = {"seen.item": [7, None], "seen.stars": [4, None]}
    expected = [first | seen, dict.fromkeys(first) | {name: [] for name in seen}]
    assert read(table) == read(tmp_path / "log.parquet") == expected
    assert read(table.slice(1)) == expected[1:]


def test_a_pandas_column_may_mix_types_and_pass_int64(read):
    frame = pd.DataFrame({0: [7, "x", None, np.nan], "big": [2**70, 1, pd.NA, 2]})
    assert [list(row.values()) for row in read(frame)] == [
        ["7", str(2**70)],
        ["x", "1"],
        [None, None],
        [None, "2"],
    ]


def test_a_mixed_column_may_hold_bytes_and_numpys_scalars(read):
    cells = [b"a", 1, np.float32("nan"), np.True_]
    assert [row["x"] for row in read({"x": cells})] == ["a", "1", None, "true"]


@pytest.mark.parametrize("data", [{"user": "ann", "item": [1, 2, 3]}, [{"user": "u1"}]])
def test_a_lone_text_is_not_read_as_its_letters(data):
    with pytest.raises(InvalidValueError, match="column 'user' is one value"):
        Source(data)


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.parquet"])
@pytest.mark.parametrize("files", [1, 40])
def test_the_sample_is_bounded_and_even_also_where_only_parts_are_parsed(
    tmp_path, monkeypatch, name, files
):
    monkeypatch.setattr(sample, "ROWS", 2000)
    monkeypatch.setattr(sample, "_PARSED_BYTES", 50_000)
    monkeypatch.setattr("longtail.data.formats.lines.BLOCK_BYTES", 2048)
    monkeypatch.setattr("longtail.data.formats.columnar.CHUNK_ROWS", 200)
    rows = pl.DataFrame({"a": range(60_000), "note": 'a "long"\nnote'})
    write = {"csv": "write_csv", "jsonl": "write_ndjson", "parquet": "write_parquet"}
    for number, part in enumerate(rows.iter_slices(len(rows) // files)):
        getattr(part, write[name.partition(".")[2]])(tmp_path / f"{number}{name}")
    source = Source(tmp_path)
    part = sample.part_to_parse(source)
    drawn = sample.Sample(source, ["a"], part).numbers("a")
    assert part or name == "log.parquet"
    assert len(set(drawn)) == len(drawn) == 2000
    assert np.abs(np.sort(drawn) / len(rows) - np.linspace(0, 1, 2000)).max() < 0.04
