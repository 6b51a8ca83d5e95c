"""Fused layers give what the plain network does: its outputs, its gradients and its tables'."""

import numpy as np
import pytest
import torch
from plain.zoo import FEATURES, ROWS, VARIANTS, randomised, recommender
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import longtail as lt
from longtail.data.batch import Batch, offsets_of
from longtail.data.features import FeatureSpec
from longtail.graph import layers
from longtail.graph.attention import attend
from longtail.graph.repeats import Flat, Repeats
from longtail.models.history import Behaviours
from longtail.models.layers import Dice, Dropout
from longtail.models.zoo.din import DINOptions, LocalActivation
from longtail.nn.pooling import distinct_bags, pool_distinct

BUILT_IN = {name: one for name, one in VARIANTS.items() if not name.startswith("own")}
BUILT_IN["deepfm-numbers"] = {"name": "deepfm", "numbers": {"kind": "mlp"}}
COMPACT = {"kind": "multi_hash", "buckets": 3, "combine": "mul"}


def batch_of(model, rows):
    """Each column is drawn on its own, so rows share some ids and not others."""
    rng, picks = np.random.default_rng(rows), {}
    for name in ROWS:
        twin = {"tag_weights": "tags", "category_history": "item_history"}.get(name)
        picks[name] = picks[twin] if twin else rng.integers(6, size=rows)
    cells = {name: [ROWS[name][i] for i in picks[name]] for name in ROWS}
    return FeatureSpec(features=FEATURES).encode(cells, model.schema.labels)


def contents(table):
    rows = table.to_arrow()
    return [torch.tensor(rows[name].to_pylist()) for name in ("key", "vector", "count")]


def after_a_step(settings, fused, **tables):
    model = recommender(settings, **tables)
    randomised(model.net).train()
    batch, optimizer = batch_of(model, 70), lt.optim.SGD(lt.tables(model), lr=1)
    inputs = model.look_up(batch, fuse=fused)
    loss = model.loss(model.outputs(inputs) if fused else model.net(inputs), batch)
    loss.backward()
    optimizer.step()
    grads = {name: one.grad for name, one in model.named_parameters()}
    tensors = {name: contents(table) for name, table in lt.tables(model).items()}
    return loss, grads, dict(model.net.named_buffers()), tensors, torch.get_rng_state()


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_step_is_that_of_the_plain_network(name):
    fused, plain = (after_a_step(BUILT_IN[name], fused) for fused in (True, False))
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("compact", [{}, {"user_id": {"compact": COMPACT}}])
def test_so_is_one_with_compact_and_filtered_tables(compact):
    features = {**compact, "item_id": {"admit": {"min_count": 12}}}
    fused, plain = (after_a_step({"name": "dcnv2"}, f, features=features) for f in (True, False))
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", BUILT_IN)
@torch.no_grad()
def test_scores_are_those_of_the_plain_network(name):
    model = randomised(recommender(BUILT_IN[name]))
    batch = batch_of(model, 70)
    fused, plain = model.outputs(model.look_up(batch, fuse=True)), model.net(model.look_up(batch))
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)


def test_deepfm_never_lays_its_vectors_out(monkeypatch):
    monkeypatch.setattr(Repeats, "made", None)
    monkeypatch.setattr(Flat, "made", None)
    assert after_a_step({"name": "deepfm"}, fused=True)[0].isfinite()


MODES = ["sum", "mean", "max", "sqrtn", "mean", "sum", "sum"]


