import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longtail.data.source import Source
from longtail.errors import InvalidValueError


def read(*paths, format="auto", columns=None):
    source = Source(paths, format)
    columns = columns or source.columns
    return [row for chunk in source.chunks(columns) for row in chunk.cells.to_pylist()]


@pytest.mark.parametrize(
    "content",
    [
        b"a,b\n007,18446744073709551615\nNA,\n",
        b"a\tb\n007\t18446744073709551615\nNA\t\n",
        b"a;b\n007;18446744073709551615\nNA;",
        b"a , b\n007 , 18446744073709551615\nNA, \n",
        b'\xef\xbb\xbf"a","b"\r\n"007",18446744073709551615\r\n\r\n"NA",""\r\n',
        b"\n\na,b\n007,18446744073709551615\n\nNA,\n\n",
        gzip.compress(b"a,b\n007,18446744073709551615\nNA,\n", mtime=0),
    ],
    ids=["csv", "tsv", "semicolons", "padded", "bom-crlf-quotes", "blank-lines", "gzip"],
)
def test_text_cells_arrive_as_written(write, content):
    expected = [{"a": "007", "b": "18446744073709551615"}, {"a": "NA", "b": ""}]
    assert read(write(content)) == expected


def test_quoted_cells_may_hold_separators_and_line_breaks(write):
    assert read(write('a,b\n"x,""y""","1\n2"\n')) == [{"a": 'x,"y"', "b": "1\n2"}]


def test_files_may_differ_in_format_and_column_order(write, tmp_path):
    pq.write_table(pa.table({"b": [4], "a": [3], "extra": [0]}), tmp_path / "second")
    rows = read(write("a,b\n1,2\n"), tmp_path / "second", columns=["a", "b"])
    assert rows == [{"a": "1", "b": "2"}, {"a": 3, "b": 4}]


@pytest.mark.parametrize("label", [["1"], []])
def test_the_criteo_format_names_columns_with_or_without_a_label(write, label):
    [row] = read(write("\t".join([*label, *map(str, range(39))]) + "\n"), format="criteo")
    assert (row["I1"], row["I13"], row["C1"], row["C26"]) == ("0", "12", "13", "38")
    assert ("label" in row) == bool(label)


@pytest.mark.parametrize("content", ["a,b\n", "a,b"])
def test_a_header_alone_is_no_rows(write, content):
    assert read(write(content)) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'a,b\n\n"x\ny",1\n2\n', "line 5: expected 2 fields but found 1 in '2'"),
        (b"a,b\n1,2\n3,caf\xe9\n", r"line 3, column 2: b'caf\\xe9' is not UTF-8"),
        (b'a,b\n1,2\n3,"open\n4,5\n', "line 3: a quote is not closed"),
        (b"a,a\n1,2\n", "2 columns named 'a'"),
        ("a,b\n1,2\n".encode("utf-16"), "neither UTF-8 text nor Parquet"),
        (gzip.compress(b"a,b\n" + b"1,2\n" * 99_999, mtime=0)[:-20], "damaged gzip"),
        (b"PAR1 and no more", "damaged Parquet"),
        (b"a,b\n1," + b"x" * 5_000_000 + b"\n", "line 2: .* too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file_is_refused_by_name(write, content, message):
    with pytest.raises(InvalidValueError, match=rf"log\.csv.*{message}"):
        read(write(content))


def test_a_missing_column_gets_a_suggestion(write):
    with pytest.raises(InvalidValueError, match="no column 'clik'; did you mean 'Click'"):
        read(write("Click,b\n1,2\n"), columns=["clik"])


def test_missing_files_and_folders_are_refused(tmp_path):
    with pytest.raises(InvalidValueError, match="does not exist"):
        Source([tmp_path / "absent.csv"])
    with pytest.raises(InvalidValueError, match="is a folder"):
        Source([tmp_path])


def test_a_large_file_comes_in_chunks_that_know_their_lines(write):
    source = Source([write("a,b\n" + "".join(f"{n},{n:040}\n" for n in range(500_000)))])
    *_, last = chunks = list(source.chunks(["a"]))
    assert max(map(len, chunks)) < 60_000
    assert last.locate(3).endswith(f"line {int(last.cells['a'][3].as_py()) + 2}")
    assert source.estimate_rows() == pytest.approx(500_000, rel=0.05)


def test_the_sample_is_bounded_and_draws_on_several_files(write):
    paths = [write("a\n" + f"{n}\n" * 500, f"{n}.csv") for n in range(4)]
    sample = Source(paths).sample(["a"], rows=8)
    assert [cell for chunk in sample for cell in chunk.cells["a"].to_pylist()] == [*"00112233"]
