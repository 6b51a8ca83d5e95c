"""`lt.train`."""

from fractions import Fraction

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import longtail as lt
from longtail.errors import InvalidTypeError, InvalidValueError, LongtailWarning
from longtail.run.folder import RunFolder

QUICK = {"label": "click", "epochs": 1, "settings": {"model.hidden": [16], "tables": {"dim": 4}}}


@pytest.fixture(scope="module")
def frame(logs):
    return pd.read_csv(logs / "train.csv", nrows=3000)


@pytest.fixture(scope="module")
def from_a_path(frame, tmp_path_factory):
    frame.to_parquet(path := tmp_path_factory.mktemp("api") / "log.parquet")
    return lt.train(path, out=path.with_name("run"), **QUICK)


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, pl.from_pandas])
def test_a_frame_trains_as_its_file_does(frame, from_a_path, tmp_path, convert):
    run = lt.train(convert(frame), out=tmp_path, **QUICK)
    assert (run.step, run.metrics) == (from_a_path.step, from_a_path.metrics)
    assert run.predict(convert(frame)).equals(from_a_path.predict(frame))


def test_a_run_evaluates_and_predicts(frame, from_a_path, logs):
    scores = from_a_path.predict(frame.drop(columns="click"), keep="user_id")
    assert scores.column_names == ["user_id", "click"]
    assert scores["user_id"].to_pylist() == frame["user_id"].tolist()
    result = from_a_path.evaluate(logs / "valid.csv", group_by="device")
    assert (result["rows"], result["metrics"]["click"]["groups"]) == (3000, 4)
    config = RunFolder(from_a_path).read_config()
    assert (config.model.hidden, config.tables.dim) == ((16,), 4)


def test_a_run_exports(frame, tmp_path):
    run = lt.train(frame, label="click", out=tmp_path / "run", epochs=1, model="lr")
    assert run.export(tmp_path / "bundle", quantize="float16") == 1
    served = lt.Predictor(tmp_path / "bundle").predict(frame)["click"]
    assert served == pytest.approx(run.predict(frame)["click"].to_numpy(), abs=1e-3)


def test_a_polars_frame_that_is_larger_than_the_sample_trains(frame, tmp_path, monkeypatch):
    monkeypatch.setattr("longtail.data.inference.sample.ROWS", 500)
    run = lt.train(pl.from_pandas(frame), out=tmp_path, **QUICK)
    assert run.metrics["click"]["auc"] > 0.5


def test_ids_that_differ_only_in_case_are_warned_of(frame, from_a_path):
    with pytest.warns(LongtailWarning, match="PHONE"):
        from_a_path.predict(frame[:40].assign(device="PHONE"))


def test_a_run_on_frames_is_kept_for_them_and_refused_for_others(frame, tmp_path):
    first = lt.train(frame, valid=frame[:500], out=tmp_path, **QUICK)
    assert lt.train(frame.copy(), valid=frame[:500], out=tmp_path, **QUICK) == first
    with pytest.raises(InvalidValueError, match="the training frame: has other contents"):
        lt.train(frame[::-1], valid=frame[:500], out=tmp_path, **QUICK)
    with pytest.raises(InvalidValueError, match="the validation frame: is gone"):
        lt.train(frame, out=tmp_path, **QUICK)


def test_a_categorical_is_known_by_its_values_and_not_its_codes(frame, tmp_path):
    device = frame["device"].astype("category")
    first = lt.train(frame.assign(device=device), out=tmp_path, **QUICK)
    recoded = device.cat.reorder_categories(device.cat.categories[::-1])
    assert lt.train(frame.assign(device=recoded), out=tmp_path, **QUICK) == first
    renamed = device.cat.rename_categories(str.upper)
    with pytest.raises(InvalidValueError, match="the training frame: has other contents"):
        lt.train(frame.assign(device=renamed), out=tmp_path, **QUICK)


def test_it_trains_where_gradients_are_off(frame, from_a_path, tmp_path):
    with torch.no_grad():
        assert lt.train(frame, out=tmp_path, **QUICK).metrics == from_a_path.metrics


def test_another_default_dtype_is_refused_by_name(frame, tmp_path):
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(lt.LongtailError, match=r"default dtype is torch\.float64"):
            lt.train(frame, out=tmp_path / "run", **QUICK)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not (tmp_path / "run").exists()


def test_columns_are_named_by_text(frame, from_a_path):
    with pytest.raises(InvalidTypeError, match="keep takes the names of columns, not 3"):
        from_a_path.predict(frame, keep=["device", 3])
    with pytest.raises(InvalidTypeError, match="group_by takes the names of columns, not 0"):
        from_a_path.evaluate(frame, group_by=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epoch": 1}, "no argument 'epoch'; did you mean 'epochs'"),
        ({"precision": "bfloat16"}, r"did you mean settings=\{'train.precision'"),
        ({"lr": 0.1}, "in settings, each part has its own learning rate"),
        ({"model": Fraction}, "fractions:Fraction must be a subclass of torch.nn.Module"),
        ({"model": "deepFN"}, "did you mean 'deepfm'"),
        ({"settings": {"tables.dimm": 4}}, "did you mean 'dim'"),
        ({"settings": ["tables.dim=4"]}, "must be a dict"),
        ({"valid": ".2"}, "not a share of rows; say --set data.holdout=0.2"),
        ({"label": None}, "no label was given"),
        ({"data": None}, "no training data was given"),
        ({"data": ["log.csv", pa.table({})]}, "mixes paths and frames"),
        ({"follow": True}, "one folder or one kafka"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(frame, tmp_path, arguments, message):
    with pytest.raises((InvalidValueError, InvalidTypeError), match=message):
        lt.train(**{"data": frame, "label": "click", "out": tmp_path / "run"} | arguments)
    assert not (tmp_path / "run").exists()


def test_a_run_may_not_live_among_its_data(frame, tmp_path):
    frame.to_parquet(tmp_path / "log.parquet")
    with pytest.raises(InvalidValueError, match="would be read as data; choose another --out"):
        lt.train(tmp_path, label="click", out=tmp_path / "run")


@pytest.mark.parametrize("out", ["bundle", "bundle/run"])
def test_a_run_may_not_live_in_its_bundle(frame, tmp_path, out):
    with pytest.raises(InvalidValueError, match="a bundle needs a folder of its own"):
        lt.train(frame, label="click", out=tmp_path / out, publish=tmp_path / "bundle")
    assert not any(tmp_path.iterdir())