def mixed_bags(rows):
    """Fields of one id, of one or none, of none, of lists, and of one id with a weight."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(
        [[1], [0], [0], [1], [0], [0], [1]], [[2], [2], [2], [2], [4], [1], [2]], (7, rows)
    )
    keys = rng.integers(np.repeat([1, 3, 1000, 40, 1000, 1, 5], lengths.sum(1)))
    weights = np.append(np.ones(len(keys) - rows), rng.random(rows)).astype(np.float32)
    return Batch(keys, offsets_of(lengths.ravel()), None, np.zeros((rows, 0)), weights=weights)


def on_repeats(batch, dim, others, outputs, threads):
    """Every layer on repeats, or with no threads the plain ones, and then a step."""
    torch.manual_seed(0)
    tables = {str(n): lt.Table(dim, seed=n, init=lt.init.Normal(std=0.5)) for n in range(7)}
    layer = nn.Linear(7 * dim + others, outputs, bias=dim % 2).eval()
    rest, optimizer = torch.randn(len(batch), others), lt.optim.SGD(tables, lr=1)
    if threads:
        torch.set_num_threads(threads)
        bags = distinct_bags(batch, range(7), MODES)
        e = Repeats.of(bags, pool_distinct(list(tables.values()), bags, True))
        outs = [e.beside(rest).linear(layer), e.beside(rest) + 0, e.fm(), e.sum(1), e[:, 1:]]
    else:
        module = lt.nn.EmbeddingBagCollection(tables, dict(zip(tables, MODES, strict=True)))
        e = module(lt.Jagged.from_batch(tables, batch)).view(len(batch), 7, dim)
        flat = torch.cat([e.flatten(1), rest], 1)
        outs = [layer(flat), flat, e.sum(1).square() - e.square().sum(1), e.sum(1), e[:, 1:]]
    torch.autograd.backward(outs, [torch.randn(out.shape) for out in outs])
    optimizer.step()
    return outs, layer.weight.grad, list(map(contents, tables.values()))


def test_tables_share_a_probe_only_while_their_keys_have_the_same_rows():
    rng, keys = np.random.default_rng(0), np.arange(12)
    batch = FeatureSpec(features={"id": {"kind": "id"}}).encode({"id": keys})
    tables, bags = [lt.Table(1), lt.Table(1)], distinct_bags(batch, [0], ["sum"])
    for _ in range(400):
        some, action = rng.permutation(keys)[: rng.integers(4)], rng.choice(3, p=[0.5, 0.4, 0.1])
        odd = rng.choice(["nothing", "order", "one table"], p=[0.8, 0.1, 0.1])
        for table in tables[: 1 if odd == "one table" else 2]:
            some = some[::-1] if odd == "order" else some
            if action == 0:
                table.upsert(some, rng.normal(size=(len(some), 1)))
            else:
                table.remove(some) if action == 1 else table.clear()
        for table in rng.permutation(2):
            found = pool_distinct([tables[table]], bags, False).detach()
            np.testing.assert_array_equal(found[:12], tables[table].lookup(keys))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 0, 1), (7, 15, 3, 17), (130, 16, 13, 64), (900, 17, 1, 150), (2100, 16, 2, 256)],
)
@pytest.mark.usefixtures("isa", "threads")
def test_layers_on_repeats_at_any_size_and_on_any_threads(shape):
    rows, *sizes = shape
    one, three, plain = (on_repeats(mixed_bags(rows), *sizes, threads) for threads in (1, 3, None))
    torch.testing.assert_close(one, plain, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(one, three, atol=0, rtol=0)


@pytest.mark.usefixtures("isa")
def test_the_core_draws_what_torch_would():
    def drawn(draw):
        torch.manual_seed(5)
        sizes = (1, 1243, 4, 1248, 0, 7000)
        return [
            (draw(size), torch.randn(1), torch.rand(1)) for size in sizes
        ], torch.get_rng_state()

    plain = drawn(lambda size: Dropout._draws(size, torch.device("cpu")))
    torch.testing.assert_close(drawn(layers.random_int16), plain, atol=0, rtol=0)


@pytest.mark.parametrize("columns", [1, 15, 16, 17, 70])
@pytest.mark.parametrize("activation", [None, "relu", "dice"])
@pytest.mark.usefixtures("isa")
def test_batch_norm_with_each_activation_and_dropout(columns, activation):
    def run(fused):
        torch.manual_seed(0)
        module = Dice(columns) if activation == "dice" else nn.BatchNorm1d(columns)
        module, dropout = randomised(module).train(), Dropout(0.3 if activation else 0)
        whole = (5 + torch.randn(133, 2 * columns)).requires_grad_()
        x = whole[:, :columns]
        if not fused:
            y = dropout(module(x).relu() if activation == "relu" else module(x))
        elif activation:
            mask = layers.Mask(layers.random_int16(x.numel()), dropout._lowest_kept, dropout._gain)
            dice = activation == "dice"
            y = (
                layers.dice(x, module.norm, module.alpha, mask)
                if dice
                else layers.batch_norm(x, module, True, mask)
            )
        else:
            y = layers.batch_norm(x, module)
        y.backward(torch.randn(y.shape))
        return y, whole.grad, [one.grad for one in module.parameters()], module.state_dict()

    torch.testing.assert_close(run(True), run(False), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(512, 256), (3, 50, 33)])
@pytest.mark.usefixtures("isa")
def test_a_halved_layer_takes_and_gives_float32(shape):
    def run(halved):
        torch.manual_seed(0)
        layer, x = nn.Linear(shape[-1], 128), torch.randn(shape, requires_grad=True)
        y = layers.linear(x, layer, halved)
        y.backward(torch.randn(128).expand(y.shape))
        return y, x.grad, layer.weight.grad

    for half, full in zip(run(True), run(False), strict=True):
        assert half.dtype == torch.float32
        assert 1e-4 < (half - full).abs().max() / full.abs().max() < 0.01


@pytest.mark.skipif(not layers.core_halves(), reason="needs AVX-512 BF16, and no AMX")
@pytest.mark.parametrize("name", ["deepfm", "dcnv2", "din"])
def test_a_halved_step_makes_no_tensor_in_bfloat16(name):
    types = set()

    class Types(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            types.add(getattr(out := operator(*args, **kwargs or {}), "dtype", None))
            return out

    model = recommender(BUILT_IN[name]).train()
    batch, optimizer = batch_of(model, 70), lt.optim.SGD(lt.tables(model), lr=1)
    with Types():
        model.loss(model.outputs(model.look_up(batch, fuse=True), halved=True), batch).backward()
    optimizer.step()
    assert torch.bfloat16 not in types


def attended(rows, width, hidden, longest, softmax, threads):
    """DIN's pooling and its gradients, in the core, or with no threads as the model has it."""
    torch.manual_seed(0)
    module = LocalActivation(width, DINOptions(attention=hidden, softmax=softmax))
    nn.init.normal_(module.unit[1].weight)
    real = torch.arange(max(longest, 1)) < torch.randint(longest + 1, (rows, 1))
    events = torch.randn(*real.shape, width, requires_grad=True)
    target = torch.randn(rows, width, requires_grad=True)
    if threads:
        torch.set_num_threads(threads)
        out = attend(events[real], real.sum(1), target, module.unit, softmax)
    else:
        out = module.interest(Behaviours([events], real, target))
    out.backward(torch.randn(out.shape))
    return out, events.grad, target.grad, [one.grad for one in module.parameters()]


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize("shape", [(1, 1, 1, 3), (5, 4, 8, 0), (65, 17, 15, 9), (200, 32, 36, 50)])
@pytest.mark.usefixtures("isa", "threads")
def test_attention_is_the_plain_one_on_any_threads(shape, softmax):
    plain, one, three = (attended(*shape, softmax, threads) for threads in (0, 1, 3))
    torch.testing.assert_close(one, plain, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(one, three, atol=0, rtol=0)


@pytest.mark.parametrize("lengths", [[2, 2], [1, 1], [-1, 4]])
def test_attention_refuses_lengths_that_do_not_fit(lengths):
    unit = LocalActivation(4, DINOptions()).unit
    with pytest.raises(ValueError, match="lengths do not fit"):
        attend(torch.ones(3, 4), torch.tensor(lengths), torch.ones(2, 4), unit, True)
