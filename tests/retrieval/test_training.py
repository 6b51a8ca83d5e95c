"""A next-item model with resuming, warm starts, bounded tables, ranks and online training."""

import numpy as np
import pandas as pd
import pytest
from plain.films import ROLES, SMALL, film, viewings
from plain.ranks import on_ranks
from plain.runs import signal_in_step
from serving.handmade import Client, serving, until
from training import forking

import longtail as lt
from longtail.bundle.directory import Bundle
from longtail.config.layers import build_config
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.signals import Interrupted
from longtail.training.inputs.sequences import Sequences


def fit(log, out, settings=None, **flags):
    return lt.train(
        log, out=out, settings=SMALL | (settings or {}), **ROLES | {"epochs": 2} | flags
    )


def listed(model, **options):
    return list(map(str, model.recommend(k=1000, include_seen=True, **options).items))


def test_an_epoch_has_each_event_once_and_in_order(cinema):
    short = {"history": {"kind": "id_list", "max_length": 2}}
    data = ROLES | {
        "train": str(cinema.folder / "train.csv"),
        "valid": str(cinema.folder / "valid.csv"),
    }
    dataset = Sequences(build_config({"data": data, "features": short}))
    model, found = dataset.config.build_model(), []
    for batch in dataset.epoch(1):
        history, offsets, following, _ = model.events_of(batch)
        found += [
            (*one, last)
            for one, last in zip(np.split(history, offsets[1:-1]), following, strict=True)
        ]
    runs = cinema.train.groupby("viewer").film.agg(list).map(lt.keys)
    expected = [tuple(one[max(end - 3, 0) : end]) for one in runs for end in range(len(one), 0, -3)]
    assert sorted(found) == sorted(expected)


def test_events_in_no_order_teach_nothing(tmp_path):
    log = viewings(600)
    log["film"] = np.random.default_rng(0).integers(200, size=len(log))
    log["at"] //= 2  # With ties.
    assert fit(log, tmp_path, epochs=4).metrics["film"]["hit_rate@10"] < 0.1  # Chance is 0.05.


def test_a_stopped_run_ends_as_one_that_never_stopped(cinema, tmp_path):
    flags = cinema.flags | {"epochs": 2, "valid": None, "settings": SMALL | {"model.negatives": 5}}
    whole = lt.train(out=tmp_path / "whole", **flags)
    for steps in (3, 24):
        with signal_in_step(steps), pytest.raises(Interrupted):
            lt.train(out=tmp_path / "run", **flags)
    assert lt.train(out=tmp_path / "run", **flags).recommend("v1") == whole.recommend("v1")


def test_a_warm_start_keeps_the_old_items_and_histories(cinema, tmp_path):
    today = viewings(40, seed=1, start=100).replace({film(3): "new"})
    run = lt.train(today, warm_start=cinema.run, out=tmp_path, epochs=1)
    assert set(listed(run)) == {*cinema.films.film, "new"}
    assert run.metrics["film"]["ndcg@10"] > 0.5
    seen = {*pd.concat([cinema.train, cinema.valid, today]).query("viewer == 'v1'").film}
    assert set(map(str, run.recommend("v1", k=1000).items)) == {*listed(run)} - seen


def test_only_admitted_items_are_recommended(tmp_path):
    log = pd.concat(
        [viewings(), pd.DataFrame([("v0", "rare", -1)], columns=["viewer", "film", "at"])]
    )
    assert "rare" in listed(fit(log, tmp_path / "all"))
    assert set(listed(fit(log, tmp_path / "some", {"tables.admit.min_count": 2}))) == {
        *map(film, range(60))
    }


def test_an_evicted_item_is_never_returned(cinema, tmp_path):
    settings = SMALL | {"tables.features.film.evict.capacity.rows": 30}
    run = lt.train(out=tmp_path, **cinema.flags | {"epochs": 1, "settings": settings})
    rows = run._trained.model.tables_of("film")[0]
    had_events = [one for one in listed(run) if one in set(cinema.train.film)]
    assert len(had_events) == 30
    assert rows.contains(had_events).all()


def on_a_rank(rank, size, out, flags):
    return lt.train(out=out, **flags).metrics


def test_ranks_learn_together(cinema, tmp_path):
    first, second = on_ranks(2, on_a_rank, tmp_path, cinema.flags | {"epochs": 8})
    assert first == second
    assert first["film"]["ndcg@10"] == pytest.approx(cinema.run.metrics["film"]["ndcg@10"], abs=0.1)


def test_a_live_server_follows_new_events_and_new_items(cinema, tmp_path):
    (stream := tmp_path / "stream").mkdir()
    viewings(200, seed=2, start=100).to_csv(stream / "0.csv", index=False)
    flags = [stream, "--follow", "--warm-start", cinema.run.path, "--out", tmp_path / "run"]
    flags += ["--publish", bundle := tmp_path / "bundle", "--publish-every", 0.1]
    trainer = forking.start(["train", *flags], tmp_path / "log")
    try:
        until(lambda: bundle.exists() and Bundle(bundle).versions())
        with serving(bundle) as server:
            send = Client(server.url).send

            def items(**asked):
                status, answer = send("/recommend", asked)
                assert status == 200, answer
                return list(map(str, answer["items"]))

            before = items(user="newcomer", k=1)
            rows = [("newcomer", film(n), 900 + n) for n in (41, 42, 43)] + [
                ("v1", "premiere", 900)
            ]
            pd.DataFrame(rows, columns=["viewer", "film", "at"]).to_csv(
                stream / "1.csv", index=False
            )
            until(lambda: items(user="newcomer", k=1) == [film(44)] != before)
            until(lambda: "premiere" in items(user="v2", k=1000))
    finally:
        trainer.kill()
        trainer.join()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "deepfm"}, "deepfm needs --label"),
        ({"model": "sasrec", "label": "seen"}, "remove --label"),
        ({"ray": "local"}, "cannot take --ray"),
        ({"only": ["device"]}, "no use for 'device'"),
        ({"time": None, "ignore": "at"}, "--time"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, flags, message):
    log = viewings().assign(seen=lambda rows: rows.index % 2, device=lambda rows: rows.index % 3)
    with pytest.raises(InvalidValueError, match=message):
        lt.train(log, out=tmp_path, **ROLES | flags)


@pytest.mark.parametrize("together", [30, 600])
def test_events_of_one_time_are_each_learned_once(together):
    log = pd.DataFrame({"viewer": "v", "film": np.arange(600), "at": np.arange(600) // together})
    log = pd.concat([log, log.assign(viewer="w")])
    dataset = Sequences(build_config({"data": ROLES}), train=log, valid=log[:5].assign(at=999))
    model = dataset.config.build_model()
    found = [np.concatenate(model.events_of(batch)[::2]) for batch in dataset.epoch(1)]
    assert sorted(np.concatenate(found)) == sorted(log.film)


def test_a_few_users_are_enough_and_another_item_column_starts_afresh(tmp_path):
    log = viewings(25).assign(shop=lambda rows: "shop " + rows.film)
    first = fit(log, tmp_path / "films", valid=log[:5].assign(at=99))
    with pytest.warns(LongtailWarning, match="left behind"):
        shops = fit(log, tmp_path / "shops", warm_start=first, item="shop")
    assert set(listed(shops)) == set(log.shop)
