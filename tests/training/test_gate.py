"""What is live only changes for a reason."""

import itertools
import json
import shutil
import signal
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from plain.ranks import on_ranks
from plain.runs import signal_in_step
from plain.shop import Shop, coin, visits
from serving.handmade import Client, serving, until
from sklearn.metrics import roc_auc_score
from training import forking

import longtail as lt
from longtail.bundle.directory import Bundle
from longtail.bundle.rollback import release, roll_back
from longtail.errors import LongtailWarning
from longtail.models.schema import Task
from longtail.run.folder import RunFolder
from longtail.signals import Interrupted
from longtail.training.publishing import schedule
from longtail.training.publishing.ranking import Ranking, moved

pytestmark = pytest.mark.filterwarnings("ignore:the model of step .* is held back")

TEST = visits(6000, 99)
FAULTS = {
    "zeros": lambda log: 0,
    "ones": lambda log: 1,
    "flipped": lambda log: 1 - log.click,
    "shuffled": lambda log: np.random.default_rng(0).permutation(log.click),
    "another column": lambda log: log.item_id % 2,
}


class Live(Shop):
    """A folder that grows, a bundle, and runs that publish after every step."""

    def add(self, log, folder="log"):
        self.save(log, f"{folder}/{next(self._numbers):03}.csv")

    def follow(self, name="live", folder="log", settings=None, **flags):
        online = {"online.stop_when_idle": 0, "online.wait": 0, "train.batch_size": 512}
        flags = {"follow": True, "out": self.folder / name, "publish_every": 0} | flags
        return self.train(self.folder / folder, online | (settings or {}), **self._flags(flags))

    def publish(self, log, settings=None, **flags):
        return RunFolder(self.train(log, settings, **self._flags(flags))).read_result()

    @property
    def bundle(self):
        return Bundle(self.folder / "bundle")

    def served(self, version=None, test=TEST):
        with lt.Predictor(self.folder / "bundle", version=version) as predictor:
            return roc_auc_score(test.click, predictor.predict(test)["click"])

    def held(self, name="live"):
        lines = map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["kind"] == "held"]

    def _flags(self, flags):
        return {"publish": self.folder / "bundle"} | flags


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """A good online run and its bundle, which tests restore in place."""
    live = Live(tmp_path_factory.mktemp("gate") / "live")
    live.folder.mkdir()
    live.add(visits(20_000))
    live.follow(publish_every=100)
    return live, shutil.copytree(live.folder, live.folder.with_name("copy"))


@pytest.fixture
def live(started):
    live, copy = started
    shutil.rmtree(live.folder)
    shutil.copytree(copy, live.folder)
    assert live.served() > 0.76
    return live


@pytest.fixture
def by_steps(monkeypatch):
    """Makes `publish_every` count steps, so that a machine's speed cannot change the versions."""
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=itertools.count().__next__))


def test_the_lift_is_the_auc_less_a_half():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=500).round(1)
    labels = coin(rng, scores - 1)
    assert Ranking(scores, labels).lift + 0.5 == pytest.approx(roc_auc_score(labels, scores))


@pytest.mark.parametrize(
    ("now", "served", "held"),
    [
        ([0.2, 0.5], [0.5, 0.5], "click"),
        ([0.5, 0.9], [0.5, 0.2], "buy"),
        ([0.2, 0.5], [0.001, 0.5], None),  # It is still off, but less so.
        ([0.3, 0.5], [0.35, 0.01], None),  # One label is off, and the other has moved to its rate.
    ],
)
def test_a_mean_score_may_move_towards_the_labels_rate(now, served, held):
    now, served, labels = np.float32([now] * 2), np.float32([served] * 2), np.eye(2)
    objection = moved([Task("click"), Task("buy")], now, served, "rows", labels)
    assert (objection and objection.figures["label"]) == held


@pytest.mark.parametrize("fault", FAULTS)
def test_broken_labels_never_lower_the_served_auc(live, fault):
    good, log = live.served(), visits(10_000, 1)
    live.add(log.assign(click=FAULTS[fault](log)))
    with pytest.warns(LongtailWarning, match="is held back"):
        run = live.follow()
    assert min(map(live.served, live.bundle.versions())) > good - 0.02
    held = live.held()
    assert [line["count"] for line in held] == list(range(1, len(held) + 1))
    assert held[-1]["label"] == "click"
    assert live.test(run, TEST) > good - 0.02  # The run's own model is the last good one.
    newest = live.bundle.latest()
    live.follow()
    assert live.bundle.latest() == newest


