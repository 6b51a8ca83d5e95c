"""The messages between shards and working copies, with no process group."""

import numpy as np
import pytest
import torch
from plain.hashes import mix

import longtail as lt
from longtail.distributed import wire
from longtail.errors import NonFiniteGradientError, StateError
from longtail.table import snapshot
from longtail.table.shard import Shard, owners
from longtail.table.state import state_of


def shards_of(count, dim=3, **options):
    tables = [lt.Table(dim, seed=1, **options) for _ in range(count)]
    for index, table in enumerate(tables):
        snapshot.narrow(state_of(table), Shard(index, count), 1)
    return tables


def working_copy(dim=3, **options):
    copy = lt.Table(dim, seed=1, **options)
    state_of(copy).become_working_copy()
    return copy


def pull(copy, shards, *keys):
    copy, shards = state_of(copy), list(map(state_of, shards))
    asked = wire.ask({copy: 0}, [(copy, some) for some in keys], len(shards)).messages()
    answers = [wire.answer([shard], [one]).data for shard, one in zip(shards, asked, strict=True)]
    assert [len(one) for one in answers] == list(map(wire.answer_bytes, asked))
    wire.fill([copy], asked, answers)
    return asked


@pytest.mark.parametrize("count", [1, 2, 3, 7, 1024])
def test_a_key_belongs_to_the_shard_that_has_its_bucket(count):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, 20_000)
    buckets = [mix(key % 2**64) >> 54 for key in keys.tolist()]
    shards = [Shard(index, count) for index in range(count)]
    by_bucket = np.array([one.index for one in shards for _ in one.buckets])
    np.testing.assert_array_equal(owners(keys, count), by_bucket[buckets])
    assert sum(one.share(101) for one in shards) == 101


@pytest.mark.parametrize("step", [1, 2, 1024, 10**6, 2**32, 2**44])
@pytest.mark.parametrize("count", [2, 3, 8, 48])
def test_patterned_ids_spread_evenly(step, count):
    sizes = np.bincount(owners(np.arange(500_000) * step, count))
    assert abs(sizes / sizes.mean() - 1).max() < 0.06


@pytest.mark.parametrize("dim", [1, 3, 16])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_copy_over_shards_trains_to_the_bits_of_one_table(dim, dtype):
    options = {"dtype": dtype, "admit": lt.admit.Counter(2), "evict": lt.evict.Idle(3)}
    plain, shards = lt.Table(dim, seed=1, **options), shards_of(3, dim, **options)
    copy, rng = working_copy(dim, **options), np.random.default_rng(dim)
    optimizer = lt.optim.Adam([plain, copy, *shards], lr=0.1)
    for size in (50, 0, 1, 200, 30, 80):
        keys = rng.integers(-60, 60, size)
        pull(copy, shards, keys[:10], keys[10:])
        read = [lt.nn.Embedding(table)(keys) for table in (plain, copy)]
        assert torch.equal(*read)
        (sum(read) * torch.randn(size, dim)).sum().backward()
        for shard, message in zip(
            shards, wire.take({0: state_of(copy)}, 3).messages(), strict=True
        ):
            wire.give([state_of(shard)], [message])
        optimizer.step()
    for listed in (lt.Table.to_arrow, lt.Table.pending):
        rows = [row for shard in shards for row in listed(shard).to_pylist()]
        assert sorted(rows, key=lambda row: row["key"]) == listed(plain).to_pylist() != []
    assert [shard.stats().clock for shard in shards] == [6] * 3


def test_each_key_is_asked_for_once():
    shards = shards_of(2)
    asked = pull(working_copy(), shards, np.arange(100) % 10, np.arange(12))
    assert sum(map(len, asked)) == 2 * 16 + 12 * 8


def test_one_bad_gradient_stops_every_shard():
    shards = shards_of(3)
    copy = working_copy()
    optimizers = [lt.optim.SGD([table], lr=1) for table in (*shards, copy)]
    weights = torch.ones(50, 1).index_fill(0, torch.tensor(7), torch.nan)
    (lt.nn.Embedding(copy)(np.arange(50)) * weights).sum().backward()
    messages = wire.take({0: state_of(copy)}, 3).messages()
    for shard, optimizer, message in zip(shards, optimizers, messages, strict=False):
        wire.give([state_of(shard)], [message])
        with pytest.raises(NonFiniteGradientError):
            optimizer.step()
        assert len(shard) == shard.stats().clock == 0


def test_damaged_messages_are_refused_or_harmless():
    [shard], rng = shards_of(1), np.random.default_rng(0)
    shard.upsert(range(9), np.ones((9, 3)))
    copy = working_copy()
    _ = lt.optim.SGD([copy], lr=1)
    [asked] = pull(copy, [shard], np.arange(20))
    lt.nn.Embedding(copy)(np.arange(20)).sum().backward()
    shard, copy = state_of(shard), state_of(copy)
    uses = [
        (asked, lambda message: wire.answer([shard], [message])),
        (wire.answer([shard], [asked]).data, lambda message: wire.fill([copy], [asked], [message])),
        (wire.take({0: copy}, 1).data, lambda message: wire.give([shard], [message])),
    ]
    for good, use in uses:
        use(np.concatenate([np.zeros(1, np.uint8), good])[1:])  # At an odd address.
        for byte in range(16):
            bad = good.copy()
            bad[byte] ^= rng.integers(4, 256)
            with pytest.raises(StateError, match="does not fit the tables"):
                use(bad)
        with pytest.raises(StateError, match="does not fit the tables"):
            use(good[:-8])
