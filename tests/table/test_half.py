"""Rows of 16-bit floats."""

import numpy as np
import pytest
import torch
from plain.state import DIMS, see

import longtail as lt

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def all_values(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    return values[values.isfinite()].sort().values


@pytest.mark.parametrize("dim", [1, 21])
def test_every_value_and_every_tie_rounds_as_in_torch(isa, dtype, dim):
    exact = all_values(dtype)
    ties = (exact[1:].double() / 2 + exact[:-1].double() / 2).float()
    values = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1])])
    values = values[: len(values) // dim * dim].view(-1, dim)
    table = lt.Table(dim, dtype=dtype)
    table.upsert(np.arange(len(values)), values)
    assert torch.equal(torch.from_numpy(table.lookup(range(len(values)))), values.to(dtype).float())


@pytest.mark.parametrize("dim", DIMS)
def test_a_step_lands_on_a_neighbour_of_the_float32_result(isa, dtype, dim):
    half, full, keys = lt.Table(dim, dtype=dtype, seed=0), lt.Table(dim), np.arange(5)
    start = lt.nn.Embedding(half)(keys).detach()
    assert torch.equal(start, lt.nn.Embedding(lt.Table(dim, seed=0))(keys).to(dtype).float())
    full.upsert(keys, start)
    grad = torch.randn(2, dim)
    for table in (half, full):
        optimizer = lt.optim.Adagrad([table], initial_accumulator_value=1, weight_decay=0.1)
        lt.nn.EmbeddingBag(table)([0, 1, 2, 3, 4, 0], [0, 4]).backward(grad)
        optimizer.step()
    grid, rounded = all_values(dtype).numpy(), half.lookup(keys)
    below = grid[np.searchsorted(grid, full.lookup(keys), side="right") - 1]
    above = grid[np.searchsorted(grid, full.lookup(keys))]
    assert ((rounded == below) | (rounded == above)).all()


@pytest.mark.parametrize("start", [1.0, -1.0, 2.0**-20])
def test_updates_too_small_to_show_add_up(dtype, start):
    table, keys = lt.Table(16, dtype=dtype, init=lt.init.Constant(start)), np.arange(500)
    lr = abs(start) / 8192
    optimizer = lt.optim.SGD([table], lr=lr)
    for _ in range(400):
        see(table, optimizer, keys)
    moved = start - table.lookup(keys).astype(np.float64)
    assert moved.mean() == pytest.approx(400 * lr, rel=0.05)
    assert abs(np.corrcoef(moved[:, 0], moved[:, 1])[0, 1]) < 0.15


def test_a_row_never_becomes_infinite(dtype):
    table, largest = lt.Table(1, dtype=dtype), torch.finfo(dtype).max
    table.upsert([1], [[-largest]])
    see(table, lt.optim.SGD([table], lr=largest / 2), [1])
    assert table.lookup([1]).item() == -largest
    with pytest.raises(lt.LongtailError, match="within"):
        table.upsert([1], [[largest * 1.002]])


def test_it_takes_half_the_bytes(dtype):
    sizes = []
    for table in (lt.Table(64), lt.Table(64, dtype=dtype)):
        table.upsert(range(1000), np.ones((1000, 64)))
        sizes.append(table.stats().bytes)
    assert sizes[0] - sizes[1] == 1000 * 64 * 2