def test_a_run_goes_on_from_its_last_good_model_and_anyway_overrides(live):
    good, log = live.served(), visits(20_000, 1)
    live.add(log.assign(click=1 - log.click))
    live.follow(publish_every=100)
    shutil.copytree(live.folder, other := live.folder.with_name("other"), dirs_exist_ok=True)
    live.follow(publish_anyway=True)
    assert live.served() < 0.5
    shutil.rmtree(live.folder)
    shutil.copytree(other, live.folder)
    live.add(visits(3000, 2).assign(user_id=lambda rows: rows.user_id.where(rows.index > 9, 777)))
    newest = live.bundle.latest()
    live.follow(from_last_good=True)
    assert live.bundle.latest() > newest
    assert live.served() > good - 0.01
    rows = {"user_id": [777, 778], "item_id": 1}
    assert np.ptp(lt.Predictor(live.folder / "bundle").predict(rows)["click"]) > 0


def test_a_restart_without_publishing_keeps_the_last_good_model(live):
    good, log = live.served(), visits(10_000, 1)
    live.add(log.assign(click=1 - log.click))
    live.follow(publish_every=100)
    assert live.test(live.follow(publish=None, publish_every=None), TEST) > good - 0.02
    live.follow()
    assert "older rows" in live.held()[-1]["reason"]


def test_publishing_starts_again_by_itself_once_the_labels_are_mended(live, by_steps):
    good = live.served()
    live.add(visits(5000, 1).assign(click=0))
    live.add(visits(40_000, 2))
    run = live.follow(publish_every=8)
    assert live.served() == pytest.approx(live.test(run, TEST), abs=1e-4)
    assert live.served() > good - 0.01
    assert live.held()


def drifting(rows):
    """Each id's effect turns slowly into another, and the rate falls."""
    log, rng = visits(rows), np.random.default_rng(1)
    turn = np.linspace(0, np.pi / 2, rows)
    first, last = (e[log.user_id] + e[150 + log.item_id] for e in rng.normal(size=(2, 230)))
    return log.assign(click=coin(rng, first * np.cos(turn) + last * np.sin(turn) - turn))


@pytest.mark.parametrize("kind", ["drift", "new ids"])
def test_an_honest_stream_is_never_held_back(tmp_path, by_steps, kind):
    live, log = Live(tmp_path), drifting(50_000) if kind == "drift" else visits(40_000)
    if kind == "new ids":
        log.loc[20_000:, ["user_id", "item_id"]] += 1000
    live.add(log)
    live.follow(publish_every=4)
    assert len(live.bundle.versions()) > 5
    assert not live.held()
    assert live.served(test=log[-3000:]) > 0.75


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize("fault", ["cold", "diverged", "no item", "zeros", "flipped", "shuffled"])
def test_a_bad_run_does_not_replace_a_good_model(live, fault, online):
    log, newest = visits(1200 if fault == "cold" else 8000, 1), live.bundle.latest()
    log = log.assign(click=FAULTS[fault](log)) if fault in FAULTS else log
    log = visits(30_000, 1).assign(item_id=None) if fault == "no item" else log
    settings = {"optimizer.dense.lr": 30, "optimizer.tables.lr": 300} if fault == "diverged" else {}
    with warnings.catch_warnings(action="ignore", category=LongtailWarning):
        if online:
            live.add(log, "other")
            live.follow("new", "other", settings)
        else:
            assert live.publish(log, settings, out=live.folder / "new", epochs=3).objection
    assert live.held("new")
    assert live.bundle.latest() == newest


def test_a_finished_run_that_was_held_back_can_be_published_anyway(live):
    good, flags = live.served(), {"out": live.folder / "new", "epochs": 1}
    log = live.save(visits(600, 1))
    assert live.publish(log, **flags).held_back == 1
    live.publish(log, publish_anyway=True, **flags)
    assert live.served() < good - 0.05


def test_a_diverged_run_is_not_even_the_first_version(tmp_path):
    live, settings = Live(tmp_path), {"optimizer.dense.lr": 30, "optimizer.tables.lr": 300}
    with warnings.catch_warnings(action="ignore", category=LongtailWarning):
        result = live.publish(visits(4000), settings, epochs=1)
    assert "diverged" in result.objection
    assert not live.bundle.versions()


def priced(rows, seed):
    log, rng = visits(rows, seed), np.random.default_rng(seed + 50)
    price = rng.normal(size=rows).round(2)
    return log.assign(price=price, click=coin(rng, 2 * log.click - 1 + 2 * price))


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize("better", [False, True])
def test_a_model_is_judged_by_its_own_columns(tmp_path, online, better):
    live, with_price, without = Live(tmp_path), {}, {"ignore": "price"}
    old, new = (without, with_price) if better else (with_price, without)
    live.train(priced(8000, 0), epochs=4, **old).export(tmp_path / "bundle")
    if online:
        live.add(priced(12_000, 1))
        live.follow(publish_every=100, **new)
    else:
        live.publish(priced(12_000, 1), epochs=4, **new)
    assert live.bundle.latest() == 1 + better
    assert live.served(test=priced(3000, 2)) > 0.8


