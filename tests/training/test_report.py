import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from plain.shop import coin
from sklearn.metrics import log_loss

import longtail as lt
from longtail.data.features import FeatureSpec, Id
from longtail.evaluation.scored import Scored
from longtail.evaluation.weak_segments import weakest
from longtail.training.logs import findings, report
from longtail.training.logs.metrics_log import Curves
from longtail.training.logs.report import TEMPLATES, LineChart
from longtail.training.trainer import train

LABEL, COLUMN = (
    '</title><img src=x onerror="alert(1)">',
    "</pre></svg><script>alert(2)</script>&lt;",
)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def run(configure, logs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    frame = pd.read_csv(logs / "train.csv").rename(columns={"click": LABEL, "user_id": COLUMN})
    frame.to_parquet(folder / "log.parquet")
    data = [f"data.train={folder / 'log.parquet'}", "data.valid=[]", f"data.labels=['{LABEL}']"]
    result = train(configure(*data, "tables.evict.capacity.rows=1234"), folder / "run")
    return result, (folder / "run/report.html").read_text()


def test_the_page_has_the_runs_own_figures(run):
    result, text = run
    page = Page(text)
    sections = [
        "What it relies on",
        "Where it is weakest",
        "Learning curves",
        "Calibration",
        "Tables",
        "Where the time went",
        "Config",
    ]
    assert [each for each in page.texts if each in sections] == sections
    assert f"{result.valid.metrics[LABEL].auc:.4f}" in page.texts
    assert {"1,234", "evicted", "backward", "validation"} <= set(page.texts)
    assert any("batch_size = 256" in each for each in page.texts)
    assert page.tags.count("svg") == 4 + len(result.table_rows)


def test_names_stay_text_and_nothing_is_fetched(run):
    page = Page(run[1])
    assert {COLUMN, f"deepfm for {LABEL}"} <= set(page.texts)
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert not re.search(r"url\(|@import", run[1])


def words(run):
    return " ".join(" ".join(Page((run / "report.html").read_text()).texts).split())


def shop_log(rows, seed):
    """The price tells both labels, but for one genre's items. The country tells nothing."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "day": np.arange(rows) // 100 + seed * 1000,
            "item_id": rng.integers(3000, size=rows),
            "price": rng.normal(size=rows).round(3),
            "country": rng.choice(["de", "fr", "it"], rows),
        }
    )
    is_odd, noise = frame.item_id % 3 == 0, rng.normal(size=rows)
    spent = 3 * frame.price + noise * np.where(is_odd, 4, 1)
    return frame.assign(click=coin(rng, 3 * frame.price * ~is_odd - 1), spent=spent)


def test_it_leads_with_baselines_causes_and_weak_segments(tmp_path):
    items = pd.DataFrame({"item_id": range(3000), "genre": [COLUMN, "pop", "rock"] * 1000})
    valid = shop_log(3000, 1)
    options = {"label": ["click", "spent"], "join": items, "time": "day", "epochs": 2}
    settings = {"model.hidden": [32], "train.tensorboard": False}
    lt.train(shop_log(12_000, 0), valid=valid, out=tmp_path, settings=settings, **options)
    top, click, spent = words(tmp_path).split("Learning curves")[0].split("It beats always")
    assert re.search(r"Measured on 3,000 rows of .* \(1000 to 1029\)", top)
    trivial = log_loss(valid.click, [valid.click.mean()] * len(valid))
    assert f"rate, {100 * valid.click.mean():.3g}%" in click
    assert f"with no model {trivial:.4f}" in click
    assert f"with no model {valid.spent.std(ddof=0):.4f}" in spent
    for part, figure in ((click, "AUC"), (spent, "RMSE")):
        assert "added loss price" in part
        assert f"{figure} genre {COLUMN} 3" in part
        assert "country" not in part


def test_a_leak_comes_first_and_a_useless_model_is_called_that(tmp_path):
    rows = shop_log(3000, 0)[["country", "click"]]
    options = {"label": "click", "model": "lr", "epochs": 1}
    lt.train(rows.assign(paid=rows.click * (rows.index % 2)), out=tmp_path / "leak", **options)
    assert re.search(r"A possible leak paid alone gives click.* It beats", words(tmp_path / "leak"))
    lt.train(rows, out=tmp_path / "useless", **options)
    assert "does not clearly beat" in words(tmp_path / "useless")


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_chance_makes_no_weak_segment_and_nor_does_a_telling_column(kind):
    spec, alarms = FeatureSpec(features={f"c{n}": Id() for n in range(10)}), 0
    for rng in map(np.random.default_rng, range(20)):
        columns = {name: rng.zipf(1.3, 4000) % 40 for name in spec.features}
        values = rng.normal(size=4000) + (columns["c0"] % 2) * 2 - 1
        labels = values + rng.standard_t(5, 4000) if kind == "regression" else coin(rng, values)
        values = values if kind == "regression" else 1 / (1 + np.exp(-values))
        scored = {"y": Scored(kind, values, np.asarray(labels, float), np.ones(4000))}
        alarms += bool(weakest(spec, spec.encode(columns), scored)["y"])
    assert alarms <= 1


def test_the_samples_are_what_recommend_gives(tmp_path):
    rng = np.random.default_rng(0)
    users, times = np.divmod(np.arange(480), 8)
    items = [f"<i>{n}" for n in rng.integers(40, size=len(users))]
    rows = pd.DataFrame({"user": [f"<b>{n}" for n in users], "item": items, "at": times})
    run = lt.train(rows, user="user", item="item", time="at", epochs=1, out=tmp_path)
    pattern = r"user (\S+) latest items, newest first (.*?) recommended, best first ((?:<i>\d+ )+)"
    samples = re.findall(pattern, words(tmp_path))
    assert len(samples) == 5
    for user, latest, top in samples:
        assert latest.split() == list(rows.item[rows.user == user])[::-1][:5]
        assert top.split() == run.recommend(user, k=5).items


def test_a_failing_report_neither_loses_nor_changes_a_run(
    configure, outcome, tmp_path, monkeypatch, capsys
):
    config = configure("data.valid=[]", "data.holdout=0.2", "model.dropout=0.2")
    train(config, tmp_path / "whole")
    assert "added loss" in words(tmp_path / "whole")
    for module, name in ((findings, "measure"), (report, "render")):
        monkeypatch.setattr(module, name, lambda *_: 1 / 0)
    train(config, tmp_path / "failed")
    assert capsys.readouterr().err.count("report.html is incomplete: ZeroDivisionError") == 2
    assert outcome(tmp_path / "failed") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("steps", [1, 10])
def test_a_stopped_run_has_a_page(configure, interrupt, tmp_path, steps):
    interrupt(configure(), tmp_path, steps)
    assert f"Stopped at step {steps}," in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("values", [[0.0], [5, 5], [-3e9, 7e12], [0.80001, 0.80002], [1e-9, 3e-9]])
def test_any_values_fall_inside_a_chart_with_distinct_ticks(values):
    macros = TEMPLATES.get_template("charts.html").module
    chart = macros.line_chart(LineChart("title", list(enumerate(values))))
    heights = [float(y) for y in re.findall(r'cy="([^"]+)"', chart)]
    assert len(heights) == len(values)
    assert all(10 <= y <= 182 for y in heights)
    ticks = re.findall(r'"end">([^<]+)', chart)
    assert 2 <= len(set(ticks)) == len(ticks) <= 8


def test_a_long_history_is_thinned_evenly():
    curves = Curves({"kind": "train", "step": step, "loss": 1.0} for step in range(100_001))
    steps = [step for step, _ in curves.of("train", "loss")]
    assert steps == [*range(0, 100_000, 256), 100_000]
