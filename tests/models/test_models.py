import itertools

import pyarrow as pa
import pytest
import torch

import longtail as lt
from longtail.data.chunk import Chunk
from longtail.data.features import FeatureSpec, Id, IdList
from longtail.models.base import Dropout, Inputs, Sizes
from longtail.models.deepfm import DeepFMOptions
from longtail.models.dlrm import DLRMOptions
from longtail.models.recommender import Recommender
from longtail.models.tables import TableOptions

SIZES = Sizes(features=3, dim=4, numbers=2, outputs=1)

every_model = pytest.mark.parametrize(
    "options", [DeepFMOptions(), DLRMOptions()], ids=lambda options: options.name
)


def inputs(sizes, rows=6):
    torch.manual_seed(rows)
    return Inputs(
        torch.randn(rows, sizes.features, sizes.dim, requires_grad=True),
        torch.randn(rows, sizes.features, sizes.outputs),
        torch.randn(rows, sizes.numbers),
    )


@every_model
@pytest.mark.parametrize(("features", "numbers", "outputs"), [(3, 2, 1), (1, 0, 1), (4, 0, 2)])
def test_every_parameter_and_feature_gets_a_gradient(options, features, numbers, outputs):
    sizes = Sizes(features=features, dim=4, numbers=numbers, outputs=outputs)
    net, x = options.build(sizes), inputs(sizes)
    logits = net(x)
    logits.square().sum().backward()
    assert logits.shape == (6, outputs)
    assert all(parameter.grad.abs().sum() > 0 for parameter in net.parameters())
    assert (x.embeddings.grad.abs().sum((0, 2)) > 0).all()


@every_model
def test_a_score_does_not_depend_on_the_other_rows(options):
    net, x = options.build(SIZES).eval(), inputs(SIZES)
    torch.testing.assert_close(net(Inputs(*(part[:1] for part in x))), net(x)[:1])


@every_model
def test_the_dense_network_exports_alone(options):
    net, rows = options.build(SIZES).eval(), {0: torch.export.Dim("rows")}
    shapes = (Inputs(rows, rows, rows),)
    exported = torch.export.export(net, (inputs(SIZES),), dynamic_shapes=shapes).module()
    torch.testing.assert_close(exported(inputs(SIZES, 9)), net(inputs(SIZES, 9)))


@every_model
def test_lookups_are_mean_pooled_and_unknown_ids_read_as_zeros(options):
    spec = FeatureSpec(features={"user.id": Id(), "tags": IdList()})
    model = Recommender(spec, options, TableOptions(dim=2), outputs=1, seed=0).eval()
    lt.tables(model)["user.id"].upsert([7], [[1.0, 2.0]])
    lt.tables(model)["tags"].upsert([1, 2], [[2.0, 0.0], [4.0, 2.0]])
    batch = spec.encode(Chunk(pa.record_batch({"user.id": [7, 8], "tags": ["1|2", ""]})))
    assert model.look_up(batch).embeddings.tolist() == [[[1, 2], [3, 1]], [[0, 0], [0, 0]]]
    assert model(batch).shape == (2, 1)


@pytest.mark.parametrize("p", [0, 0.3, 0.9])
def test_dropout_drops_its_share_of_every_column_and_keeps_the_mean(p):
    torch.manual_seed(0)
    x = torch.ones(200_001, 4)
    y = Dropout(p)(x)
    assert (y == 0).float().mean(0).tolist() == pytest.approx([p] * 4, abs=0.005)
    assert y.mean().item() == pytest.approx(1, abs=0.02)
    assert Dropout(p)(x[:3, :3]).shape == (3, 3)
    assert Dropout(p).eval()(x) is x


def test_deepfm_follows_its_equation():
    net, x = DeepFMOptions().build(SIZES).eval(), inputs(SIZES)
    fields = x.embeddings.unbind(1)
    pairs = sum((u * v).sum(1, keepdim=True) for u, v in itertools.combinations(fields, 2))
    deep = net.deep(torch.cat([*fields, x.numbers], 1))
    torch.testing.assert_close(net(x), x.wide.sum(1) + pairs + deep)


def test_dlrm_follows_its_equation():
    net, x = DLRMOptions().build(SIZES).eval(), inputs(SIZES)
    v = [net.bottom(x.numbers), *x.embeddings.unbind(1)]
    pairs = [(v[i] * v[j]).sum(1, keepdim=True) for i in range(4) for j in range(i)]
    torch.testing.assert_close(net(x), net.top(torch.cat([v[0], *pairs], 1)))
