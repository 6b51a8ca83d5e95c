"""A run counts each row of its data once, however many epochs it has."""

import pytest
from plain.cluster import Threads
from plain.ranks import on_ranks

from longtail.config.layers import build_config, parse_assignment
from longtail.distributed.servers import cluster
from longtail.evaluation import inspection
from longtail.evaluation.runs import TrainedRun
from longtail.training.trainer import train

TWICE = "tables.admit.min_count=2"
BLOOM = 'tables.admit={kind="bloom", min_count=2, capacity=100000}'
RAY = ("ray.address=local", "ray.servers=2")


def config_for(folder, *assignments):
    """Half of the users come once, and the others twice. Each of 4 items comes 48 times."""
    users = [f"once{n}" for n in range(64)] + [f"twice{n}" for n in range(64)] * 2
    rows = (f"{user},i{n % 4},{n % 2}" for n, user in enumerate(users))
    if not (log := folder / "log.csv").exists():
        log.write_text("\n".join(["user,item,click", *rows]))
        (folder / "valid.csv").write_text("user,item,click\na,i0,0\nb,i1,1")
    last = {"validate_every": 1000, "tensorboard": False}  # So the best model is the last.
    base = {
        "data": {"train": str(log), "valid": str(folder / "valid.csv"), "labels": "click"},
        "features": {"user": {"kind": "id"}, "item": {"kind": "id"}},
        "model": {"name": "deepfm", "hidden": [8]},
        "train": {"epochs": 3, "batch_size": 64, "compile": False} | last,
    }
    return build_config(base, *map(parse_assignment, assignments))


def assert_counted_once(run, rows=64):
    trained = TrainedRun(run)

    def count(feature, raw):
        entry = inspection.find(trained.config, trained.model, feature)[0]
        return inspection.about_key(entry, raw, trained.config.spec)["count"].split()[0]

    assert [count("user", "once0"), count("user", "twice0"), count("item", "i0")] == [
        "1",
        "2",
        "48",
    ]
    assert len(trained.model.tables_of("user")[0]) == rows


@pytest.mark.parametrize(
    "settings",
    [
        [TWICE],
        [BLOOM],
        [TWICE, "tables.evict.idle.steps=5"],
        [TWICE, "train.micro_batches=2", "storage.memory=8MiB"],
        [TWICE, 'tables.compact={kind="adaptive", buckets=8}'],
        [TWICE, 'tables.compact={kind="dynamic_dim", threshold=3}'],
    ],
)
def test_across_epochs_and_a_resume(tmp_path, interrupt, settings):
    interrupt(config := config_for(tmp_path, *settings), tmp_path / "run", 5)
    train(config, tmp_path / "run")
    assert_counted_once(tmp_path / "run")


@pytest.mark.parametrize(("setting", "rows"), [(TWICE, 64), ("ray.update=delta", 128)])
def test_on_servers(tmp_path, monkeypatch, setting, rows):
    workers = "ray.workers=1" if rows == 128 else "ray.workers=2"  # Racing deltas may be lost.
    monkeypatch.setattr(cluster, "connected", lambda *_: Threads())
    train(config_for(tmp_path, *RAY, workers, "ray.staleness=0", setting), tmp_path / "run")
    assert_counted_once(tmp_path / "run", rows)


def train_rank(rank, size, folder):
    train(config_for(folder, TWICE), folder / "run")


def test_on_ranks(tmp_path):
    config_for(tmp_path)
    on_ranks(2, train_rank, tmp_path)
    assert_counted_once(tmp_path / "run")
