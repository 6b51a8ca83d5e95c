import re
from html.parser import HTMLParser

import pandas as pd
import pytest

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
    sections = ["Learning curves", "Calibration", "Tables", "Where the time went", "Config"]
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
