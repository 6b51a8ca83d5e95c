"""A stream's features come from all its rows so far, and a later contradiction is named once."""

import contextlib
import json
import warnings

import numpy as np
import pandas as pd
import pytest
from data.test_follow import _quick  # noqa: F401
from plain.broker import Broker

from longtail.config.run import RunConfig
from longtail.data.streams import baseline, folder, kafka, watch
from longtail.errors import InvalidValueError
from longtail.training.inputs import feed


def log(rows=2000, seed=0):
    rng = np.random.default_rng(seed)
    items = rng.integers(100, size=(rows, 3))
    return pd.DataFrame(
        {
            "click": rng.integers(2, size=rows),
            "user_id": rng.zipf(1.5, rows) % 1000 + 1000 * seed,
            "price": rng.lognormal(3, 1, rows).round(2),
            "tags": ["|".join(f"t{n}" for n in row[: 1 + row[0] % 3]) for row in items],
            "coupon": [f"c{n}" if n < 2 else None for n in items[:, 1]],
            "later": None,
            "flag": 0,
            "secret": rng.random(rows),
        }
    )


def as_json(frame):
    """Without the keys that are null, but for one."""
    rows = json.loads(frame.to_json(orient="records"))
    return [{k: v for k, v in row.items() if v is not None or k == "later"} for row in rows]


