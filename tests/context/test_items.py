"""What a version keeps of each item changes neither scores nor counts, and is never stale."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from plain.context import scores

import longtail as lt
from longtail.data.context.spec import SideTable
from longtail.evaluation.runs import TrainedRun
from longtail.exporting.zoo import exporter_for
from longtail.serving import items, splits

USER = {"user_id": "u3", "slot": "top"}
ITEMS = [*range(0, 280, 7), 7, 7, 15]  # One is repeated, and one is in no table.


def in_full(request):
    """Nothing is shared, so nothing is kept."""
    rows = len(request["item_id"])
    return {name: one if isinstance(one, list) else [one] * rows for name, one in request.items()}


def check(predictor, request):
    expected = scores(predictor, in_full(request))
    np.testing.assert_allclose(scores(predictor, request), expected, atol=1e-5, rtol=0)


@pytest.fixture
def computed(monkeypatch):
    """How many items each run of the items' network had."""
    counts, compute = [], splits.Items._compute

    def counting(*arguments):
        counts.append(len(arguments[-1]))
        return compute(*arguments)

    monkeypatch.setattr(splits.Items, "_compute", counting)
    return counts


def test_each_item_is_computed_once(trained, computed):
    predictor = lt.Predictor(trained.bundle)
    check(predictor, USER | {"item_id": ITEMS[:10]})
    check(predictor, USER | {"item_id": ITEMS})
    check(predictor, USER | {"user_id": "u4", "item_id": list(map(str, ITEMS))})
    assert computed == [10, 31]


@pytest.mark.parametrize(
    "more",
    [
        {"item_id": [7, None, 14]},
        {"price": 1e3},
        {"price": [1.0, None, 30.0]},
        {"category": ["toys", "food", None]},
        {"user_id": ["u1", "u2", "u1"]},
        {"at": [0, 100, 200]},
    ],
)
def test_what_a_request_sends_wins_over_what_is_kept(trained, more):
    predictor, request = lt.Predictor(trained.bundle), USER | {"item_id": [7, 21, 14]}
    for one in (request, request | more, request | more, request):
        check(predictor, one)


def test_kept_items_are_counted_as_if_they_were_looked_up(trained, monkeypatch):
    def counts():
        routes = (predictor := lt.Predictor(trained.bundle))._follower.current.routes
        for _ in range(2):
            predictor.predict(USER | {"item_id": ITEMS})
        return routes.counters.tolist(), routes.keys.each.tolist()

    kept = counts()
    monkeypatch.setattr("longtail.serving.routes.Route._decided_by", lambda *_: frozenset())
    assert kept == counts()


def test_a_linear_model_keeps_its_items_too(files):
    files.run(model="lr", settings={"train.tensorboard": False}).export(files.folder / "bundle")
    predictor = lt.Predictor(files.folder / "bundle")
    for _ in range(2):
        check(predictor, USER | {"item_id": ITEMS})
    assert predictor._follower.current.items.nbytes


def test_the_cache_stays_within_its_bound(trained, monkeypatch):
    monkeypatch.setattr(items, "MOST_BYTES", 100_000)
    predictor, sizes = lt.Predictor(trained.bundle), []
    for start in range(0, 600, 30):
        check(predictor, USER | {"item_id": list(range(start, start + 40))})
        sizes.append(predictor._follower.current.items.nbytes)
    assert 50_000 < max(sizes) <= 100_000


def test_no_delta_leaves_a_stale_item(files):
    """Rows, weights and the side table change in turn, while other threads keep the cache warm."""
    run = TrainedRun(files.run(settings={"tables.dim": 8, "train.tensorboard": False}).path)
    model, bundle, request = run.model, files.folder / "bundle", USER | {"item_id": ITEMS}
    exporter = exporter_for(run.config, model, bundle, None, records=run.store.tables)
    exporter.write(follow=True)
    predictor, done = lt.Predictor(bundle), threading.Event()

    def change_rows():
        table, keys = model.tables_of("category")[0], lt.keys(["toys", "food"])
        table.upsert(keys, table.lookup(keys) + 0.5)

    def change_weights():
        with torch.no_grad():
            model.net.deep[0].weight.mul_(1.2)

    def change_table():
        side, files.items.price = run.store.sides[1], files.items.price * 5
        run.refresh(SideTable(key="item_id"), files.items)
        side.become(run.store.sides[1])
        run.store.sides[1] = side

    def ask():
        answers = set()
        while not done.wait(0.001):
            answers.add(tuple(scores(predictor, request)))
        return answers

    versions = [scores(predictor, in_full(request))]
    with ThreadPoolExecutor(2) as pool:
        asking = [pool.submit(ask) for _ in range(2)]
        try:
            for change in 2 * [change_rows, change_weights, change_table]:
                change()
                assert exporter.write(follow=True).parent
                assert predictor.refresh()
                check(predictor, request)
                versions.append(scores(predictor, in_full(request)))
                assert abs(versions[-1] - versions[-2]).max() > 1e-4
        finally:
            done.set()
    for answer in set().union(*(one.result() for one in asking)):
        assert abs(np.array(versions) - answer).max(1).min() < 1e-5
