"""Whole runs with `--ray`, on actors that are threads. test_ray.py has real processes."""

import collections
import contextlib
import itertools
import json
import signal
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from plain.cluster import Threads

import longtail as lt
from longtail.distributed.servers import cluster
from longtail.errors import InvalidValueError, LongtailWarning, StateError, StorageError
from longtail.evaluation.runs import TrainedRun
from longtail.run.folder import RunFolder
from longtail.signals import Interrupted
from longtail.table import snapshot
from longtail.table.state import state_of
from longtail.training.ray.actors import Worker
from longtail.training.step.local import LocalBackend
from longtail.training.trainer import train

FEW = "data.ignore=['item_id', 'category', 'price']"
SMALL = (FEW, "model.hidden=[16]", "model.dropout=0", "tables.dim=4")
RAY = "ray.address=local"
IN_TURN = (RAY, "ray.workers=1", "ray.servers=2", "ray.staleness=0")
# No validation until the end, so the best model is the last.
ON_RAY = (RAY, "ray.workers=3", "ray.servers=2", "train.validate_every=1000", "train.compile=false")


@pytest.fixture
def threads(monkeypatch):
    with Threads() as actors:
        monkeypatch.setattr(cluster, "connected", lambda *_: contextlib.nullcontext(actors))
        yield actors


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def lines(run, kind):
    every = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in every if line["kind"] == kind]


def counts(run, feature="device"):
    """How often each id was trained on."""
    return sorted(TrainedRun(run).model.tables_of(feature)[0].to_arrow()["count"].to_pylist())


def occurrences(logs):
    found = collections.Counter(pyarrow.csv.read_csv(logs / "train.csv")["device"].to_pylist())
    return sorted(found.values())


def on_call(name, method, number, action):
    """Meddles once, before that actor's `number`th such call."""
    counter = itertools.count(1)

    def meddle(actor, called, arguments):
        if (actor.name, called) == (name, method) and next(counter) == number:
            action(actor, *arguments)

    return meddle


def everything(run):
    folder = RunFolder(run)
    folder.load_best(
        config := folder.read_config(), (own := LocalBackend(config)).model, own.optimizers
    )
    state = {name: value.numpy() for name, value in own.model.net.state_dict().items()}
    for number, moments in own.optimizers[-1].state_dict()["state"].items():
        state |= {f"{number} {name}": value.numpy() for name, value in moments.items()}
    for name, table in lt.tables(own.model).items():
        state |= {f"{name} {part}": array for part, array in snapshot.dump(state_of(table)).items()}
    return state


@pytest.mark.parametrize(
    "settings",
    [
        (
            "optimizer.auto_shrink=true",
            "optimizer.max_grad_norm=0.5",
            "optimizer.schedule.warmup=5",
        ),
        (
            "optimizer.tables.name=adam_async",
            "tables.admit.min_count=2",
            "tables.keep_strings=true",
        ),
        ("tables.compact={kind='adaptive',buckets=50}", "tables.admit.min_count=3"),
        ("tables.evict.idle.steps=3", "tables.dtype=bfloat16", "storage.memory=4MiB"),
        ("ray.update=delta", "optimizer.auto_shrink=true", "tables.evict.idle.steps=3"),
        ("ray.update=delta", "optimizer.tables.name=sgd", "tables.keep_strings=true"),
    ],
    ids=lambda settings: " ".join(settings),
)
def test_with_no_staleness_it_is_the_run_of_one_process(configure, threads, tmp_path, settings):
    # A bias before batch norm has only rounding errors for a gradient, which Adam would blow up.
    common = (*SMALL, "optimizer.dense.eps=1e-3", "train.batch_size=1000", "train.validate_every=4")
    plain = (one for one in settings if not one.startswith("ray."))
    alone = train(configure(*common, *plain), tmp_path / "alone")
    spread = train(configure(*common, *IN_TURN, *settings), tmp_path / "spread")
    assert (spread.step, spread.table_rows) == (alone.step, alone.table_rows)
    assert spread.valid.score() == pytest.approx(alone.valid.score(), abs=1e-5)
    expected, found = everything(tmp_path / "alone"), everything(tmp_path / "spread")
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(found[name], array, rtol=1e-3, atol=1e-4, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], array, err_msg=name)


