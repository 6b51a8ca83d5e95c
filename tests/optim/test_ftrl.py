"""FTRL trains on from whatever a row holds."""

import numpy as np
import pytest
import torch
from plain.state import see

import longtail as lt

ROW = [1, -2, 0, 4]


def nudge(module, optimizer, key):
    (module([key]).sum() * 1e-3).backward()
    optimizer.step()


@pytest.mark.parametrize("before", [None, lt.optim.Adagrad, lt.optim.FTRL])
@pytest.mark.parametrize("settings", [{}, {"l2": 50}, {"l1": 1e-3, "group_lasso": True}], ids=str)
def test_an_upserted_row_is_kept_whatever_trained_it_before(before, settings):
    module = lt.nn.Embedding(table := lt.Table(4))
    if before:
        see(table, before([table]), [1])
    table.upsert([1], [ROW])
    nudge(module, lt.optim.FTRL([table], **settings), 1)
    np.testing.assert_allclose(table.lookup([1])[0], ROW, atol=1e-3)


def test_an_adaptive_id_keeps_the_shared_row_that_it_starts_from():
    module = lt.nn.AdaptiveEmbedding(lt.Table(4, admit=lt.admit.Counter(2)), buckets=1)
    module.shared.upsert([0], [ROW])
    optimizer = lt.optim.FTRL(lt.tables(module))
    for _ in range(3):
        nudge(module, optimizer, 7)
    np.testing.assert_allclose(module.table.lookup([7])[0], ROW, atol=1e-3)


def test_l1_still_zeroes_the_initial_value_of_a_rare_id():
    module = lt.nn.Embedding(table := lt.Table(4))
    nudge(module, lt.optim.FTRL([table], lr=0.2, l1=1), 1)
    assert table.lookup([1]).tolist() == [[0] * 4]


def test_a_schedule_does_not_rescale_rows():
    module = lt.nn.Embedding(table := lt.Table(4))
    table.upsert([1], [ROW])
    optimizer = lt.optim.FTRL([table])
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)
    for _ in range(3):
        nudge(module, optimizer, 1)
        schedule.step()
    np.testing.assert_allclose(table.lookup([1])[0], ROW, atol=1e-3)
