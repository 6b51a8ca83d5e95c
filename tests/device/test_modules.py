"""Every module and mode gives on a device what it gives on the host."""

import copy

import numpy as np
import pytest
import torch
from plain.devices import put, same_bits
from plain.models import Net, batch
from plain.state import state

import longtail as lt
from longtail.storage import Device

KEYS = torch.tensor([5, 7, 5, 5, -1, 9, 0, 7, 2**40, 3, 9])
OFFSETS = torch.tensor([0, 4, 4, 5, 7, 11])  # One bag repeats a key, and one is empty.
TIERS = pytest.mark.parametrize("tier", [None, Device(400)], ids=["no tier", "tier"])


def _trained(build, call, where, tier, steps=2, passes=1, weighted=False):
    """The outputs, the weights' gradients and the tables' rows, after a few steps."""
    torch.manual_seed(0)
    options = {"init": lt.init.Normal(1), "storage": where and tier}
    module = put(build(lambda dim, **more: lt.Table(dim, **options, **more)), where)
    tables, seen = lt.tables(module), []
    optimizer = lt.optim.Adagrad(tables, lr=0.5, initial_accumulator_value=1)
    for _ in range(steps):
        for number in range(passes):
            weights = (torch.rand(len(KEYS)) + 0.5).to(where).requires_grad_() if weighted else None
            out = call(module, (KEYS + number).to(where), OFFSETS.to(where), weights)
            assert (out.device, out.dtype) == (where or torch.device("cpu"), torch.float32)
            out.backward(torch.randn(out.shape).to(where))
            seen += [out.detach().cpu(), *([weights.grad.cpu()] if weighted else [])]
        optimizer.step()
    rows = [table.to_arrow() for table in tables.values()]
    seen += [torch.tensor(one[name].to_pylist()) for one in rows for name in one.column_names]
    return seen


def _compare(build, call, device, tier, exact=True, **options):
    got, expected = (_trained(build, call, where, tier, **options) for where in (device, None))
    torch.testing.assert_close(got, expected, **({"rtol": 0, "atol": 0} if exact else {}))


def _bags(module, keys, offsets, weights):
    return module(keys, offsets[:-1], weights)


@TIERS
@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn"])
def test_weights_get_their_gradient(device, tier, mode):
    def build(table):
        return lt.nn.EmbeddingBag(table(17), mode, padding_key=0)

    _compare(build, _bags, device, tier, weighted=True)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("max_norm", [None, 4.0])
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_max_and_max_norm(device, mode, max_norm, passes):
    def build(table):
        return lt.nn.EmbeddingBag(table(17), mode, max_norm)

    exact = not max_norm and (passes == 1 or mode != "max")
    _compare(build, _bags, device, Device(400), exact, passes=passes, weighted=mode != "max")


def test_the_first_of_equal_values_wins(device):
    module = put(lt.nn.EmbeddingBag(lt.Table(2, init=lt.init.Constant(1)), "max"), device)
    optimizer = lt.optim.SGD([module.table], lr=1)
    module([[4, 3, 4]]).sum().backward()
    optimizer.step()
    assert module.table.lookup([4, 3]).tolist() == [[0, 0], [1, 1]]


@TIERS
def test_a_collection_of_shared_tables_and_mixed_modes(device, tier):
    def build(table):
        shared = table(3)
        tables = {"e": shared, "b": table(17), "c": shared, "a": table(1), "d": shared}
        modes = {"a": "max", "b": "sqrtn", "c": "mean", "d": "sum", "e": "max"}
        return lt.nn.EmbeddingBagCollection(tables, modes)

    def call(module, keys, offsets, weights):
        return module(lt.Jagged(list("abcde"), keys, offsets, weights))

    _compare(build, call, device, tier, exact=False, weighted=True)


@TIERS
def test_gradients_accumulate_to_the_same_bits(device, tier):
    def call(module, keys, offsets, weights):
        return module(keys[:10].view(5, 2))

    _compare(lambda table: lt.nn.Embedding(table(17), padding_key=7), call, device, tier, passes=3)


COMPACT = {
    "multi hash": lambda table: lt.nn.MultiHashEmbedding(table(3), table(3), 3, "mul"),
    "adaptive": lambda table: lt.nn.AdaptiveEmbedding(table(3, admit=lt.admit.Counter(3)), 2),
    "dynamic dim": lambda table: lt.nn.DynamicDimEmbedding([table(2), table(3)], 2, "sqrtn"),
}


@pytest.mark.parametrize("kind", COMPACT)
def test_compact_embeddings(device, kind):
    _compare(COMPACT[kind], _bags, device, Device(400), exact=False, steps=3, weighted=True)


