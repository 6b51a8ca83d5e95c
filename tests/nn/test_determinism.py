import numpy as np
import pytest
import torch
from plain.state import state

import longtail as lt
from longtail import _core


def train(tables, bags, length, mode, options):
    """Large enough that the core splits the work, across tables or within one."""
    rng = np.random.default_rng(0)
    named = {f"f{i}": lt.Table(17 + 8 * i, seed=i, **options) for i in range(tables)}
    module = lt.nn.EmbeddingBagCollection(named | {"again": named["f0"]}, mode)
    alone = lt.nn.EmbeddingBag(named["f0"], mode, max_norm=0.05)
    optimizer, outputs = lt.optim.Adam(named, lr=0.01, shrink=0.01, shrink_every=2), []
    for step in range(4):
        keys = rng.zipf(1.1, (tables + 1, bags * length))
        weights = None if mode == "max" else rng.random(keys.size)
        offsets = np.arange(0, keys.size + 1, length)
        out = module(lt.Jagged([*named, "again"], keys.ravel(), offsets, weights))
        out.backward(torch.from_numpy(rng.standard_normal(out.shape, np.float32)))
        if step % 2:
            alone(keys[0].reshape(bags, length)).sum().backward()
        lt.clip_grad_norm_(module, 100)
        optimizer.step()
        outputs.append(out.detach().numpy().tobytes())
    return outputs, [state(table) for table in named.values()]


COUNTED = {"admit": lt.admit.Counter(2), "evict": lt.evict.Capacity(900), "dtype": "bfloat16"}
SKETCHED = {"admit": lt.admit.Bloom(2, 1000, 0.2), "evict": lt.evict.Idle(1), "dtype": "float16"}
CASES = [
    (1, 40_000, 1, "sum", {}),
    (1, 2000, 20, "sqrtn", {}),
    (7, 500, 6, "mean", {}),
    (2, 4000, 5, "max", {}),
    (1, 40_000, 1, "sum", COUNTED),
    (1, 2000, 20, "mean", SKETCHED),
]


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


@pytest.mark.parametrize("options", [{}, COUNTED, SKETCHED])
def test_the_order_of_keys_in_a_step_changes_nothing(options):
    states = []
    for order in (slice(None), slice(None, None, -1)):
        rng, table = np.random.default_rng(0), lt.Table(3, seed=0, **options)
        module, optimizer = lt.nn.Embedding(table), lt.optim.Adagrad([table])
        for _ in range(6):
            keys, grad = rng.permutation(30_000)[:15_000], rng.standard_normal((15_000, 3), "f4")
            module(keys[order]).backward(torch.from_numpy(grad[order].copy()))
            lt.clip_grad_norm_(module, 1)
            optimizer.step()
        states.append(state(table))
    assert len(table) > 0
    assert states[0] == states[1]
