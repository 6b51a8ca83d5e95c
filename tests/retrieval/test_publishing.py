"""The gate of a next-item model, its online figures, and both under torchrun."""

import json
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from plain.films import ROLES, SMALL, film, viewings
from plain.ranks import on_ranks
from plain.runs import signal_in_step

import longtail as lt
from longtail.bundle.directory import Bundle
from longtail.errors import LongtailWarning
from longtail.evaluation.bundles import BundleScorer
from longtail.signals import Interrupted
from longtail.training.api import Run

ONLINE = {"online.stop_when_idle": 0, "train.tensorboard": False, "train.validate_every": 4}


def scrambled(log):
    return log.assign(film=np.random.default_rng(0).permutation(log.film))


def in_time(log, stream, name="0"):
    stream.mkdir(exist_ok=True)
    log.sort_values("at", kind="stable").to_csv(stream / f"{name}.csv", index=False)
    return stream


def strangers(count, seed):
    log = viewings(count, seed, start=100 * seed)
    log["at"] += log.groupby("viewer", sort=False).ngroup() / 10
    return log.assign(viewer=log.viewer + f" of {seed}")


def served(bundle):
    with BundleScorer(bundle) as scorer:
        rows = strangers(100, 9).groupby("viewer").head(4)
        return scorer.evaluate([rows]).summary()["metrics"]["film"]["ndcg@10"]


def logged(run, kind):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


@pytest.fixture
def bundle(cinema, tmp_path):
    cinema.run.export(tmp_path / "bundle")
    return tmp_path / "bundle"


def test_only_a_model_as_good_replaces_the_served_one(cinema, bundle, tmp_path):
    flags = cinema.flags | {"publish": bundle, "epochs": 1}
    broken = {"data": scrambled(cinema.train), "valid": scrambled(cinema.valid)}
    for name, changes, reason in [
        ("young", {}, "the served model's is"),
        ("broken", broken, "popularity's"),
    ]:
        with pytest.warns(LongtailWarning, match=reason):
            lt.train(out=tmp_path / name, **flags | changes)
    assert Bundle(bundle).latest() == 1
    lt.train(out=tmp_path / "good", **flags | {"epochs": 8, "seed": 1})
    assert Bundle(bundle).latest() == 2


def test_each_version_has_its_ndcg_and_only_a_runs_last_is_final(cinema, tmp_path):
    flags = cinema.flags | {"publish": tmp_path / "bundle", "publish_every": 0, "epochs": 3}
    run = lt.train(out=tmp_path / "run", publish_anyway=True, **flags)
    run.export(tmp_path / "bundle")
    *earlier, last, exported = (one.origin for one in Bundle(flags["publish"]).manifests().values())
    assert {one.interim for one in earlier} == {True}
    assert (last.interim, exported.interim) == (False, False)
    assert len(cinema.train) <= exported.rows <= len(cinema.train) + len(cinema.valid)
    assert last.ndcg == pytest.approx(exported.ndcg, abs=1e-3)
    assert exported.ndcg == pytest.approx({"film": run.metrics["film"]["ndcg@10"]}, abs=1e-4)


def test_users_with_no_history_do_not_hide_a_broken_model(cinema, bundle, tmp_path):
    once = cinema.train.sample(20 * len(cinema.valid), replace=True, random_state=0)
    once = once.assign(viewer=[f"once {n}" for n in range(len(once))], at=cinema.valid["at"].max())
    broken = cinema.train.assign(film=scrambled(cinema.train).film)
    flags = cinema.flags | {"data": broken, "valid": pd.concat([cinema.valid, once]), "epochs": 1}
    with pytest.warns(LongtailWarning, match="held back"):
        lt.train(out=tmp_path / "run", publish=bundle, **flags)
    assert Bundle(bundle).latest() == 1


