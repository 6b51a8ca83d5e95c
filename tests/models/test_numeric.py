"""A net for each number, before any model."""

import functools

import pytest
import torch
from plain.zoo import FEATURES, ROWS, VARIANTS, random_inputs, randomised, recommender
from pydantic import TypeAdapter
from torch.testing import assert_close

import longtail as lt
from longtail.data.features import FeatureSpec
from longtail.graph.compiled import Compiled
from longtail.models.numeric import build_network
from longtail.models.zoo import ModelOptions
from longtail.training.remap_weights import WeightRemap

PRICE = {"kind": "number", "mean": 1.0, "std": 2.0, "bucketize": False}
SPEC = FEATURES | {"price": PRICE}
KINDS = ["mlp", "periodic", "autodis"]


@pytest.mark.parametrize("name", VARIANTS)
def test_every_model_learns_the_nets(name):
    numbers = {"kind": KINDS[list(VARIANTS).index(name) % 3], "dim": 9}
    model = recommender(VARIANTS[name] | {"numbers": numbers}, SPEC)
    net = randomised(model.net)
    inputs = model.look_up(FeatureSpec(features=SPEC).encode(ROWS | {"price": list(range(6))}))
    loss = net.loss(net(inputs), torch.ones(6, len(net.schema.tasks)))
    grads = torch.autograd.grad(loss, list(net.numeric.parameters()))
    assert net.inner.schema.numbers == (*["age"] * 9, *["price"] * 9, *["item_picture"] * 2)
    assert all(grad.flatten(1).any(1).all() for grad in grads)


def test_numbers_are_clipped_and_vectors_pass_by():
    net = recommender({"name": "wdl", "numbers": {"clip": 2}}, SPEC).net
    inputs = random_inputs(net.schema, [1])._replace(numbers=torch.tensor([[9.0, 7, -8, 0.5]]))
    vectors = net.numeric(torch.tensor([[2, 0.5]])).flatten(1)
    assert_close(net.widened(inputs).numbers, torch.cat([vectors, inputs.numbers[:, 1:3]], 1))


def test_each_tower_embeds_its_own_numbers():
    net = randomised(recommender({"name": "dssm", "numbers": {}}, SPEC).net)
    inputs = random_inputs(net.schema)
    assert [tower.numbers for tower in net._towers.values()] == [[0], [1, 2, 3]]
    for side, tower in net._towers.items():
        alone = tower(inputs.embeddings[:, tower.fields], inputs.numbers[:, tower.numbers])
        assert_close(alone, getattr(net(inputs), side))
        assert_close(alone, tower.read(inputs))


def test_a_warm_start_moves_each_net_with_its_number():
    settings = {"name": "deepfm", "numbers": {"kind": "autodis"}}
    old = randomised(recommender(settings, SPEC).net)
    new = recommender(settings, {"added": PRICE} | SPEC).net.eval()
    build = functools.partial(build_network, TypeAdapter(ModelOptions).validate_python(settings))
    remap, was = WeightRemap(old, new, build), old.state_dict()
    new.load_state_dict({n: remap.carry(n, was[n], now) for n, now in new.state_dict().items()})
    inputs = random_inputs(old.schema)
    more = inputs._replace(numbers=torch.cat([torch.randn(5, 1), inputs.numbers], 1))
    assert not remap.unplaced
    assert_close(new(more), old(inputs))


def test_data_without_numbers_is_refused():
    with pytest.raises(lt.LongtailError, match="no feature is a normalised number"):
        recommender({"name": "wdl", "numbers": {}}, {n: SPEC[n] for n in ("time", "item_picture")})


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(("name", "kind"), [("deepfm", "autodis"), ("dssm", "periodic")])
def test_the_trainer_can_capture_it_as_one_graph(name, kind):
    net = randomised(recommender({"name": name, "numbers": {"kind": kind}}, SPEC).net)
    inputs, weights = random_inputs(net.schema), list(net.numeric.parameters())
    sums = (net._logits(one(inputs)).sum() for one in (Compiled(net, True, _whole=True), net))
    assert_close(*(torch.autograd.grad(one, weights) for one in sums), atol=1e-4, rtol=1e-4)