def test_a_plateau_goes_back_to_the_best_model_on_every_server(configure, threads, tmp_path):
    common = (*SMALL, "train.epochs=4", "train.batch_size=2000", "train.patience=1")
    common += ("train.validate_every=2", "optimizer.tables.lr=0.3", "optimizer.dense.eps=1e-3")
    train(configure(*common), tmp_path / "alone")
    train(configure(*common, *IN_TURN), tmp_path / "spread")
    alone, spread = (lines(tmp_path / run, "valid") for run in ("alone", "spread"))
    assert "cut" in [line["verdict"] for line in spread]
    for expected, found in zip(alone, spread, strict=True):
        assert found["metrics"]["click"] == pytest.approx(expected["metrics"]["click"], abs=1e-4)


@pytest.mark.parametrize("bound", [2, 24])
def test_each_row_is_trained_on_once_an_epoch_within_the_bound(
    configure, threads, logs, tmp_path, bound
):
    result = train(configure(*SMALL, *ON_RAY, "train.epochs=2", f"ray.staleness={bound}"), tmp_path)
    assert (result.samples, counts(tmp_path)) == (16_000, occurrences(logs))
    items = lines(tmp_path, "item")
    assert sorted(line["item"] for line in items) == [[e, n] for e in (1, 2) for n in range(12)]
    assert {line["worker"] for line in items} == {0, 1, 2}
    assert 0 < lines(tmp_path, "servers")[0]["most_missed"] <= bound
    made = collections.Counter(threads.calls)
    assert made["server 0", "push"] == made["server 1", "push"] == result.step
    assert made["server 0", "pull"] == made["server 1", "pull"] == result.step + 2  # To validate.


def test_a_worker_pulls_one_step_ahead(configure, threads, tmp_path):
    train(configure(*SMALL, *ON_RAY, "ray.workers=1"), tmp_path)
    assert lines(tmp_path, "servers")[0]["most_missed"] == 1


def test_files_and_row_groups_are_shared_out_and_each_row_is_learned_once(
    configure, threads, logs, tmp_path
):
    rows, data = pyarrow.csv.read_csv(logs / "train.csv"), tmp_path / "data"
    data.mkdir()
    pq.write_table(rows[:6000], data / "a.parquet", row_group_size=500)
    pyarrow.csv.write_csv(rows[6000:], data / "b.csv")
    settings = (f"data.train={data}", "data.valid=[]", "data.shuffle_rows=2000", "data.cache=false")
    result = train(configure(*SMALL, *ON_RAY, *settings, "train.batch_size=100"), tmp_path / "run")
    assert len(lines(tmp_path / "run", "item")) == 4
    assert 700 < result.valid.rows < 900
    assert result.samples == sum(counts(tmp_path / "run")) == 8000
    assert result.held_out_learned == result.valid.rows


def test_a_worker_that_dies_between_two_servers_is_replaced_and_nothing_counts_twice(
    configure, threads, logs, tmp_path, capsys
):
    def half_a_push(actor, item, step, rates):
        actor.held._client._servers[1] = Deaf(actor.held._client._servers[1])
        actor.held.train(item, step, rates[:1])
        actor.die()

    class Deaf:
        def __init__(self, server):
            self.server, self.name = server, server.name

        def call(self, method, *arguments, **options):
            return self.server.call(*(("counts",) if method == "push" else (method, *arguments)))

    threads.meddle = on_call("worker 1", "train", 1, half_a_push)
    result = train(configure(*SMALL, *ON_RAY), tmp_path)
    assert "Worker 1 has died; starting another" in capsys.readouterr().err
    assert (result.samples, counts(tmp_path)) == (8000, occurrences(logs))
    assert [threads.actors[f"server {n}"].held.counts().repeats for n in (0, 1)] == [1, 0]


def test_a_checkpoint_waits_for_a_dead_workers_batches(configure, threads, logs, tmp_path):
    def train_and_die(actor, *arguments):
        actor.held.train(*arguments)
        signal.raise_signal(signal.SIGTERM)
        actor.die()

    config = configure(*SMALL, *ON_RAY)
    threads.meddle = on_call("worker 1", "train", 1, train_and_die)
    with pytest.raises(Interrupted):
        train(config, tmp_path)
    assert (train(config, tmp_path).samples, counts(tmp_path)) == (8000, occurrences(logs))


