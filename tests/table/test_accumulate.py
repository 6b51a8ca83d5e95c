import pytest
from plain.state import column, state

import longtail as lt


def test_the_four_cases_of_a_race():
    table = lt.Table(1)
    table.upsert([0, 1, 2, 3], [[0], [1], [2], [3]])
    keys = [0, 1, 100, 3, 200]
    old, existed = table.lookup(keys), table.contains(keys)
    table.upsert([100], [[99]])
    table.remove([1])
    applied = table.accumulate(keys, [[10], [11], [100], [13], [7]] - old, existed)
    assert applied.tolist() == [True, False, False, True, True]
    assert column(table, "vector") == {0: [10], 2: [2], 3: [13], 100: [99], 200: [7]}


def test_a_repeated_key_applies_in_order():
    table = lt.Table(1)
    applied = table.accumulate([5] * 4, [[1], [2], [4], [8]], [True, False, False, True])
    assert applied.tolist() == [False, True, False, True]
    assert table.lookup([5]).item() == 10


@pytest.mark.parametrize(
    ("deltas", "existed", "words"),
    [
        ([[1], [3e38]], [False, True], "key 2 .* would pass what its dtype can hold"),
        ([[1], [float("nan")]], [False, True], "must be finite"),
        ([[1], [1]], [True], r"shape \(1,\)"),
        ([[1], [1]], [0.5, 1], "booleans"),
    ],
)
def test_a_bad_call_adds_nothing(deltas, existed, words):
    table = lt.Table(1)
    table.upsert([2], [[3e38]])
    before = state(table)
    with pytest.raises(lt.LongtailError, match=words):
        table.accumulate([1, 2], deltas, existed)
    assert state(table) == before


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rows_that_would_round_a_delta_away_are_refused(dtype):
    table = lt.Table(1, dtype=dtype)
    table.upsert([1], [[4096]])
    with pytest.raises(lt.LongtailError, match=f"{dtype} rows, which would round small deltas"):
        table.accumulate([1], [[1]], True)