@TIERS
def test_a_whole_model_with_clipping(device, tier):
    results = []
    for where in (device, None):
        torch.manual_seed(0)
        model = put(Net(storage=where and tier), where)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1), lt.optim.SGD(lt.tables(model), 9)]
        norms = []
        for step in range(3):
            for limit in (0.05, 0.04):  # A second pass adds to a gradient that has been scaled.
                (model(*batch(step, 4)) - 1).square().mean().backward()
                norms.append(lt.clip_grad_norm_(model, limit))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        results.append([norms, [table.lookup(range(60)) for table in lt.tables(model).values()]])
    assert min(results[0][0]) > 0.05
    torch.testing.assert_close(*results)


@TIERS
def test_empty_batches_advance_the_clock(device, tier):
    module = put(lt.nn.EmbeddingBag(lt.Table(3, storage=tier)), device)
    optimizer = lt.optim.Adam([module.table])
    for offsets in ([], [0, 0], []):
        out = module(np.array([], np.int64), offsets)
        assert out.tolist() == [[0, 0, 0]] * len(offsets)
        out.sum().backward()
        optimizer.step()
    assert (module.table.stats().clock, len(module.table)) == (3, 0)


@TIERS
def test_evaluation_reads_zeros_for_new_keys_and_changes_nothing(device, tier):
    table = lt.Table(2, storage=tier)
    table.upsert([1], [[1, 2]])
    module, before = put(lt.nn.Embedding(table), device).eval(), state(table)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            assert module([1, 2]).tolist() == [[1, 2], [0, 0]]
    assert state(table) == before


@TIERS
def test_the_weights_gradient_alone_leaves_the_table_untouched(device, tier):
    module = put(lt.nn.EmbeddingBag(lt.Table(2, storage=tier), "sum"), device)
    optimizer, weights = lt.optim.SGD([module.table]), torch.ones(1, 2, requires_grad=True)
    torch.autograd.grad(module([[1, 2]], None, weights).sum(), weights)
    optimizer.step()
    assert module.table.stats().clock == 0


@TIERS
def test_backward_may_be_repeated_after_the_table_has_changed(device, tier):
    results = []
    for where in (device, None):
        module = put(lt.nn.Embedding(lt.Table(2, seed=0, storage=where and tier)), where)
        optimizer, loss = lt.optim.SGD([module.table], lr=1), module([1, 2, 2]).square().sum()
        for removed in (1, 2, 3):
            loss.backward(retain_graph=True)
            optimizer.step()
            module.table.remove([removed])
        results.append(state(module.table))
    assert results[0] == results[1]


@TIERS
def test_a_frozen_table_beside_one_that_learns(device, tier):
    tables = {name: lt.Table(1, storage=tier) for name in "ab"}
    for table in tables.values():
        table.upsert([1], [[1]])
    tables["a"].trainable = False
    module = put(lt.nn.EmbeddingBagCollection(tables), device)
    optimizer = lt.optim.SGD(tables, lr=1)
    for _ in range(2):
        module(lt.Jagged(["a", "b"], [1, 1], [0, 1, 2])).sum().backward()
    optimizer.step()
    assert module(lt.Jagged(["a", "b"], [1, 1], [0, 1, 2])).tolist() == [[1, -1]]


def test_strings_are_kept(device):
    module = put(lt.nn.Embedding(lt.Table(1, keep_strings=True, storage=Device(99))), device)
    optimizer = lt.optim.SGD([module.table])
    module(["cat"]).sum().backward()
    optimizer.step()
    assert module.table.to_arrow()["text"].to_pylist() == ["cat"]


def test_a_copy_has_the_newest_rows_and_a_tier_of_its_own(device):
    module = put(lt.nn.Embedding(lt.Table(2, storage=Device(99))), device)
    optimizer = lt.optim.SGD([module.table], lr=1)
    module([1]).sum().backward()
    optimizer.step()
    twin, before = copy.deepcopy(module), module([1])
    before.sum().backward()
    optimizer.step()
    assert same_bits(twin([1]), before)
    assert not same_bits(module([1]), before)


def test_bad_input_is_refused_as_on_the_host(device):
    module = put(lt.nn.EmbeddingBag(lt.Table(2, name="t", storage=Device(99))), device)
    with pytest.raises(lt.LongtailError, match=r"offsets\[1\] is 5"):
        module([1, 2], [0, 5])
    out, optimizer = module([1, 2], [0]), lt.optim.SGD([module.table])
    module.table.close()
    for call in (out.sum().backward, lambda: module([1], [0]), optimizer.step):
        with pytest.raises(lt.LongtailError, match="table 't' is closed"):
            call()
