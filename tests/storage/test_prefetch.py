"""Rows that are fetched ahead spare the lookup its reads, and are never out of date."""

import os
from pathlib import Path

import numpy as np
import pytest
from plain.stacks import spill_files
from plain.state import random_keys, see, state

import longtail as lt
from longtail.errors import StorageError
from longtail.storage import Disk, Memory

COUNTS = Path("/proc/thread-self/io")
KEYS = random_keys(60_000)
SCATTERED = KEYS[10_000:50_000:100]  # Several pages apart, and none still to be written.

pytestmark = pytest.mark.skipif(not COUNTS.exists(), reason="counts reads through /proc")


def tables(folder, dim=16):
    storage = [Memory(2000 * (32 + 4 * dim)), Disk(folder / "spill")]
    pair = lt.Table(dim, seed=0), lt.Table(dim, seed=0, storage=storage)
    rows = np.random.default_rng(0).standard_normal((len(KEYS), dim), np.float32)
    for table in pair:
        table.upsert(KEYS, rows)
    return pair


def empty_page_cache(folder):
    with spill_files(folder)[0].open("rb") as file:
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reads_in_lookup(table, keys, plain):
    """The read calls that this thread makes to get the right rows."""
    expected, before = plain.lookup(keys), COUNTS.read_text().split()
    found, after = table.lookup(keys), COUNTS.read_text().split()
    np.testing.assert_equal(found, expected)
    at = before.index("syscr:") + 1
    return int(after[at]) - int(before[at])


@pytest.mark.parametrize("dim", [16, 130])
@pytest.mark.parametrize("cold", [False, True])
def test_a_lookup_reads_nothing_that_was_fetched_ahead(tmp_path, cold, dim):
    plain, table = tables(tmp_path, dim)
    if cold:
        empty_page_cache(tmp_path)
    lots = np.split(SCATTERED, [300, 340])
    for keys in lots[:2]:
        table.prefetch(keys)
    counts = [reads_in_lookup(table, keys, plain) for keys in lots]
    assert max(counts[:2]) < 10 < len(lots[2]) <= counts[2]


def test_rows_that_change_after_they_were_fetched_are_read_again(tmp_path):
    plain, table = tables(tmp_path)
    optimizers = [lt.optim.SGD([one], shrink=0.5, shrink_every=2) for one in (plain, table)]
    for step in range(4):  # Every second one rewrites the file in place.
        table.prefetch(SCATTERED[step::4])
        table.lookup(SCATTERED[step::4][:1])  # Waits for them.
        for one, optimizer in zip((plain, table), optimizers, strict=True):
            see(one, optimizer, SCATTERED[step::40])
        np.testing.assert_equal(table.lookup(SCATTERED[step::4]), plain.lookup(SCATTERED[step::4]))
    assert state(table) == state(plain)


def test_rows_that_are_fetched_and_never_used_make_way_for_others(tmp_path):
    plain, table = tables(tmp_path, 64)
    table.prefetch(np.setdiff1d(KEYS, SCATTERED))  # More than a table keeps copies of.
    for _ in range(300):
        table.prefetch(KEYS[5001:5003])
    table.prefetch(SCATTERED)
    assert reads_in_lookup(table, SCATTERED, plain) < 10


def test_a_fetch_that_fails_leaves_the_error_to_the_lookup(tmp_path):
    _, table = tables(tmp_path)
    os.truncate(spill_files(tmp_path)[0], 0)
    table.prefetch(SCATTERED)
    with pytest.raises(StorageError, match="spill"):
        table.lookup(SCATTERED)