@pytest.mark.slow
def test_a_stuck_worker_is_replaced_after_the_timeout(configure, threads, logs, tmp_path, capsys):
    def hang(actor, *_):
        while not actor.dead:
            time.sleep(0.05)
        actor.die()

    threads.meddle = on_call("worker 0", "train", 1, hang)
    train(configure(*SMALL, *ON_RAY, "ray.timeout=2", "ray.restarts=20"), tmp_path)
    assert "Worker 0 has not answered for 4 s" in capsys.readouterr().err
    assert counts(tmp_path) == occurrences(logs)


def test_a_slow_worker_is_left_less_to_do(configure, threads, tmp_path):
    def lag(*_):
        while threads.actors["server 0"].held.counts().updates < 32 - 3:  # All but one item.
            time.sleep(0.05)

    threads.meddle = on_call("worker 0", "train", 1, lag)
    train(configure(*SMALL, *ON_RAY, "ray.staleness=1000"), tmp_path)
    taken = collections.Counter(line["worker"] for line in lines(tmp_path, "item"))
    assert (taken[0], taken.total()) == (1, 12)


@pytest.mark.parametrize(("method", "number"), [("push", 20), slow("write", 2), slow("load", 1)])
def test_a_dead_server_restarts_the_job_from_its_last_checkpoint(
    configure, threads, logs, tmp_path, capsys, method, number
):
    threads.meddle = on_call("server 1", method, number, lambda actor, *_: actor.die())
    result = train(configure(*SMALL, *ON_RAY, "train.checkpoint_every=4"), tmp_path)
    assert "Going back to the last checkpoint, since server 1 has died" in capsys.readouterr().err
    assert (result.samples, counts(tmp_path)) == (8000, occurrences(logs))
    assert len(lines(tmp_path, "item")) == 12


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("server 0", "push", "server 0 has died, the last of 2 servers lost since the last check"),
        ("worker 0", "train", r"worker 0 has died on the same batches of .*train\.csv, 2 times"),
        ("worker 0", "attach", "worker 0 has died while starting, 2 times in a row"),
    ],
)
def test_deaths_without_progress_end_the_run(configure, threads, tmp_path, name, method, message):
    threads.meddle = lambda actor, called, _: (actor.name, called) == (name, method) and actor.die()
    with pytest.raises(StateError, match=message):
        train(configure(*SMALL, *IN_TURN, "ray.restarts=1"), tmp_path)
    assert all(actor.dead for actor in threads.actors.values())


