"""Ids' statistics, fading between epochs, and averaged weights."""

import collections
import contextlib
import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
import torch
from plain.cluster import Threads

import longtail as lt
from longtail.config.layers import build_config
from longtail.data.batch import Batch
from longtail.distributed.servers import cluster
from longtail.errors import InvalidValueError
from longtail.evaluation.model import logits_of
from longtail.evaluation.runs import TrainedRun
from longtail.models.recommender import Recommender
from longtail.run.folder import RunFolder
from longtail.training.inputs.dataset import Dataset
from longtail.training.loops.calibration import temper
from longtail.training.publishing.publisher import Publisher
from longtail.training.step.local import LocalBackend
from longtail.training.trainer import train

SMALL = {"model.hidden": [8], "tables.dim": 4, "train.tensorboard": False, "train.batch_size": 200}
THREE_EPOCHS = {"train.epochs": 3, "train.patience": 9}


def log(seed, rows=2000, users=(0, 150)):
    rng = np.random.default_rng(seed)
    user, item = rng.integers(*users, size=rows), rng.integers(120, size=rows)
    frame = pd.DataFrame({"user_id": user, "item_id": item, "price": rng.random(rows)})
    return frame.assign(
        click=(rng.random(rows) < 0.1 + user % 2 * 0.5).astype(int),
        stars=user % 5 + rng.random(rows),
        weight=rng.integers(1, 4, size=rows),
    )


def fit(frame, out, settings=None, **options):
    options = {"label": "click", "only": ["user_id", "item_id", "price"]} | options
    return lt.train(frame, valid=log(99), out=out, settings=SMALL | (settings or {}), **options)


def totals(run):
    """By user, the rows and the clicks that the run has counted."""
    rows = TrainedRun(run).model.statistics.tables["user_id"][0].to_arrow()
    halves = np.array(rows["vector"].to_pylist()).reshape(-1, 2, 2)
    return pd.DataFrame(halves.sum(1), rows["key"].to_numpy(), ["count", "sum"])


def assert_counts(run, *frames):
    expected = pd.concat(frames).groupby("user_id").click.agg(["count", "sum"])
    found = totals(run).reindex(expected.index)
    np.testing.assert_allclose(found, expected, rtol=0.01)  # They decay a little.


def test_a_row_reads_only_the_earlier_rows_of_its_epoch(tmp_path, monkeypatch):
    look_up, steps = Recommender.look_up, []

    def noting(model, batch, **options):
        inputs = look_up(model, batch, **options)
        if options.get("count"):
            steps.append((model, batch, inputs.numbers[:, 1:4].numpy().copy()))
        return inputs

    monkeypatch.setattr(Recommender, "look_up", noting)
    harsh = {"optimizer.max_grad_norm": 0.01, "optimizer.schedule.kind": "cosine"}
    fit(log(0), tmp_path, THREE_EPOCHS | harsh, label=["click", "stars"], weight="weight")
    assert len(steps) == 30
    for number, (model, batch, found) in enumerate(steps):
        if number % 10 == 0:
            sums = collections.defaultdict(lambda: np.zeros(3))
        (click, stars), users = model.schema.tasks, batch.bag(0)[0]
        seen, ones, score = np.array([sums[user] for user in users]).T
        rate = (ones + 4 * click.rate) / (seen + 4)
        odds = rate / (1 - rate) / (click.rate / (1 - click.rate))
        expected = np.column_stack([seen / (seen + 4), np.log(odds), 2 * score / (seen + 4)]) / 4
        np.testing.assert_allclose(found, expected, atol=1e-3)
        for user, (a, b), weight in zip(users, batch.labels, batch.sample_weights, strict=True):
            sums[user] += weight * np.array([1, a, (b - stars.mean) / stars.std])


def test_going_back_within_an_epoch_forgets_the_rows_still_to_come(tmp_path, monkeypatch):
    step, counted = LocalBackend.step, []

    def noting(backend, batch, **options):
        rows = backend.model.statistics.own[0].to_arrow()["vector"].to_pylist()
        counted.append(sum(row[2] for row in rows))
        return step(backend, batch, **options)

    monkeypatch.setattr(LocalBackend, "step", noting)
    often = {"train.validate_every": 1, "train.patience": 2, "train.lr_cuts": 9, "train.epochs": 4}
    fit(log(0), tmp_path, often | {"optimizer.tables.lr": 0.5})
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert any(
        one.get("verdict") == "cut" and one["step"] % 10 for one in lines if one["step"] > 10
    )
    assert all(rows <= 200 * (number % 10) for number, rows in enumerate(counted))


