"""A whole model that release 0.1.0 pickled opens in every release, and trains on as it would have.

`release_0_1.pt` was written by that release, with `write(SAMPLE)`. Never write it again.
"""

from pathlib import Path

import pytest
import torch

import longtail as lt
from longtail import models
from longtail.models.schema import Task

SAMPLE = Path(__file__).parent / "release_0_1.pt"
IDS = ["a", 7, "a", "b", -3, 7]
NUMBERS = torch.linspace(-1, 1, 6).view(3, 2)


def build():
    settings = {
        "init": lt.init.Uniform(-1, 1),
        "admit": lt.admit.Counter(2),
        "evict": [lt.evict.Idle(9), lt.evict.SmallNorm(1e-9), lt.evict.Capacity(99)],
        "storage": [lt.storage.Memory("1MiB")],
    }

    def table(**options):
        return lt.Table(2, **{"init": settings["init"]} | options)

    schema = models.Schema(dim=2, tasks=(Task("click", rate=0.25),), fields=("user",))
    numeric = {
        "mlp": lt.nn.NumericEmbedding(2, 2, "mlp", hidden=[2]),
        "periodic": lt.nn.NumericEmbedding(2, 2, "periodic", frequencies=2),
        "autodis": lt.nn.NumericEmbedding(2, 2, "autodis", buckets=2),
    }
    layers = {
        "embedding": lt.nn.Embedding(table(keep_strings=True, **settings), padding_key=-3),
        "bag": lt.nn.EmbeddingBag(table(dtype="bfloat16"), max_norm=1, default_key="none"),
        "adaptive": lt.nn.AdaptiveEmbedding(table(admit=lt.admit.Bloom(2, 9)), 3),
        "multi_hash": lt.nn.MultiHashEmbedding(table(), table(), (3, 5), "mul"),
        "dynamic_dim": lt.nn.DynamicDimEmbedding([table(), table()], 2),
        "delimited": lt.nn.DelimitedEmbeddingBag(table(), weight_separator=":", default_key="x"),
        "bucketized": lt.nn.BucketizedEmbedding(table(), [-0.5, 0.25]),
        "collection": lt.nn.EmbeddingBagCollection(
            {"user": table(), "tags": table()}, {"user": "sum", "tags": "max"}
        ),
        **numeric,
        "tabulated_mlp": numeric["mlp"].tabulate(-1, 1, 1e-3),
        "tabulated_periodic": numeric["periodic"].tabulate(-1, 1, 1e-3),
        "tabulated": lt.tabulate(torch.sin, -1, 1, 1e-3),
        "linear": models.Linear(schema.flat, schema.labels),
        "network": models.Network(schema),
    }
    model = torch.nn.ModuleDict(layers)
    model.network.top = models.mlp(schema.flat, [2], schema.labels, dropout=0.25)
    model.settings = [settings, lt.init.Normal(), lt.init.Constant(1), model.adaptive.table.admit]
    model.batch = lt.Jagged(["user", "tags"], IDS, [0, 1, 2, 2, 6])
    return model, [lt.optim.Adam(lt.tables(model), 0.125), torch.optim.SGD(model.parameters(), 0.1)]


def forward(model):
    outputs = {
        "embedding": model.embedding(IDS),
        "delimited": model.delimited(["a:2|b", None, "7"]),
        "collection": model.collection(model.batch),
        "tabulated": model.tabulated(NUMBERS[:, 0]),
        "linear": model.linear(NUMBERS),
        "network": model.network.loss(model.network.top(NUMBERS), torch.ones(3, 1)),
    }
    for name in ("bag", "adaptive", "multi_hash", "dynamic_dim"):
        outputs[name] = model[name](IDS, [0, 2, 2])
    return outputs | {name: model[name](NUMBERS) for name in model if name not in outputs}


def evaluate(model):
    with torch.no_grad():
        return forward(model.eval())


def step(model, optimizers):
    torch.manual_seed(0)
    sum(output.square().sum() for output in forward(model.train()).values()).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def write(path):
    """Stores the model after one step, with its outputs then and after one more."""
    torch.manual_seed(0)
    model, optimizers = build()
    step(model, optimizers)
    torch.save((model, optimizers), path)
    outputs = [evaluate(model)]
    step(model, optimizers)
    outputs.append(evaluate(model))
    torch.save((*torch.load(path, weights_only=False), outputs), path)


@pytest.fixture
def stored():
    return torch.load(SAMPLE, weights_only=False)


def test_the_stored_model_gives_its_outputs_and_trains_on(stored):
    model, optimizers, (before, after) = stored
    lookups = [name for name, module in model.items() if lt.tables(module)]

    def check(expected):
        outputs = evaluate(model)
        torch.testing.assert_close(outputs, expected)  # torch's own kernels differ by CPU.
        assert all(torch.equal(outputs[name], expected[name]) for name in lookups)

    check(before)
    step(model, optimizers)
    check(after)
    assert not any(torch.equal(before[name], after[name]) for name in lookups)


def test_stored_objects_have_every_attribute_that_new_ones_have(stored):
    old, new = stored[0], build()[0]
    for (name, theirs), ours in zip(old.named_modules(), new.modules(), strict=True):
        assert vars(theirs).keys() >= vars(ours).keys(), name
    assert vars(old.batch).keys() >= vars(new.batch).keys()
    assert old.settings == new.settings
    assert old.network.schema == new.network.schema
    for name in ("delimited", "bucketized"):
        assert old[name].feature == new[name].feature


def test_the_sample_has_every_module_of_its_release(stored):
    names = """AdaptiveEmbedding BucketizedEmbedding DelimitedEmbeddingBag DynamicDimEmbedding
        Embedding EmbeddingBag EmbeddingBagCollection MultiHashEmbedding NumericEmbedding"""
    assert {getattr(lt.nn, name) for name in names.split()} <= set(map(type, stored[0].modules()))
