"""Online training, on a folder that grows and on Kafka."""

import contextlib
import json
import random
import signal
import time

import numpy as np
import pandas as pd
import pytest
from plain.broker import Broker
from sklearn.metrics import roc_auc_score
from training import forking

import longtail as lt
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.evaluation.runs import TrainedRun

SMALL = {"model.hidden": [16], "tables.dim": 4, "train.tensorboard": False, "online.wait": 0.05}
FLAGS = "--label click --batch-size 50 --set model.hidden=[16] --set train.validate_every=2"


def log(start, stop):
    """Numbered rows, whose clicks follow the item."""
    rng = np.random.default_rng(start)
    item = rng.integers(20, size=stop - start)
    click = (rng.random(len(item)) < np.where(item % 2, 0.8, 0.2)).astype(int)
    return pd.DataFrame(
        {"click": click, "item_id": item, "visitor_id": np.arange(start, stop) // 2}
    )


def follow(folder, out, settings=(), **flags):
    settings = SMALL | {"online.stop_when_idle": 0} | dict(settings)
    return lt.train(folder, label="click", out=out, follow=True, settings=settings, **flags)


def counts(run):
    rows = lt.tables(TrainedRun(run).model)["visitor_id"].to_arrow()
    return dict(zip(rows["key"].to_pylist(), rows["count"].to_pylist(), strict=True))


def lines(run, kind):
    text = (run / "metrics.jsonl").read_text() if (run / "metrics.jsonl").exists() else ""
    whole = map(json.loads, text[: text.rfind("\n") + 1].splitlines())
    return [line for line in whole if line["kind"] == kind]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "log").mkdir()
    log(0, 2000).to_csv(folder / "0.csv", index=False)
    return folder


def test_it_learns_and_each_batch_is_scored_before_it_is_trained_on(folder, tmp_path):
    run = follow(folder, tmp_path / "run", batch_size=100)
    assert run.metrics["click"]["auc"] > 0.7
    new = log(2000, 2100)
    before = run.predict(new)["click"].to_numpy()
    new.to_parquet(folder / "1.parquet")
    run = follow(folder, tmp_path / "run", batch_size=100)
    *_, last = measured = lines(tmp_path / "run", "online")
    assert [line["rows"] for line in measured] == [1600, 400, 100]
    assert last["metrics"]["click"]["auc"] == pytest.approx(roc_auc_score(new.click, before))
    assert last["metrics"]["click"]["calibration"] == pytest.approx(
        before.mean() / new.click.mean()
    )
    assert not np.allclose(run.predict(new)["click"].to_numpy(), before)
    assert "the last 2,100 rows" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_single_row_is_trained_on_and_counts_as_one_row(folder, tmp_path, micro_batches):
    settings = {"train.micro_batches": micro_batches, "optimizer.wide": {"name": "sgd", "lr": 1}}
    model = TrainedRun(follow(folder, tmp_path / "run", settings, batch_size=100)).model
    with open(folder / "0.csv", "a") as file:
        file.write("1,0,777777\n")
    after = TrainedRun(follow(folder, tmp_path / "run", settings, batch_size=100)).model
    assert 0 < lt.tables(after)["visitor_id.wide"].lookup([777777]).item() < 1 / 100
    statistics = [name for name in model.net.state_dict() if "running" in name]
    assert statistics
    assert all(model.net.state_dict()[n].equal(after.net.state_dict()[n]) for n in statistics)


def test_stopping_anywhere_in_a_backlog_changes_nothing(folder, configure, interrupt, tmp_path):
    log(2000, 2330).to_parquet(folder / "1.parquet")
    log(2330, 2600).to_json(folder / "2.jsonl", orient="records", lines=True)
    online = ["online={follow=true,stop_when_idle=0}", "train.validate_every=4"]
    config = configure(f"data.train={folder}", "data.valid=[]", "model.hidden=[16]", *online)
    for steps in (1, 7, 1):
        interrupt(config, tmp_path / "run", steps)
    whole, run = (lt.train(settings=config.written(), out=tmp_path / n) for n in ("whole", "run"))
    assert (run.step, run.metrics) == (whole.step, whole.metrics)
    assert run.predict(log(0, 2600)).equals(whole.predict(log(0, 2600)))


@pytest.mark.parametrize(
    "change",
    [
        {"data.regression": "click"},
        {"data.rates.click": 0.01},
        {"model.user": ["item_id"], "model.item": ["visitor_id"]},
    ],
)
def test_a_change_to_what_was_inferred_is_refused(folder, tmp_path, change):
    towers = {"model.name": "dssm", "model.user": ["visitor_id"]}
    first = follow(folder, tmp_path / "run", towers)
    with pytest.raises(InvalidValueError, match=f"other settings:\n  {next(iter(change))}: was"):
        follow(folder, tmp_path / "run", towers | change)
    assert lt.train(config=tmp_path / "run/config.toml", out=tmp_path / "run") == first


