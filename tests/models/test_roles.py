"""Roles are inferred, or the message says what to set."""

import pytest
import torch
from plain.zoo import FEATURES, random_inputs, randomised, recommender
from pydantic import TypeAdapter

from longtail.data.features import FeatureSpec
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.models.schema import Task
from longtail.models.zoo import ModelOptions

ID, LIST = {"kind": "id"}, {"kind": "id_list"}


def of(table):
    return LIST | {"table": table}


def resolved(features, tasks=("y",), **settings):
    options = TypeAdapter(ModelOptions).validate_python(settings)
    return options.resolved(FeatureSpec(features=features), [Task(name) for name in tasks])


def test_lists_that_are_named_alike_are_one_history():
    features = {"item_id": ID, "category": ID, "tags": LIST, "clickedItems": of("item_id")}
    features |= {"bought_items": of("item_id"), "clicked_cats": of("category")}
    options = resolved(features, name="din")
    assert options.histories == (
        {"clickedItems": "item_id", "clicked_cats": "category"},
        {"bought_items": "item_id"},
    )
    assert options.roles()[1] == "history: bought_items; its target: item_id"
    for name in ("din", "dien", "bst"):
        net = recommender({"name": name}, features).net
        assert net.schema.fields == ("item_id", "category", "tags")
        assert net._scores(random_inputs(net.schema)).shape == (5, 2)


def test_a_history_can_be_named_without_sharing_a_table():
    options = resolved({"seen": LIST, "ad": ID}, name="bst", histories={"seen": "ad"})
    assert options.histories == ({"seen": "ad"},)


@pytest.mark.parametrize(
    ("given", "item"),
    [
        ({}, ("movieId", "genres")),
        ({"item": ["year", "movieId"]}, ("movieId", "year")),
        ({"user": "user_id"}, ("movieId", "genres", "user_genre", "year", "seen")),
        ({"user": "genres", "item": "year"}, ("movieId", "year")),
    ],
)
def test_the_sides_of_two_towers(given, item):
    features = dict.fromkeys(["user_id", "movieId", "genres", "user_genre", "year"], ID)
    options = resolved(features | {"seen": of("movieId")}, name="dssm", **given)
    assert options.item == item
    assert sorted(options.user + options.item) == sorted([*features, "seen"])


def test_each_tower_needs_only_its_own_side():
    net = randomised(recommender({"name": "dssm"}).net)
    inputs = random_inputs(net.schema)
    user, item = (
        tower(inputs.embeddings[:, tower.fields], inputs.numbers[:, tower.numbers])
        for tower in net._towers.values()
    )
    torch.testing.assert_close(net.match(user, item), net._logits(net(inputs)))
    torch.testing.assert_close(net.match(user[:1], item)[0], net.match(user, item)[0])
    assert net._towers["item"].numbers == [1, 2]


CROSSED = FEATURES | {"both": {"kind": "cross", "columns": ["user_id", "item_id"]}}


@pytest.mark.parametrize(
    ("features", "settings", "message"),
    [
        ({"a": ID}, {"name": "din"}, "needs a history.*kind='id_list'"),
        ({"a": ID, "b": LIST}, {"name": "dien"}, r"table='ITEM'.*model.histories=\{b='ITEM'\}"),
        (FEATURES, {"name": "din", "histories": {"item_histroy": "item_id"}}, "'item_history'\\?"),
        (FEATURES, {"name": "din", "histories": {"tags": "tags"}}, "can be a target"),
        (FEATURES, {"name": "din", "histories": [{"tags": "age"}] * 2}, "'tags' twice"),
        ({"a": ID, "b": ID}, {"name": "dssm"}, "none of the item; set model.item"),
        (FEATURES, {"name": "dssm", "item": "itemid"}, "did you mean 'item_id'"),
        (FEATURES, {"name": "dssm", "item": "age", "user": "age"}, "choose one side"),
        (CROSSED, {"name": "dssm"}, "the cross 'both'"),
        (FEATURES, {"name": "dssm", "negatives": "in_batch", "tasks": "ab"}, "one binary label"),
        (FEATURES, {"name": "esmm"}, "two binary labels.*--label click --label buy"),
        (FEATURES, {"name": "dbmtl", "parents": {"a": ["b"]}, "tasks": "ab"}, "after its parents"),
    ],
)
def test_a_role_that_cannot_be_filled_says_what_to_set(features, settings, message):
    with pytest.raises(InvalidValueError, match=message):
        resolved(features, **settings)


def test_dbmtl_can_be_told_which_labels_depend_on_which():
    tasks = [Task("a"), Task("b"), Task("c")]
    net = randomised(
        recommender({"name": "dbmtl", "parents": {"c": ["a"], "b": []}}, tasks=tasks).net
    )
    logits = net(random_inputs(net.schema)).sum(0)
    firsts = [tower[0].weight for tower in net.specific]
    reached = [
        [bool(grad.any()) for grad in torch.autograd.grad(logit, firsts, retain_graph=True)]
        for logit in logits
    ]
    assert reached == [[True, False, False], [False, True, False], [True, False, True]]


def test_esmm_warns_once_of_labels_in_the_wrong_order():
    funnel = torch.tensor([[1.0, 1], [1, 0], [1, 0], [0, 0]]).repeat(60, 1)
    right, wrong = (recommender({"name": "esmm"}).net for _ in range(2))
    for _ in range(3):
        right.loss(torch.zeros(240, 2), funnel)
    with pytest.warns(LongtailWarning, match="name the click first"):
        wrong.loss(torch.zeros(240, 2), funnel.flip(1))
    wrong.loss(torch.zeros(240, 2), funnel.flip(1))
