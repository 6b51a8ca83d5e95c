"""`explain`, `compare` and `evaluate --by`, on data whose causes are known."""

import json

import numpy as np
import pandas as pd
import pytest
from plain.shop import coin
from sklearn.metrics import log_loss, roc_auc_score
from typer.testing import CliRunner

import longtail as lt
from longtail.cli import app
from longtail.data.source import Source
from longtail.errors import InvalidValueError
from longtail.evaluation import importance
from longtail.evaluation.comparison import compare
from longtail.evaluation.runs import TrainedRun
from longtail.evaluation.scored import Scored

ITEMS = pd.DataFrame({"item_id": range(3000), "genre": ["jazz", "pop"] * 1500})


def log(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "item_id": rng.integers(len(ITEMS), size=rows),
            "price": rng.normal(size=rows).round(3),
            "luck": rng.normal(size=rows).round(3),
            "country": rng.choice(["de", "fr", None], rows, p=[0.6, 0.3, 0.1]),
            "weight": rng.integers(1, 4, size=rows),
        }
    )
    logits = 1.5 * frame.price + frame.item_id % 2 * 1.5 - 1
    return frame.assign(click=coin(rng, logits), spent=3 * frame.price + rng.normal(size=rows))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("explaining")
    log(8000, 1).to_csv(home / "test.csv", index=False)
    return home


@pytest.fixture(scope="module")
def runs(home):
    def fit(name, **options):
        settings = {"model.hidden": [32], "train.tensorboard": False, "train.batch_size": 128}
        options = {"label": ["click", "spent"], "join": ITEMS, "weight": "weight"} | options
        return lt.train(log(6000, 0), out=home / name, epochs=2, settings=settings, **options)

    found = {"a": fit("a"), "b": fit("b", seed=1), "plain": fit("plain", join=None)}
    found["a"].export(home / "bundle")
    return found


def said(*words):
    return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False).stdout


def test_the_causes_are_found_and_noise_is_not_one(home, runs):
    found = json.loads(said("explain", home / "a", home / "test.csv", "--json"))["importance"]
    click, spent = found["click"], found["spent"]
    assert list(click)[:2] == ["price", "genre"]
    assert click["genre"]["low"] > 0.03
    assert spent["price"]["loss"] == pytest.approx(2 * 3**2, rel=0.15)
    for noise in ("luck", "country"):
        assert click[noise]["low"] < 0 < click[noise]["high"]
    served = json.loads(said("explain", home / "bundle", home / "test.csv", "--json"))
    for column, figures in click.items():
        assert served["importance"]["click"][column] == pytest.approx(figures, abs=1e-5)
    lines = said("explain", home / "bundle", home / "test.csv").splitlines()
    assert [line.split()[1] for line in lines if "no clear" in line].count("luck") >= 1


def test_importance_does_not_depend_on_the_order_of_a_large_file(runs, monkeypatch):
    monkeypatch.setattr(importance, "_MOST_ROWS", 3000)
    rows = log(40_000, 2)
    mixed, ordered = map(runs["a"].explain, (rows, rows.sort_values("price")))
    assert mixed["rows"] == ordered["rows"] == 3000
    price = mixed["importance"]["click"]["price"]["loss"]
    assert ordered["importance"]["click"]["price"]["loss"] == pytest.approx(price, rel=0.15)


def test_many_columns_share_the_rows_out(runs, monkeypatch):
    monkeypatch.setattr(importance, "_SHUFFLES_OF_A_ROW", 2)
    found = runs["a"].explain(log(5000, 2))
    assert found["rows"] * len(found["importance"]["click"]) == 2 * 5000


def test_a_rows_effects_are_what_predict_gives_with_other_rows_values(home, runs):
    rows = log(300, 3).drop(columns=["click", "spent"])
    number = int(rows.price.argmax()) + 1
    found, own = runs["a"].explain(rows, row=number), rows.iloc[[number - 1] * len(rows)]
    score = runs["a"].predict(own)["click"][0].as_py()
    others = runs["a"].predict(own.assign(price=rows.price.to_numpy()))["click"].to_numpy()
    assert found["scores"]["click"] == pytest.approx(score, abs=1e-6)
    assert next(iter(found["effects"]["click"].items())) == (
        "price",
        pytest.approx(score - others.mean(), abs=1e-5),
    )
    assert float(found["values"]["price"]) == rows.price.max()
    lines = said("explain", home / "bundle", home / "test.csv", "--row", 1).splitlines()
    assert next(line for line in lines if "genre" in line).split()[-1].startswith("#")
    german = runs["a"].explain(rows[rows.country == "de"], row=1)
    assert german["same_in_all_rows"] == ["country"]
    assert "country" not in german["effects"]["click"]
    with pytest.raises(InvalidValueError, match="beside other rows"):
        runs["a"].explain(rows[:1], row=1)
    with pytest.raises(InvalidValueError, match="no row 301; the rows are 1 to 300"):
        runs["a"].explain(rows, row=301)