def test_a_stopped_run_resumes_with_other_numbers_but_not_without_ray(
    configure, threads, logs, tmp_path
):
    threads.meddle = on_call("server 0", "push", 5, lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        train(configure(*SMALL, *ON_RAY), tmp_path)
    with pytest.raises(InvalidValueError, match=r"ray\.address: was 'local', is now not set"):
        train(configure(*SMALL, "train.validate_every=1000"), tmp_path)
    result = train(configure(*SMALL, *ON_RAY, "ray.workers=1", "ray.servers=3"), tmp_path)
    assert (result.samples, counts(tmp_path)) == (8000, occurrences(logs))


def test_a_signal_that_ends_the_servers_too_does_not_restart_them(configure, threads, tmp_path):
    def signal_and_die(actor, *_):
        signal.raise_signal(signal.SIGTERM)
        actor.die()

    threads.meddle = on_call("server 0", "push", 6, signal_and_die)
    with pytest.raises(Interrupted, match="saved at step 4"):
        train(configure(*SMALL, *IN_TURN, "train.checkpoint_every=4"), tmp_path)
    assert threads.calls.count(("server 0", "load")) == 1


def test_a_warm_start_reaches_servers_and_workers(configure, threads, tmp_path):
    common = (*SMALL, "optimizer.dense.eps=1e-3", "train.batch_size=2000")
    train(configure(*common, "tables.admit.min_count=2"), tmp_path / "source")
    common += (f"warm_start={tmp_path / 'source'}", "seed=1", "optimizer.tables.name=sgd")
    alone = train(configure(*common), tmp_path / "alone")
    spread = train(configure(*common, *IN_TURN, "ray.update=delta"), tmp_path / "spread")
    assert spread.table_rows == alone.table_rows
    assert spread.valid.score() == pytest.approx(alone.valid.score(), abs=1e-5)


def test_a_checkpoint_that_cannot_be_read_for_publishing_does_not_end_the_run(
    configure, threads, tmp_path, monkeypatch
):
    def fail_once(*_):
        monkeypatch.setattr(LocalBackend, "load", load)
        raise StorageError("the disk blinked")

    load = LocalBackend.load
    monkeypatch.setattr(LocalBackend, "load", fail_once)
    settings = (FEW, "model.name=lr", f"publish.bundle={tmp_path / 'bundle'}", "publish.every=0")
    with pytest.warns(LongtailWarning, match="blinked; training goes on"):
        train(configure(*settings, *ON_RAY, "ray.workers=1"), tmp_path / "run")
    assert RunFolder(tmp_path / "run").finished


@pytest.mark.slow
def test_it_publishes_as_it_trains_and_ends_on_the_best_model(configure, threads, logs, tmp_path):
    bundle = tmp_path / "bundle"
    settings = (FEW, "model.name=lr", f"publish.bundle={bundle}", "publish.every=0")
    train(configure(*settings, *ON_RAY, "train.validate_every=8"), tmp_path / "run")
    rows = pyarrow.csv.read_csv(logs / "valid.csv")[:200]
    expected = pa.Table.from_batches(TrainedRun(tmp_path / "run").predict([rows]))["click"]
    predictor = lt.Predictor(bundle)
    assert predictor.version > 1
    np.testing.assert_allclose(predictor.predict(rows)["click"], expected, atol=1e-5)


def test_a_workers_error_and_its_warning_reach_the_user(configure, threads, logs, tmp_path):
    rows = pyarrow.csv.read_csv(logs / "train.csv")
    pq.write_table(rows, tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_bytes((logs / "train.csv").read_bytes() * 7 + b"cut,short\n")
    data = f"data.train=['{tmp_path}/a.parquet', '{tmp_path}/b.csv']"
    config = (*SMALL, *IN_TURN, data, "train.batch_size=16000")
    with pytest.raises(InvalidValueError, match=r"b\.csv, line 56008: expected 7 fields"):
        train(configure(*config), tmp_path / "run")
    with pytest.warns(LongtailWarning, match="skipped 1 of the 64,001 rows"):
        train(configure(*config, "data.skip_bad_rows=true"), tmp_path / "run")


def test_a_buffer_that_training_changes_is_refused(configure, threads, tmp_path, monkeypatch):
    attach = Worker.attach

    def with_a_counter(worker):
        where, net = attach(worker), worker._backend.model.net
        net.register_buffer("calls", torch.zeros(()))
        net.register_forward_pre_hook(lambda *_: net.calls.add_(1) is None or None)
        return where

    monkeypatch.setattr(Worker, "attach", with_a_counter)
    with pytest.raises(InvalidValueError, match=r"changes its buffer 'net\.calls' as it trains"):
        train(configure(*SMALL, *IN_TURN), tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["ray.workers=4"], "need --ray ADDRESS or --ray local"),
        (["ray.address=ray://head:10001"], "give local, or on a node of one, auto or HOST:PORT"),
        ([RAY, "ray.servers=1025"], "ray.servers cannot be 1025"),
        ([RAY, "data.valid=[]", "online.follow=true"], "cannot train online"),
        ([RAY, "train.device=cuda"], "on CPUs; remove --device"),
        ([RAY, "ray.update=delta", "optimizer.wide.name=adam"], "state of adam does not add up"),
        ([RAY, "ray.update=delta", "optimizer.features.tags.name=adagrad_decay"], "not add up"),
        ([RAY, "ray.update=delta", "tables.dtype=float16"], "round small deltas away"),
        ([RAY, "ray.update=delta", "tables.features.tags.admit.min_count=2"], "admission filter"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(configure, settings, message):
    with pytest.raises(InvalidValueError, match=message):
        configure(*settings)


def test_frames_and_a_missing_ray_are_refused_before_a_folder_is_made(
    configure, logs, tmp_path, monkeypatch
):
    rows = pyarrow.csv.read_csv(logs / "train.csv")
    with pytest.raises(InvalidValueError, match="write the frame as Parquet"):
        lt.train(rows, label="click", out=tmp_path / "run", ray="local")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StateError, match=r"^--ray needs Ray: pip install ray$"):
        train(configure(RAY), tmp_path / "run")
    assert not (tmp_path / "run").exists()
