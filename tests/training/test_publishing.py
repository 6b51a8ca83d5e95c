"""`train --publish`: when the trainer publishes, and what."""

import itertools
import json
import signal
import subprocess

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from serving.handmade import COMMAND, Client, serving, until
from training import forking

import longtail as lt
from longtail.errors import LongtailWarning, StateError, StorageError
from longtail.evaluation.runs import TrainedRun
from longtail.training.publishing import publisher
from longtail.training.step.local import LocalBackend
from longtail.training.trainer import train


def test_a_run_with_epochs_ends_by_publishing_its_best_model(configure, logs, tmp_path):
    bundle, run = tmp_path / "bundle", tmp_path / "run"
    settings = ["train.epochs=3", "model.hidden=[16]", f"publish={{bundle='{bundle}',every=0.2}}"]
    settings += ["optimizer.fade=0"]  # So that the last model is not the best.
    result = train(configure(*settings), run)
    assert result.step * 256 < result.samples - 256
    expected = pa.Table.from_batches(TrainedRun(run).predict([logs / "valid.csv"]))["click"]
    scores = lt.Predictor(bundle).predict(pd.read_csv(logs / "valid.csv"))["click"]
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    command = [*COMMAND, "evaluate", bundle, logs / "valid.csv", "--json"]  # With no torch.
    metrics = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["metrics"]
    assert metrics["click"] == pytest.approx(result.valid.metrics["click"].figures(), abs=1e-4)


def test_one_new_row_reaches_a_running_server(logs, tmp_path):
    (folder := tmp_path / "log").mkdir()
    columns, bundle, out = ["click", "user_id", "device"], tmp_path / "bundle", tmp_path / "out"
    pd.read_csv(logs / "train.csv", nrows=2048)[columns].to_csv(folder / "log.csv", index=False)
    flags = ["--label", "click", "--follow", "--publish", bundle, "--publish-every", 0.2]
    trainer = forking.start(["train", folder, *flags, "--out", tmp_path / "run"], out)
    until(lambda: list(bundle.glob("v*/manifest.json")) or not trainer.is_alive(), 120)
    assert trainer.is_alive(), out.read_text()
    with serving(bundle) as server:
        client = Client(server.url)

        def is_known(user):
            rows = [{"user_id": each, "device": "tv"} for each in (user, "nobody")]
            own, strangers = client.send("/predict", {"rows": rows})[1]["outputs"]["click"]
            return abs(own - strangers) > 1e-6

        assert not is_known("newcomer")
        with open(folder / "log.csv", "a") as file:
            file.write("1,newcomer,tv\n")
        until(lambda: is_known("newcomer"))
    trainer.terminate()
    trainer.join(60)
    assert trainer.exitcode == 128 + signal.SIGTERM


@pytest.fixture
def published(monkeypatch):
    """The steps taken before each attempt, of which those in `failing` fail."""

    class Publisher:
        steps, attempts, failing = 0, [], ()

        def __init__(self, *_, **__):
            pass

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        last, waits = None, False

        def may_publish(self):
            return True

        probe = None

        def publish(self, origin):
            self.attempts.append(self.steps)
            if self.steps in self.failing:
                raise (StateError if self.steps == 2 else StorageError)("no room, or locked")

    step, counter = LocalBackend.step, itertools.count(1)

    def count_and_step(backend, batch, **options):
        Publisher.steps = next(counter)
        return step(backend, batch, **options)

    monkeypatch.setattr(publisher, "Publisher", Publisher)
    monkeypatch.setattr(LocalBackend, "step", count_and_step)
    return Publisher


def test_a_failure_is_a_warning_until_the_last_version(configure, published, tmp_path):
    published.failing = (*range(1, 20), 32)
    config = configure("publish={bundle='b',every=0}", "model.hidden=[4]")
    with pytest.warns(LongtailWarning, match="goes on") as caught, pytest.raises(StorageError):
        train(config, tmp_path)
    assert len(caught) <= 2 < len(published.attempts)
    assert not (tmp_path / "result.json").exists()
    published.failing, attempts = (), len(published.attempts)
    train(config, tmp_path)
    assert len(published.attempts) > attempts


def test_it_publishes_when_stopped_and_a_finished_run_never_again(
    configure, interrupt, published, tmp_path
):
    sweeping = "train.epochs=2", "model.hidden=[4]", "optimizer.auto_shrink=true"
    interrupt(configure(*sweeping), tmp_path, 3)
    config = configure(*sweeping, "publish={bundle='b',every='1h'}")
    with pytest.warns(LongtailWarning, match="each published version holds whole tables"):
        interrupt(config, tmp_path, 4)
    assert published.attempts == [7]
    with pytest.warns(LongtailWarning, match="row sweep"):
        train(config, tmp_path)
    train(config, tmp_path)
    assert published.attempts == [7, published.steps]
