"""`longtail export --tabulate`, from a run to a server that has no torch."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from plain.zoo import VARIANTS
from serving import logs
from serving.handmade import Client, command

import longtail as lt
from longtail.evaluation.runs import TrainedRun
from longtail.exporting.command import export_run
from longtail.serving import sessions
from longtail.training.trainer import train

KINDS = {
    "lr": "periodic",
    "dlrm": "autodis",
    "din": "mlp",
    "dssm": "autodis",
    "esmm": "periodic",
    "own-module": "mlp",
}
PRICE = {"features": {"price": {"kind": "number", "bucketize": False}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Some of the prices to be scored are far beyond any that were trained on."""
    folder = tmp_path_factory.mktemp("tabulated")
    for name, rows, spread in [("train", 300, 0.2), ("test", 40, 8)]:
        prices = np.random.default_rng(0).lognormal(2, spread, rows) - 5
        table = logs.draw(rows).append_column("price", [prices])
        pq.write_table(table, folder / f"{name}.parquet")
    return folder


def trained(folder, name, kind):
    run = folder / f"{name}-{kind}"
    train(logs.configure(folder, VARIANTS[name] | {"numbers": {"kind": kind}}, PRICE), run)
    return run, pa.Table.from_batches(TrainedRun(run).predict([folder / "test.parquet"]))["click"]


def test_a_server_without_torch_scores_as_the_run_does(folder, tmp_path):
    run, expected = trained(folder, "dssm", "periodic")
    assert "nets as" in "".join(export_run(run, tmp_path / "bundle", tabulate=True))
    files = sorted(tmp_path.glob("bundle/*/network*"))
    assert [file.suffix for file in files] == [".arrow", ".onnx", ".arrow", ".onnx", ".onnx"]
    assert not any(b"frequencies" in file.read_bytes() for file in files)
    table = pq.read_table(folder / "test.parquet")
    with command(tmp_path / "bundle") as server:
        _, answer = Client(server.url).send("/predict", {"rows": table.to_pylist()})
    assert np.std(expected) > 1e-3
    np.testing.assert_allclose(answer["outputs"]["click"], expected, atol=1e-5, rtol=0)
    predictor, columns = lt.Predictor(tmp_path / "bundle"), table.to_pydict()
    shared, repeated = (predictor.predict(columns | {"age": [33] * n}) for n in (1, len(table)))
    np.testing.assert_allclose(shared["click"], repeated["click"], atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_each_sort_of_model_is_exported_with_its_nets_and_with_tables(name, folder, tmp_path):
    run, expected = trained(folder, name, KINDS[name])
    columns = pq.read_table(folder / "test.parquet").to_pydict()
    for tabulate in (False, True):
        list(export_run(run, tmp_path / "bundle", tabulate=tabulate))
        predictor = lt.Predictor(tmp_path / "bundle")
        np.testing.assert_allclose(predictor.predict(columns)["click"], expected, atol=1e-5, rtol=0)


def test_a_run_without_such_nets_is_refused(folder, tmp_path):
    train(logs.configure(folder, "lr", PRICE), tmp_path / "run")
    with pytest.raises(lt.LongtailError, match=r"--set model\.numbers\.kind=mlp"):
        list(export_run(tmp_path / "run", tmp_path / "bundle", tabulate=True))
    assert not (tmp_path / "bundle").exists()


def test_the_file_means_what_the_format_says():
    origins = [np.float32([0, 0, 2]), np.float32([-1, -1, 0, 4])]
    terms = [np.zeros((len(one), 6, 1), np.float32) for one in origins]
    terms[0][:, :, 0] = [[1, 2, 0, 0, 0, 0], [1, 2, 4, 8, 16, 32], [5, -1, 0, 0, 0, 0]]
    terms[1][:, 0, 0] = [10, 20, 30, 40]
    session = sessions.Polynomials(sessions.encode(origins, terms))
    (out,) = session.run({"x": np.float32([[-3, -2], [1, -1], [2, 0], [9, 5]])})
    assert out.tolist() == [[-5, 10], [6, 20], [63, 30], [-2, 40]]
