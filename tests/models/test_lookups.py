import numpy as np
import pyarrow as pa
import pytest
import torch

import longtail as lt
from longtail.data.chunk import Chunk
from longtail.data.features import FeatureSpec, Id, IdList
from longtail.models.deepfm import DeepFMOptions
from longtail.models.recommender import Recommender
from longtail.models.tables import TableOptions

SPEC = FeatureSpec(features={"a": Id(), "tags": IdList(), "b": Id()})
ROWS = {"a": [1, 2, None], "tags": ["x|y|-5", "", "y"], "b": ["p", "q", "p"]}
BATCH = SPEC.encode(Chunk(pa.record_batch(ROWS)))

every_variant = pytest.mark.parametrize(
    "settings",
    [
        {"compact": {"kind": "hashed", "buckets": 100}},
        {"compact": {"kind": "adaptive", "buckets": 100}, "admit": {"min_count": 9}},
        {"compact": {"kind": "dynamic_dim", "threshold": [1, 2], "widths": [1, 1, 3]}},
        *(
            {"compact": {"kind": "multi_hash", "buckets": [7, 9], "combine": combine}}
            for combine in ("add", "mul", "concat")
        ),
    ],
    ids=lambda settings: settings["compact"].get("combine") or settings["compact"]["kind"],
)


def model(spec=SPEC, **tables):
    return Recommender(spec, DeepFMOptions(), TableOptions(dim=5, **tables), outputs=1, seed=0)


def stepped(net):
    optimizer, inputs = lt.optim.SGD(lt.tables(net), lr=0.1), net.look_up(BATCH)
    (inputs.embeddings.sum() + inputs.wide.sum()).backward()
    optimizer.step()
    return net.eval()


@every_variant
def test_a_compact_feature_keeps_its_place_and_is_mean_pooled(settings):
    plain, net = stepped(model()), stepped(model(features={"tags": settings}))
    expected, inputs = plain.look_up(BATCH), net.look_up(BATCH)
    for got, wanted in zip(inputs[:2], expected[:2], strict=True):
        assert torch.equal(got[:, ::2], wanted[:, ::2])
    x, y, z = net.embeddings.compact[0](lt.keys(["x", "y", -5]), np.arange(3))
    torch.testing.assert_close(inputs.embeddings[:, 1], torch.stack([(x + y + z) / 3, 0 * y, y]))
    assert y.any()
    assert inputs.wide[2, 1] != 0


@every_variant
def test_all_features_can_be_compact(settings):
    assert stepped(model(**settings))(BATCH).shape == (3, 1)


@every_variant
def test_shared_rows_are_those_that_the_lookup_trains(settings):
    net = stepped(model(features={"tags": settings}))
    compact, keys = net.table_options.of("tags").compact, lt.keys(["x", "y", -5]).tolist()
    for table in net.embeddings.tables["tags"] + net.wide.tables["tags"]:
        rows = {compact.shared_row(table.name, key) for key in keys}
        assert set(table.to_arrow()["key"].to_pylist()) <= (set(keys) if rows == {None} else rows)


def test_plain_features_are_read_in_one_call_whatever_their_settings():
    features = {
        "a": {"dtype": "float16", "admit": {"min_count": 2}},
        "tags": {"compact": {"kind": "hashed", "buckets": 3}},
        "b": {"evict": {"idle": {"steps": 5}}, "keep_strings": True},
    }
    net, calls = model(features=features), []
    for module in net.embeddings.modules():
        if isinstance(module, lt.nn.EmbeddingBagCollection):
            module.register_forward_hook(lambda module, *_: calls.append(list(module.tables)))
    net(BATCH)
    assert calls == [["a", "b"]]


@every_variant
def test_no_column_name_clashes_with_a_part_of_another_feature(settings):
    alone = lt.tables(model(FeatureSpec(features={"a": Id()}), features={"a": settings}))
    columns = dict.fromkeys(["a", *alone, '"a.wide"', ""], Id())
    tables = lt.tables(model(FeatureSpec(features=columns), features={"a": settings}))
    assert len(tables) == len(alone) + 2 * (len(columns) - 1)
    assert all(tables[name].seed == table.seed for name, table in alone.items())
