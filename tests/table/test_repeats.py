"""Steps on data that has come before."""

import copy

import numpy as np
import pytest

import longtail as lt
from longtail.optim.optimizer import step_all

FILTERS = [lt.admit.Counter(3), lt.admit.Bloom(3, 1000)]


def epoch(table, optimizer, batches, repeated):
    for keys in batches:
        lt.nn.Embedding(table)(np.array(keys, np.int64)).sum().backward()
        step_all([optimizer], repeated)


def standing(table, *keys):
    return [(info.admitted, info.count) for info in map(table.describe, keys)]


@pytest.mark.parametrize("evict", [None, lt.evict.Idle(100)])
@pytest.mark.parametrize("admit", FILTERS)
def test_only_new_data_counts(admit, evict):
    table = lt.Table(2, admit=admit, evict=evict)
    optimizer = lt.optim.SGD([table])
    for repeated in range(4):
        epoch(table, optimizer, [[1, 2, 3, 3], [2, 3, 3], [3]], repeated)
        assert standing(table, 1, 2, 3) == [(False, 1), (False, 2), (True, 5)]
    epoch(table, optimizer, [[1, 2, 3]], 0)
    assert standing(table, 1, 2, 3) == [(False, 2), (True, 3), (True, 6)]


def test_a_repeat_that_overtakes_the_first_sight_counts_nothing():
    table = lt.Table(2, admit=lt.admit.Counter(2), evict=lt.evict.Idle(100))
    optimizer = lt.optim.SGD([table])
    for repeated in (1, 0, 2, 1):
        epoch(table, optimizer, [[7]], repeated)
    assert table.pending().select(["key", "count"]).to_pylist() == [{"key": 7, "count": 1}]


@pytest.mark.parametrize("admit", FILTERS)
def test_rows_in_use_stay_and_an_evicted_id_returns_in_each_epoch(admit):
    table = lt.Table(2, admit=admit, evict=lt.evict.Idle(3))
    optimizer = lt.optim.SGD([table])
    for repeated in range(4):
        epoch(table, optimizer, [[1, 2, 9], [1, 2]], repeated)
        table = copy.deepcopy(table)  # As across a checkpoint.
        optimizer = lt.optim.SGD([table])
        epoch(table, optimizer, [[1, 2]], repeated)
        assert table.contains([1, 2, 9]).tolist() == [True, True, False]
        epoch(table, optimizer, [[1]] * 4, repeated)
        assert table.contains([1, 2, 9]).tolist() == [True, False, False]
    assert table.describe(1).count == 7
