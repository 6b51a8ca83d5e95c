"""Regression, sample weights, retrieval and bfloat16, from a config to the metrics."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score, root_mean_squared_error

import longtail as lt
from longtail import cpus
from longtail.config.layers import build_config
from longtail.config.resolve import resolved
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.evaluation.runs import TrainedRun
from longtail.training import trainer
from longtail.training.inputs.dataset import Dataset
from longtail.training.step.local import LocalBackend

SMALL = {"model.hidden": [32], "model.dropout": 0, "tables.dim": 8, "train.tensorboard": False}


@pytest.fixture(scope="module")
def shop():
    rng = np.random.default_rng(0)
    user, item = rng.integers(30, size=(2, 6000))
    amount = 50_000 + 1000 * (user % 5) - 700 * (item % 3) + rng.normal(0, 100, 6000)
    click = rng.random(6000) < np.where(item % 2, 0.3, 0.05)
    return pd.DataFrame({"user_id": user, "item_id": item, "amount": amount, "click": click})


def test_a_number_and_a_click_are_learned_together_in_their_own_units(shop, tmp_path):
    run = lt.train(shop[:5000], label=["amount", "click"], out=tmp_path, epochs=6, settings=SMALL)
    test, metrics = shop[5000:], run.evaluate(shop[5000:])["metrics"]
    scores = run.predict(test).to_pandas()
    assert metrics["amount"].keys() == {"rmse", "mae", "r2", "calibration"}
    assert metrics["amount"]["rmse"] == pytest.approx(
        root_mean_squared_error(test.amount, scores.amount), rel=1e-4
    )
    assert metrics["amount"]["rmse"] < test.amount.std() / 4
    assert metrics["click"]["auc"] == pytest.approx(roc_auc_score(test.click, scores.click))
    assert metrics["click"]["auc"] > 0.65


def test_a_warm_start_keeps_the_units_of_a_regression_label(shop, tmp_path):
    options = {"label": "amount", "ignore": "click", "epochs": 1, "settings": SMALL}
    first = lt.train(shop, out=tmp_path / "first", **options)
    options["settings"] = {"optimizer.schedule": {"kind": "inverse_sqrt", "warmup": 10**9}}
    second = lt.train(
        shop.query("user_id < 2"), out=tmp_path / "second", warm_start=first, **options
    )
    before, after = (run.predict(shop)["amount"].to_numpy().mean() for run in (first, second))
    assert (
        abs(after - before)
        < shop.amount.std() / 2
        < shop.amount.mean() - shop.query("user_id < 2").amount.mean()
    )


def test_weights_undo_the_sampling_of_negatives(shop, tmp_path):
    shop = shop.drop(columns="amount")
    sampled = shop[shop.click | (shop.index % 4 == 0)].assign(w=lambda f: np.where(f.click, 1, 4))
    options = {"label": "click", "model": "lr", "settings": {"optimizer.wide.lr": 0.3}}
    plain = lt.train(sampled, out=tmp_path / "plain", ignore="w", **options)
    weighted = lt.train(sampled, out=tmp_path / "weighted", weight="w", **options)
    assert plain.evaluate(shop)["metrics"]["click"]["calibration"] > 1.8
    for data in (shop, sampled):  # The metrics take the weights where the data has them.
        assert weighted.evaluate(data)["metrics"]["click"]["calibration"] == pytest.approx(
            1, abs=0.25
        )


@pytest.mark.parametrize(("model", "flipped"), [("lr", False), ("deepfm", True)])
def test_a_short_run_on_a_rare_class_is_calibrated(shop, tmp_path, model, flipped):
    rare = shop.click & (shop.index % 8 == 0)
    log = shop[["user_id", "item_id"]].assign(click=rare ^ flipped)
    run = lt.train(log, label="click", out=tmp_path, model=model, epochs=1)
    scores = run.predict(log)["click"].to_numpy()
    assert (1 - scores if flipped else scores).mean() == pytest.approx(rare.mean(), rel=0.5)


def test_a_rate_is_weighted_and_may_be_set(shop):
    def rates(**data):
        config = build_config({"data": {"labels": ["click", "amount"], **data}})
        log = shop.assign(w=np.where(shop.click, 1, 9), amount=shop.amount / 1e6)
        return Dataset(config, train=log).config.data.rates

    clicks = shop.click.sum()
    assert rates(ignore="w") == {"click": pytest.approx(clicks / 6000, abs=1e-6)}
    assert rates(weight="w") == {"click": pytest.approx(clicks / (54_000 - 8 * clicks), abs=1e-6)}
    assert rates(weight="w", rates={"click": 0.5}) == {"click": 0.5}


def test_two_towers_learn_from_positives_alone_and_recall_chooses_the_model(tmp_path):
    user = np.random.default_rng(0).integers(200, size=4000)
    log = pd.DataFrame({"user_id": user, "item_id": (user * 7) % 200, "click": 1})
    settings = SMALL | {"model.negatives": "in_batch", "model.gamma": 20}
    run = lt.train(log, label="click", model="dssm", out=tmp_path, epochs=4, settings=settings)
    assert run.metrics["click"]["auc"] is None
    assert run.metrics["click"]["recall@10"] > 0.9
    assert run.evaluate(log)["metrics"]["click"]["candidates"] == 200
    with pytest.raises(InvalidValueError, match="only a bundle gives 'item_vector'"):
        TrainedRun(run).predict([log], outputs=["item_vector"])


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("fused", [True, False])
def test_bfloat16_computes_over_float32_weights(configure, parts, fused):
    def step(setting):
        config = configure(setting, "model.hidden=[16, 8]", f"train.micro_batches={parts}")
        dataset = Dataset(config)
        torch.manual_seed(0)
        backend = LocalBackend(dataset.config)
        backend._may_fuse = fused
        loss = backend.step(next(iter(dataset.epoch(1))))
        assert {parameter.dtype for parameter in backend.model.parameters()} == {torch.float32}
        return loss

    half, full = map(step, ["train.precision=bfloat16", "seed=0"])
    assert 1e-6 < abs(half / full - 1) < 0.01


@pytest.mark.parametrize(
    ("flags", "rows", "setting", "chosen"),
    [
        ("amx_bf16", 10**6, "seed=0", "bfloat16"),
        ("amx_bf16", 10**5, "seed=0", "float32"),
        ("avx512_bf16", 10**6, "seed=0", "bfloat16"),
        ("avx512f", 10**6, "seed=0", "float32"),
        ("amx_bf16", 10**6, "train.precision=float32", "float32"),
        ("amx_bf16", 10**6, "train.compile=true", "float32"),
    ],
)
def test_bfloat16_is_chosen_for_a_large_job_where_the_cpu_has_it(
    configure, tmp_path, monkeypatch, flags, rows, setting, chosen
):
    monkeypatch.setattr(cpus, "CPU_INFO", cpu := tmp_path / "cpuinfo")
    cpu.write_text(f"flags : fpu avx2 {flags}\n")
    asked = configure(setting)
    known = Dataset(asked).config
    config = resolved(
        asked.model_copy(update={"features": known.features, "data": known.data}), rows
    )
    assert config.train.precision == chosen


def test_bfloat16_warns_only_where_the_cpu_lacks_it(shop, tmp_path, monkeypatch):
    options = {"label": "click", "epochs": 1, "settings": SMALL | {"train.precision": "bfloat16"}}
    monkeypatch.setattr(cpus, "CPU_INFO", cpu := tmp_path / "cpuinfo")
    cpu.write_text("flags : fpu avx2 avx512f avx512_bf16\n")
    lt.train(shop[:500], out=tmp_path / "with", **options)
    cpu.write_text("flags : fpu avx2 avx512f\n")
    with pytest.warns(LongtailWarning, match="no bfloat16 instructions .* slower than float32"):
        lt.train(shop[:500], out=tmp_path / "without", **options)


@pytest.mark.parametrize(("model", "left"), [("lr", 1), ("deepfm", 2)])
def test_a_linear_model_leaves_a_core_to_the_reader(configure, model, left, tmp_path, monkeypatch):
    seen, step, before = set(), LocalBackend.step, torch.get_num_threads()

    def watched(*arguments, **options):
        seen.add(torch.get_num_threads())
        return step(*arguments, **options)

    monkeypatch.setattr(LocalBackend, "step", watched)
    monkeypatch.setattr(trainer, "cores", lambda: 2)
    torch.set_num_threads(2)
    try:
        trainer.train(configure(f"model.name={model}"), tmp_path)
        assert (seen, torch.get_num_threads()) == ({left}, 2)
    finally:
        torch.set_num_threads(before)
