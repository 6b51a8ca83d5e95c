import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from serving.handmade import ROW

import longtail as lt
from longtail.data.features import FeatureSpec
from longtail.evaluation import bundles
from longtail.serving import routes
from longtail.serving.predictor import Predictor

COLUMNS = {
    "user": ["ann", None, "stranger"],
    "item": [2**53 + 1, 2**53, None],
    "tags": [["red", "blue"], [], None],
    "price": [0.5, None, 2.0],
    "unread": [1, 2, 3],
}
FORMS = {
    "columns": lambda: COLUMNS,
    "records": lambda: pa.table(COLUMNS).to_pylist(),
    "sparse records": lambda: [
        {name: value for name, value in row.items() if value is not None}
        for row in pa.table(COLUMNS).to_pylist()
    ],
    "arrow": lambda: pa.concat_tables([pa.table(COLUMNS)[:1], pa.table(COLUMNS)[1:]]),
    "record batch": lambda: pa.record_batch(COLUMNS),
    "pandas": lambda: pd.DataFrame(COLUMNS | {"item": pd.array(COLUMNS["item"], "Int64")}),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "text": lambda: {
        "user": np.array(["ann", "", "stranger"]),
        "item": ["9007199254740993", "9007199254740992", ""],
        "tags": ["red|blue", "", ""],
        "price": ["0.5", "", "2"],
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_rows_gives_the_same_scores(form, bundle):
    scores = Predictor(bundle.path).predict(FORMS[form]())["score"]
    assert scores.dtype == np.float32
    assert scores.tolist() == [321.5, 0, 2]


def test_a_lone_value_is_shared_and_looked_up_once(bundle):
    predictor = Predictor(bundle.path)
    rows = {"user": "bob", "item": np.array([7, 8, 7]), "tags": [["red", "blue"]], "price": 1}
    assert predictor.predict(rows)["score"].tolist() == [313, 303, 313]
    routes = predictor._follower.current.routes
    counts = dict(zip(routes.counted, routes.counters.tolist(), strict=True))
    assert counts == {"user": [1, 0], "item": [3, 1], "tags": [2, 0]}


def test_a_duration_is_its_seconds_and_no_time_is_no_id(bundle):
    durations = np.array([3, "NaT"], "m8[s]").astype("m8[ns]")
    rows = {"user": [pd.NaT], "item": None, "tags": None, "price": durations}
    assert Predictor(bundle.path).predict(rows)["score"].tolist() == [3, 0]
    assert not len(FeatureSpec(features={"user": {"kind": "id"}}).encode(rows).keys)


def test_no_rows_give_no_scores(bundle):
    predictor = Predictor(bundle.path)
    assert predictor.predict([])["score"].shape == (0,)
    assert predictor.predict(ROW | {"item": []})["score"].shape == (0,)


@pytest.mark.parametrize(
    ("rows", "outputs", "message"),
    [
        ([{"user": 1, "tags": None, "price": 1}], (), "no values were given for 'item'"),
        ([ROW, ROW | {"item": 1.5}], (), "row 2, column 'item': 1.5 cannot be an id"),
        ([ROW | {"price": "dear"}], (), "column 'price'.*'dear'"),
        (ROW | {"user": [1, 2], "item": [1, 2, 3]}, (), "'user' has 2 values, but 'item' has 3"),
        ([ROW], "scores", "no output 'scores'; did you mean 'score'"),
        (pa.record_batch({"user": [1]}), (), "no values were given for 'item'"),
        ([ROW, 5], (), "row 2 must map columns to values"),
        ("rows.csv", (), "rows must be a list of dicts"),
        (ROW | {"user": {1}}, (), "the column 'user' must be a list"),
    ],
)
def test_a_mistake_is_named(rows, outputs, message, bundle):
    with pytest.raises(lt.LongtailError, match=message):
        Predictor(bundle.path).predict(rows, outputs)


def test_a_cross_of_a_long_shared_list_is_refused_before_it_is_made():
    cross = {"kind": "cross", "columns": ["seen", "item"]}
    spec = FeatureSpec(features={"seen": {"kind": "id_list"}, "both": cross})
    lists = routes.multiplying(spec, ("seen", "both"), spec.columns)
    texts = "|".join("a" * 100), b"|".join([b"a"] * 100), str([1] * 100), str(np.arange(100))
    for seen in ([1] * 100, np.arange(100), *texts):
        routes.check_keys(lists, {"seen": [seen]}, 10, 1000)
        with pytest.raises(ValueError, match="'both' would have 1,100 ids"):
            routes.check_keys(lists, {"seen": [seen]}, 11, 1000)


def test_a_closed_predictor_says_so(bundle):
    with Predictor(bundle.path) as predictor:
        assert (predictor.columns, predictor.outputs) == (list(ROW), ["score"])
    with pytest.raises(lt.LongtailError, match="is closed"):
        predictor.predict([ROW])


def test_it_loads_no_torch_and_turns_telemetry_off_before_onnx_runtime_loads(bundle):
    script = f"""
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
seen = []
def note(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        seen.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(note)
import longtail as lt
assert lt.Predictor(sys.argv[1]).predict([{ROW}])["score"] == 111.5
assert seen[0] == "1", seen
assert not {{"torch", "onnx", "onnxscript"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, bundle.path], check=True)


def test_a_file_is_scored_in_order_by_several_threads(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "cores", lambda: 4)
    paths, sizes = [tmp_path / f"{n}.csv" for n in range(20)], [3000, 1] * 10
    prices = iter(range(sum(sizes)))
    for path, size in zip(paths, sizes, strict=True):
        rows = (f"ann,7,red,{next(prices)}\n" for _ in range(size))
        path.write_text("user,item,tags,price\n" + "".join(rows))
    with bundles.BundleScorer(bundle.path, threads=1) as scorer:
        table = pa.Table.from_batches(scorer.predict(paths, keep=["price"]))
        assert table["price"].to_pylist() == list(map(str, range(sum(sizes))))
        assert table["score"].to_pylist() == list(range(111, 111 + sum(sizes)))
        paths[-1].write_text("user,item,tags,price\nann,7,red,dear\n")
        with pytest.raises(lt.LongtailError, match=r"19\.csv.*'dear'"):
            list(scorer.predict(paths))