def test_a_run_that_stops_on_a_slight_gain_keeps_it_even_after_a_crash(tmp_path, monkeypatch):
    settings = {"train.min_gain": 1, "train.patience": 1, "train.lr_cuts": 0}
    with monkeypatch.context() as patch:
        patch.setattr("longtail.training.loops.validating.temper", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fit(log(0), tmp_path, settings)
    fit(log(0), tmp_path, settings)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert max(line["step"] for line in lines) == 20
    assert RunFolder(tmp_path).read_result().step == 20


def test_a_warm_start_adds_its_rows_once(tmp_path):
    days = [log(0), log(1, users=(75, 225)), log(2)]
    run = None
    for number, day in enumerate(days):
        run = fit(day, tmp_path / str(number), THREE_EPOCHS, warm_start=run)
        assert_counts(run, *days[: number + 1])


def test_a_warm_start_on_rows_that_it_has_learned_counts_them_anew(tmp_path):
    gone, window = log(2, users=(500, 650)), pd.concat([log(0), log(1)])
    source = fit(pd.concat([gone, log(0)]), tmp_path / "a")
    assert_counts(fit(window, tmp_path / "b", warm_start=source), gone, window)


def once(frame, out, **options):
    return fit(frame, out, epochs=1, **options)


def follow(folder, out, **options):
    live = {"online.follow": True, "online.stop_when_idle": 0, "train.checkpoint_every": 4}
    only = ["user_id", "item_id", "price"]
    return lt.train(folder, label="click", only=only, out=out, settings=SMALL | live, **options)


@pytest.mark.parametrize(("first", "second"), [(once, follow), (follow, once), (follow, follow)])
@pytest.mark.parametrize("again", [False, True])
def test_a_warm_start_to_or_from_a_stream_counts_each_row_once(tmp_path, first, second, again):
    for name, days in {"a": [0], "b": [0, 1] if again else [1]}.items():
        (tmp_path / name).mkdir()
        for day in days:
            timed = log(day).assign(
                time=pd.date_range(f"2024-03-0{day + 1}", periods=2000, freq="s")
            )
            timed.to_csv(tmp_path / name / f"{day}.csv", index=False)
    source = first(tmp_path / "a", tmp_path / "source", **{"time": "time"} if first is once else {})
    assert_counts(second(tmp_path / "b", tmp_path / "run", warm_start=source), log(0), log(1))


def test_rows_are_known_past_a_run_that_reads_them_otherwise(tmp_path, capsys):
    timed = log(0).assign(time=pd.date_range("2024-03-01", periods=2000, freq="s"))
    source = once(timed, tmp_path / "a", time="time")
    (folder := tmp_path / "log").mkdir()
    timed.assign(**log(1)).to_csv(folder / "1.csv", index=False)
    source = follow(folder, tmp_path / "b", warm_start=source)
    assert "counted anew" not in capsys.readouterr().err
    assert_counts(once(timed, tmp_path / "c", warm_start=source), log(0))
    assert "counted anew" in capsys.readouterr().err


def test_a_resumed_stream_remembers_all_the_rows_that_it_has_learned(tmp_path):
    (folder := tmp_path / "log").mkdir()
    for day in (0, 1):
        log(day).to_csv(folder / f"{day}.csv", index=False)
        source = follow(folder, tmp_path / "source")
    assert_counts(once(folder / "0.csv", tmp_path / "run", warm_start=source), log(0))


def test_a_warm_start_with_a_new_feature_counts_the_same_rows_once(tmp_path):
    source = once(log(0), tmp_path / "a", only=["user_id", "item_id"])
    assert_counts(once(log(0), tmp_path / "b", warm_start=source), log(0))


def test_all_the_history_is_counted_once_after_a_short_day(tmp_path):
    day, source = log(1, rows=150), once(log(0), tmp_path / "a", only=["user_id", "item_id"])
    source = once(day, tmp_path / "b", warm_start=source)
    assert_counts(once(pd.concat([log(0), day]), tmp_path / "c", warm_start=source), log(0), day)


@pytest.mark.parametrize(("update", "staleness"), [("gradient", 9), ("delta", 0)])
def test_workers_count_each_row_once(tmp_path, monkeypatch, update, staleness):
    log(0).to_parquet(path := tmp_path / "log.parquet")
    spread = {"ray.address": "local", "ray.workers": 3, "ray.servers": 2, "ray.update": update}
    with Threads() as actors:
        monkeypatch.setattr(cluster, "connected", lambda *_: contextlib.nullcontext(actors))
        run = fit(path, tmp_path / "run", THREE_EPOCHS | spread | {"ray.staleness": staleness})
    assert RunFolder(run).read_result().samples == 6000
    assert_counts(run, log(0))


def test_an_id_that_negatives_were_drawn_for_has_none(tmp_path):
    paired = pd.concat([log(0).assign(click=1), log(1).assign(user_id=log(0).user_id, click=0)])
    chosen = [
        TrainedRun(fit(frame, tmp_path / str(n), epochs=1)).config.tables.statistics
        for n, frame in enumerate([log(0), paired])
    ]
    assert chosen == [("user_id", "item_id"), ("item_id",)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tables.statistics": ["usr_id"]}, "not a feature; did you mean 'user_id'"),
        ({"tables.statistics": ["price"]}, "not an id"),
        ({"tables.statistics": ["user_id"], "tables.evict.small_norm.threshold": 1}, "bound"),
    ],
)
def test_statistics_that_cannot_work_are_refused(tmp_path, settings, message):
    with pytest.raises(InvalidValueError, match=message):
        fit(log(0), tmp_path, settings)


