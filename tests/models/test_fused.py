"""Fused layers give what the plain network does: its outputs, its gradients and its tables'."""

import numpy as np
import pytest
import torch
from plain.zoo import FEATURES, ROWS, VARIANTS, randomised, recommender
from torch import nn

import longtail as lt
from longtail._core import dense
from longtail.data.features import FeatureSpec
from longtail.graph import layers
from longtail.models.layers import Dropout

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


def after_a_step(settings, fused, **tables):
    model = recommender(settings, **tables)
    randomised(model.net).train()
    batch, optimizer = batch_of(model, 70), lt.optim.SGD(lt.tables(model), lr=1)
    inputs = model.look_up(batch)
    loss = model.loss(model.outputs(inputs, batch) if fused else model.net(inputs), batch)
    loss.backward()
    optimizer.step()
    grads = {name: one.grad for name, one in model.named_parameters()}
    rows = {name: one.to_arrow()["vector"].to_pylist() for name, one in lt.tables(model).items()}
    tensors = {name: torch.tensor(one) for name, one in rows.items()}
    return loss, grads, dict(model.net.named_buffers()), tensors, torch.get_rng_state()


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_step_is_that_of_the_plain_network(name):
    fused, plain = (after_a_step(BUILT_IN[name], fused) for fused in (True, False))
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-3)


def test_so_is_one_with_compact_and_filtered_tables():
    features = {"user_id": {"compact": COMPACT}, "item_id": {"admit": {"min_count": 60}}}
    fused, plain = (after_a_step({"name": "dcnv2"}, f, features=features) for f in (True, False))
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", BUILT_IN)
@torch.no_grad()
def test_scores_are_those_of_the_plain_network(name):
    model = randomised(recommender(BUILT_IN[name]))
    inputs = model.look_up(batch := batch_of(model, 70))
    torch.testing.assert_close(
        model.outputs(inputs, batch), model.net(inputs), atol=1e-4, rtol=1e-4
    )


def test_the_first_layer_multiplies_distinct_vectors(monkeypatch):
    seen, linear = [], layers.RepeatedVectors.linear
    noting = lambda self, *given: seen.append(self._repeats.distinct) or linear(self, *given)  # noqa: E731
    monkeypatch.setattr(layers.RepeatedVectors, "linear", noting)
    after_a_step({"name": "deepfm"}, fused=True)
    assert len(seen) == 1
    assert seen[0] < 70 * 9 * 0.6


def on_repeats(ids, dim, others, outputs, threads):
    torch.manual_seed(0)
    (fields, rows), table = ids.shape, torch.randn(1000, dim, requires_grad=True)
    layer, rest = nn.Linear(fields * dim + others, outputs, bias=dim % 2), torch.randn(rows, others)
    vectors = table[torch.from_numpy(ids).T]
    if threads:
        torch.set_num_threads(threads)
        offsets = np.arange(ids.size + 1)
        repeats = dense.Repeats(
            list(range(fields)), ids.ravel(), offsets, None, rows, None, threads
        )
        out = layers.RepeatedVectors(vectors, repeats).linear(rest, layer)
    else:
        out = layer(torch.cat([vectors.flatten(1), rest], 1))
    out.backward(torch.randn(out.shape))
    return out, [one.grad for one in layer.parameters()], table.grad


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "shape", [(1, 1, 0, 1), (7, 15, 3, 17), (130, 16, 13, 64), (900, 17, 1, 150)]
)
@pytest.mark.usefixtures("isa", "threads")
def test_a_layer_on_repeats_at_any_size_and_on_any_threads(shape):
    rows, *sizes = shape
    ids = np.random.default_rng(0).integers([[1], [3], [1000], [40], [1000]], size=(5, rows))
    one, three, plain = (on_repeats(ids, *sizes, threads) for threads in (1, 3, None))
    torch.testing.assert_close(one, plain, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(one[0], three[0], atol=0, rtol=0)
    torch.testing.assert_close(one[1][0], three[1][0], atol=0, rtol=0)


@pytest.mark.parametrize("columns", [1, 15, 16, 17, 70])
@pytest.mark.parametrize("activated", [False, True])
@pytest.mark.usefixtures("isa")
def test_batch_norm_with_and_without_relu_and_dropout(columns, activated):
    def run(fused):
        torch.manual_seed(0)
        norm, dropout = randomised(nn.BatchNorm1d(columns)).train(), Dropout(0.3)
        x = (5 + torch.randn(133, 2 * columns)).requires_grad_()
        if not fused:
            y = dropout(norm(x[:, :columns]).relu()) if activated else norm(x[:, :columns])
        elif activated:
            draws = dropout._draws(133 * columns, x.device), dropout._lowest_kept, dropout._gain
            y = layers.batch_norm(x[:, :columns], norm, True, *draws)
        else:
            y = layers.batch_norm(x[:, :columns], norm)
        y.backward(torch.randn(y.shape))
        return y, x.grad, norm.weight.grad, norm.bias.grad, norm.state_dict()

    torch.testing.assert_close(run(True), run(False), atol=1e-4, rtol=1e-4)
