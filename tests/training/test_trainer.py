import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from longtail.errors import InvalidValueError, LongtailWarning
from longtail.evaluation.model import logits_of
from longtail.evaluation.runs import TrainedRun
from longtail.run.folder import RunFolder
from longtail.run.state import EarlyStopping, TrainerState
from longtail.training.inputs.dataset import Dataset
from longtail.training.loops.base import table_rows
from longtail.training.loops.checkpoints import CheckpointManager
from longtail.training.step.local import LocalBackend
from longtail.training.trainer import train


def predictions(run, path):
    return pa.Table.from_batches(TrainedRun(run).predict([path]))


@pytest.mark.parametrize("model", ["deepfm", "dlrm"])
def test_a_model_learns(configure, tmp_path, model):
    result = train(configure(f"model.name={model}", "train.epochs=2"), tmp_path)
    assert result.valid.metrics["click"].auc > 0.6  # Chance is 0.5, give or take 0.013.
    assert result.samples == 16_000


def test_early_stopping_leaves_the_best_model(configure, logs, tmp_path, capsys):
    result = train(configure("train.epochs=50", "train.patience=2"), tmp_path)
    log = capsys.readouterr().err
    assert result.step * 256 < result.samples < 10 * 8000
    assert log.count("back to the best") == log.count("stopping") == 1
    assert TrainedRun(tmp_path).evaluate([logs / "valid.csv"]) == result.valid


def test_the_written_config_repeats_the_run_and_another_seed_does_not(configure, logs, tmp_path):
    train(configure("data.valid=[]"), tmp_path / "first")
    written = RunFolder(tmp_path / "first").read_config()
    train(written, tmp_path / "again")
    train(written.model_copy(update={"seed": 1}), tmp_path / "other")
    first, again, other = (
        predictions(tmp_path / name, logs / "valid.csv") for name in ("first", "again", "other")
    )
    assert first.equals(again)
    assert not first.equals(other)


def test_held_out_rows_are_learned_only_after_they_have_been_scored(configure, tmp_path):
    held = ("data.valid=[]", "data.holdout=0.25")
    without = train(configure(*held, "train.learn_held_out=false"), tmp_path / "without")
    assert without.valid.rows == pytest.approx(2000, abs=150)
    assert without.samples + without.valid.rows == 8000
    result = train(configure(*held), tmp_path / "with")
    assert (result.valid, result.samples) == (without.valid, 8000)


@pytest.mark.filterwarnings("ignore:column .price. alone predicts")
def test_each_label_gets_its_own_output(configure, logs, tmp_path):
    frame = pd.read_csv(logs / "train.csv").eval("cheap = price < 20")
    frame.to_parquet(path := tmp_path / "two.parquet")
    two = configure(f"data.train={path}", "data.valid=[]", "data.labels=['click', 'cheap']")
    metrics = train(two, tmp_path / "run").valid.metrics
    assert 0.55 < metrics["click"].auc < 0.9 < metrics["cheap"].auc
    [only] = TrainedRun(tmp_path / "run").predict([path], outputs=["cheap"])
    assert only["cheap"].equals(predictions(tmp_path / "run", path)["cheap"].chunk(0))


def test_going_back_restores_the_model_and_scales_the_rates(configure, tmp_path):
    data = Dataset(configure())
    backend, (first, second, *_) = LocalBackend(data.config), data.epoch(1)
    saves = CheckpointManager(RunFolder(tmp_path), data.config, backend)
    backend.step(first)
    saves.save(TrainerState(stopping=EarlyStopping(patience=1, max_cuts=1)))
    rows, before = table_rows(backend), logits_of(backend.model, second)
    backend.step(second)
    saves.go_back(1)
    assert table_rows(backend) == rows
    np.testing.assert_array_equal(logits_of(backend.model, second), before)
    weights = [parameter.clone() for parameter in backend.model.parameters()]
    backend.step(second, rate=0)
    assert all(map(torch.equal, weights, backend.model.parameters()))


def test_one_class_in_validation_falls_back_on_log_loss(configure, logs, tmp_path):
    pd.read_csv(logs / "valid.csv").query("click == 0").to_csv(path := tmp_path / "zeros.csv")
    with pytest.warns(LongtailWarning, match="AUC is undefined"):
        result = train(configure(f"data.valid={path}"), tmp_path / "run")
    assert result.valid.metrics["click"].auc is None


def test_divergence_is_reported(configure, tmp_path):
    with pytest.raises(InvalidValueError, match="diverged"):
        train(configure("optimizer.tables.lr=1e30"), tmp_path)


def test_a_bad_validation_file_is_refused_before_a_folder_is_made(configure, tmp_path):
    (path := tmp_path / "other.csv").write_text("click,user_id\n1,2\n")
    with pytest.raises(InvalidValueError, match=r"other\.csv has no column 'item_id'"):
        train(configure(f"data.valid={path}"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_that_diverges_with_a_finite_loss_is_warned_of(configure, tmp_path):
    with pytest.warns(LongtailWarning, match="log loss for 'click' is .* probably diverged"):
        train(configure("model.hidden=[8]", "optimizer.dense.lr=1e6"), tmp_path)