def test_a_history_and_its_joined_lists_are_shuffled_together(tmp_path):
    rng = np.random.default_rng(0)
    rows = log(2000, 0)[["item_id", "click"]].assign(user_id=rng.integers(40, size=2000))
    rows["time"] = range(len(rows))
    options = {"user": "user_id", "item": "item_id", "time": "time", "join": ITEMS, "epochs": 1}
    run = lt.train(rows[:1500], label="click", model="din", out=tmp_path, **options)
    assert "history.genre" in TrainedRun(run).spec.features
    columns = run.explain(rows[1500:])["importance"]["click"]
    assert columns.keys() == {"user_id", "item_id", "genre", "history"}


@pytest.mark.parametrize("model", ["a", "bundle"])
def test_a_segment_has_the_figures_of_its_own_rows(home, runs, model):
    rows = pd.read_csv(test := home / "test.csv")
    rows["score"] = runs["a"].predict(test)["click"]
    found = json.loads(said("evaluate", home / model, test, "--by", "country", "--json"))
    assert [one["value"] for one in found["segments"]] == ["de", "fr", None]
    for one in found["segments"]:
        own = rows[rows.country.fillna("") == (one["value"] or "")]
        pair, whole = (own.click, own.score), runs["a"].evaluate(own)["metrics"]
        assert one["rows"] == len(own)
        assert one["metrics"]["click"] == pytest.approx(
            {
                "auc": roc_auc_score(*pair, sample_weight=own.weight),
                "logloss": log_loss(*pair, sample_weight=own.weight),
                "mean": np.average(own.click, weights=own.weight),
                "calibration": whole["click"]["calibration"],
            },
            abs=1e-5,
        )
        assert one["metrics"]["spent"]["rmse"] == pytest.approx(whole["spent"]["rmse"], abs=1e-5)
    assert "(missing)" in said("evaluate", home / model, test, "--by", "country")


def test_a_quantity_is_cut_into_ranges_and_an_id_is_not(runs):
    rows = log(1000, 4)
    rows.loc[:9, "price"] = None
    ranges = runs["a"].evaluate(rows, by="price")["segments"]
    assert [one["rows"] for one in ranges] == pytest.approx([99] * 10 + [10], abs=2)
    assert ranges[0]["value"].startswith(f"{rows.price.min()} to ")
    assert ranges[-1]["value"] is None
    items = runs["a"].evaluate(rows, by="item_id")["segments"]
    assert len(items) == rows.item_id.nunique()
    assert items[-1]["metrics"]["click"]["auc"] is None


def test_joined_columns_are_segmented_and_shown_as_if_the_data_had_them(tmp_path):
    rng = np.random.default_rng(0)
    items = ITEMS.assign(
        shelf=rng.integers(3, size=3000).astype(str),
        grams=np.where(ITEMS.item_id % 9, rng.integers(1, 900, size=3000) / 4, np.nan),
        tags=["a|b", "c", ""] * 1000,
    )
    items.to_csv(side := tmp_path / "items.csv", index=False)
    options = {"label": "click", "join": side, "model": "lr", "epochs": 1, "ignore": "spent"}
    run, rows = lt.train(log(4000, 0), out=tmp_path / "run", **options), log(500, 1)
    whole = rows.merge(items, how="left")
    for by in ("genre", "shelf", "grams", "tags"):
        assert run.evaluate(rows, by=by) == run.evaluate(whole, by=by)
    values = run.explain(rows, row=2)["values"]
    assert (values["genre"], float(values["grams"])) == (whole.genre[1], whole.grams[1])
    side.unlink()
    hashed, named = (run.evaluate(one, by="genre")["segments"] for one in (rows, whole))
    assert [one["metrics"] for one in hashed] == [one["metrics"] for one in named]
    assert all(one["value"].startswith("#") for one in hashed)


