"""`dssm` on positives alone: with no label, and with one."""

import numpy as np
import pandas as pd
import pytest
import torch
from plain.films import film, viewings

import longtail as lt
from longtail.config.layers import build_config
from longtail.errors import InvalidValueError
from longtail.evaluation.bundles import BundleScorer
from longtail.table import columns
from longtail.table.state import state_of

SMALL = {"tables.dim": 16, "train.tensorboard": False, "optimizer.tables.lr": 0.1}


def fit(cinema, out, settings, **flags):
    flags = cinema.flags | {"model": "dssm", "epochs": 4, "settings": SMALL | settings} | flags
    return lt.train(out=out / "run", **flags)


def served_alike(run, cinema, out):
    """Exports the run, and gives the test's figures, which its bundle must have too."""
    run.export(out / "bundle")
    found = run.evaluate(cinema.test)
    with BundleScorer(out / "bundle") as bundle:
        theirs = bundle.evaluate([cinema.test]).summary()["metrics"]["film"]
        assert theirs == pytest.approx(found["metrics"]["film"], abs=0.01)
        for user in ("v1", "stranger"):
            assert bundle.retriever.recommend(user).scores == pytest.approx(
                run.recommend(user).scores, abs=1e-3
            )
        assert bundle.retriever.similar(3).items == run.similar(3).items
    return found["metrics"]["film"]["ndcg@10"], found["popularity"]["ndcg@10"]


def test_with_no_label_it_reads_the_history(cinema, tmp_path):
    run = fit(cinema, tmp_path, {})
    ours, popular = served_alike(run, cinema, tmp_path)
    assert ours > 0.5 > 0.2 > popular
    assert film(24) in map(str, run.recommend(history=[film(22), film(23)], k=4).items)


def test_items_that_wait_for_admission_freeze_no_row(cinema, tmp_path):
    run = fit(cinema, tmp_path, {"tables.admit.min_count": 20}, join=None)
    rows = columns.read_all(state_of(lt.tables(run._trained.model)["film"]), "rows")
    assert 0 < rows["state"].max() < 1e4


def test_it_can_be_plain_matrix_factorisation(cinema, tmp_path):
    run = fit(cinema, tmp_path, {"model.user": "viewer"}, join=None)
    ours, popular = served_alike(run, cinema, tmp_path)
    assert ours > 3 * popular
    found, tables = run.recommend("v1"), lt.tables(run._trained.model)
    plain = tables["film"].lookup(list(map(str, found.items))) @ tables["viewer"].lookup(["v1"])[0]
    assert found.scores == pytest.approx(run._trained.config.model.gamma * plain, abs=1e-4)
    assert run.recommend(history=[3], include_seen=True) == run.recommend()  # It needs a user.
    again = lt.train(cinema.train, warm_start=run, out=tmp_path / "again", epochs=1)
    assert again._trained.config.model == run._trained.config.model


def test_deep_towers_read_what_is_joined_to_the_user(cinema, tmp_path):
    genres = cinema.train.merge(cinema.films).groupby("viewer").genre.first()
    viewers = genres.rename("taste").reset_index().assign(age=np.linspace(18, 80, len(genres)))
    settings = {"model.user": ["taste", "age"], "model.hidden": [16]}
    run = fit(cinema, tmp_path, settings, join=[viewers, cinema.films])
    ours, popular = served_alike(run, cinema, tmp_path)
    assert ours > 2 * popular


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.user": "genre"}, "not the history, the user or joined"),
        ({"model.item": "film"}, "the item's tower reads"),
        ({"model.negatives": "labels"}, "cannot take model.negatives"),
        ({"model.vector_dim": 8}, "must be tables.dim"),
    ],
)
def test_what_cannot_work_is_refused(cinema, tmp_path, settings, message):
    with pytest.raises(InvalidValueError, match=message):
        fit(cinema, tmp_path, settings)


def test_labelled_positives_get_in_batch_negatives_that_do_not_punish_popularity(tmp_path):
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 101)
    items = rng.choice(100, 6000, p=shares / shares.sum())
    log = pd.DataFrame({"user_id": rng.integers(20, size=6000), "item_id": items}).astype(str)
    log["click"], recalls = 1, {}
    for correct in (True, False):
        settings = SMALL | {"model.hidden": [], "model.correct": correct}
        out = tmp_path / str(correct)
        run = lt.train(log, label="click", model="dssm", out=out, epochs=2, settings=settings)
        assert run._trained.config.model.negatives == "in_batch"
        recalls[correct] = run.metrics["click"]["recall@10"]
    assert recalls[True] > 0.9 * (items < 10).mean() > 1.5 * recalls[False]
    run.export(tmp_path / "bundle")


def test_a_rows_own_item_is_no_negative_in_another_row(tmp_path):
    log = viewings().rename(columns={"film": "item_id"}).assign(click=1)
    flags = {"label": "click", "model": "dssm", "ignore": "at", "epochs": 1, "settings": SMALL}
    trained = lt.train(log, out=tmp_path, **flags)._trained
    model, rows = (
        trained.model,
        {"viewer": ["v1", "v2", "v3"], "item_id": ["3"] * 3, "click": [1] * 3},
    )
    batch = trained.config.spec.encode(rows, ["click"])
    with torch.no_grad():
        assert model.loss(model.net(model.look_up(batch)), batch) == 0


def test_a_stored_config_keeps_its_uncorrected_negatives():
    given = {"format_version": 1, "model": {"name": "dssm", "negatives": "in_batch"}}
    data = {"labels": ["click"]}
    assert build_config(given | {"data": data}).model.correct
    assert not build_config(given | {"data": data | {"rates": {}}}).model.correct
