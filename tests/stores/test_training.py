"""Whole runs whose data, checkpoints and bundle are in an object store."""

import functools
import json
import os
import signal

import pytest
from plain.object_store import connect_impatiently
from serving.handmade import until
from training import forking
from training.test_online import log

import longtail as lt
from longtail.errors import InvalidValueError

FLAGS = "--label click --model lr --set train.tensorboard=false --set train.compile=false"


@pytest.fixture
def start(store, tmp_path):
    """Starts `longtail train`. The process has `said()`, its output so far."""
    processes = []

    def start(arguments):
        out, prepare = tmp_path / "out", functools.partial(connect_impatiently, store.connect)
        processes.append(
            process := forking.start(f"train {FLAGS} {arguments}".split(), out, prepare)
        )
        process.said = out.read_text
        return process

    yield start
    for process in processes:
        process.kill()


def add(store, url, first, last):
    store.client.pipe(url, log(first, last).to_csv(index=False).encode())


def ended(process, status):
    process.join(60)
    assert process.exitcode == status, process.said()
    assert "Traceback" not in process.said()
    return process.said()


def test_a_live_run_outlasts_an_outage_under_a_policy_for_its_prefix(store, bucket, start):
    def knows(visitor):
        assert trainer.is_alive(), trainer.said()
        if not store.client.glob(f"{root}/bundle/*/manifest.json"):
            return False
        rows = [{"day": 1, "item_id": 1, "visitor_id": each} for each in (visitor, -1)]
        with lt.Predictor(f"{root}/bundle") as predictor:
            return len({*predictor.predict(rows)["click"].tolist()}) == 2

    add(store, f"{(root := f'{bucket}/team')}/logs/day=1/a.csv", 0, 1200)
    with store.failing(403, lambda line: "team" not in line):
        trainer = start(f"{root}/logs --follow --out {root}/run --publish {root}/bundle")
        until(lambda: knows(599))
    with store.failing("reset"):
        add(store, f"{root}/logs/day=1/b.csv", 1200, 1500)
        until(lambda: "waiting for the store" in trainer.said())
    until(lambda: knows(749))
    trainer.terminate()
    ended(trainer, 128 + signal.SIGTERM)
    lines = map(json.loads, store.client.cat(f"{root}/run/metrics.jsonl").splitlines())
    assert sum(line["rows"] for line in lines if line["kind"] == "online") == 1500


def test_a_checkpoint_waits_for_the_store_until_a_signal_comes(store, bucket, start, tmp_path):
    log(0, 2000).to_csv(tmp_path / "log.csv", index=False)
    command = f"{tmp_path}/log.csv --epochs 1 --out {bucket}/run"
    with store.failing(503, lambda line: store.faults or "dense" in line):
        trainer = start(command)
        until(lambda: "waiting for the store" in trainer.said())
        trainer.terminate()
        assert "run the same command to carry on" in ended(trainer, 2)
    with store.failing(503, lambda line: store.faults or "dense" in line):
        trainer = start(command)
        until(lambda: "waiting for the store" in trainer.said())
    ended(trainer, 0)
    assert store.client.exists(f"{bucket}/run/result.json")


def test_a_signal_saves_a_run_whose_data_is_out_of_reach(store, bucket, start, tmp_path):
    add(store, f"{bucket}/a.csv", 0, 1200)
    trainer = start(f"{bucket} --follow --out {tmp_path}/run")
    until(lambda: list(tmp_path.glob("run/checkpoints/*/manifest.json")))
    with store.failing("reset"):
        until(lambda: "waiting for the store" in trainer.said())
        trainer.terminate()
        assert "Stopped by SIGTERM, and saved" in ended(trainer, 128 + signal.SIGTERM)


def test_ctrl_c_ends_the_wait_of_the_threads_that_read(store, bucket, start, tmp_path):
    def fetches_the_middle(line):
        """As only the thread that takes the file's fingerprint does."""
        return line.endswith(f"bytes={size // 2}-{size // 2 + (256 << 10) - 1}")

    add(store, f"{bucket}/a.csv", 0, 60_000)
    size = store.client.size(f"{bucket}/a.csv")
    with store.failing("reset", fetches_the_middle):
        trainer = start(f"{bucket}/a.csv --out {tmp_path}/run")
        until(lambda: "waiting for the store" in trainer.said())
        os.kill(trainer.pid, signal.SIGINT)
        ended(trainer, 128 + signal.SIGINT)


@pytest.mark.parametrize(("data", "out"), [("logs/", "logs/run"), ("logs", "logs/run/")])
def test_a_run_may_not_be_among_its_data_whatever_the_slashes(bucket, data, out):
    with pytest.raises(InvalidValueError, match="would be read as data"):
        lt.train(f"{bucket}/{data}", label="click", out=f"{bucket}/{out}")
