"""What `/metrics` tells of a model's outputs, and of how its traffic differs from training."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from plain.shop import DAY, START
from prometheus_client.parser import text_string_to_metric_families
from serving.handmade import ROW, Client, serving, until

import longtail as lt
from longtail.config.resume import differences, with_first_choices
from longtail.data.features import Number
from longtail.data.inference.infer import resolve
from longtail.data.options import DataOptions
from longtail.errors import CheckpointError
from longtail.exporting.command import export_run
from longtail.run.folder import RunFolder
from longtail.serving.follower import Follower
from longtail.serving.server.traffic import DriftWindow, Traffic

QUIET, LOUD = 0.06, 0.6
FEATURES = {
    "user": {"kind": "id"},
    "item": {"kind": "id"},
    "session": {"kind": "id"},
    "device": {"kind": "id", "default": "other"},
    "tags": {"kind": "id_list", "weights": "tag_seconds"},
    "duration": {"kind": "number"},
    "stay": {"kind": "number"},
    "rating": {"kind": "number", "bucketize": False},
    "hour": {"kind": "number"},
    "size": {"kind": "vector"},
    "time": {"kind": "timestamp"},
    "device_by_item": {"kind": "cross", "columns": ["device", "item"]},
    "device_by_time": {"kind": "cross", "columns": ["device", "time"]},
}
SETTINGS = {"train.tensorboard": False, "model.hidden": [8], "tables.dim": 2}


def draw(rows, seed=1, *, day=7.0, days=1 / 24):
    """By default, one hour's traffic just after the week of training."""
    rng = np.random.default_rng(seed)
    times = START + (np.linspace(day, day + days, rows, endpoint=False) * DAY).astype(int)
    tags = [[f"tag{n}" for n in rng.choice(9, size, False)] for size in rng.integers(4, size=rows)]

    def holed(values, share):
        return [None if rng.random() < share else value for value in values]

    return {
        "user": [f"secret{n}" for n in rng.integers(300, size=rows)],
        "item": (987_000 + rng.zipf(1.3, rows) % 200).tolist(),
        "session": [f"{seed}-{row // 8}" for row in range(rows)],
        "device": holed(rng.choice(["tv", "phone", "web"], rows).tolist(), 0.2),
        "tags": tags,
        "tag_seconds": [rng.uniform(1, 9, len(some)).tolist() for some in tags],
        "duration": rng.lognormal(10, 1, rows).round().tolist(),
        "stay": (rng.lognormal(8, 1, rows) * (rng.random(rows) < 0.15)).tolist(),
        "rating": holed(rng.choice([0.1, 0.7, 1.3], rows).tolist(), 0.8),
        "hour": (times // 3600 % 24).tolist(),
        "size": rng.uniform(100, 900, (rows, 3)).tolist(),
        "time": times.tolist(),
        "click": rng.integers(2, size=rows).tolist(),
        "watched": rng.uniform(200, 400, rows).tolist(),
    }


def changed(columns, name, change):
    return columns | {name: [None if cell is None else change(cell) for cell in columns[name]]}


def save(columns, path):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def train(data, out, settings=(), **flags):
    settings = SETTINGS | {"features": FEATURES} | dict(settings)
    return lt.train(data, label=["click", "watched"], out=out, settings=settings, **flags)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("drift")
    log = save(draw(6000, 0, day=0, days=7), home / "log.parquet")
    train(log, home / "run", epochs=1, time="time").export(home / "bundle")
    return home


@pytest.fixture(scope="module")
def retrained(home):
    """A warm start on a day whose durations are in seconds, as it was published."""
    columns = changed(draw(2000, 5, days=1), "duration", lambda ms: ms / 1000)
    flags = {"warm_start": home / "run", "publish": home / "next", "epochs": 1}
    train(save(columns, home / "today.parquet"), home / "today", **flags)
    return home / "next"


class Watched:
    """A bundle's window, on a clock that the test moves."""

    def __init__(self, bundle, before=None):
        self.version, self.now = Follower(bundle).current, before.now if before else 0.0
        self.window = DriftWindow(self.version.routes, before and before.window)

    def send(self, columns, seconds=1):
        self.window.add(self.version.prepare(columns).route, columns)
        self.now += seconds
        self.window.advance(self.now)
        return self

    def drift(self):
        return {one.feature: one.drift for one in self.window.figures(self.now)}

    def missing(self):
        return {one.feature: one.missing for one in self.window.figures(self.now)}


@pytest.fixture
def watched(home):
    return Watched(home / "bundle")


@pytest.mark.parametrize("rows", [1, 3, 10, 30, 100, 500, 3000])
def test_an_hour_of_honest_traffic_has_no_drift(home, rows):
    for seed in range(1, 6):
        drift = Watched(home / "bundle").send(draw(rows, seed, day=7 + seed / 5)).drift()
        assert drift.keys() == FEATURES.keys()
        assert max(drift.values()) < QUIET, drift


def test_ordinary_turnover_has_no_drift(watched):
    columns = changed(draw(500), "user", lambda user: user + "new" * (user[-1] in "012"))
    columns = changed(columns, "item", lambda item: item + 1000 * (item % 4 == 0))
    assert max(watched.send(columns).drift().values()) < 0.1


@pytest.mark.parametrize("shared", [False, True])
def test_many_candidates_for_a_few_users_have_no_drift(watched, shared):
    for seed in range(1, 5):
        columns = draw(400, seed)
        own = ("user", "session", "device", "rating", "stay", "tags", "tag_seconds")
        watched.send(columns | {name: columns[name][:1] * (1 if shared else 400) for name in own})
    drift = watched.drift()
    assert max(drift.values()) < QUIET, drift


@pytest.mark.parametrize(
    ("column", "change", "features"),
    [
        ("duration", lambda ms: ms / 1000, {"duration"}),
        ("duration", lambda ms: ms * 1000, {"duration"}),
        ("duration", lambda _: 0, {"duration"}),
        ("stay", lambda ms: ms / 1000, {"stay"}),
        ("rating", lambda share: share * 100, {"rating"}),
        ("hour", lambda hour: 60 * (hour + 1), {"hour"}),
        ("size", lambda size: [size[0], size[1] / 100, size[2]], {"size"}),
        ("tag_seconds", lambda each: [1000 * one for one in each], {"tags"}),
        ("user", str.upper, {"user"}),
        ("user", lambda _: "secret0", {"user"}),
        ("item", "item-{}".format, {"item", "device_by_item"}),
        ("tags", lambda tags: list(map(str.upper, tags)), {"tags"}),
    ],
)
def test_a_wrong_unit_or_spelling_is_drift_of_that_feature_alone(watched, column, change, features):
    for seed in range(1, 61):
        watched.send(changed(draw(40, seed), column, change), 0.2)
    drift = watched.drift()
    assert min(drift.pop(name) for name in features) > LOUD
    assert max(drift.values()) < QUIET, drift


@pytest.mark.parametrize("feature", [name for name in FEATURES if "_by_" not in name])
def test_a_null_for_every_row_shows(watched, feature):
    nulls = dict.fromkeys([feature, *["tag_seconds"] * (feature == "tags")], [None] * 500)
    watched.send(draw(500) | nulls)
    for name in (name for name in FEATURES if feature in name.split("_by_")):
        assert watched.missing()[name] == 1
        assert watched.drift()[name] > LOUD


def test_a_fault_shows_within_a_minute_of_weeks_and_then_clears(watched):
    honest = draw(20)
    for _ in range(500):
        watched.send(honest, 3600)
    for seed in range(100):
        watched.send(draw(20, seed))
    for seed in range(40):
        watched.send(draw(20, seed) | {"duration": [None] * 20})
    assert watched.missing()["duration"] > 0.9
    assert watched.drift()["duration"] > LOUD
    for seed in range(60):
        watched.send(draw(20, seed))
    assert watched.drift()["duration"] < QUIET
    watched.now += 601
    assert watched.drift() == {}


def test_thin_traffic_is_kept_until_it_is_enough(watched):
    for seed in range(50):
        watched.send(changed(draw(1, seed), "duration", lambda ms: ms / 1000), 60)
    assert watched.drift()["duration"] > LOUD


def test_recent_rows_are_judged_anew_by_a_retrained_model(watched, retrained):
    columns = changed(draw(500), "duration", lambda ms: ms / 1000) | {"user": [None] * 500}
    watched.send(changed(columns, "size", lambda size: [one / 100 for one in size]))
    before, after = watched.drift(), Watched(retrained, watched).drift()
    assert after["duration"] < QUIET < LOUD < before["duration"]
    for name in ("user", "size"):
        assert min(before[name], after[name]) > LOUD


def test_a_warm_start_publishes_the_summaries_of_its_own_data(retrained):
    assert Watched(retrained).send(draw(500)).drift()["duration"] > LOUD
    seconds = changed(draw(500), "duration", lambda ms: ms / 1000)
    assert max(Watched(retrained).send(seconds).drift().values()) < QUIET


def test_an_online_run_publishes_its_summaries_after_a_restart_too(tmp_path):
    flags = {"follow": True, "publish": tmp_path / "bundle"}
    summaries = []
    for seed in (2, 3):
        save(draw(1200, seed, days=1), tmp_path / "log" / f"{seed}.parquet")
        train(tmp_path / "log", tmp_path / "run", {"online.stop_when_idle": 0.2}, **flags)
        version = Follower(tmp_path / "bundle").current
        summaries.append((version.number, version.layout.summaries))
    assert summaries[0][0] < summaries[1][0]
    assert summaries[0][1] == summaries[1][1]
    nulls = draw(500) | {"duration": [None] * 500}
    assert Watched(tmp_path / "bundle").send(nulls).drift()["duration"] > LOUD


def test_the_summaries_hold_no_id_and_are_no_part_of_the_config(home):
    stored = (home / "run" / "summaries.json").read_text()
    layout = json.loads((home / "bundle" / "v00000001" / "layout.json").read_text())
    assert layout["summaries"] == json.loads(stored)["features"]
    assert not any(word in stored for word in ("secret", "9870", "9871", "phone", "tag1"))
    assert len(stored) < 1000 * len(FEATURES)
    for name in ("config.toml", "start.json"):
        assert "histograms" not in (home / "run" / name).read_text()


def test_a_run_that_resumes_has_its_summaries_and_the_same_settings(home):
    start = RunFolder(home / "run").read_start()
    config = start.config.model_copy(update={"data": start.config.data.with_summaries({})})
    assert differences(start.config, config) == []
    assert with_first_choices(start.config, config).data.summaries.keys() == FEATURES.keys()


def test_rows_that_training_skips_are_not_counted_as_missing(tmp_path):
    lines = [f"{n % 2},{'oops' if n % 5 == 0 else '' if n % 5 == 1 else n}" for n in range(500)]
    (log := tmp_path / "log.csv").write_text("\n".join(["y,x", *lines]))
    options = DataOptions(labels=["y"], skip_bad_rows=True)
    found = resolve(options, options.open(str(log)), {"x": Number()})
    assert found.options.summaries["x"].missing == 0.25


def test_damaged_summaries_are_named(home, tmp_path):
    run = shutil.copytree(home / "run", tmp_path / "run")
    (run / "summaries.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"summaries\.json is damaged"):
        list(export_run(run, tmp_path / "bundle"))


def samples(client, name, by, **labels):
    families = text_string_to_metric_families(client.send("/metrics")[1].decode())
    every = (one for family in families for one in family.samples if one.name == f"longtail_{name}")
    return {one.labels[by]: one.value for one in every if labels.items() <= one.labels.items()}


def predict(client, columns):
    status, answer = client.send("/predict", {"rows": pa.table(columns).to_pylist()})
    assert status == 200, answer
    return answer


def test_a_server_shows_outputs_missing_shares_and_drift_through_a_full_version(home, tmp_path):
    bundle = shutil.copytree(home / "bundle", tmp_path / "bundle")
    columns = changed(draw(500), "duration", lambda ms: ms / 1000) | {"user": [None] * 500}
    with serving(bundle) as server:
        client = Client(server.url)
        assert samples(client, "output_count", "output") == {"click": 0, "watched": 0}
        assert samples(client, "drift", "feature") == {}
        outputs = predict(client, columns)["outputs"]
        for name, values in outputs.items():
            buckets = samples(client, "output_bucket", "le", output=name)
            assert buckets == {le: np.sum(np.array(values) <= float(le)) for le in buckets}
            assert samples(client, "output_sum", "output")[name] == pytest.approx(sum(values))
            assert ("300.0" in buckets) == (name == "watched")
        list(export_run(home / "run", bundle))
        until(lambda: client.metric("longtail_model_version") == 2)
        predict(client, draw(1))
        assert samples(client, "output_count", "output") == {"click": 501, "watched": 501}
        trained = samples(client, "training_missing_share", "feature")
        expected = {"device": 0.2, "device_by_item": 0.2, "device_by_time": 0.2}
        expected = dict.fromkeys(FEATURES, 0) | expected | {"tags": 0.25, "rating": 0.8}
        assert trained == pytest.approx(expected, abs=0.02)
        missing = samples(client, "missing_share", "feature")
        assert missing == pytest.approx(expected | {"user": 1}, abs=0.06)
        drift = samples(client, "drift", "feature")
        assert {name for name in drift if drift[name] > QUIET} == {"duration", "user"}


def test_traffic_is_counted_unscraped_and_through_deltas_with_no_summaries(bundle, monkeypatch):
    added, add = threading.Event(), DriftWindow.add
    monkeypatch.setattr(DriftWindow, "add", lambda *arguments: (add(*arguments), added.set()))
    with serving(bundle.path) as server:
        client = Client(server.url)
        client.send("/predict", {"rows": [ROW | {"price": 0}, ROW | {"price": None, "tags": []}]})
        assert added.wait(60)
        bundle.publish({"ann": 2})
        until(lambda: client.metric("longtail_model_version") == 2)
        shared = {"user": None, "tags": ["red"], "price": 1}
        client.send("/predict", {"rows": [{"item": 7}, {"item": None}], "shared": shared})
        missing = samples(client, "missing_share", "feature")
        assert missing == {"user": 0.5, "item": 0.25, "tags": 0.25, "price": 0.25}
        assert samples(client, "output_bucket", "le")["50.0"] == 1
        assert samples(client, "output_count", "output") == {"score": 4}
        assert samples(client, "drift", "feature") == {}


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.user = lt.nn.Embedding(lt.Table(2))

    def forward(self, user, count):
        return self.user(user).sum(1) - count.float()


def test_a_model_of_ones_own_has_missing_shares_and_negative_outputs(tmp_path):
    example = torch.tensor([1, 2]), torch.tensor([3, 4])
    lt.export(Own(), tmp_path / "b", features=["user", "count"], example=example, outputs=["x"])
    with serving(tmp_path / "b") as server:
        client = Client(server.url)
        predict(client, {"user": [1, None, None, 2], "count": [0, 7, None, 30]})
        assert samples(client, "missing_share", "feature") == {"user": 0.5, "count": 0.25}
        assert samples(client, "output_bucket", "le")["-5.0"] == 2
        assert samples(client, "output_sum", "output") == {"x": -37}


def test_a_released_run_and_its_bundle_have_missing_shares_and_no_drift(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "training" / "format1.zip", tmp_path)
    list(export_run(tmp_path / "finished", tmp_path / "again"))
    for bundle in ("bundle", "again"):
        with serving(tmp_path / bundle) as server:
            client, columns = Client(server.url), lt.Predictor(tmp_path / bundle).columns
            predict(client, {name: [None] for name in columns})
            assert set(samples(client, "missing_share", "feature").values()) == {1}
            assert samples(client, "output_count", "output") == {"click": 1}
            assert samples(client, "drift", "feature") == {}


def test_requests_beyond_the_share_of_time_are_not_kept_but_their_outputs_count(watched):
    traffic, routes, columns = Traffic(), watched.version.routes, draw(500)
    route = watched.version.prepare(columns).route

    def send(columns):
        traffic.asked(routes, route, columns)
        traffic.answered({"click": np.zeros(2, np.float32), "vector": np.zeros((2, 4))})
        traffic.digest(routes, share=0)

    for _ in range(2000):
        send(columns)
    before = traffic.figures()
    send(columns | {"user": [None] * 500})
    assert traffic.figures() == before != []
    assert next(traffic.distributions(routes.layout)).buckets[-1][1] == 4002