@pytest.mark.slow
def test_a_stream_is_measured_before_it_is_learned_and_a_broken_one_is_held_back(
    cinema, bundle, tmp_path
):
    stream, out, before = (
        in_time(strangers(300, 1), tmp_path / "stream"),
        tmp_path / "run",
        served(bundle),
    )
    flags = {"follow": True, "warm_start": cinema.run, "publish": bundle, "publish_every": 0.2}
    flags |= {"out": out, "batch_size": 128, "settings": ONLINE | {"optimizer.dense.lr": 0.01}}
    run = lt.train(stream, **flags)
    assert not logged(out, "held")
    assert (
        run.metrics["film"]["ndcg@10"]
        > 0.6
        > 0.2
        > logged(out, "online")[-1]["popularity"]["ndcg@10"]
    )
    assert "NDCG@10 by popularity" in (out / "report.html").read_text()

    in_time(scrambled(strangers(1500, 2)), stream, "1")
    with pytest.warns(LongtailWarning, match="older events"):
        lt.train(stream, **flags)
    assert logged(out, "online")[-1]["metrics"]["film"]["ndcg@10"] < 0.15
    assert served(bundle) > 0.9 * before

    held = len(logged(out, "held"))
    in_time(strangers(20, 3), stream, "2")
    lt.train(stream, from_last_good=True, **flags)
    assert len(logged(out, "held")) == held


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_warm_start_of_the_served_model_is_judged_from_its_first_row(
    cinema, bundle, tmp_path, is_broken
):
    rush = pd.DataFrame({"viewer": cinema.test.viewer[:150], "film": film(65), "at": 900})
    before = served(bundle)
    stream = in_time(scrambled(strangers(800, 1)) if is_broken else rush, tmp_path / "stream")
    flags = {"follow": True, "warm_start": cinema.run, "publish": bundle, "publish_every": 0.2}
    flags |= {
        "batch_size": 128,
        "settings": ONLINE | {"optimizer.dense.lr": 0.01 if is_broken else None},
    }
    with pytest.warns(LongtailWarning, match="older events") if is_broken else nullcontext():
        lt.train(stream, out=tmp_path / "run", **flags)
    assert served(bundle) > 0.9 * before
    assert logged(tmp_path / "run", "online")[0]["metrics"]["film"]["ndcg@10"] < 0.3
    assert is_broken or "NDCG@10 by popularity" in (tmp_path / "run" / "report.html").read_text()
    with lt.Predictor(bundle) as predictor:
        assert (predictor.recommend(k=1).items == [film(65)]) != is_broken


def test_a_stream_forgets_evicted_items_and_users(tmp_path):
    at = np.arange(4096)  # Each viewer comes four times, and each film lasts for 64 rows.
    log = pd.DataFrame({"viewer": at // 4, "film": at // 64 * 8 + at % 8, "at": at})
    settings = ONLINE | SMALL | {"tables.evict.idle.steps": 4}
    flags = {
        "follow": True,
        "batch_size": 128,
        "publish": tmp_path / "bundle",
        "publish_every": 0.1,
    }
    run = lt.train(
        in_time(log, tmp_path / "in"), out=tmp_path / "run", settings=settings, **ROLES | flags
    )
    assert len(run._trained.store.catalogue.arrays[0]) == 80
    assert len(run._trained.store.histories.keys()) == 160
    with lt.Predictor(tmp_path / "bundle") as predictor:
        assert set(predictor.recommend(k=1000).items) == set(log.film[-640:])
        assert predictor.recommend(0) == predictor.recommend() != predictor.recommend(1023)


def on_a_rank(rank, size, jobs):
    for flags in jobs:
        lt.train(**flags)


@pytest.mark.slow
def test_ranks_publish_and_go_on_online(cinema, tmp_path):
    bundle, towers = tmp_path / "bundle", {"model.user": ["viewer", "history"], "tables.dim": 16}
    first = cinema.flags | {"out": tmp_path / "first", "model": "dssm", "epochs": 3}
    first |= {"publish": bundle, "settings": towers | {"train.tensorboard": False}}
    news = pd.concat(
        [strangers(100, 1), pd.DataFrame([("v1", "premiere", 900)], columns=list(ROLES.values()))]
    )
    online = {
        "data": in_time(news, tmp_path / "stream"),
        "follow": True,
        "warm_start": first["out"],
    }
    online |= {"out": tmp_path / "online", "publish": bundle, "batch_size": 128, "settings": ONLINE}
    on_ranks(2, on_a_rank, [first, online, online])
    run = Run(str(online["out"]), 0, {})
    with lt.Predictor(bundle) as predictor:
        for user in ("v2", "v3", "v7 of 1"):
            found = predictor.recommend(user, k=100)
            assert found.scores == pytest.approx(run.recommend(user, k=100).scores, abs=1e-4)
            assert {"premiere", film(65)} <= set(map(str, found.items))
    assert logged(online["out"], "online")[-1]["metrics"]["film"]["ndcg@10"] > 0.5


def stopped_on_a_rank(rank, size, flags):
    with signal_in_step(3), pytest.raises(Interrupted):
        lt.train(**flags)


@pytest.mark.slow
def test_ranks_that_are_stopped_online_report_recommendations(cinema, tmp_path):
    flags = {"data": in_time(strangers(100, 1), tmp_path / "stream"), "out": tmp_path / "run"}
    flags |= {"follow": True, "warm_start": cinema.run.path, "batch_size": 128, "settings": ONLINE}
    on_ranks(2, stopped_on_a_rank, flags)
    assert "Sample recommendations" in (tmp_path / "run/report.html").read_text()
