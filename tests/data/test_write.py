import csv
import io

import numpy as np
import pyarrow as pa
import pytest

from longtail.data.formats import write as writing
from longtail.data.formats.write import write_file, write_text
from longtail.data.source import Source
from longtail.errors import InvalidValueError, LongtailWarning


def through_csv(**columns):
    file = io.StringIO(newline="")
    write_text(iter([pa.record_batch(columns)]), file)
    file.seek(0)
    return list(csv.reader(file))[1:]


def test_text_reads_back_exactly():
    cells = ["007", 'a,"b"', "x\ny", "x\ry", "猫", "-5", "-1.5e3", ""]
    assert through_csv(id=cells) == [[cell] for cell in cells]


def test_scores_read_back_exactly():
    scores = np.random.default_rng(0).random(1000, np.float32) ** 9
    np.testing.assert_array_equal(np.array(through_csv(p=scores), np.float32)[:, 0], scores)


def test_lists_are_joined_and_nulls_are_empty():
    assert through_csv(a=[[1, 2], None], b=[None, 2**63 - 1]) == [["1|2", ""], ["", str(2**63 - 1)]]


@pytest.mark.parametrize("cell", ["=1+1", "@SUM(A1)", "-1+2", "+A1"])
def test_a_formula_stays_text(cell):
    with pytest.warns(LongtailWarning, match="apostrophe"):
        assert through_csv(id=[cell]) == [["'" + cell]]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz", "new/out.parquet"])
def test_a_written_file_can_be_read(tmp_path, name):
    batch = pa.record_batch({"a": ["007"], "b": ["x,y"]})
    write_file(iter([batch, batch]), tmp_path / name)
    [chunk] = Source([tmp_path / name]).chunks(["a", "b"])
    assert chunk.cells.to_pylist() == batch.to_pylist() * 2


def test_a_failure_leaves_the_old_file_and_nothing_else(write, tmp_path):
    path = write("old", "out.parquet")
    with pytest.raises(InvalidValueError, match="int64 in one input and string in another"):
        write_file(iter([pa.record_batch({"a": [1]}), pa.record_batch({"a": ["x"]})]), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


@pytest.mark.parametrize("name", ["out.jsonl", "out.XLSX", "out.csv.zst", "out.parquet.gz"])
def test_a_name_that_promises_another_format_is_refused(tmp_path, name):
    with pytest.raises(InvalidValueError, match="in the format of its name"):
        write_file(iter([pa.record_batch({"a": [1]})]), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("names", ["n", "f", "t", "nfbtl"])
def test_rows_that_need_no_care_are_written_as_those_that_do(monkeypatch, names, delimiter):
    columns = {"n": [-1, None], "f": [1e-9, float("nan")], "b": [True, None]}
    columns |= {"t": [" 猫'", ""], "l": [[-0.5, None], []]}
    batch = pa.record_batch({name: columns[name] for name in names})
    batches, files = [batch[:1], batch[:0], batch, batch[1:]], (io.StringIO(), io.StringIO())
    assert writing._plain_lines(batches[0], delimiter)
    write_text(iter(batches), files[0], delimiter)
    monkeypatch.setattr(writing, "_plain_lines", lambda *_: None)
    write_text(iter(batches), files[1], delimiter)
    assert files[0].getvalue() == files[1].getvalue()
