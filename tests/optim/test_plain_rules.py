"""Each rule against its plain twin, with clipping and weight decay both active."""

import copy

import numpy as np
import pytest
import torch
from plain import rules
from plain.state import DIMS, see

import longtail as lt

ADAGRAD = {"lr": 0.1, "initial_accumulator_value": 0.01}
ADAM = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3}
DECAY = {"accumulator_decay_step": 4, "accumulator_decay_rate": 0.5}
FTRL = {"lr": 0.3, "l1": 0.2, "l2": 0.4, "initial_accumulator_value": 0.1}
RULES = {
    "sgd": (lt.optim.SGD, rules.sgd, {"lr": 0.1}),
    "adagrad": (lt.optim.Adagrad, rules.adagrad, ADAGRAD | {"eps": 1e-3}),
    "rowwise": (lt.optim.RowwiseAdagrad, rules.rowwise_adagrad, ADAGRAD | {"eps": 1e-3}),
    "decay": (lt.optim.AdagradDecay, rules.adagrad_decay, ADAGRAD | DECAY),
    "adam": (lt.optim.Adam, rules.adam, ADAM),
    "adamw": (lt.optim.AdamW, rules.adam, ADAM),
    "async": (lt.optim.AdamAsync, rules.adam, ADAM),
    "rmsprop": (lt.optim.AdamAsync, rules.adam, ADAM | {"rmsprop": True}),
    "ftrl": (lt.optim.FTRL, rules.ftrl, FTRL | {"group_lasso": False}),
    "group lasso": (lt.optim.FTRL, rules.ftrl, FTRL | {"group_lasso": True}),
}


def test_every_optimizer_has_a_twin():
    assert {ours.__name__ for ours, _, _ in RULES.values()} == set(lt.optim.__all__)


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("name", RULES)
def test_it_equals_its_twin(isa, dim, name):
    ours, twin, settings = RULES[name]
    rng, table = np.random.default_rng(0), lt.Table(dim, init=lt.init.Normal(0.5))
    module, limit = lt.nn.Embedding(table), 1.5 * dim**0.5
    optimizer = ours([table], **settings, weight_decay=0.3)
    rows, states = module(range(8)).detach().double().numpy(), [{} for _ in range(8)]
    for t in range(1, 101 if dim == 17 else 21):
        keys = rng.integers(0, 8, t % 6)
        grad = rng.standard_normal((len(keys), dim), np.float32)
        module(keys).backward(torch.from_numpy(grad))
        lt.clip_grad_norm_(module, limit)
        optimizer.step()
        sums = {key: grad[keys == key].sum(0, np.float64) for key in set(keys)}
        scale = min(1, limit / (np.linalg.norm(list(sums.values())) + 1e-6))
        for key, g in sums.items():
            w, g = rows[key], scale * g
            w, g = (w * (1 - settings["lr"] * 0.3), g) if name == "adamw" else (w, g + 0.3 * w)
            rows[key], _ = twin(w, g, states[key], t, **settings)
    np.testing.assert_allclose(module(range(8)).detach(), rows, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("dim", [1, 16, 21])
@pytest.mark.parametrize(("shrink", "every"), [(0.05, 3), (1e-4, 1), (20, 6)])
@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise", "decay", "adam", "rmsprop"])
def test_shrink_reaches_unseen_rows_at_each_elements_own_rate(isa, name, shrink, every, dim):
    ours, twin, settings = RULES[name]
    table = lt.Table(dim, init=lt.init.Normal(1))
    module = lt.nn.Embedding(table)
    optimizer = ours([table], **settings, shrink=shrink, shrink_every=every)
    row, state, grad = module([1])[0].detach().double().numpy(), {}, torch.randn(1, dim)
    module([1]).backward(grad)
    row, first_rate = twin(row, grad[0].double().numpy(), state, 1, **settings)
    for t in range(1, 7):
        see(table, optimizer, [2])
        correction = np.sqrt(1 - 0.95**t) / (1 - 0.8**t) / (np.sqrt(0.05) / 0.2)
        rate = first_rate * (correction if name == "adam" else 1)
        row = row * (1 + rate * shrink) ** -every if t % every == 0 else row
        np.testing.assert_allclose(table.lookup([1])[0], row, rtol=2e-5, atol=1e-7)
    assert table.describe(1).last_step == 1


def test_a_huge_shrink_gives_zeros_and_not_nan():
    table = lt.Table(3)
    table.upsert([1], [[1, -1, 0]])
    see(table, lt.optim.Adagrad([table], lr=1, shrink=1e30, shrink_every=1), [])
    assert np.abs(table.lookup([1])).max() < 1e-17
    optimizer = lt.optim.Adagrad([table], lr=1, shrink=1, shrink_every=31)
    for _ in range(31):
        see(table, optimizer, [])
    assert not table.lookup([1]).any()


def test_ftrl_refuses_shrink_and_zeroes_whole_rows_with_group_lasso():
    table = lt.Table(4, evict=lt.evict.SmallNorm(1e-9, every=1))
    with pytest.raises(lt.LongtailError, match="no shrink"):
        lt.optim.FTRL([table], shrink=0.1)
    see(table, lt.optim.FTRL([table], lr=1, l1=3, group_lasso=True), [1, 2, 2])
    assert table.contains([1, 2]).tolist() == [False, True]


class Pair(torch.nn.Module):
    def __init__(self, make):
        super().__init__()
        self.first, self.second, self.head = make("first"), make("second"), torch.nn.Linear(3, 1)

    def forward(self, keys):
        return self.head(self.first(keys) * self.second(keys.flip(0))).square().sum()


def tables_pair():
    return Pair(lambda name: lt.nn.EmbeddingBag(lt.Table(3, init=lt.init.Normal(1)), "sum"))


@pytest.mark.parametrize("max_norm", [0.5, 1e9, float("inf")])
def test_clipping_covers_dense_parameters_and_tables_as_torchs_does(max_norm):
    ours, theirs = tables_pair(), Pair(lambda name: torch.nn.EmbeddingBag(30, 3, mode="sum"))
    each, keys = torch.arange(30)[:, None], torch.randint(30, (2, 25))
    theirs.head = copy.deepcopy(ours.head)
    theirs.first.weight.data, theirs.second.weight.data = ours.first(each), ours.second(each)
    optimizer = lt.optim.SGD(lt.tables(ours), lr=1e-3)
    for _ in range(2):  # A gradient may be clipped, added to and clipped again.
        ours(keys).backward(), theirs(keys).backward()
        norms = (
            lt.clip_grad_norm_(ours, max_norm),
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm),
        )
        torch.testing.assert_close(*norms, rtol=1e-5, atol=0)
    optimizer.step()
    torch.testing.assert_close(ours.head.weight.grad, theirs.head.weight.grad, rtol=1e-5, atol=0)
    expected = theirs.first.weight - 1e-3 * theirs.first.weight.grad
    torch.testing.assert_close(ours.first(each), expected)


@pytest.mark.parametrize(("where", "words"), [("second", "of table 'second'"), ("head", "outside")])
def test_clipping_a_nan_blames_where_it_began_and_changes_nothing(where, words):
    model = tables_pair()
    optimizer = lt.optim.SGD(lt.tables(model))
    model(torch.tensor([[1]])).backward()
    spoilt = model.second([[2]]) if where == "second" else model.head.bias
    (spoilt * float("nan")).sum().backward()
    assert lt.clip_grad_norm_(model, 1).isnan()
    with pytest.raises(lt.LongtailError, match=words):
        optimizer.step()
    assert len(model.first.table) == 0
