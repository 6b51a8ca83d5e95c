"""`metrics.jsonl` and TensorBoard. test_resume.py holds the file to its lines after any stop."""

import json
import shutil

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from longtail.training.logs import metrics_log
from longtail.training.trainer import train


def lines_of(run, kind):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def scalars_of(run, tag):
    events = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}).Reload()
    return {event.step: event.tensor_proto.float_val[0] for event in events.Tensors(tag)}, events


def test_the_lines_tell_of_the_whole_run(configure, tmp_path):
    bounded = "tables.admit.min_count=2", "tables.evict.capacity.rows=50"
    result = train(configure(*bounded, "data.rates.click=0.5"), tmp_path)  # So the loss must fall.
    trained, validated = lines_of(tmp_path, "train"), lines_of(tmp_path, "valid")
    assert [line["step"] for line in trained] == list(range(2, 33, 2))
    assert [line["step"] for line in validated] == [8, 16, 24, 32]
    assert trained[-1]["samples"] == result.samples
    assert 0.2 < trained[-1]["loss"] < trained[0]["loss"] < 1
    users = trained[-1]["tables"]["user_id"]
    assert users["rows"] == users["admitted"] - users["evicted"] == 50
    best = [line for line in validated if line["verdict"] == "keep"][-1]
    assert best["step"] == result.step
    assert best["metrics"]["click"]["auc"] == pytest.approx(result.valid.metrics["click"].auc)


def test_tensorboard_shows_each_step_once_after_a_crash(configure, interrupt, tmp_path):
    config, run = configure("train.tensorboard=true"), tmp_path / "run"
    interrupt(config, run, 9)
    shutil.copytree(run / "checkpoints", tmp_path / "earlier")
    interrupt(config, run, 12)
    shutil.rmtree(run / "checkpoints")
    shutil.copytree(tmp_path / "earlier", run / "checkpoints")
    train(config, run)
    losses, events = scalars_of(run, "train/loss")
    assert losses == pytest.approx({line["step"]: line["loss"] for line in lines_of(run, "train")})
    assert len(events.Tensors("train/loss")) == len(lines_of(run, "train")) == 16
    aucs = {line["step"]: line["metrics"]["click"]["auc"] for line in lines_of(run, "valid")}
    assert scalars_of(run, "valid/click/auc")[0] == pytest.approx(aucs)


def test_without_tensorboard_there_are_no_events(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics_log, "has_tensorboard", lambda: False)
    train(configure("train.tensorboard=true"), tmp_path)
    assert not (tmp_path / "tensorboard").exists()


@pytest.mark.parametrize("left", [None, b'{"kind": "tr', b"notes\n[1]\n"])
def test_a_lost_or_spoiled_file_does_not_stop_a_resume(configure, interrupt, tmp_path, left):
    interrupt(configure(), tmp_path, 20)
    file = tmp_path / "metrics.jsonl"
    file.unlink() if left is None else file.write_bytes(left)
    train(configure(), tmp_path)
    lines = [line for line in file.read_text().splitlines() if line.startswith("{")]
    assert [json.loads(line)["step"] for line in lines[:2]] == [22, 24]
