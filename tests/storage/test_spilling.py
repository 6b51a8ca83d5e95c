"""Tables with no storage settings spill when memory runs short."""

import contextlib
import resource
import warnings
from pathlib import Path

import numpy as np
import pytest
from plain.cluster import Threads
from plain.ranks import on_ranks
from plain.state import random_keys, see, state
from storage.test_runs import configure, plain_run, plain_scores, scores  # noqa: F401

import longtail as lt
from longtail import cgroups
from longtail.distributed.servers import cluster
from longtail.errors import LongtailWarning, StorageError
from longtail.evaluation.runs import TrainedRun
from longtail.storage import Disk
from longtail.table import spiller
from longtail.table.spiller import Limit, Spiller
from longtail.training.trainer import train

# ruff: noqa: F811

MIB, GIB = 1 << 20, 1 << 30


def leave_free(patch, free=0, least=MIB):
    """Has the spiller see a container with so many bytes free, each time that it is called."""
    patch.setattr(spiller, "limits", lambda: [Limit("the container's memory", GIB, free)])
    patch.setattr(spiller, "_SECONDS_PER_LOOK", 0)
    patch.setattr(spiller, "_LEAST_BYTES", least)


def on_disk(table):
    return sum(tier.rows for tier in table.stats().tiers if tier.kind == "disk")


V1 = {
    "memory.limit_in_bytes": 1000,
    "memory.usage_in_bytes": 900,
    "memory.stat": "inactive_file 1\ntotal_active_file 100\ntotal_inactive_file 200",
}
V2 = {
    "memory.max": "max",
    "memory.high": 1000,
    "memory.current": 900,
    "memory.stat": "file 450\nactive_file 100\ninactive_file 200",
}


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("4:memory:/docker/1\n0::/", "memory", V1),  # A container sees its group as the root.
        ("4:cpu,memory:/pod/one", "memory/pod", V1),
        ("0::/", "", V2),
        ("0::/pod/one", "pod", V2),
    ],
)
def test_limits_are_read_from_both_versions_of_cgroups(
    tmp_path, monkeypatch, membership, folder, files
):
    files = {f"groups/{folder}/{name}": text for name, text in files.items()}
    files |= {"self/cgroup": membership, "meminfo": "MemTotal:  8 kB\nMemAvailable:  2 kB"}
    files |= {"groups/pod/one/memory.max": "max", "groups/pod/one/memory.high": "max"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(cgroups, "MOUNTS", tmp_path / "groups")
    assert [(one.total, one.free) for one in spiller.limits()] == [(8192, 2048), (1000, 400)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_spilling_changes_neither_a_table_nor_its_next_delta(tmp_path, monkeypatch, dtype):
    options = {"seed": 1, "dtype": dtype, "evict": lt.evict.Idle(4)}
    plain, table = lt.Table(33, **options), lt.Table(33, **options)
    optimizer, watcher = lt.optim.Adam([plain, table]), Spiller([table], Disk(tmp_path))
    leave_free(monkeypatch, GIB)
    for step in range(12):
        for one in (plain, table):
            see(one, optimizer, random_keys(20_000 - 1000 * step, step % 7))
        if step == 5:
            lt.save(tmp_path / "saved", lt.nn.Embedding(table))
        if step == 6:
            leave_free(monkeypatch)
        with pytest.warns(match="spill to") if step == 6 else contextlib.nullcontext():
            watcher.enforce_budget()
        assert (on_disk(table) > 0) == (step >= 6)
    lt.save(tmp_path / "saved", lt.nn.Embedding(table), delta=True)
    lt.load(tmp_path / "saved", lt.nn.Embedding(loaded := lt.Table(33, **options)))
    assert state(table) == state(loaded) == state(plain)


def test_the_cache_follows_what_is_free_and_only_an_index_stops_a_run(tmp_path, monkeypatch):
    table, keys = lt.Table(64), random_keys(50_000)
    table.upsert(keys, np.ones((50_000, 64)))
    watcher = Spiller([table], Disk(tmp_path))
    watcher.notice = "It has been said."
    for free, rows in [(0, 50_000), (GIB, 0), (0, 50_000)]:
        leave_free(monkeypatch, free)
        for _ in range(4):
            watcher.enforce_budget()
            table.lookup(keys)
        assert on_disk(table) == rows
    monkeypatch.setattr(spiller, "_HEADROOM_BYTES", MIB)
    with pytest.raises(StorageError, match="little is left of the container's memory"):
        watcher.enforce_budget()


def notices(caught):
    return [one for one in caught if "so their rows spill to" in str(one.message)]


def test_a_run_says_so_once_and_changes_no_score(configure, plain_scores, tmp_path, monkeypatch):
    leave_free(monkeypatch, least=2 * MIB)
    with pytest.warns(LongtailWarning) as caught:
        train(configure(), tmp_path / "run")
    assert len(notices(caught)) == 1
    with pytest.warns(LongtailWarning, match="near the limit of the container's memory"):
        assert on_disk(lt.tables(TrainedRun(tmp_path / "run").model)["user"]) > 1000
    monkeypatch.undo()
    assert scores(tmp_path / "run") == plain_scores


def test_the_command_tells_when_its_servers_spill(configure, tmp_path, monkeypatch):
    leave_free(monkeypatch)
    monkeypatch.setattr(cluster, "connected", lambda *_: Threads())
    with pytest.warns(LongtailWarning) as caught:
        train(configure("ray.address=local", "ray.workers=1"), tmp_path / "run")
    assert len(notices(caught)) == 2  # The server is a thread, so its own is caught as well.


def train_rank(rank, size, config, run):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        leave_free(patch, free=GIB * (rank == 0))
        train(config, run)
    return len(notices(caught))


def test_the_leader_tells_when_another_rank_spills(configure, tmp_path):
    assert on_ranks(2, train_rank, configure(), tmp_path / "run") == [1, 0]


def outgrow_the_address_space(rank, size, folder):
    """Trains, saves and loads 0.5 GiB of rows, with 0.4 GiB of room."""

    def watched():
        table = lt.Table(512, seed=0)
        return table, lt.optim.Adagrad([table]), Spiller([table], Disk(folder))

    def round_trip(steps, path):
        table, optimizer, watcher = watched()
        for step in range(steps):
            see(table, optimizer, np.arange(1000) + 1000 * step)
            watcher.enforce_budget()
        lt.save(path, lt.nn.Embedding(table))
        expected = table.lookup(np.arange(0, 1000 * steps, 99))
        table.close()
        table, optimizer, watcher = watched()
        lt.load(path, lt.nn.Embedding(table))
        assert np.array_equal(table.lookup(np.arange(0, 1000 * steps, 99)), expected)
        return len(table)

    round_trip(20, folder / "small")  # Threads map their stacks and heaps on first use.
    most = spiller._figures(Path("/proc/self/status"))["VmSize"] + 400 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    spiller._SECONDS_PER_LOOK = 0
    with pytest.warns(LongtailWarning, match="address space") as caught:
        return round_trip(130, folder / "large"), len(caught)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="only Linux tells its limits")
def test_a_real_limit_is_kept_in_training_saving_and_loading(tmp_path):
    assert on_ranks(1, outgrow_the_address_space, tmp_path) == [(130_000, 2)]
