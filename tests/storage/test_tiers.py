"""Where rows go, what the tiers take, and how they are set up."""

import numpy as np
import pytest
from plain.state import random_keys, see, state

import longtail as lt
from longtail.errors import StorageError
from longtail.storage import Device, Disk, Mapped, Memory
from longtail.table.state import state_of

ROW_BYTES = 32 + 64  # At dim 16 with no optimizer state.


def filled(n, storage):
    table, keys = lt.Table(16, seed=0, storage=storage), random_keys(n)
    table.upsert(keys, np.arange(n, dtype=np.float32)[:, None].repeat(16, 1))
    return table, keys


def disk_reads(table, keys):
    before = state_of(table).synced().tier_stats()[1][-1][2]
    table.lookup(keys)
    return state_of(table).synced().tier_stats()[1][-1][2] - before


def test_the_limit_is_hard_and_counts_optimizer_state(tmp_path):
    table = lt.Table(16, storage=[Memory("100kB"), Disk(tmp_path)])
    see(table, lt.optim.Adam([table]), random_keys(5000))
    memory, disk = table.stats().tiers
    assert (memory.kind, memory.rows) == ("memory", 100_000 // (32 + 3 * 64))
    assert memory.bytes <= 100_000
    assert (disk.kind, disk.rows) == ("disk", 5000 - memory.rows)


def test_a_new_optimizer_builds_no_second_cache_beside_the_first(tmp_path):
    table, keys = filled(5000, [Memory(1000 * ROW_BYTES), Disk(tmp_path)])
    see(table, lt.optim.Adagrad([table]), keys[:0])
    assert [tier.rows for tier in table.stats().tiers] == [0, 5000]
    table.lookup(keys)
    assert table.stats().tiers[0].rows == 1000 * ROW_BYTES // (ROW_BYTES + 64)


@pytest.mark.parametrize("policy", ["lfu", "lru"])
def test_a_hot_id_on_disk_stops_causing_reads(tmp_path, policy):
    table, keys = filled(10_000, [Memory(500 * ROW_BYTES, policy), Disk(tmp_path)])
    assert [disk_reads(table, keys[-100:]) for _ in range(4)] == [100, 0, 0, 0]
    assert [tier.hit_rate for tier in table.stats().tiers] == [0.75, 0.25]


def test_lfu_keeps_frequent_rows_through_a_scan_and_lru_keeps_the_latest(tmp_path):
    misses = {}
    for policy in ("lfu", "lru"):
        table, keys = filled(10_000, [Memory(500 * ROW_BYTES, policy), Disk(tmp_path)])
        for batch in [keys[:100]] * 10 + np.split(keys[1000:3000], 20):
            table.lookup(batch)
        misses[policy] = disk_reads(table, keys[2800:3000]), disk_reads(table, keys[:100])
    assert misses["lfu"][1] < 10
    assert misses["lru"][0] < 10
    assert misses["lru"][1] == 100


def test_lfu_lets_go_of_rows_that_were_frequent_long_ago(tmp_path):
    table, keys = filled(10_000, [Memory(500 * ROW_BYTES), Disk(tmp_path)])
    for batch in [keys[:500]] * 300 + np.split(keys[1000:1400], 4) * 300:
        table.lookup(batch)
    assert disk_reads(table, keys[1000:1400]) < 20


def test_disk_space_is_reused(tmp_path):
    plain = lt.Table(16, seed=0, evict=lt.evict.Capacity(20_000))
    table = lt.Table(16, seed=0, evict=lt.evict.Capacity(20_000), storage=Disk(tmp_path))
    pool, sizes = random_keys(40_000), []
    for step in range(60):
        keys = np.random.default_rng(step).choice(pool, 5000)
        for one in (plain, table):
            see(one, lt.optim.Adagrad([one]), keys)
        sizes.append(table.stats().tiers[0].bytes)
    assert state(table) == state(plain)
    assert max(sizes) < 1.5 * 23_000 * 168 + 2**20  # Eight times that was written.


def test_the_cache_can_be_resized_and_keeps_its_hot_rows(tmp_path):
    table, keys = filled(5000, [Memory(2000 * ROW_BYTES), Disk(tmp_path)])
    table.remove(keys[:1000:3])
    before = state(table)
    for _ in range(3):
        table.lookup(keys[1900:2000])
    for rows in (300, 4000, 200):
        state_of(table).synced().set_top_limit(rows * ROW_BYTES)
        assert disk_reads(table, keys[1900:2000]) < 5
        assert table.stats().tiers[0].bytes <= rows * ROW_BYTES
        assert state(table) == before
    state_of(table).synced().set_top_limit(0)
    assert (table.stats().tiers[0].rows, state(table)) == (0, before)


def test_prefetching_changes_nothing(tmp_path):
    table, keys = filled(10_000, [Memory(500 * ROW_BYTES), Disk(tmp_path)])
    before = state(table), table.stats().tiers
    table.prefetch([*keys[::7], "unknown"])
    lt.Table(1).prefetch(["no disk"])
    assert (state(table), table.stats().tiers) == before


def test_a_last_tier_that_is_full_refuses_the_step_and_keeps_its_gradient(tmp_path):
    table = lt.Table(16, name="user", storage=[Memory(10 * ROW_BYTES), Mapped(tmp_path, 960)])
    optimizer = lt.optim.SGD([table])
    see(table, optimizer, np.arange(20))
    before = state(table)
    with pytest.raises(
        StorageError, match="'user' holds 20 rows of 96 bytes, and this call needs 21"
    ):
        see(table, optimizer, [20])
    assert state(table) == before
    table.remove([0])
    optimizer.step()
    assert table.contains([0, 20]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2**31), ("1.5 GB", 15 * 10**8), ("4kib", 4096), ("77", 77), (5, 5)]
)
def test_sizes(text, size):
    assert Memory(text).limit == Device(text).limit == size


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: Memory("2G"), "such as '512MiB'"),
        (lambda path: Memory(-1), "at least 1"),
        (lambda path: Memory(1e9), "must be an integer"),
        (lambda path: Memory(policy="fifo"), "'lfu' or 'lru'"),
        (lambda path: Memory(numa_node=999), "NUMA node 999"),
        (lambda path: Disk("memory://rows"), "a folder on this machine"),
        (lambda path: Disk(None), "a path must be"),
        (lambda path: "disk", "storage must be a list"),
        (lambda path: [Memory(), Disk(path)], "has no limit.*give it one"),
        (lambda path: [Disk(path), Memory(1)], "has no limit.*put it last"),
        (lambda path: [Memory(1), Device(1)], "only be the first"),
        (lambda path: [Memory(1)] * 5, "at most 4"),
        (lambda path: Disk(path / "file"), "cannot keep rows in .*file"),
    ],
)
def test_bad_storage_is_refused_at_once(tmp_path, make, words):
    (tmp_path / "file").touch()
    with pytest.raises(lt.LongtailError, match=words):
        lt.Table(4, storage=make(tmp_path))
