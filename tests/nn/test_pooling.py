"""Outputs and gradients against torch, and against a plain loop where torch has no such mode."""

import numpy as np
import pytest
import torch
from plain import pooling as plain
from plain.state import DIMS, column, random_keys
from torch.testing import assert_close

import longtail as lt

KEYS = torch.from_numpy(random_keys(40))


def twins(dim):
    """A table, and the same rows as a float64 tensor."""
    table, weight = lt.Table(dim), torch.randn(len(KEYS), dim)
    table.upsert(KEYS, weight)
    return table, weight.double().requires_grad_()


def assert_same_rows(table, weight):
    assert_close(
        torch.from_numpy(table.lookup(KEYS)), weight.detach().float(), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("dim", [*DIMS, 8, 32, 64])
@pytest.mark.parametrize("mode", ["sum", "weighted sum", "mean", "max"])
def test_training_equals_torch_embedding_bag(isa, dim, mode):
    weighted, mode = mode.startswith("weighted"), mode.split()[-1]
    table, weight = twins(dim)
    ours = lt.nn.EmbeddingBag(table, mode)
    theirs = torch.nn.EmbeddingBag.from_pretrained(weight.detach(), freeze=False, mode=mode)
    optimizers = lt.optim.SGD([table], lr=0.1), torch.optim.SGD(theirs.parameters(), lr=0.1)
    # Few long bags keep the gradient by bag, and many short ones sum it by key.
    for bags, longest in [(3, 30), (50, 3), (0, 1), (4, 0), (20, 1)] * 3:
        slots, bounds = plain.random_bags(len(KEYS), bags, longest)
        weights = torch.randn(len(slots)) if weighted else None
        out, grad = ours(KEYS[slots], bounds[:-1], weights), torch.randn(bags, dim)
        assert out.shape == (bags, dim)
        out.backward(grad)
        if bags:
            expected = theirs(slots, bounds[:-1], weights.double() if weighted else None)
            expected.backward(grad.double())
            assert_close(out, expected.float(), rtol=1e-4, atol=1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_rows(table, theirs.weight)


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn", "max"])
def test_weights_max_norm_and_padding_equal_a_plain_loop(isa, dim, mode):
    table, weight = twins(dim)
    optimizer = lt.optim.SGD([table], lr=0.1)
    for step in range(8):
        max_norm, padding = (dim**0.5 if step & 1 else None), (3 if step & 2 else None)
        if mode == "max" and dim == 1:
            max_norm = None  # Every clipped row would tie.
        slots, bounds = plain.random_bags(8 if padding else len(KEYS), 5, 12)
        weights = twin = None
        if step & 4 and mode != "max":
            weights = (torch.rand(len(slots)) + 0.1).requires_grad_()
            twin = weights.detach().double().requires_grad_()
        module = lt.nn.EmbeddingBag(table, mode, max_norm, True, padding and KEYS[padding].item())
        out, grad = module(KEYS[slots], bounds, weights), torch.randn(5, dim)
        expected = plain.pool(weight, slots, bounds, mode, twin, max_norm, padding)
        assert_close(out, expected.float(), rtol=1e-4, atol=1e-4)
        out.backward(grad)
        expected.backward(grad.double())
        if weights is not None:
            assert_close(weights.grad, twin.grad.float(), rtol=1e-3, atol=1e-3)
        optimizer.step()
        weight = (weight - 0.1 * weight.grad).detach().requires_grad_()
    assert_same_rows(table, weight)


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn", "max"])
def test_a_collection_equals_its_features_one_by_one(isa, mode):
    (shared, shared_weight), (own, own_weight) = twins(17), twins(3)
    module = lt.nn.EmbeddingBagCollection({"history": shared, "user": own, "item": shared}, mode)
    optimizers = (
        lt.optim.Adagrad([shared, own], lr=0.1, initial_accumulator_value=0.1),
        torch.optim.Adagrad([shared_weight, own_weight], lr=0.1, initial_accumulator_value=0.1),
    )
    for _ in range(20):
        slots, bounds = plain.random_bags(len(KEYS), 4 * 3, 20)
        weights = None if mode == "max" else (torch.rand(len(slots)) + 0.1).requires_grad_()
        twin = None if mode == "max" else weights.detach().double().requires_grad_()
        out = module(lt.Jagged(["item", "unused", "history", "user"], KEYS[slots], bounds, weights))
        columns = [(shared_weight, 2), (own_weight, 3), (shared_weight, 0)]
        expected = torch.cat(
            [plain.pool(w, slots, bounds[3 * f : 3 * f + 4], mode, twin) for w, f in columns], 1
        )
        assert_close(out, expected.float(), rtol=1e-4, atol=1e-4)
        grad = torch.randn(3, 37)
        out.backward(grad)
        expected.backward(grad.double())
        if weights is not None:
            assert_close(weights.grad, twin.grad.float(), rtol=1e-3, atol=1e-3)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_rows(shared, shared_weight)
    assert_same_rows(own, own_weight)


@pytest.mark.parametrize("dim", DIMS)
def test_features_of_length_1_and_50_share_a_table_as_in_torch(isa, dim):
    table, weight = twins(dim)
    item, history = lt.nn.Embedding(table), lt.nn.Embedding(table)
    optimizers = (
        lt.optim.Adagrad([table], lr=0.1, eps=0.1),
        torch.optim.Adagrad([weight], lr=0.1, eps=0.1),
    )
    for _ in range(20):
        one, many = torch.randint(40, (2, 1)), torch.randint(40, (2, 50))
        out, expected = item(KEYS[one]) * history(KEYS[many]), weight[one] * weight[many]
        assert_close(out, expected.float(), rtol=1e-3, atol=1e-3)
        grad = torch.randn(2, 50, dim) / 10
        out.backward(grad)
        expected.backward(grad.double())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_rows(table, weight)


@pytest.mark.parametrize(("mode", "weights"), [("mean", [1.0, -1.0]), ("sqrtn", [0.0, 0.0])])
def test_a_zero_divisor_gives_zeros_and_no_gradient(mode, weights):
    table, weight = twins(4)
    optimizer, weights = lt.optim.SGD([table], lr=1), torch.tensor(weights, requires_grad=True)
    out = lt.nn.EmbeddingBag(table, mode)(KEYS[:2], [0], weights)
    out.sum().backward()
    optimizer.step()
    assert not out.any()
    assert not weights.grad.any()
    assert_same_rows(table, weight)


def test_padding_reads_as_zeros_and_never_gets_a_row():
    table = lt.Table(2, init=lt.init.Constant(1))
    optimizer = lt.optim.SGD([table])
    out = lt.nn.Embedding(table, padding_key="<pad>")([["5", "<pad>"], ["<pad>", "5"]])
    assert out[..., 0].tolist() == [[1, 0], [0, 1]]
    out.sum().backward()
    optimizer.step()
    assert column(table, "count") == {5: 2}


def test_two_dimensional_keys_are_bags_of_one_length():
    table, weight = twins(3)
    table.trainable = False
    slots = torch.randint(40, (4, 6))
    assert_close(lt.nn.EmbeddingBag(table)(KEYS[slots]), weight[slots].mean(1).float())
    assert lt.nn.EmbeddingBag(table)(np.empty((2, 0), int)).tolist() == [[0] * 3] * 2


def test_a_keyed_jagged_tensor_is_accepted_by_its_methods():
    class KeyedJaggedTensor:
        def keys(self):
            return ["a"]

        def values(self):
            return KEYS[:3]

        def offsets(self):
            return torch.tensor([0, 2, 3], dtype=torch.int32)

        def weights_or_none(self):
            return None

    table, weight = twins(3)
    out = lt.nn.EmbeddingBagCollection({"a": table})(KeyedJaggedTensor())
    assert_close(out, torch.stack([weight[:2].sum(0), weight[2]]).float())
