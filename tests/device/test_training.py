"""`longtail train --device cuda`."""

# ruff: noqa: F811

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from models.test_contract import batch_for, loss_of
from plain.zoo import VARIANTS, randomised, recommender
from training.conftest import configure, interrupt, logs, outcome  # noqa: F401

import longtail as lt
from longtail.evaluation.runs import TrainedRun
from longtail.graph.recording import Recording
from longtail.run.folder import RunFolder
from longtail.training.trainer import train

GPU, TIER = "train.device=cuda", 'storage.tiers=[{kind="device", limit="40KiB"}]'


def _longtail(*arguments, **environment):
    command = [sys.executable, "-m", "longtail", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def _auc(result):
    return result.valid.metrics["click"].auc


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_it_says_so_and_leaves_nothing(tmp_path, configure):
    with pytest.raises(lt.LongtailError, match="--device cuda needs a CUDA GPU"):
        train(configure(GPU), tmp_path / "run")
    with pytest.raises(lt.LongtailError, match="add --device cuda, or remove the tier"):
        train(configure(TIER), tmp_path / "run")
    with pytest.raises(lt.LongtailError, match="'gpu' is not a device"):
        configure("train.device=gpu")
    assert not (tmp_path / "run").exists()


@pytest.mark.cuda
def test_a_run_from_the_gpu_evaluates_where_there_is_none(tmp_path, logs):
    run, valid = tmp_path / "run", logs / "valid.csv"
    options = ["--label", "click", "--valid", valid, "--epochs", 1, "--set", TIER]
    trained = _longtail("train", logs / "train.csv", *options, "--device", "cuda", "--out", run)
    assert trained.returncode == 0, trained.stderr
    scored = _longtail("evaluate", run, valid, "--json", CUDA_VISIBLE_DEVICES="")
    auc = json.loads(scored.stdout)["metrics"]["click"]["auc"]
    assert auc == pytest.approx(_auc(RunFolder(run).read_result()), abs=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("setting", ["seed=0", "train.precision=bfloat16", "train.micro_batches=3"])
def test_it_learns_as_well_as_on_the_cpu(tmp_path, configure, setting):
    on_cpu = train(configure("model.dropout=0"), tmp_path / "cpu")
    on_gpu = train(configure("model.dropout=0", GPU, setting), tmp_path / "gpu")
    assert _auc(on_gpu) == pytest.approx(_auc(on_cpu), abs=0.005)


@pytest.mark.cuda
@pytest.mark.parametrize("model", ["deepfm", "dlrm"])
def test_neither_a_tier_nor_resuming_changes_a_bit(tmp_path, configure, interrupt, outcome, model):
    settings = (
        GPU,
        f"model.name={model}",
        "train.precision=bfloat16",
        "optimizer.max_grad_norm=0.5",
    )
    train(configure(*settings), tmp_path / "whole")
    interrupt(configure(*settings, TIER), tmp_path / "parts", 11)
    train(configure(*settings, TIER), tmp_path / "parts")
    assert outcome(tmp_path / "parts")[:2] == outcome(tmp_path / "whole")[:2]


@pytest.mark.cuda
def test_a_compiled_run_replays_and_resumes_to_the_same_bits(
    tmp_path, configure, interrupt, outcome, monkeypatch
):
    replays, replay = [], Recording.__call__
    monkeypatch.setattr(Recording, "__call__", lambda *given: replays.append(1) or replay(*given))
    config = configure(
        GPU, TIER, "train.compile=true", "train.precision=bfloat16", "model.dropout=0.1"
    )
    assert _auc(train(config, tmp_path / "whole")) > 0.6
    assert len(replays) > 20
    interrupt(config, tmp_path / "parts", 20)
    train(config, tmp_path / "parts")
    assert outcome(tmp_path / "parts")[:2] == outcome(tmp_path / "whole")[:2]


@pytest.mark.cuda
def test_what_it_publishes_scores_as_the_run_does(tmp_path, configure, logs):
    bundle, run = tmp_path / "bundle", tmp_path / "run"
    train(configure(GPU, TIER, "model.hidden=[16]", f"publish={{bundle='{bundle}',every=0}}"), run)
    expected = pa.Table.from_batches(TrainedRun(run).predict([logs / "valid.csv"]))["click"]
    scores = lt.Predictor(bundle).predict(pd.read_csv(logs / "valid.csv"))["click"]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids="-".join)
def test_a_run_may_go_on_or_be_taken_over_on_another_device(
    tmp_path, configure, interrupt, devices
):
    first, second = (f"train.device={name}" for name in devices)
    interrupt(configure(first), tmp_path / "run", 11)
    with pytest.warns(lt.errors.LongtailWarning, match="device was"):
        resumed = train(configure(second), tmp_path / "run")
    warm = train(configure(first, f"warm_start={tmp_path / 'run'}"), tmp_path / "warm")
    assert min(_auc(resumed), _auc(warm)) > 0.6
    assert TrainedRun(tmp_path / "warm").model.net._device.type == "cpu"


@pytest.mark.cuda
@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_every_model_has_the_cpus_loss_and_gradient(settings):
    results = []
    for where in ("cuda", "cpu"):
        model = recommender(settings)
        randomised(model.net)
        optimizer = lt.optim.SGD(lt.tables(model.to(where)))
        (loss := loss_of(model, batch_for(model))).backward()
        results.append([loss.item(), lt.clip_grad_norm_(model, 1).item()])
        optimizer.step()
    assert results[0] == pytest.approx(results[1], rel=1e-3)


@pytest.mark.cuda
def test_a_gpu_that_is_not_there_is_refused(tmp_path, configure):
    with pytest.raises(lt.LongtailError, match="cuda:300 names no GPU"):
        train(configure("train.device=cuda:300"), tmp_path / "run")