def test_publishing_changes_nothing_and_waits_for_an_epochs_end(tmp_path, monkeypatch):
    publish, steps = Publisher.publish, []
    monkeypatch.setattr(Publisher, "publish", lambda p, o: steps.append(o.step) or publish(p, o))
    live = {"publish.bundle": str(tmp_path / "bundle"), "publish.every": 0, "publish.anyway": True}
    runs = [fit(log(0), tmp_path / str(len(one)), THREE_EPOCHS | one) for one in ({}, live)]
    assert {step for step in steps if step > 10} <= {20, 30}
    assert 20 in steps
    rows = log(5)[["user_id", "item_id", "price"]]
    alone, published = (run.predict(rows)["click"].to_numpy() for run in runs)
    np.testing.assert_array_equal(alone, published)
    served = lt.Predictor(tmp_path / "bundle").predict(rows.to_dict("list"))["click"]
    np.testing.assert_allclose(served, alone, atol=1e-5)


@pytest.mark.parametrize("rule", ["adagrad", "rowwise_adagrad", "adagrad_decay"])
def test_only_the_last_epochs_rows_fade_and_the_rare_ones_most(configure, rule):
    dataset = Dataset(configure("train.epochs=2", f"optimizer.tables.name={rule}"))
    backend = LocalBackend(dataset.config)
    for batch in dataset.epoch(1):
        backend.step(batch)
    table = backend.model.tables_of("user_id")[0]
    before = table.to_arrow().to_pandas()
    backend.prepare_repeat(10, 1)
    after = table.to_arrow().to_pandas()
    assert after.drop(columns="vector").equals(before.drop(columns="vector"))
    kept = after.vector.map(np.linalg.norm) / before.vector.map(np.linalg.norm)
    is_old = before.last_step <= table.stats().clock - 10
    assert is_old.sum() > 100
    assert (kept[is_old] == 1).all()
    assert kept[~is_old & (before["count"] == 1)].max() < kept[before["count"].idxmax()] < 1


@pytest.mark.parametrize(
    ("rows", "label", "patience"),
    [(500, "click", 4), (8000, "click", 1), (8000, "rare", 4), (2500, "stars", 1)],
)
def test_little_evidence_makes_a_run_patient(rows, label, patience):
    frames = (one.assign(rare=one.click * (one.price < 0.1)) for one in (log(0), log(1, rows)))
    settings = {"data": {"labels": [label], "train": "log"}, "train": {"batch_size": 8}}
    data = Dataset(build_config(settings), **dict(zip(["train", "valid"], frames, strict=True)))
    assert data.config.train.patience == patience


def test_an_id_fades_alike_in_a_short_log_and_a_long_one(configure):
    dataset, found = Dataset(configure("train.epochs=2")), []
    for steps in (200, 3000):
        torch.manual_seed(0)
        backend = LocalBackend(dataset.config)
        for batch in list(dataset.epoch(1))[:3]:
            backend.step(batch)
        backend.prepare_repeat(steps, 1)
        found.append(backend.model.tables_of("user_id")[0].to_arrow())
    assert found[0].equals(found[1])


def test_a_validated_network_is_the_average_of_its_last_steps(configure):
    dataset = Dataset(configure())
    backend, mean = LocalBackend(dataset.config), None
    weight = backend.model.net.deep[0].weight
    for number, batch in enumerate(dataset.epoch(1), 1):
        backend.step(batch)
        now = weight.detach().clone()
        mean = now if mean is None else mean + (now - mean) * 9 / (number + 9)
    backend.settle()
    torch.testing.assert_close(weight.detach(), mean)
    assert not torch.allclose(now, mean)


def test_a_run_that_relearns_resumes_bit_for_bit(configure, interrupt, outcome, tmp_path):
    config = configure("train.epochs=3", "train.batch_size=1000", "model.hidden=[8]")
    train(config, tmp_path / "whole")
    for steps in (3, 5, 1, 7):  # Within an epoch, at its end, and at the next one's start.
        interrupt(config, tmp_path / "broken", steps)
    train(config, tmp_path / "broken")
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(("truth", "factor"), [(0.7, 0.7), (1, 1), (1.5, 1), (0.1, 0.5)])
def test_scores_that_are_too_sure_are_tempered(configure, truth, factor):
    dataset = Dataset(configure())
    backend, rng = LocalBackend(dataset.config), np.random.default_rng(0)
    for batch in dataset.epoch(1):
        backend.step(batch)
    rows = Batch.concatenate([*dataset.validation()] * 20)
    before = logits_of(backend.model, rows)
    labels = rng.random(before.shape) < 1 / (1 + np.exp(0.3 - truth * before))
    temper(backend.model, [dataclasses.replace(rows, labels=labels.astype(np.float32))])
    np.testing.assert_allclose(logits_of(backend.model, rows), factor * before, rtol=0.06)
