import numpy as np
import pytest
import torch
from plain.state import state

import longtail as lt
from longtail import _core


def train(tables, bags, length, mode):
    """Large enough that the core splits the work, across tables or within one."""
    rng = np.random.default_rng(0)
    named = {f"f{i}": lt.Table(17 + 8 * i, seed=i) for i in range(tables)}
    module = lt.nn.EmbeddingBagCollection(named | {"again": named["f0"]}, mode)
    alone = lt.nn.EmbeddingBag(named["f0"], mode, max_norm=0.05)
    optimizer, outputs = lt.optim.Adam(named, lr=0.01), []
    for step in range(4):
        keys = rng.zipf(1.1, (tables + 1, bags * length))
        weights = None if mode == "max" else rng.random(keys.size)
        offsets = np.arange(0, keys.size + 1, length)
        out = module(lt.Jagged([*named, "again"], keys.ravel(), offsets, weights))
        out.backward(torch.from_numpy(rng.standard_normal(out.shape, np.float32)))
        if step % 2:
            alone(keys[0].reshape(bags, length)).sum().backward()
        optimizer.step()
        outputs.append(out.detach().numpy().tobytes())
    return outputs, [state(table) for table in named.values()]


CASES = [(1, 40_000, 1, "sum"), (1, 2000, 20, "sqrtn"), (7, 500, 6, "mean"), (2, 4000, 5, "max")]


@pytest.mark.parametrize("case", CASES)
def test_the_table_is_the_same_bit_for_bit_at_any_thread_count(case):
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(train(*case))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("case", CASES)
def test_every_instruction_set_gives_the_same_bits(case):
    results = []
    for isa in _core.available_isas():
        _core.select_isa(isa)
        results.append(train(*case))
    assert all(result == results[0] for result in results)
