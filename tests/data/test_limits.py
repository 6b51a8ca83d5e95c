"""Very many columns are refused at once, and very long cells are read a few at a time."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longtail.data.formats import columnar
from longtail.data.inference.infer import resolve
from longtail.data.options import DataOptions
from longtail.data.source import Source
from longtail.errors import InvalidValueError

LONG = "x" * 40_000


def features(path, **options):
    options = DataOptions(labels="click", **options)
    return list(resolve(options, options.open(path)).spec.features)


def test_an_object_that_is_a_map_is_refused_unless_it_is_ignored(write):
    rows = ({"click": n % 2, "user": n % 7, "a": {"tags": {f"k{n}": 1}}} for n in range(2000))
    path = write("\n".join(map(json.dumps, rows)))
    with pytest.raises(InvalidValueError, match=r"over 1,024 different keys.*--ignore 'a\.tags'"):
        features(path)
    assert features(path, ignore="a.tags") == features(path, ignore="a") == ["user"]


def test_too_many_columns_are_refused(write):
    names = [f"c{n}" for n in range(2501)]
    path = write(",".join(["click", *names]) + "\n" + "1," * 2501 + "0\n")
    with pytest.raises(InvalidValueError, match="has over 2,500 columns"):
        features(path)
    assert features(path, ignore=names[1:]) == ["c0"]


def repeated(texts):
    return pa.array(texts).dictionary_encode()


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (pa.array([LONG] * 300), {}),
        (pa.array(["a"] * 100 + [LONG] * 199 + ["z"]), {}),
        (pa.array([["a", LONG]] * 300), {}),
        (pa.array([f"{n}{LONG}" for n in range(300)]), {"use_dictionary": False}),
        (repeated([LONG] * 300), {}),
        (repeated([LONG] * 300), None),
    ],
    ids=["repeated", "late", "in lists", "distinct", "categorical", "arrow"],
)
def test_long_cells_come_in_small_chunks(tmp_path, monkeypatch, cells, options):
    monkeypatch.setattr(columnar, "_CHUNK_BYTES", 1 << 20)
    table, path = pa.table({"id": cells}), tmp_path / "log"
    if options is None:
        with pa.ipc.new_file(path, table.schema) as file:
            file.write(table)
    else:
        pq.write_table(table, path, **options)
    chunks = list(Source(path).chunks(["id"]))
    assert [cell for chunk in chunks for cell in chunk.cells["id"].to_pylist()] == cells.to_pylist()
    assert max(len(str(chunk.cells["id"].to_pylist())) for chunk in chunks) < 2 << 20
    assert chunks[-1].locate(len(chunks[-1]) - 1).endswith("row 300")


def test_one_long_cell_does_not_make_every_chunk_small(tmp_path):
    pq.write_table(pa.table({"id": ["x" * (1 << 20), *["a"] * 7999]}), tmp_path / "log")
    assert [*map(len, Source(tmp_path / "log").chunks(["id"]))] == [8000]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (pa.ArrowMemoryError("realloc failed"), "too large to hold in memory"),
        (pa.ArrowCapacityError("array cannot contain more"), "too large to hold in memory"),
        (pa.ArrowNotImplementedError("no such codec"), "a part of Parquet that cannot be read"),
    ],
)
def test_what_is_not_damage_is_not_called_so(tmp_path, monkeypatch, error, message):
    def fail(*_, **__):
        raise error

    pq.write_table(pa.table({"id": [1]}), tmp_path / "log")
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", fail)
    with pytest.raises(InvalidValueError, match=message):
        list(Source(tmp_path / "log").chunks(["id"]))