class Run:
    """The data side of an online run."""

    def __init__(self, place, stack, ignore=("secret",)):
        data = {"train": str(place), "labels": "click", "ignore": ignore}
        online = {"follow": "kafka" not in str(place), "wait": 0.01, "stop_when_idle": 0}
        config = RunConfig(data=data, online=online)
        self._stack, self.config = stack, config
        data = feed.FeedData(*feed.infer_from(self.open(), config, None, print))
        self.config, self.stream, self.rows = data.config, data.stream(), 0

    def open(self):
        return self._stack.enter_context(contextlib.closing(feed.open_feed(self.config, print)))

    def restart(self):
        state = json.loads(json.dumps(self.stream.state_dict()))
        self.stream = feed.FeedData(self.config, self.open()).stream()
        self.stream.load_state_dict(state)

    def warnings(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            while (batch := self.stream.next_batch()) or not self.stream.idle_for(0):
                self.rows += len(batch or ())
        return [str(each.message) for each in caught]


@pytest.fixture(autouse=True)
def _unhurried(monkeypatch):
    monkeypatch.setattr(watch, "_MOST_CREDIT", 1e9)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def add(tmp_path):
    def add(frame, format="jsonl"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.{format}"
        if format == "jsonl":
            with open(tmp_path / "log.jsonl", "a") as file:
                file.writelines(json.dumps(row) + "\n" for row in as_json(frame))
        else:
            getattr(frame, f"to_{format}")(path, index=False)

    return add


CHANGES = {
    "new": (lambda f: f.assign(extra=1), "a new column has come, .* does not read: 'extra'"),
    "gone": (lambda f: f.assign(price=None), "'price' has stopped having values"),
    "filled": (lambda f: f.assign(later=np.arange(len(f))), "'later' was empty.* whole numbers"),
    "fractions": (lambda f: f.assign(later=f.price.astype(str)), "'later' was empty.* fractions"),
    "constant": (lambda f: f.assign(flag=f.click * 3), "'flag' was always 0 .* like '3'"),
    "cents": (lambda f: f.assign(price=f.price * 100), "'price' was fitted to numbers from"),
    "thousands": (lambda f: f.assign(price=f.price / 1000), "'price' was fitted to numbers from"),
    "lists": (lambda f: f.assign(user_id=f.tags), r"'user_id' was .* lists separated by '\|'"),
    "prefix": (lambda f: f.assign(user_id="u" + f.user_id.astype(str)), "'user_id' .* has text"),
    "separator": (
        lambda f: f.assign(tags=f.tags.str.replace("|", ",")),
        r"'tags' is split at '\|', but now has lists separated by ','",
    ),
}


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_contradiction_is_named_once_even_across_restarts(tmp_path, stack, add, format, change):
    add(log(), format)
    run, (changed, message) = Run(tmp_path, stack), CHANGES[change]
    assert run.warnings() == []
    run.restart()
    add(changed(log(500, 1)), format)
    [warning] = run.warnings()
    assert pd.Series([warning]).str.contains(rf"^from about {tmp_path}.*{message}")[0], warning
    run.restart()
    add(changed(log(500, 2)), format)
    assert run.warnings() == []


@pytest.mark.parametrize("source", ["folder", "kafka"])
def test_a_renamed_key_is_named_with_its_old_name(tmp_path, stack, add, source):
    if source == "kafka":
        broker = stack.enter_context(contextlib.closing(Broker()))
        tmp_path, add = broker.url("clicks"), lambda frame: broker.send("clicks", as_json(frame))
    add(log())
    run = Run(tmp_path, stack)
    assert run.warnings() == []
    add(log(1000, 1).rename(columns={"price": "cost"}))
    found = []
    while run.rows < 3000:
        found += run.warnings()
    assert "in place of 'price', which the model does not read: 'cost'" in found[0]
    assert "'price' has stopped having values" in found[1]
    assert len(found) == 2


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_drift_sparse_keys_outliers_and_ignored_columns_are_no_news(tmp_path, stack, add, format):
    add(log(), format)
    run = Run(tmp_path, stack)
    for day in range(1, 6):
        frame = log(seed=day).assign(secret=None if day % 2 else "a|b", later="shop")
        frame["price"] *= 1.3**day
        frame.loc[::100, "price"] = 1e7
        frame.loc[:300, "coupon"] = None
        add(frame, format)
        assert run.warnings() == []


def test_a_run_saved_without_a_baseline_takes_one_from_its_next_rows(tmp_path, stack, add):
    add(log())
    run = Run(tmp_path, stack)
    run.stream = feed.FeedData(run.config, run.open()).stream()
    assert run.warnings() == []
    add(log(500, 1).assign(extra=1))
    assert len(run.warnings()) == 1


def test_the_keys_of_a_map_are_not_named_without_end(tmp_path, stack, add):
    add(log().assign(meta=[{f"k{n}": 1} for n in range(2000)]))
    with pytest.raises(InvalidValueError, match="the object 'meta' has over 1,024"):
        Run(tmp_path, stack)
    run = Run(tmp_path, stack, ignore=["meta"])
    add(log(500, 1).assign(meta=[{f"j{n}": 1} for n in range(500)]))
    assert run.warnings() == []
    for seed, expected in [(2, 1), (3, 0)]:
        add(log(500, seed).assign(other=[{f"{seed}-{n}": 1} for n in range(500)]))
        assert len(run.warnings()) == expected


@pytest.mark.parametrize("source", ["jsonl", "csv", "many files", "kafka"])
def test_the_guess_is_from_all_over_the_rows_that_are_there(
    tmp_path, stack, add, monkeypatch, source
):
    monkeypatch.setattr(baseline, "MOST_ROWS", 1500)
    monkeypatch.setattr(folder, "_BACKLOG_BYTES", 100_000)
    monkeypatch.setattr(kafka, "_BACKLOG_ROWS", 2000)
    monkeypatch.setattr(kafka, "_STRETCHES", 5)
    frame = log(8000).assign(price=np.arange(8000) + 0.5, late=np.linspace(0, 1, 8000))
    if source == "kafka":
        broker = stack.enter_context(contextlib.closing(Broker()))
        tmp_path, add = broker.url("clicks"), lambda frame, _: broker.send("clicks", as_json(frame))
    for start in range(0, 8000, size := 200 if source == "many files" else 2000):
        part = frame[start : start + size].drop(columns="late" if start < 6000 else [])
        add(part, "csv" if source == "many files" else source)
    run = Run(tmp_path, stack)
    assert run.config.features["late"].kind == "number"
    assert np.median(run.config.features["price"].boundaries) == pytest.approx(4000, rel=0.25)
    assert (run.warnings(), run.rows) == ([], 8000)
