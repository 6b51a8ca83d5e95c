"""The same rows give the same keys and scores, in the same order, however they were written."""

import datetime
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import longtail as lt
from longtail.data.batch import Batch
from longtail.data.encoding import encoded
from longtail.data.epochs import Epochs
from longtail.data.holdout import Holdout
from longtail.data.inference.infer import resolve
from longtail.data.options import DataOptions
from longtail.data.source import Source
from longtail.errors import InvalidValueError

OPTIONS = DataOptions(labels=("click",))


def make_table(rows=150):
    rng = np.random.default_rng(0)

    def some(values):
        return [None if rng.random() < 0.1 else value for value in values]

    start = datetime.datetime(2024, 2, 28)
    columns = {
        "click": rng.integers(2, size=rows),
        "item_id": some(rng.integers(250, 270, rows).tolist()),
        "user_id": pa.array([2**64 - 1 - int(n) for n in rng.integers(9, size=rows)], pa.uint64()),
        "zip": some(f"{n:05}" for n in rng.integers(20, size=rows)),
        "city": some(rng.choice(["Köln", "a,b c", "東京", 'say "hi"'], rows).tolist()),
        "price": some(rng.lognormal(size=rows).round(4).tolist()),
        "mobile": some((rng.random(rows) < 0.5).tolist()),
        "seen": some(
            start + datetime.timedelta(minutes=int(n)) for n in rng.integers(9999, size=rows)
        ),
        "history": some(
            some(rng.integers(250, 270, rng.integers(5)).tolist()) for _ in range(rows)
        ),
        "tags": some(some(rng.choice(["x", "y z", "it's"], 2).tolist()) for _ in range(rows)),
        "vector": some(rng.normal(size=3).round(3).tolist() for _ in range(rows)),
    }
    return pa.table(columns)


TABLE = make_table()


def as_csv(path):
    def text(cell):
        if isinstance(cell, list):
            return "|".join(map(text, cell))
        return "" if cell is None else str(cell).replace('"', '""')

    lines = [TABLE.column_names, *([f'"{text(c)}"' for c in r.values()] for r in TABLE.to_pylist())]
    path.write_text("".join(",".join(line) + "\n" for line in lines), "utf-8")


def as_rewritten_csv(path):
    as_csv(path)
    pd.read_csv(path, dtype={"zip": str}).to_csv(path)
    assert ",260.0," in path.read_text("utf-8")


def as_foreign_parquet(path):
    types = {
        "click": pa.bool_(),
        "item_id": pa.decimal128(38, 10),
        "zip": pa.large_binary(),
        "city": pa.dictionary(pa.int8(), pa.string()),
        "price": pa.float32(),
        "seen": pa.timestamp("ns", "Asia/Tokyo"),
        "history": pa.large_list(pa.int16()),
        "tags": pa.list_(pa.dictionary(pa.int32(), pa.string())),
    }
    columns = {
        name: TABLE[name].cast(types.get(name, TABLE[name].type)) for name in TABLE.column_names
    }
    pq.write_table(pa.table(columns), path, row_group_size=37)


def as_json(path):
    rows = (
        {k: v for k, v in row.items() if v is not None or i < 2}
        for i, row in enumerate(TABLE.to_pylist())
    )
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))


def as_arrow_stream(path):
    with pa.ipc.new_stream(path, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=1)


def sliced(_):
    return pa.concat_tables([TABLE.slice(3, 11), TABLE]).combine_chunks().slice(11)


WRITERS = {
    "csv": as_csv,
    "csv rewritten by pandas": as_rewritten_csv,
    "csv of pandas' arrays": lambda path: TABLE.to_pandas().to_csv(path, index=False),
    "csv of Python's lists": lambda path: pd.DataFrame(TABLE.to_pylist()).to_csv(path, sep=";"),
    "csv with decimal commas": lambda path: TABLE.to_pandas().to_csv(path, sep=";", decimal=","),
    "parquet of other types": as_foreign_parquet,
    "parquet by polars": lambda path: pl.from_arrow(TABLE).write_parquet(path),
    "parquet by pandas": lambda path: TABLE.to_pandas().to_parquet(path),
    "json": as_json,
    "json by polars": lambda path: pl.from_arrow(TABLE).write_ndjson(path),
    "feather": lambda path: pyarrow.feather.write_feather(TABLE, path),
    "arrow by polars": lambda path: pl.from_arrow(TABLE).write_ipc(path),
    "arrow stream": as_arrow_stream,
    "sliced table": sliced,
    "pandas": lambda _: TABLE.to_pandas(),
    "polars": lambda _: pl.from_arrow(TABLE),
}


def epoch(source, spec):
    epochs = Epochs(
        source, spec, OPTIONS.targets, shuffle_rows=64, cache=True, holdout_rule=Holdout(0.1)
    )
    return Batch.concatenate(list(epochs.batches(16, [1])))


@pytest.mark.parametrize("writer", WRITERS)
def test_every_format_gives_the_same_features_and_batches(
    tmp_path, small_blocks, assert_same, writer
):
    spec = resolve(OPTIONS, Source(TABLE)).spec
    frame = WRITERS[writer](tmp_path / "log")
    source = Source(tmp_path / "log" if frame is None else frame)
    assert resolve(OPTIONS, source).spec == spec
    assert_same(epoch(source, spec), epoch(Source(TABLE), spec))


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """A run, and its scores for the table."""
    out, settings = tmp_path_factory.mktemp("formats") / "run", {"train.tensorboard": False}
    run = lt.train(
        TABLE, valid=TABLE[:8], label="click", out=out, batch_size=16, epochs=1, settings=settings
    )
    scores = run.predict(TABLE)["click"]
    assert len(scores.unique()) == len(TABLE)
    return run, scores


@pytest.mark.parametrize("writer", WRITERS)
def test_every_format_gives_the_same_scores(tmp_path, scored, writer):
    (run, scores), frame = scored, WRITERS[writer](tmp_path / "log")
    found = run.predict(tmp_path / "log" if frame is None else frame)["click"]
    np.testing.assert_allclose(found, scores, rtol=1e-6)  # Sums depend on how rows are batched.


def test_the_keys_are_those_of_the_library():
    spec = resolve(OPTIONS, Source(TABLE)).spec
    kinds = [feature.kind for feature in spec.features.values()]
    assert kinds == [*["id"] * 4, "number", "number", "timestamp", "id_list", "id_list", "vector"]
    batch = spec.encode(TABLE)
    for position, name in enumerate(spec.keyed[:4]):
        np.testing.assert_equal(batch.bag(position)[0], lt.keys(TABLE[name].drop_null()))


def test_a_column_that_stops_being_numeric_after_a_million_rows(write):
    source = Source(
        write("click,user,price\n" + "1,7,2\n0,7,2\n" * 500_000 + "1,guest,2\n0,7,free\n")
    )
    spec = resolve(OPTIONS, Source({"click": [0, 1], "user": [7, 8], "price": [2, 3]})).spec
    with pytest.raises(InvalidValueError, match="line 1000003, column 'price': 'free' is not a"):
        list(encoded(source, spec))
    users = spec.model_copy(update={"features": {"user": spec.features["user"]}})
    assert list(encoded(source, users))[-1].keys[-2:].tolist() == [lt.keys(["guest"])[0], 7]
