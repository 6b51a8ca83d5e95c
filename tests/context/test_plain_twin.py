"""Joins and histories against the same done beforehand with pandas."""

import numpy as np
import pandas as pd
import pytest
from plain.context import ROLES, SMALL, joined, scores, shop

import longtail as lt
from longtail.config.layers import build_config, flags_layer, settings_layer
from longtail.data.batch import Batch
from longtail.data.kinds import GAP
from longtail.errors import LongtailWarning
from longtail.training.inputs.dataset import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:the side table lacks")


def assert_same(ours, theirs):
    for name in ("keys", "offsets", "numbers", "labels", "weights"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), name)
    assert (ours.texts and ours.texts.to_pylist()) == (theirs.texts and theirs.texts.to_pylist())


@pytest.mark.filterwarnings("ignore:.* of the log's rows")
@pytest.mark.parametrize("seed", range(8))
def test_every_batch_is_that_of_the_rows_joined_beforehand(seed, tmp_path):
    rng = np.random.default_rng(seed)
    log, users, items = shop(900, *rng.integers([2, 5, 3], [60, 90, 500]), seed=seed)
    log.loc[rng.random(len(log)) < 0.03, "user_id"] = None
    users, items = users[: len(users) * 9 // 10 + 1], items.sample(frac=0.9, random_state=seed)
    if seed % 2:
        items = items.assign(topics=[f"a:{n}.5|b:0.25" for n in range(len(items))])
    items = items.assign(shape=[rng.normal(size=40).round(3).tolist() for _ in range(len(items))])
    train, valid = log[:700], log[700:]  # Their times are mixed.
    for number in range(3):
        train[number::3].to_parquet(tmp_path / f"log{number}.parquet")
    length = int(rng.integers(1, 12))
    settings = {
        "data.shuffle_rows": 0,
        "data.cache": seed % 3 > 0,
        "tables.keep_strings": seed % 4 == 0,
        "features.history": {"kind": "id_list", "max_length": length},
        "features.pair": {"kind": "cross", "columns": ["city", "tags", "slot"]},
        "features.again": {"kind": "cross", "columns": ["history", "category"]},
    }
    flags = ROLES | {"data": str(tmp_path), "join": [{}, {}], "model": "din", "batch_size": 1000}
    config = build_config(flags_layer(flags), settings_layer(settings))
    data = Dataset(config, valid=[valid], join=[users, items])
    spec, targets = data.config.spec, data.config.data.targets

    def by_hand(rows, events, texts):
        rows = joined(rows, users, items, events=events, length=length)
        categories = dict(zip(items.item_id, items.category, strict=True))
        along = [[categories.get(item) for item in one] for one in rows.history]
        along = [[int(lt.keys([c])[0]) if isinstance(c, str) else GAP for c in a] for a in along]
        columns = rows.assign(**{"history.category": along}).astype(object)
        return spec.encode(columns.where(columns.notna(), None).to_dict("list"), targets, texts)

    in_order = pd.concat([train[number::3] for number in range(3)])
    assert_same(Batch.concatenate([*data.epoch(1)]), by_hand(in_order, train, data.config.texts))
    assert_same(Batch.concatenate([*data.validation()]), by_hand(valid, log, ()))


def test_a_join_trains_the_very_model_that_joined_rows_do(files, tmp_path):
    run = files.run(user=None, item=None, epochs=2)
    train, valid = (joined(one, files.users, files.items) for one in (files.train, files.valid))
    train.to_csv(tmp_path / "whole.csv", index=False)
    twin = files.run(
        "twin", data=tmp_path / "whole.csv", valid=valid, join=None, user=None, item=None, epochs=2
    )
    assert run.metrics == twin.metrics
    whole = joined(files.test, files.users, files.items)
    np.testing.assert_array_equal(scores(run, files.test), scores(twin, whole))


def test_predict_uses_stored_events_and_evaluate_the_datas_own_too(trained):
    run, test = trained.model, trained.test
    for rows in (test, test.drop(columns="at"), trained.valid, trained.train):
        by_hand = joined(rows, events=trained.known)
        np.testing.assert_array_equal(scores(run, rows.drop(columns="click")), scores(run, by_hand))
    replayed = joined(test, events=pd.concat([trained.known, test]))
    assert (
        run.evaluate(test)
        == run.evaluate(replayed)
        != run.evaluate(joined(test, events=trained.known))
    )
    assert run.evaluate([test[1::2], test[::2]])["metrics"]["click"] == pytest.approx(
        run.evaluate(test)["metrics"]["click"]
    )
    assert run.evaluate(trained.valid)["metrics"] == run.metrics


def test_times_count_to_the_microsecond_however_they_are_written(files):
    def written(rows, how):
        micros = 1_700_000_000_000_000 + rows["at"] * 7001
        stamps = pd.to_datetime(micros, unit="us")
        forms = [micros, micros * 1000 + 999, micros / 1e6, micros / 1e3, stamps]
        forms += [stamps.dt.as_unit("ns"), stamps.astype(str), *(f.astype(str) for f in forms[:3])]
        return rows.assign(at=forms[how])

    run = files.run(data=written(files.train, 0), valid=written(files.valid, 6), join=None)
    run.export(files.folder / "bundle")
    predictor, rows = lt.Predictor(files.folder / "bundle"), files.known[:300]
    expected = scores(run, written(joined(rows, events=files.known), 0))
    for how in range(10):
        np.testing.assert_array_equal(scores(run, written(rows, how)), expected)
        np.testing.assert_allclose(scores(predictor, written(rows, how)), expected, atol=1e-5)
    records = written(rows, 4).to_dict("records")
    np.testing.assert_allclose(scores(predictor, records), expected, atol=1e-5)


def test_evaluate_keeps_the_weights_and_the_groups(files):
    train, test = (one.assign(w=1 + one["at"] % 5 * one.click) for one in (files.train, files.test))
    run = files.run(data=train, valid=None, weight="w")
    replayed = joined(test, events=pd.concat([train, test]))
    assert run.evaluate(test, group_by="user_id") == run.evaluate(replayed, group_by="user_id")
    assert run.evaluate(test) != run.evaluate(test.drop(columns="w"))


def test_evaluate_says_that_rows_with_no_time_may_see_their_future(trained):
    with pytest.warns(LongtailWarning, match="no column 'at', so each row's history has all"):
        trained.model.evaluate(trained.valid.drop(columns="at"))


def test_a_column_that_rows_have_wins(trained):
    run, rows = trained.model, trained.test[:50]
    for column, value in {"category": "toys", "price": None, "history": ""}.items():
        whole = joined(rows, trained.users, trained.items, events=trained.known)
        sent = scores(run, rows.assign(**{column: value}))
        np.testing.assert_array_equal(sent, scores(run, whole.assign(**{column: value})))
        assert not np.allclose(sent, scores(run, rows))


def test_an_unknown_key_gives_missing_values_and_is_counted(trained):
    rows = trained.test[:10].assign(item_id=[1, 2, None, *[7] * 7])
    with pytest.warns(LongtailWarning, match="lacks the item_id of 3 of the 10 rows"):
        found = scores(trained.model, rows)
    np.testing.assert_array_equal(found, scores(trained.model, joined(rows, trained.items)))


@pytest.mark.parametrize("model", ["deepfm", "din"])
@pytest.mark.parametrize("moments", [12, 10**9])
@pytest.mark.parametrize("mixed", [False, True])
def test_labels_that_are_noise_stay_unpredictable(model, moments, mixed, tmp_path):
    """Each event is logged three times, so any row that saw its own time would see its label."""
    log = shop(4000, 400, 30, moments)[0]
    log = log.assign(click=np.random.default_rng(1).integers(2, size=len(log)))
    late = np.arange(len(log)) % 3 == 0 if mixed else log["at"] >= moments * 2 // 3
    train, valid = (
        pd.concat([one.assign(slot=s) for s in "abc"]) for one in (log[~late], log[late])
    )
    settings = SMALL | {"train.validate_every": 1000, "optimizer.dense.lr": 0.02}
    flags = ROLES | {"model": model, "epochs": 3, "batch_size": 256, "settings": settings}
    run = lt.train(train, valid=valid, out=tmp_path / "run", **flags)
    assert run.metrics["click"]["auc"] == pytest.approx(0.5, abs=0.04)
    assert run.evaluate(valid)["metrics"]["click"]["auc"] == pytest.approx(0.5, abs=0.04)


def test_a_history_is_learned_from(tmp_path):
    """Users click again what they have clicked, which their ids alone cannot tell."""
    rng, rows = np.random.default_rng(0), []
    for user in range(1500):
        liked, other = rng.choice(8, 2, replace=False)
        start = user * 10
        rows += [(1, user, liked, start), (0, user, other, start + 1), (1, user, liked, start + 2)]
    log = pd.DataFrame(rows, columns=["click", "user_id", "item_id", "at"]).sample(
        frac=1, random_state=0
    )
    flags = ROLES | {"model": "din", "settings": {"train.tensorboard": False}, "epochs": 6}
    run = lt.train(log, out=tmp_path / "run", ignore="user_id", **flags)
    assert run.metrics["click"]["auc"] > 0.95
