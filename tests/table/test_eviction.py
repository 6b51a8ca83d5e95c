import numpy as np
import pytest
from plain.state import random_keys, see, state
from plain.table import PlainTable

import longtail as lt
from longtail.evict import Capacity, Idle, SmallNorm


def as_dict(rows, *names):
    return {row["key"]: np.hstack([row[n] for n in names]).tolist() for row in rows.to_pylist()}


@pytest.mark.parametrize("min_count", [1, 3])
@pytest.mark.parametrize(
    "policies",
    [
        [],
        [Idle(0)],
        [Idle(7, every=3)],
        [SmallNorm(1.5, every=2)],
        [Capacity(1)],
        [Capacity(300)],
        [Capacity(300, by="frequency")],
        [Capacity(100, by="frequency", every=4), Idle(9), Capacity(150), SmallNorm(1, every=5)],
    ],
    ids=str,
)
def test_admission_and_eviction_match_a_dict(min_count, policies):
    rng, universe = np.random.default_rng(0), random_keys(3000)
    admit = lt.admit.Counter(min_count, max_pending=400)
    table = lt.Table(1, init=lt.init.Constant(4), admit=admit, evict=policies)
    optimizer, plain = lt.optim.SGD([table], lr=1), PlainTable(4, min_count, 400, policies)
    for lap in range(200):
        size = rng.choice([0, 5, 60, 700], p=[0.05, 0.35, 0.5, 0.1])
        keys = universe[(rng.zipf(1.1, size) + lap // 50 * 99) % len(universe)].tolist()
        action = rng.choice(["step", "upsert", "remove", "evict"], p=[0.8, 0.07, 0.07, 0.06])
        if action == "step":
            see(table, optimizer, keys)
            plain.step(keys)
        elif action == "upsert":
            table.upsert(keys, np.full((size, 1), 3))
            plain.upsert(keys, 3)
        elif action == "remove":
            table.remove(keys)
            plain.remove(keys)
        else:
            assert table.evict() == plain.evict(plain.policies)
        stats = table.stats()
        assert (stats.rows, stats.pending) == (len(plain.rows), len(plain.pending))
        assert (stats.admitted, stats.evicted) == (plain.admitted, plain.evicted)
        assert table.contains(list(plain.rows)).all()
        if lap % 20 == 19:
            assert as_dict(table.to_arrow(), "count", "last_step", "vector") == plain.rows
            assert as_dict(table.pending(), "count", "last_step") == plain.pending


def test_evaluation_leaves_a_full_table_as_it_is():
    table = lt.Table(2, evict=Capacity(100))
    see(table, lt.optim.SGD([table]), range(100))
    before = state(table)
    assert not lt.nn.Embedding(table).eval()(random_keys(10_000)).any()
    assert state(table) == before


def test_duplicates_count_towards_frequency():
    table = lt.Table(1, evict=Capacity(1, by="frequency"))
    see(table, lt.optim.SGD([table]), [1] * 100 + [2])
    assert table.contains([1, 2]).tolist() == [True, False]


def test_a_batch_larger_than_the_capacity_keeps_the_highest_keys_and_is_counted():
    table = lt.Table(1, evict=Capacity(10))
    optimizer = lt.optim.SGD([table])
    see(table, optimizer, range(100, 104))
    see(table, optimizer, range(25))
    assert table.to_arrow()["key"].to_pylist() == list(range(15, 25))
    assert (table.stats().evicted, table.stats()["overflowed"]) == (19, 15)


def test_small_norm_means_the_l2_norm():
    table = lt.Table(2, evict=SmallNorm(5), dtype="bfloat16")
    table.upsert([1, 2], [[3, -4], [3, 3.9]])
    assert table.evict() == 1
    assert table.contains([1, 2]).tolist() == [True, False]


@pytest.mark.parametrize("admit", [lt.admit.Counter(2), lt.admit.Bloom(2, 5000)], ids=str)
def test_memory_levels_off_under_an_endless_stream(admit):
    table = lt.Table(4, admit=admit, evict=Capacity(1000))
    optimizer, sizes = lt.optim.Adagrad([table]), []
    for step in range(400):
        keys = random_keys(1000, step)
        see(table, optimizer, np.append(keys, keys[:100]))
        sizes.append(table.stats().bytes)
    assert len(table) == 1000
    assert table.stats().pending <= 4000
    assert max(sizes[200:]) <= 1.05 * max(sizes[:200])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Idle(-1),
        lambda: Idle(5, every=0),
        lambda: SmallNorm(0),
        lambda: Capacity(0),
        lambda: Capacity(1.5),
        lambda: Capacity(5, by="age"),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(lt.LongtailError, match=r"(Idle|SmallNorm|Capacity)'s"):
        make()
