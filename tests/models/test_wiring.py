"""One mechanism carries any network over to other features and labels."""

import pytest
import torch
from plain.zoo import FEATURES, VARIANTS, random_inputs, randomised, recommender, tasks_for
from pydantic import TypeAdapter

from longtail.data.features import FeatureSpec
from longtail.models.schema import Task
from longtail.models.zoo import ModelOptions
from longtail.training.remap_weights import WeightRemap

NAMED = {name: settings for name, settings in VARIANTS.items() if name != "own-module"}
MORE = {"shop": {"kind": "id"}, "stay": {"kind": "number", "mean": 0, "std": 1, "boundaries": [1]}}


def carried_over(settings, features, tasks=None):
    old = randomised(recommender(settings).net)
    new = recommender(settings, features, tasks).net.eval()
    options = TypeAdapter(ModelOptions).validate_python(settings)
    options = options.resolved(FeatureSpec(features=features), new.schema.tasks)
    remap, was, now = WeightRemap(old, new, options.build), old.state_dict(), new.state_dict()
    kept = (now.keys() & was.keys()) - remap.unplaced
    new.load_state_dict(now | {name: remap.carry(name, was[name], now[name]) for name in kept})
    return old, new, remap


def as_seen_by(old, new, inputs):
    """The inputs of `new` that `old` has too, in its order."""
    sequences = [new.sequences.index(name) for name in old.sequences]
    wide = inputs.wide[:, [new.wide.index(name) for name in old.wide]]
    return inputs._replace(
        embeddings=inputs.embeddings[:, [new.fields.index(name) for name in old.fields]],
        wide=wide[:, :, [new.labels.index(name) for name in old.labels]],
        numbers=inputs.numbers[:, [new.number_cells().index(n) for n in old.number_cells()]],
        sequences=tuple(inputs.sequences[i] for i in sequences),
        lengths=tuple(inputs.lengths[i] for i in sequences),
    )


@pytest.mark.parametrize("settings", NAMED.values(), ids=NAMED)
def test_new_features_and_another_order_leave_the_scores_as_they_were(settings):
    moved = dict(sorted(FEATURES.items(), key=lambda pair: "history" in pair[0] or -len(pair[0])))
    old, new, remap = carried_over(settings, MORE | moved)
    inputs = random_inputs(new.schema)
    inputs.wide[:, :2] = 0  # As in the tables of new features.
    if settings["name"] == "deepfm":
        inputs.embeddings[:, :2] = 0  # Its inner products have no weights. New rows are near zero.
    assert not remap.unplaced
    assert any(remap.additions(name) for name in new.state_dict())
    expected = old._scores(as_seen_by(old.schema, new.schema, inputs))
    torch.testing.assert_close(new._scores(inputs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", [n for n, one in NAMED.items() if len(tasks_for(one)) > 1 and n not in ("esmm", "ple")]
)
def test_each_output_follows_its_label(name):
    tasks = [Task("like"), Task("click"), Task("buy")]
    old, new, remap = carried_over(NAMED[name], FEATURES, tasks)
    inputs = random_inputs(new.schema)
    assert not remap.unplaced
    expected = old._scores(as_seen_by(old.schema, new.schema, inputs))
    torch.testing.assert_close(new._scores(inputs)[:, 1:], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("features", "tasks", "unplaced"),
    [
        (FEATURES, None, set()),
        (FEATURES | MORE, None, {"own.first.weight"}),
        ({n.replace("user", "shop"): f for n, f in FEATURES.items()}, None, {"own.first.weight"}),
        (FEATURES, [Task("like"), Task("click")], {"own.last.weight", "own.last.bias"}),
    ],
    ids=["same", "more", "same shape", "labels"],
)
def test_plain_layers_carry_over_unless_what_they_read_has_changed(features, tasks, unplaced):
    old, new, remap = carried_over(VARIANTS["own-module"], features, tasks)
    was, now = old.state_dict(), new.state_dict()
    assert remap.unplaced == unplaced == {n for n in now if not torch.equal(was[n], now[n])}
