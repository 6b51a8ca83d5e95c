"""One budget for several tables."""

import numpy as np
import pytest
from plain.state import random_keys, see

import longtail as lt
from longtail.errors import StorageError
from longtail.storage import Disk, Memory
from longtail.table.budget import Budget


def within(limit, folder, n=3):
    tables = [lt.Table(64, name=f"t{i}") for i in range(n)]
    return tables, Budget(tables, Memory(limit), Disk(folder)), lt.optim.Adagrad(tables)


def cached(table):
    return table.stats().tiers[0].rows


def test_it_holds_as_tables_grow_and_the_busiest_gets_the_most(tmp_path):
    (busy, quiet, tiny), budget, optimizer = within(8 << 20, tmp_path)
    quiet.upsert(random_keys(20_000), np.ones((20_000, 64)))
    for step in range(60):
        see(busy, optimizer, random_keys(1000, step))
        see(quiet, optimizer, random_keys(20_000)[step * 100 :][:100])
        see(tiny, optimizer, np.arange(200))
        budget.enforce_budget()
        assert sum(table.stats().bytes for table in (busy, quiet, tiny)) <= 8 << 20
    assert cached(busy) > 5 * cached(quiet) > 0
    assert cached(tiny) == 200
    assert sum(table.stats().bytes for table in (busy, quiet, tiny)) > 6 << 20


def test_the_shares_come_back_after_a_load(tmp_path):
    (table,), budget, optimizer = within(8 << 20, tmp_path, n=1)
    model, keys = lt.nn.Embedding(table), random_keys(10_000)
    for _ in range(20):
        see(table, optimizer, keys)
        budget.enforce_budget()
    lt.save(tmp_path / "saved", model)
    lt.load(tmp_path / "saved", model)
    assert cached(table) < 5000
    budget.enforce_budget()
    table.lookup(keys)
    assert cached(table) == 10_000


def test_indexes_that_outgrow_it_are_an_error(tmp_path):
    (table,), budget, optimizer = within(1 << 20, tmp_path, n=1)
    see(table, optimizer, random_keys(50_000))
    with pytest.raises(
        StorageError, match=r"cannot spill to disk, but the memory budget is 1\.0 MiB"
    ):
        budget.enforce_budget()
