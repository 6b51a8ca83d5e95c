import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain.state import column, random_keys, see, state

import longtail as lt

EDGES = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, 2**32 - 1]


def test_no_key_is_reserved():
    table = lt.Table(1)
    assert not table.contains(EDGES).any()
    table.upsert(EDGES, np.arange(1, 8)[:, None])
    assert table.lookup([*EDGES, 5])[:, 0].tolist() == [1, 2, 3, 4, 5, 6, 7, 0]
    assert table.remove([*EDGES, 5, 0]) == 7
    assert len(table) == 0
    assert not table.contains(EDGES).any()


some_keys = st.lists(st.one_of(st.integers(-40, 40), st.sampled_from(EDGES)), max_size=60)
operations = st.tuples(st.sampled_from(["upsert", "step", "remove"] * 5 + ["clear"]), some_keys)


@settings(max_examples=200)
@given(st.lists(operations, max_size=25))
def test_random_operations_match_a_dict(script):
    table, plain, clock = lt.Table(2, init=lt.init.Constant(0.5)), {}, 0
    optimizer = lt.optim.SGD([table], lr=1)
    for operation, keys in script:
        if operation == "upsert":
            table.upsert(keys, [[i, i] for i in range(len(keys))])
            plain |= {key: (i, plain.get(key, (0, 0))[1], clock) for i, key in enumerate(keys)}
        elif operation == "step":
            see(table, optimizer, keys)
            clock += 1
            for key in keys:
                value, count, _ = plain.get(key, (0.5, 0, 0))
                plain[key] = (value - 1, count + 1, clock)
        elif operation == "remove":
            table.remove(keys)
            plain = {key: row for key, row in plain.items() if key not in keys}
        else:
            table.clear()
            plain = {}
        assert table.contains(keys).tolist() == [key in plain for key in keys]
        assert table.to_arrow().to_pylist() == [
            {"key": key, "vector": [value] * 2, "count": count, "last_step": step}
            for key, (value, count, step) in sorted(plain.items())
        ]


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("batch", [300, 20_000])
def test_inserts_and_removals_in_the_middle_of_growth_lose_nothing(threads, batch):
    torch.set_num_threads(threads)
    rng, keys = np.random.default_rng(0), random_keys(min(400 * batch, 1_000_000))
    table, held = lt.Table(1), np.zeros(len(keys), bool)
    for lap, start in enumerate(range(0, len(keys), batch)):
        added, removed = np.arange(start, start + batch), rng.integers(0, start + 1, batch // 2)
        table.upsert(keys[added], added[:, None] + 1)
        held[added] = True
        table.remove(keys[removed])
        held[removed] = False
        assert len(table) == held.sum()
        if lap % 3 == 0:
            expected = np.where(held, np.arange(len(keys)) + 1, 0)
            np.testing.assert_array_equal(table.lookup(keys)[:, 0], expected)


def test_it_grows_to_five_million_with_no_size_given():
    table, keys = lt.Table(1), np.arange(5_000_000) << 32
    for part in keys.reshape(50, -1):
        table.upsert(part, part[:, None] >> 32)
    assert len(table) == len(keys)
    np.testing.assert_array_equal(table.lookup(keys)[:, 0], keys >> 32)


def test_a_reused_row_inherits_nothing():
    used, fresh = lt.Table(3, seed=1), lt.Table(3, seed=1)
    for table, first in ((used, [1, 1]), (fresh, [])):
        optimizer = lt.optim.Adam([table])
        see(table, optimizer, first)
        table.remove([1])
        see(table, optimizer, [2])
    assert state(used) | {"header": ""} == state(fresh) | {"header": ""}


def test_upsert_keeps_the_count_and_the_optimizer_state():
    table = lt.Table(1)
    optimizer = lt.optim.Adagrad([table], lr=1)
    see(table, optimizer, [7, 7, 7])
    table.upsert([7], [[0]])
    see(table, optimizer, [7] * 4)
    assert table.lookup([7]).item() == pytest.approx(-4 / 5)
    assert column(table, "count") == {7: 7}


def test_reads_follow_the_keys_shape_and_return_copies():
    table = lt.Table(2)
    table.upsert([["a", "b"]], torch.ones(1, 2, 2, dtype=torch.bfloat16))
    table.lookup(["a"])[:] = 9
    assert table.lookup([["a"], ["c"]]).tolist() == [[[1, 1]], [[0, 0]]]
    assert table.contains([["a"], ["c"]]).tolist() == [[True], [False]]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (np.zeros((2, 4)), r"'t' have shape \(2, 4\).*\(2, 3\)"),
        (np.zeros(6), r"shape \(6,\)"),
        ([[1, 2, 3], [1]], "ragged"),
        ([["a"] * 3] * 2, "real numbers"),
        (None, "real numbers"),
        ([[0, 0, 0], [0, float("nan"), 0]], r"\(1, 1\) is nan"),
        (np.full((2, 3), 1e39), "finite and within"),
    ],
)
def test_bad_rows_are_refused_and_change_nothing(rows, words):
    table = lt.Table(3, name="t")
    table.upsert([1], [[1, 2, 3]])
    before = state(table)
    with pytest.raises(lt.LongtailError, match=words):
        table.upsert([1, 2], rows)
    assert state(table) == before


@pytest.mark.parametrize(
    "options",
    [
        {"dim": 0},
        {"dim": 2.5},
        {"dim": 2**40},
        {"name": ""},
        {"init": 0.1},
        {"seed": 2**64},
        {"dtype": "int8"},
        {"init": lt.init.Constant(1e5), "dtype": "float16"},
        {"admit": 3},
        {"evict": "lru"},
    ],
)
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises(lt.LongtailError, match=next(iter(options))):
        lt.Table(**{"dim": 4} | options)


def test_a_closed_table_refuses_every_use():
    table = lt.Table(2, name="gone")
    module, optimizer = lt.nn.Embedding(table), lt.optim.SGD([table])
    out = module([1])
    table.close()
    table.close()
    for use in (
        lambda: len(table),
        lambda: table.lookup([1]),
        lambda: table.contains([1]),
        lambda: table.upsert([1], [[0, 0]]),
        lambda: table.remove([1]),
        lambda: module([1]),
        lambda: table.accumulate([1], [[0, 0]], True),
        lambda: table.describe(1),
        table.clear,
        table.evict,
        table.stats,
        table.pending,
        table.to_arrow,
        module.state_dict,
        out.sum().backward,
        optimizer.step,
    ):
        with pytest.raises(lt.LongtailError, match="table 'gone' is closed"):
            use()
    assert "closed" in repr(table)
