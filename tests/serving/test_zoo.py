"""Every model, from a run to a server that has no torch."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from plain.zoo import VARIANTS
from serving import logs
from serving.handmade import COMMAND, WITHOUT_TORCH, command
from typer.testing import CliRunner

from longtail import _core
from longtail.cli import app
from longtail.evaluation.bundles import BundleScorer
from longtail.evaluation.runs import TrainedRun
from longtail.serving.predictor import Predictor
from longtail.training.trainer import train

MODELS = VARIANTS | {"own-loop": {"name": "serving.logs:Looping"}}
QUICK = ("din", "dssm")
TAGS = ("tags", "tag_weights")
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS]


def longtail(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return logs.write(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="module")
def exported(folder):
    """A model's run and bundle."""

    @functools.cache
    def make(name):
        run, bundle = folder / f"{name}-run", folder / name
        train(logs.configure(folder, MODELS[name]), run)
        assert "Wrote version 1" in longtail("export", run, "--out", bundle)
        return run, bundle

    return make


@pytest.mark.parametrize("name", EVERY)
def test_stock_clients_get_what_the_run_predicts(name, exported, folder):
    (run, bundle), test = exported(name), folder / "test.parquet"
    expected = pa.Table.from_batches(TrainedRun(run).predict([test])).to_pydict()
    assert np.std(expected["click"]) > 1e-3
    script = WITHOUT_TORCH + Path(__file__).with_name("stock_client.py").read_text()
    with command(bundle) as server:
        line = [sys.executable, "-c", script, server.url, server.grpc_address, test]
        answers = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
    longtail("predict", bundle, test, "--out", out := folder / f"{name}.parquet")
    predictor, rows = Predictor(bundle), pq.read_table(test).to_pylist()
    singly = [predictor.predict([row]) for row in rows[:40]]
    assert len(answers) == 2
    for label, scores in expected.items():
        for answer in (*answers.values(), pq.read_table(out)):
            np.testing.assert_allclose(answer[label], scores, atol=1e-5, rtol=0)
        np.testing.assert_allclose(
            [one[label][0] for one in singly], scores[:40], atol=1e-5, rtol=0
        )