def test_the_same_data_trained_again_replaces_a_model_that_has_learned_it(tmp_path):
    live = Live(tmp_path)
    log = live.save(visits(40_000, users=3000))
    live.train(log, {"optimizer.auto_shrink": False}).export(tmp_path / "bundle")
    assert not live.publish(log, {"tables.dim": 8}).objection
    assert live.bundle.latest() > 1


def test_a_warm_start_publishes_its_first_row_but_not_what_broken_ones_teach(live):
    good, newest = live.served(), live.bundle.latest()
    live.add(pd.DataFrame({"user_id": [777], "item_id": 1, "click": 1}), "other")
    live.follow("new", "other", warm_start=live.folder / "live")
    assert live.bundle.latest() > newest
    live.add(visits(10_000, 1).assign(click=0), "other")
    live.follow("new", "other", warm_start=live.folder / "live")
    assert live.held("new")
    assert min(map(live.served, live.bundle.versions())) > good - 0.02


def test_a_regression_label_is_guarded_too(tmp_path):
    live, log = Live(tmp_path), priced(30_000, 0)
    log = log.assign(click=100 + 30 * log.price + 10 * log.click).drop(columns="item_id")
    live.add(log[:20_000])
    live.follow(publish_every=100)
    assert not live.held()
    live.add(log[20_000:].assign(click=0))
    live.follow()
    scores = lt.Predictor(tmp_path / "bundle").predict(log[:2000])["click"]
    assert live.held()
    assert np.corrcoef(scores, log.click[:2000])[0, 1] > 0.95
    assert scores.mean() > 80


def follow_as_a_rank(rank, size, folder):
    with warnings.catch_warnings(action="ignore", category=LongtailWarning):
        Live(folder).follow("new", "other", warm_start=folder / "live")


def test_several_ranks_agree_on_what_is_held_back(live):
    good, newest = live.served(), live.bundle.latest()
    live.add(visits(6000, 1), "other")
    live.add(visits(6000, 2).eval("click = 1 - click"), "other")
    on_ranks(2, follow_as_a_rank, live.folder)
    assert live.bundle.latest() > newest
    assert live.held("new")
    assert live.served() > good - 0.02


def test_a_rollback_holds_against_a_restarted_trainer_until_it_is_released(live):
    good, log = live.served(version := live.bundle.latest()), visits(20_000, 1)
    live.add(log.assign(click=1 - log.click))
    live.follow(publish_every=100, publish_anyway=True)
    roll_back(live.folder / "bundle", version)
    with pytest.warns(LongtailWarning, match=f"rolled back to version {version}.*--release"):
        live.follow(publish_anyway=True)
    assert live.served() == good
    release(live.folder / "bundle")
    live.follow()
    assert live.served() == good  # The gate has its say again.
    live.follow(publish_anyway=True)
    assert live.served() < 0.5


def test_a_rollback_goes_to_the_last_finished_run_even_of_as_many_steps(tmp_path):
    live = Live(tmp_path)
    log, flags = live.save(visits(3000)), {"epochs": 1, "publish_anyway": True}
    live.publish(log, **flags)
    other = {"optimizer.tables.lr": 0.5}
    with signal_in_step(3), pytest.raises(Interrupted):
        live.publish(log, other, out=tmp_path / "second", **flags)
    live.publish(log, other, out=tmp_path / "second", **flags)
    first, stopped, last = (one.origin for one in live.bundle.manifests().values())
    assert first.step == last.step
    assert first.run != stopped.run == last.run
    assert roll_back(tmp_path / "bundle").origin.same_as == 1


def test_a_running_trainer_and_server_go_through_a_fault_a_rollback_and_its_release(live):
    bundle, out = live.folder / "bundle", live.folder / "out"
    first, good = live.bundle.latest(), live.served()
    flags = ["--config", live.folder / "live/config.toml", "--out", live.folder / "live"]
    flags += ["--set", "online.stop_when_idle=1000", "--publish-every", 0.1]
    trainer = forking.start(["train", *flags], out)
    with serving(bundle) as server:
        send, rows = Client(server.url).send, TEST[["user_id", "item_id"]].to_dict("records")

        def served():
            answer = send("/predict", {"rows": rows})[1]
            return answer["version"], roc_auc_score(TEST.click, answer["outputs"]["click"])

        until(lambda: served()[0] > first, 60)
        added = roll_back(f"{bundle}@{first}").version
        until(lambda: served() == (added, pytest.approx(good, abs=1e-6)))
        live.add(visits(2000, 1))
        until(lambda: "is rolled back" in out.read_text())
        assert live.bundle.latest() == added
        release(bundle)
        until(lambda: served()[0] > added + 1)
        live.add(visits(10_000, 2).assign(click=0))
        until(lambda: "is held back" in out.read_text())
        assert served()[1] > good - 0.02
    trainer.terminate()
    trainer.join(60)
    assert trainer.exitcode == 128 + signal.SIGTERM
