"""Whole jobs with `--device cuda`, each beside the same job on the CPU."""

# ruff: noqa: F811

import numpy as np
import pandas as pd
import pytest
from plain.films import ROLES, SMALL, films, split, viewings
from plain.runs import signal_in_step
from plain.shop import timed, visits
from training.conftest import shop  # noqa: F401

import longtail as lt
from longtail.signals import Interrupted

pytestmark = pytest.mark.cuda
TIER = {"storage.tiers": [{"kind": "device", "limit": "40KiB"}]}


def _events(shop, **flags):
    train, valid, test = map(shop.save, split(viewings()))
    return ROLES | {"data": train, "valid": valid, "join": shop.save(films())} | flags, test


@pytest.mark.parametrize("model", ["sasrec", "dssm"])
def test_a_next_item_model_learns_and_its_bundle_recommends(shop, tmp_path, model):
    settings = {"tables.dim": 16, "model.dropout": 0, "train.tensorboard": False}
    flags, test = _events(shop, model=model, epochs=8)
    on_cpu = lt.train(out=tmp_path / "cpu", settings=settings, **flags)
    flags |= {"device": "cuda", "publish": tmp_path / "bundle"}
    on_gpu = lt.train(out=tmp_path / "gpu", settings=settings | TIER, **flags)
    found = [run.evaluate(test)["metrics"]["film"]["ndcg@10"] for run in (on_cpu, on_gpu)]
    assert found[1] == pytest.approx(found[0], abs=0.01)
    assert lt.Predictor(tmp_path / "bundle").recommend("v1").items == on_gpu.recommend("v1").items


def test_a_stopped_next_item_run_ends_as_one_that_never_stopped(shop, tmp_path):
    flags, _ = _events(shop, epochs=3, device="cuda", settings=SMALL | TIER)
    whole = lt.train(out=tmp_path / "whole", **flags)
    with signal_in_step(4), pytest.raises(Interrupted):
        lt.train(out=tmp_path / "run", **flags)
    assert lt.train(out=tmp_path / "run", **flags).recommend("v1") == whole.recommend("v1")


@pytest.mark.parametrize("model", ["deepfm", "din", "dien", "bst"])
def test_joins_and_histories_learn_over_several_epochs_and_resume_to_the_same_bits(
    shop, tmp_path, model
):
    items = pd.DataFrame({"item_id": range(80), "shelf": [f"s{n % 7}" for n in range(80)]})
    log, later = shop.save(timed(visits(8000))), shop.save(timed(visits(3000, 1), 10))
    flags = {"user": "user_id", "item": "item_id", "join": shop.save(items), "epochs": 3}
    flags |= {"model": model, "batch_size": 256}
    on_cpu, on_gpu = shop.train(log, **flags), shop.train(log, device="cuda", **flags)
    assert shop.test(on_gpu, later) == pytest.approx(shop.test(on_cpu, later), abs=0.01)
    flags |= {"device": "cuda", "out": tmp_path / "parts"}
    with signal_in_step(40), pytest.raises(Interrupted):
        shop.train(log, TIER, **flags)
    resumed = shop.train(log, TIER, **flags)
    np.testing.assert_array_equal(shop.scores(resumed, later), shop.scores(on_gpu, later))


def test_an_online_run_publishes_what_it_has_learned(shop, tmp_path):
    inbox, later = shop.save(visits(8000), "inbox/0.csv").parent, visits(3000, 1)
    settings, flags = {"online.stop_when_idle": 0}, {"follow": True, "batch_size": 128}
    on_cpu = shop.train(inbox, settings, **flags)
    on_gpu = shop.train(inbox, settings | TIER, device="cuda", publish=tmp_path / "b", **flags)
    assert shop.test(on_gpu, later) == pytest.approx(shop.test(on_cpu, later), abs=0.01)
    served = lt.Predictor(tmp_path / "b").predict(later)["click"]
    np.testing.assert_allclose(served, shop.scores(on_gpu, later), atol=1e-5)
