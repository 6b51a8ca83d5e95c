import numpy as np
import pyarrow as pa
import pytest
import torch
from plain.zoo import FEATURES, recommender
from plain.zoo import ROWS as MIXED

import longtail as lt
from longtail.config.resolve import resolved
from longtail.config.run import RunConfig
from longtail.config.tables import TableOptions
from longtail.data.chunk import Chunk
from longtail.data.features import FeatureSpec, Id, IdList
from longtail.models.recommender import Recommender
from longtail.models.schema import Task
from longtail.models.zoo.deepfm import DeepFMOptions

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
    maker = TableOptions(dim=5, **tables).maker(spec, seed=0)
    return Recommender(spec, DeepFMOptions(), maker, [Task("y")])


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
    compact, keys = (
        TableOptions(dim=5, features={"tags": settings}).of("tags").compact,
        lt.keys(["x", "y", -5]).tolist(),
    )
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


def everything(settings, **tables):
    """A model whose tables have been trained for a step, and its batch."""
    net, batch = recommender(settings, **tables), FeatureSpec(features=FEATURES).encode(MIXED)
    optimizer = lt.optim.SGD(lt.tables(net), lr=0.1)
    net(batch).sum().backward()
    optimizer.step()
    return net.eval(), batch


def test_each_kind_of_feature_is_pooled_its_own_way():
    net, batch = everything({"name": "deepfm"})
    rows, inputs = lt.tables(net), net.look_up(batch)
    got = dict(zip(net.schema.fields, inputs.embeddings[0].detach().numpy(), strict=True))
    x, y = rows["tags"].lookup(["x", "y"])
    np.testing.assert_allclose(got["tags"], (x + 2 * y) / np.sqrt(5), atol=1e-6)
    history = rows["item_id"].lookup(["b", "c", "e"])
    np.testing.assert_allclose(got["item_history"], history.mean(0), atol=1e-6)
    assert not inputs.embeddings[3, 0].any()
    assert net.schema.numbers == ("age", "item_picture", "item_picture")
    assert "item_history" not in rows
    assert [table.name for table in net.tables_of("item_history")] == ["item_history.wide"]


@every_variant
def test_a_sequence_is_its_targets_rows_in_order_and_then_zeros(settings):
    net, batch = everything({"name": "din"}, dim=5, features={"item_id": settings})
    inputs = net.look_up(batch)
    _, b, c, _, _, e = inputs.embeddings[:, net.schema.fields.index("item_id")]
    assert b.any()
    torch.testing.assert_close(inputs.sequences[0][0], torch.stack([b, c, e, 0 * e]))
    assert inputs.lengths[0].tolist() == [3, 0, 1, 4, 2, 2]


def test_the_lookups_can_be_done_again_from_their_description():
    multi_hash = {"kind": "multi_hash", "buckets": [7, 9], "combine": "mul"}
    net, _ = everything(
        {"name": "plain.zoo:OwnNetwork"}, features={"item_id": {"compact": multi_hash}}
    )
    reads = {(read.input, read.feature): read for read in net.reads()}
    history, weights = reads["sequences", "item_history"], reads["wide", "item_history"]
    assert (history.position, history.dim, history.lookup.combine) == (0, 4, "mul")
    assert history.lookup is reads["embeddings", "item_id"].lookup
    assert (weights.dim, weights.lookup.combine) == (2, "add")
    assert reads["embeddings", "tags"].pooling == "sqrtn"
    assert reads["embeddings", "tags"].lookup is lt.tables(net)["tags"]


def test_a_feature_that_shares_a_table_has_no_settings_of_its_own():
    tables = {"features": {"item_history": {"dtype": "float16"}}}
    config = RunConfig(data={"labels": "click"}, features=FEATURES, tables=tables)
    with pytest.raises(lt.LongtailError, match=r"move .*item_history to tables\.features\.item_id"):
        resolved(config, 1000)