def test_joined_numbers_are_segmented_alike_with_a_decimal_comma(tmp_path):
    items = ITEMS[["item_id"]].assign(grams=np.random.default_rng(0).integers(8, 240, 3000) / 8)
    rows = log(1000, 0)[["item_id", "weight", "click"]].eval("weight = weight / 4")
    for name, frame in {
        "items": items,
        "log": rows,
        "whole": rows.merge(items, how="left"),
    }.items():
        frame.to_csv(tmp_path / f"{name}.csv", sep=";", decimal=",", index=False)
    options = {"label": "click", "join": tmp_path / "items.csv", "model": "lr", "epochs": 1}
    run = lt.train(tmp_path / "log.csv", out=tmp_path / "run", **options)
    joined, given = (run.evaluate(tmp_path / f"{n}.csv", by="grams") for n in ("log", "whole"))
    assert joined["segments"] == given["segments"]


def test_segments_take_no_second_reading(runs, monkeypatch):
    rows, readings, jobs = log(300, 1), [], Source.turns
    monkeypatch.setattr(Source, "turns", lambda *given: readings.append(1) or jobs(*given))
    plain, once = runs["a"].evaluate(rows), len(readings)
    assert runs["a"].evaluate(rows, by="country")["metrics"] == plain["metrics"]
    assert len(readings) == 2 * once > 0


def test_seeds_tie_and_a_side_table_gains(home, runs):
    words = "compare", *(home / name for name in ("a", "b", "plain", "bundle"))
    found = json.loads(said(*words, "--data", home / "test.csv", "--json"))["models"]
    for name in ("auc", "logloss"):
        figures = [one["metrics"]["click"][name] for one in found]
        assert figures[3]["difference"] == pytest.approx(0, abs=1e-6)
        whole = runs["plain"].evaluate(home / "test.csv")["metrics"]["click"]
        assert figures[2]["value"] == pytest.approx(whole[name], abs=1e-6)
    assert [one["metrics"]["click"]["auc"]["verdict"] for one in found[1:]] == [
        "tie",
        "worse",
        "tie",
    ]
    exported = json.loads(
        said("compare", home / "bundle", home / "b", "--data", home / "test.csv", "--json")
    )
    figure = exported["models"][1]["metrics"]["click"]["auc"]
    assert figure == pytest.approx(found[1]["metrics"]["click"]["auc"], abs=1e-5)
    r2 = runs["b"].evaluate(home / "test.csv")["metrics"]["spent"]["r2"]
    assert found[1]["metrics"]["spent"]["r2"]["value"] == pytest.approx(r2, abs=1e-6)
    assert found[1]["metrics"]["spent"]["r2"]["verdict"] == "tie"
    assert "worse" in said(*words[:4], "--data", home / "test.csv")


def test_a_small_difference_counts_only_between_models_of_many_rows():
    rng = np.random.default_rng(0)
    truth, noise, own = rng.normal(size=(3, 100_000))
    labels, ones = 3 * truth + noise, np.ones(len(truth))
    pair = [{"y": Scored("regression", 3 * truth + x * own, labels, ones)} for x in (0.25, 0)]
    for rows, verdict in (([6000, 6000], "tie"), ([10**6, None], "better")):
        assert compare("ab", pair, rows)["models"][1]["metrics"]["y"]["r2"]["verdict"] == verdict


def test_the_error_of_a_difference_is_its_spread_over_new_rows():
    rng, differences = np.random.default_rng(0), {"auc": [], "logloss": []}
    for _ in range(400):
        logits, noise = rng.normal(size=(2, 500))
        labels, weights = coin(rng, logits).astype(float), rng.integers(1, 5, size=500) * 1.0
        first, second = (
            dict(Scored("binary", 1 / (1 + np.exp(-x.round(1))), labels, weights).estimates())
            for x in (logits, logits + noise)
        )
        for name, each in differences.items():
            each.append(second[name].minus(first[name]))
    for each in differences.values():
        spread = np.std([one.value for one in each])
        assert np.mean([one.error for one in each]) == pytest.approx(spread, rel=0.12)


def test_models_of_other_tasks_are_not_compared():
    one = Scored("binary", np.array([0.2, 0.7]), np.array([0.0, 1]), np.ones(2))
    flipped = Scored("binary", one.values, 1 - one.labels, one.weights)
    with pytest.raises(InvalidValueError, match="no label in common"):
        compare(["a", "b"], [{"click": one}, {"like": one}])
    with pytest.raises(InvalidValueError, match="other values of 'click'"):
        compare(["a", "b"], [{"click": one}, {"click": flipped}])
