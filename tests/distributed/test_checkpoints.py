"""Checkpoints of sharded tables."""

import json

import pytest
import torch
from plain.ranks import on_ranks
from plain.sharded import Net, assert_same, contents, optimizers_for, train
from plain.state import state

import longtail as lt
from longtail.checkpoint import loading
from longtail.errors import CheckpointError, InvalidValueError, LongtailWarning, StorageError


def go_on(rank, size, path, steps):
    torch.manual_seed(rank + 100 * steps[0])
    model = lt.distributed.shard(Net())
    optimizers = optimizers_for(model)
    if steps[0]:
        loading.SPARE_BYTES = 0 if rank == 1 else 2**30  # One rank has to load in place.
        assert lt.load(path, model, optimizers).extra == steps[0] - 1
    loaded = contents(model)
    for step in steps:
        train(model, optimizers, step, slice(rank, None, size), size)
        lt.save(path, model, optimizers, delta=True, keep=20, extra=step)
    return loaded, contents(model)


def loaded(path, **options):
    lt.load(path, model := Net(), **options)
    return model


def test_a_chain_passes_from_two_ranks_to_three_to_one_and_back(tmp_path):
    model = Net()
    optimizers = optimizers_for(model)
    for size, steps in [(2, range(3)), (3, range(3, 6)), (1, range(6, 8)), (2, range(8, 10))]:
        before = contents(loaded(tmp_path)) if steps[0] else None
        starts, ends = zip(*on_ranks(size, go_on, tmp_path, steps), strict=True)
        if before:
            assert_same(starts, before, tolerance=0)
        assert_same(ends, contents(loaded(tmp_path)), tolerance=0)
        for step in steps:
            train(model, optimizers, step, slice(None))
        assert_same(ends, contents(model))
    blooms = [state(one.bags.tables["b"]) for one in (model, loaded(tmp_path))]
    assert blooms[0]["bloom_words"] == blooms[1]["bloom_words"] != b""
    manifests = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("v*/manifest.json"))]
    assert [one["parent"] is None for one in manifests] == [True] + [False] * 9
    buckets = [file["buckets"] for file in manifests[0]["tables"]["names"]["rows"]]
    assert buckets == [[0, 512], [512, 1024]]


def failures(rank, size, folder):
    torch.manual_seed(0)
    model = lt.distributed.shard(Net())
    optimizers, path = optimizers_for(model), folder / "shared"
    train(model, optimizers, 0, slice(None))
    first = _rows(model)
    lt.save(path, model, optimizers)
    train(model, optimizers, 1, slice(None))

    with pytest.raises(CheckpointError, match="not the same directory for every rank"):
        lt.save(folder / f"rank{rank}", model)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StorageError, match="No space"):  # noqa: PT012
        if rank:
            patch.setattr("longtail.checkpoint.files.Folder.write", _full_disk)
        lt.save(path, model, optimizers, delta=True)
    assert lt.save(path, model, optimizers, delta=True) == 2

    if rank == 0:  # A file that only rank 1 reads.
        next(path.glob("v00000002/table*-rows1.arrow")).write_bytes(b"torn")
    with pytest.warns(LongtailWarning, match="loading version 1"):
        lt.load(path, model, optimizers)
    assert _rows(model) == first

    model.module.own = lt.nn.Embedding(table := lt.Table(1, seed=0))
    table.local = True
    with pytest.raises(InvalidValueError, match="other rows on each rank"):
        lt.save(path, model)
    table.upsert([1, 2, 3], [[1], [2], [3]])
    table.trainable = False
    lt.save(path, model)
    table.clear()
    lt.load(path, model)
    return len(table)


def _rows(model):
    return {name: table.to_arrow() for name, table in lt.tables(model).items()}


def _full_disk(*_):
    raise OSError(28, "No space left on device")


def test_a_failure_on_one_rank_is_every_ranks_and_loses_nothing(tmp_path):
    assert on_ranks(2, failures, tmp_path) == [3, 3]
