"""Only step() changes a table, so torch's ways of running a model need no special case."""

import numpy as np
import pytest
import torch
from plain.models import Net, batch, optimizers_of, train
from plain.state import column, model_state, random_keys, see, state
from torch.utils.checkpoint import checkpoint

import longtail as lt
from longtail.errors import LongtailWarning


@pytest.fixture
def table():
    return lt.Table(4, init=lt.init.Constant(1))


@pytest.fixture
def optimizer(table):
    return lt.optim.SGD([table], lr=1)


def test_neither_forward_nor_backward_changes_the_table(table, optimizer):
    see(table, optimizer, [1])
    before, module = state(table), lt.nn.Embedding(table)
    assert module([1, 2])[:, 0].tolist() == [0, 1]
    module(random_keys(10_000)).sum().backward()
    assert not module.eval()(random_keys(10_000)).any()
    assert state(table) == before
    optimizer.zero_grad()
    optimizer.step()
    assert state(table) == before


def test_only_backpropagated_occurrences_count(table, optimizer):
    module = lt.nn.Embedding(table)
    module([1, 1, 9])
    see(table, optimizer, [1] * 100 + [2])
    assert column(table, "count") == {1: 100, 2: 1}


def test_the_clock_moves_only_when_backward_reached_the_table(table, optimizer):
    optimizer.step()
    see(table, optimizer, [])
    see(table, optimizer, [5])
    assert column(table, "last_step") == {5: 2}


@pytest.mark.parametrize("length", [1, 20])
def test_micro_batches_equal_one_batch_bit_for_bit(length):
    keys, grad = torch.randint(300, (32, length)), torch.randn(32, 17)
    states = []
    for pieces in (1, 4):
        table = lt.Table(17, seed=0)
        module, optimizer = lt.nn.EmbeddingBag(table), lt.optim.Adagrad([table])
        for some_keys, some_grad in zip(keys.chunk(pieces), grad.chunk(pieces), strict=True):
            module(some_keys).backward(some_grad)
        optimizer.step()
        states.append(state(table))
    assert states[0] == states[1]


def test_a_lookup_made_before_the_table_changed_updates_the_right_rows(table, optimizer):
    table.upsert([1], [[5] * 4])
    early = lt.nn.Embedding(table)([1, 2])
    table.remove([1])
    see(table, optimizer, [3, 2])  # 3 takes over the memory of 1.
    early.sum().backward()
    optimizer.step()
    assert table.lookup([1, 2, 3])[:, 0].tolist() == [0, -1, 0]
    assert len(table) == 3


def test_inputs_and_gradients_may_be_overwritten_once_they_are_passed(table, optimizer):
    keys, offsets, grad = torch.arange(30), torch.tensor([0]), torch.ones(1, 4)
    out = lt.nn.EmbeddingBag(table, "sum")(keys, offsets)
    keys.fill_(99), offsets.fill_(99)
    out.backward(grad)
    grad.fill_(float("nan"))
    optimizer.step()
    assert column(table, "vector") == {key: [0] * 4 for key in range(30)}


def test_the_output_may_be_changed_in_place(table, optimizer):
    weights = torch.ones(1, requires_grad=True)
    lt.nn.EmbeddingBag(table, "sum")([1], [0], weights).mul_(3).sum().backward()
    optimizer.step()
    assert (table.lookup([1])[0, 0], weights.grad.item()) == (-2, 12)


def test_a_second_backward_needs_retain_graph(table, optimizer):
    out = lt.nn.Embedding(table)([1])
    out.backward(torch.ones(1, 4), retain_graph=True)
    out.backward(torch.ones(1, 4))
    with pytest.raises(RuntimeError, match="second time"):
        out.backward(torch.ones(1, 4))
    optimizer.step()
    assert table.lookup([1])[0, 0] == -1


def test_asking_for_other_gradients_leaves_the_table_none(table, optimizer):
    weights = torch.ones(2, requires_grad=True)
    out = lt.nn.EmbeddingBag(table, "sum")([1, 2], [0], weights)
    assert torch.autograd.grad(out.sum(), weights)[0].tolist() == [4, 4]
    optimizer.step()
    assert len(table) == 0


def test_a_frozen_table_takes_no_gradient(table):
    other = lt.Table(1)
    optimizer = lt.optim.SGD([table, other])
    table.trainable = False
    assert not lt.nn.Embedding(table)([1]).requires_grad
    module = lt.nn.EmbeddingBagCollection({"frozen": table, "other": other})
    module(lt.Jagged(["frozen", "other"], [1, 1], [0, 1, 2])).sum().backward()
    table.trainable = True
    optimizer.step()
    assert (len(table), len(other)) == (0, 1)


def test_gathering_gradients_with_no_optimizer_warns_once():
    model = Net()
    lt.tables(model)
    with pytest.warns(LongtailWarning, match="has no optimizer") as caught:
        model(*batch(0)).sum().backward()
    assert any("table 'user'" in str(warning.message) for warning in caught)
    model(*batch(0)).sum().backward()  # The suite turns a second warning into an error.


def trained(wrap):
    torch.manual_seed(0)
    model = Net()
    train(wrap(model), optimizers_of(model), range(4))
    assert len(model.user.table) > 0
    return model


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_activations_give_the_same_model(reentrant):
    def recomputed(model):
        anchor = torch.zeros(1, requires_grad=True)
        return lambda *x: checkpoint(lambda _: model(*x), anchor, use_reentrant=reentrant)

    assert model_state(trained(recomputed)) == model_state(trained(lambda model: model))


@pytest.mark.compiles
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_tables_train_the_same_under_torch_compile(backend):
    compiled = trained(lambda model: torch.compile(model, backend=backend))
    eager = trained(lambda model: model)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.compiles
def test_a_whole_compiled_step_trains_the_table(table, optimizer):
    module = lt.nn.Embedding(table)

    @torch.compile(backend="aot_eager")
    def step(keys):
        (module(keys) * 2).sum().backward()
        optimizer.step()

    for _ in range(3):
        step(torch.tensor([7]))
    assert table.lookup([7])[0, 0] == -5


def test_autocast_and_inference_mode(table, optimizer):
    module, head = lt.nn.Embedding(table), torch.nn.Linear(4, 1)
    with torch.inference_mode():
        assert module([1]).sum() == 4
    with torch.autocast("cpu", torch.bfloat16):
        head(module([1])).sum().backward()
    optimizer.step()
    np.testing.assert_allclose(table.lookup([1]), 1 - head.weight.detach(), atol=0.01)
