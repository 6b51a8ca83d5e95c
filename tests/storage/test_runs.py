"""Storage from the run config."""

import numpy as np
import pyarrow as pa
import pytest

import longtail as lt
from longtail.config.layers import build_config, parse_assignment
from longtail.errors import StorageError
from longtail.evaluation.runs import TrainedRun
from longtail.training.step.local import LocalBackend
from longtail.training.trainer import train


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("log") / "log.csv"
    users, items = rng.integers(0, 10**6, 6000), rng.zipf(1.3, 6000)
    rows = (f"u{user},i{item},{item % 2}" for user, item in zip(users, items, strict=True))
    path.write_text("\n".join(["user,item,click", *rows]))
    base = {
        "data": {"train": str(path), "labels": "click"},
        "features": {"user": {"kind": "id"}, "item": {"kind": "id"}},
        "model": {"name": "deepfm", "hidden": [8]},
        "tables": {"dim": 64, "statistics": ["item"]},
        "train": {"epochs": 2, "batch_size": 512, "checkpoint_every": 2, "tensorboard": False},
    }
    return lambda *assignments: build_config(base, *map(parse_assignment, assignments))


def scores(run):
    trained = TrainedRun(run)
    return pa.Table.from_batches(trained.predict(trained.config.data.train))["click"]


@pytest.fixture(scope="module")
def plain_run(configure, tmp_path_factory):
    train(configure(), run := tmp_path_factory.mktemp("plain") / "run")
    return run


@pytest.fixture(scope="module")
def plain_scores(plain_run):
    return scores(plain_run)


def test_a_budget_holds_at_every_step_and_changes_no_score(
    configure, plain_scores, tmp_path, monkeypatch
):
    step, seen = LocalBackend.step, []

    def watched(backend, batch, **options):
        seen.append(list(backend.table_stats().values()))
        return step(backend, batch, **options)

    monkeypatch.setattr(LocalBackend, "step", watched)
    train(configure("storage.memory=2MiB"), tmp_path / "run")
    assert max(sum(one.bytes for one in stats) for stats in seen) <= 2 << 20
    assert sum(one.tiers[1].rows for one in seen[-1]) > 1000
    assert scores(tmp_path / "run") == plain_scores


def test_a_run_that_outgrew_its_budget_resumes_with_other_storage(
    configure, plain_scores, tmp_path
):
    with pytest.raises(StorageError, match="memory budget"):
        train(configure("storage.memory=1200kB"), tmp_path / "run")
    own = 'storage.features.user=[{kind="memory", limit=5000, policy="lru"}, {kind="mapped"}]'
    train(configure('storage.tiers=[{kind="disk"}]', own), tmp_path / "run")
    tables = lt.tables(TrainedRun(tmp_path / "run").model)
    assert [tier.kind for tier in tables["user"].stats().tiers] == ["memory", "mapped"]
    assert tables["item"].storage == (lt.storage.Disk(tmp_path / "run"),)
    assert scores(tmp_path / "run") == plain_scores


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["storage.memory=lots"], "such as '512MiB'"),
        (['storage.tiers=[{kind="disk", limit=5}]'], "a disk tier takes no limit"),
        (['storage.tiers=[{kind="disk"}]', "storage.memory=1GiB"], "remove storage.tiers"),
        (['storage.features.usr=[{kind="disk"}]'], "did you mean 'user'"),
        (['storage.tiers=[{kind="memory"}, {kind="disk"}]'], "has no limit"),
    ],
)
def test_mistakes_are_named(configure, tmp_path, settings, words):
    with pytest.raises(lt.LongtailError, match=words):
        train(configure(*settings), tmp_path / "run")


def test_a_run_opens_on_a_machine_that_lacks_its_folders_nodes_and_gpu(configure, tmp_path):
    upper = '{kind="device", limit=9}, {kind="memory", limit=9, numa_node=999}'
    tiers = f'[{upper}, {{kind="disk", path="{tmp_path}"}}]'
    config = configure(f"storage.spill={tmp_path}/gone", f"storage.features.user={tiers}")
    usable = config.storage.usable_here()
    assert usable.spill is None
    built = [tier.build("unused") for tier in usable.features["user"]]
    assert built == [lt.storage.Memory(9), lt.storage.Disk(tmp_path)]


@pytest.mark.parametrize("memory", ["2MiB", None])
def test_a_run_trained_in_memory_predicts_from_disk(plain_run, plain_scores, tmp_path, memory):
    trained = TrainedRun(plain_run, memory, str(tmp_path))
    found = pa.Table.from_batches(trained.predict(trained.config.data.train))["click"]
    assert found == plain_scores
    assert max(table.stats().tiers[-1].rows for table in lt.tables(trained.model).values()) > 1000
    assert all(
        table.storage[-1].path == str(tmp_path) for table in lt.tables(trained.model).values()
    )
