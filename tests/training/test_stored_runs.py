"""Runs as each format version stored them must mean the same for ever. Never rewrite the archives.

Each has `log.csv`, a `finished` run on it, that run's `bundle`, and the `scores.json` of the log's
first rows. Version 1 also has the same run, `unfinished`.
"""

import json
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch

import longtail as lt
from longtail.bundle.directory import Bundle
from longtail.evaluation.runs import TrainedRun
from longtail.run.folder import RunFolder

LOG = "memory://frozen/log.csv"
SETTINGS = {"tables.dim": 2, "model.hidden": [4], "train.tensorboard": False}

pytestmark = pytest.mark.filterwarnings("ignore:the result may differ")


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def run(version):
        shutil.unpack_archive(Path(__file__).with_name(f"format{version}.zip"), tmp_path)
        fsspec.filesystem("memory").pipe(LOG, Path("log.csv").read_bytes())
        return json.loads(Path("scores.json").read_text())

    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    return run


def scores(run):
    return next(iter(TrainedRun(run).predict([LOG])))["click"].to_numpy()[:40]


@pytest.mark.parametrize("version", [1, 2])
def test_a_finished_run_and_its_bundle_score_as_they_did(unpack, version):
    pinned = unpack(version)
    run = lt.train(LOG, label="click", out="finished", epochs=3, batch_size=64, settings=SETTINGS)
    np.testing.assert_allclose(scores(run), pinned, atol=1e-5)
    run.export("again")
    header, *lines = Path("log.csv").read_text().splitlines()
    rows = [dict(zip(header.split(","), line.split(","), strict=True)) for line in lines[:40]]
    for bundle in ("bundle", "again"):
        np.testing.assert_allclose(lt.Predictor(bundle).predict(rows)["click"], pinned, atol=1e-5)


@pytest.mark.parametrize("by_its_config", [False, True])
def test_an_unfinished_run_ends_as_it_would_have(unpack, by_its_config):
    pinned = unpack(1)
    # The run keeps its batch of 64, which is not what would be fitted.
    flags = {"data": LOG, "label": "click", "epochs": 3, "settings": SETTINGS}
    lt.train(out="unfinished", **{"config": "unfinished/config.toml"} if by_its_config else flags)
    np.testing.assert_allclose(scores("unfinished"), pinned, atol=1e-3)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_config_repeats_its_run(unpack, version):
    pinned = unpack(version)
    run = lt.train(config="finished/config.toml", out="again")
    np.testing.assert_allclose(scores(run), pinned, atol=1e-3)


def test_a_warm_start_from_a_stored_run_knows_what_that_has_learned(unpack):
    unpack(1)
    lt.train(LOG, label="click", out="next", warm_start="finished", epochs=1)
    assert "has learned already" in json.loads(Path("next/result.json").read_text())["validated_on"]


def test_backslashes_are_read_as_the_model_learned_them(unpack):
    unpack(1)
    lt.train(LOG, label="click", out="new", epochs=1).export("new bundle")
    lt.train(LOG, label="click", out="next", warm_start="finished", epochs=1)
    for run, expected in {"finished": False, "next": False, "new": True}.items():
        assert RunFolder(run).read_config().data.backslashes == expected
    for path, expected in {"bundle": False, "new bundle": True}.items():
        bundle = Bundle(path)
        assert bundle.layout(bundle.manifest(1)).reading.backslashes == expected