@pytest.mark.parametrize("source", ["folder", "kafka"])
def test_killed_while_rows_arrive_it_trains_on_each_once(tmp_path, source):
    run, out, rng = tmp_path / "run", tmp_path / "out", random.Random(0)
    with contextlib.closing(Broker()) as broker:
        (folder := tmp_path / "log").mkdir()

        def send(start, stop):
            if source == "kafka":
                broker.send("clicks", log(start, stop).to_dict("records"))
            else:
                log(start, stop).to_csv(folder / "log.csv", mode="a", header=not start, index=False)

        send(0, 1000)
        data = [broker.url("clicks")] if source == "kafka" else [folder, "--follow"]
        command = ["train", *data, *FLAGS.split(), "--out", run, "--checkpoint-every", 3]
        for start in range(1000, 2500, 500):
            process = forking.start(command, out)
            wait_until(lambda: has_trained(run, start - 400), out)  # noqa: B023
            send(start, start + 500)
            time.sleep(rng.uniform(0, 0.5))
            process.kill()
            process.join()
        process = forking.start([*command, "--set", "online.stop_when_idle=0"], out)
        process.join(60)
    assert process.exitcode == 0, out.read_text()
    assert counts(run) == dict.fromkeys(range(1250), 2)
    assert sum(line["rows"] for line in lines(run, "online")) == 2500


@pytest.mark.parametrize("skip", [False, True])
def test_a_topic_of_avro_is_named(tmp_path, skip):
    with contextlib.closing(Broker()) as broker:
        broker.send("avro", [b"\x00\x00\x00\x00\x01\x02\x08"] * 8)
        flags = {"settings": {"online.stop_when_idle": 0}, "skip_bad_rows": skip}
        with pytest.raises(InvalidValueError, match="registry's frame around Avro"):
            lt.train(broker.url("avro"), label="click", out=tmp_path, **flags)


def has_trained(run, samples):
    return any(line["samples"] >= samples for line in lines(run, "train"))


def wait_until(condition, out):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, out.read_text()
        time.sleep(0.01)


def test_it_waits_for_its_first_rows_and_a_signal_ends_an_idle_run(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    (folder := tmp_path / "log").mkdir()
    process = forking.start(["train", folder, "--follow", *FLAGS.split(), "--out", run], out)
    wait_until(lambda: "Waiting for the first rows" in out.read_text(), out)
    log(0, 1200).to_parquet(folder / "first.parquet")
    wait_until(lambda: has_trained(run, 1200), out)
    process.terminate()
    process.join(60)
    assert process.exitcode == 128 + signal.SIGTERM
    assert counts(run) == dict.fromkeys(range(600), 2)


def test_a_bad_row_stops_the_run_until_it_may_be_skipped(folder, tmp_path):
    follow(folder, tmp_path / "run")
    (folder / "1.csv").write_text("click,item_id,visitor_id\n1,1,5000\nperhaps,1,5001\n")
    with pytest.raises(InvalidValueError, match=r"1\.csv, line 3, column 'click'"):
        follow(folder, tmp_path / "run")
    with pytest.warns(LongtailWarning, match="skipping"):
        follow(folder, tmp_path / "run", skip_bad_rows=True)
    assert max(counts(tmp_path / "run")) == 5000
    assert lines(tmp_path / "run", "online")[-1]["skipped"] == 1


def test_a_last_line_without_a_break_is_not_left_out_in_silence(folder, tmp_path):
    with open(folder / "0.csv", "a") as file:
        file.write("1,1,5000")
    with pytest.warns(LongtailWarning, match="line 2002 has no end yet"):
        assert max(counts(follow(folder, tmp_path / "run"))) == 999


def test_a_batch_run_goes_on_online_from_the_latest_rows(folder, tmp_path):
    settings = {"model.hidden": [16], "tables.dim": 4, "train.tensorboard": False}
    daily = lt.train(folder, label="click", out=tmp_path / "daily", epochs=1, settings=settings)
    live = follow(folder, tmp_path / "run", {"online.start": "latest"}, warm_start=daily)
    assert (live.step, counts(live)) == (0, counts(daily))
    log(2000, 2010).to_parquet(folder / "1.parquet")
    follow(folder, tmp_path / "run", {"online.start": "latest"}, warm_start=daily)
    assert counts(live) == counts(daily) | dict.fromkeys(range(1000, 1005), 2)


def test_features_from_a_few_rows_are_warned_of(tmp_path):
    (folder := tmp_path / "log").mkdir()
    with pytest.raises(InvalidValueError, match="has no rows yet"):
        follow(folder, tmp_path / "run")
    log(0, 40).to_parquet(folder / "0.parquet")
    with pytest.warns(LongtailWarning, match="fitted to only 40 rows"):
        follow(folder, tmp_path / "run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"valid": "more.csv"}, "takes no --valid"),
        ({"epochs": 2}, "sees each row once"),
        ({"batch_size": 7}, "train.batch_size: was 1024, is now 7"),
        ({"settings": {"features.item_id.kind": "number"}}, "item_id.kind: was 'id'"),
    ],
)
def test_what_does_not_suit_the_run_is_refused(folder, tmp_path, flags, message):
    follow(folder, tmp_path / "run")
    with pytest.raises(InvalidValueError, match=message):
        follow(folder, tmp_path / "run", **flags)
