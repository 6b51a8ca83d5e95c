"""A bundle needs only ids, and gives the scores of its run."""

import json
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from plain.context import SMALL, joined, scores
from plain.redis_server import Restartable
from serving.handmade import serving

import longtail as lt
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.evaluation.bundles import BundleScorer
from longtail.training.api import Run


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("storage", ["memory", "disk", "redis"])
def test_a_bundle_scores_as_its_run_does_in_any_store(trained, storage, tmp_path, request):
    tiers = {"memory": None, "disk": [lt.storage.Memory("300KiB"), lt.storage.Disk(tmp_path)]}
    if storage == "redis":
        request.addfinalizer((server := Restartable(tmp_path)).close)
        tiers["redis"] = lt.storage.Redis(server.url)
    with lt.Predictor(trained.bundle, storage=tiers[storage]) as predictor:
        assert predictor.columns == ["user_id", "item_id", "slot"]
        for rows in (trained.valid, trained.test.drop(columns="at")):
            close(scores(predictor, rows), scores(trained.model, rows))


@pytest.mark.parametrize(
    "more", [{}, {"at": 120}, {"at": list(range(0, 400, 10))}, {"history": [[7, 14]]}, {"age": 30}]
)
def test_one_user_and_many_items(trained, more):
    request = {"user_id": "u3", "slot": "top", "item_id": list(range(0, 280, 7)), **more}
    rows = {k: v if isinstance(v, list) else [v] for k, v in request.items()}
    rows = {k: v * (40 // len(v)) for k, v in rows.items()}
    close(scores(lt.Predictor(trained.bundle), request), scores(trained.model, rows))


def test_a_value_that_only_some_rows_send_wins_only_in_those(trained):
    predictor, base = lt.Predictor(trained.bundle), {"user_id": "u3", "slot": "top", "item_id": 14}
    changes = [{}, {"price": 1e3}, {"price": None, "at": 90}, {"history": [7]}, {"history": []}]
    rows = [base | change for change in changes] + [base | {"item_id": 5, "category": "toys"}]
    alone = [scores(predictor, [row])[0] for row in rows]
    assert len(set(alone)) == len(rows)
    close(scores(predictor, rows), alone)


def test_a_value_that_only_some_rows_send_reaches_all_that_depends_on_it(files):
    cities = pd.DataFrame({"city": ["Oslo", "Lima", "Pune"], "region": ["north", "west", "east"]})
    cross = {"features.both": {"kind": "cross", "columns": ["city", "category"]}}
    run = files.run(join=[files.users, files.items, cities], model="din", settings=SMALL | cross)
    run.export(files.folder / "bundle")
    predictor = lt.Predictor(files.folder / "bundle")
    changes = [{}, {"city": "Oslo"}, {"city": "Pune"}, {"region": "east"}, {"category": "toys"}]
    changes += [{"history": [7]}, {"history": [7], "history.category": ["toys"]}, {"tags": "a|b"}]
    rows = [{"user_id": "u3", "slot": "top", "item_id": 14} | change for change in changes]
    close(scores(predictor, rows), [scores(predictor, [row])[0] for row in rows])


def test_rows_that_have_every_column_need_no_lookups_and_a_missing_key_is_named(trained):
    predictor, rows = lt.Predictor(trained.bundle), trained.test[:20]
    whole = joined(rows, trained.users, trained.items, events=trained.known)
    close(scores(predictor, whole), scores(predictor, rows))
    with pytest.raises(InvalidValueError, match="no values were given for 'item_id'"):
        predictor.predict(rows.drop(columns="item_id"))


@pytest.mark.parametrize("quantize", ["int8", "float16"])
def test_quantizing_leaves_the_records_exact(trained, quantize, tmp_path):
    trained.model.export(tmp_path / "small", quantize=quantize)
    predictor, rows = lt.Predictor(tmp_path / "small"), trained.test
    whole = joined(rows, trained.users, trained.items, events=trained.known)
    np.testing.assert_array_equal(scores(predictor, rows), scores(predictor, whole))


def test_a_bundle_evaluates_as_its_run_does(trained):
    with BundleScorer(trained.bundle) as bundle:
        found = bundle.evaluate([trained.test]).summary()["metrics"]["click"]
    assert found == pytest.approx(
        trained.model.evaluate(trained.test)["metrics"]["click"], abs=1e-5
    )


def test_export_refreshes_a_table_without_training(trained, tmp_path):
    shutil.copytree(trained.bundle, bundle := tmp_path / "bundle")
    predictor, rows = (
        lt.Predictor(bundle),
        trained.test.assign(item_id=trained.test.item_id % 70 + 1),
    )
    items = trained.items.assign(item_id=[*range(1, 21), *trained.items.item_id[20:]], price=3.0)
    items.to_parquet(path := tmp_path / "items.parquet")
    command = ["export", trained.model.path, "--out", bundle, "--join", f"item_id={path}"]
    done = subprocess.run(
        [sys.executable, "-m", "longtail", *command], capture_output=True, text=True
    )
    assert "80 keys, and 77.5% of the old ones" in done.stdout
    before = scores(predictor, rows)
    assert predictor.refresh()
    close(scores(predictor, rows), scores(predictor, joined(rows, items)))
    assert not np.allclose(before, scores(predictor, rows))
    with pytest.raises(InvalidValueError, match="has no column 'price'"):
        trained.model.export(bundle, join=items.drop(columns="price"))
    with pytest.raises(InvalidValueError, match="no such side table to refresh"):
        trained.model.export(bundle, join={"slot": items})
    with pytest.warns(LongtailWarning, match="only 0% of the keys"):
        assert trained.model.export(bundle, join=items.assign(item_id=-1 - items.item_id)) == 3


def test_a_server_takes_ids_and_counts_the_unknown_ones(trained):
    with serving(f"shop={trained.bundle}") as server:
        url, shared = server.url, {"user_id": "u3", "slot": "top", "at": 200}
        body = {"shared": shared, "rows": [{"item_id": item} for item in (7, 14, 15)]}
        with urllib.request.urlopen(f"{url}/predict", json.dumps(body).encode()) as answer:
            found = json.load(answer)["outputs"]["click"]
        with urllib.request.urlopen(f"{url}/v2/models/shop") as answer:
            inputs = [one["name"] for one in json.load(answer)["inputs"]]
        with urllib.request.urlopen(f"{url}/metrics") as answer:
            metrics = answer.read().decode()
    close(found, scores(lt.Predictor(trained.bundle), shared | {"item_id": [7, 14, 15]}))
    assert inputs == ["user_id", "item_id", "slot"]
    assert 'longtail_join_keys_total{feature="item_id",model="shop"} 3.0' in metrics
    assert 'longtail_unknown_join_keys_total{feature="item_id",model="shop"} 1.0' in metrics


def test_a_stored_run_and_bundle_score_as_they_did(tmp_path):
    """The archive has a run with two joins and histories. Never rewrite it."""
    shutil.unpack_archive(Path(__file__).with_name("format2.zip"), tmp_path)
    pinned = json.loads((tmp_path / "scores.json").read_text())
    run = Run(str(tmp_path / "finished"), 0, {})
    close(scores(run, pd.DataFrame(pinned["rows"])), pinned["scores"])
    run.export(tmp_path / "again")
    for bundle in ("bundle", "again"):
        close(scores(lt.Predictor(tmp_path / bundle), pinned["rows"]), pinned["scores"])