@pytest.mark.filterwarnings("ignore:.*the model knows")
@pytest.mark.parametrize("name", EVERY)
def test_whichever_columns_are_shared_the_scores_are_the_runs(name, exported, folder):
    (run, bundle), random = exported(name), np.random.default_rng(0)
    predictor, trained = Predictor(bundle), TrainedRun(run)
    columns, names = pq.read_table(folder / "test.parquet")[:60].to_pydict(), predictor.columns
    alike = [set(names) - {"item_id", "category", "item_picture"}, {"item_id", "category"}]
    alike += [set(random.choice(names, count, replace=False)) for count in range(1, len(names))]
    for shared in alike:
        row = random.integers(60)
        one = {n: columns[n][row : row + 1] for n in shared}
        if "tags" in shared or "tag_weights" in shared:  # They must be equally long.
            one |= {n: columns[n][row : row + 1] * (1 if n in shared else 60) for n in TAGS}
        rows = pa.table(columns | {n: cells * (60 // len(cells)) for n, cells in one.items()})
        expected = pa.Table.from_batches(trained.predict([rows]))
        for label, scores in predictor.predict(columns | one).items():
            np.testing.assert_allclose(scores, expected[label], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", QUICK)
def test_requests_that_share_a_user_and_run_together_score_as_they_do_alone(name, exported, folder):
    predictor, table = Predictor(exported(name)[1]), pq.read_table(folder / "test.parquet")
    version, jobs, alone = predictor._follower.current, [], []
    for start, count in [(0, 3), (3, 1), (4, 6), (10, 2)]:
        columns = table[start : start + count].to_pydict()
        user = {
            n: cells[:1] for n, cells in columns.items() if n not in ("item_id", "item_picture")
        }
        jobs.append(version.prepare(columns | user))
        alone.append(predictor.predict(columns | {n: cells * count for n, cells in user.items()}))
    version.run(jobs)
    for job, expected in zip(jobs, alone, strict=True):
        np.testing.assert_allclose(version.results(job)["click"], expected["click"], atol=1e-6)


def test_a_long_shared_history_cannot_take_unbounded_memory(exported, folder):
    version = Predictor(exported("din")[1])._follower.current
    columns = pq.read_table(folder / "test.parquet").to_pydict()
    with pytest.raises(ValueError, match="257 rows with sequences of up to 9 ids make over 2,000"):
        version.prepare(columns, max_positions=2000)


def test_the_user_tower_runs_once_for_many_candidates(exported, folder):
    predictor = Predictor(exported("dssm")[1])
    columns = pq.read_table(folder / "test.parquet").to_pydict()
    version = predictor._follower.current
    user = version.routes.to(("user_vector",)).columns
    job = version.prepare(columns | {name: columns[name][:1] for name in user}, predictor.outputs)
    version.run([job])
    found = version.results(job)
    assert [len(job.tensors[n]) for n in ("user_vector", "item_vector", "scores")] == [1, 257, 257]
    alone = predictor.predict({name: columns[name][:1] for name in user}, "user_vector")
    np.testing.assert_array_equal(found["user_vector"], alone["user_vector"].repeat(257, 0))
    cosines = (found["user_vector"] * found["item_vector"]).sum(1)
    assert np.corrcoef(cosines, np.log(found["click"] / (1 - found["click"])))[0, 1] > 0.9999


def test_item_vectors_come_from_a_catalogue_alone_without_torch(exported, folder, tmp_path):
    bundle, test = exported("dssm")[1], pq.read_table(folder / "test.parquet")
    catalogue, out = tmp_path / "catalogue.parquet", tmp_path / "items.parquet"
    pq.write_table(
        test.drop_columns(["user_id", "age", "item_history", "category_history"]), catalogue
    )
    flags = ["--output", "item_vector", "--keep", "item_id", "--out", out]
    subprocess.run([*COMMAND, "predict", bundle, catalogue, *flags], check=True)
    items = pq.read_table(out)
    assert items.schema.field("item_vector").type == pa.list_(pa.float32(), 64)
    assert items["item_id"].to_pylist() == test["item_id"].to_pylist()
    expected = Predictor(bundle).predict(test, "item_vector")["item_vector"]
    np.testing.assert_allclose(items["item_vector"].to_pylist(), expected, atol=1e-6)


def test_a_bundle_measures_as_its_run_does(exported, folder):
    (run, bundle), data = exported("dssm"), [folder / "test.parquet"]
    ours = BundleScorer(bundle).evaluate(data, group_by="user_id").summary()["metrics"]["click"]
    theirs = TrainedRun(run).evaluate(data, group_by="user_id").summary()["metrics"]["click"]
    assert ours.keys() == theirs.keys()
    assert any("recall" in name for name in ours)
    for name, value in theirs.items():
        assert ours[name] == pytest.approx(value, abs=1e-2 if "recall" in name else 1e-4)


def test_export_quantizes_adds_a_version_and_reports_size_and_quality(exported, folder):
    (run, bundle), test = exported("din"), folder / "test.parquet"
    copy = shutil.copytree(bundle, folder / "quantized")
    report = longtail("export", run, "--out", copy, "--quantize", "int8", "--data", test)
    assert "Wrote version 2" in report
    assert "as int8, each takes 8 bytes" in report
    was, now = (BundleScorer(path).evaluate([test]).metrics["click"].auc for path in (bundle, copy))
    assert f"{now:.6f} in the bundle" in report
    assert now == pytest.approx(was, abs=2e-3)
    exact, rounded = (
        Predictor(path).predict(pq.read_table(test))["click"] for path in (bundle, copy)
    )
    assert 0 < abs(exact - rounded).max() < 0.01


@pytest.mark.parametrize("dense", ["bfloat16", pytest.param("int8", marks=pytest.mark.slow)])
def test_export_rounds_the_dense_layers_and_reports_what_that_costs(dense, exported, folder):
    (run, bundle), test, out = exported("dssm"), folder / "test.parquet", folder / dense
    report = longtail("export", run, "--out", out, "--dense", dense, "--data", test)
    assert f"{BundleScorer(out).evaluate([test]).metrics['click'].auc:.6f} in the bundle" in report
    exact, rounded = (Predictor(one).predict(pq.read_table(test))["click"] for one in (bundle, out))
    able = _core.serving.has_products(_core.serving.Precision[dense])
    assert (f"run in {dense}" if able else "runs in float32") in report
    assert (abs(exact - rounded).max() > 0) == able
    assert abs(exact - rounded).max() < 0.02
    refused = CliRunner().invoke(app, ["export", str(run), "--out", str(out), "--dense", "int4"])
    assert "cannot be 'int4'" in f"{refused.output}{refused.exception}"
